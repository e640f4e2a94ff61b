"""Judge a night as a whole: false alarms across its cells, the best variants, severities, the summary."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from airflow_edge_provider.analysis import words
from airflow_edge_provider.analysis.findings import finding
from airflow_edge_provider.records import Cell, Finding, Severity, is_quantized

_NO_RESULT = ("failed", "offline", "missing")
_SUMMARY_LINES = 14
_LINE_CHARS = 300
_SUMMARY_COMMANDS = 5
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


def _with(cell: Cell, findings: Sequence[Finding], **fields: object) -> Cell:
    return cell.model_copy(update={"findings": list(findings), **fields})


def mark_best(cells: Sequence[Cell]) -> list[Cell]:
    """For each model and device, the fastest variant that passed on real data.

    None is best where the source itself is faster and had no data, since it cannot be less accurate.
    """
    groups: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        is_source = cell.variant == "fp32" and not is_quantized(cell.precision or "")
        if cell.status == "ok" and (cell.verified or is_source) and cell.median_ms is not None:
            groups.setdefault((cell.model, cell.device), []).append(cell)
    marked = {}
    for group in groups.values():
        best = min(group, key=lambda cell: cell.median_ms or 0)
        slower = [cell.variant for cell in group if cell is not best]
        notes = []
        if best.variant == "fp32" and slower:
            notes = [finding("note", f"fp32 is faster here than {' and '.join(slower)}")]
        marked[best.key] = _with(best, [*best.findings, *notes], best=best.verified)
    return [marked.get(cell.key, cell) for cell in cells]


def _regraded(cells: Sequence[Cell], severity: Callable[[Cell, Finding], Severity]) -> list[Cell]:
    return [
        _with(cell, [found.model_copy(update={"severity": severity(cell, found)}) for found in cell.findings])
        for cell in cells
    ]


def downgrade_expected(cells: Sequence[Cell], passed_before: Collection[tuple[str, str, str]]) -> list[Cell]:
    """Only warn of an optional device that is offline, and of a variant that has never passed.

    The variant's model must have another result on that device, and the night must have some result.
    """
    measured = {(cell.model, cell.device) for cell in cells if cell.status == "ok"}

    def severity(cell: Cell, found: Finding) -> Severity:
        absent = cell.optional and found.kind == "offline" and bool(measured)
        spare = cell.key not in passed_before and (cell.model, cell.device) in measured
        return "warning" if absent or (found.kind == "rejected" and spare) else found.severity

    return _regraded(cells, severity)


def with_severities(cells: Sequence[Cell], severities: Mapping[Any, Severity]) -> list[Cell]:
    return _regraded(cells, lambda cell, found: severities.get(found.kind, found.severity))


def has_error(cell: Cell) -> bool:
    return any(found.severity == "error" for found in cell.findings)


def status_of(cells: Sequence[Cell], own: Sequence[Finding] = ()) -> Literal["passed", "failed"]:
    """``own`` are the night's findings that belong to no cell."""
    errors = any(map(has_error, cells)) or any(found.severity == "error" for found in own)
    return "passed" if any(cell.status == "ok" for cell in cells) and not errors else "failed"


def ship_objection(cell: Cell) -> str | None:
    """Why the cell's file is not one to ship."""
    for found in cell.findings:
        if found.severity == "error" or found.kind == "unverified":
            return f"{words.label_of(found.kind)}: {found.detail}"
    return None if cell.passed_on_real_data else "unverified: it was not checked on real data"


def _promotion_helps(cell: Cell) -> bool:
    """Whether it has a finding that promotion settles, and no error that would outlast it."""
    if not cell.artifact_id or (cell.baseline_id and not cell.baseline_sha256):  # its task names the baseline
        return False
    own = [found for found in cell.findings if not (found.about or "").startswith(PROMOTED_BASELINE)]
    raised = {found.kind for found in own if found.severity != "info"}
    errors = {found.kind for found in cell.findings if found.severity == "error"}
    return bool(raised & {*AGAINST_BASELINE, "not_compared", "nan_outputs"}) and not errors & {
        "budget",
        "unverified",
        "memory_growing",
    }


