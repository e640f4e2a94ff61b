"""The stores as one person may see them. Pages read through this alone, so none can show too much."""

from __future__ import annotations

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from airflow_edge_provider.errors import EdgebenchError, InputError, nearest
from airflow_edge_provider.records import ID_PATTERN, Artifact, Cell, Night, Record, Value
from airflow_edge_provider.store import Store, history
from airflow_edge_provider.store.baselines import Baselines, any_cell
from airflow_edge_provider.store.history import Key, Point
from airflow_edge_provider.store.rows import IndexRow
from airflow_edge_provider.store.store import age_key

R = TypeVar("R", bound=Record)
MayRead = Callable[[str | None], bool]

_MOST_NIGHTS = 400  # in a history, for a fleet that runs many times a day


class NotFoundError(InputError):
    """It does not exist, or this person may not read it. The two look the same."""


class NightHead(Value):
    id: str
    project: str
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    run_at: datetime
    status: str


class Promotions(NamedTuple):
    """When a cell's baseline changed, oldest first."""

    promoted_at: list[datetime]
    undone_at: list[datetime]


class DagStore(NamedTuple):
    """A store that a DAG's tasks name."""

    dag_id: str
    open: Callable[[], Store]


class _Project(NamedTuple):
    """One project of one store."""

    store: Store
    may_read: MayRead

    def nights(
        self, including: Night | None, *, checks: bool = False, cells: bool = True
    ) -> Iterator[IndexRow]:
        rows = history.nights(self.store, including, checks=checks, cells=cells)
        return (row for row in rows if self.may_read(row.get("dag_id")))

    def heads(self, including: Night | None = None, *, checks: bool = False) -> Iterator[NightHead]:
        rows = self.nights(including, checks=checks, cells=False)
        return (NightHead.model_validate({**row, "project": self.store.project}) for row in rows)

    def rows(self, kind: str | None) -> Iterator[ListedRow]:
        rows = self.store.rows(kind=kind, checks=True)
        return ({**row, "home": self} for row in rows if self.may_read(row.get("dag_id")))


class ListedRow(IndexRow, total=False):
    home: _Project
    device_names: set[str]  # the fleets' names for its device


def fleet_of(night: Record | NightHead) -> tuple[str, str | None, str | None]:
    """A DAG may hold several fleets, each with its own report task."""
    return night.project, night.dag_id, night.task_id


