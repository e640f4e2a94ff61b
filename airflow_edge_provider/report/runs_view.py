"""The list of records: its filters, its pages, and the names that fleets give their devices."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import groupby

from pydantic import SerializeAsAny, field_validator

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import ID_PATTERN, Night, Record, Value
from airflow_edge_provider.report.reader import ListedRow, Reader
from airflow_edge_provider.report.run_state import FindRun, replaced
from airflow_edge_provider.store.rows import POINT_KEYS
from airflow_edge_provider.store.store import age_key, time_of

PAGE_RECORDS = 50


class Filters(Value):
    project: str | None = None
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    kind: str | None = None
    model: str | None = None
    device: str | None = None  # a connection's id, or a fleet's name for it
    name: str | None = None
    tag: list[str] = []  # KEY=VALUE
    before: str | None = None  # a record's id

    @field_validator("*")
    @classmethod
    def _trim(cls, value: str | list[str] | None) -> str | list[str] | None:
        """A form sends its empty fields too, and pasted text brings spaces."""
        if isinstance(value, list):
            return [text.strip() for text in value if text.strip()]
        return (value or "").strip() or None


class RunsView(Value):
    filters: Filters
    records: list[SerializeAsAny[Record]]
    device_names: dict[str, list[str]]  # by record, where a fleet has its own name for the device
    replaced: list[str]  # the ids of those that a later try, or a later report, has replaced
    next_before: str | None
    previous_before: str | None  # of the page with newer records; None where that is the first page
    problems: list[str]


def _with_device_names(rows: Iterator[ListedRow], nights: Iterator[ListedRow]) -> Iterator[ListedRow]:
    """Where a record names only a connection, the night that lists it has the fleet's name for that.

    A night does not list all records of a cell's task, so the others take the names of those that it lists.
    """
    by_record: dict[str, set[str]] = {}
    by_task: dict[tuple[str, ...], set[str]] = {}
    night = next(nights, None)

    def task_of(row: ListedRow) -> tuple[str, ...]:
        return row.get("dag_id", ""), row.get("task_id") or row["id"], row.get("device", "")

    for day, same_day in groupby(rows, key=lambda row: age_key(row["id"])[:8]):
        while night and age_key(night["id"]) >= day:
            for _, device, _, *values, _findings in night["cells"]:
                for key, value in zip(POINT_KEYS, values, strict=False):
                    if value and key.endswith("_id"):
                        by_record.setdefault(value, set()).add(device)
            night = next(nights, None)
        of_day = list(same_day)
        for row in of_day:
            built_on_worker = row["id"].startswith("artifact-") and row.get("device") == "local"
            if "device" in row and row["id"] in by_record and not built_on_worker:
                by_task.setdefault(task_of(row), set()).update(by_record[row["id"]])
        for row in of_day:
            names = {row["device_name"]} if "device_name" in row else by_task.get(task_of(row), set())
            yield {**row, "device_names": names}


def _matching(reader: Reader, filters: Filters) -> Iterator[ListedRow]:
    # A record has one value for a key, so several values of one key mean any of them.
    tags: dict[str, set[str]] = {}
    for tag in filters.tag:
        key, equals, value = tag.partition("=")
        if not equals:
            raise InputError(f"the tag {tag!r} has no value", "write it as KEY=VALUE")
        tags.setdefault(key.strip(), set()).add(value.strip())
    equal = filters.model_dump(include={"dag_id", "run_id", "task_id", "model", "name"}, exclude_none=True)

    def matches(row: ListedRow) -> bool:
        if any(str(row.get(key) or "").strip() != value for key, value in equal.items()):
            return False
        own = {key.strip(): value.strip() for key, value in row["tags"].items()} if tags else {}
        return all(own.get(key) in values for key, values in tags.items())

    rows = filter(matches, reader.rows(filters.project, filters.kind))
    for row in _with_device_names(rows, reader.rows(filters.project, "night")):
        names = (row.get("device", ""), *row["device_names"])
        if filters.device is None or filters.device in map(str.strip, names):
            yield row


def runs_view(reader: Reader, filters: Filters, find_run: FindRun, since: datetime | None = None) -> RunsView:
    before = filters.before
    if before and not ID_PATTERN.fullmatch(before):
        raise InputError(f"{before!r} is not a record's id", "if you copied the link, copy all of it")
    newer: deque[str] = deque(maxlen=PAGE_RECORDS + 1)
    page: list[ListedRow] = []
    has_older = False
    for row in _matching(reader, filters):
        if since and time_of(row["id"]) < since:
            break
        if before and age_key(row["id"]) >= age_key(before):
            newer.append(row["id"])
        elif has_older := len(page) == PAGE_RECORDS:
            break
        else:
            page.append(row)
    with ThreadPoolExecutor(8) as pool:
        records = list(filter(None, pool.map(reader.open_row, page)))
    names = {row["id"]: sorted(row["device_names"] - {row.get("device")}) for row in page}
    reported_again = reader.later_reports([record for record in records if isinstance(record, Night)])
    return RunsView(
        filters=filters,
        records=records,
        device_names={record_id: found for record_id, found in names.items() if found},
        replaced=[each.id for each in records if each.id in reported_again or replaced(each, find_run)],
        next_before=page[-1]["id"] if has_older else None,
        previous_before=newer[0] if len(newer) > PAGE_RECORDS else None,
        problems=reader.problems,
    )
