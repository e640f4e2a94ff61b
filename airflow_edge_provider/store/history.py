"""A cell over the nights, from the index of night records."""

from __future__ import annotations

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from airflow_edge_provider.records import CellKey, Night, Value
from airflow_edge_provider.store.rows import POINT_KEYS, summarize
from airflow_edge_provider.store.shelf import Row
from airflow_edge_provider.store.store import Store, folder_name

RECENT_NIGHTS = 14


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


def points_of(night: Row, only: CellKey | None = None) -> Iterator[tuple[tuple[str, str, str], Point]]:
    """Each cell's key and point in a night's index row."""
    for model, device, variant, *values, findings in night["cells"]:
        if only is None or (model, device, variant) == only.key:
            fields = dict(zip(POINT_KEYS, values, strict=True))
            point = Point(night_id=night["id"], dag_id=night.get("dag_id"), findings=findings, **fields)
            yield (model, device, variant), point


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


def _recent_from_nights(store: Store) -> dict[tuple[str, str, str], list[Point]]:
    found: dict[tuple[str, str, str], list[Point]] = {}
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
