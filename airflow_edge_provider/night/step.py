"""From a night's cells to its record, its report and its first baselines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from pydantic import Field

from airflow_edge_provider.engine.step import DeviceView, ModelRef, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import GateError, InputError
from airflow_edge_provider.night import evidence, judging
from airflow_edge_provider.night.false_alarms import control_false_alarms
from airflow_edge_provider.night.origins import with_origins
from airflow_edge_provider.night.promote import mark_first_baselines, pin_baselines
from airflow_edge_provider.records import (
    Cell,
    CellKey,
    Code,
    Finding,
    Night,
    Severity,
    message,
    parse_record,
    words,
)
from airflow_edge_provider.records.findings import Kind, adding, finding
from airflow_edge_provider.records.nights import UNKNOWN
from airflow_edge_provider.report.summary import summarize
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines
from airflow_edge_provider.store.history import Run, index_night, nights, points_of, recent
from airflow_edge_provider.store.rows import IndexRow
from airflow_edge_provider.store.store import CHECKS
from airflow_edge_provider.urls import without_secrets

_NAMED_CELLS = 20


class NightStep(Step):
    uses_device = False

    cells: list[Cell]
    severity: dict[Kind, Severity] = {}
    run_after: datetime | None = None
    report_samples: bool = False
    reported_runs: int = 0  # the DAG's other runs whose report succeeded

    def plan(self, work: Workspace, device: DeviceView) -> Night:
        from airflow_edge_provider.report import formats
        from airflow_edge_provider.report.pages import render_report

        if not self.cells:
            raise InputError(
                "the report has no cells", "put it downstream of profile tasks, or use a fleet file"
            )
        store = work.store
        run = work.labels.dag_id, work.labels.run_id
        cells = list(map(_with_evidence_judged, control_false_alarms(self.cells)))
        cells = judging.downgrade_expected(cells, _passed_before(store, cells, run))
        due = self.run_after or datetime.now(UTC)
        cells = with_origins(store, cells, (row for row in _other_nights(store, run) if row["run_at"] <= due))
        if work.labels.check:
            cells = _marking_unjudged(store, cells)
        else:
            if lost := self._lost_history(store, run):
                cells = [adding(cell, [lost]) for cell in cells]
            cells = mark_first_baselines(store, judging.with_severities(cells, self.severity))
        cells = judging.mark_best(judging.with_severities(cells, self.severity))
        fields: dict[str, object] = {
            "status": "passed",
            "report_uri": "",
            "cells": cells,
            "run_after": self.run_after,
        }
        if not work.labels.check and (removed := self._removed(work, due)):
            fields |= {
                "findings": [removed],
                "warnings": [message(Code.FINDING, f"{removed.kind}: {removed.detail}")],
            }
        commits = {cell.commit for cell in cells if cell.commit}
        if len(commits) == 1 and not work.labels.commit:
            fields["commit"] = commits.pop()
        draft = judged(Night(**work.stamp("night") | fields), self.severity, store)
        page = render_report(store, draft, samples=self.report_samples)
        files = {
            "report": work.add_text(page, "report.html"),
            "markdown": work.add_text(formats.render(draft, "md", store_flag(store)), "report.md"),
            "csv": work.add_text(formats.render(draft, "csv"), "report.csv"),
        }
        night = work.keep(draft.model_copy(update={"files": files, "report_uri": work.uri(files["report"])}))
        work.commit()
        if night.check:
            store.index(CHECKS).refresh_index()
            return night
        index_night(store, night)
        pin_baselines(store, night)
        return night

    def _removed(self, work: Workspace, due: datetime) -> Finding | None:
        """A renamed cell starts without a baseline, so its history must not end in silence."""
        labels = work.labels
        own_nights = (
            row
            for row in _other_nights(work.store, (labels.dag_id, labels.run_id))
            if (row.get("dag_id"), row.get("task_id")) == (labels.dag_id, labels.task_id)
            and row["run_at"] <= due
        )
        last = next(own_nights, None)
        tonight = {cell.key for cell in self.cells}
        # A task outside a fleet that failed has no variant, and comes back under its model's name.
        keys = [key for key, _ in points_of(last) if key not in tonight and key[2] != UNKNOWN] if last else []
        if not keys or any(cell.variant == UNKNOWN for cell in self.cells):
            return None
        names = [
            CellKey(model=model, device=device, variant=variant).label for model, device, variant in keys
        ]
        return finding(
            "removed",
            f"the last night also had {words.some(names, _NAMED_CELLS)}. "
            "A cell that was renamed starts anew, without its baseline",
        )

    def _lost_history(self, store: Store, run: Run) -> Finding | None:
        """Without its earlier nights and their baselines, every night would be a first one, and pass."""
        if not self.reported_runs or self._has_other_nights(store, run):
            return None
        for project in store.projects():
            if project != store.project and self._has_other_nights(store.for_project(project), run):
                detail = f"this DAG's earlier nights are in the project {project!r}, so this one starts anew"
                return finding("history_lost", detail).model_copy(update={"severity": "warning"})
        return finding(
            "history_lost",
            f"this DAG's earlier nights are not in {without_secrets(store.location)}. "
            "Remedy: use a store that outlives the run, such as a volume or a bucket, or copy the old one "
            "here. If you meant to start anew, the next run will pass",
        )

    def _has_other_nights(self, store: Store, run: Run) -> bool:
        cells = self.cells[:10]  # any one would do, and a missing index is costly to rebuild
        runs = chain(
            ((night.get("dag_id"), night["run_id"]) for night in store.index("night").rows()),
            # The cells' indexes outlive the nights that gc prunes.
            ((point.dag_id, point.run_id) for cell in cells for point in recent(store, cell)),
        )
        return any(dag_id == run[0] and run_id != run[1] for dag_id, run_id in runs)


class GateStep(Step):
    uses_device = False

    night: ModelRef = Field(description="The output of a FleetReportOperator, or a night's id.")
    severity: dict[Kind, Severity] = {}

    def plan(self, work: Workspace, device: DeviceView) -> Night:
        night = work.get(self.night, Night) if isinstance(self.night, str) else parse_record(self.night)
        if not isinstance(night, Night):
            raise InputError(f"{night.id} is not a night", "pass the output of a FleetReportOperator")
        night = judged(night, self.severity, work.store)
        if night.status == "failed":
            raise GateError(night.summary, f"see the report, {night.report_uri}")
        return night.with_warnings(night.summary.splitlines()[1:])


def judged(night: Night, severity: Mapping[Any, Severity], store: Store) -> Night:
    """The night under these severities, with its status and summary."""
    cells = judging.with_severities(night.cells, severity)
    own = [
        found.model_copy(update={"severity": severity.get(found.kind, found.severity)})
        for found in night.findings
    ]
    night = night.model_copy(
        update={"cells": cells, "findings": own, "status": judging.status_of(cells, own)}
    )
    return night.model_copy(update={"summary": summarize(night, store_flag(store))})


def _with_evidence_judged(cell: Cell) -> Cell:
    return (
        adding(cell, evidence.judge(cell.speed_evidence, cell.accuracy_evidence))
        if cell.status == "ok"
        else cell
    )


def _marking_unjudged(store: Store, cells: Sequence[Cell]) -> list[Cell]:
    """A check pins nothing. So in the wrong store or project it would compare nothing, and always pass."""
    found = finding("no_baseline", "the check had no usable baseline to compare it with")
    if not any(cell.baseline_id for cell in cells):
        detail = (
            f"the check compared nothing: the project {store.project!r} in {without_secrets(store.location)} "
            "has no usable baseline for its cells. Remedy: give it the nights' store and project, or run a "
            "night first"
        )
        found = found.model_copy(update={"severity": "error", "detail": detail})
    return [adding(cell, [found]) if cell.status == "ok" and not cell.baseline_id else cell for cell in cells]


def _other_nights(store: Store, run: Run) -> Iterator[IndexRow]:
    return (row for row in nights(store) if not run[1] or (row.get("dag_id"), row["run_id"]) != run)


def _passed_before(store: Store, cells: Sequence[Cell], run: Run) -> set[tuple[str, str, str]]:
    rejected = {cell.key for cell in cells if cell.status == "rejected"}
    # Baselines outlive gc, which nights do not.
    passed = {cell.key for cell in cells if cell.key in rejected and Baselines(store).of(cell)}
    others = _other_nights(store, run)
    while rejected - passed and (night := next(others, None)):
        passed |= {key for key, point in points_of(night) if point.status == "ok"}
    return passed
