"""What the night's page shows: the night, the nights around it, and the other fleets."""

from __future__ import annotations

import operator
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import chain, pairwise

from pydantic import Field

from airflow_edge_provider.records import Cell, Night, Record, Value
from airflow_edge_provider.report.attention import promote_commands, ship_objection
from airflow_edge_provider.report.reader import NightHead, NotFoundError, Reader, fleet_of
from airflow_edge_provider.report.run_state import FindRun, Replaced, RunState, no_runs, replaced, run_of
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.store.history import run_time, superseded_by
from airflow_edge_provider.store.store import folder_name

STRIP_NIGHTS = 21
_FLEET_LASTS = timedelta(days=31)  # without a night, while others in its project go on
_OVERDUE_AFTER = timedelta(hours=36)


class Fleet(Value):
    """The nights of one report task in one project."""

    latest: NightHead
    overdue: bool  # it has missed a night, so that even a pass says nothing of today
    unreported_run: str | None = None  # the id of its DAG's newest run, if that failed without this report

    @property
    def status(self) -> str:
        return "failed" if self.unreported_run else self.latest.status


class NightView(Value):
    night: Night
    nights: list[NightHead] = []  # of the same fleet, around this one, oldest first; none for a check
    fleets: list[Fleet] = []
    accepted: dict[str, datetime] = {}  # by label: when the file of a red cell was promoted
    superseded_by: str | None = None  # a later report of the same run
    replaced: Replaced | None = None  # if its report task was cleared
    replaced_cells: list[str] = []  # the labels of those whose task was cleared since
    run: RunState | None = None  # the run that was asked for, or else the DAG's newest
    problems: list[str] = []
    store_flag: str = Field("", exclude=True)

    @property
    def fleet(self) -> Fleet | None:
        own = (fleet for fleet in self.fleets if fleet_of(fleet.latest) == fleet_of(self.night))
        return None if self.night.check else next(own, None)

    @property
    def run_at(self) -> datetime:
        return run_time(self.night)

    def accepted_at(self, cell: Cell) -> datetime | None:
        return self.accepted.get(cell.label)

    @property
    def winners(self) -> list[tuple[Cell, str]]:
        """The cells whose files ``get --best`` would take, each with a folder of its own."""
        cells = [] if self.night.check else self.night.cells
        ran = [cell for cell in cells if cell.sha256 and cell.status not in ("offline", "missing")]
        failed = {cell.sha256 for cell in ran if cell.has_error and not self.accepted_at(cell)}
        return [
            (cell, f"release/{folder_name(cell.model)}/{folder_name(cell.device)}")
            for cell in cells
            if cell.best and cell.sha256 not in failed and not ship_objection(cell)
        ]

    @property
    def commands(self) -> dict[str, str]:
        """What would accept the changes that are not accepted yet, each with its model."""
        return {
            command: cell.model
            for cell in self.night.cells
            if not (self.night.check or self.accepted_at(cell))
            for command in promote_commands(self.night.cells, cell, flags=self.store_flag)
        }


def _overdue(nights: Sequence[NightHead]) -> bool:
    times = [head.run_at for head in nights]
    gaps_s = [(later - earlier).total_seconds() for later, earlier in pairwise(times)]
    usual = timedelta(seconds=statistics.median(gaps_s or [0]))
    return datetime.now(UTC) - times[0] > max(_OVERDUE_AFTER, 1.5 * usual)


def _fleet(nights: Sequence[NightHead], find_run: FindRun) -> Fleet:
    latest = nights[0]
    run = find_run(latest.dag_id, None) if latest.dag_id else None
    unreported = run and run.state == "failed" and latest.task_id in run.unfinished_tasks
    return Fleet(
        latest=latest, overdue=_overdue(nights), unreported_run=run.run_id if run and unreported else None
    )


