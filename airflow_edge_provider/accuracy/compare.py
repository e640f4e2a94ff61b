"""A model's outputs against a reference's: the figures, and whether they pass the gate."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, tee, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from airflow_edge_provider.accuracy.gate import (
    NOTHING_COMPARED,
    AccuracyOptions,
)
from airflow_edge_provider.accuracy.heads.choose import UnclearHeadError
from airflow_edge_provider.accuracy.interface import Reading, read_outputs
from airflow_edge_provider.accuracy.lost_classes import AGAINST_BASELINE, lost, lost_scores
from airflow_edge_provider.accuracy.output_tally import Limits, OutputTally, Result
from airflow_edge_provider.accuracy.pictures import show_damage
from airflow_edge_provider.accuracy.scoring import LabelScorer, MetricScorer, Scores, TargetScorer
from airflow_edge_provider.accuracy.tasks.base import Evaluation, Evaluator, GroundTruth
from airflow_edge_provider.accuracy.tasks.catalog import TASKS
from airflow_edge_provider.accuracy.tasks.segmentation import is_masks
from airflow_edge_provider.accuracy.tasks.vectors import MIN_SAMPLES
from airflow_edge_provider.accuracy.varying_rows import Pair, Tables
from airflow_edge_provider.accuracy.violations import missed_agreement, missed_score
from airflow_edge_provider.agent.batches import Feed, Outputs
from airflow_edge_provider.data.masks import Masks, by_sample
from airflow_edge_provider.data.options import NO_LABELS
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Accuracy, Code, Meaning, Message, message, words
from airflow_edge_provider.records.damage import Damage

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset

_WORST = {"max_diff": max, "mean_diff": max, "cosine": min, "relative_error": max, "top1_agreement": min}
_SUSPECTS = {"r2": "the targets' unit", "ndcg": "the labels' direction (higher is more relevant)"}
_LOOK_AHEAD_BYTES = 32 << 20  # of outputs, from which to tell the task, and whose number of rows varies
_LOOK_AHEAD_RUNS = 1024  # small outputs take far more memory than their values do
_LOOK_AHEAD_WITHOUT_IMAGES = 64  # runs; only a detector may need many before it finds an object


@dataclass(frozen=True)
class GateResult:
    accuracy: Accuracy
    _evaluator: Evaluator | None
    _evaluation: Evaluation
    comparable: bool  # whether both models gave the same outputs, in the same shapes and types
    other_failures: list[str]  # the reasons of outputs that the task's own figure does not cover
    unscored_failures: list[str]  # and of those that the labels say nothing about

    def damage(self) -> Damage | None:
        """The classes that lost most and the samples that changed most. It reads their pictures."""
        return show_damage(self._evaluator, self._evaluation) if self._evaluator else None

    def lost_classes(self) -> dict[str, str]:
        """A mean over many classes hides the loss of one. By name: how its score on the labels collapsed."""
        scores, evaluator = self._evaluation.scores, self._evaluator
        if not (scores and scores.by_class):
            return {}
        figure, falls = lost_scores(scores)
        name_of = (evaluator or Evaluator(GroundTruth())).class_name
        return {
            name_of(number): f"the {figure} of {name_of(number)!r} fell from {before:.3f} to {after:.3f}"
            for number, (before, after) in falls.items()
        }

    def unmatched_classes(self) -> dict[str, float]:
        """The agreement on classes that the reference finds often, and the model seldom."""
        if not self._evaluator:
            return {}
        shares = lost(self._evaluation.by_class, AGAINST_BASELINE)
        return {self._evaluator.class_name(number): share for number, share in shares.items()}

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
    settled: Meaning | Reading | None = None,
    reference_data: Dataset | None = None,
) -> GateResult:
    """Compare every output of the reference, a run at a time. Both sides must be batched alike.

    An output has its samples along its first axis, if it has an axis for them, as ``Dataset.trim`` gives it.
    ``passed`` says only whether the figures meet the gate. Where ``verified`` is false they come from
    random data and prove nothing either way, so callers do not reject on them. Without ``scored`` the
    labels and the metric are left out, and without ``by_task`` what the outputs mean. ``settled`` is what
    is already known of that for the reference. ``reference_data`` is for a reference that got the samples
    in a form of its own. Padded positions count in no figure; only the user's metric sees them.
    """
    verified = (data is None or not data.synthetic) if verified is None else verified
    pairs = _Pairs(reference, candidate, data)
    settled = settled if by_task else Reading()
    truth = replace(_truth(data, labels), reference_data=reference_data)
    return _Comparison(pairs, gate, truth, verified, scored=scored, settled=settled).run()


class _Pairs:
    """Both models' runs, side by side. The first ones are read ahead."""

    def __init__(self, reference: Iterable[Feed], candidate: Iterable[Feed], data: Dataset | None) -> None:
        self.uneven = False
        self._rest = self._zipped(reference, candidate)
        self.first = _look_ahead(self._rest, data)

    def _zipped(self, reference: Iterable[Feed], candidate: Iterable[Feed]) -> Iterator[Pair]:
        for expected, actual in zip_longest(reference, candidate):
            if expected is None or actual is None:
                self.uneven = True
                return
            yield expected, actual

    def __iter__(self) -> Iterator[Pair]:
        return chain(self.first, self._rest)


