"""What Airflow knows of a run now, which its stored records cannot."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

from pydantic import Field

from airflow_edge_provider.records import Artifact, Record, Value
from airflow_edge_provider.report.reader import NightHead
from airflow_edge_provider.store.store import time_of


class RepeatedTask(Value):
    """A task that was cleared or retried."""

    state: str | None  # None while it waits to be scheduled
    changed_at: datetime
    earlier_tries_until: datetime


class RunState(Value):
    """A DAG run, as Airflow has it now."""

    run_id: str
    state: str
    created_at: datetime | None = Field(None, exclude=True)  # None for a run from before Airflow 3.2
    unfinished_tasks: set[str] = Field(set(), exclude=True)  # in any state but success
    repeated_tasks: dict[str, RepeatedTask] = Field({}, exclude=True)

    def made(self, night: NightHead) -> bool:
        """A run's id can be used again once the run is deleted, and the deleted run's records remain."""
        return night.run_id == self.run_id and not (self.created_at and time_of(night.id) < self.created_at)

    def ended_with(self, night: NightHead) -> bool:
        """False for a run that was cleared since the night, or that failed although the night passed."""
        agrees = self.state == "success" or self.state == night.status == "failed"
        return agrees and night.task_id not in self.unfinished_tasks


# Takes a DAG's id and a run's, or None for the DAG's newest run.
FindRun = Callable[[str, str | None], RunState | None]


def no_runs(dag_id: str, run_id: str | None) -> None:
    """For a report outside Airflow."""


def run_of(record: Record, find_run: FindRun) -> RunState | None:
    return find_run(record.dag_id, record.run_id) if record.dag_id and record.run_id else None


class Replaced(Value):
    """A record of an earlier try, with the state of its task now."""

    dag_id: str | None
    run_id: str | None
    task_id: str | None
    state: str


def replaced(record: Record | None, find_run: FindRun) -> Replaced | None:
    run = run_of(record, find_run) if record else None
    task = run.repeated_tasks.get(record.task_id or "") if record and run else None
    if not (record and task) or record.created_at > task.earlier_tries_until:
        return None
    if isinstance(record, Artifact) and task.state == "success":
        return None  # the later try may have taken this very record from the cache
    made_by = record.model_dump(include={"dag_id", "run_id", "task_id"})
    return Replaced(**made_by, state=task.state or "cleared")
