"""The commits between which each of a night's regressions began, from the nights before."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import tee

from airflow_edge_provider.records import Artifact, Cell, Finding
from airflow_edge_provider.records.findings import AGAINST_BASELINE
from airflow_edge_provider.records.words import short_commit
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import Key, Point, points_of
from airflow_edge_provider.store.rows import IndexRow

_REGRESSIONS = {*AGAINST_BASELINE, "budget", "rejected", "nan_outputs"}


def with_origins(store: Store, cells: Sequence[Cell], earlier_nights: Iterator[IndexRow]) -> list[Cell]:
    """``earlier_nights`` come newest first, and are read only as far back as a regression goes."""
    keys = {cell.key for cell in cells if any(found.kind in _REGRESSIONS for found in cell.findings)}
    history: Iterator[dict[Key, Point]] = (dict(points_of(night, keys)) for night in earlier_nights)
    traced = []
    for cell in cells:
        findings = list(cell.findings)
        for index, found in enumerate(findings):
            if cell.commit and found.kind in _REGRESSIONS:
                history, nights = tee(history)
                points = (night[cell.key] for night in nights if cell.key in night)
                findings[index] = _traced(store, cell, found, points)
        traced.append(cell.model_copy(update={"findings": findings}))
    return traced


def _traced(store: Store, cell: Cell, found: Finding, points: Iterable[Point]) -> Finding:
    relative, first_bad = found.kind in AGAINST_BASELINE, cell.commit
    for point in points:
        if relative and point.status == "ok" and point.baseline_sha256 != cell.baseline_sha256:
            if point.sha256 == cell.baseline_sha256:  # the night whose file became the baseline
                return _naming(found, point.commit, first_bad)
            if point.sha256 != cell.sha256:
                break
        # Tonight's file was as bad on a night whose measurement did not show it.
        same_file = relative and point.sha256 == cell.sha256 != cell.baseline_sha256
        if same_file or (found.key in point.subjects):
            first_bad = point.commit
        elif point.status == "ok" and not _left_open(point, found):
            return _naming(found, point.commit, first_bad)
    baseline = store.find(cell.baseline_id) if relative and cell.baseline_id else None
    return _naming(found, baseline.commit, first_bad) if isinstance(baseline, Artifact) else found


def _left_open(point: Point, found: Finding) -> bool:
    """Whether that night could not have shown the finding."""
    if found.kind in ("less_accurate", "answers_changed"):
        return "not_compared accuracy" in point.subjects
    unclear = point.verdict == "inconclusive" or "not_compared speed" in point.subjects
    return found.kind == "slower" and unclear


def _naming(found: Finding, last_good: str | None, first_bad: str | None) -> Finding:
    if not first_bad:
        return found
    if last_good == first_bad:
        text = f"the commit did not change when this began ({short_commit(first_bad)})"
    elif last_good:
        text = f"last good commit {short_commit(last_good)}, first bad {short_commit(first_bad)}"
    else:
        text = f"first bad commit {short_commit(first_bad)}"
    detail = f"{found.detail.rstrip('.')}; {text}"
    return found.model_copy(update={"detail": detail, "last_good": last_good, "first_bad": first_bad})
