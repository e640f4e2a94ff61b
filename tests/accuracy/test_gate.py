"""Ruined outputs that a figure over the whole would hide, and light noise that must pass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from airflow_edge_provider.accuracy import compare as comparing
from airflow_edge_provider.accuracy.compare import compare_outputs
from airflow_edge_provider.accuracy.equivalence import check_equivalence
from airflow_edge_provider.accuracy.gate import NOTHING_COMPARED, AccuracyOptions

GATE = AccuracyOptions()
seeded = settings(derandomize=True, deadline=None, max_examples=60)
seeds = st.integers(0, 999).map(np.random.default_rng)

RUINS = {
    "zeroed": lambda part, random: np.zeros_like(part),
    "halved": lambda part, random: part / 2,
    "shuffled": lambda part, random: random.permutation(part.ravel()).reshape(part.shape),
}


def compare(reference, candidate, gate=GATE, name="y", size=1):
    sides = (
        [{name: side[i : i + size]} for i in range(0, len(side), size)] for side in (reference, candidate)
    )
    return compare_outputs(*sides, gate)


@st.composite
def joined_outputs(draw):
    """An output in which some indexes of one axis are far smaller than the others."""
    random, shape = draw(seeds), [64, *draw(st.lists(st.integers(3, 9), min_size=1, max_size=3))]
    axis = draw(st.integers(1, len(shape) - 1))
    start = draw(st.integers(0, shape[axis] - 2))
    stop = start + draw(st.integers(1, 2))
    where = (slice(None),) * axis + (slice(start, stop),)
    signed = draw(st.booleans())
    output = random.normal(size=shape) if signed else random.uniform(size=shape)
    small = output[where] * draw(st.sampled_from([0.003, 1, 50] if signed else [0.3, 1, 50]))
    output *= np.abs(small).max() * draw(st.sampled_from([30, 640, 1e5]))
    output[where] = small
    indexes = str(start) if stop == start + 1 else f"{start}:{stop}"
    name = ", ".join(indexes if other == axis else ":" for other in range(len(shape)))
    return output.astype("f"), where, f"[{name}]", random


@seeded
@given(joined_outputs(), st.sampled_from(list(RUINS)), st.sampled_from(["y", "boxes"]), st.integers(1, 64))
def test_a_small_part_that_is_ruined_fails_and_is_named(case, ruin, name, size):
    output, where, part, random = case
    ruined = output.copy()
    ruined[where] = RUINS[ruin](output[where], random)
    accuracy = compare(output, ruined, name=name, size=size)
    assert accuracy.cosine > 0.99
    assert any(f"its part {part} " in reason for reason in accuracy.reasons)


@seeded
@given(joined_outputs(), st.sampled_from([None, 0, 1e-6, 1, 300]), st.integers(1, 64))
def test_light_noise_passes_also_in_a_part_that_is_nearly_constant(case, constant, samples):
    output, where, _, random = case
    noise = 0.03 * output * random.normal(size=output.shape)
    if constant is not None:
        output[where] = constant + 1e-6 * random.normal(size=output[where].shape)
        noise[where] = 1e-3 * max(constant, 0.1) * random.normal(size=output[where].shape)
    assert compare(output[:samples], (output + noise)[:samples], name="features").reasons == []


@seeded
@given(seeds, st.integers(1, 16), st.sampled_from([4, 32, 1000]))
def test_even_noise_passes_however_few_the_samples(random, samples, width):
    output = random.normal(size=(samples, width))
    noise = 0.05 * np.sqrt((output**2).mean(1, keepdims=True)) * random.normal(size=output.shape)
    assert compare(output, output + noise, name="embedding").reasons == []


def yolo_head(logits):
    boxes = np.random.default_rng(0).uniform(0, 640, (len(logits), 4, logits.shape[2]))
    return np.concatenate([boxes, 1 / (1 + np.exp(-logits))], axis=1)


def test_a_detector_may_round_its_faint_scores_but_not_lose_a_class():
    random = np.random.default_rng(1)
    logits = random.normal(-9, 1.5, (16, 80, 400))
    logits[:, :6, :5] = random.normal(1, 1, (16, 6, 5))
    noisy = yolo_head(logits + random.normal(0, 0.3, logits.shape))
    noisy[:, 4:] = np.round(noisy[:, 4:] * 255) / 255
    assert compare(yolo_head(logits), noisy).reasons == []
    noisy[:, 7] = 0
    assert "'class 3' (0.00)" in compare(yolo_head(logits), noisy).reasons[0]
    noisy[:, 4:] = 0
    assert not compare(yolo_head(logits)[:1], noisy[:1]).passed
    assert compare(yolo_head(logits), noisy, AccuracyOptions(min_agreement=0)).passed


def test_one_changed_sample_does_not_ruin_its_class():
    scores = np.eye(200) * 0.9 + 0.0005
    assert compare(scores, scores[[1, *range(1, 200)]], name="probs").reasons == []


def test_masked_values_do_not_hide_the_others():
    random = np.random.default_rng(0)
    hidden = random.random((8, 6, 40)) < 0.3
    output, other = (np.where(hidden, -1e9, random.normal(size=hidden.shape)) for _ in range(2))
    assert not compare(output, other).passed
    assert compare(output, np.where(hidden, output, output * 1.01)).passed


@pytest.mark.parametrize(("kind", "zero"), [("u1", 0), ("i1", -128)])
@pytest.mark.parametrize("name", ["probs", "output"])
def test_byte_scores_are_judged_by_their_top_class(kind, zero, name):
    def scores(logits):
        return (np.round(255 * np.exp(logits) / np.exp(logits).sum(1, keepdims=True)) + zero).astype(kind)

    random = np.random.default_rng(0)
    logits = 6 * random.normal(size=(64, 1000))
    wrong = compare(scores(logits), scores(-logits), name=name)
    assert (wrong.top1_agreement, wrong.passed, wrong.cosine < 0.1) == (0, False, True)
    assert compare(scores(logits), scores(logits + random.normal(0, 0.03, logits.shape)), name=name).passed


@seeded
@given(
    seeds,
    st.sampled_from(["u1", "i1", "i4", "i8", "?", "f4", "U3"]),
    st.sampled_from([(400,), (16, 64), (4, 16, 16), (4, 2, 16, 16)]),
    st.sampled_from([0, 1, 100]),
)
def test_agreement_on_background_proves_nothing(random, kind, shape, background):
    background = background % 2 if kind == "?" else background
    blank = np.full(shape, background)
    found = blank.copy()
    places = random.choice(blank.size, blank.size // 25, replace=False)
    found.flat[places] = 1 - background if kind == "?" else background + random.integers(1, 4, len(places))
    nearly = found.copy()
    nearly.flat[places[0]] = background
    found, blank, nearly = (array.astype(kind) for array in (found, blank, nearly))
    options = {"name": "hidden", "size": 4}
    assert not compare(found, blank, **options).passed
    assert not compare(blank, found, **options).passed
    if kind != "f4":  # floats also meet the limits for amounts
        assert compare(found, nearly, **options).top1_agreement == 1 - 1 / len(places)


def test_a_byte_image_may_differ_by_rounding():
    image = np.random.default_rng(0).integers(1, 255, (2, 3, 16, 16))
    assert compare(image.astype("u1"), (image + 1).astype("u1")).passed


def test_a_classifier_that_loses_its_rare_class_fails():
    scores = np.float32([[5.2, 5]] * 95 + [[5, 5.2]] * 5)
    gate = AccuracyOptions(model_task="classification")
    assert "(without the background, 0) 0/5" in compare(scores, scores[[0] * 100], gate).reasons[0]
    assert compare(scores, scores[[*range(99), 0]]).top1_agreement == 0.99


@pytest.mark.parametrize(
    "outputs",
    [
        {"mask": np.zeros((1, 8, 8), "u1")},
        {"ids": np.full((1, 16), -1)},
        {"map": np.zeros((1, 8, 8), "f")},
        {"boxes": np.zeros((0, 4), "f"), "count": np.zeros(1, int)},
    ],
)
def test_a_check_with_nothing_to_compare_does_not_pass(outputs):
    runs = [outputs] * 8
    assert compare_outputs(runs, runs, GATE).reasons == [NOTHING_COMPARED]
    same = check_equivalence(zip(runs, runs, strict=True), 1e-3, verified=True)
    assert (same.passed, same.verified) == (True, False)
    runs = [outputs | {"y": np.float32([[1, 2]])}] * 8
    accuracy = compare_outputs(runs, runs, GATE)
    assert accuracy.passed
    assert "proves nothing" in accuracy.warnings[0]


def detections(random, runs=24):
    counts = [3, *random.integers(0, 12, runs - 1)]
    return [
        {
            "boxes": random.uniform(0, 640, (count, 4)),
            "scores": random.uniform(0.3, 1, count),
            "classes": random.integers(0, 5, count),
        }
        for count in counts
    ]


def one_fewer(runs, number=0):
    return [{name: rows[int(at == number) :] for name, rows in run.items()} for at, run in enumerate(runs)]


@seeded
@given(seeds, st.booleans(), st.booleans())
def test_one_box_more_or_fewer_is_one_disagreement(random, more, batched):
    found = detections(random)
    other = []
    for run in one_fewer(found):
        order = random.permutation(len(run["boxes"]))
        run = run | {"boxes": run["boxes"] + random.normal(size=run["boxes"].shape)}
        other.append({name: rows[order] for name, rows in run.items()})
    boxes = sum(len(run["boxes"]) for run in found)
    sides = [
        [{name: rows[None] if batched else rows for name, rows in run.items()} for run in side]
        for side in (found, other)
    ]
    accuracy = compare_outputs(*sides[:: -1 if more else 1], GATE)
    assert (accuracy.reasons, accuracy.samples) == ([], 24)
    assert accuracy.top1_agreement == pytest.approx(1 - 1 / (2 * boxes - 1))
    assert not check_equivalence(zip(*sides, strict=True), 1e9, verified=True).passed


@pytest.mark.parametrize(
    "ruin",
    [
        lambda run: {name: rows[:0] for name, rows in run.items()},
        lambda run: {name: np.concatenate([rows, rows]) for name, rows in run.items()},
        lambda run: run | {"classes": run["classes"][::-1]},
        lambda run: run | {"boxes": run["boxes"] + 150},
    ],
    ids=["blind", "doubled", "classes on other boxes", "shifted"],
)
def test_wrong_boxes_fail_where_their_number_varies(ruin):
    found = detections(np.random.default_rng(0))
    accuracy = compare_outputs(found, map(ruin, one_fewer(found)), GATE)
    assert "the share of rows that both models give" in accuracy.reasons[0]


def test_a_first_extra_box_late_in_the_data_is_no_wrong_shape(monkeypatch):
    monkeypatch.setattr(comparing, "_LOOK_AHEAD_BYTES", 0)
    found = detections(np.random.default_rng(0))[::-1]
    assert compare_outputs(found, one_fewer(found, 23), GATE).reasons == []


def test_generated_ids_keep_their_order():
    ids = [{"ids": np.arange(count)[None]} for count in (20, 30)]
    assert compare_outputs(ids, [{"ids": ids[0]["ids"][:, 1:]}, ids[1]], GATE).passed
    assert not compare_outputs(ids, [{"ids": run["ids"][:, :0:-1]} for run in ids], GATE).passed


def test_a_metric_gets_each_runs_own_rows():
    found, seen = detections(np.random.default_rng(0)), []
    gate = AccuracyOptions(metric=lambda outputs, _: seen.append(outputs["boxes"]) or 1)
    compare_outputs(found, one_fewer(found), gate)
    assert [(len(runs), len(runs[0])) for runs in seen] == [(24, 3), (24, 2)]


def test_a_drop_given_in_points_is_refused_but_a_metric_has_its_own_scale():
    with pytest.raises(ValidationError, match=r"0\.02 is two points"):
        AccuracyOptions(max_accuracy_drop=2)
    assert AccuracyOptions(max_accuracy_drop=2, metric="scores:bleu").max_accuracy_drop == 2


@pytest.mark.parametrize("name", ["logits", "y"])
@pytest.mark.parametrize("shape", [(64, 4), (64, 1000), (8, 8, 10)])
@pytest.mark.parametrize("ruin", ["shifted", "constant"])
def test_whole_numbers_as_logits_do_not_let_a_ruined_classifier_pass_as_a_mask(name, shape, ruin):
    """Nearly every value is the same on both sides, and the cosine is close to 1."""
    classes = np.random.default_rng(0).integers(0, shape[-1], shape[:-1])
    wrong = (classes + 1) % shape[-1] if ruin == "shifted" else np.zeros_like(classes)
    reference, ruined = (100 + np.eye(shape[-1], dtype="f")[side] for side in (classes, wrong))
    assert compare(reference, reference, name=name).passed
    accuracy = compare(reference, ruined, name=name)
    assert accuracy.cosine > 0.99 and accuracy.top1_agreement < 0.5 and not accuracy.passed


def test_among_many_logits_and_few_samples_the_unluckiest_one_is_no_ruined_part():
    """Of 1,000 logits, one is small on all 8 samples by chance, so even noise is large beside it."""
    for seed in range(20):
        random = np.random.default_rng(seed)
        logits = random.normal(0, 1, (8, 1000))
        logits[:, [7, 188]] = random.choice([-1, 1], (8, 2)) * [1, 0.1]
        noisy = logits + random.choice([-0.06, 0.06], logits.shape)
        gate = AccuracyOptions(min_agreement=0, min_cosine=0.99)
        assert compare_outputs([{"logits": logits}], [{"logits": noisy}], gate).reasons == []
        noisy[:, 7] = 0
        (reason,) = compare_outputs([{"logits": logits}], [{"logits": noisy}], gate).reasons
        assert "[:, 7]" in reason
