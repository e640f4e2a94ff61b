"""A model's outputs against a reference's: the figures, and whether they pass the gate."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, tee, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from airflow_edge_provider.accuracy.gate import (
    NOTHING_COMPARED,
    ROUNDING,
    UNSURE,
    AccuracyOptions,
    near_chance,
)
from airflow_edge_provider.accuracy.interface import Reading, read_outputs
from airflow_edge_provider.accuracy.output_tally import FEW_MISSES, OutputTally
from airflow_edge_provider.accuracy.pictures import show_damage
from airflow_edge_provider.accuracy.scoring import LabelScorer, MetricScorer, TargetScorer
from airflow_edge_provider.accuracy.tasks.base import Evaluation, Evaluator, Truth
from airflow_edge_provider.accuracy.tasks.segmentation import is_masks
from airflow_edge_provider.accuracy.tasks.vectors import MIN_SAMPLES
from airflow_edge_provider.accuracy.varying_rows import Pair, Tables
from airflow_edge_provider.agent.batches import Feed, Outputs
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Accuracy, words
from airflow_edge_provider.records.damage import Damage

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset

_WORST = {"max_diff": max, "mean_diff": max, "cosine": min, "relative_error": max, "top1_agreement": min}
_LOOK_AHEAD_BYTES = 32 << 20  # of outputs, from which to tell the task, and whose number of rows varies
# By metric: its name for one class, and the score and the number of labels from which a fall is no chance.
_CLASS_FIGURES = {"map": ("AP", 0.2, 10), "miou": ("IoU", 0.2, 10), "top1": ("accuracy", 0.5, 20)}
_MIN_FOUND = 10
_COLLAPSED = 0.25  # a class that keeps less than this share is lost; retraining alone does not do that


@dataclass(frozen=True)
class Check:
    accuracy: Accuracy
    _evaluator: Evaluator | None
    _evaluation: Evaluation
    comparable: bool  # whether both models gave the same outputs, in the same shapes and types
    other_failures: list[str]  # the reasons of outputs that the task's own figure does not cover

    def damage(self) -> Damage | None:
        """The classes that lost most and the samples that changed most. It reads their pictures."""
        return show_damage(self._evaluator, self._evaluation) if self._evaluator else None

    def lost_classes(self) -> dict[str, str]:
        """A mean over many classes hides the loss of one. By name: how its score on the labels collapsed."""
        scores, evaluator = self._evaluation.scores, self._evaluator
        if not (scores and scores.by_class):
            return {}
        figure, least_score, least_labels = _CLASS_FIGURES[scores.metric]
        name_of = (evaluator or Evaluator(Truth())).class_name
        return {
            name_of(number): f"the {figure} of {name_of(number)!r} fell from {before:.3f} to {after:.3f}"
            for number, (before, after, count) in scores.by_class.items()
            if count >= least_labels and before >= least_score and after < before * _COLLAPSED
        }

    def unmatched_classes(self) -> dict[str, float]:
        """The agreement on classes that the reference finds often, and the model seldom."""
        if not self._evaluator:
            return {}
        return {
            self._evaluator.class_name(number): agreement
            for number, (agreement, found) in sorted(self._evaluation.by_class.items())
            if found >= _MIN_FOUND and agreement < _COLLAPSED
        }

    def scores_on(self, classes: Collection[int] | None) -> tuple[float, float] | None:
        """Both scores on these classes alone; by default, up to the last that the reference gets right.

        ``None`` where that leaves out no labelled class.
        """
        scores = self._evaluation.scores
        by_class = scores.by_class if scores else {}
        if classes is None:
            classes = range(1 + max((number for number, row in by_class.items() if row[0]), default=-1))
        rows = np.array([row for number, row in by_class.items() if number in classes])
        if not scores or len(rows) in (0, len(by_class)):
            return None
        before, after = np.average(rows[:, :2], 0, rows[:, 2] if scores.metric == "top1" else None)
        return float(before), float(after)


def compare_outputs(
    reference: Iterable[Feed], candidate: Iterable[Feed], gate: AccuracyOptions, **options: Any
) -> Accuracy:
    """The figures of ``check_outputs``."""
    return check_outputs(reference, candidate, gate, **options).accuracy


def check_outputs(
    reference: Iterable[Feed],
    candidate: Iterable[Feed],
    gate: AccuracyOptions,
    *,
    data: Dataset | None = None,
    labels: np.ndarray | None = None,
    verified: bool | None = None,
    scored: bool = True,
    by_task: bool = True,
) -> Check:
    """Compare every output of the reference, a run at a time. Both sides must be batched alike.

    An output has its samples along its first axis, if it has an axis for them, as ``Dataset.trim`` gives it.
    ``passed`` says only whether the figures meet the gate. Where ``verified`` is false they come from
    random data and prove nothing either way, so callers do not reject on them. Without ``scored`` the
    labels and the metric are left out, and without ``by_task`` what the outputs mean.
    """
    reasons: list[str] = []

    def runs() -> Iterator[Pair]:
        for expected, actual in zip_longest(reference, candidate):
            if expected is None or actual is None:
                reasons.append("the model and the reference gave outputs for different numbers of samples")
                return
            yield expected, actual

    verified = (data is None or not data.synthetic) if verified is None else verified
    rest = runs()
    first = _look_ahead(rest)
    truth = _truth(data, labels)
    reading = _read([pair[0] for pair in first], gate, truth, verified) if by_task else Reading()
    scorer, warnings = _scorer(gate, truth, reading) if scored else (None, [])
    if scorer or not scored:
        truth = replace(truth, labels=None, label_kind=None)
    # In random data a model finds nothing, or only noise, so there the values alone are compared.
    evaluator = reading.evaluator(truth) if reading.evaluator and verified else None
    layout = reading.layout if evaluator else None

    tables = Tables(first, one_sample=len(first) == 1 and _stated_samples(first[0]) == 1)
    tallies: dict[str, OutputTally] = {}
    samples = 0
    for pair in chain(first, rest):
        if scorer:
            scorer.add(*pair)
        expected, actual = tables.align(pair)
        fixed = (array for name, array in expected.items() if array.ndim and name not in tables.by_output)
        count = _stated_samples(pair) or (layout.samples(pair[0]) if layout else next(map(len, fixed), 1))
        if evaluator and _can_evaluate(reading, pair, count):
            evaluator.add(*pair, range(samples, samples + count))
        else:
            evaluator = None
        samples += count
        for name, array in expected.items():
            tally = tallies.setdefault(name, OutputTally(name, holds_scores=name in reading.class_outputs))
            tally.table = tables.by_output.get(name)
            if name not in actual:
                tally.fault = f"is missing (found: {', '.join(actual)})"
                continue
            tally.check_nan(pair[0][name], pair[1][name])
            if not (layout and name in layout.outputs and array.shape != actual[name].shape):
                tally.add(array, actual[name])

    faulty = any(tally.fault for tally in tallies.values())
    if layout and not evaluator and not faulty:
        reasons.append(
            f"the outputs {', '.join(layout.outputs)} have other shapes or types than the reference's"
        )
    comparable = bool(tallies) and not reasons and not faulty
    evaluator = evaluator if comparable else None
    evaluation = evaluator.result() if evaluator else Evaluation()
    if scorer and comparable:
        evaluation.scores = scorer.scores(samples)
    scores = evaluation.scores
    if comparable and verified and truth.label_kind in ("boxes", "masks") and not scores:
        raise InputError(
            f"the labels' {truth.label_kind} give no score", "label some objects, or leave them out"
        )

    unlimited = reading.outputs if evaluator and not gate.limits_values(reading.task) else ()
    results = {
        name: tally.judge(gate, samples, limited=name not in unlimited) for name, tally in tallies.items()
    }
    reasons += _missed_agreement(evaluator, evaluation, gate) if evaluator else []
    reasons += [reason for result in results.values() for reason in result.reasons]
    if scores and not scores.reference - scores.candidate <= gate.max_accuracy_drop + ROUNDING:
        what = words.metric(scores.metric, "the metric" if gate.metric else "accuracy")
        reasons.append(
            f"{what} fell from {scores.reference:.4g} to "
            f"{scores.candidate:.4g}, more than max_accuracy_drop {words.limit(gate.max_accuracy_drop)}"
        )

    warnings += scores.warnings if scores else []
    if comparable and verified:
        warnings += _gaps(reading, evaluation, tallies.values())
    blank = [
        name for name, result in results.items() if result.blank and not (layout and name in layout.outputs)
    ]
    if not tallies:
        reasons.append("there were no outputs to compare")
    elif (evaluation.blank or len(blank) == len(results)) and not reasons:
        reasons.append(NOTHING_COMPARED)
    elif blank and verified:
        warnings.append(f"{', '.join(map(repr, blank))}: empty or one value throughout, which proves nothing")

    outputs = {name: dict.fromkeys(_WORST) | result.figures for name, result in results.items()}
    worst = {
        key: pick(
            (value for figures in outputs.values() if (value := figures[key]) is not None), default=None
        )
        for key, pick in _WORST.items()
    }
    accuracy = Accuracy.model_validate(
        worst
        | {"model_task": reading.task, "decode": reading.layout and reading.layout.name}
        | {"inferred": reading.inferred, "task_error": evaluation.error}
        | {"agreement": worst["top1_agreement"] if evaluation.agreement is None else evaluation.agreement}
        | (
            {"reference_score": scores.reference, "score": scores.candidate, "metric": scores.metric}
            if scores
            else {}
        )
        | {"passed": not reasons, "verified": verified, "samples": samples}
        | {"reasons": reasons, "warnings": warnings, "outputs": outputs}
    )
    # A failure stands, since it does not rest on the labels.
    if accuracy.passed and near_chance(accuracy):
        accuracy = accuracy.model_copy(update={"verified": False})
    covered = {*reading.outputs, *reading.class_outputs}
    others = [reason for name, result in results.items() if name not in covered for reason in result.reasons]
    return Check(accuracy, evaluator, evaluation, comparable, others)


def score_outputs(outputs: Iterable[Feed], gate: AccuracyOptions, data: Dataset) -> Accuracy:
    """A model's own score on the labels. With no reference, there is nothing for it to fail."""
    ours, again = tee(outputs)
    found = compare_outputs(ours, again, gate, data=data)
    if found.score is None:
        raise InputError("; ".join(found.warnings or found.reasons) or "no output fits", "pass a metric")
    own = found.model_dump(include={"model_task", "decode", "inferred", "metric", "score", "samples"})
    warnings = [text.replace("the reference itself", "the model") for text in found.warnings]
    figures = {"max_diff": None, "mean_diff": None, "cosine": None}
    return Accuracy(**own, **figures, passed=True, verified=not near_chance(found), warnings=warnings)


