"""A mean over many classes hides the loss of one.

A class is lost where the reference gives it often enough, and the model keeps too little of it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from airflow_edge_provider.accuracy.scoring import Scores


class Rule(NamedTuple):
    examples: int  # fewer can be lost by chance
    share: float  # the least that is kept of them


# Retraining moves classes far more than a build of the same weights does.
AGAINST_BASELINE = Rule(10, 0.25)
# Among a thousand classes with fewer samples each, a sound build would lose most of some class by chance.
CLASSIFIER_SAMPLES = 10
# By metric: its name for one class, the least score that is worth keeping, and the labels that it takes.
_CLASS_FIGURES = {"miou": ("IoU", 0.2, 10), "top1": ("accuracy", 0.5, 20), "entity_f1": ("F1", 0.2, 10)}
_AVERAGE_PRECISION = "AP", 0.2, 10


def against_source(min_agreement: float) -> Rule:
    return Rule(3, min_agreement / 2)


def lost(kept: Mapping[int, tuple[float, int]], rule: Rule) -> dict[int, float]:
    """From each class's kept share and its examples. The worst comes first."""
    shares = sorted((share, number) for number, (share, count) in kept.items() if count >= rule.examples)
    return {number: share for share, number in shares if share < rule.share}


def lost_scores(scores: Scores) -> tuple[str, dict[int, tuple[float, float]]]:
    """With labels, what is kept is the baseline's score. The figure's name, and its fall by class."""
    figure, least_score, labels = _CLASS_FIGURES.get(scores.metric, _AVERAGE_PRECISION)
    rows = scores.by_class
    kept = {c: (after / before, count) for c, (before, after, count) in rows.items() if before >= least_score}
    return figure, {c: rows[c][:2] for c in sorted(lost(kept, AGAINST_BASELINE._replace(examples=labels)))}
