"""A project's nights in the order of their runs, and a cell over those nights.

Clearing a task makes its run report again. Both reports stay in the store, and readers see the later one.
"""

from __future__ import annotations

import heapq
import json
from bisect import insort
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta

from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.records import KINDS, CellKey, Night
from airflow_edge_provider.store.rows import POINT_KEYS, CellSummary, IndexRow, summarize, summarize_head
from airflow_edge_provider.store.store import Store, folder_name, time_of

RECENT_NIGHTS = 14
_REBUILT_FROM = timedelta(days=31)  # other fleets' nights may lie between those of a cell

Key = tuple[str, str, str]
Run = tuple[str | None, str | None]  # a DAG's id and a run's
Report = tuple[str | None, str | None, str]  # the ids of a DAG, its report task and a run


class Point(CellSummary):
    """One cell on one night."""

    night_id: str
    dag_id: str | None = None
    run_id: str | None = None
    run_at: datetime
    findings: list[str] = []  # their kinds


def _run_at(night: IndexRow) -> datetime:
    """When the night's run was due, or else when it was reported."""
    reported = time_of(night["id"])
    due = night.get("run_after")
    return night.get("run_at") or (min(datetime.fromisoformat(due), reported) if due else reported)


def run_time(night: Night) -> datetime:
    """The date of a night: its run's, however much later it was reported."""
    return _run_at(json.loads(night.model_dump_json(include={"id", "run_id", "run_after"})))


def _report_of(night: IndexRow) -> Report:
    """The task instance that reported it. A DAG may hold several fleets, each with its own report."""
    return night.get("dag_id"), night.get("task_id"), night.get("run_id") or night["id"]


def _same_run(earlier: IndexRow, later: IndexRow) -> bool:
    # A run's id can be used again once the run is deleted.
    same_time = earlier.get("run_after") in (None, later.get("run_after"))
    return same_time and _report_of(earlier) == _report_of(later)


def reports(store: Store, *, checks: bool = False, cells: bool = True) -> Iterator[IndexRow]:
    """Every report of a night, or else of a check, the most recent first. It is quicker without ``cells``."""
    if checks:
        return store.check_rows("night")
    return (store.index("night") if cells else store.night_heads()).rows()


def _last_reports(rows: Iterator[IndexRow]) -> Iterator[IndexRow]:
    """Each run's last report, the most recently reported first."""
    seen: dict[Report, list[IndexRow]] = {}
    for night in rows:
        report = _report_of(night)
        if any(_same_run(night, later) for later in seen.setdefault(report, [])):
            continue
        seen[report].append(night)
        yield night


def _head(night: Night) -> IndexRow:
    return summarize_head(night.model_dump(mode="json", exclude={"cells"}))


def _order(night: IndexRow) -> tuple[datetime, str]:
    return _run_at(night), night["id"]


def _in_run_order(rows: Iterator[IndexRow]) -> Iterator[IndexRow]:
    """No run is due after its report, so the index need not be read to its end to find the newest."""
    waiting: list[IndexRow] = []
    for night in rows:
        while waiting and waiting[-1]["run_at"] >= time_of(night["id"]):
            yield waiting.pop()
        insort(waiting, night, key=_order)
    yield from reversed(waiting)


def nights(
    store: Store, including: Night | None = None, *, checks: bool = False, cells: bool = True
) -> Iterator[IndexRow]:
    """Index rows with ``run_at``, one for each run's report, the newest run first.

    ``including`` takes the place of its run's night, even if it is superseded or not yet stored.
    ``checks`` lists the project's checks instead.
    """

    def dated(night: IndexRow) -> IndexRow:
        return night | {"run_at": _run_at(night)}

    rows = _in_run_order(map(dated, _last_reports(reports(store, checks=checks, cells=cells))))
    if including is None:
        return rows
    own = dated(summarize(including.to_dict()) if cells else _head(including))
    others = (night for night in rows if not (_same_run(own, night) or _same_run(night, own)))
    return heapq.merge([own], others, key=_order, reverse=True)


def superseded_by(store: Store, night: Night) -> str | None:
    """The id of the last report of this night's run, unless that is this night."""
    return later_reports(store, [night]).get(night.id)


