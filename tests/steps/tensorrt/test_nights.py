"""Several nights of one cell, through the steps that a fleet's tasks run."""

from functools import partial
from pathlib import Path

import pytest

from airflow_edge_provider.night.cells import CellsStep
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Artifact, CellKey, Pin, Profile, new_id, parse_record
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines
from tests.standins import trtexec
from tests.standins import trtexec_models as models
from tests.steps.tensorrt.test_old_parsers import CENTRE, saved

QUICK = {"processes": 2, "runs": 20, "settle_s": 0, "layers": False}


def night(jetson, engine, **options):
    """The night's status, its one cell, and its findings by kind; without notes, which depend on load."""
    spec = {"model": "net", "device": "orin", "variant": engine.precision, "options": QUICK | options}
    measured = jetson.run(CellsStep.of(cells=[spec], models=[engine]))
    record = jetson.run(NightStep.of(cells=measured.cells))
    (cell,) = record.cells
    return (
        record.status,
        cell,
        {finding.kind: finding.detail for finding in cell.findings if finding.kind != "note"},
    )


def with_a_layer_more(jetson):
    return models.classifier(jetson.folder / "more.onnx", more=["Identity"])


def test_after_an_upgrade_the_baseline_is_rebuilt_and_the_device_is_the_cause(jetson):
    options = {"workspace_mb": 64, "trtexec_args": ["--noTF32"]}
    pinned = jetson.compile(**options)
    assert night(jetson, pinned)[0] == "passed"

    # The baseline's file is gone, and tonight's model has other weights and is built with other options.
    jetson.model.unlink()
    trtexec.install(jetson.folder / "bin", "11.0.0", layer_ms=1.0)
    retrained = jetson.compile(model=models.classifier(jetson.folder / "retrained.onnx", seed=1))
    status, cell, found = night(jetson, retrained, processes=4)
    assert (status, cell.verdict, list(found)) == ("passed", "same", ["device_changed"])
    assert "from 1.35 ms to 2.6" in found["device_changed"]
    assert "tensorrt 10.3.0 -> 11.0.0" in found["device_changed"]
    rebuilt = jetson.store.get(cell.baseline_id, Artifact)
    assert (rebuilt.parents, rebuilt.details["built_for"]["version"]) == (pinned.parents, "11.0.0")
    assert {"--noTF32", "--memPoolSize=workspace:64"} <= set(jetson.builds[-1])

    # The rebuild is kept, the change is reported once, and a slower model is still caught.
    slower = jetson.compile(model=with_a_layer_more(jetson))
    builds = len(jetson.builds)
    status, cell, found = night(jetson, slower, processes=4, layers=True)
    assert (status, list(found), len(jetson.builds)) == ("failed", ["slower"], builds)
    assert cell.ratio == pytest.approx(3.1 / 2.6, rel=0.01) and "identity2" in found["slower"]


def test_an_old_install_that_is_still_there_does_not_run_the_baseline(jetson, monkeypatch):
    newer = trtexec.install(jetson.folder / "newer", "11.0.0", layer_ms=1.0)
    monkeypatch.setenv("PATH", str(newer.path.parent), prepend=":")
    night(jetson, jetson.compile(tensorrt_version="10.3"))
    status, cell, found = night(jetson, jetson.compile())
    assert (status, cell.verdict, list(found)) == ("passed", "same", ["device_changed"])
    assert "tensorrt 10.3.0 -> 11.0.0" in found["device_changed"]
    assert jetson.store.get(cell.profile_id, Profile).comparison.identical


@pytest.mark.parametrize("has_data", [True, False])
def test_a_baseline_with_a_calibration_cache_needs_data_to_reach_11(jetson, has_data):
    cache = models.calibration_cache(jetson.folder / "scales.cache", jetson.model)
    data = {"calibration": jetson.data} if has_data else {}
    night(jetson, jetson.compile(precision="int8", calibration_cache=cache, validation=jetson.data, **data))
    trtexec.install(jetson.folder / "bin", "11.0.0")
    engine = jetson.compile(precision="int8", calibration=jetson.data)
    status, cell, found = night(jetson, engine)
    assert (status, cell.speed_evidence.kind) == ("passed", "same_file" if has_data else "recorded"), found
    if not has_data:
        assert "cannot read a calibration cache" in found["inconclusive"]
        assert f"edgebench promote {engine.id}" in found["inconclusive"]


def test_a_cell_is_timed_at_opt_and_checked_in_the_largest_batches(jetson):
    engine = jetson.compile(shapes={"image": {"min": [2, 3, 8, 8], "opt": [4, 3, 8, 8], "max": [8, 3, 8, 8]}})
    by_the_build = len(jetson.trtexec.calls("--dumpRawBindingsToFile"))
    _, cell, _ = night(jetson, engine, validation=str(jetson.data), processes=1)
    assert jetson.store.get(cell.profile_id, Profile).settings["shapes"] == {"image": [4, 3, 8, 8]}
    assert (cell.top1_agreement, len(jetson.trtexec.calls("--dumpRawBindingsToFile")) - by_the_build) == (
        1,
        2,
    )


def pin_as_the_release_stored_it(jetson, engine):
    details = {key: value for key, value in engine.details.items() if key not in ("rewrites", "checked_by")}
    stored = engine.to_dict() | {"id": new_id("artifact"), "details": details, "accuracy": None}
    del stored["coded_warnings"]
    old = parse_record(stored)
    jetson.store.put(old)
    Baselines(jetson.store).append(
        CellKey(model="net", device="orin", variant=old.precision), Pin(artifact_id=old.id), "test"
    )
    return old


def test_a_moved_store_rebuilds_a_baseline_with_its_plugin_and_cache(jetson, run_step):
    (plugin := jetson.folder / "fancy.so").write_text("Fancy")
    cache = models.calibration_cache(jetson.folder / "scales.cache", jetson.model)
    options = {"precision": "int8", "calibration_cache": cache, "plugins": [plugin]}
    pinned = pin_as_the_release_stored_it(jetson, jetson.compile(**options))
    jetson.store = Store(str(Path(jetson.store.location).rename(jetson.folder / "moved")))
    jetson.run = partial(run_step, store=jetson.store)
    trtexec.install(jetson.folder / "bin", "10.16.1")
    engine = jetson.compile(model=with_a_layer_more(jetson), validation=jetson.data)
    _, cell, _ = night(jetson, engine.model_copy(update={"precision": "int8"}))
    rebuilt = jetson.store.get(cell.baseline_id, Artifact)
    assert rebuilt.details["built_for"]["version"] == "10.16.1"
    assert rebuilt.files["plugin_0"] == pinned.files["plugin_0"] and "calibration_cache" in rebuilt.files


def test_a_baseline_that_tensorrt_8_built_unchecked_from_opset_18_is_built_again(jetson, monkeypatch):
    jetson.trtexec.configure(version="8.6.2")
    options = {"model": saved(jetson, CENTRE), "shapes": {}, "precision": "fp32"}
    with monkeypatch.context() as release:
        release.setattr("airflow_edge_provider.runtimes.tensorrt.lowering.needed_rewrites", lambda *_: [])
        wrong = pin_as_the_release_stored_it(jetson, jetson.compile(**options, min_cosine=-1))
    engine = jetson.compile(**options)
    assert not engine.cached and engine.accuracy.passed
    _, cell, _ = night(jetson, engine)
    assert jetson.store.get(cell.baseline_id, Artifact).sha256 == engine.sha256 != wrong.sha256