class _Comparison:
    """One check: read what the outputs mean, tally every run, and judge the tallies."""

    def __init__(
        self,
        pairs: _Pairs,
        gate: AccuracyOptions,
        truth: GroundTruth,
        verified: bool,
        *,
        scored: bool = True,
        settled: Meaning | Reading | None = None,
        reference_name: str = "the reference itself",
    ) -> None:
        self._pairs, self._gate, self._verified, self._reference_name = pairs, gate, verified, reference_name
        first = pairs.first
        self._reading = _read([pair[0] for pair in first], gate, truth, verified, settled)
        self._scorer, self._unused_labels = _scorer(gate, truth, self._reading) if scored else (None, [])
        self._truth = replace(truth, labels=None, label_kind=None) if self._scorer or not scored else truth
        # In random data a model finds nothing, or only noise, so there the values alone are compared.
        make = self._reading.evaluator
        self._evaluator = make(self._truth) if make and verified else None
        self._decoder = self._reading.decoder if self._evaluator else None
        # Boxes and masks lie in an image, even where a text says what to find.
        in_image = self._reading.decoder or self._reading.task == "segmentation"
        self._masks = [Masks(None if in_image else side.data) for side in (truth.of_reference, truth)]
        # The evaluator brings two different models' outputs into the task's terms.
        own_forms = self._evaluator and self._reading.task in TASKS and truth.reference_data is not None
        self._own_forms = self._reading.outputs if own_forms else ()
        if any(self._masks):
            samples = (sample for pair in first for sample in self._split(pair))
            first = [self._without_padding(sample, index) for index, sample in enumerate(samples)]
        one_sample = len(first) == 1 and _stated_samples(first[0]) == 1
        self._tables = Tables([self._for_tallies(pair) for pair in first], one_sample=one_sample)
        self._tallies: dict[str, OutputTally] = {}
        self._samples = 0

    def run(self) -> GateResult:
        for pair in self._pairs:
            if isinstance(self._scorer, MetricScorer):
                self._scorer.add(*pair)
            for part in self._split(pair):
                self._add(part)
        reasons = self._mismatches()
        comparable = bool(self._tallies) and not reasons and not self._has_faults()
        evaluation = self._evaluate() if comparable else Evaluation()
        evaluator = self._evaluator if comparable else None
        limits = {name: self._limits(name, evaluator is not None) for name in self._tallies}
        results = {
            name: tally.judge(self._gate, self._samples, limits[name])
            for name, tally in self._tallies.items()
        }
        of_outputs = [reason for result in results.values() for reason in result.reasons]
        unsure = self._reading.unsure
        of_task = missed_agreement(evaluator, evaluation, self._gate, guessed=unsure) if evaluator else []
        # The figure of the whole comes before those of classes. A classifier's is that of an output.
        reasons += of_outputs + of_task if evaluation.agreement is None else of_task + of_outputs
        reasons += missed_score(evaluation.scores, self._gate)
        warnings = self._label_warnings(evaluation.scores)
        if comparable and self._verified:
            warnings += self._gaps(evaluation)
        self._judge_blanks(evaluation, results, reasons, warnings)
        if self._verified and not reasons:
            warnings += self._not_understood(evaluation.scores)
        limited = any(limits.get(name) == Limits.ALL for name in self._reading.outputs or limits)
        accuracy = self._accuracy(evaluation, results, reasons, warnings, values_limited=limited)
        covered = {*self._reading.outputs, *self._reading.class_outputs}
        others = [
            reason.text for reason in reasons if reason.about in results and reason.about not in covered
        ]
        unscored = self._unscored_failures(evaluation.scores, results)
        return GateResult(accuracy, evaluator, evaluation, comparable, others, unscored)

    def _unscored_failures(self, scores: Scores | None, results: Mapping[str, Result]) -> list[str]:
        reading = self._reading
        scored = {scores.output} if scores and scores.output else set(reading.outputs)
        agreements = {results[name].figures.get("top1_agreement") for name in scored & results.keys()}

        def reasons_of(name: str, result: Result) -> list[Message]:
            if name not in reading.class_outputs:
                return result.reasons
            # One that changes the same answers holds the same classes, as probabilities beside logits do.
            is_copy = result.figures.get("top1_agreement") in agreements
            return [reason for reason in result.reasons if reason.code == Code.AGREEMENT and not is_copy]

        return [
            reason.text
            for name, result in results.items()
            if name not in scored
            for reason in reasons_of(name, result)
        ]

    def _limits(self, name: str, evaluated: bool) -> Limits:
        """Where the task's own figure says enough, it decides, unless the user limits the values too."""
        reading = self._reading
        if evaluated and name in self._own_forms:
            return Limits.NONE
        if self._gate.states_value_limits or not self._verified or name in reading.unknown:
            return Limits.ALL
        if evaluated and self._holds_boxes(name):
            return Limits.NONE
        if evaluated and reading.task in ("segmentation", *TASKS) and name in reading.outputs:
            return Limits.SCALE
        decides = self._samples >= MIN_SAMPLES and self._tallies[name].tells_classes_apart
        decides = decides and not reading.unknown
        return (
            Limits.SCALE
            if decides and reading.task == "classification" and name in reading.outputs
            else Limits.ALL
        )

    def _not_understood(self, scores: Scores | None) -> list[Message]:
        """Close values verify only an output whose meaning is known, or a model that has a score."""
        unknown = (tally for tally in self._tallies.values() if tally.name in self._reading.unknown)
        names = [repr(tally.name) for tally in unknown if tally.only_close or tally.rows_differ]
        if not names or (scores and (self._gate.metric or self._reading.unsure)):
            return []
        text = (
            f"it is not known what {words.some(names)} of this model means, so close values leave the check "
            f"unverified; {self._reading.remedy}"
        )
        return [message(Code.UNKNOWN_TASK, text)]

    def _split(self, pair: Pair) -> Iterable[Pair]:
        """Samples with padding go one at a time, since each has its own length."""
        reference, candidate = pair
        if any(self._masks) and isinstance(reference, Outputs) and isinstance(candidate, Outputs):
            return zip(by_sample(reference), by_sample(candidate), strict=True)
        return [pair]

    def _without_padding(self, pair: Pair, index: int, *, same_shapes: bool = False) -> Pair:
        reference, candidate = (
            (masks.lowered if same_shapes else masks.removed)(run, index)
            if masks and isinstance(run, Outputs)
            else run
            for masks, run in zip(self._masks, pair, strict=True)
        )
        return reference, candidate

    def _for_tallies(self, pair: Pair) -> Pair:
        """An output in a form of its own has no values to compare. It is only checked for NaN."""
        if not self._own_forms:
            return pair
        reference, candidate = (
            {name: np.zeros(0) if name in self._own_forms else array for name, array in run.items()}
            for run in pair
        )
        return reference, candidate

    def _add(self, pair: Pair) -> None:
        if isinstance(self._scorer, LabelScorer | TargetScorer):
            self._scorer.add(*self._without_padding(pair, self._samples, same_shapes=True))
        pair = self._without_padding(pair, self._samples)
        expected, actual = self._tables.align(self._for_tallies(pair))
        count = self._count_samples(pair, expected)
        if self._evaluator and _can_evaluate(self._reading, pair, count, any_shapes=bool(self._own_forms)):
            self._evaluator.add(*pair, range(self._samples, self._samples + count))
        else:
            self._evaluator = None
        self._samples += count
        for name, array in expected.items():
            holds_scores = name in self._reading.class_outputs
            known = name not in self._reading.unknown
            tally = self._tallies.setdefault(name, OutputTally(name, holds_scores=holds_scores, known=known))
            tally.table = self._tables.by_output.get(name)
            if name not in actual:
                tally.fail(Code.INCOMPARABLE, f"is missing (found: {', '.join(actual)})")
                continue
            tally.check_nan(pair[0][name], pair[1][name])
            if not (self._holds_boxes(name) and array.shape != actual[name].shape):
                tally.add(array, actual[name])

    def _count_samples(self, pair: Pair, expected: Feed) -> int:
        if count := _stated_samples(pair):
            return count
        if self._decoder:
            return self._decoder.samples(pair[0])
        fixed = (
            array for name, array in expected.items() if array.ndim and name not in self._tables.by_output
        )
        return next(map(len, fixed), 1)

    def _holds_boxes(self, name: str) -> bool:
        return self._decoder is not None and name in self._decoder.outputs

    def _is_decoded(self, name: str) -> bool:
        """Whether the evaluator alone judges this output, whatever its shape."""
        return self._holds_boxes(name) or name in self._own_forms

    def _has_faults(self) -> bool:
        return any(tally.fault for tally in self._tallies.values())

    def _mismatches(self) -> list[Message]:
        """Why the two models' outputs cannot be compared, where no single output shows it."""
        texts = []
        if self._pairs.uneven:
            texts.append("the model and the reference gave outputs for different numbers of samples")
        needs_evaluator = self._decoder or (self._verified and self._reading.task in TASKS)
        if needs_evaluator and not self._evaluator and not self._has_faults():
            names = ", ".join(self._reading.outputs)
            texts.append(f"the outputs {names} have other shapes or types than the reference's")
        if not self._tallies:
            texts.append("there were no outputs to compare")
        return [message(Code.INCOMPARABLE, text) for text in texts]

    def _evaluate(self) -> Evaluation:
        evaluation = self._evaluator.result() if self._evaluator else Evaluation()
        if self._scorer:
            evaluation.scores = self._scorer.scores(self._samples)
        kind = self._truth.label_kind
        if self._verified and kind in ("boxes", "masks") and not evaluation.scores:
            raise InputError(f"the labels' {kind} give no score", "label some objects, or leave them out")
        return evaluation

    def _label_warnings(self, scores: Scores | None) -> list[Message]:
        found = [
            message(Code.LABELS, text)
            for text in (*self._unused_labels, *(scores.warnings if scores else ()))
        ]
        if scores and scores.near_chance:
            suspect = _SUSPECTS.get(scores.metric, "the class order")
            head = f", or the head (read as {self._decoder.name}; set decode)" if self._decoder else ""
            text = (
                f"{self._reference_name} has {scores.near_chance} on the labels, no better than chance, "
                f"so the check is unverified; the preprocessing or {suspect} is probably wrong{head}"
            )
            found.append(message(Code.NEAR_CHANCE, text))
        return found

    def _gaps(self, evaluation: Evaluation) -> list[Message]:
        """What a passed check would seem to have covered, and did not."""
        task, texts = self._reading.task, []
        if names := [repr(tally.name) for tally in self._tallies.values() if tally.has_nan]:
            texts.append(
                f"{self._reference_name} gives NaN in {', '.join(names)}, so those values prove nothing"
            )
        given = [found for _, found in evaluation.by_class.values()]
        if task == "classification" and self._reading.unsure and len(given) == 1 and given[0] >= MIN_SAMPLES:
            texts.append("every sample has the same top class, so that proves nothing; set model_task")
        if task in ("embedding", "regression") and evaluation.agreement is None:
            texts.append(
                f"only values were compared, since the agreement for {task} needs "
                f"{MIN_SAMPLES} samples whose outputs differ and have one shape"
            )
        return [message(Code.UNPROVEN, text) for text in texts]

    def _judge_blanks(
        self,
        evaluation: Evaluation,
        results: Mapping[str, Result],
        reasons: list[Message],
        warnings: list[Message],
    ) -> None:
        """Outputs that are empty or one value throughout: a reason if all are, else a warning."""
        blank = [name for name, result in results.items() if result.blank and not self._is_decoded(name)]
        if (evaluation.blank or len(blank) == len(results)) and not reasons:
            reasons.append(message(Code.NOTHING_COMPARED, NOTHING_COMPARED))
        elif blank and self._verified:
            text = f"{', '.join(map(repr, blank))}: empty or one value throughout, which proves nothing"
            warnings.append(message(Code.UNPROVEN, text))

    def _accuracy(
        self,
        evaluation: Evaluation,
        results: Mapping[str, Result],
        reasons: list[Message],
        warnings: list[Message],
        *,
        values_limited: bool,
    ) -> Accuracy:
        outputs = {name: dict.fromkeys(_WORST) | result.figures for name, result in results.items()}
        worst = _worst_figures(outputs.values())
        reading, scores = self._reading, evaluation.scores
        # A failure stands, since it does not rest on the labels.
        by_chance = scores is not None and scores.near_chance is not None and not reasons
        if scores and scores.misses_objects and reading.head_unconfirmed:
            scores = None  # it may be the score of a wrong head
        understood = all(warning.code != Code.UNKNOWN_TASK for warning in warnings)
        decoder, boxes = reading.decoder, scores.of_boxes if scores else None
        return Accuracy(
            max_diff=worst["max_diff"],
            mean_diff=worst["mean_diff"],
            cosine=worst["cosine"],
            relative_error=worst["relative_error"],
            top1_agreement=worst["top1_agreement"],
            model_task=reading.task,
            decode=decoder.name if decoder else None,
            head=decoder.head.to_mapping() if decoder and decoder.head else None,
            inferred=reading.inferred,
            unsure=reading.unsure,
            agreement=worst["top1_agreement"] if evaluation.agreement is None else evaluation.agreement,
            task_error=evaluation.error,
            metric=scores.metric if scores else None,
            reference_score=scores.reference if scores else None,
            score=scores.candidate if scores else None,
            reference_box_score=boxes[0] if boxes else None,
            box_score=boxes[1] if boxes else None,
            values_limited=values_limited,
            passed=not reasons,
            verified=self._verified and understood and not by_chance,
            samples=self._samples,
            coded_reasons=reasons,
            coded_warnings=warnings,
            outputs=outputs,
        )