def _promote_command(cell: Cell, cells: Sequence[Cell]) -> str:
    if not cell.verified and any(found.kind == "unverified" for found in cell.findings):
        return f"edgebench promote {cell.artifact_id} --force"
    # Older nights have no promote_id, but may have a cell that ran the changed source.
    sources = (
        other.artifact_id
        for other in cells
        if other.model == cell.model and other.sha256 == cell.source_sha256 != other.baseline_sha256
    )
    return f"edgebench promote {cell.promote_id or next(sources, None) or cell.artifact_id}"


def promote_commands(cells: Sequence[Cell], only: Cell | None = None, *, flags: str = "") -> list[str]:
    """The commands that accept the changes of a night's cells, or the whole change of one of them."""
    changed = filter(_promotion_helps, [only] if only else cells)
    return list(dict.fromkeys(_promote_command(cell, cells) + flags for cell in changed))


def coverage(cells: Sequence[Cell]) -> str:
    """How much of the night was a comparison. A first night is green without any."""
    compared = sum(
        cell.verdict is not None and all(found.kind != "not_compared" for found in cell.findings)
        for cell in cells
    )
    pinned = sum(cell.pinned for cell in cells)
    counts = [f"{compared} compared with a baseline"]
    if pinned:
        counts.append(f"{pinned} only pinned as a first baseline")
    if rest := len(cells) - compared - pinned:
        counts.append(f"{rest} not compared")
    return ", ".join(counts)


def short_commit(commit: str) -> str:
    """A full hash as git abbreviates it. Any other version stays whole."""
    return re.sub(r"^([0-9a-f]{10})[0-9a-f]{30,}", r"\1", commit)


def summarize(
    project: str, cells: Sequence[Cell], flags: str = "", *, check: bool = False, own: Sequence[Finding] = ()
) -> str:
    """One screen: the outcome, then what needs attention. Cells with one cause share a line."""
    worst_first = sorted(cells, key=lambda cell: (not has_error(cell), cell.outcome == "ok"))
    counts = Counter(cell.outcome for cell in worst_first)
    tally = ", ".join(f"{count} {words.label_of(outcome)}" for outcome, count in counts.items())
    total = words.count(len(cells), "cell")
    outcome = f"{'check' if check else 'night'} {status_of(cells, own)}"
    lines = [f"{project}: {outcome}. {total}: {tally}. {coverage(cells)}."]
    lines += [
        f"{found.severity.upper()} {found.kind}: {found.detail}" for found in own if found.severity != "info"
    ]
    causes: dict[tuple[str, str, str], list[Cell]] = {}
    for cell in cells:
        for found in cell.findings:
            if found.severity != "info":
                causes.setdefault((found.severity, found.kind, found.detail), []).append(cell)
    ranked = sorted(causes, key=lambda cause: (cause[0] != "error", cause[1] in _NO_RESULT))
    for severity, kind, detail in ranked[:_SUMMARY_LINES]:
        first, *others = causes[severity, kind, detail]
        where = first.label + (f" and {len(others)} more" if others else "")
        text = " ".join(detail.split())
        text = text if len(text) <= _LINE_CHARS else text[: _LINE_CHARS - 3] + "..."
        lines.append(f"{severity.upper()} {where}, {kind.replace('_', ' ')}: {text}")
    if len(ranked) > _SUMMARY_LINES:
        lines.append(f"... and {len(ranked) - _SUMMARY_LINES} more in the report.")
    commands = [] if check else promote_commands(cells, flags=flags)
    if len(commands) > _SUMMARY_COMMANDS:
        lines.append(f"If the changes are intended, the report has {len(commands)} promote commands.")
    elif commands:
        lines.append(f"If the change is intended: {' && '.join(commands)}")
    return "\n".join(lines)