def check_labels(data: Dataset | np.ndarray | None, outputs: Feed, gate: AccuracyOptions) -> None:
    """Refuse labels that cannot be scored, from the reference's first run alone, before a job is started."""
    truth = _truth(None, data) if data is None or isinstance(data, np.ndarray) else _truth(data, None)
    reading = read_outputs([outputs], gate, truth)
    scorer, _ = _scorer(gate, truth, reading)
    if reading.layout and truth.data is not None and truth.label_kind == "boxes" and not scorer:
        truth.data.category_ids(reading.layout.class_count)
    if isinstance(scorer, LabelScorer | TargetScorer) and truth.labels is not None:
        sample = {name: np.atleast_1d(array)[:1] for name, array in outputs.items()}
        for _ in truth.labels:
            scorer.add(sample, sample)
        scorer.scores(len(truth.labels))


def read_as(outputs: Iterable[Feed], gate: AccuracyOptions, data: Dataset) -> Reading:
    """What one model's outputs mean, as a check would read them."""
    first = _look_ahead((run, {}) for run in outputs)
    return read_outputs([run for run, _ in first], gate, _truth(data, None))


def _truth(data: Dataset | None, labels: np.ndarray | None) -> Truth:
    if labels is not None:
        return Truth(data, np.asarray(labels), "values")
    return Truth() if data is None else Truth(data, data.labels, data.label_kind)