def _worst_figures(outputs: Collection[Mapping[str, float | None]]) -> dict[str, float | None]:
    return {
        key: pick((value for each in outputs if (value := each[key]) is not None), default=None)
        for key, pick in _WORST.items()
    }


def score_outputs(
    outputs: Iterable[Feed], gate: AccuracyOptions, data: Dataset, settled: Meaning | None = None
) -> Accuracy:
    """A model's own score on the labels. With no reference, there is nothing for it to fail."""
    reference, candidate = tee(outputs)
    pairs, truth = _Pairs(reference, candidate, data), _truth(data, None)
    found = (
        _Comparison(pairs, gate, truth, not data.synthetic, settled=settled, reference_name="the model")
        .run()
        .accuracy
    )
    if found.score is None:
        remedy = "check preprocess and the labels, or set decode" if found.near_chance else "pass a metric"
        raise InputError("; ".join(found.warnings or found.reasons) or "no output fits", remedy)
    own = {"model_task", "decode", "head", "inferred", "unsure", "samples", "coded_warnings"}
    own |= {"metric", "score", "box_score"}
    figures = {"max_diff": None, "mean_diff": None, "cosine": None}
    return Accuracy(**found.model_dump(include=own), **figures, passed=True, verified=not found.near_chance)


def check_labels(
    data: Dataset | np.ndarray | None, outputs: Feed, gate: AccuracyOptions, settled: Meaning | None = None
) -> None:
    """Refuse labels that cannot be scored, from the reference's first run alone, before a job is started."""
    truth = _truth(None, data) if data is None or isinstance(data, np.ndarray) else _truth(data, None)
    try:
        reading = read_outputs([outputs], gate, truth, settled)
    except UnclearHeadError:
        return  # more samples may show it
    scorer, _ = _scorer(gate, truth, reading)
    if reading.decoder and truth.data is not None and truth.label_kind == "boxes" and not scorer:
        truth.data.category_ids(reading.decoder.class_count)
    if isinstance(scorer, LabelScorer | TargetScorer) and truth.labels is not None:
        sample = {name: np.atleast_1d(array)[:1] for name, array in outputs.items()}
        for _ in truth.labels:
            scorer.add(sample, sample)
        scorer.scores(len(truth.labels))


