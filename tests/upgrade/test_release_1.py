"""Baselines that the first release pinned carry on after an upgrade."""

from pathlib import Path

from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support.cells import QUICK, night

HERE = Path(__file__).parent
INT8 = {"calibration": "images.npz", "recipe": "static", "min_agreement": 0.5, "min_cosine": 0.9}


def test_the_next_night_keeps_the_baselines(upgraded, store, run_step):
    upgraded("release-1")
    exported = run_step(ExportStep.of(model="net.onnx"))
    built = {"fp32": exported, "int8": run_step(QuantizeStep.of(model=exported.id, **INT8))}
    for variant, artifact in built.items():
        (cell,) = night(store, artifact, variant=variant, **INT8, **QUICK).cells
        assert cell.status == "ok" and not cell.pinned
        assert list((HERE / "release-1").glob(f"**/{cell.baseline_id}.json"))
