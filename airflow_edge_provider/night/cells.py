"""The cells of one task: one on an SSH device, or all of a phone's, which then share one billed run.

It takes up to three kinds of job. A baseline that no longer fits the device is built again; the cells
are measured; and where the device seems to have changed, a second measurement confirms it. A cell is
measured again where its baseline cannot run, or its device does not repeat the outputs that were kept.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Literal

from airflow_edge_provider.engine.step import DeviceView, JoinedNotes, ModelRef, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.night import evidence
from airflow_edge_provider.night.baseline import Baseline, find_baseline, unconfirmed_promotion
from airflow_edge_provider.night.budget import Budget
from airflow_edge_provider.night.cell import CELL_ERRORS, CellSpec, CellWork, OutputsPolicy
from airflow_edge_provider.night.device_history import DeviceHistory
from airflow_edge_provider.records import Artifact, Cell, Value
from airflow_edge_provider.records.findings import AGAINST_BASELINE, PROMOTED_BASELINE, adding
from airflow_edge_provider.runtimes.base import runtime_of
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.builds import rebuild_step
from airflow_edge_provider.steps.measure.profile import as_baseline
from airflow_edge_provider.timing.latency import ALPHA

log = logging.getLogger(__name__)


class Cells(Value):
    cells: list[Cell]
    may_retry: bool = False  # a cell failed in a way that another try could mend


class _Entry(Value):
    """A model to measure: a cell's own, or a file that was promoted in that cell before any night ran it."""

    index: int  # of the cell
    artifact_id: str
    baseline: Baseline | None
    outputs: OutputsPolicy
    result: Cell | None = None


class _Notes(JoinedNotes):
    """The cells' own entries come first. A part's key is its entry's position."""

    stage: Literal["rebuild", "measure", "confirm"]
    entries: list[_Entry]


class CellsStep(Step):
    cells: list[CellSpec]
    models: list[ModelRef]  # one for each cell
    night_cells: int = 1  # how many share the night's allowance of false alarms
    billed: bool = False  # then nothing is measured in a second job

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Cells:
        if not self.cells:
            return Cells(cells=[])
        models = list(enumerate(resolve(work, model) for model in self.models))
        promoted = [(index, unconfirmed_promotion(work, self.cells[index], model)) for index, model in models]
        outputs: OutputsPolicy = "compute" if self.billed else "reuse"  # a doubt would cost a second job
        entries = [
            _Entry(
                index=index,
                artifact_id=model.id,
                baseline=find_baseline(work, self.cells[index], model),
                outputs=outputs,
            )
            for index, model in [*models, *promoted]
            if model
        ]
        return _Run(self, entries, work, device).fit_baselines(0)

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Plan | Cells:
        noted = _Notes.model_validate(notes)
        run = _Run(self, list(noted.entries), work, device)
        stages = {"rebuild": run.read_rebuild, "measure": run.read_measure, "confirm": run.read_confirm}
        return stages[noted.stage]({int(key): noted.part(result, key) for key in noted.parts})


_Parts = dict[int, tuple[SavedNotes, JobResult]]


