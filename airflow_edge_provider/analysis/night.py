"""Judge a night as a whole: false alarms across its cells, the best variants, severities, the summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from airflow_edge_provider.analysis import words
from airflow_edge_provider.analysis.findings import finding
from airflow_edge_provider.analysis.latency import ALPHA
from airflow_edge_provider.records import Cell, Finding, Severity

_NO_RESULT = ("failed", "offline", "missing")
_SUMMARY_LINES = 14
_LINE_CHARS = 300


def _with(cell: Cell, findings: Sequence[Finding], **fields: object) -> Cell:
    return cell.model_copy(update={"findings": list(findings), **fields})


def control_false_alarms(cells: Sequence[Cell]) -> list[Cell]:
    """Holm's method: among many comparisons, a slowdown must be clearer to count."""
    tested = sorted((cell.p_slower, cell.key) for cell in cells if cell.p_slower is not None)
    clear = set()
    for rank, (p_value, key) in enumerate(tested):
        if p_value > ALPHA / (len(tested) - rank):
            break
        clear.add(key)

    def checked(cell: Cell) -> Cell:
        if cell.verdict != "slower" or cell.key in clear:
            return cell
        figure = words.change(cell.ratio, cell.ratio_ci95)
        doubt = finding(
            "inconclusive",
            f"looks slower, {figure}, but among {len(tested)} comparisons that could be chance",
        )
        return _with(
            cell, [doubt if each.kind == "slower" else each for each in cell.findings], verdict="inconclusive"
        )

    return list(map(checked, cells))


def mark_best(cells: Sequence[Cell]) -> list[Cell]:
    """For each model and device, the fastest variant that passed on real data."""
    groups: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        if cell.status == "ok" and cell.verified and cell.median_ms is not None:
            groups.setdefault((cell.model, cell.device), []).append(cell)
    marked = {}
    for group in groups.values():
        best = min(group, key=lambda cell: cell.median_ms or 0)
        slower = [cell.variant for cell in group if cell is not best]
        notes = []
        if best.variant == "fp32" and slower:
            notes = [finding("note", f"fp32 is faster here than {' and '.join(slower)}")]
        marked[best.key] = _with(best, [*best.findings, *notes], best=True)
    return [marked.get(cell.key, cell) for cell in cells]


def excuse(cells: Sequence[Cell], passed_before: Collection[tuple[str, str, str]]) -> list[Cell]:
    """Only warn of an optional device without a result, and of a variant that has never passed."""

    def severity(cell: Cell, each: Finding) -> Severity:
        absent = cell.optional and each.kind in _NO_RESULT
        never_passed = each.kind == "rejected" and cell.key not in passed_before
        return "warning" if absent or never_passed else each.severity

    return [
        _with(cell, [each.model_copy(update={"severity": severity(cell, each)}) for each in cell.findings])
        for cell in cells
    ]


def with_severities(cells: Sequence[Cell], severities: Mapping[str, Severity]) -> list[Cell]:
    def changed(each: Finding) -> Finding:
        return each.model_copy(update={"severity": severities.get(each.kind, each.severity)})

    return [_with(cell, list(map(changed, cell.findings))) for cell in cells]


def has_error(cell: Cell) -> bool:
    return any(each.severity == "error" for each in cell.findings)


def status_of(cells: Sequence[Cell]) -> Literal["passed", "failed"]:
    return "failed" if any(map(has_error, cells)) else "passed"


def summarize(project: str, cells: Sequence[Cell]) -> str:
    """One screen: the outcome, then what needs attention. Cells with one cause share a line."""
    counts = Counter(cell.status for cell in cells)
    tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    lines = [f"{project}: night {status_of(cells)}. {len(cells)} cells: {tally}."]
    causes: dict[tuple[str, str, str], list[Cell]] = {}
    for cell in cells:
        for each in cell.findings:
            if each.severity != "info":
                causes.setdefault((each.severity, each.kind, each.detail), []).append(cell)
    ranked = sorted(causes, key=lambda cause: (cause[0] != "error", cause[1] in _NO_RESULT))
    for severity, kind, detail in ranked[:_SUMMARY_LINES]:
        first, *others = causes[severity, kind, detail]
        where = first.label + (f" and {len(others)} more" if others else "")
        text = " ".join(detail.split())
        text = text if len(text) <= _LINE_CHARS else text[: _LINE_CHARS - 3] + "..."
        lines.append(f"{severity.upper()} {where}, {kind.replace('_', ' ')}: {text}")
    if len(ranked) > _SUMMARY_LINES:
        lines.append(f"... and {len(ranked) - _SUMMARY_LINES} more in the report.")
    accepted = ("slower", "less_accurate", "larger", "more_memory")
    if changed := next(
        (causes[cause][0] for cause in ranked if cause[0] == "error" and cause[1] in accepted), None
    ):
        lines.append(f"If the change is intended: edgebench promote {changed.artifact_id}")
    return "\n".join(lines)
