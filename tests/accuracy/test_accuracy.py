import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_edge_provider.accuracy.answers import agreement_interval
from airflow_edge_provider.accuracy.compare import compare_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions, describe_accuracy
from airflow_edge_provider.errors import InputError

GATE = AccuracyOptions()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def compare(reference, candidate, gate=GATE, name="y", **options):
    return compare_outputs([{name: reference}], [{name: candidate}], gate, **options)


def test_a_ruined_classifier_fails_although_its_cosine_is_high():
    scores = 50 + normal(100, 10)
    accuracy = compare(scores, 50 + normal(100, 10, seed=1))
    assert accuracy.cosine > 0.999
    assert accuracy.top1_agreement < 0.3
    assert not accuracy.passed
    assert "min_agreement" in accuracy.reasons[0]


def test_an_output_at_half_its_size_fails_although_its_cosine_is_one():
    accuracy = compare(np.full((1, 32), 64.0), np.full((1, 32), 32.38))
    assert accuracy.cosine == pytest.approx(1)
    assert accuracy.relative_error == pytest.approx(1 - 32.38 / 64)
    assert not accuracy.passed


def test_a_wrong_second_output_fails_and_is_named():
    good = {"first": normal(8, 4, 4), "second": normal(8, 4, 4, seed=1)}
    accuracy = compare_outputs([good], [good | {"second": -good["second"]}], GATE)
    assert accuracy.cosine == pytest.approx(-1)
    assert accuracy.outputs["first"]["cosine"] == pytest.approx(1)
    assert accuracy.reasons
    assert all("'second'" in reason for reason in accuracy.reasons)


@pytest.mark.parametrize(
    ("task", "shape", "is_scores"),
    [
        (None, (5, 10), True),
        (None, (5, 10, 1, 1), True),
        (None, (5, 1), False),
        (None, (5, 7, 10), False),
        ("embedding", (5, 384), False),
        ("classification", (5, 7, 10), True),
        ("classification", (5, 3, 8, 8), True),
    ],
)
def test_agreement_is_reported_only_for_class_scores(task, shape, is_scores):
    runs = [{"y": normal(*shape)}]
    accuracy = compare_outputs(runs, runs, AccuracyOptions(model_task=task))
    assert accuracy.top1_agreement == (1 if is_scores else None)
    assert accuracy.passed


@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        ([{"y": np.array([[1.0, np.nan]])}], "NaN or infinite"),
        ([{"y": np.array([[1.0, np.inf]])}], "NaN or infinite"),
        ([{"y": np.array([[1.0, 2.0, 3.0]])}], "shape"),
        ([{"y": np.array([["a", "b"]])}], "type"),
        ([{"z": np.array([[1.0, 2.0]])}], "missing"),
        ([], "different numbers of samples"),
    ],
)
def test_broken_outputs_fail_whatever_the_limits(candidate, reason):
    loose = AccuracyOptions(min_agreement=0, min_cosine=-1, max_relative_error=1e9)
    accuracy = compare_outputs([{"y": np.array([[1.0, 2.0]])}], candidate, loose)
    assert not accuracy.passed
    assert reason in accuracy.reasons[0]
    json.dumps(accuracy.to_dict(), allow_nan=False)


def test_nothing_to_compare_does_not_pass():
    assert not compare_outputs([], [], GATE).passed
    assert not compare(np.full((2, 3, 3), np.nan), np.full((2, 3, 3), np.nan)).passed


def test_equal_masks_zeros_and_scalars_pass():
    outputs = {"masked": np.array([[1.0, -np.inf, 2.0]]), "zero": np.zeros((1, 3)), "scalar": np.array(2.5)}
    assert compare_outputs([outputs], [outputs], AccuracyOptions(min_cosine=1, min_agreement=1)).passed


@pytest.mark.parametrize("kind", [np.int64, str])
def test_predicted_labels_must_match(kind):
    reference = np.arange(10)
    assert compare(reference.astype(kind), np.minimum(reference, 8).astype(kind)).passed
    assert not compare(reference.astype(kind), np.minimum(reference, 7).astype(kind)).passed


@pytest.mark.parametrize("one_hot", [False, True])
def test_labels_catch_a_drop_that_agreement_allows(one_hot):
    labels = np.arange(100) % 2
    reference = 10 + np.eye(2)[labels] * 0.1
    candidate = reference.copy()
    candidate[:5] = candidate[:5, ::-1]
    assert compare(reference, candidate).passed
    accuracy = compare(reference, candidate, labels=np.eye(2)[labels] if one_hot else labels)
    assert (accuracy.reference_score, accuracy.score, accuracy.passed) == (1, 0.95, False)
    assert "score 0.95 against 1 on 100 samples" in describe_accuracy(accuracy)


def test_labels_that_fit_no_output_are_refused():
    with pytest.raises(InputError, match="not the classes of any output"):
        compare(normal(4, 3), normal(4, 3), labels=normal(4))


def test_a_metric_sees_all_batches_and_decides():
    targets = np.ones((4, 1))
    gate = AccuracyOptions(metric=lambda outputs, labels: -np.abs(outputs["y"] - labels).sum())
    accuracy = compare_outputs(
        [{"y": targets[:2]}] * 2, [{"y": targets[:2] + 0.01}] * 2, gate, labels=targets
    )
    assert accuracy.score == pytest.approx(-0.04)
    assert not accuracy.passed


def test_a_metric_that_gives_nan_fails_and_one_that_raises_is_explained():
    assert not compare(normal(2, 2), normal(2, 2), AccuracyOptions(metric=lambda *_: np.nan)).passed
    with pytest.raises(InputError, match="the metric failed: KeyError"):
        compare(normal(2, 2), normal(2, 2), AccuracyOptions(metric=lambda outputs, _: outputs["other"]))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 12), st.integers(2, 6), st.integers(1, 12), st.integers(0, 99))
def test_figures_match_their_definitions_however_the_samples_are_batched(samples, width, size, seed):
    left, right = normal(samples, width, seed=seed), normal(samples, width, seed=seed + 100)
    sides = ([{"y": side[i : i + size]} for i in range(0, samples, size)] for side in (left, right))
    accuracy = compare_outputs(*sides, GATE)
    norm = np.linalg.norm
    cosines = (left * right).sum(1) / norm(left, axis=1) / norm(right, axis=1)
    assert accuracy.samples == samples
    assert accuracy.cosine == pytest.approx(cosines.mean(), abs=1e-5)
    assert accuracy.relative_error == pytest.approx(norm(left - right) / norm(left), rel=1e-5)
    assert accuracy.max_diff == pytest.approx(np.abs(left - right).max(), rel=1e-5)
    assert accuracy.mean_diff == pytest.approx(np.abs(left - right).mean(), rel=1e-5)
    assert accuracy.top1_agreement == pytest.approx(np.mean(left.argmax(1) == right.argmax(1)))


@pytest.mark.parametrize(
    ("share", "samples", "expected"),
    [(0.5, 100, (0.4038, 0.5962)), (1, 10, (0.7225, 1)), (0, 10, (0, 0.2775))],
)
def test_the_agreement_interval_is_wilsons(share, samples, expected):
    assert agreement_interval(share, samples) == pytest.approx(expected, abs=1e-4)
