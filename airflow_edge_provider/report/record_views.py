"""What the pages of a cell and of one record show."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from pydantic import SerializeAsAny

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
from airflow_edge_provider.records.damage import AGAINST_BASELINE, AGAINST_REFERENCE, Damage
from airflow_edge_provider.report.attention import promote_commands
from airflow_edge_provider.report.measurement import Measurement, measurement
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.store.history import Point, run_time

_LONGEST_CHAIN = 12


class CellView(Value):
    cell: Cell
    night_id: str
    history: list[Point]  # oldest first
    promoted_at: list[datetime]  # within the history
    accepted_at: datetime | None  # when this night's file was promoted, if the cell is red
    commands: list[str]  # that accept its change
    measurement: Measurement | None
    invocation: Invocation | None
    failure: Failure | None
    chain: list[Artifact]  # from the source to what ran
    baseline: Artifact | None
    damage: dict[str, Damage]

    @property
    def has_samples(self) -> bool:
        return any(found.samples for found in self.damage.values())

    def without_samples(self) -> CellView:
        """The classes that lost most remain."""
        damage = {
            other: found.model_copy(update={"samples": []})
            for other, found in self.damage.items()
            if found.classes
        }
        return self.model_copy(update={"damage": damage})


class RecordView(Value):
    record: SerializeAsAny[Record]
    measurement: Measurement | None
    chain: list[Artifact]
    damage: dict[str, Damage]
    night_id: str | None = None  # of the run that made it
    night_at: datetime | None = None
    cell: Cell | None = None


def _chain(reader: Reader, record: Record, artifact_id: str | None) -> list[Artifact]:
    chain: list[Artifact] = []
    while len(chain) < _LONGEST_CHAIN and (artifact := reader.related(record, artifact_id, Artifact)):
        chain.insert(0, artifact)
        artifact_id = next(iter(artifact.parents), None)
    return chain


def _damage(reader: Reader, record: Record | None) -> dict[str, Damage]:
    """By what the model was compared with."""
    roles = {"baseline": AGAINST_BASELINE, "source": AGAINST_REFERENCE}
    stored = {other: reader.json_file(record, role) for other, role in roles.items()}
    return {other: Damage.model_validate(found) for other, found in stored.items() if found}


def cell_views(
    reader: Reader, night: Night, cells: Sequence[Cell], *, days: int = 365, later: bool = True
) -> list[CellView]:
    """``days``: how far back the history goes; ``later``: whether it goes on past this night."""
    histories = reader.histories(night, cells, days, later=later)

    def view(cell: Cell) -> CellView:
        profile = reader.related(night, cell.profile_id, Profile)
        failure = reader.related(night, cell.failure_id, Failure)
        invocation = reader.related(night, cell.invocation_id, Invocation)
        built = (name for name in (failure.parents if failure else []) if name.startswith("artifact-"))
        history = histories[cell.key]
        promoted = reader.promoted_at(night, cell)
        return CellView(
            cell=cell,
            night_id=night.id,
            history=history,
            promoted_at=[
                at for at in promoted if at > history[0].run_at and (later or at <= night.created_at)
            ],
            accepted_at=reader.accepted_at(night, cell),
            commands=[]
            if night.check
            else promote_commands(night.cells, cell, flags=store_flag(reader.store_of(night))),
            measurement=profile and measurement(reader, profile),
            invocation=invocation,
            failure=failure,
            chain=_chain(reader, night, cell.artifact_id or next(built, None)),
            baseline=reader.related(night, cell.baseline_id, Artifact),
            damage=_damage(reader, invocation or failure),
        )

    return list(map(view, cells))


def _night_of(reader: Reader, record: Record, own_ids: set[str]) -> tuple[Night | None, Cell | None]:
    """The first report of its run after the record, or where there are several, the one that lists it."""
    first = None
    reports = reader.reports_after(record) if record.run_id else []
    for night in filter(None, (reader.related(record, night_id, Night) for night_id in reports)):
        first = first or night
        for cell in night.cells:
            if own_ids & {cell.profile_id, cell.baseline_profile_id, cell.invocation_id, cell.failure_id}:
                return night, cell
    return first, None


def record_view(reader: Reader, record: Record) -> RecordView:
    profile = record if isinstance(record, Profile) else None
    if isinstance(record, Comparison):
        profile = reader.related(record, record.candidate_profile_id, Profile)
    night, cell = _night_of(reader, record, {record.id, profile.id if profile else record.id})
    return RecordView(
        record=reader.store_of(record).with_current_tags(record),
        measurement=profile and measurement(reader, profile),
        chain=_chain(reader, record, next(iter(record.parents), None)),
        damage=_damage(reader, record),
        night_id=night and night.id,
        night_at=night and run_time(night),
        cell=cell,
    )