def _read(runs: list[Feed], gate: AccuracyOptions, truth: Truth, verified: bool) -> Reading:
    try:
        return read_outputs(runs, gate, truth)
    except InputError:
        if verified:
            raise
        return Reading()  # outputs for random data need not look like their task's


def _scorer(
    gate: AccuracyOptions, truth: Truth, reading: Reading
) -> tuple[MetricScorer | LabelScorer | TargetScorer | None, list[str]]:
    """For the scores that the task's evaluator does not give; and a warning where labels go unused."""
    if gate.metric is not None:
        return MetricScorer(gate.metric, truth.for_metric()), []
    if truth.labels is None or (reading.task == "segmentation" and is_masks(truth.labels)):
        return None, []
    # The names of subfolders are labels too, whatever the model does.
    from_folders = bool(truth.samples) and truth.geometry(0) is not None
    regression = reading.task == "regression" and bool(gate.model_task or not reading.class_outputs)
    if regression and not from_folders and truth.labels.dtype.kind in "fiub":
        return TargetScorer(truth.labels, reading.outputs), []
    without_classes = reading.task in ("detection", "segmentation") or regression
    if reading.task == "embedding" or (truth.samples and without_classes):
        return None, [f"the samples' classes were not used, since they give no score for {reading.task}"]
    return LabelScorer(truth.labels, reading.class_outputs), []


