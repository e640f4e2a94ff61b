"""What outputs are read as, and each task's own figures, on outputs that are written by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from sklearn.metrics import jaccard_score, r2_score

from airflow_edge_provider.accuracy.compare import check_outputs, compare_outputs
from airflow_edge_provider.accuracy.gate import NOTHING_COMPARED, AccuracyOptions, describe_accuracy
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.night import loss
from airflow_edge_provider.night.budget import Budget, over_budget
from airflow_edge_provider.records import Accuracy, Loss
from tests.support.cells import cell
from tests.support.detections import LAYOUTS, RUINS, scenes, yolov8

GATE = AccuracyOptions()


def compare_scenes(layout, reference, candidate, gate=GATE):
    return compare_outputs(map(LAYOUTS[layout], reference), map(LAYOUTS[layout], candidate), gate)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_recognized_and_gives_the_same_verdicts(layout):
    found, random = scenes(), np.random.default_rng(1)
    noise = np.float32([0.5, 0.5, 0.5, 0.5, 0.01, 0])
    noisy = [random.permutation(rows + noise * random.normal(size=rows.shape)) for rows in found]
    noisy[0] = noisy[0][1:]
    accuracy, boxes = compare_scenes(layout, found, noisy), sum(map(len, found))
    assert (accuracy.model_task, accuracy.reasons, accuracy.samples) == ("detection", [], 12)
    assert layout.partition(":")[0] in accuracy.inferred
    assert accuracy.agreement == pytest.approx(1 - 1 / (2 * boxes - 1))
    for name, ruin in RUINS.items():
        ruined = compare_scenes(layout, found, list(map(ruin, found)))
        assert "F1" in ruined.reasons[0] and ruined.task_error > 0.05, name


@pytest.mark.parametrize("layout", ["classes first, without objectness", "with a softmax", "decoded: padded"])
def test_a_small_class_that_is_lost_fails_although_the_whole_agrees(layout):
    found = scenes(count=30)
    for index, rows in enumerate(found):
        rows[:, 5] %= 4
        rows[0, 5] = 4 if index < 3 else 0
    accuracy = compare_scenes(layout, found, [rows[rows[:, 5] != 4] for rows in found])
    assert accuracy.agreement > 0.97
    assert accuracy.reasons == ["agreement is below half of min_agreement 0.9 for 'class 4' (0.00)"]


@pytest.mark.parametrize(
    ("layout", "cut"), [("classes first, without objectness", 0.25), ("decoded: padded", 0.4)]
)
def test_a_box_that_crosses_the_threshold_by_a_hair_is_no_loss(layout, cut):
    found = scenes(count=30)
    for rows in found[::6]:
        rows[0, 4] = cut + 0.01
    lower = [rows - np.float32([0, 0, 0, 0, 0.02, 0]) for rows in found]
    kept = [rows[rows[:, 4] > cut] if "decoded" in layout else rows for rows in lower]
    assert compare_scenes(layout, found, kept).agreement == 1
    for rows in found:
        rows[:, 4] = cut + 0.01
    assert compare_scenes(layout, found, [rows[:0] for rows in found]).agreement == 0


@pytest.mark.parametrize("layout", ["classes first, without objectness", "with a softmax"])
def test_a_raw_detectors_lowest_score_is_no_threshold(layout):
    found = scenes()
    for rows in found:
        rows[:, 4] = 0.65
    assert not compare_scenes(layout, found, [rows[: max(len(rows) - 1, 1)] for rows in found]).passed


def test_a_row_of_nan_fails_although_it_has_no_partner():
    found = scenes()
    broken = [np.vstack([found[0], np.full((1, 6), np.nan, "f")]), *found[1:]]
    assert "NaN" in compare_scenes("decoded: one table", found, broken).reasons[0]
    assert "itself gives NaN in 'y'" in compare_scenes("decoded: one table", broken, broken).warnings[0]


def test_a_detector_that_finds_nothing_does_not_pass_against_itself():
    nothing = [rows[:0] for rows in scenes()]
    for layout in ("classes first, without objectness", "with a softmax", "decoded: padded"):
        assert compare_scenes(layout, nothing, nothing).reasons == [NOTHING_COMPARED]


def test_a_detectors_values_are_limited_only_where_the_user_says_so_but_must_be_finite():
    runs = [{"y": yolov8(rows)} for rows in scenes()]
    idle = [{"y": run["y"].copy()} for run in runs]
    for run in idle:
        run["y"][0, 10:, :4] *= 3
    assert compare_outputs(runs, idle, GATE).passed
    assert "cosine" in compare_outputs(runs, idle, AccuracyOptions(min_cosine=0.999)).reasons[0]
    idle[3]["y"][0, -1, 0] = np.nan
    assert "NaN" in compare_outputs(runs, idle, GATE).reasons[0]


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 12), st.sampled_from(["with a softmax", "decoded: counted"]))
def test_a_detectors_figures_do_not_depend_on_the_batch(seed, size, layout):
    sides = scenes(seed), [rows[1:] for rows in scenes(seed)]
    runs = [list(map(LAYOUTS[layout], side)) for side in sides]
    batched = (
        [
            {name: np.concatenate([run[name] for run in side[at : at + size]]) for name in side[0]}
            for at in range(0, 12, size)
        ]
        for side in runs
    )
    one, many = compare_outputs(*runs, GATE), compare_outputs(*batched, GATE)
    assert (many.samples, many.agreement, many.task_error) == pytest.approx(
        (12, one.agreement, one.task_error)
    )


def from_text(outputs):
    rows = outputs["packed"].reshape(-1, 6)[:, ::-1]
    return rows[:, :4], rows[:, 4], rows[:, 5]


def test_the_users_function_decodes_any_other_layout():
    found = scenes()
    runs, shifted = (
        [{"packed": rows[:, ::-1].ravel()} for rows in side] for side in (found, map(RUINS["shifted"], found))
    )
    gate = AccuracyOptions(decode=f"{__name__}:from_text")
    accuracy = compare_outputs(runs, runs, gate)
    assert (accuracy.agreement, accuracy.decode, gate.runs_user_code) == (1, gate.decode, True)
    assert not compare_outputs(runs, shifted, gate).passed
    assert AccuracyOptions(decode=from_text).model_dump(mode="json")["decode"] == gate.decode
    with pytest.raises(InputError, match="decode failed: KeyError"):
        compare_outputs(runs, runs, AccuracyOptions(decode=lambda outputs: outputs["other"]))
    with pytest.raises(
        InputError, match=r"(?s)packed float32\[\d+\]\) cannot be read as detection.*set decode"
    ):
        compare_outputs(runs, runs, AccuracyOptions(model_task="detection"))


@pytest.mark.parametrize("options", [{"decode": "yolov8"}, {"decode": "yolo", "model_task": "embedding"}])
def test_a_layout_that_cannot_be_meant_is_refused(options):
    with pytest.raises(ValidationError, match="decode"):
        AccuracyOptions(**options)


def masks(seed=0, count=6):
    return np.random.default_rng(seed).integers(0, 4, (count, 3, 4)).repeat(8, 1).repeat(8, 2)


def logits_of(classes):
    return (8 * np.eye(4, dtype="f")[classes] - 3).transpose(0, 3, 1, 2)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def probabilities(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "output", "task", "sure"),
    [
        ("embedding", probabilities(normal(20, 32)), "classification", True),
        ("logits", normal(20, 32) / np.linalg.norm(normal(20, 32), axis=1, keepdims=True), "embedding", True),
        ("y", normal(20, 32), "classification", False),
        ("y", normal(20, 1), "regression", False),
        ("y", logits_of(masks()), "segmentation", True),
        ("y", probabilities(logits_of(masks())).transpose(0, 2, 3, 1), "segmentation", True),
        ("y", masks().astype("u1"), "segmentation", True),
        ("y", logits_of(masks())[:, :3] / 10 + 0.4, None, False),  # a picture
        ("y", normal(4, 16, 8, 8), None, False),
        ("y", normal(4, 20, 30), None, False),
        ("y", probabilities(normal(4, 9, 50)).transpose(0, 2, 1), None, False),
    ],
)
def test_the_values_decide_before_the_name_and_a_doubt_is_said(name, output, task, sure):
    accuracy = compare_outputs([{name: output}], [{name: output}], GATE)
    assert (accuracy.model_task, accuracy.passed) == (task, True)
    assert ("unsure (set model_task)" not in describe_accuracy(accuracy)) == sure


@pytest.mark.parametrize(
    "form", [logits_of, lambda m: logits_of(m).transpose(0, 2, 3, 1), lambda m: m[:, None]]
)
def test_mean_iou_equals_scikit_learns(form):
    labels, reference = masks(), masks()
    reference[:, :3] = 0
    candidate = np.roll(reference, 2, 2)
    labels[:, :, :5] = 255
    accuracy = compare_outputs([{"y": form(reference)}], [{"y": form(candidate)}], GATE, labels=labels)
    known = labels != 255
    pairs = (labels[known], reference[known]), (labels[known], candidate[known]), (reference, candidate)
    expected = [jaccard_score(a.ravel(), b.ravel(), average="macro") for a, b in pairs]
    assert [accuracy.reference_score, accuracy.score, accuracy.agreement] == pytest.approx(expected)
    assert (accuracy.metric, accuracy.passed) == ("miou", False)


def test_black_and_white_masks_are_not_all_ignored():
    truth = masks() > 1
    logits, empty = np.where(truth, 4, -4)[:, None] + normal(6, 1, 24, 32) / 10, np.full((6, 1, 24, 32), -4.5)
    accuracy = compare_outputs([{"y": logits}], [{"y": empty}], GATE, labels=truth * 255)
    assert (accuracy.reference_score, accuracy.score) == pytest.approx((1, np.mean(~truth) / 2))


def test_masks_in_another_class_order_leave_the_check_unverified():
    runs = [{"y": logits_of(masks())}]
    accuracy = compare_outputs(runs, runs, GATE, labels=np.array([0, 2, 3, 1])[masks()])
    assert (accuracy.passed, accuracy.verified) == (True, False)
    assert "the preprocessing or the class order" in accuracy.warnings[0]
    assert "random" not in describe_accuracy(accuracy)
    # That is no reason to let a ruined model through.
    ruined = compare_outputs(runs, [{"y": -runs[0]["y"]}], GATE, labels=np.array([0, 2, 3, 1])[masks()])
    assert (ruined.passed, ruined.verified) == (False, True)


def test_an_embedding_that_loses_its_neighbours_fails_although_its_cosine_is_high():
    gate, vectors = AccuracyOptions(model_task="embedding"), 20 + normal(100, 64)
    ruined = compare_outputs([{"y": vectors}], [{"y": 20 + normal(100, 64, seed=1)}], gate)
    assert ruined.cosine > 0.99 and ruined.agreement < 0.3 and "neighbours" in ruined.reasons[0]
    noisy = compare_outputs([{"y": vectors}], [{"y": vectors + normal(100, 64, seed=1) / 20}], gate)
    assert (noisy.passed, noisy.top1_agreement, noisy.inferred) == (True, None, None)


def test_a_regressions_column_is_judged_against_its_own_spread():
    gate, values = AccuracyOptions(model_task="regression"), normal(200, 3) * [100, 1, 0] + [0, 1000, 7]
    moved = values + np.array([2, 0.3, 0]) * values.std(0).clip(max=1)
    check = check_outputs([{"y": values}], [{"y": moved}], gate)
    assert check.accuracy.cosine > 0.9999 and check.accuracy.agreement == pytest.approx(0.7)
    assert "column 1" in check.accuracy.reasons[0] and "column 1" in check.damage().samples[0].candidate.text


def test_every_output_of_a_regression_is_judged_against_its_spread():
    ours = {"angle": normal(50, 1), "speed": 1000 + normal(50, 1, seed=1), "embedding": normal(50, 32)}
    accuracy = compare_outputs([ours], [ours | {"speed": ours["speed"][::-1]}], GATE)
    assert accuracy.cosine > 0.9999 and "column 0 of 'speed'" in accuracy.reasons[0]


def test_a_guess_of_class_scores_that_checks_nothing_is_warned_of():
    runs = [{"y": normal(50, 3) + np.float32([0, 1000, 40])}]
    assert "same top class" in compare_outputs(runs, runs, GATE).warnings[0]
    assert not compare_outputs(runs, runs, AccuracyOptions(model_task="regression")).warnings


def test_labels_that_are_amounts_mean_regression():
    values = normal(50, 3)
    gate = AccuracyOptions(metric=lambda outputs, labels: -np.abs(outputs["y"] - labels).mean())
    accuracy = compare_outputs([{"y": values}], [{"y": values + 0.01}], gate, labels=values)
    assert (accuracy.model_task, accuracy.inferred) == ("regression", "from the labels")
    assert (accuracy.reference_score, accuracy.score) == pytest.approx((0, -0.01), abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_a_regressions_default_score_is_r2(seed):
    random = np.random.default_rng(seed)
    targets = random.normal(5, random.uniform(1, 9, 3), (40, 3))
    sides = [(targets + random.normal(0, noise, targets.shape)).astype("f") for noise in (0.3, 0.9)]
    runs = ([{"a": rows[:, :1], "b": rows[:, 1:]} for rows in np.split(side, 4)] for side in sides)
    labels = np.vstack([np.full((1, 3), np.nan), targets[1:]])
    accuracy = compare_outputs(*runs, AccuracyOptions(model_task="regression"), labels=labels)
    expected = [r2_score(targets[1:], side[1:]) for side in sides]
    assert (accuracy.metric, [accuracy.reference_score, accuracy.score]) == ("r2", pytest.approx(expected))


def test_targets_in_another_unit_leave_it_unverified_and_those_of_no_output_are_refused():
    values, gate = normal(50, 3), AccuracyOptions(model_task="regression")
    runs = [{"y": values}]
    assert not compare_outputs(runs, runs, gate, labels=values + 100).verified
    with pytest.raises(InputError, match="not the targets of any output"):
        compare_outputs(runs, runs, gate, labels=values[:, :2])


@pytest.mark.parametrize("task", ["embedding", "regression"])
def test_too_few_samples_for_an_agreement_are_said(task):
    few, enough = (
        compare_outputs(
            [{"y": normal(count, 20)}], [{"y": normal(count, 20)}], AccuracyOptions(model_task=task)
        )
        for count in (7, 8)
    )
    assert (few.agreement, enough.agreement, enough.warnings) == (None, 1, [])
    assert "needs 8 samples" in few.warnings[0]


def test_a_foregrounds_logits_that_lose_a_small_object_fail_although_their_cosine_is_high():
    empty = normal(6, 1, 64, 64) / 5 - 10
    logits = empty.copy()
    logits[:, :, 10:15, 10:15] = 3
    accuracy = compare_outputs([{"y": logits}], [{"y": empty}], GATE)
    assert accuracy.cosine > 0.99 and "IoU of its masks" in accuracy.reasons[0]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_a_segmenter_may_have_more_classes_than_rows(order):
    logits = (8 * np.eye(40)[masks()] + normal(40)).transpose(order)
    accuracy = compare_outputs([{"y": logits}], [{"y": logits}], GATE, labels=masks())
    assert (accuracy.metric, accuracy.score) == ("miou", 1)


def test_a_classifiers_damage_names_its_worst_class_and_samples():
    labels = np.arange(100) % 5
    wrong = np.where((labels == 3) & (np.arange(100) < 50), 1, labels)
    reference, candidate = ([{"y": 9 * np.eye(5)[classes] - 1}] for classes in (labels, wrong))
    damage = check_outputs(reference, candidate, GATE, labels=labels).damage()
    assert [(lost.name, lost.reference_score, lost.score) for lost in damage.classes] == [("class 3", 1, 0.5)]
    first = damage.samples[0]
    assert (first.name, first.reference.text, first.candidate.text) == (
        "sample 3",
        "class 3 100%",
        "class 1 100%",
    )
    assert check_outputs(reference, reference, GATE, labels=labels).damage() is None


def test_a_classifiers_rare_class_is_lost_although_its_accuracy_hardly_falls():
    labels = np.where(np.arange(2000) < 20, 4, np.arange(2000) % 4)
    reference, candidate = ([{"y": 9 * np.eye(5)[classes] - 1}] for classes in (labels, labels % 4))
    check = check_outputs(reference, candidate, GATE, labels=labels)
    assert check.accuracy.score == 0.99
    assert check.lost_classes() == {"class 4": "the accuracy of 'class 4' fell from 1.000 to 0.000"}


def scored(score, metric, samples=1000):
    figures = {"max_diff": None, "mean_diff": None, "cosine": None, "passed": True, "verified": True}
    return Accuracy(**figures, score=score, metric=metric, samples=samples)


def test_perplexity_is_better_when_lower():
    def worse(before, after, lost=0):
        return [
            f.detail for f in loss.of_summed_accuracy(Loss(accuracy={"score": lost}), before, after, 0.02)
        ]

    before = scored(20, "perplexity")
    assert worse(before, scored(15, "perplexity")) == worse(before, scored(20.3, "perplexity")) == []
    assert "perplexity rose from 20 to 21" in worse(before, scored(21, "perplexity"))[0]
    assert worse(before, scored(20.3, "perplexity"), lost=0.015)
    assert worse(before, scored(18, "perplexity", samples=1200))  # the same text in more tokens
    assert worse(before, scored(0.5, "top1")) == []
    budget = Budget(accuracy=25)
    assert [len(list(over_budget(cell(score=s, metric="perplexity"), budget))) for s in (20, 30)] == [0, 1]
