"""What a model's outputs mean is settled once, and a night does not vouch for what it does not understand."""

import json
from pathlib import Path

import numpy as np
import pytest

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support import shapes
from tests.support.cells import QUICK, kinds, night
from tests.support.quantize_models import matmul, normal, rows
from tests.support.steady import SteadyDevice


def tonight(store, model, **options):
    return night(store, model, device=SteadyDevice(), data=options, **QUICK).cells[0]


def test_a_close_model_of_an_unknown_task_is_unverified_until_the_task_is_named(store, tmp_path):
    weight, data = normal(0, 32, 8), rows(tmp_path / "rows.npz")
    assert tonight(store, matmul(tmp_path / "a.onnx", weight), validation=data).verified
    nudged = matmul(tmp_path / "b.onnx", weight * np.float32(1.02))
    cell = tonight(store, nudged, validation=data)
    assert (cell.verified, kinds(cell)) == (False, ["unverified"])
    cell = tonight(store, nudged, validation=data, model_task="values")
    assert (cell.verified, kinds(cell)) == (True, [])


def test_a_build_keeps_the_task_that_it_was_checked_with(run_step, tmp_path):
    model, data = matmul(tmp_path / "m.onnx", normal(0, 32, 8)), rows(tmp_path / "rows.npz")
    for task in (None, "values"):
        built = run_step(QuantizeStep.of(model=model, calibration=data, recipe="dynamic", model_task=task))
        checked = run_step(InvokeStep.of(model=built.id, reference=model, inputs=data)).accuracy
        assert built.verified == checked.verified == bool(task)


def test_labels_that_give_no_score_fail_a_run_without_a_reference(run_step, tmp_path):
    model, data = (
        matmul(tmp_path / "m.onnx", normal(0, 32, 8)),
        rows(tmp_path / "r.npz", labels=np.arange(64)),
    )
    with pytest.raises(InputError, match="has 8 classes"):
        run_step(InvokeStep.of(model=model, inputs=data))


def test_a_stored_map_of_a_misread_head_does_not_fail_the_baselines_control(store, tmp_path_factory):
    detector = shapes.detector(tmp_path_factory)
    first = tonight(store, detector.model, **detector.options())
    (path,) = Path(store.location).rglob(f"{first.invocation_id}.json")
    record = json.loads(path.read_text())
    del record["accuracy"]["head"]
    record["accuracy"]["score"] = 0.12
    path.chmod(0o600)
    path.write_text(json.dumps(record))
    cell = tonight(store, detector.model, **detector.options())
    assert (cell.accuracy_evidence.kind, kinds(cell), cell.score) == ("same_file", [], first.score)
