"""Padded positions count in no figure, and no real value is taken for one."""

import numpy as np
import pytest

from airflow_edge_provider.accuracy.compare import check_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.data.axes import Hints, named_axes
from airflow_edge_provider.records import TensorSpec
from tests.support.data import loaded

SAMPLES, LENGTH = 12, 20
REAL = np.arange(LENGTH) < np.arange(4, 4 + SAMPLES)[:, None]


@pytest.fixture
def check(tmp_path):
    def run(name, shape, reference, candidate, *, mask=None, length="tokens", batch=1, labels=None, **gate):
        arrays = {"ids": np.ones(REAL.shape, int)} | (mask or {"attention_mask": REAL})
        inputs = [TensorSpec(name=key, dtype="int64", shape=["batch", length]) for key in arrays]
        outputs = [TensorSpec(name=name, dtype="float32", shape=["batch", *shape])]
        arrays = {key: array.astype(int) for key, array in arrays.items()}
        np.savez(tmp_path / "data.npz", **arrays, **({} if labels is None else {"labels": labels}))
        hints = Hints(named_axes(inputs, outputs), outputs=outputs)
        data = loaded(tmp_path / "data.npz", inputs, tmp_path, use="validation", hints=hints)
        sides = (
            data.trim([{name: side[at : at + batch]} for at in range(0, SAMPLES, batch)], batch)
            for side in (reference, candidate)
        )
        return check_outputs(*sides, AccuracyOptions(**gate), data=data).accuracy

    return run


def values(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(SAMPLES, *shape)).astype(np.float32)


def ruined(array, where):
    return np.where(where.reshape(where.shape + (1,) * (array.ndim - 2)), 50 * array[::-1], array)


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("length", ["tokens", LENGTH])
@pytest.mark.parametrize(
    ("name", "width", "task"),
    [
        ("logits", [5], None),
        ("last_hidden_state", [LENGTH], None),
        ("start_logits", [], None),
        ("y", [3], "values"),
        ("y", [3], "regression"),
    ],
)
def test_only_real_positions_count(check, name, width, task, length, batch):
    reference = values(LENGTH, *width)
    options = {"length": length, "batch": batch, "model_task": task}
    same = check(name, [length, *width], reference, ruined(reference, ~REAL), **options)
    assert (same.reasons, same.max_diff, same.samples) == ([], 0, SAMPLES)
    assert same.agreement in (None, 1)
    assert not check(name, [length, *width], reference, ruined(reference, REAL), **options).passed


@pytest.mark.parametrize(
    ("mask", "padding"),
    [
        ({"input_mask": REAL[:, ::-1]}, ~REAL[:, ::-1]),
        ({"src_key_padding_mask": ~REAL}, ~REAL),
        ({"mask": REAL}, ~REAL),
    ],
)
def test_other_masks_of_padding(check, mask, padding):
    reference = values(LENGTH, 5)
    assert check("logits", ["tokens", 5], reference, ruined(reference, padding), mask=mask).max_diff == 0


def test_a_mask_of_what_to_fill_in_hides_nothing(check):
    reference, scattered = values(LENGTH, 5), values(LENGTH) > 0
    candidate = ruined(reference, ~scattered)
    assert not check("logits", ["tokens", 5], reference, candidate, mask={"mask": scattered}).passed


@pytest.mark.parametrize(
    ("length", "shape"),
    [("tokens", [LENGTH]), ("tokens", ["unk__1"]), (LENGTH, [LENGTH]), ("tokens", [LENGTH, 16])],
)
def test_an_output_that_is_as_long_as_the_mask_by_chance_counts_whole(check, length, shape):
    reference = values(LENGTH, *shape[1:])
    assert not check("embedding", shape, reference, ruined(reference, ~REAL), length=length).passed


def test_labels_of_padded_positions_are_not_scored(check):
    reference = values(LENGTH, 5)
    labels = np.where(REAL, reference.argmax(2), 0)
    accuracy = check("logits", ["tokens", 5], reference, ruined(reference, ~REAL), labels=labels)
    assert (accuracy.reference_score, accuracy.score, accuracy.warnings) == (1, 1, [])


def test_a_padded_position_is_never_the_answer(check):
    reference = values(LENGTH)
    labels = np.where(REAL, reference, -9).argmax(1)
    accuracy = check("start_logits", ["tokens"], reference, ruined(reference, ~REAL), labels=labels)
    assert (accuracy.reference_score, accuracy.score) == (1, 1)


def test_the_users_metric_gets_the_outputs_whole(check):
    reference = values(LENGTH, 5)
    accuracy = check("logits", ["tokens", 5], reference, reference, metric=lambda out, _: out["logits"].size)
    assert accuracy.score == reference.size
