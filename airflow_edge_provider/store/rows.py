"""What the indexes keep of each record: enough to filter and to chart without opening it."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Required, TypedDict, cast

from airflow_edge_provider.records import Finding, Value
from airflow_edge_provider.records.migrate import migrated_record
from airflow_edge_provider.store.index import Document

_ROW_KEYS = ("id", "name", "tags", "dag_id", "run_id", "task_id", "run_after", "model", "format", "sha256")
_NOTE_CHARS = 200


class CellSummary(Value):
    """What a night's row keeps of each cell. It is stored as a list, so the order of the fields counts."""

    status: str
    median_ms: float | None = None
    median_ci95: tuple[float, float] | None = None
    baseline_ms: float | None = None
    verdict: str | None = None
    sha256: str | None = None
    source_sha256: str | None = None
    baseline_sha256: str | None = None
    profile_id: str | None = None
    baseline_profile_id: str | None = None
    artifact_id: str | None = None
    invocation_id: str | None = None
    failure_id: str | None = None
    notes: list[str] = []  # the text of its findings of the kind "note"
    commit: str | None = None
    control_id: str | None = None
    subjects: list[str] = []  # the keys of its findings


POINT_KEYS = tuple(CellSummary.model_fields)


class IndexRow(TypedDict, total=False):
    """A key is absent where the record has no value for it."""

    id: Required[str]
    name: str
    tags: dict[str, str]
    dag_id: str
    run_id: str | None
    task_id: str
    model: str
    format: str
    sha256: str
    device: str
    device_name: str
    # Nights only
    run_after: str
    run_at: datetime  # not stored: history.nights adds it
    status: str
    cells: list[list[Any]]  # model, device, variant, the values of POINT_KEYS, the kinds of its findings


def summarize_head(night: Document) -> IndexRow:
    """A night's row without its cells, which are nearly all of its size."""
    return summarize({**night, "cells": []})


def summarize(stored: Document) -> IndexRow:
    record = migrated_record(stored)
    row = cast(IndexRow, {key: record[key] for key in _ROW_KEYS if record.get(key)})
    if record.get("device"):
        row["device"] = record["device"]["name"]
        if record.get("device_name"):
            row["device_name"] = record["device_name"]
    if record["kind"] == "night":
        row |= {"run_id": record["run_id"], "status": record["status"]}
        row["cells"] = list(map(_summarize_cell, record["cells"]))
    return row


def _summarize_cell(cell: Document) -> list[object]:
    findings = cell["findings"]
    notes = [finding["detail"][:_NOTE_CHARS] for finding in findings if finding["kind"] == "note"]
    subjects = [Finding.model_validate(found).key for found in findings]
    keys = "model", "device", "variant", *POINT_KEYS
    values = map({**cell, "notes": notes, "subjects": subjects}.get, keys)
    return [*values, [finding["kind"] for finding in findings]]