def fleets(
    reader: Reader, project: str | None = None, dag_id: str | None = None, find_run: FindRun = no_runs
) -> list[Fleet]:
    """The one to look at comes first: a current failure, or else the newest night."""
    by_fleet: dict[tuple[str | None, ...], list[NightHead]] = {}
    for nights in reader.nights_by_project(project):
        oldest = None
        for head in nights:
            if oldest and head.run_at < oldest:
                break
            if dag_id in (None, head.dag_id):
                oldest = oldest or head.run_at - _FLEET_LASTS
                by_fleet.setdefault(fleet_of(head), []).append(head)
    for heads in by_fleet.values():  # a fleet that moved has nights in two stores
        heads.sort(key=lambda head: head.run_at, reverse=True)
    found = [_fleet(heads, find_run) for heads in by_fleet.values()]
    return sorted(
        found,
        key=lambda fleet: (fleet.status == "failed" and not fleet.overdue, fleet.latest.run_at),
        reverse=True,
    )


def latest_night(
    reader: Reader, find_run: FindRun, project: str | None, dag_id: str | None, near_id: str | None
) -> NightHead | None:
    """Of the fleet that made the record ``near_id``, or else of the one to look at."""
    heads = [fleet.latest for fleet in fleets(reader, project, dag_id, find_run)]
    if dag_id and not heads:  # a DAG that runs checks
        checks = chain.from_iterable(reader.nights_by_project(project, checks=True))
        return next((head for head in checks if head.dag_id == dag_id), None)
    if near_id:
        with suppress(NotFoundError):
            near = fleet_of(reader.get(near_id, Record))
            heads.sort(key=lambda head: list(map(operator.ne, fleet_of(head), near)))
    return next(iter(heads), None)


def night_of_run(reader: Reader, dag_id: str | None, run_id: str, run: RunState | None) -> NightHead | None:
    """Where the run has several fleets, one that failed."""
    found: list[NightHead] = []
    for nights in [*reader.nights_by_project(), *reader.nights_by_project(checks=True)]:
        for head in nights:
            if found and head.run_at < found[0].run_at - timedelta(days=1):
                break
            if (head.dag_id, head.run_id) == (dag_id, run_id) and (run is None or run.made(head)):
                found.append(head)
    return min(found, key=lambda head: head.status != "failed", default=None)


def _nights_around(reader: Reader, night: Night, *, later: bool) -> list[NightHead]:
    newer: list[NightHead] = []
    own_and_older: list[NightHead] = []
    for head in reader.nights_beside(night):
        if fleet_of(head) != fleet_of(night):
            continue
        if own_and_older or head.id == night.id:
            own_and_older.append(head)
        elif later:
            newer = [*newer, head][-(STRIP_NIGHTS // 2) :]
        if len(newer) + len(own_and_older) >= STRIP_NIGHTS:
            break
    return [*newer, *own_and_older][::-1]


def night_alone(reader: Reader, night: Night, *, later: bool) -> NightView:
    """Without the other fleets. ``later``: whether the nights around it go on past this one."""
    return NightView(
        night=night,
        nights=[] if night.check else _nights_around(reader, night, later=later),
        accepted=reader.accepted(night),
        superseded_by=superseded_by(reader.store_of(night), night),
        store_flag=store_flag(reader.store_of(night)),
    )


def _replaced_cells(reader: Reader, night: Night, find_run: FindRun) -> list[str]:
    """Only its record names a cell's task, so none is opened unless some task was cleared since."""
    run = run_of(night, find_run)
    if not (run and any(task.changed_at > night.created_at for task in run.repeated_tasks.values())):
        return []
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(
            lambda cell: reader.related(night, cell.failure_id or cell.profile_id, Record), night.cells
        )
    return [cell.label for cell, made in zip(night.cells, results, strict=True) if replaced(made, find_run)]


def night_view(
    reader: Reader, night: Night, find_run: FindRun, dag_id: str | None = None, run: RunState | None = None
) -> NightView:
    more = {
        "fleets": fleets(reader, None, dag_id, find_run),
        "run": run,
        "replaced": replaced(night, find_run),
        "replaced_cells": _replaced_cells(reader, night, find_run),
        "problems": reader.problems,
    }
    return night_alone(reader, night, later=True).model_copy(update=more)
