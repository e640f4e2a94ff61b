"""The kinds of finding, and how grave each is by default."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from airflow_edge_provider.records import (
    Cell,
    Finding,
    Severity,
)

Kind = Literal[
    "failed",
    "offline",
    "missing",
    "history_lost",
    "no_baseline",
    "not_compared",
    "removed",
    "nan_outputs",
    "rejected",
    "slower",
    "slower_tail",
    "less_accurate",
    "larger",
    "more_memory",
    "memory_growing",
    "off_accelerator",
    "budget",
    "throttling",
    "missed_deadlines",
    "answers_changed",
    "settings_changed",
    "runtime_changed",
    "device_changed",
    "inconclusive",
    "unverified",
    "faster",
    "note",
]
_NOT_ERRORS: dict[Kind, Severity] = {
    "throttling": "warning",
    "missed_deadlines": "warning",
    "answers_changed": "warning",
    "settings_changed": "warning",
    "runtime_changed": "warning",
    "device_changed": "warning",
    "inconclusive": "warning",
    "unverified": "warning",
    "no_baseline": "warning",
    "removed": "warning",
    "faster": "info",
    "note": "info",
}


def finding(kind: Kind, detail: str, about: str | None = None, *, error: bool = False) -> Finding:
    """``error`` makes one of a kind that usually only warns."""
    severity = "error" if error else _NOT_ERRORS.get(kind, "error")
    return Finding(kind=kind, severity=severity, detail=detail, about=about)


def adding(cell: Cell, found: Iterable[Finding]) -> Cell:
    return cell.model_copy(update={"findings": [*cell.findings, *found]})


PROMOTED_BASELINE = "promoted baseline"  # what a finding is about, where that is not the cell's own file
# The findings that are judged against the baseline, and so end when the model becomes the baseline.
AGAINST_BASELINE = {
    "slower",
    "slower_tail",
    "less_accurate",
    "larger",
    "more_memory",
    "off_accelerator",
    "answers_changed",
}
