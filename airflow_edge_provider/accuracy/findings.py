"""What a model's accuracy shows against its baseline's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from airflow_edge_provider.accuracy.gate import (
    ROUNDING,
    agreement_name,
    comparable_scores,
    fall,
    worsened,
)
from airflow_edge_provider.records import (
    Accuracy,
    Code,
    Finding,
    Message,
    words,
)
from airflow_edge_provider.records.figures import is_perplexity
from airflow_edge_provider.records.findings import finding

if TYPE_CHECKING:
    from airflow_edge_provider.accuracy.common_terms import Meeting

_MIN_AGREEMENT_DROP = 0.02
_UNVERIFYING = (Code.NEAR_CHANCE, Code.UNKNOWN_TASK)


def of_accuracy(before: Accuracy, after: Accuracy, max_drop: float) -> Iterator[Finding]:
    """Two models on the same data. Real accuracy decides where there is any, even if it fell to chance."""
    if not (before.on_real_data and after.on_real_data):
        return
    if scores := comparable_scores(before, after):
        if not fall(after.metric, *scores) <= max_drop + ROUNDING:  # NaN too
            moved, unit = worsened(after.metric), "token" if is_perplexity(after.metric) else "sample"
            figures = f"{scores[0]:.4g} to {scores[1]:.4g} on {words.count(after.samples, unit)}"
            yield finding("less_accurate", f"{words.metric(after.metric, 'accuracy')} {moved} from {figures}")
        elif (
            before.box_score
            and after.box_score is not None
            and before.box_score - after.box_score > max_drop + ROUNDING
        ):
            yield finding(
                "less_accurate", f"box mAP fell from {before.box_score:.4g} to {after.box_score:.4g}"
            )
        return
    was, now = before.agreement, after.agreement
    if was is not None and now is not None:
        # Any retraining flips a few borderline samples, so the fall must be beyond chance.
        chance = 2 * math.sqrt((was * (1 - was) + now * (1 - now)) / max(after.samples, 1))
        if was - now > max(chance, _MIN_AGREEMENT_DROP):
            yield finding("less_accurate", f"agreement with its FP32 source fell from {was:.1%} to {now:.1%}")
            return
        # Of these tasks the values are used too, and not only the answers.
        if after.model_task not in ("embedding", "regression", "values"):
            return
    if before.cosine and after.cosine is not None and 1 - after.cosine > max(2 * (1 - before.cosine), 0.002):
        figures = f"{before.cosine:.4f} to {after.cosine:.4f}"
        yield finding("less_accurate", f"cosine with its FP32 source fell from {figures}")


def of_losses(before: Accuracy, after: Accuracy, meeting: Meeting | None, max_drop: float) -> list[Finding]:
    """What a model lost against its baseline: in its score, and in single classes, which a mean hides."""
    found = list(of_accuracy(before, after, max_drop))
    if not meeting:
        return found
    # Classes that the model has learnt since would make up for a loss on the others.
    if not found and (shared := meeting.shared_scores) and shared[0] - shared[1] > max_drop + ROUNDING:
        figures = f"from {shared[0]:.4g} to {shared[1]:.4g}"
        name = words.metric(after.metric, "accuracy")
        found.append(finding("less_accurate", f"on the baseline's classes, {name} fell {figures}"))
    collapsed = meeting.check.lost_classes()
    found += [finding("less_accurate", text, name) for name, text in collapsed.items()]
    if gone := words.some([repr(name) for name in meeting.lost_classes if name not in collapsed]):
        found.append(finding("less_accurate", f"it lacks classes of the baseline: {gone}", gone))
    return found


def of_warnings(warnings: Iterable[Message]) -> list[Finding]:
    """A record's warnings, without those that only repeat that it is unverified."""
    return [
        finding("unverified" if warning.code in _UNVERIFYING else "note", warning.text)
        for warning in dict.fromkeys(warnings)
        if warning.code != Code.UNVERIFIED
    ]


def of_answers(
    against_baseline: Accuracy, min_agreement: float, max_drop: float, *, sure: bool
) -> Iterator[Finding]:
    """A model's outputs against its baseline's, where no labels say which is right.

    Retraining changes some answers, so a share of them between ``max_drop`` and what ``min_agreement`` allows
    only warns. Where the task is not ``sure``, or has no agreement, the values themselves must stay close.
    """
    agreement, samples = against_baseline.agreement, words.count(against_baseline.samples, "sample")
    too_low = agreement is not None and agreement < min_agreement - ROUNDING
    if agreement is not None and (too_low or 1 - agreement > max_drop + ROUNDING):
        detail = f"{1 - agreement:.1%} of its answers differ from the baseline's on {samples}"
        if (task := against_baseline.model_task) not in (None, "classification"):
            detail = f"against the baseline on {samples}: {agreement_name(task)} {agreement:.1%}"
        detail += f", more than min_agreement {words.limit(min_agreement)} allows" if too_low else ""
    elif against_baseline.differs:
        detail = f"its outputs differ from the baseline's on {samples} ({against_baseline.reasons[0]})"
    else:
        return
    error = too_low or ((agreement is None or not sure) and against_baseline.differs)
    yield finding(
        "answers_changed", f"{detail}; labels or a metric would tell which model is better", error=error
    )
