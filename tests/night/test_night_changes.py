"""What a night says of changed answers, settings and runtimes, and what it claims to have checked."""

import shutil

import numpy as np
import pytest
from onnx import helper

from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.night.cell import cell_of_profile
from airflow_edge_provider.night.promote import PromoteStep
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Invocation, Profile, RuntimeInfo, new_id, words
from airflow_edge_provider.report.summary import cell_accuracy, cell_row
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.store.history import index_night
from tests.support import models
from tests.support.cells import QUICK, artifact_of, kinds, night, night_record, run_step
from tests.support.cells import cell as cell_of
from tests.support.steady import SteadyDevice

NO_CLOCK = QUICK | {"device": SteadyDevice()}
SAMPLES = 200


def classifier(path, wrong, batch="N"):
    """Sample ``i`` is the unit vector ``i``, of class ``i % 4``. The first ``wrong`` get another class."""
    answers = (np.arange(SAMPLES) + (np.arange(SAMPLES) < wrong)) % 4
    node = helper.make_node("MatMul", ["x", "w"], ["logits"])
    tensors = [models.tensor("x", [batch, SAMPLES])], [models.tensor("logits", [batch, 4])]
    return models.save(path, [node], *tensors, {"w": np.eye(4, dtype=np.float32)[answers] + 5.25})


def validation(tmp_path, labelled):
    labels = {"labels": np.arange(SAMPLES) % 4} if labelled else {}
    np.savez(tmp_path / "validation.npz", x=np.eye(SAMPLES, dtype=np.float32), **labels)
    return NO_CLOCK | {"validation": tmp_path / "validation.npz"}


def detail(cell, kind):
    (found,) = (item.detail for item in cell.findings if item.kind == kind)
    return found


def earlier_night(store, cell, **changes):
    """Store a later night like the cell's, whose profile differs in these fields."""
    profile = store.get(cell.profile_id, Profile).model_copy(update={"id": new_id("profile"), **changes})
    store.put(profile)
    fields = {"profile_id": profile.id, "median_ms": profile.latency_ms.median}
    record = night_record(store, [cell.model_copy(update=fields)])
    store.put(record)
    index_night(store, record)


@pytest.mark.parametrize("batch", ["N", 8])
def test_without_labels_a_retrained_models_answers_are_compared_with_its_baselines(store, tmp_path, batch):
    options = validation(tmp_path, labelled=False)
    (first,) = night(store, classifier(tmp_path / "a.onnx", 6), **options).cells
    assert (first.verified, cell_accuracy(first)) == (True, "no labels")

    tonight = night(store, classifier(tmp_path / "b.onnx", 36, batch), **options)
    (cell,) = tonight.cells
    assert (tonight.status, cell.outcome, cell.baseline_agreement) == ("failed", "answers_changed", 0.85)
    assert (
        "answers changed: 15.0% of its answers differ from the baseline's on 200 samples" in tonight.summary
    )
    assert cell_accuracy(cell) == "85.0% agree with baseline"

    slightly = night(store, classifier(tmp_path / "c.onnx", 14, batch), **options)
    assert (slightly.status, kinds(slightly.cells[0], "warning")) == ("passed", ["answers_changed"])
    run_step(PromoteStep.of(model=cell.promote_id), store)
    assert night(store, cell.artifact_id, **options).cells[0].outcome == "ok"


def test_labels_that_no_model_meets_are_named_and_do_not_hide_changed_answers(store, tmp_path):
    options = validation(tmp_path, labelled=False)
    shuffled = np.random.default_rng(0).integers(0, 4, SAMPLES)
    np.savez(options["validation"], x=np.eye(SAMPLES, dtype=np.float32), labels=shuffled)
    night(store, classifier(tmp_path / "a.onnx", 0), **options)
    (cell,) = night(store, classifier(tmp_path / "b.onnx", 30), **options).cells
    assert "no better than chance" in detail(cell, "unverified")
    assert detail(cell, "answers_changed").startswith("15.0% of")


