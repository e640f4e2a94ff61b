"""The task's own figure decides, and close values verify only what is understood."""

import numpy as np
import pytest

from airflow_edge_provider.accuracy.compare import compare_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Code

RANDOM = np.random.default_rng(0)
CLASSES = np.arange(60) % 20
LOGITS = RANDOM.normal(size=(60, 20)) + 7 * np.eye(20)[CLASSES]
NOISE = RANDOM.normal(size=LOGITS.shape)


def compare(reference, candidate, name, labels=None, **options):
    return compare_outputs(
        [{name: reference}], [{name: candidate}], AccuracyOptions(**options), labels=labels
    )


def test_a_classifier_with_the_same_answers_passes_unless_the_user_limits_its_cosine():
    noisy, known = LOGITS + NOISE / 2, {"model_task": "classification"}
    accuracy = compare(LOGITS, noisy, "y", **known)
    assert accuracy.cosine < 0.98 and (accuracy.agreement, accuracy.passed, accuracy.verified) == (
        1,
        True,
        True,
    )
    assert not compare(LOGITS, noisy, "y", min_cosine=0.99, **known).passed
    assert not compare(LOGITS, noisy, "y", model_task="embedding").passed
    assert not compare(LOGITS[:7], noisy[:7], "y", **known).passed
    assert not compare(LOGITS[::20].repeat(4, 0), noisy[::20].repeat(4, 0), "y", **known).passed


@pytest.mark.parametrize("scale", [0.5, 2, 255])
def test_scores_of_a_wrong_scale_fail(scale):
    assert f"{scale:g} times the reference's" in compare(LOGITS, LOGITS * scale, "y", CLASSES).reasons[0]


@pytest.mark.parametrize("shape", [(60, 20), (6, 10, 20), (3, 4, 10, 10)])
@pytest.mark.parametrize("noise", [0.05, 0.5])
def test_a_vague_name_neither_verifies_nor_changes_a_verdict(shape, noise):
    sides = LOGITS.reshape(shape), (LOGITS + NOISE * noise).reshape(shape)
    for name in ("output", "features", "hidden", "boxes"):
        accuracy = compare(*sides, name)
        assert accuracy.unsure and (accuracy.passed, accuracy.verified) == (noise < 0.1, noise > 0.1)


@pytest.mark.parametrize(
    ("name", "task"),
    [("logits", "classification"), ("sentence_embedding", "embedding"), ("last_hidden_state", "embedding")],
)
def test_a_name_that_says_what_an_output_holds_gives_its_task(name, task):
    accuracy = compare(LOGITS, LOGITS + NOISE / 100, name)
    assert (accuracy.model_task, accuracy.passed, accuracy.verified) == (task, True, True)


def test_labels_outweigh_a_name_but_a_name_tells_which_output_they_are_for():
    assert compare(LOGITS, LOGITS, "features", CLASSES).score == 1
    runs = [{"embedding": NOISE, "logits": LOGITS}]
    assert compare_outputs(runs, runs, AccuracyOptions(), labels=CLASSES).score == 1


def test_close_values_of_an_unknown_task_are_verified_by_the_users_word_or_by_labels():
    close = LOGITS + NOISE / 20
    assert compare(LOGITS, LOGITS + NOISE / 1e5, "output").verified
    accuracy = compare(LOGITS, close, "output")
    assert (accuracy.passed, accuracy.verified, accuracy.codes) == (True, False, {Code.UNKNOWN_TASK})
    assert "set model_task" in accuracy.warnings[0]
    for word in ({"model_task": "values"}, {"model_task": "classification"}, {"labels": CLASSES}):
        assert compare(LOGITS, close, "output", **word).verified
    for word in ({}, {"model_task": "values"}):
        ruined = compare(LOGITS, LOGITS + NOISE, "output", **word)
        assert (ruined.passed, ruined.verified) == (False, True)


def test_an_unnamed_embedding_is_not_failed_as_a_classifier():
    vectors = RANDOM.normal(size=(200, 256))
    noisy = vectors + RANDOM.normal(0, 0.12, vectors.shape)
    unnamed = compare(vectors, noisy, "output")
    assert unnamed.top1_agreement < 0.9 and unnamed.passed and compare(vectors, noisy, "features").passed


def test_labels_that_the_task_cannot_use_are_an_error():
    with pytest.raises(InputError, match="the labels give no score for embedding"):
        compare(LOGITS, LOGITS, "y", labels=CLASSES, model_task="embedding")
