"""From a night's cells to its record, its report and its first baselines."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import Field

from airflow_edge_provider.analysis import night as judging
from airflow_edge_provider.analysis.findings import Kind
from airflow_edge_provider.errors import GateError, InputError
from airflow_edge_provider.records import Artifact, Cell, Night, Severity, parse_record
from airflow_edge_provider.steps.base import DeviceView, ModelRef, Step
from airflow_edge_provider.steps.workspace import Workspace
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines
from airflow_edge_provider.store.history import index_night, points_of


class NightStep(Step):
    uses_device = False

    cells: list[Cell]
    severity: dict[Kind, Severity] = {}
    pin_baselines: bool = True

    def plan(self, work: Workspace, device: DeviceView) -> Night:
        from airflow_edge_provider.report import formats
        from airflow_edge_provider.report.pages import render_report

        if not self.cells:
            raise InputError(
                "the report has no cells", "put it downstream of profile tasks, or use a fleet file"
            )
        store = work.store
        cells = judging.mark_best(judging.control_false_alarms(self.cells))
        cells = judging.excuse(cells, _passed_before(store, cells))
        draft = judged(
            Night(**work.stamp("night"), status="passed", report_uri="", cells=cells), self.severity
        )
        files = {
            "report": work.add_text(render_report(store, draft), "report.html"),
            "markdown": work.add_text(formats.render(draft, "md"), "report.md"),
            "csv": work.add_text(formats.render(draft, "csv"), "report.csv"),
        }
        night = work.keep(draft.model_copy(update={"files": files, "report_uri": work.uri(files["report"])}))
        work.commit()
        index_night(store, night)
        if self.pin_baselines:
            _pin_first_baselines(store, night)
        return night


class GateStep(Step):
    uses_device = False

    night: ModelRef = Field(description="The output of a FleetReportOperator, or a night's id.")
    severity: dict[Kind, Severity] = {}

    def plan(self, work: Workspace, device: DeviceView) -> Night:
        night = work.get(self.night, Night) if isinstance(self.night, str) else parse_record(self.night)
        if not isinstance(night, Night):
            raise InputError(f"{night.id} is not a night", "pass the output of a FleetReportOperator")
        night = judged(night, self.severity)
        if night.status == "failed":
            raise GateError(night.summary, f"see the report, {night.report_uri}")
        return night.model_copy(update={"warnings": night.summary.splitlines()[1:]})


def judged(night: Night, severity: dict[Kind, Severity]) -> Night:
    """The night under these severities, with its status and summary."""
    cells = judging.with_severities(night.cells, {str(kind): level for kind, level in severity.items()})
    update = {
        "cells": cells,
        "status": judging.status_of(cells),
        "summary": judging.summarize(night.project, cells),
    }
    return night.model_copy(update=update)


def _passed_before(store: Store, cells: Sequence[Cell]) -> set[tuple[str, str, str]]:
    rejected = {cell.key for cell in cells if cell.status == "rejected"}
    # Baselines outlive gc, which nights do not.
    passed = {cell.key for cell in cells if cell.key in rejected and Baselines(store).of(cell)}
    nights = store.shelf("night").rows()
    while rejected - passed and (night := next(nights, None)):
        passed |= {key for key, point in points_of(night) if point.status == "ok"}
    return passed


def _pin_first_baselines(store: Store, night: Night) -> None:
    baselines = Baselines(store)
    for cell in night.cells:
        good = cell.status == "ok" and cell.verified and not judging.has_error(cell)
        if good and cell.artifact_id and not cell.baseline_id:
            artifact = store.get(cell.artifact_id, Artifact)
            if baselines.current(cell, artifact) is None:
                baselines.append(cell, artifact.id, f"first good artifact, in {night.id}")
