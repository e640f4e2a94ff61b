"""The night's cells, from the tasks upstream of its report. One without a result is never left out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_edge_provider.hooks.internals import mapped_arguments
from airflow_edge_provider.night.cell import CellSpec, cell_of_profile
from airflow_edge_provider.operators.base import StepOperator
from airflow_edge_provider.operators.cells import CELLS_KEY, CellsOperator
from airflow_edge_provider.operators.xcoms import RESULT_KEY, UNMAPPED, CurrentXComs
from airflow_edge_provider.records import Cell, Comparison, Failure, Profile, parse_record
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.records.nights import UNKNOWN
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from airflow_edge_provider.store import Store

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

_SETTINGS = ("threads", "target", "target_options", "shapes", "streams", "tensorrt_version")


class _Measured(NamedTuple):
    cell: Cell
    settings: Mapping[str, object] | None = None  # those of its profile, if it has one


class Gatherer:
    def __init__(self, report: BaseOperator, context: Context, store: Store) -> None:
        self._report = report
        self._store = store
        self._xcoms = CurrentXComs(context)
        self._xcoms.load_states(report.dag.task_dict)
        self._state, self._pull = self._xcoms.state, self._xcoms.pull
        self._failure = cache(self._pull_failure)  # many cells may share one failed build
        self._commit = cache(lambda task_id: (self._pull(task_id, RESULT_KEY) or {}).get("commit"))

    def fleet_cells(self) -> list[Cell]:
        tasks = [task for task in self._report.dag.tasks if task.task_id in self._report.upstream_task_ids]
        return [
            cell for task in tasks if isinstance(task, CellsOperator) for cell in self._of_fleet_task(task)
        ]

    def other_cells(self, fleet_cells: Sequence[Cell]) -> list[Cell]:
        """One for each upstream profile or comparison, and for each instance of a mapped one."""
        upstream = self._report.get_flat_relative_ids(upstream=True)
        taken, cells = {cell.key for cell in fleet_cells}, []
        for task in self._report.dag.tasks:
            if task.task_id not in upstream or not _is_measuring(task):
                continue
            indexes = sorted(self._xcoms.states(task.task_id)) or [UNMAPPED]
            found = [self._of_profile_task(task, index) for index in indexes]
            for index, cell in zip(indexes, _named_by_settings(task, found), strict=True):
                cells.append(_with_suffix(cell, _label(task.task_id, index)) if cell.key in taken else cell)
                taken.add(cells[-1].key)
        return cells

    def _pull_failure(self, task_id: str, index: int) -> Failure | None:
        pushed = self._pull(task_id, "failure", index)
        return Failure.model_validate(pushed) if pushed else None

    def _without_result(self, spec: CellSpec, chain: list[tuple[str, int]]) -> Cell:
        for task_id, index in chain:
            if self._state(task_id, index) != "failed":
                continue
            if failure := self._failure(task_id, index):
                stored = self._store.find(failure.id) is not None
                return spec.failed(failure).model_copy(update={"failure_id": failure.id if stored else None})
            detail = f"task {_label(task_id, index)} failed or was stopped; its log says why"
            return spec.blank("failed", findings=[finding("failed", detail)])
        detail = f"task {_label(*chain[-1])} gave no result (its state is {self._state(*chain[-1])})"
        return spec.blank("missing", findings=[finding("missing", detail)])

    def _of_fleet_task(self, task: CellsOperator) -> Iterator[Cell]:
        key = RESULT_KEY if self._state(task.task_id) == "success" else CELLS_KEY
        pushed = self._pull(task.task_id, key) or {"cells": []}
        done = {cell.key: cell for cell in map(Cell.model_validate, pushed["cells"])}
        for values, chain in zip(task.cells, task.chains, strict=True):
            spec = CellSpec.model_validate(values)
            cell = done.get(spec.key) or self._without_result(
                spec, [(task_id, UNMAPPED) for task_id in [*chain, task.task_id]]
            )
            # A cell whose build was rejected has no artifact, but its model's export knows the commit.
            yield cell if cell.artifact_id else cell.model_copy(update={"commit": self._commit(chain[0])})

    def _of_profile_task(self, task: Any, index: int) -> _Measured:
        pushed = self._pull(task.task_id, RESULT_KEY, index)
        record = parse_record(pushed) if pushed else None
        if isinstance(record, Comparison):
            record = self._store.get(record.candidate_profile_id, Profile)
        if isinstance(record, Profile) and record.device:
            settings = {"target_options": record.settings.get("provider_options"), **record.settings}
            return _Measured(cell_of_profile(self._store, record), settings)
        failure = self._failure(task.task_id, index)
        # A mapped task is no operator of ours until it runs.
        given = task.device_target() if isinstance(task, StepOperator) else None
        device = failure.where if failure else given if given and "{" not in given else None
        spec = CellSpec(model=_label(task.task_id, index), device=device or UNKNOWN, variant=UNKNOWN)
        upstream = sorted(task.get_flat_relative_ids(upstream=True))
        ancestors = [(task_id, at) for task_id in upstream for at in {UNMAPPED, index}]
        own = (task.task_id, index)
        return _Measured(self._without_result(spec, [own, *ancestors, own]))


def _named_by_settings(task: Any, found: list[_Measured]) -> Iterator[Cell]:
    """A cell's history is found by its name, so a mapped task's cells are named by value, not by index."""
    expanded = mapped_arguments(task)
    for cell, settings in found:
        if settings is None:
            yield cell
            continue
        alike = [other.settings for other in found if other.settings and other.cell.key == cell.key]
        varied = [
            name
            for name in _SETTINGS
            if settings.get(name) not in (None, {})
            and (name in expanded or any(other.get(name) != settings[name] for other in alike))
        ]
        suffix = ", ".join(f"{name}={_text(settings[name])}" for name in varied)
        yield _with_suffix(cell, suffix) if suffix else cell


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_text(item)}" for key, item in sorted(value.items()))
    return "x".join(map(str, value)) if isinstance(value, list) else str(value)


def _with_suffix(cell: Cell, suffix: str) -> Cell:
    return cell.model_copy(update={"variant": f"{cell.variant} ({suffix})"})


def _is_measuring(task: Any) -> bool:
    kind = getattr(task, "operator_class", type(task))  # a mapped task is not of its operator's class
    return getattr(kind, "step_class", None) in (ProfileStep, CompareStep)


def _label(task_id: str, index: int) -> str:
    return task_id if index < 0 else f"{task_id}[{index}]"
