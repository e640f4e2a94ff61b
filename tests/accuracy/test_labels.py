import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_edge_provider.accuracy.compare import check_labels, compare_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.errors import InputError

CLASSES = np.arange(100) % 5


def score(reference, candidate, labels, name="y"):
    return compare_outputs([{name: reference}], [{name: candidate}], AccuracyOptions(), labels=labels)


def scores_for(classes, width=5):
    return 10 + 0.1 * np.eye(width)[classes]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 999), st.integers(3, 9), st.integers(0, 1), st.booleans(), st.booleans(), st.booleans())
def test_the_score_is_the_same_however_the_labels_count(seed, width, first, last_occurs, gaps, argmax):
    random = np.random.default_rng(seed)
    classes = random.permutation(np.arange(120) % (width - (not last_occurs)))
    wrong = np.concatenate([(classes[:5] + 1) % width, classes[5:]])
    labels = classes + first
    if gaps:
        labels[100:] = -1
    outputs = (side if argmax else scores_for(side, width) for side in (classes, wrong))
    accuracy = score(*outputs, labels)
    assert (accuracy.reference_score, accuracy.passed) == (1, False)
    assert accuracy.score == pytest.approx(1 - 5 / (100 if gaps else 120))
    said = " ".join(accuracy.warnings)
    assert ("count from 1" in said, "20 of 120 labels" in said) == (bool(first), gaps)


def test_labels_that_merely_lack_class_0_are_not_shifted():
    classes = 1 + CLASSES % 3
    accuracy = score(scores_for(classes), scores_for(classes), classes)
    assert (accuracy.score, accuracy.warnings) == (1, [])


@pytest.mark.parametrize("labels", [[0, 1], [-1, 1], [False, True], [0.0, 1.0]])
@pytest.mark.parametrize(("values", "shape"), [((0.49, 0.51), (-1, 1)), ((-0.1, 0.1), (-1,))])
def test_one_score_with_two_labels_is_a_classifier(labels, values, shape):
    truth = np.arange(100) % 2
    answers = np.concatenate([1 - truth[:4], truth[4:]])
    outputs = (np.float32(values)[side].reshape(shape) for side in (truth, answers))
    accuracy = score(*outputs, np.array(labels)[truth])
    assert (accuracy.reference_score, accuracy.score, accuracy.top1_agreement) == (1, 0.96, 0.96)
    assert "accuracy fell" in accuracy.reasons[-1]


def test_byte_scores_have_a_score():
    scores = (255 * np.eye(5)[CLASSES]).astype("u1")
    assert score(scores, scores, CLASSES).score == 1


@pytest.mark.parametrize("labels", [(CLASSES + 1) % 5, np.random.default_rng(0).permutation(CLASSES)])
def test_a_reference_near_chance_is_said(labels):
    accuracy = score(scores_for(CLASSES), scores_for(CLASSES), labels)
    assert "no better than chance" in accuracy.warnings[0]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.full(100, -1), "every label is -1"),
        (CLASSES * 2, "run from 0 to 8, but output 'y' has 5 classes"),
        (np.array(["cat"] * 100), "text, such as 'cat'"),
    ],
)
def test_labels_that_cannot_be_used_are_refused_with_the_cause(labels, cause):
    with pytest.raises(InputError, match=cause):
        score(scores_for(CLASSES), scores_for(CLASSES), labels)
    with pytest.raises(InputError, match=cause):
        check_labels(labels, {"y": scores_for(CLASSES[:2])}, AccuracyOptions())


def test_the_first_run_does_not_refuse_labels_that_start_unlabelled():
    assert check_labels(np.array([-1, 1, 5]), {"y": scores_for([0])}, AccuracyOptions()) is None