def test_accuracy_lost_over_promotions_fails_the_night_until_it_is_accepted(store, tmp_path, cli):
    options = validation(tmp_path, labelled=True)

    def release(wrong):
        model = artifact_of(store, classifier(tmp_path / f"{wrong}.onnx", wrong))
        tonight = night(store, model, **options)
        run_step(PromoteStep.of(model=model), store)
        return tonight

    # Scores of 0.97, 0.955 and 0.94, with a night between on which nothing changed.
    assert [release(wrong).status for wrong in (6, 9, 9)] == ["passed"] * 3
    (cell,) = release(12).cells
    assert kinds(cell, "error") == ["less_accurate"]
    assert "from 0.97 to 0.94 on 200 samples, added up over" in detail(cell, "less_accurate")
    assert cell_accuracy(cell) == "score 0.94, baseline 0.955"
    assert release(15).status == "passed"

    baseline_runs = [
        row for row in cli("log", "--kind", "invocation").stdout.splitlines() if "baseline:" in row
    ]
    assert len(baseline_runs) == 3


def test_a_model_without_data_is_pinned_and_promoted_but_not_claimed_as_checked(store, cnn):
    first = night(store, cnn, **NO_CLOCK)
    (cell,) = first.cells
    assert (cell.verified, cell.best, cell.pinned, cell.outcome) == (False, False, True, "unverified")
    assert first.summary.endswith("0 compared with a baseline, 1 only pinned as a first baseline.")
    assert run_step(PromoteStep.of(model=cell.artifact_id), store).warnings == []
    assert night(store, cnn, **NO_CLOCK).summary.splitlines()[0].endswith(". 1 compared with a baseline.")


def test_a_change_of_shapes_is_a_finding_with_its_effect_and_not_the_devices(store, cnn):
    night(store, cnn, shapes={"image": [1, 3, 16, 16]}, **QUICK)
    larger = QUICK | {"shapes": {"image": [256, 3, 16, 16]}}
    tonight = night(store, cnn, **larger)
    (cell,) = tonight.cells
    assert (kinds(cell), cell.outcome) == (["settings_changed"], "settings_changed")
    assert "shapes image 1x3x16x16 -> image 256x3x16x16; the same model went from" in tonight.summary
    assert cell.samples_per_s == pytest.approx(256 * 1000 / cell.median_ms)
    assert "image 256x3x16x16, 1 thread" in cell_row(cell)


@pytest.mark.parametrize(
    ("earlier", "named"),
    [
        ({"threads": 7}, "threads 7 -> 1"),
        ({"target": "gpu", "provider": "CUDAExecutionProvider"}, "target gpu -> cpu"),
        ({"custom_ops": {"ops.so": "ab"}}, 'custom_ops {"ops.so": "ab"} -> {}'),
        ({"provider_options": {"use_arena": "0"}}, 'target_options {"use_arena": "0"} -> {}'),
    ],
)
def test_a_slow_past_under_other_settings_is_never_held_against_the_device(store, cnn, earlier, named):
    (first,) = night(store, cnn, **QUICK).cells
    profile = store.get(first.profile_id, Profile)
    slow = profile.latency_ms.model_copy(update={"median": 5000.0})
    for _ in range(3):
        earlier_night(store, first, latency_ms=slow, settings=profile.settings | earlier)
    (cell,) = night(store, cnn, **QUICK).cells
    assert [item.kind for item in cell.findings if "busy" not in item.detail] == ["settings_changed"]
    assert detail(cell, "settings_changed").startswith(f"{named}; the same model went from 5000 ms to")
    if "threads" in earlier:
        assert "5000 ms" not in night(store, cnn, **QUICK).summary


def test_a_runtime_upgrade_is_in_the_summary_with_before_and_after(store, cnn):
    (first,) = night(store, cnn, **QUICK).cells
    device = store.get(first.profile_id, Profile).device
    older = device.model_copy(update={"runtimes": {"onnxruntime": RuntimeInfo(version="1.16.0")}})
    earlier_night(store, first, device=older)
    summary = night(store, cnn, **QUICK).summary
    assert f"onnxruntime 1.16.0 -> {device.runtimes['onnxruntime'].version}" in summary
    assert f"from {words.ms(first.median_ms)} to" in summary


