"""A night as Markdown, CSV, JSON or JUnit XML. Text from users and devices stays text in each."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from airflow_edge_provider.records import Cell, Night, words
from airflow_edge_provider.records.figures import FIGURES
from airflow_edge_provider.records.words import short_commit
from airflow_edge_provider.report import attention, junit
from airflow_edge_provider.report.attention import promote_commands
from airflow_edge_provider.report.summary import CELL_HEADER, cell_accuracy, cell_row, coverage
from airflow_edge_provider.store.history import run_time

_NAMED_CELLS = 3
_CSV_FIELDS = (
    "outcome",
    "model",
    "device",
    "variant",
    "status",
    "verdict",
    "median_ms",
    "median_ci95",
    "samples_per_s",
    "shapes",
    "threads",
    "baseline_ms",
    "ratio",
    "ratio_ci95",
    "peak_memory_mb",
    "size_bytes",
    "top1_agreement",
    "cosine",
    "score",
    "baseline_score",
    "baseline_agreement",
    "verified",
    "best",
    "pinned",
    "artifact_id",
    "profile_id",
    "real_time_factor",
)


def render(
    night: Night,
    format: Literal["md", "csv", "json", "junit"],
    flags: str = "",
    accepted: Mapping[str, datetime] | None = None,
) -> str:
    """``accepted`` has the red cells whose files were promoted since, by label."""
    if format == "json":
        return json.dumps(night.to_dict(), indent=2) + "\n"
    if format == "junit":
        return junit.render(night)
    return _markdown(night, flags, accepted or {}) if format == "md" else _csv(night)


def flat_cell(cell: Cell) -> dict[str, str | float | None]:
    """A cell as one row of plain values, for a spreadsheet or a data frame."""
    row: dict[str, str | float | None] = {}
    for field in _CSV_FIELDS:
        value = getattr(cell, field)
        if field.endswith("ci95"):
            row[f"{field}_low"], row[f"{field}_high"] = value or (None, None)
        else:
            row[field] = value
    return row | {
        "shapes": words.shapes(cell.shapes) or None,
        "verified": cell.passed_on_real_data,
        "best": cell.best and cell.passed_on_real_data,
        "findings": "; ".join(f"{found.kind}: {found.detail}" for found in cell.findings),
        "accuracy": cell_accuracy(cell),
        "commit": cell.commit,
        "agreement": cell.agreement,
        "metric": cell.metric,
        "precision": cell.precision,
    }


def cell_figures(cell: Cell) -> dict[str, float]:
    """What was measured, as metrics. A figure that is absent is left out, never sent as zero."""
    row = flat_cell(cell)
    names = [name for name in row if name in FIGURES or "_ci95_" in name]
    return {name: value for name in names if isinstance(value := row[name], int | float)}


def night_figures(night: Night) -> dict[str, float]:
    severities = [attention.state_of(cell).severity for cell in night.cells]
    return {
        "passed": int(night.status == "passed"),
        "cells": len(night.cells),
        "cells_with_errors": severities.count("error"),
        "cells_with_warnings": severities.count("warning"),
    }


def _printable(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def _csv_value(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a field that starts like a formula. In some locales a semicolon starts a field too.
    return re.sub(r'(^|;)(?=[ "]*[=+\-@])', r"\1'", _printable(value))


def _csv(night: Night) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(flat_cell(Cell(model="", device="", variant="", status="ok")))
    writer.writerows(map(_csv_value, flat_cell(cell).values()) for cell in night.cells)
    return text.getvalue()


def _md(text: str) -> str:
    """No markup, and no bare URL or @mention for a forge to make live."""
    escaped = re.sub(
        r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", _printable(text)
    )
    return escaped.replace("@", "@&#8203;")


def _markdown(night: Night, flags: str, accepted: Mapping[str, datetime]) -> str:
    lines = [
        f"# {_md(night.project)}: {'check ' if night.check else ''}{night.status}",
        "",
        f"{attention.headline(night.cells)}. {coverage(night.cells)}. "
        f"{words.utc(run_time(night))}, `{night.id}`."
        + (f" Commit {_md(short_commit(night.commit))}." if night.commit else ""),
    ]
    for severity, title in zip(attention.SEVERITIES, ("Errors", "Warnings", "Notes"), strict=True):
        if found := attention.entries(night.cells, [severity]):
            lines += ["", f"## {title}", "", *(line for entry in found for line in _lines(entry))]
    if night.warnings:
        lines += ["", *(f"- **warning**: {_md(warning)}" for warning in night.warnings)]
    if accepted:
        lines += [
            "",
            *(f"- **accepted**, {_md(label)}: promoted on {words.utc(at)}" for label, at in accepted.items()),
        ]
    waiting = [cell for cell in night.cells if cell.label not in accepted]
    if not night.check and (commands := promote_commands(waiting, flags=flags)):
        lines += ["", "If the change is intended:", "", *(f"    {_printable(line)}" for line in commands)]
    rows = [CELL_HEADER, ["---"] * len(CELL_HEADER), *map(cell_row, night.cells)]
    lines += ["", "## Cells", "", *(f"| {' | '.join(map(_md, row))} |" for row in rows)]
    return "\n".join(lines) + "\n"


def _lines(entry: attention.Entry) -> list[str]:
    names = _md(words.some([cell.label for cell in entry.cells], _NAMED_CELLS))
    return [
        f"- **{_md(words.label_of(found.kind))}**, {names}: {_md(found.detail)}" for found in entry.findings
    ]