def _can_evaluate(reading: Reading, pair: Pair, samples: int) -> bool:
    reference, candidate = pair
    if not all(name in run and run[name].dtype.kind in "fiub" for run in pair for name in reading.outputs):
        return False
    if reading.layout:
        return reading.layout.fits(reference, candidate)
    sides = ((reference[name], candidate[name]) for name in reading.outputs)
    return all(a.shape == b.shape and a.shape[:1] == (samples,) and a.size for a, b in sides)


def _missed_agreement(evaluator: Evaluator, evaluation: Evaluation, gate: AccuracyOptions) -> list[str]:
    """Of the whole, and of each class: a small class can be lost without moving the whole."""
    if evaluation.agreement is None:
        return []
    limit, missed = f"min_agreement {words.limit(gate.min_agreement)}", []
    if evaluation.agreement < gate.min_agreement - ROUNDING:
        missed.append(
            f"{evaluation.what} is {words.beside(evaluation.agreement, gate.min_agreement, 3)}, below {limit}"
        )
    lost = [
        f"{evaluator.class_name(number)!r} ({agreement:.2f})"
        for number, (agreement, found) in sorted(evaluation.by_class.items(), key=lambda item: item[1])
        if found > FEW_MISSES and agreement < gate.min_agreement / 2
    ]
    if lost:
        missed.append(
            f"agreement is below half of {limit} for {', '.join(lost[:5])}{', ...' * (len(lost) > 5)}"
        )
    return missed


def _gaps(reading: Reading, evaluation: Evaluation, tallies: Iterable[OutputTally]) -> Iterator[str]:
    """What a passed check would seem to have covered, and did not."""
    if names := [repr(tally.name) for tally in tallies if tally.has_nan]:
        yield f"the reference itself gives NaN in {', '.join(names)}, so those values prove nothing"
    given = [found for _, found in evaluation.by_class.values()]
    guessed = reading.task == "classification" and UNSURE in str(reading.inferred)
    if guessed and len(given) == 1 and given[0] >= MIN_SAMPLES:
        yield "every sample has the same top class, so that proves nothing; set model_task"
    if reading.task in ("embedding", "regression") and evaluation.agreement is None:
        yield (
            f"only values were compared, since the agreement for {reading.task} needs "
            f"{MIN_SAMPLES} samples whose outputs differ and have one shape"
        )


def _stated_samples(pair: Pair) -> int | None:
    return pair[0].samples if isinstance(pair[0], Outputs) else None


def _look_ahead(pairs: Iterator[Pair]) -> list[Pair]:
    taken, size = [], 0
    for pair in pairs:
        taken.append(pair)
        size += sum(array.nbytes for feed in pair for array in feed.values())
        if size > _LOOK_AHEAD_BYTES and len(taken) > 1:
            break
    return taken