def test_how_the_labels_were_read_is_said_of_a_rejected_cell_and_of_a_task_outside_a_fleet(store, tmp_path):
    options = validation(tmp_path, labelled=False)
    np.savez(options["validation"], x=np.eye(SAMPLES, dtype=np.float32), labels=np.arange(SAMPLES) % 4 + 1)
    source = artifact_of(store, classifier(tmp_path / "a.onnx", 0))
    (passed,) = night(store, source, **options).cells

    def built(model, **fields):
        fields |= {"id": new_id("artifact"), "parents": [source.id], "build": {"step": "optimize"}}
        store.put(artifact := model.model_copy(update=fields))
        return artifact

    ruined = built(artifact_of(store, classifier(tmp_path / "b.onnx", 100)))
    (rejected,) = night(store, ruined, **options).cells
    assert rejected.status == "rejected"

    checked = built(source, accuracy=store.get(passed.invocation_id, Invocation).accuracy)
    alone = cell_of_profile(store, run_step(ProfileStep.of(model=checked, **QUICK), store))
    for cell in (passed, rejected, alone):
        assert sum("the labels count from 1" in found.detail for found in cell.findings) == 1


def scaled(path, factor):
    """A regression: ``y`` is ``x`` times the factor."""
    tensors = [models.tensor("x", ["N", 1])], [models.tensor("y", ["N", 1])]
    return models.save(
        path, [helper.make_node("Mul", ["x", "w"], ["y"])], *tensors, {"w": np.float32([factor])}
    )


def test_a_regression_with_targets_is_scored_without_a_metric(store, tmp_path):
    x = np.linspace(-1, 1, 50, dtype="f")[:, None]
    np.savez(tmp_path / "targets.npz", x=x, labels=2 * x)
    options = NO_CLOCK | {"validation": tmp_path / "targets.npz"}
    night(store, scaled(tmp_path / "a.onnx", 2), **options)
    worse = night(store, scaled(tmp_path / "b.onnx", 1), **options)
    assert worse.cells[0].outcome == "less_accurate" and "R² fell from 1 to 0.75" in worse.summary


def test_nan_is_an_error_without_data_until_it_is_accepted(store, tmp_path):
    broken = artifact_of(store, scaled(tmp_path / "nan.onnx", np.nan))
    (first,) = night(store, broken, **NO_CLOCK).cells
    assert (first.outcome, first.pinned) == ("nan_outputs", False)
    night(store, scaled(tmp_path / "a.onnx", 2), **NO_CLOCK)
    assert "it gives NaN in 100% of 'y'" in night(store, broken, **NO_CLOCK).summary
    run_step(PromoteStep.of(model=broken), store)
    assert night(store, broken, **NO_CLOCK).status == "passed"


def test_a_ready_quantized_file_is_never_verified_against_itself(store, tmp_path):
    options = validation(tmp_path, labelled=True)
    built = run_step(QuantizeStep.of(model=classifier(tmp_path / "a.onnx", 6), recipe="dynamic"), store)
    ready = shutil.copy(store.files.localize(built.files["model"], tmp_path), tmp_path / "theirs.onnx")
    exported = run_step(ExportStep.of(model=ready, inputs=options["validation"]), store)
    invoked = run_step(InvokeStep.of(model=exported, reference=exported, inputs=options["validation"]), store)
    assert not exported.accuracy.verified and not invoked.verified
    (cell,) = night(store, exported, **options).cells
    assert (cell.verified, cell.best, cell.agreement, cell.score, cell.pinned) == (
        False,
        False,
        None,
        0.97,
        True,
    )
    assert "fp32 (the file is int8)" in cell_row(cell)


def test_cells_that_are_gone_are_named_once(store):
    def tonight(*names, task_id="report", **options):
        labels = Labels(dag_id="nights", task_id=task_id, run_id=new_id("run"))
        return run_step(
            NightStep.of(cells=[cell_of(model=name) for name in names], **options), store, labels=labels
        )

    tonight("net", "other")
    assert tonight("a second fleet's", task_id="second.report").findings == []
    renamed = tonight("net_v2", "other")
    assert (renamed.status, [found.kind for found in renamed.findings]) == ("passed", ["removed"])
    assert "the last night also had net fp32 on board." in renamed.summary
    assert tonight("net_v2", "other").findings == []
    assert tonight("other", severity={"removed": "error"}).status == "failed"
