"""How far a candidate is from passing the gate, in figures that add up over layers."""

from __future__ import annotations

import math
from collections.abc import Callable

from airflow_edge_provider.accuracy.answers import agreement_interval
from airflow_edge_provider.accuracy.gate import ROUNDING, AccuracyOptions, fall, part_excess
from airflow_edge_provider.records import Accuracy

Measure = Callable[[Accuracy], float]

_HARMFUL_CHANGES = 0.25  # top-1 falls by at least this share of the changed answers, unless by luck
# A sample has many boxes, words or neighbours. They change together, so they count as only this many.
_ANSWERS_PER_SAMPLE = 4
_USABLE_DROP = 0.75  # of max_accuracy_drop, for a score whose standard error is not known


def noise_of(accuracy: Accuracy) -> float:
    """The error in what the task reads, such as the boxes and scores of objects; or else in all values."""
    return value_noise(accuracy) if accuracy.task_error is None else accuracy.task_error


def value_noise(accuracy: Accuracy) -> float:
    """The worst output's error as a share of its energy."""
    agreement = accuracy.agreement
    # Rows that one model lacks leave no error in the rows that both have.
    if accuracy.relative_error or agreement is None:
        return (accuracy.relative_error or 0) ** 2
    return 1 - agreement


def part_noise(accuracy: Accuracy) -> float:
    """The noise in the worst part of an output. A ruined small part hardly shows in ``value_noise``."""
    return part_excess(accuracy) ** 2


def measure_for(accuracy: Accuracy, gate: AccuracyOptions) -> Measure:
    """What must shrink for this candidate to pass."""
    if part_noise(accuracy) > max(1, value_noise(accuracy) / AccuracyOptions().relative_error_limit ** 2):
        return part_noise
    return value_noise if value_shortfall(accuracy, gate) > _task_shortfall(accuracy, gate) else noise_of


def shortfall(accuracy: Accuracy, gate: AccuracyOptions) -> float:
    """The factor by which the noise must fall to pass."""
    return max(part_noise(accuracy), value_shortfall(accuracy, gate), _task_shortfall(accuracy, gate))


def narrow_margin(accuracy: Accuracy, gate: AccuracyOptions) -> str | None:
    """The limit that other samples could well fail, for a candidate that passed on these.

    A search tries many candidates on the same samples, so one of them may pass by luck.
    """
    share, samples = accuracy.agreement, accuracy.samples
    answers = samples * (1 if accuracy.model_task in ("classification", None) else _ANSWERS_PER_SAMPLE)
    if share is not None and share < 1 and agreement_interval(share, answers)[0] < gate.min_agreement:
        return "min_agreement"
    if accuracy.score is not None and accuracy.reference_score is not None:
        lost = fall(accuracy.metric, accuracy.reference_score, accuracy.score)
        if accuracy.metric == "top1" and share is not None:
            # Only changed answers move the score, so their number gives its standard error.
            likely = max(lost, _HARMFUL_CHANGES * (1 - share)) + math.sqrt((1 - share) / samples)
        else:
            likely = lost / _USABLE_DROP
        if likely > gate.max_accuracy_drop + ROUNDING:
            return "max_accuracy_drop"
    if accuracy.cosine is None or not accuracy.values_limited:
        return None
    # Two standard errors, taking the samples' losses to vary by as much as their mean.
    is_narrow = (1 - accuracy.cosine) * (1 + 2 / math.sqrt(samples)) > 1 - gate.cosine_limit + ROUNDING
    return "min_cosine" if is_narrow else None


def value_shortfall(accuracy: Accuracy, gate: AccuracyOptions) -> float:
    if not accuracy.values_limited:
        return 1.0
    angle = 0 if accuracy.cosine is None else (1 - accuracy.cosine) / max(1 - gate.cosine_limit, 1e-12)
    return max(1.0, angle, ((accuracy.relative_error or 0) / max(gate.relative_error_limit, 1e-6)) ** 2)


def _task_shortfall(accuracy: Accuracy, gate: AccuracyOptions) -> float:
    """Changed answers grow with the square root of the noise."""
    ratios, one_miss = [1.0], 0.5 / max(accuracy.samples, 1)
    if (agreement := accuracy.agreement) is not None:
        ratios.append((1 - agreement) / max(1 - gate.min_agreement, one_miss))
    if accuracy.score is not None and accuracy.reference_score is not None:
        lost = fall(accuracy.metric, accuracy.reference_score, accuracy.score)
        ratios.append(lost / max(gate.max_accuracy_drop, one_miss))
    return max(ratios) ** 2
