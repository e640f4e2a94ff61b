"""The cells of one task: one on an SSH device, or all of a phone's, which then share one billed run.

It takes up to three kinds of job. A baseline that no longer fits the device is built again; the cells
are measured; and where the device seems to have changed, a second measurement confirms it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Literal

from airflow_edge_provider.analysis.findings import adding
from airflow_edge_provider.analysis.latency import ALPHA
from airflow_edge_provider.engine.step import DeviceView, JoinedNotes, ModelRef, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, JobError, RejectedError
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.night.cell import CellSpec, CellWork
from airflow_edge_provider.night.device_history import DeviceHistory
from airflow_edge_provider.records import Artifact, Cell, Loss, Value
from airflow_edge_provider.runtimes.base import runtime_of
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.builds import rebuild_step
from airflow_edge_provider.steps.measure.profile import ProfileStep, as_baseline

log = logging.getLogger(__name__)

_CELL_ERRORS = (InputError, JobError, RejectedError)  # the others concern the whole device or store


class Cells(Value):
    cells: list[Cell]


class _Baseline(Value):
    pinned: str | None = None
    usable: str | None = None  # the pinned artifact, or its rebuild
    problem: str | None = None
    loss: Loss = Loss()


class _RebuildNotes(JoinedNotes):
    stage: Literal["rebuild"] = "rebuild"
    baselines: list[_Baseline]  # of the cells before the one whose baseline is being built
    pinned: str


class _MeasureNotes(JoinedNotes):
    """In this stage and the next, a part's key is its cell's index."""

    stage: Literal["measure"] = "measure"
    baselines: list[_Baseline]
    refused: dict[int, Cell]  # the cells that could not be planned


class _ConfirmNotes(JoinedNotes):
    stage: Literal["confirm"] = "confirm"
    cells: list[Cell]


class CellsStep(Step):
    cells: list[CellSpec]
    models: list[ModelRef]  # one for each cell
    night_cells: int = 1  # how many share the night's allowance of false alarms
    confirm_drift: bool = True

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Cells:
        return _Run(self, work, device).find_baselines([]) if self.cells else Cells(cells=[])

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Plan | Cells:
        run = _Run(self, work, device)
        if notes["stage"] == "rebuild":
            return run.read_rebuild(_RebuildNotes.model_validate(notes), result)
        if notes["stage"] == "measure":
            return run.read_measure(_MeasureNotes.model_validate(notes), result)
        return run.read_confirm(_ConfirmNotes.model_validate(notes), result)


class _Run:
    def __init__(self, step: CellsStep, work: Workspace, device: DeviceView) -> None:
        self._step, self._work, self._device = step, work, device
        self._cells = [
            CellWork(spec, resolve(work, model), work, device)
            for spec, model in zip(step.cells, step.models, strict=True)
        ]

    def _artifact(self, record_id: str | None) -> Artifact | None:
        return self._work.get(record_id, Artifact) if record_id else None

    def find_baselines(self, found: list[_Baseline]) -> Plan:
        if len(found) == len(self._cells):
            return self._plan_measure(found)
        cell = self._cells[len(found)]
        promotion = cell.promotion()
        if promotion is None:
            return self.find_baselines([*found, _Baseline()])
        pinned = self._work.get(str(promotion.artifact_id), Artifact)
        if pinned.format != cell.artifact.format:
            return self.find_baselines([*found, _Baseline(problem=f"it is a {pinned.format} model")])
        runtime = runtime_of(pinned, cell.spec.options.get("runtime"))
        # An old install may still be there, and a comparison across two would blame the model for the tool.
        same_tool = pinned.details.get("built_for") == cell.artifact.details.get("built_for")
        if same_tool and runtime.fits(pinned, self._device.describe(runtime.name)):
            return self.find_baselines(
                [*found, _Baseline(pinned=pinned.id, usable=pinned.id, loss=promotion.loss)]
            )
        log.info("the baseline of %s no longer fits the device: building it again", cell.spec.label)
        return self._rebuild(found, pinned, lambda step: step.plan(self._work, self._device))

    def _rebuild(self, found: list[_Baseline], pinned: Artifact, advance: Callable[[Step], Value]) -> Plan:
        cell = self._cells[len(found)]
        problem = "it does not fit the device, and was not built by a step that can run again"
        try:
            step = rebuild_step(pinned, cell.spec.options)
            built = advance(step) if step else None
        except _CELL_ERRORS as error:
            built, problem = None, f"it could not be built again: {error.cause}"
        if isinstance(built, Plan):
            return Plan.join({"build": built}, _RebuildNotes(baselines=found, pinned=pinned.id))
        if not isinstance(built, Artifact):
            return self.find_baselines([*found, _Baseline(problem=problem)])
        loss = promotion.loss if (promotion := cell.promotion()) else Loss()
        return self.find_baselines([*found, _Baseline(pinned=pinned.id, usable=built.id, loss=loss)])

    def read_rebuild(self, notes: _RebuildNotes, result: JobResult) -> Plan:
        pinned, build = self._work.get(notes.pinned, Artifact), notes.part(result, "build")
        return self._rebuild(
            notes.baselines, pinned, lambda step: step.read(self._work, self._device, *build)
        )

    def _plan_measure(self, baselines: list[_Baseline]) -> Plan:
        parts, errors = {}, {}
        for index, (cell, baseline) in enumerate(zip(self._cells, baselines, strict=True)):
            try:
                parts[str(index)] = cell.plan(self._artifact(baseline.usable), ALPHA / self._step.night_cells)
            except InputError as error:
                errors[index] = error
        if not parts:
            raise errors[0]
        refused = {index: self._cells[index].fail(error, None) for index, error in errors.items()}
        return Plan.join(parts, _MeasureNotes(baselines=baselines, refused=refused))

    def _read_cell(self, index: int, notes: _MeasureNotes, result: JobResult) -> Cell:
        if index in notes.refused:
            return notes.refused[index]
        work, baseline = self._cells[index], notes.baselines[index]
        own_notes, own_result = notes.part(result, str(index))
        try:
            cell = work.read(own_notes, own_result, baseline.loss)
        except _CELL_ERRORS as error:
            if len(self._cells) == 1:
                raise
            return work.fail(error, own_result)
        if baseline.problem and cell.status == "ok":
            return adding(cell, [work.no_verdict(baseline.problem)])
        pinned = self._artifact(baseline.pinned) if cell.baseline_id else None
        # A rebuild stands for the pinned file, so that its history goes on across an upgrade.
        return cell.model_copy(update={"baseline_sha256": pinned and pinned.sha256})

    def read_measure(self, notes: _MeasureNotes, result: JobResult) -> Plan | Cells:
        cells = [self._read_cell(index, notes, result) for index in range(len(self._cells))]
        again = {
            str(index): self._baseline_step(index, cell).plan(self._work, self._device)
            for index, cell in enumerate(cells)
            if self._step.confirm_drift and cell.status == "ok" and DeviceHistory(self._work, cell).moved
        }
        if not again:
            return self._finish(cells, {})
        log.info("the baseline's own latency left its history: measuring it again")
        return Plan.join(again, _ConfirmNotes(cells=cells))

    def _baseline_step(self, index: int, cell: Cell) -> ProfileStep:
        work = self._cells[index]
        return work.profile_step(
            self._artifact(cell.baseline_id) or work.artifact,
            layers=False,
            energy=False,
            min_runs=None,
            duration_s=None,
            rate_hz=None,
        )

    def read_confirm(self, notes: _ConfirmNotes, result: JobResult) -> Cells:
        second_ms = {}
        for key in notes.parts:
            try:
                cell = notes.cells[int(key)]
                step = self._baseline_step(int(key), cell)
                profile = step.read(self._work, self._device, *notes.part(result, key))
                if cell.baseline_profile_id not in (None, cell.profile_id):
                    self._work.keep(as_baseline(profile))
                second_ms[int(key)] = profile.latency_ms.median
            except _CELL_ERRORS as error:
                log.warning("the second measurement failed: %s", error.cause)
        return self._finish(notes.cells, second_ms)

    def _finish(self, cells: list[Cell], second_ms: dict[int, float]) -> Cells:
        for index, cell in enumerate(cells):
            if cell.status == "ok":
                cells[index] = adding(cell, DeviceHistory(self._work, cell).findings(second_ms.get(index)))
        return Cells(cells=cells)
