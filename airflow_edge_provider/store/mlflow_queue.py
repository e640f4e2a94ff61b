"""The nights that are not in MLflow yet. Each is an empty file, so that writers need no lock."""

from __future__ import annotations

import json

from airflow_edge_provider.records import ID_PATTERN
from airflow_edge_provider.records.migrate import old_mlflow_queue
from airflow_edge_provider.store.store import Store, folder_name


class MlflowQueue:
    """One DAG's nights for one experiment."""

    def __init__(self, store: Store, experiment: str, dag_id: str | None) -> None:
        self._store = store
        self._root = f"{store.key}/mlflow-queue/{folder_name(json.dumps([experiment, dag_id]))}"
        self._old_key = old_mlflow_queue(experiment, dag_id)

    def add(self, night_id: str) -> None:
        self._store.backend.write(f"{self._root}/{night_id}", b"")

    def remove(self, night_id: str) -> None:
        self._store.backend.delete(f"{self._root}/{night_id}")

    def night_ids(self) -> list[str]:
        """The newest first."""
        self._take_over_old_queue()
        return list(filter(ID_PATTERN.fullmatch, reversed(self._store.backend.names(self._root))))

    def _take_over_old_queue(self) -> None:
        if old := self._store.recall(self._old_key):
            for night_id in old["nights"]:
                self.add(night_id)
            self._store.backend.delete(f"{self._store.key}/cache/{self._old_key}.json")