def read_as(
    outputs: Iterable[Feed], gate: AccuracyOptions, data: Dataset, settled: Meaning | None = None
) -> Reading:
    """What one model's outputs mean, as a check would read them."""
    return read_outputs(first_runs(outputs, data), gate, _truth(data, None), settled)


def first_runs(outputs: Iterable[Feed], data: Dataset | None = None) -> list[Feed]:
    """As many as it takes to tell what they mean."""
    return [run for run, _ in _look_ahead(((run, {}) for run in outputs), data)]


def _truth(data: Dataset | None, labels: np.ndarray | None) -> GroundTruth:
    if labels is not None:
        return GroundTruth(data, np.asarray(labels), "values")
    return GroundTruth() if data is None else GroundTruth(data, data.labels, data.label_kind)


def _read(
    runs: list[Feed],
    gate: AccuracyOptions,
    truth: GroundTruth,
    verified: bool,
    settled: Meaning | Reading | None,
) -> Reading:
    if isinstance(settled, Reading):
        return settled
    try:
        return read_outputs(runs, gate, truth, settled)
    except InputError:
        if verified:
            raise
        return Reading()  # outputs for random data need not look like their task's


def _scorer(
    gate: AccuracyOptions, truth: GroundTruth, reading: Reading
) -> tuple[MetricScorer | LabelScorer | TargetScorer | None, list[str]]:
    """For the scores that the task's evaluator does not give; and a warning where labels go unused."""
    if gate.metric is not None:
        return MetricScorer(gate.metric, truth.for_metric()), []
    if reading.task in TASKS:
        return None, []
    if truth.label_kind == "text":
        raise InputError(
            f"the labels are transcripts or tags, which give no score for {reading.task or 'this model'}",
            f"set model_task, pass a metric that reads them, or set labels to {NO_LABELS}",
        )
    if truth.labels is None or (reading.task == "segmentation" and is_masks(truth.labels)):
        return None, []
    counted = Masks(truth.data).of_labels(truth.labels)
    # The names of subfolders are labels too, whatever the model does.
    from_folders = bool(truth.samples) and truth.samples[0].is_file
    regression = reading.task == "regression" and bool(gate.model_task or not reading.class_outputs)
    if regression and not from_folders and truth.labels.dtype.kind in "fiub":
        return TargetScorer(truth.labels, reading.outputs, counted), []
    without_classes = reading.decoder or reading.task == "segmentation" or regression
    if from_folders and (without_classes or reading.task in ("embedding", "values")):
        return None, [f"the samples' classes were not used, since they give no score for {reading.task}"]
    if reading.task == "embedding" or (truth.samples and without_classes):
        raise InputError(
            f"the labels give no score for {reading.task}",
            f"pass a metric that reads them, correct model_task, or set labels to {NO_LABELS}",
        )
    return LabelScorer(truth.labels, reading.class_outputs, counted), []


