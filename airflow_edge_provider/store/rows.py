"""What the indexes keep of each record: enough to filter and to chart without opening it."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Required, TypedDict, cast

from airflow_edge_provider.store.index import Document

# What a night's row keeps of each cell.
POINT_KEYS = (
    "status",
    "median_ms",
    "median_ci95",
    "baseline_ms",
    "verdict",
    "sha256",
    "source_sha256",
    "baseline_sha256",
    "profile_id",
    "baseline_profile_id",
    "artifact_id",
    "invocation_id",
    "failure_id",
    "notes",
)
_ROW_KEYS = ("id", "name", "tags", "dag_id", "run_id", "task_id", "run_after", "model", "format")
_NOTE_CHARS = 200


class Row(TypedDict, total=False):
    """A key is absent where the record has no value for it."""

    id: Required[str]
    name: str
    tags: dict[str, str]
    dag_id: str
    run_id: str | None
    task_id: str
    model: str
    format: str
    device: str
    # Nights only
    run_after: str
    run_at: datetime  # not stored: history.nights adds it
    status: str
    cells: list[list[Any]]  # model, device, variant, the values of POINT_KEYS, the kinds of its findings


def summarize(record: Document) -> Row:
    row = cast(Row, {key: record[key] for key in _ROW_KEYS if record.get(key)})
    if record.get("device"):
        row["device"] = record["device"]["name"]
    if record["kind"] == "night":
        row |= {"run_id": record["run_id"], "status": record["status"]}
        row["cells"] = list(map(_summarize_cell, record["cells"]))
    return row


def _summarize_cell(cell: Document) -> list[object]:
    findings = cell["findings"]
    notes = [finding["detail"][:_NOTE_CHARS] for finding in findings if finding["kind"] == "note"]
    values = map({**cell, "notes": notes}.get, ("model", "device", "variant", *POINT_KEYS))
    return [*values, [finding["kind"] for finding in findings]]