class _Run:
    def __init__(self, step: CellsStep, entries: list[_Entry], work: Workspace, device: DeviceView) -> None:
        self._step, self._entries, self._work, self._device = step, entries, work, device
        self._may_retry = False

    def _update(self, position: int, **fields: object) -> None:
        self._entries[position] = self._entries[position].model_copy(update=fields)

    def _plan(self, stage: Literal["rebuild", "measure", "confirm"], parts: dict[int, Plan]) -> Plan:
        notes = _Notes(stage=stage, entries=self._entries)
        return Plan.join({str(position): plan for position, plan in parts.items()}, notes)

    def _cell(self, position: int) -> CellWork:
        entry = self._entries[position]
        spec = self._step.cells[entry.index]
        if position != entry.index:  # limits and a sustained run are for the cell's own model
            options = {**spec.options, "duration_s": None, "rate_hz": None}
            spec = spec.model_copy(update={"budget": Budget(), "options": options})
        artifact = self._work.get(entry.artifact_id, Artifact)
        return CellWork(spec, artifact, entry.baseline, self._work, self._device)

    def fit_baselines(self, first: int) -> Plan | Cells:
        """From this entry on. Each rebuild is a job of its own."""
        for position, entry in list(enumerate(self._entries))[first:]:
            if not (baseline := entry.baseline):
                continue
            pinned, model = (self._work.get(id_, Artifact) for id_ in (baseline.pinned, entry.artifact_id))
            if pinned.format != model.format:
                self._update(position, baseline=baseline.unable_to_run(f"it is a {pinned.format} model"))
                continue
            runtime = runtime_of(pinned, self._step.cells[entry.index].options.get("runtime"))
            # An old install may still be there. A comparison across two would blame the model for the tool.
            same_tool = pinned.details.get("built_for") == model.details.get("built_for")
            if not (same_tool and runtime.fits(pinned, self._device.describe(runtime.name))):
                log.info("the baseline of %s no longer fits the device: building it again", model.model)
                if plan := self._rebuild(position, lambda step: step.plan(self._work, self._device)):
                    return plan
        return self._plan_measure()

    def _rebuild(self, position: int, advance: Callable[[Step], Value]) -> Plan | None:
        entry = self._entries[position]
        assert entry.baseline
        pinned = self._work.get(entry.baseline.pinned, Artifact)
        problem = "it does not fit the device, and was not built by a step that can run again"
        try:
            step = rebuild_step(pinned, self._step.cells[entry.index].options)
            built = advance(step) if step else None
        except CELL_ERRORS as error:
            built, problem = None, f"it could not be built again: {error.cause}"
        if isinstance(built, Plan):
            return self._plan("rebuild", {position: built})
        if isinstance(built, Artifact):
            self._update(position, baseline=entry.baseline.model_copy(update={"usable": built.id}))
        else:
            self._update(position, baseline=entry.baseline.unable_to_run(problem))
        return None

    def read_rebuild(self, parts: _Parts) -> Plan | Cells:
        ((position, part),) = parts.items()
        plan = self._rebuild(position, lambda step: step.read(self._work, self._device, *part))
        return plan or self.fit_baselines(position + 1)

    def _plan_measure(self) -> Plan | Cells:
        """The entries that have no result yet."""
        parts, errors = {}, {}
        for position, entry in enumerate(self._entries):
            try:
                if not entry.result:
                    parts[position] = self._cell(position).plan(ALPHA / self._step.night_cells, entry.outputs)
            except InputError as error:
                errors[position] = error
        if len(errors) == len(self._entries):
            raise errors[0]
        for position, refusal in errors.items():
            self._update(position, result=self._cell(position).fail(refusal, None))
        return self._plan("measure", parts) if parts else self._plan_confirm()

    def read_measure(self, parts: _Parts) -> Plan | Cells:
        for position, part in parts.items():
            cell, baseline = self._cell(position), self._entries[position].baseline
            if cell.needs_whole_run(*part):
                self._update(position, outputs="keep")
            elif baseline and not self._step.billed and (problem := cell.baseline_failure(*part)):
                log.info("the baseline cannot run, so the model is measured alone: %s", problem)
                self._update(position, baseline=baseline.unable_to_run(problem))
            else:
                self._update(position, result=cell.read(*part))
                self._may_retry |= cell.may_retry
        return self._plan_measure()

    def _results(self) -> list[Cell]:
        return [entry.result for entry in self._entries if entry.result]

    def _plan_confirm(self) -> Plan | Cells:
        again = {
            position: self._cell(position).plan_second_timing(cell)
            for position, cell in enumerate(self._results()[: len(self._step.cells)])
            if not self._step.billed and cell.status == "ok" and DeviceHistory(self._work, cell).moved
        }
        if not again:
            return self._finish({})
        log.info("the baseline's own latency left its history: measuring it again")
        return self._plan("confirm", again)

    def read_confirm(self, parts: _Parts) -> Cells:
        second_ms, cells = {}, self._results()
        for position, part in parts.items():
            try:
                profile = self._cell(position).read_second_timing(*part)
            except CELL_ERRORS as error:
                log.warning("the second measurement failed: %s", error.cause)
                continue
            if cells[position].baseline_profile_id not in (None, cells[position].profile_id):
                self._work.keep(as_baseline(profile))
            second_ms[position] = profile.latency_ms.median
        return self._finish(second_ms)

    def _finish(self, second_ms: dict[int, float]) -> Cells:
        cells = self._results()[: len(self._step.cells)]
        for index, cell in enumerate(cells):
            if cell.status == "ok":
                cells[index] = adding(cell, DeviceHistory(self._work, cell).findings(second_ms.get(index)))
        for entry in self._entries[len(cells) :]:
            assert entry.result
            cells[entry.index] = self._with_promoted(cells[entry.index], entry.result)
        return Cells(cells=cells, may_retry=self._may_retry)

    def _with_promoted(self, cell: Cell, promoted: Cell) -> Cell:
        """With what its baseline, promoted unmeasured, lost against the one before."""
        kinds = {*AGAINST_BASELINE, "nan_outputs"}
        found = [each for each in promoted.findings if each.kind in kinds or promoted.status != "ok"]
        if promoted.status == "ok":
            found += evidence.judge(promoted.speed_evidence, promoted.accuracy_evidence)
        command = f"edgebench promote {promoted.artifact_id}{store_flag(self._work.store)}"
        remedy = f"{command} with --undo goes back, and with --force accepts it"
        told = [
            each.model_copy(
                update={
                    "kind": each.kind if promoted.status == "ok" else "not_compared",
                    "detail": f"its promoted baseline, against the one before: {each.detail}; {remedy}",
                    "about": " ".join(filter(None, [PROMOTED_BASELINE, each.about])),
                }
            )
            for each in found
            if each.severity != "info"
        ]
        return adding(cell, told).model_copy(update={"confirmed_promotion": promoted.confirmed_promotion})
