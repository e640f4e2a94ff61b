"""What the indexes keep of each record: enough to filter and to chart without opening it."""

from __future__ import annotations

from airflow_edge_provider.store.index import Row

# A night's row keeps these of each cell, as a list, under the cell's model, device and variant.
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


def summarize(record: Row) -> Row:
    row = {key: record[key] for key in _ROW_KEYS if record.get(key)}
    if record.get("device"):
        row["device"] = record["device"]["name"]
    if record["kind"] == "night":
        row |= {"run_id": record["run_id"], "status": record["status"]}
        row["cells"] = list(map(_summarize_cell, record["cells"]))
    return row


def _summarize_cell(cell: Row) -> list[object]:
    findings = cell["findings"]
    notes = [finding["detail"][:_NOTE_CHARS] for finding in findings if finding["kind"] == "note"]
    values = map({**cell, "notes": notes}.get, ("model", "device", "variant", *POINT_KEYS))
    return [*values, [finding["kind"] for finding in findings]]
