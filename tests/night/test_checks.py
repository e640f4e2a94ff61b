"""A check judges a change against the baselines, and leaves the project's history as it was."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.history import History
from airflow_edge_provider.night.promote import PromoteStep
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Night, Pin
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.report import formats
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.store import Store, gc
from airflow_edge_provider.store.baselines import Baselines
from airflow_edge_provider.store.history import recent
from tests.support.cells import QUICK, cell, kinds, night, night_record, run_step
from tests.support.pages import Page, client_of
from tests.support.steady import SteadyDevice
from tests.support.versions import classifier, validation

CHECK = Labels(check=True, dag_id="fleet_check", run_id="one", commit="c0ffee")
TIMED = {"median_ms", "median_ci95", "ratio", "baseline_ms", "samples_per_s", "peak_memory_mb", "findings"}


def build(store, model, data, labels=None):
    source = run_step(ExportStep.of(model=model), store, labels=labels)
    step = QuantizeStep.of(model=source, calibration=data, validation=data, recipe="dynamic")
    return run_step(step, store, labels=labels)


def int8_night(store, model, data, labels=None):
    """Export, build and measure, as a fleet does. Returns the night and the build."""
    built = build(store, model, data, labels)
    return night(
        store, built, variant="int8", validation=data, labels=labels, device=SteadyDevice(), **QUICK
    ), built


def contents(store):
    root = Path(store.location)
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def outcome(store, model, data):
    """All that the next night makes and sees, but for its ids and its timings."""
    latest = store.latest_artifact(["onnx"]).id
    record, built = int8_night(store, model, data)
    (only,) = record.cells
    fields = {key: value for key, value in only if key not in TIMED and not key.endswith("_id")}
    return {
        "latest": latest,
        "night": (record.status, record.check, kinds(only, "error"), only.baseline_id, fields),
        "build": (built.sha256, built.cached, built.check, built.commit),
        "device history": [point.sha256 for point in recent(store, only)],
        "trend": [row["score"] for row in History(store.location).cells()],
        "records": [row["kind"] for row in History(store.location).records()],
        "baselines": list(Baselines(store).histories()),
    }


def test_a_check_that_fails_leaves_the_next_night_as_in_a_store_that_had_none(store, tmp_path):
    data, model = validation(tmp_path / "data.npz"), tmp_path / "net.onnx"
    first, _ = int8_night(store, classifier(model, 0), data)
    twin = Store(str(shutil.copytree(store.location, tmp_path / "twin")))
    before = contents(store)

    check, built = int8_night(store, classifier(model, 20), data, CHECK)
    assert (check.check, check.status, kinds(check.cells[0], "error")) == (True, "failed", ["less_accurate"])
    assert "check failed" in check.summary and "promote" not in check.summary + formats.render(check, "md")
    assert store.get(check.id, Night) == check
    # So a release that knows nothing of checks does not meet one either.
    own_places = ("files/", *(f"projects/default/{part}/check/" for part in ("records", "cache", "index")))
    after = contents(store)
    assert {
        name: after[name] for name in after if name in before or not name.startswith(own_places)
    } == before

    assert build(store, model, data, CHECK).cached
    with pytest.raises(InputError, match="made by a check"):
        run_step(PromoteStep.of(model=built, force=True), store)
    run_step(PromoteStep.of(model=first.cells[0].artifact_id), store, labels=CHECK)

    client = client_of(store.location)
    assert client.get("/?format=json").json()["night"]["id"] == first.id
    page = Page(client.get(f"/records/{check.id}"))
    assert "Check: 1 of 1 cell failed" in page.text and "edgebench promote" not in page.text
    assert client.get("/?dag_id=fleet_check&run_id=one&format=json").json()["night"]["check"]
    assert client.get("/?dag_id=fleet_check&format=json").json()["night"]["id"] == check.id
    assert "edgebench promote" not in client.get(f"/records/{check.id}/report.html").text
    assert "<failure" in client.get(page.link("JUnit")).text
    assert "artifact (check)" in Page(client.get("/runs")).text

    assert outcome(store, model, data) == outcome(twin, model, data)


def test_a_check_takes_the_nights_build_and_gc_prunes_checks_alone(store, tmp_path, monkeypatch):
    step = ExportStep.of(model=classifier(tmp_path / "net.onnx", 0))
    nightly = run_step(step, store)
    Baselines(store).append(cell(), Pin(artifact_id=nightly.id), "test")
    same = run_step(step, store, labels=CHECK)
    changed = run_step(ExportStep.of(model=classifier(tmp_path / "new.onnx", 5)), store, labels=CHECK)
    assert same.cached and same.check

    monkeypatch.setattr(gc, "GRACE_S", 0)
    assert gc.prune(store, 1).files == 0
    assert set(gc.prune(store, 0).records) == {same.id, changed.id}
    assert Path(nightly.uri).exists() and not Path(changed.uri).exists()
    assert [row["id"] for row in store.rows(checks=True)] == [nightly.id]


def test_a_check_does_not_take_the_nights_latest_for_its_own(store, tmp_path):
    run_step(ExportStep.of(model=classifier(tmp_path / "net.onnx", 0)), store)
    run_step(ExportStep.of(model=classifier(tmp_path / "net.onnx", 20)), store, labels=CHECK)
    with pytest.raises(InputError, match="does not move latest"):
        run_step(ProfileStep.of(model="latest", **QUICK), store, labels=CHECK)


def test_a_check_that_compared_nothing_fails_and_a_new_cell_among_others_only_warns(store):
    Baselines(store).append(
        cell(model="other"), Pin(artifact_id="artifact-20260101-000000000000-000000"), "test"
    )
    before = list(Baselines(store).histories())
    new = cell(source_sha256="a", median_ms=1)
    check = run_step(NightStep.of(cells=[new]), store, labels=CHECK)
    assert check.status == "failed" and "the check compared nothing" in check.summary

    check = run_step(
        NightStep.of(cells=[new, cell(model="other", verdict="same", baseline_id="pinned")]),
        store,
        labels=CHECK,
    )
    assert (check.status, kinds(check.cells[0], "warning")) == ("passed", ["no_baseline"])
    assert not check.cells[0].pinned and list(Baselines(store).histories()) == before


def test_a_night_or_check_with_no_result_at_all_fails_even_on_an_optional_device(store):
    absent = cell(status="offline", optional=True, findings=[finding("offline", "timed out")])
    step = NightStep.of(cells=[absent], severity={"offline": "info"})
    for labels in (None, CHECK):
        record = run_step(step, store, labels=labels)
        assert record.status == "failed" and 'failures="1"' in formats.render(record, "junit")


def test_junit_has_a_case_for_each_cell_and_keeps_text_as_text(store):
    text = "<b>&\"']]>\x1b[31m\x00é"
    absent = finding("offline", text)
    cells = [
        cell(variant="fine", median_ms=2, findings=[finding("inconclusive", text)]),
        cell(model=text, findings=[finding("note", "first"), finding("slower", text)]),
        cell(variant="int8", status="rejected", findings=[finding("rejected", text)]),
        cell(device="pi", status="offline", findings=[absent]),
        cell(device="spare", status="offline", findings=[absent.model_copy(update={"severity": "warning"})]),
    ]
    (suite,) = ElementTree.fromstring(formats.render(night_record(store, cells), "junit").encode())
    cases = suite.findall("testcase")
    assert [case[0].tag for case in cases] == ["system-out", "failure", "failure", "error", "skipped"]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "2", "1", "1"]
    shown = "<b>&\"']]>\ufffd[31m\ufffdé"
    assert (cases[1].get("classname"), cases[1][0].attrib) == (shown, {"type": "slower", "message": shown})
    assert f"warning, inconclusive: {shown}" in cases[0][0].text


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters() | st.sampled_from("\ud800\udcff\uffff\x0b")))
def test_junit_parses_whatever_the_text(store, text):
    found = finding("slower", "").model_copy(update={"detail": text})
    record = night_record(store, [cell(findings=[found]).model_copy(update={"device": text})])
    root = ElementTree.fromstring(formats.render(record, "junit").encode())
    assert root.get("failures") == "1"
