"""Tonight's device against the nights before, seen through a file that did not change."""

from __future__ import annotations

import statistics

from airflow_edge_provider.analysis import drift, findings, words
from airflow_edge_provider.analysis.findings import finding
from airflow_edge_provider.records import Cell, Finding, Profile
from airflow_edge_provider.steps.workspace import Workspace
from airflow_edge_provider.store.history import recent


class DeviceHistory:
    """The witness is the cell's baseline, or its own artifact where it has none."""

    def __init__(self, work: Workspace, cell: Cell) -> None:
        witness = cell.baseline_sha256 or cell.sha256
        self._now = work.get(cell.baseline_profile_id or str(cell.profile_id), Profile)
        self._before: Profile | None = None
        self._history_ms: list[float] = []
        for point in recent(work.store, cell):
            if point.baseline_sha256 == witness and point.baseline_ms:
                median_ms, profile_id = point.baseline_ms, point.baseline_profile_id
            elif point.sha256 == witness and point.median_ms:
                median_ms, profile_id = point.median_ms, point.profile_id
            else:
                continue
            self._history_ms.append(median_ms)
            if len(self._history_ms) == 1 and isinstance(found := work.find(str(profile_id)), Profile):
                self._before = found
            if "device_changed" in point.findings:
                break  # the device has been another one since
        if self._before and _run_settings(self._before) != _run_settings(self._now):
            self._before, self._history_ms = None, []  # the fleet file changed, not the device

    @property
    def moved(self) -> bool:
        return drift.direction(self._history_ms, self._now.latency_ms.median) != 0

    def findings(self, second_ms: float | None) -> list[Finding]:
        """``second_ms`` is a second measurement, which a move needs to count."""
        before, now, history = self._before, self._now, self._history_ms
        facts = drift.changed_facts(before, now) if before else []
        found = list(findings.of_placement(before, now)) if before else []
        first_ms = now.latency_ms.median
        if (
            self.moved
            and second_ms
            and drift.direction(history, second_ms) == drift.direction(history, first_ms)
        ):
            differs = ", ".join(facts + (drift.changed_conditions(before, now) if before else []))
            detail = (
                f"the baseline itself went from {words.ms(statistics.median(history))} "
                f"to {words.ms(first_ms)}, and {words.ms(second_ms)} when measured again; "
                f"{differs or 'nothing that is recorded differs'}"
            )
            return [*found, finding("device_changed", detail)]
        if self.moved and second_ms is None:
            usual = words.ms(statistics.median(history))
            found.append(
                finding("note", f"the baseline took {words.ms(first_ms)}, not its usual {usual}; unconfirmed")
            )
        if facts:
            found.append(finding("note", f"the device differs from last night: {', '.join(facts)}"))
        return found


def _run_settings(profile: Profile) -> list[object]:
    return [profile.settings.get(key) for key in ("target", "shapes", "provider_options")]
