"""Losses that a score over all samples, classes or outputs would hide."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from airflow_edge_provider.accuracy.answers import softmax
from airflow_edge_provider.accuracy.compare import check_outputs, compare_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.night.promote import PromoteStep
from airflow_edge_provider.runtimes.onnxruntime.runtime import OnnxRuntime
from tests.night.test_evidence import Net
from tests.support import models
from tests.support.cells import QUICK, artifact_of, kinds, night, run_step
from tests.support.steady import SteadyDevice


@pytest.fixture
def few_samples(monkeypatch):
    """As on a phone that is billed by the minute."""
    set_up = OnnxRuntime.set_up
    monkeypatch.setattr(
        OnnxRuntime, "set_up", lambda *given: set_up(*given).model_copy(update={"max_samples": 32})
    )


@pytest.mark.parametrize("data", ["photos", "arrays"])
@pytest.mark.usefixtures("few_samples")
def test_a_device_that_runs_few_samples_runs_the_same_ones_for_the_baseline(store, tmp_path, data):
    options = Net().options(tmp_path, data) | {"device": SteadyDevice()}
    night(store, Net().save(tmp_path), **options)
    (sound,) = night(store, Net(seed=1).save(tmp_path), **options).cells
    assert (sound.accuracy_evidence.kind, sound.baseline_score, kinds(sound)) == ("compared", 1, [])
    (worse,) = night(store, Net(worse=True).save(tmp_path), **options).cells
    assert (worse.outcome, worse.score, worse.baseline_score) == ("less_accurate", 0.75, 1)


@pytest.mark.usefixtures("few_samples")
def test_the_stored_outputs_of_few_samples_meet_tonights(store, tmp_path):
    options = Net().options(tmp_path, "photos")
    night(store, Net().save(tmp_path), device=SteadyDevice(), **options)
    night(store, Net(seed=1).save(tmp_path), device=(device := SteadyDevice()), **options)
    (item,) = (name for name in device._items if "baseline_check" in name)
    result = night(store, Net(worse=True).save(tmp_path), device=SteadyDevice(item), **options)
    details = " ".join(found.detail for found in result.cells[0].findings)
    assert "fell from 1 to 0.75" in details and "only its score" not in details


def two_outputs(path, scores=1.0, points=1.0, name="points"):
    nodes = [helper.make_node("Mul", ["x", "a"], ["logits"]), helper.make_node("Mul", ["x", "b"], [name])]
    outputs = [models.tensor(each, ["N", 4]) for each in ("logits", name)]
    weights = {"a": np.float32([scores]), "b": np.float32([points])}
    return models.save(path, nodes, [models.tensor("x", ["N", 4])], outputs, weights)


def test_a_changed_output_that_the_labels_do_not_score_is_unverified(store, tmp_path):
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("f")
    np.savez(tmp_path / "val.npz", x=x, labels=x.argmax(1))
    options = QUICK | {"validation": tmp_path / "val.npz", "device": SteadyDevice()}
    night(store, two_outputs(tmp_path / "a.onnx"), **options)
    (retrained,) = night(store, two_outputs(tmp_path / "b.onnx", scores=2), **options).cells
    assert (retrained.verified, kinds(retrained)) == (True, [])
    (ruined,) = night(store, two_outputs(tmp_path / "c.onnx", points=-1), **options).cells
    assert (ruined.score, ruined.verified, kinds(ruined)) == (1, False, ["unverified"])
    assert "'points'" in ruined.findings[0].detail


def test_probabilities_beside_logits_are_scored_with_them():
    labels, noise = np.arange(200) % 4, np.random.default_rng(0)
    sides = [(np.eye(4)[labels] + noise.normal(0, 0.4, (200, 4))).astype("f") for _ in range(2)]
    runs = [[{"logits": side, "probabilities": softmax(side)}] for side in sides]
    check = check_outputs(*runs, AccuracyOptions(), labels=labels)
    assert check.accuracy.top1_agreement < 0.9 and check.unscored_failures == []


def test_a_regressions_second_output_is_not_scored_with_the_first():
    x = np.linspace(1, 2, 20, dtype="f")[:, None]
    runs = [[{"mean": x, "spread": spread}] for spread in (x, x[::-1])]
    check = check_outputs(*runs, AccuracyOptions(model_task="regression"), labels=x)
    assert check.accuracy.score == 1 and "'spread'" in check.unscored_failures[0]


def test_accepted_nan_excuses_only_its_own_output(store, tmp_path):
    options = QUICK | {"device": SteadyDevice()}
    accepted = artifact_of(store, two_outputs(tmp_path / "a.onnx", points=np.nan))
    night(store, accepted, **options)
    run_step(PromoteStep.of(model=accepted), store)
    assert kinds(night(store, accepted, **options).cells[0], "error") == []
    renamed = night(store, two_outputs(tmp_path / "b.onnx", points=np.nan, name="marks"), **options)
    moved = night(store, two_outputs(tmp_path / "c.onnx", scores=np.nan), **options)
    assert ["nan_outputs" in kinds(each.cells[0]) for each in (renamed, moved)] == [False, True]


def test_nan_in_a_file_that_was_promoted_unmeasured_does_not_excuse_tonights(store, tmp_path):
    options = QUICK | {"device": SteadyDevice()}
    night(store, two_outputs(tmp_path / "a.onnx"), **options)
    run_step(PromoteStep.of(model=two_outputs(tmp_path / "b.onnx", points=np.nan)), store)
    (cell,) = night(store, two_outputs(tmp_path / "c.onnx", scores=2, points=np.nan), **options).cells
    assert cell.outcome == "nan_outputs"


@pytest.mark.parametrize(("each", "passed"), [(10, False), (9, True)])
def test_a_build_that_loses_one_class_of_a_hundred_is_rejected(each, passed):
    labels = np.repeat(np.arange(100), each)
    sound, damaged = (5 * np.eye(100, dtype="f")[top] for top in (labels, np.where(labels == 7, 8, labels)))
    accuracy = compare_outputs([{"logits": sound}], [{"logits": damaged}], AccuracyOptions(), labels=labels)
    assert (accuracy.score, accuracy.passed) == (0.99, passed)
    assert passed or "'class 7' (0.00)" in accuracy.reasons[0]


def test_a_lost_folder_of_promotions_loses_no_baseline(store, tmp_path):
    options = Net().options(tmp_path, "arrays") | {"device": SteadyDevice()}
    night(store, Net().save(tmp_path), **options)
    shutil.rmtree(Path(store.location, store.key, "baselines"))
    assert night(store, Net(worse=True).save(tmp_path), **options).cells[0].outcome == "less_accurate"
