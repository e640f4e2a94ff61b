"""The night's cells, from the tasks upstream of its report. One without a result is never left out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.analysis import findings
from airflow_edge_provider.operators.cells import CELLS_KEY, CellsOperator
from airflow_edge_provider.operators.profile import MeasureOperator
from airflow_edge_provider.records import Cell, Comparison, Failure, Profile, parse_record
from airflow_edge_provider.steps.cell import CellSpec, timing_of
from airflow_edge_provider.store import Store

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context


class Gatherer:
    def __init__(self, report: BaseOperator, context: Context, store: Store) -> None:
        self._report = report
        self._store = store
        self._instance = context["ti"]
        run_id = context["run_id"]
        # XComs outlive a clear until the task runs again, so only the state says which one is current.
        states = self._instance.get_task_states(dag_id=report.dag_id, run_ids=[run_id])
        self._states: dict[str, str | None] = states.get(run_id, {})
        self._failures: dict[tuple[str, int], Failure | None] = {}

    def fleet_cells(self) -> list[Cell]:
        tasks = [task for task in self._report.dag.tasks if task.task_id in self._report.upstream_task_ids]
        return [
            cell for task in tasks if isinstance(task, CellsOperator) for cell in self._of_fleet_task(task)
        ]

    def other_cells(self) -> list[Cell]:
        """One for each upstream profile or comparison, and for each instance of a mapped one."""
        upstream = self._report.get_flat_relative_ids(upstream=True)
        tasks = [
            task
            for task in self._report.dag.tasks
            if task.task_id in upstream and issubclass(_class_of(task), MeasureOperator)
        ]
        cells: dict[tuple[str, str, str], Cell] = {}
        for task in tasks:
            for index in self._indexes(task):
                cell = self._of_profile_task(task, index)
                if cell.key in cells:
                    cell = cell.model_copy(
                        update={"variant": f"{cell.variant} ({_label(task.task_id, index)})"}
                    )
                cells[cell.key] = cell
        return list(cells.values())

    def _indexes(self, task: Any) -> list[int]:
        suffixes = (
            key.removeprefix(f"{task.task_id}_") for key in self._states if key not in task.dag.task_dict
        )
        return sorted(int(suffix) for suffix in suffixes if suffix.isdigit()) or [-1]

    def _state(self, task_id: str, index: int = -1) -> str | None:
        return self._states.get(task_id if index < 0 else f"{task_id}_{index}")

    def _pull(self, task_id: str, key: str, index: int = -1) -> Any:
        return self._instance.xcom_pull(task_ids=task_id, key=key, map_indexes=index)

    def _failure(self, task_id: str, index: int) -> Failure | None:
        if (task_id, index) not in self._failures:
            pushed = self._pull(task_id, "failure", index)
            self._failures[task_id, index] = Failure.model_validate(pushed) if pushed else None
        return self._failures[task_id, index]

    def _without_result(self, spec: CellSpec, chain: list[tuple[str, int]]) -> Cell:
        for task_id, index in chain:
            if self._state(task_id, index) != "failed":
                continue
            if failure := self._failure(task_id, index):
                stored = self._store.find(failure.id) is not None
                return spec.failed(failure).model_copy(update={"failure_id": failure.id if stored else None})
            detail = f"task {_label(task_id, index)} failed or was stopped; its log says why"
            return spec.blank("failed", findings=[findings.finding("failed", detail)])
        detail = f"task {_label(*chain[-1])} gave no result (its state is {self._state(*chain[-1])})"
        return spec.blank("missing", findings=[findings.finding("missing", detail)])

    def _of_fleet_task(self, task: CellsOperator) -> Iterator[Cell]:
        key = {"success": "return_value", "failed": CELLS_KEY}.get(str(self._state(task.task_id)))
        pushed = (self._pull(task.task_id, key) if key else None) or {"cells": []}
        done = {cell.key: cell for cell in map(Cell.model_validate, pushed["cells"])}
        for values, chain in zip(task.cells, task.chains, strict=True):
            spec = CellSpec.model_validate(values)
            yield done.get(spec.key) or self._without_result(
                spec, [(each, -1) for each in [*chain, task.task_id]]
            )

    def _of_profile_task(self, task: Any, index: int) -> Cell:
        pushed = (
            self._pull(task.task_id, "return_value", index)
            if self._state(task.task_id, index) == "success"
            else None
        )
        record = parse_record(pushed) if pushed else None
        if isinstance(record, Comparison):
            record = self._store.get(record.candidate_profile_id, Profile)
        if isinstance(record, Profile) and record.device:
            spec = CellSpec(model=record.model, device=record.device.name, variant=record.precision)
            found = list(findings.of_latency(record.comparison)) if record.comparison else []
            known = {"artifact_id": record.parents[0], "sha256": record.sha256, "verified": record.verified}
            return spec.blank("ok", findings=found, **known, **timing_of(record))
        failure = self._failure(task.task_id, index)
        device = failure.device.name if failure and failure.device else "?"
        spec = CellSpec(model=_label(task.task_id, index), device=device, variant="?")
        ancestors = [
            (each, at) for each in sorted(task.get_flat_relative_ids(upstream=True)) for at in {-1, index}
        ]
        own = (task.task_id, index)
        return self._without_result(spec, [own, *ancestors, own])


def _class_of(task: Any) -> type:
    kind = getattr(task, "operator_class", type(task))
    return kind if isinstance(kind, type) else type(task)


def _label(task_id: str, index: int) -> str:
    return task_id if index < 0 else f"{task_id}[{index}]"
