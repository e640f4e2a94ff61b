"""What the night's page shows: the night, the nights around it, and the other fleets."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from airflow_edge_provider.records import Night, Value
from airflow_edge_provider.report.reader import NightHead, Reader, time_of

STRIP_NIGHTS = 21
_FLEET_LASTS = timedelta(days=31)  # without a night, while others in its project go on
_OVERDUE_AFTER = timedelta(hours=36)


class Fleet(Value):
    """The nights of one DAG in one project."""

    latest: NightHead
    overdue: bool  # it has missed a night, so that even a pass says nothing of today


class NightView(Value):
    night: Night
    nights: list[NightHead] = []  # of the same fleet, around this one, oldest first
    fleets: list[Fleet] = []

    @property
    def fleet(self) -> Fleet | None:
        own = (self.night.project, self.night.dag_id)
        return next((each for each in self.fleets if (each.latest.project, each.latest.dag_id) == own), None)


def _overdue(nights: Sequence[NightHead]) -> bool:
    times = [time_of(each.id) for each in nights]
    gaps_s = [(later - earlier).total_seconds() for later, earlier in pairwise(times)]
    usual = timedelta(seconds=statistics.median(gaps_s or [0]))
    return datetime.now(UTC) - times[0] > max(_OVERDUE_AFTER, 1.5 * usual)


def fleets(reader: Reader, project: str | None = None, dag_id: str | None = None) -> list[Fleet]:
    """The one to look at comes first: a current failure, or else the newest night."""
    found = []
    for nights in reader.nights_by_project(project):
        by_dag: dict[str | None, list[NightHead]] = {}
        oldest = None
        for each in nights:
            if oldest and time_of(each.id) < oldest:
                break
            if dag_id in (None, each.dag_id):
                oldest = oldest or time_of(each.id) - _FLEET_LASTS
                by_dag.setdefault(each.dag_id, []).append(each)
        found += [Fleet(latest=heads[0], overdue=_overdue(heads)) for heads in by_dag.values()]
    return sorted(
        found, key=lambda each: (each.latest.status == "failed" and not each.overdue, each.latest.id)
    )[::-1]


def night_of_run(reader: Reader, dag_id: str | None, run_id: str) -> NightHead | None:
    heads = (each for nights in reader.nights_by_project() for each in nights)
    return next((each for each in heads if (each.dag_id, each.run_id) == (dag_id, run_id)), None)


def nights_around(reader: Reader, night: Night, *, later: bool) -> list[NightHead]:
    newer: list[NightHead] = []
    older: list[NightHead] = []
    for each in reader.nights(night.project):
        if each.dag_id == night.dag_id and each.id < night.id:
            older.append(each)
        elif each.dag_id == night.dag_id and each.id > night.id and later:
            newer = [*newer, each][-(STRIP_NIGHTS // 2) :]
        if len(newer) + 1 + len(older) >= STRIP_NIGHTS:
            break
    own = NightHead(**night.model_dump(include=set(NightHead.model_fields)))
    return [*newer, own, *older][::-1]


def night_view(reader: Reader, night: Night, dag_id: str | None = None) -> NightView:
    nights = nights_around(reader, night, later=True)
    return NightView(night=night, nights=nights, fleets=fleets(reader, dag_id=dag_id))
