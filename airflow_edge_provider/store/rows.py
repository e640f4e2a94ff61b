"""What the indexes keep of each record: enough to filter and to chart without opening it."""

from __future__ import annotations

from airflow_edge_provider.store.shelf import Row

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
)


def summarize(record: Row) -> Row:
    row = {key: record[key] for key in ("id", "name", "tags", "dag_id", "model", "format") if record.get(key)}
    if record.get("device"):
        row["device"] = record["device"]["name"]
    if record["kind"] == "night":
        row |= {"run_id": record["run_id"], "status": record["status"]}
        row["cells"] = [
            [cell["model"], cell["device"], cell["variant"]]
            + [cell.get(key) for key in POINT_KEYS]
            + [[finding["kind"] for finding in cell["findings"]]]
            for cell in record["cells"]
        ]
    return row
