"""A job's id in Airflow's task state store, where a retry or another worker finds it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_edge_provider.engine.runner import Journal, Outdated, Saved, parse_saved

if TYPE_CHECKING:
    from airflow.sdk import Context

_KEY = "edgebench_job"


class TaskJournal(Journal):
    def __init__(self, context: Context) -> None:
        self._state = context["task_state_store"]
        task_instance = context["ti"]
        self.attempt = task_instance.try_number
        # The state store outlives a clear, but a clear always raises max_tries.
        self.epoch = task_instance.max_tries or 0
        self.durable = self.attempt <= self.epoch

    def load(self) -> Saved | Outdated | None:
        saved: Any = self._state.get(_KEY)
        return parse_saved(saved) if saved else None

    def save(self, saved: Saved | None) -> None:
        if saved:
            self._state.set(_KEY, saved.to_dict())
        else:
            self._state.delete(_KEY)
