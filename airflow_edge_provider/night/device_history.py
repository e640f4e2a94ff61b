"""Tonight's device and settings against the nights before, seen through a file that did not change."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.records import Cell, CellKey, Finding, Profile, words
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.store.history import Point, recent
from airflow_edge_provider.timing import drift, findings

_FRESH_STARTS = {"device_changed", "settings_changed"}  # the nights before one of these say nothing now


class Timing(NamedTuple):
    median_ms: float
    profile_id: str | None


def recent_points(work: Workspace, cell: CellKey) -> list[Point]:
    """The cell on its last nights, newest first."""
    run = work.labels.dag_id, work.labels.run_id
    return work.once(repr(("recent", cell.key)), lambda: recent(work.store, cell, without_run=run))


def earlier_timings(work: Workspace, cell: CellKey, sha256: str | None) -> list[Timing]:
    """Of one file, newest first, back to the last change of the device or the settings."""
    timings = []
    for point in recent_points(work, cell):
        if point.baseline_sha256 == sha256 and point.baseline_ms:
            timings.append(Timing(point.baseline_ms, point.baseline_profile_id))
        elif point.sha256 == sha256 and point.median_ms:
            timings.append(Timing(point.median_ms, point.profile_id))
        if _FRESH_STARTS.intersection(point.findings):
            break
    return timings


class DeviceHistory:
    """The file is the cell's baseline, or its own artifact where no baseline was timed."""

    def __init__(self, work: Workspace, cell: Cell) -> None:
        timings = earlier_timings(
            work, cell, cell.baseline_sha256 if cell.baseline_profile_id else cell.sha256
        )
        self._history_ms = [timing.median_ms for timing in timings]
        # Where the file has no history, the last night's other file still shows settings and versions.
        earlier = timings or recent_points(work, cell)
        before_id = next(filter(None, (night.profile_id for night in earlier)), None)
        before = work.find(str(before_id))
        self._before = before if isinstance(before, Profile) else None
        self._now = work.get(cell.baseline_profile_id or str(cell.profile_id), Profile)
        self._settings = drift.changed_settings(self._before, self._now) if self._before else {}
        if self.moved and self._before and drift.only_inputs_differ(self._before, self._now):
            self._settings = {"inputs": "another sample is timed"}

    @property
    def moved(self) -> bool:
        """Whether the latency left its history, with nothing in the fleet file to explain it."""
        return not self._settings and drift.direction(self._history_ms, self._now.latency_ms.median) != 0

    def findings(self, second_ms: float | None) -> list[Finding]:
        """``second_ms`` is a second measurement, which a move needs to count."""
        before, now, history = self._before, self._now, self._history_ms
        found: list[Finding] = []
        if before and history and self._settings.keys() <= {"threads", "inputs"}:
            found += findings.of_placement(before, now)
        facts = drift.changed_facts(before, now) if before else []
        first_ms = now.latency_ms.median
        if self.moved:
            usual = words.ms(statistics.median(history))
            if second_ms is None:
                detail = f"the baseline took {words.ms(first_ms)}, not its usual {usual}; unconfirmed"
                found.append(finding("note", detail))
            elif drift.direction(history, second_ms) == drift.direction(history, first_ms):
                differs = ", ".join(facts + (drift.changed_conditions(before, now) if before else []))
                detail = (
                    f"the baseline itself went from {usual} to {words.ms(first_ms)}, "
                    f"and {words.ms(second_ms)} when measured again; "
                    f"{differs or 'nothing that is recorded differs'}"
                )
                return [*found, finding("device_changed", detail)]
        return found + (self._changes(before, facts) if before else [])

    def _changes(self, before: Profile, facts: list[str]) -> list[Finding]:
        was, now = before.latency_ms.median, self._now.latency_ms.median
        what = "the same model went" if self._history_ms else "the model changed too, and went"
        effect = f"{what} from {words.ms(was)} to {words.ms(now)} ({words.change(now / was)})"
        found = []
        if self._settings:
            found.append(finding("settings_changed", f"{', '.join(self._settings.values())}; {effect}"))
        if versions := drift.changed_versions(before, self._now):
            found.append(finding("runtime_changed", f"{', '.join(versions)}; {effect}"))
        if others := [fact for fact in facts if fact not in versions]:
            found.append(finding("note", f"the device differs from last night: {', '.join(others)}"))
        return found
