"""Baselines, causes and promotion, over real nights. Where speed matters, the models differ manyfold."""

import numpy as np
import onnxruntime
import pytest

from airflow_edge_provider.errors import GateError, InputError
from airflow_edge_provider.night.promote import PromoteStep
from airflow_edge_provider.night.step import GateStep, NightStep
from airflow_edge_provider.records import Profile
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.store.baselines import Baselines
from airflow_edge_provider.store.history import index_night
from tests.support import models, quantize_models
from tests.support.cells import QUICK, artifact_of, cell, kinds, night, night_record, run_step
from tests.support.steady import SteadyDevice

NO_CLOCK = QUICK | {"severity": {"device_changed": "info"}}


def baseline(store, variant="fp32"):
    promotion = Baselines(store).of(cell(variant=variant))
    return promotion and promotion.artifact_id


def test_the_first_good_artifact_is_pinned_and_an_unchanged_model_is_measured_once(store, cnn):
    assert night(store, cnn, budget={"size_mb": 1e-6}, **NO_CLOCK).status == "failed"
    assert baseline(store) is None
    (first,) = night(store, cnn, **NO_CLOCK).cells
    assert (first.verdict, baseline(store)) == (None, first.artifact_id)

    (second,) = night(store, cnn, **NO_CLOCK).cells
    assert (second.verdict, second.ratio, second.baseline_id) == ("same", 1, first.artifact_id)
    assert second.baseline_profile_id == second.profile_id
    assert store.get(second.profile_id, Profile).comparison.identical


def test_a_grown_model_stays_red_against_the_pinned_baseline_until_it_is_promoted(store, tmp_path, cli):
    small = models.cnn(tmp_path / "small.onnx", layers=1, channels=32, size=32)
    grown = models.cnn(tmp_path / "grown.onnx", layers=5, channels=32, size=32)
    (first,) = night(store, small, **NO_CLOCK).cells
    red = night(store, grown, **NO_CLOCK | {"processes": None, "layers": True, "compare_budget_s": 120})
    (second,) = red.cells
    assert second.verdict == "slower" and {"slower", "larger"} <= set(kinds(second, "error"))
    assert "new " in red.summary and "(Conv)" in red.summary
    with pytest.raises(GateError, match=f"edgebench promote {second.artifact_id}"):
        run_step(GateStep.of(night=red), store)
    relaxed = dict.fromkeys(kinds(second), "warning")
    assert run_step(GateStep.of(night=red.id, severity=relaxed), store).status == "passed"

    (third,) = night(store, grown, **NO_CLOCK).cells
    assert third.baseline_id == first.artifact_id and "larger" in kinds(third, "error")

    cli("promote", second.artifact_id)
    assert night(store, grown, **NO_CLOCK).status == "passed"
    cli("promote", second.artifact_id, "--undo")
    assert baseline(store) == first.artifact_id
    history = [promotion["artifact_id"] for promotion in cli.json("promote", "--history")]
    assert history == [first.artifact_id, third.artifact_id, None]
    assert "baseline of no such cell" in cli("promote", second.artifact_id, "--undo", code=2).stderr


def test_a_retrained_model_that_scores_worse_is_less_accurate(store, tmp_path, cnn, images):
    image = np.load(images)["image"]
    labels = onnxruntime.InferenceSession(cnn).run(None, {"image": image})[0].argmax(axis=1)
    np.savez(tmp_path / "labelled.npz", image=image, labels=labels)
    options = NO_CLOCK | {"validation": tmp_path / "labelled.npz"}
    assert night(store, cnn, **options).cells[0].score == 1
    (worse,) = night(store, models.cnn(tmp_path / "other.onnx", seed=5), **options).cells
    # One process gives no interval, so nothing rules out a slowdown.
    assert kinds(worse, "error") == ["less_accurate", "not_compared"] and worse.score < 0.9


def test_a_device_that_left_its_history_is_measured_again_and_blamed_instead_of_the_model(store, cnn):
    (first,) = night(store, cnn, **QUICK).cells
    for _ in range(3):
        earlier = night_record(store, [first.model_copy(update={"median_ms": 5000.0})])
        store.put(earlier)
        index_night(store, earlier)
    tonight = night(store, cnn, **QUICK)
    assert (tonight.status, kinds(tonight.cells[0])) == ("passed", ["device_changed"])
    assert "went from 5000 ms" in tonight.summary and "when measured again" in tonight.summary
    assert len(list(store.rows(kind="profile"))) == 3
    assert "5000 ms" not in night(store, cnn, **QUICK).summary  # its history starts afresh


