"""The store as one person may see it. Pages read through this alone, so none can show too much."""

from __future__ import annotations

import heapq
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import tee
from typing import Any, TypeVar

from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.records import ID_PATTERN, Cell, Night, Record, Value
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import Key, Point, points_among, points_of
from airflow_edge_provider.store.rows import summarize
from airflow_edge_provider.store.shelf import Row
from airflow_edge_provider.store.store import age_key

R = TypeVar("R", bound=Record)

_MOST_NIGHTS = 400  # in a history, for a fleet that runs many times a day


class NotFoundError(InputError):
    """It does not exist, or this person may not read it. The two look the same."""


class NightHead(Value):
    id: str
    project: str
    dag_id: str | None = None
    run_id: str | None = None
    status: str


def time_of(record_id: str) -> datetime:
    return datetime.strptime(age_key(record_id)[:21], "%Y%m%d-%H%M%S%f").replace(tzinfo=UTC)


class Reader:
    """Lasts for one page. ``may_read`` takes a record's DAG, or ``None`` for one made outside any."""

    def __init__(self, store: Store, may_read: Callable[[str | None], bool]) -> None:
        self._store = store
        self._may_read = may_read
        self._stores = {store.project: store}
        self._nights: dict[str, Iterator[NightHead]] = {}

    @cached_property
    def _projects(self) -> list[str]:
        return self._store.projects()

    def _chosen(self, project: str | None) -> list[str]:
        return [each for each in self._projects if project in (None, each)]

    def store_of(self, project: str) -> Store:
        if project not in self._stores:
            self._stores[project] = self._store.for_project(project)
        return self._stores[project]

    def _find(self, record_id: str, project: str) -> Record | None:
        found = self.store_of(project).find(record_id)
        if found is None and ID_PATTERN.fullmatch(record_id):
            others = (self.store_of(each).find(record_id) for each in self._projects if each != project)
            found = next(filter(None, others), None)
        return found if found and self._may_read(found.dag_id) else None

    def get(self, record_id: str, kind: type[R]) -> R:
        record = self._find(record_id, self._store.project)
        if not isinstance(record, kind):
            raise NotFoundError(
                f"there is no such record that you may read: {record_id}",
                "it may have been pruned, or lie in another store than the one in [edgebench] store",
            )
        return record

    def related(self, record: Record, record_id: str | None, kind: type[R]) -> R | None:
        """A record that another names. A page goes on without one that is pruned, damaged or not ours."""
        with suppress(EdgebenchError):
            found = self._find(record_id, record.project) if record_id else None
            return found if isinstance(found, kind) else None
        return None

    def json_file(self, record: Record | None, role: str) -> Any:
        if record and role in record.files:
            with suppress(EdgebenchError, ValueError):
                return json.loads(self._store.files.read(record.files[role]))
        return None

    def _night_rows(self, project: str) -> Iterator[Row]:
        rows = self.store_of(project).shelf("night").rows()
        return (row for row in rows if self._may_read(row.get("dag_id")))

    def nights(self, project: str) -> Iterator[NightHead]:
        """Newest first. The index is read only as far as needed, and only once."""
        if project not in self._nights:
            self._nights[project] = (NightHead(project=project, **row) for row in self._night_rows(project))
        self._nights[project], copy = tee(self._nights[project])
        return copy

    def nights_by_project(self, project: str | None = None) -> list[Iterator[NightHead]]:
        return [self.nights(each) for each in self._chosen(project)]

    def histories(
        self, night: Night, cells: Sequence[Cell], days: int, *, later: bool
    ) -> dict[Key, list[Point]]:
        """These cells since some days before the night, oldest first. The night need not be stored yet."""
        since = night.created_at - timedelta(days=days)
        own = dict(points_of(summarize(night.to_dict())))
        found = {cell.key: [own[cell.key]] for cell in cells}
        count = 0
        for row in self._night_rows(night.project):
            if row["id"] < night.id and (count >= _MOST_NIGHTS or time_of(row["id"]) < since):
                break
            if row["id"] < night.id or (later and row["id"] > night.id):
                points = dict(points_among(row, found))
                count += bool(points)
                for key, point in points.items():
                    found[key].append(point)
        return {key: sorted(points, key=lambda each: each.night_id) for key, points in found.items()}

    def rows(self, project: str | None, tags: Mapping[str, str], **equal: str | None) -> Iterator[Row]:
        """Index rows of one project or of all, newest first, each with its ``project``."""

        def of(name: str) -> Iterator[Row]:
            rows = self.store_of(name).rows(tags=tags, **equal)
            return ({**row, "project": name} for row in rows if self._may_read(row.get("dag_id")))

        return heapq.merge(*map(of, self._chosen(project)), key=lambda row: age_key(row["id"]), reverse=True)

    def open_row(self, row: Row) -> Record | None:
        with suppress(EdgebenchError):
            record = self.store_of(row["project"]).find(row["id"])
            return record and record.model_copy(update={"tags": row["tags"]})
        return None
