"""What the pages of a cell and of one record show."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from pydantic import SerializeAsAny

from airflow_edge_provider.records import (
    AgainstBaseline,
    Artifact,
    Bisection,
    Cell,
    Comparison,
    Contrast,
    Failure,
    Invocation,
    Night,
    Profile,
    Record,
    Value,
)
from airflow_edge_provider.records.damage import AGAINST_BASELINE, AGAINST_REFERENCE, Damage
from airflow_edge_provider.report.attention import promote_commands
from airflow_edge_provider.report.bisection import VersionRow, version_rows
from airflow_edge_provider.report.measurement import Measurement, measurement
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.report.run_state import FindRun, Replaced, no_runs, replaced
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.store.history import Point, run_time

_LONGEST_CHAIN = 12


class CellView(Value):
    cell: Cell
    night_id: str
    history: list[Point]  # of the nights, oldest first
    check: Point | None  # where this is a check, which is no part of that history
    promoted_at: list[datetime]  # within the history
    undone_at: list[datetime]  # when a promotion was taken back
    replaced: Replaced | None
    accepted_at: datetime | None  # when this night's file was promoted, if the cell is red
    commands: list[str]  # that accept its change
    measurement: Measurement | None
    invocation: Invocation | None
    failure: Failure | None
    chain: list[Artifact]  # from the source to what ran
    baseline: Artifact | None
    damage: dict[str, Damage]

    @property
    def baseline_changes(self) -> list[tuple[datetime, str]]:
        promoted = [(at, "a new baseline was promoted") for at in self.promoted_at]
        return sorted([*promoted, *((at, "a promotion was taken back") for at in self.undone_at)])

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
    baseline: Artifact | None
    reference: Artifact | None  # that its outputs were checked against
    invocation: Invocation | None  # that a failure rests on
    damage: dict[str, Damage]
    replaced: Replaced | None
    night_id: str | None = None  # of the run that made it
    night_at: datetime | None = None
    cell: Cell | None = None

    @property
    def versions(self) -> list[VersionRow]:
        return version_rows(self.record) if isinstance(self.record, Bisection) else []

    @property
    def reference_role(self) -> str:
        """A model's source is what it was built from. Any other model to check it against is a reference."""
        built_from = self.chain if isinstance(self.record, Artifact) else self.chain[:-1]
        is_source = self.reference and any(each.sha256 == self.reference.sha256 for each in built_from)
        return "source" if is_source or not self.reference else "reference"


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
    reader: Reader,
    night: Night,
    cells: Sequence[Cell],
    find_run: FindRun = no_runs,
    *,
    days: int = 365,
    later: bool = True,
) -> list[CellView]:
    """``days``: how far back the history goes; ``later``: whether it goes on past this night."""
    histories = reader.histories(night, cells, days, later=later)

    def view(cell: Cell) -> CellView:
        profile = reader.related(night, cell.profile_id, Profile)
        failure = reader.related(night, cell.failure_id, Failure)
        invocation = reader.related(night, cell.invocation_id, Invocation)
        chain = _chain(reader, night, cell.artifact_id or (_parent(failure, "artifact") if failure else None))
        points = histories[cell.key]
        check = next((point for point in points if night.check and point.night_id == night.id), None)
        promoted_at, undone_at = (
            [at for at in times if at > points[0].run_at and (later or at <= night.created_at)]
            for times in reader.promotions(night, cell, chain[-1] if chain else None)
        )
        return CellView(
            cell=cell,
            night_id=night.id,
            history=[point for point in points if point is not check],
            check=check,
            promoted_at=promoted_at,
            undone_at=undone_at,
            replaced=replaced(failure or profile, find_run),
            accepted_at=reader.accepted_at(night, cell),
            commands=[]
            if night.check
            else promote_commands(night.cells, cell, flags=store_flag(reader.store_of(night))),
            measurement=profile and measurement(reader, profile),
            invocation=invocation,
            failure=failure,
            chain=chain,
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


def _baseline_id(record: Record) -> str | None:
    match record:
        case Comparison():
            return record.baseline_id
        case Profile(comparison=Contrast() as contrast):
            return contrast.baseline_id
        case Invocation(against_baseline=AgainstBaseline() as against):
            return against.artifact_id
    return None


def _parent(record: Record, kind: str, skip: int = 0) -> str | None:
    return next((name for name in record.parents[skip:] if name.startswith(f"{kind}-")), None)


def record_view(reader: Reader, record: Record, find_run: FindRun = no_runs) -> RecordView:
    profile = record if isinstance(record, Profile) else None
    if isinstance(record, Comparison):
        profile = reader.related(record, record.candidate_profile_id, Profile)
    night, cell = _night_of(reader, record, {record.id, profile.id if profile else record.id})
    invocation = None
    if isinstance(record, Failure):
        invocation = reader.related(record, _parent(record, "invocation"), Invocation)
    checked = invocation or record
    reference_id = _parent(checked, "artifact", skip=1) if isinstance(checked, Invocation) else None
    return RecordView(
        record=reader.store_of(record).with_current_tags(record),
        measurement=profile and measurement(reader, profile),
        chain=_chain(reader, record, _parent(checked, "artifact")),
        baseline=reader.related(record, _baseline_id(checked), Artifact),
        reference=reader.related(record, reference_id, Artifact),
        invocation=invocation,
        damage=_damage(reader, checked),
        replaced=replaced(record, find_run),
        night_id=night and night.id,
        night_at=night and run_time(night),
        cell=cell,
    )