class Reader:
    """Lasts for one page. ``may_read`` takes a record's DAG, or ``None`` for one made outside any.

    A DAG's own store is opened only for those who may read that DAG, and never speaks for another DAG.
    """

    def __init__(self, store: Store, may_read: MayRead, dag_stores: Sequence[DagStore] = ()) -> None:
        self._default = _Project(store, may_read)
        self.may_read = may_read
        self._dag_stores = dag_stores
        self._problems: list[str] = []
        self._homes: dict[str, _Project] = {}

    @cached_property
    def _projects(self) -> list[_Project]:
        store = self._default.store
        projects = [_Project(store.for_project(name), self.may_read) for name in store.projects()]
        owners: dict[str, set[str | None]] = {store.location: set()}
        for dag_id, open_store in self._dag_stores:
            if not self.may_read(dag_id):
                continue
            try:
                own = open_store()
                if own.location not in owners:
                    dags: set[str | None] = {None}
                    projects += [_Project(own.for_project(name), self._only(dags)) for name in own.projects()]
                    owners[own.location] = dags
                owners[own.location].add(dag_id)
            except EdgebenchError as error:
                self._problems.append(f"the records of the DAG {dag_id} are not shown: {error}")
        return projects

    def _only(self, dags: set[str | None]) -> MayRead:
        return lambda dag_id: dag_id in dags and self.may_read(dag_id)

    @property
    def problems(self) -> list[str]:
        """The DAGs' own stores that cannot be read. Their fleets must not go missing without a word."""
        self._projects  # noqa: B018 - opening the stores is what finds their problems
        return self._problems

    def _chosen(self, name: str | None) -> list[_Project]:
        return [home for home in self._projects if name in (None, home.store.project.strip())]

    def check_project(self, name: str) -> None:
        """Refuse a name that is no project. One without a record that may be read is none, to this person."""

        def names(homes: Iterable[_Project]) -> list[str]:
            return sorted({home.store.project for home in homes if next(home.rows(None), None)})

        if name != self._default.store.project and not names(self._chosen(name)):
            known = names(self._projects)
            remedy = nearest(name, known) if known else "leave project out of the address"
            raise NotFoundError(
                f"there is no project {name!r} that you may read", "; ".join([remedy, *self.problems])
            )

    def _home(self, record: Record) -> _Project:
        """Where the record was found. A night that is about to be stored belongs to the default store."""
        if record.id not in self._homes:
            self._homes[record.id] = _Project(self._default.store.for_project(record.project), self.may_read)
        return self._homes[record.id]

    def store_of(self, record: Record) -> Store:
        return self._home(record).store

    def _find(self, record_id: str, likeliest: _Project) -> Record | None:
        def homes() -> Iterator[_Project]:
            yield likeliest
            if ID_PATTERN.fullmatch(record_id):
                yield from (home for home in self._projects if home.store is not likeliest.store)

        for home in homes():
            if (found := home.store.find(record_id)) and home.may_read(found.dag_id):
                self._homes[found.id] = home
                return found
        return None

    def get(self, record_id: str, kind: type[R]) -> R:
        record = self._find(record_id, self._default)
        if not isinstance(record, kind):
            remedy = "it may have been pruned, or the link cut short"
            raise NotFoundError(
                f"there is no such record that you may read: {record_id}", "; ".join([remedy, *self.problems])
            )
        return record

    def related(self, record: Record, record_id: str | None, kind: type[R]) -> R | None:
        """A record that another names. A page goes on without one that is pruned, damaged or not ours."""
        with suppress(EdgebenchError):
            found = self._find(record_id, self._home(record)) if record_id else None
            return found if isinstance(found, kind) else None
        return None

    def json_file(self, record: Record | None, role: str) -> Any:
        if record and role in record.files:
            with suppress(EdgebenchError, ValueError):
                return json.loads(self.store_of(record).files.read(record.files[role]))
        return None

    def nights_by_project(
        self, project: str | None = None, *, checks: bool = False
    ) -> list[Iterator[NightHead]]:
        """For each project of each store, the newest run first. An index is read only as far as needed."""
        return [home.heads(checks=checks) for home in self._chosen(project)]

    def nights_beside(self, night: Night) -> Iterator[NightHead]:
        """Those of a night's own store and project. It is among them, even if it is superseded."""
        return self._home(night).heads(night)

    def reports_after(self, record: Record) -> list[str]:
        """The ids of the nights that the record's run reported after it, oldest first."""
        rows = history.reports(self.store_of(record), checks=record.check, cells=False)
        since = takewhile(lambda row: age_key(row["id"]) > age_key(record.id), rows)
        run = record.dag_id, record.run_id
        return [row["id"] for row in since if (row.get("dag_id"), row.get("run_id")) == run][::-1]

    def later_reports(self, nights: Sequence[Night]) -> dict[str, str]:
        """For each of these nights whose run has reported again: the id of its last report."""
        found: dict[str, str] = {}
        for store in {self.store_of(night) for night in nights}:
            found |= history.later_reports(
                store, [night for night in nights if self.store_of(night) is store]
            )
        return found

    # Of promotions only the times are given, since one may come from another DAG.
    # Pages go on without a damaged promotion, which the next night reports.

    def accepted_at(self, night: Night, cell: Cell) -> datetime | None:
        """When the file of a red cell became its baseline."""
        if cell.has_error and cell.artifact_id:
            with suppress(EdgebenchError):
                promotion = Baselines(self.store_of(night)).accepted(cell, night.id)
                return promotion.created_at if promotion else None
        return None

    def accepted(self, night: Night) -> dict[str, datetime]:
        """The same for all of a night's cells, by label."""
        red = [cell for cell in night.cells if cell.has_error]
        with ThreadPoolExecutor(8) as pool:
            times = pool.map(partial(self.accepted_at, night), red)
        return {cell.label: at for cell, at in zip(red, times, strict=True) if at}

    def promotions(self, night: Night, cell: Cell, artifact: Artifact | None) -> Promotions:
        """Without the automatic first baseline. With ``artifact``, also those for all cells like this one."""
        keys = [cell, any_cell(artifact).model_copy(update={"model": cell.model})] if artifact else [cell]
        found = []
        with suppress(EdgebenchError):
            baselines = Baselines(self.store_of(night))
            found = [each for key in keys for each in baselines.history(key) if not each.by_night]
        return Promotions(
            sorted(each.created_at for each in found if each.artifact_id),
            sorted(each.created_at for each in found if not each.artifact_id),
        )

    def histories(
        self, night: Night, cells: Sequence[Cell], days: int, *, later: bool
    ) -> dict[Key, list[Point]]:
        """These cells since some days before the night, oldest first. The night need not be stored yet."""
        found: dict[Key, list[Point]] = {cell.key: [] for cell in cells}
        since, count = None, 0
        for row in self._home(night).nights(night):
            if row["id"] == night.id:
                since = row["run_at"] - timedelta(days=days)
            elif since and (count >= _MOST_NIGHTS or row["run_at"] < since):
                break
            if since or later:
                points = dict(history.points_of(row, found))
                count += bool(points)
                for key, point in points.items():
                    found[key].append(point)
        return {key: points[::-1] for key, points in found.items()}

    def rows(self, project: str | None, kind: str | None) -> Iterator[ListedRow]:
        """Index rows of one project or of all, newest first."""
        rows = (home.rows(kind) for home in self._chosen(project))
        return heapq.merge(*rows, key=lambda row: age_key(row["id"]), reverse=True)

    def open_row(self, row: ListedRow) -> Record | None:
        with suppress(EdgebenchError):
            record = row["home"].store.find(row["id"])
            self._homes[row["id"]] = row["home"]
            return record and record.model_copy(update={"tags": row["tags"]})
        return None
