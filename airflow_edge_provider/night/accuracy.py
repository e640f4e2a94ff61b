"""A cell's accuracy against its baseline's. The baseline is a control: it must score what it did before."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from airflow_edge_provider.accuracy.findings import of_answers, of_losses, of_warnings
from airflow_edge_provider.accuracy.gate import (
    ROUNDING,
    AccuracyOptions,
    comparable_scores,
    fall,
    worsened,
)
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.night import evidence, loss
from airflow_edge_provider.records import Accuracy, Code, Evidence, Finding, Invocation, Loss, words
from airflow_edge_provider.records.damage import Damage
from airflow_edge_provider.records.findings import finding

if TYPE_CHECKING:
    from airflow_edge_provider.accuracy.common_terms import Meeting, ModelOutputs

_NAMED = 5
_MORE_NAN = 0.05  # of an output's values


@dataclass(frozen=True)
class ScoredRun:
    """One accuracy check, of tonight or of an earlier night."""

    invocation: Invocation
    # It may raise ``InputError``. A language model has none: its perplexity is all that is compared.
    outputs: Callable[[], ModelOutputs] | None

    @property
    def accuracy(self) -> Accuracy:
        assert self.invocation.accuracy
        return self.invocation.accuracy


@dataclass(frozen=True)
class Difference:
    """Two runs on the same data."""

    before: Accuracy
    after: Accuracy
    meeting: Meeting | None = None
    problem: str | None = None  # why only their scores are compared

    @property
    def scored(self) -> bool:
        """Whether labels say which is better. Those that neither model meets say nothing."""
        meaningless = self.before.near_chance and self.after.near_chance
        return comparable_scores(self.before, self.after) is not None and not meaningless

    @property
    def agreement(self) -> float | None:
        return self.meeting.check.accuracy.agreement if self.meeting else None


@dataclass(frozen=True)
class AccuracyResult:
    evidence: Evidence
    findings: list[Finding] = field(default_factory=list)
    baseline: Accuracy | None = None  # with its score on tonight's data
    agreement: float | None = None  # with the baseline, where no labels decide
    loss: Loss | None = None
    damage: Damage | None = None
    control_id: str | None = None


def _difference(before: ScoredRun, after: ScoredRun) -> Difference:
    """A run that was scored keeps its score. ``InputError`` where there is nothing to compare."""
    from airflow_edge_provider.accuracy.common_terms import meet

    has_scores = comparable_scores(before.accuracy, after.accuracy) is not None
    try:
        if not (before.outputs and after.outputs):
            raise InputError("the two models have no score of one kind")
        meeting = meet(before.outputs(), after.outputs())
    except InputError as error:
        if has_scores:
            return Difference(before.accuracy, after.accuracy, problem=error.cause if after.outputs else None)
        raise
    if has_scores:
        return Difference(before.accuracy, after.accuracy, meeting)
    met = meeting.check.accuracy
    was = {"score": met.reference_score, "metric": met.metric, "coded_warnings": met.coded_warnings}
    now = {"score": met.score, "metric": met.metric, "box_score": met.box_score}
    was["box_score"] = met.reference_box_score
    return Difference(before.accuracy.model_copy(update=was), after.accuracy.model_copy(update=now), meeting)


def _findings(difference: Difference, limits: AccuracyOptions, max_drop: float) -> list[Finding]:
    before, after, meeting = difference.before, difference.after, difference.meeting
    found = of_losses(before, after, meeting, max_drop)
    if difference.problem:
        detail = f"only its score was compared, so one lost class would not show: {difference.problem}"
        found.append(finding("note", detail))
    if not meeting:
        return found
    if not difference.scored:
        found += _of_answers(meeting, limits, max_drop)
    elif (
        failures := meeting.check.unscored_failures
    ) and not limits.metric:  # a user's metric sees every output
        detail = f"against the baseline, {failures[0]}"
        remedy = "the labels do not score that output, so give a metric that does, or promote the model"
        found.append(finding("unverified", f"{detail}; {remedy}"))
    if lost := [repr(name) for name in meeting.lost_outputs]:
        detail = f"no output of it can be compared with the baseline's {words.some(lost)}"
        found.append(finding("answers_changed", detail, words.some(lost), error=not difference.scored))
    return found


def _of_answers(meeting: Meeting, limits: AccuracyOptions, max_drop: float) -> Iterator[Finding]:
    """Where no labels say which model is right."""
    check = meeting.check
    yield from of_answers(check.accuracy, limits.min_agreement, max_drop, sure=meeting.sure_of_task)
    yield from of_warnings(each for each in check.accuracy.coded_warnings if each.code == Code.UNKNOWN_TASK)
    for name, agreement in list(check.unmatched_classes().items())[:_NAMED]:
        detail = f"it hardly agrees with the baseline on {name!r} ({agreement:.0%})"
        yield finding("answers_changed", detail, name, error=True)
    if check.other_failures and check.accuracy.agreement is not None:
        detail = f"against the baseline, {check.other_failures[0]}"
        yield finding("answers_changed", detail, "other outputs", error=True)


def _margin(accuracy: Accuracy, limits: AccuracyOptions) -> float:
    """Between two nights, a new runtime or driver may tip a sample."""
    one_sample = 1 / max(accuracy.samples, 1) if accuracy.metric == "top1" else 0
    return max(limits.max_accuracy_drop, one_sample) + ROUNDING


def _control_failure(
    record: ScoredRun, tonight: ScoredRun, scored: Accuracy, limits: AccuracyOptions
) -> str | None:
    """How the baseline differs from its own record on the same data. ``scored`` has its score tonight."""
    if scores := comparable_scores(record.accuracy, scored):
        if abs(fall(scored.metric, *scores)) <= _margin(scored, limits):
            return None
        return f"the baseline scores {scores[1]:.4g}, but it scored {scores[0]:.4g} on the same data before"
    same_outputs = record.invocation.files["outputs"] == tonight.invocation.files["outputs"]
    if same_outputs or not tonight.outputs:
        return None
    try:
        meeting = _difference(record, tonight).meeting
    except InputError as error:
        return f"the baseline's outputs cannot be compared with its earlier ones: {error.cause}"
    if meeting and any(found.severity == "error" for found in _of_answers(meeting, limits, 1)):
        return "the baseline answers otherwise than it did on the same data before"
    return None


def _may_be_misread(difference: Difference, earlier: Accuracy, limits: AccuracyOptions, arrays: bool) -> bool:
    """On new data, a baseline that scores much lower may have been given data that only suits the new model.

    Arrays come prepared for one model. Photos and text are prepared for each, so there only a score near
    chance is suspect.
    """
    before, after = difference.before, difference.after
    if not comparable_scores(earlier, before) or earlier.score is None or earlier.near_chance:
        return False
    if not (arrays or before.near_chance) or (difference.agreement or 0) >= limits.min_agreement:
        return False
    scores = (difference.meeting and difference.meeting.shared_scores) or comparable_scores(before, after)
    margin = limits.max_accuracy_drop
    if before.metric == "top1":  # two standard errors of the difference between two sets of samples
        variance = earlier.score * (1 - earlier.score) * (1 / earlier.samples + 1 / before.samples)
        margin += 2 * math.sqrt(variance)
    return bool(scores) and all(fall(before.metric, earlier.score, score) > margin for score in scores or ())


@dataclass(frozen=True)
class AccuracyComparison:
    """Tonight's run on real data, and what is known of the baseline."""

    model: ScoredRun
    limits: AccuracyOptions
    record: ScoredRun | None  # the baseline's, on the same data
    earlier: Invocation | None  # its newest on any data
    earlier_loss: Loss
    arrays: bool  # whether the data came prepared
    remedy: str

    def of_same_file(self) -> AccuracyResult:
        run, record = self.model, self.record
        if record and (failure := _control_failure(record, run, run.accuracy, self.limits)):
            return self.not_compared(failure)
        return AccuracyResult(evidence.SAME_FILE, baseline=run.accuracy, control_id=self._next_control(run))

    def side_by_side(self, baseline: ScoredRun) -> AccuracyResult:
        try:
            difference = _difference(baseline, self.model)
        except InputError as error:
            return self.against_record(f"its outputs and the baseline's do not fit together ({error.cause})")
        before, record, earlier = difference.before, self.record, self.earlier
        if record and (failure := _control_failure(record, baseline, before, self.limits)):
            return self.not_compared(failure)
        was = earlier.accuracy if earlier and not record else None
        if was and _may_be_misread(difference, was, self.limits, self.arrays):
            unclear = self.not_compared(
                f"the data changed with the model, and the baseline's score {worsened(was.metric)} from "
                f"{was.score:.4g} to {before.score:.4g}, so the data may be prepared for the new model alone"
            )
            return replace(unclear, baseline=before)
        control = self._next_control(baseline)
        return self._result(evidence.COMPARED, difference, self.limits.max_accuracy_drop, control)

    def _next_control(self, baseline: ScoredRun) -> str:
        """The record stays the control, unless it does not say how the baseline was run."""
        record = self.record
        return (record if record and record.invocation.conditions else baseline).invocation.id

    def against_record(self, problem: str) -> AccuracyResult:
        """For a baseline that gave no outputs to compare tonight."""
        control = self.record.invocation if self.record else self.earlier
        control_id = control.id if control else None
        try:
            if not self.record:
                raise InputError("it has no record on this data")
            difference = _difference(self.record, self.model)
        except InputError as error:
            reason = f"{problem}, and {error.cause}; {self.remedy}"
            return AccuracyResult(evidence.missing(reason), control_id=control_id)
        return self._result(evidence.RECORDED, difference, _margin(difference.after, self.limits), control_id)

    def not_compared(self, reason: str) -> AccuracyResult:
        """The record may still show what was lost."""
        return replace(self.against_record(reason), evidence=evidence.missing(f"{reason}; {self.remedy}"))

    def _result(
        self, kind: Evidence, difference: Difference, max_drop: float, control: str | None
    ) -> AccuracyResult:
        before, after, meeting = difference.before, difference.after, difference.meeting
        found = _findings(difference, self.limits, max_drop)
        if not any(each.key == "less_accurate" for each in found):
            found += loss.of_summed_accuracy(self.earlier_loss, before, after, max_drop)
        return AccuracyResult(
            kind,
            found,
            baseline=before,
            agreement=None if difference.scored else difference.agreement,
            loss=loss.add_accuracy(self.earlier_loss, before, after),
            damage=meeting.check.damage() if meeting else None,
            control_id=control,
        )


def of_nan(invocation: Invocation, baseline: Invocation | None) -> list[Finding]:
    """NaN is an error on any data, unless the baseline gives as much: promoting a model accepts its NaN."""
    now = invocation.nan_outputs
    if not now or (baseline and _has_as_much_nan(baseline, invocation)):
        return []
    shares = words.some([f"{100 * share:.3g}% of {name!r}" for name, share in now.items()])
    on_random = invocation.conditions is not None and invocation.conditions.data is None
    hint = "; if only random inputs cause that, give it inputs" if on_random else ""
    return [finding("nan_outputs", f"it gives NaN in {shares}{hint}")]


def _has_as_much_nan(baseline: Invocation, model: Invocation) -> bool:
    """Output by output. Renamed outputs pair up in order."""
    theirs, ours = (side.conditions.output_axes if side.conditions else {} for side in (baseline, model))
    old, new = [name for name in theirs if name not in ours], [name for name in ours if name not in theirs]
    partners, was = dict(zip(new, old, strict=False)), baseline.nan_outputs
    return all(
        (partner := partners.get(name, name)) in was and share <= was[partner] + _MORE_NAN
        for name, share in model.nan_outputs.items()
    )