def _can_evaluate(reading: Reading, pair: Pair, samples: int, *, any_shapes: bool) -> bool:
    reference, candidate = pair
    if not all(name in run and run[name].dtype.kind in "fiub" for run in pair for name in reading.outputs):
        return False
    if reading.decoder:
        return reading.decoder.fits(reference) and reading.decoder.fits(candidate)
    sides = [(reference[name], candidate[name]) for name in reading.outputs]
    if reading.task == "ranking":  # one pair's score may have no axis at all
        sides = [(np.atleast_1d(a), np.atleast_1d(b)) for a, b in sides]
    return all(
        (any_shapes or a.shape == b.shape) and a.shape[:1] == b.shape[:1] == (samples,) and a.size and b.size
        for a, b in sides
    )


def _stated_samples(pair: Pair) -> int | None:
    return pair[0].samples if isinstance(pair[0], Outputs) else None


def _look_ahead(pairs: Iterator[Pair], data: Dataset | None) -> list[Pair]:
    most = _LOOK_AHEAD_RUNS if data is None or data.may_hold_images else _LOOK_AHEAD_WITHOUT_IMAGES
    taken, size = [], 0
    for pair in pairs:
        taken.append(pair)
        size += sum(array.nbytes for feed in pair for array in feed.values())
        if (size > _LOOK_AHEAD_BYTES and len(taken) > 1) or len(taken) == most:
            break
    return taken
