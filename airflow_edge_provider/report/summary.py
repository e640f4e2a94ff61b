"""A night in plain text: a row for each cell, and the message for a notifier."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_edge_provider.records import (
    Cell,
    Night,
    words,
)
from airflow_edge_provider.records.figures import shown
from airflow_edge_provider.records.nights import UNKNOWN
from airflow_edge_provider.report import attention

_SUMMARY_LINES = 14
_LINE_CHARS = 300
_SUMMARY_COMMANDS = 5


def cell_variant(cell: Cell) -> str:
    """With the file's precision, where the variant's name claims another."""
    if cell.variant == UNKNOWN:
        return "-"
    named = cell.variant.lower()
    misleads = named in ("fp32", "fp16", "int8", "int4") and cell.precision not in (None, named)
    return f"{cell.variant} (the file is {cell.precision})" if misleads else cell.variant


def device_label(name: str) -> str:
    return "unknown device" if name == UNKNOWN else name


def cell_change(cell: Cell) -> str | None:
    if cell.verdict is None:
        return None
    if cell.sha256 == cell.baseline_sha256 and cell.ratio in (None, 1):
        return "same file"
    return f"{cell.verdict} {words.change(cell.ratio, cell.ratio_ci95)}"


def _agreement_with_source(cell: Cell) -> str | None:
    """A model that is its own source was compared with itself on the worker, so only a difference is news."""
    if cell.agreement is not None:
        figure, perfect = f"{shown(cell, 'agreement')} agree", cell.agreement >= 0.9995
    elif cell.cosine is not None:
        figure, perfect = f"cosine {shown(cell, 'cosine')}", cell.cosine >= 0.99995
    else:
        return None
    if cell.sha256 and cell.sha256 == cell.source_sha256:
        return None if perfect else f"{figure} with the worker"
    return f"{figure} with source"


def cell_accuracy(cell: Cell) -> str | None:
    """The real score beside the baseline's; without one, how far the answers agree."""
    unverified = cell.status == "ok" and not cell.passed_on_real_data
    if cell.score is not None:
        baseline = "" if cell.baseline_score is None else f", baseline {shown(cell, 'baseline_score')}"
        return f"{'unverified, ' * unverified}{words.metric(cell.metric)} {shown(cell, 'score')}{baseline}"
    if unverified:
        return "unverified"
    figures = [_agreement_with_source(cell)]
    if cell.baseline_agreement is not None:
        figures.insert(0, f"{shown(cell, 'baseline_agreement')} agree with baseline")
    return ", ".join(filter(None, figures)) or ("no labels" if cell.status == "ok" else None)


CELL_HEADER = (
    "outcome",
    "model",
    "device",
    "variant",
    "median",
    "samples/s",
    "run with",
    "against baseline",
    "accuracy",
    "best",
)


def cell_row(cell: Cell) -> list[str]:
    figures = [
        shown(cell, "median_ms"),
        words.generation(cell.generation)
        or words.real_time(cell.real_time_factor)
        or (shown(cell, "samples_per_s") or "").removesuffix(" samples/s"),
        words.run_settings(cell.shapes, cell.threads),
        cell_change(cell),
        cell_accuracy(cell),
    ]
    best = "best" if cell.best and cell.passed_on_real_data else ""
    return [
        words.label_of(cell.outcome),
        cell.model,
        device_label(cell.device),
        cell_variant(cell),
        *(figure or "-" for figure in figures),
        best,
    ]


def cell_table(cells: Sequence[Cell]) -> list[str]:
    """Aligned lines, for a log."""
    rows = [list(CELL_HEADER), *map(cell_row, cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def coverage(cells: Sequence[Cell]) -> str:
    """How much of the night was a comparison. A first night is green without any."""
    compared = sum(
        cell.verdict is not None and all(found.kind != "not_compared" for found in cell.findings)
        for cell in cells
    )
    pinned = sum(cell.pinned and not cell.baseline_id for cell in cells)
    counts = [f"{compared} compared with a baseline"]
    if pinned:
        counts.append(f"{pinned} only pinned as a first baseline")
    if rest := len(cells) - compared - pinned:
        counts.append(f"{rest} not compared")
    return ", ".join(counts)


def summarize(night: Night, flags: str = "") -> str:
    """One screen: the outcome, then what needs attention, as the night's page counts and groups it."""
    cells, check = night.cells, night.check
    counts = ", ".join(f"{number} {state.label}" for state, number in attention.tally(cells))
    outcome = f"{'check' if check else 'night'} {night.status}"
    lines = [f"{night.project}: {outcome}. {words.count(len(cells), 'cell')}: {counts}. {coverage(cells)}."]
    found = [(each, "") for each in night.findings if each.severity != "info"]
    for subject, (first, *others), findings in attention.entries(cells, most=attention.FIRST_ENTRIES):
        more = f" and {len(others)} more{f' of {subject}' if subject else ''}" if others else ""
        found += [(each, f"{first.label}{more}, ") for each in findings]
    found.sort(key=lambda pair: pair[0].severity != "error")
    for each, where in found[:_SUMMARY_LINES]:
        text = " ".join(each.detail.split())
        text = text if len(text) <= _LINE_CHARS else text[: _LINE_CHARS - 3] + "..."
        lines.append(f"{each.severity.upper()} {where}{each.kind.replace('_', ' ')}: {text}")
    if len(found) > _SUMMARY_LINES:
        lines.append(f"... and {len(found) - _SUMMARY_LINES} more in the report.")
    commands = [] if check else attention.promote_commands(cells, flags=flags)
    if len(commands) > _SUMMARY_COMMANDS:
        lines.append(f"If the changes are intended, the report has {len(commands)} promote commands.")
    elif commands:
        lines.append(f"If the change is intended: {' && '.join(commands)}")
    return "\n".join(lines)
