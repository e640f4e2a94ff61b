"""What the nights, or a check, found about one model file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from airflow_edge_provider.records import Artifact, Cell, Finding, Night
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines, any_cell
from airflow_edge_provider.store.history import Key, Point, nights, points_of
from airflow_edge_provider.store.rows import IndexRow


class CellFinding(Finding):
    cell: str  # MODEL/DEVICE/VARIANT
    night_id: str  # of the night or the check
    accepted: bool  # the file was promoted since

    @property
    def blocks(self) -> bool:
        """A rejected variant may only warn, where the night has other results. The file still failed."""
        return (self.severity == "error" or self.kind == "rejected") and not self.accepted

    def __str__(self) -> str:
        return f"{self.cell}, {self.kind}{' (accepted)' if self.accepted else ''}: {self.detail}"


def findings_of(store: Store, artifact: Artifact) -> list[CellFinding]:
    """For each cell that ran the file, the findings of the last night that did.

    A pull request may run a released file with bad settings. So a check speaks only for the artifacts
    that it made, and for files that no night has run.
    """

    def same_record(point: Point) -> bool:
        return point.artifact_id == artifact.id

    def same_file(point: Point) -> bool:
        return point.sha256 == artifact.sha256 or same_record(point)

    cells = list(_last_cells(store, nights(store), same_file))
    if artifact.check:
        cells += _last_cells(store, nights(store, checks=True), same_record)
    cells = cells or list(_last_cells(store, nights(store, checks=True), same_file))
    baselines, found = Baselines(store), []
    for night_id, cell in cells:
        ran = cell.model_copy(update={"sha256": artifact.sha256})
        # A file that was promoted before any night ran it is the baseline of all cells like it.
        places = (ran, ran.model_copy(update=dict(any_cell(artifact))))
        accepted = bool(cell.findings) and any(baselines.accepted(place, night_id) for place in places)
        found += [
            CellFinding(**dict(finding), cell="/".join(cell.key), night_id=night_id, accepted=accepted)
            for finding in cell.findings
        ]
    return found


def _last_cells(
    store: Store, rows: Iterable[IndexRow], matches: Callable[[Point], bool]
) -> Iterator[tuple[str, Cell]]:
    """With their nights' ids. A night without a result does not clear what an earlier one found."""
    seen: set[Key] = set()
    settled: set[Key] = set()
    for row in rows:
        keys = set()
        for key, point in points_of(row):
            # A device that was away says nothing about the file.
            if key in settled or not matches(point) or point.status in ("offline", "missing"):
                continue
            if point.status != "failed":
                settled.add(key)
            if key in settled or key not in seen:
                keys.add(key)
            seen.add(key)
        if keys:
            yield from ((row["id"], cell) for cell in store.get(row["id"], Night).cells if cell.key in keys)