def later_reports(store: Store, earlier: Sequence[Night]) -> dict[str, str]:
    """For each of these nights whose run has reported again: the id of its last report."""
    found: dict[str, str] = {}
    for checks in {night.check for night in earlier}:
        heads = [_head(night) for night in earlier if night.check == checks]
        for row in reports(store, checks=checks, cells=False):
            if not (heads := [head for head in heads if head["id"] < row["id"] and head["id"] not in found]):
                break
            found |= {head["id"]: row["id"] for head in heads if _same_run(head, row)}
    return found


def cell_folder(cell: CellKey) -> str:
    return folder_name(json.dumps(cell.key))


def points_of(night: IndexRow, keys: Collection[Key] | None = None) -> Iterator[tuple[Key, Point]]:
    """The key and the point of these cells, by default of all, in a night's index row."""
    run = {"dag_id": night.get("dag_id"), "run_id": night.get("run_id"), "run_at": _run_at(night)}
    for cell in night["cells"]:
        key = cell[0], cell[1], cell[2]
        if keys is None or key in keys:
            fields = dict(zip(POINT_KEYS, cell[3:-1], strict=True))
            yield key, Point(night_id=night["id"], findings=cell[-1], **run, **fields)


def find_cell(store: Store, name: str, parts: int) -> tuple[IndexRow, Key]:
    """The last night that has the cell ``MODEL/DEVICE/VARIANT``, or with two parts one of ``MODEL/DEVICE``.

    The name is matched whole, because each of its parts may hold a slash.
    """
    known = set()
    for night in nights(store):
        for model, device, variant, *_ in night["cells"]:
            known.add(own := "/".join((model, device, variant)[:parts]))
            if own == name:
                return night, (model, device, variant)
    remedy = nearest(name, sorted(known)) if known else "it has no nights: check the store and the project"
    raise InputError(f"no night of the project {store.project!r} has {name!r}", remedy)


def _recent_key(store: Store, cell: CellKey) -> str:
    return f"{store.key}/index/cells/{cell_folder(cell)}.json"


def _read_recent(store: Store, cell: CellKey) -> list[Point] | None:
    with suppress(ValueError, TypeError):
        stored = json.loads(store.backend.read(_recent_key(store, cell)) or b"")
        return list(map(Point.model_validate, stored))
    return None


def _of_other_runs(points: list[Point], run: Run) -> list[Point]:
    return [point for point in points if not point.run_id or (point.dag_id, point.run_id) != run]


def recent(store: Store, cell: CellKey, without_run: Run = (None, None)) -> list[Point]:
    """The last nights, newest first, in one small read, since every cell's task asks.

    A task passes its own run, whose earlier figure it is about to replace.
    """
    points = _read_recent(store, cell)
    if points is None:
        points = _recent_from_nights(store, {cell.key}).get(cell.key, [])
    return _of_other_runs(points, without_run)


def _recent_from_nights(store: Store, keys: Collection[Key]) -> dict[Key, list[Point]]:
    found: dict[Key, list[Point]] = {}
    wanted, oldest = set(keys), None
    for count, night in enumerate(nights(store)):
        oldest = oldest or night["run_at"] - _REBUILT_FROM
        if not wanted or (count >= RECENT_NIGHTS and night["run_at"] < oldest):
            break
        for key, point in points_of(night, wanted):
            found.setdefault(key, []).append(point)
            if len(found[key]) == RECENT_NIGHTS:
                wanted.remove(key)
    return found


def index_night(store: Store, night: Night) -> None:
    """Add a stored night to its cells' indexes. A missing index is rebuilt from the nights."""
    tonight = dict(points_of(summarize(night.to_dict())))
    with ThreadPoolExecutor(8) as pool:
        earlier = list(pool.map(lambda cell: _read_recent(store, cell), night.cells))
        missing = [cell.key for cell, points in zip(night.cells, earlier, strict=True) if points is None]
        rebuilt = _recent_from_nights(store, missing) if missing else {}

        def write(cell: CellKey, points: list[Point] | None) -> None:
            before = rebuilt.get(cell.key, []) if points is None else points
            others = _of_other_runs(before, (night.dag_id, night.run_id))
            kept = [tonight[cell.key], *(point for point in others if point.night_id != night.id)]
            kept.sort(key=lambda point: (point.run_at, point.night_id), reverse=True)
            content = json.dumps([point.to_dict() for point in kept[:RECENT_NIGHTS]])
            store.backend.write(_recent_key(store, cell), content.encode())

        list(pool.map(write, night.cells, earlier))
    # So that the morning's first page opens no record to list it, even where it may not write.
    for kind in KINDS:
        store.index(kind).refresh_index()
    store.night_heads().refresh_index()
