"""What the pages of a cell, of one record and of the list of records show."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, takewhile

from pydantic import SerializeAsAny

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import (
    Artifact,
    Cell,
    Comparison,
    Failure,
    Invocation,
    Night,
    Profile,
    Record,
    Value,
)
from airflow_edge_provider.report.measurement import Measurement, measurement
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.store.history import Point
from airflow_edge_provider.store.store import age_key

PAGE_RECORDS = 50
_LONGEST_CHAIN = 12


class CellView(Value):
    cell: Cell
    night_id: str
    history: list[Point]  # oldest first
    measurement: Measurement | None
    invocation: Invocation | None
    failure: Failure | None
    chain: list[Artifact]  # from the source to what ran
    baseline: Artifact | None


class RecordView(Value):
    record: SerializeAsAny[Record]
    measurement: Measurement | None
    chain: list[Artifact]
    night_id: str | None = None  # of the run that made it
    cell: Cell | None = None


class Filters(Value):
    project: str | None = None
    dag_id: str | None = None
    kind: str | None = None
    model: str | None = None
    device: str | None = None
    name: str | None = None
    tag: list[str] = []  # KEY=VALUE
    before: str | None = None  # a record's id


class RunsView(Value):
    filters: Filters
    records: list[SerializeAsAny[Record]]
    next_before: str | None


def _chain(reader: Reader, record: Record, artifact_id: str | None) -> list[Artifact]:
    chain: list[Artifact] = []
    while len(chain) < _LONGEST_CHAIN and (artifact := reader.related(record, artifact_id, Artifact)):
        chain.insert(0, artifact)
        artifact_id = next(iter(artifact.parents), None)
    return chain


def cell_views(
    reader: Reader, night: Night, cells: Sequence[Cell], *, days: int = 365, later: bool = True
) -> list[CellView]:
    """``days``: how far back the history goes; ``later``: whether it goes on past this night."""
    histories = reader.histories(night, cells, days, later=later)

    def view(cell: Cell) -> CellView:
        profile = reader.related(night, cell.profile_id, Profile)
        failure = reader.related(night, cell.failure_id, Failure)
        built = (each for each in (failure.parents if failure else []) if each.startswith("artifact-"))
        return CellView(
            cell=cell,
            night_id=night.id,
            history=histories[cell.key],
            measurement=profile and measurement(reader, profile),
            invocation=reader.related(night, cell.invocation_id, Invocation),
            failure=failure,
            chain=_chain(reader, night, cell.artifact_id or next(built, None)),
            baseline=reader.related(night, cell.baseline_id, Artifact),
        )

    return list(map(view, cells))


def _night_of(reader: Reader, record: Record) -> Night | None:
    since = takewhile(lambda each: age_key(each.id) > age_key(record.id), reader.nights(record.project))
    same_run = (each for each in since if (each.dag_id, each.run_id) == (record.dag_id, record.run_id))
    head = next(same_run, None) if record.run_id else None
    return reader.related(record, head.id if head else None, Night)


def record_view(reader: Reader, record: Record) -> RecordView:
    profile = record if isinstance(record, Profile) else None
    if isinstance(record, Comparison):
        profile = reader.related(record, record.candidate_profile_id, Profile)
    night = _night_of(reader, record)
    own = {record.id, profile.id if profile else record.id}
    cells = (
        cell
        for cell in (night.cells if night else [])
        if own & {cell.profile_id, cell.baseline_profile_id, cell.invocation_id, cell.failure_id}
    )
    return RecordView(
        record=reader.store_of(record.project).with_current_tags(record),
        measurement=profile and measurement(reader, profile),
        chain=_chain(reader, record, next(iter(record.parents), None)),
        night_id=night and night.id,
        cell=next(cells, None),
    )


def runs_view(reader: Reader, filters: Filters) -> RunsView:
    if unpaired := [each for each in filters.tag if "=" not in each]:
        raise InputError(f"the tag {unpaired[0]!r} has no value", "write it as KEY=VALUE")
    tags = {key: value for key, _, value in (each.partition("=") for each in filters.tag)}
    equal = filters.model_dump(include={"kind", "dag_id", "model", "device", "name"})
    rows = reader.rows(filters.project, tags, **equal)
    if before := filters.before:
        rows = (row for row in rows if age_key(row["id"]) < age_key(before))
    page = list(islice(rows, PAGE_RECORDS))
    with ThreadPoolExecutor(8) as pool:
        records = list(filter(None, pool.map(reader.open_row, page)))
    return RunsView(
        filters=filters, records=records, next_before=page[-1]["id"] if next(rows, None) else None
    )