def test_a_baseline_that_cannot_run_on_tonights_data_is_still_timed_but_its_accuracy_is_not_compared(
    store, tmp_path, cnn
):
    night(store, cnn, **NO_CLOCK)
    wider, data = models.cnn(tmp_path / "wide.onnx", size=24), models.images(tmp_path / "w.npz", size=24)
    tonight = night(store, wider, validation=data, device=SteadyDevice(), **NO_CLOCK)
    assert (tonight.cells[0].outcome, tonight.cells[0].verdict) == ("not_compared", "same")
    assert "its accuracy was not compared: the baseline cannot run (input 'image'" in tonight.summary


def test_an_unverified_artifact_is_never_pinned_and_is_promoted_only_by_force(store, cnn):
    guess = run_step(QuantizeStep.of(model=cnn, recipe="static"), store)
    (measured,) = night(store, guess, variant="int8", **NO_CLOCK).cells
    assert (kinds(measured), measured.best, baseline(store, "int8")) == (["unverified"], False, None)
    with pytest.raises(InputError, match="unverified"):
        run_step(PromoteStep.of(model=guess), store)
    run_step(PromoteStep.of(model=guess, force=True), store)
    assert baseline(store, "int8") == guess.id


def test_a_variant_that_fails_on_the_device_is_rejected_and_a_night_with_nothing_else_is_red(
    store, cnn, images
):
    int8 = run_step(QuantizeStep.of(model=cnn, calibration=images, recipe="static", min_agreement=0), store)
    options = NO_CLOCK | {"variant": "int8", "calibration": images, "min_agreement": 0}
    new = night(store, int8, **options, max_relative_error=1e-9)
    assert (new.status, new.cells[0].status) == ("failed", "rejected")
    with pytest.raises(InputError, match="is rejected"):
        run_step(PromoteStep.of(model=int8), store)
    beside_fp32 = NightStep.of(cells=[new.cells[0], cell()])
    assert run_step(beside_fp32, store).status == "passed"
    assert night(store, int8, **options).cells[0].status == "ok"
    assert run_step(beside_fp32, store).status == "failed"


def test_promoting_a_source_promotes_its_builds_on_the_chosen_devices(store, cnn):
    source = artifact_of(store, cnn)
    cells = [
        cell(device=device, variant=variant, artifact_id=f"{variant}-id", source_sha256=source.sha256)
        for device in ("board", "other")
        for variant in ("fp32", "int8")
    ]
    store.put(night_record(store, cells))
    with pytest.raises(InputError, match="it was measured in net fp32 on board"):
        run_step(PromoteStep.of(model=source, devices=["typo"]), store)
    run_step(PromoteStep.of(model=source, devices=["board"]), store)
    pinned = [Baselines(store).of(ran) for ran in cells]
    assert [promotion and promotion.artifact_id for promotion in pinned] == ["fp32-id", "int8-id", None, None]


def test_an_artifact_that_no_night_has_seen_becomes_the_baseline_of_cells_like_it(store, tmp_path, cnn):
    chosen = run_step(PromoteStep.of(model=models.cnn(tmp_path / "net.onnx", seed=3)), store)
    assert night(store, cnn, **NO_CLOCK).cells[0].baseline_id == chosen.id


def test_a_report_without_cells_is_an_error_not_a_pass(store):
    with pytest.raises(InputError, match="no cells"):
        run_step(NightStep.of(cells=[]), store)


def test_a_build_whose_task_is_unknown_is_unverified_but_gets_a_baseline(store, tmp_path):
    data = quantize_models.rows(tmp_path / "rows.npz")
    source = quantize_models.matmul(tmp_path / "net.onnx", quantize_models.normal(0, 32, 8))
    built = run_step(QuantizeStep.of(model=source, calibration=data, recipe="static"), store)
    (first,) = night(store, built, variant="int8", calibration=data, **NO_CLOCK).cells
    assert "unknown_task" in built.accuracy.codes
    assert (first.outcome, first.best, first.pinned) == ("unverified", False, True)


def test_the_first_verified_build_replaces_a_baseline_of_an_unknown_task(store, tmp_path):
    data = quantize_models.rows(tmp_path / "rows.npz")
    source = quantize_models.matmul(tmp_path / "net.onnx", quantize_models.normal(0, 32, 8))
    cells = []
    for word in ({}, {"model_task": "values"}, {"model_task": "values"}):
        built = run_step(QuantizeStep.of(model=source, calibration=data, recipe="static", **word), store)
        cells += night(store, built, variant="int8", calibration=data, **word, **NO_CLOCK).cells
    assert [(one.verified, one.pinned) for one in cells] == [(False, True), (True, True), (True, False)]
    assert Baselines(store).of(cells[0]).invocation_id == cells[1].invocation_id
