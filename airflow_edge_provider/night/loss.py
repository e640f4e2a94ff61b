"""Losses that are too small for a finding on any one night, and add up as each model is promoted.

Each step was measured against the baseline of its night, side by side and on the same data. So their sum
holds even where the device or the data has changed since.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from airflow_edge_provider.accuracy.findings import of_accuracy
from airflow_edge_provider.accuracy.gate import before_fall, comparable_scores, fall
from airflow_edge_provider.records import Accuracy, Cell, Contrast, Finding, Loss, words
from airflow_edge_provider.records.findings import finding

# The sum is looked at again after every change, in every cell, so it must be far beyond chance.
_STANDARD_ERRORS = 4


def add_latency(earlier: Loss, contrast: Contrast) -> Loss:
    if not contrast.ci95:
        return earlier
    low, high = contrast.ci95
    error = math.hypot(earlier.log_ratio_error, math.log(high / low) / (2 * 1.96))
    return earlier.model_copy(
        update={"log_ratio": earlier.log_ratio + math.log(contrast.ratio), "log_ratio_error": error}
    )


def add_accuracy(earlier: Loss, before: Accuracy, after: Accuracy) -> Loss:
    """What was not measured tonight stays as it was."""
    falls = dict(earlier.accuracy)
    if before.on_real_data and after.on_real_data:
        scores = comparable_scores(before, after)
        tonight = {"score": fall(after.metric, *scores)} if scores else {}
        agreements = before.agreement, after.agreement
        for name, (was, now) in {"agreement": agreements, "cosine": (before.cosine, after.cosine)}.items():
            if was is not None and now is not None:
                tonight[name] = was - now
        falls |= {name: falls.get(name, 0) + lost for name, lost in tonight.items() if math.isfinite(lost)}
    return earlier.model_copy(update={"accuracy": falls})


def of_latency(earlier: Loss, total: Loss, threshold: float) -> Iterator[Finding]:
    least = max(math.log1p(threshold), _STANDARD_ERRORS * total.log_ratio_error)
    if earlier.log_ratio > 0 and total.log_ratio > least:
        whole, before = (words.change(math.exp(loss.log_ratio)) for loss in (total, earlier))
        yield finding("slower", f"latency has added up to {whole}, of which {before} in earlier promotions")


def of_summed_accuracy(
    earlier: Loss, before: Accuracy, after: Accuracy, max_drop: float
) -> Iterator[Finding]:
    """Add the loss from earlier promotions to the baseline's score, then apply the usual limit."""
    falls, restored = dict(earlier.accuracy), {}
    for name, value in {"agreement": before.agreement, "cosine": before.cosine}.items():
        if value is not None:
            restored[name] = min(value + falls.get(name, 0), 1)
    if before.score is not None:
        restored["score"] = before_fall(before.metric, before.score, falls.get("score", 0))
    for found in of_accuracy(before.model_copy(update=restored), after, max_drop):
        yield finding("less_accurate", f"{found.detail}, added up over this change and earlier promotions")


def carried_on(cell: Cell) -> Loss:
    """What promoting this cell leaves for later nights to add to.

    A loss that a finding reported is accepted. A gain is no credit, so later losses count from the best.
    """
    loss, reported = cell.loss or Loss(), {found.kind for found in cell.findings}
    falls = {name: lost for name, lost in loss.accuracy.items() if lost > 0}
    if "slower" in reported or loss.log_ratio <= 0:
        loss = Loss()
    return loss.model_copy(update={"accuracy": {} if "less_accurate" in reported else falls})
