"""A cell over the nights, from the index of night records."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from airflow_edge_provider.records import KINDS, CellKey, Night, Value
from airflow_edge_provider.store.rows import POINT_KEYS, summarize
from airflow_edge_provider.store.shelf import Row
from airflow_edge_provider.store.store import Store, folder_name

RECENT_NIGHTS = 14

Key = tuple[str, str, str]


class Point(Value):
    """One cell on one night."""

    night_id: str
    dag_id: str | None = None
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
    findings: list[str] = []  # their kinds


def cell_folder(cell: CellKey) -> str:
    return folder_name(json.dumps(cell.key))


def points_of(night: Row, only: CellKey | None = None) -> Iterator[tuple[Key, Point]]:
    """Each cell's key and point in a night's index row."""
    return points_among(night, {only.key} if only else None)


def points_among(night: Row, keys: Collection[Key] | None) -> Iterator[tuple[Key, Point]]:
    for cell in night["cells"]:
        key = cell[0], cell[1], cell[2]
        if keys is None or key in keys:
            fields = dict(zip(POINT_KEYS, cell[3:-1], strict=True))
            yield key, Point(night_id=night["id"], dag_id=night.get("dag_id"), findings=cell[-1], **fields)


def history(store: Store, cell: CellKey) -> Iterator[Point]:
    """Newest first. It costs one read a month, however many records there are."""
    for night in store.shelf("night").rows():
        yield from (point for _, point in points_of(night, cell))


def _recent_key(store: Store, cell: CellKey) -> str:
    return f"{store.key}/index/cells/{cell_folder(cell)}.json"


def _read_recent(store: Store, cell: CellKey) -> list[Point] | None:
    with suppress(ValueError):
        content = store.backend.read(_recent_key(store, cell))
        return [Point.model_validate(each) for each in json.loads(content or b"")]
    return None


def recent(store: Store, cell: CellKey) -> list[Point]:
    """The last nights, newest first, in one small read, since every cell's task asks."""
    points = _read_recent(store, cell)
    return _recent_from_nights(store).get(cell.key, []) if points is None else points


def _recent_from_nights(store: Store) -> dict[Key, list[Point]]:
    found: dict[Key, list[Point]] = {}
    for _, night in zip(range(RECENT_NIGHTS), store.shelf("night").rows(), strict=False):
        for key, point in points_of(night):
            found.setdefault(key, []).append(point)
    return found


def index_night(store: Store, night: Night) -> None:
    """Add a stored night to its cells' indexes. A missing index is rebuilt from the nights."""
    tonight = dict(points_of(summarize(night.to_dict())))
    with ThreadPoolExecutor(8) as pool:
        earlier = list(pool.map(lambda cell: _read_recent(store, cell), night.cells))
        rebuilt = _recent_from_nights(store) if None in earlier else {}

        def write(cell: CellKey, points: list[Point] | None) -> None:
            before = rebuilt.get(cell.key, []) if points is None else points
            kept = [tonight[cell.key], *(each for each in before if each.night_id != night.id)]
            content = json.dumps([each.to_dict() for each in kept[:RECENT_NIGHTS]])
            store.backend.write(_recent_key(store, cell), content.encode())

        list(pool.map(write, night.cells, earlier))
    # So that the morning's first page opens no record to list it, even where it may not write.
    for kind in KINDS:
        store.shelf(kind).refresh_index()
