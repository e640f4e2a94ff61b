"""A night in MLflow: one run for the night, with its report, and under it one for each cell."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_edge_provider.analysis import night as judging
from airflow_edge_provider.engine.workspace import cache_key
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Cell, Night
from airflow_edge_provider.report import formats
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.registry import mlflow_client

log = logging.getLogger(__name__)

_NIGHT_TAG = "edgebench.night"
_COMPLETE_TAG = "edgebench.complete"
_PARAMETERS = ("model", "device", "variant", "sha256", "baseline_sha256", "shapes", "threads")
_CELL_TAGS = (
    "outcome",
    "status",
    "accuracy",
    "verdict",
    "verified",
    "best",
    "artifact_id",
    "profile_id",
    "findings",
)
_TAG_CHARS = 5000


def log_nights(store: Store, night: Night, experiment: str) -> None:
    """Log this night, and then those that the server missed while it was down."""
    key = cache_key("mlflow-pending", experiment, night.dag_id)
    missed = [night_id for night_id in (store.recall(key) or {}).get("nights", []) if night_id != night.id]
    pending = [night.id, *missed]
    while True:
        store.remember(key, {"nights": pending})
        if not pending:
            return
        if isinstance(found := store.find(pending[0]), Night):
            log_night(store, found, experiment)
        pending = pending[1:]


def log_night(store: Store, night: Night, experiment: str) -> str:
    """Returns the id of the night's run. Logging a night again adds nothing, and mends a broken-off try."""
    with mlflow_client(f"log {night.id} to MLflow") as client:
        experiment_id = _experiment_id(client, experiment)
        own = f"tags.`{_NIGHT_TAG}` = '{night.id}'"
        if done := client.search_runs([experiment_id], f"{own} and tags.`{_COMPLETE_TAG}` = 'true'"):
            return done[0].info.run_id
        while partial := client.search_runs([experiment_id], own):
            for run in partial:
                client.delete_run(run.info.run_id)
        runs = _Runs(client, experiment_id, night)
        parent = runs.add_night()
        with scratch_folder() as folder:
            for blob in night.files.values():
                (folder / Path(blob.parts[0].name).name).write_bytes(store.files.read(blob))
            client.log_artifacts(parent, str(folder))
        for cell in night.cells:
            runs.add_cell(cell, parent)
        client.set_tag(parent, _COMPLETE_TAG, "true")
    log.info("logged %s to the MLflow experiment %s, as run %s", night.id, experiment, parent)
    return parent


def _experiment_id(client: Any, name: str) -> str:
    found = client.get_experiment_by_name(name)
    if found and found.lifecycle_stage == "deleted":
        raise InputError(f"the MLflow experiment {name!r} is deleted", "restore it, or name another")
    return found.experiment_id if found else client.create_experiment(name)


class _Runs:
    def __init__(self, client: Any, experiment_id: str, night: Night) -> None:
        self._client, self._experiment_id, self._night = client, experiment_id, night
        self._time_ms = int(night.created_at.timestamp() * 1000)

    def add_night(self) -> str:
        night = self._night
        return self._add(
            f"{night.project} {night.created_at:%Y-%m-%d %H:%M}",
            night.model_dump(include={"project", "name", "dag_id", "run_id"}),
            formats.night_figures(night),
            {
                "edgebench.status": night.status,
                "edgebench.summary": night.summary,
                "edgebench.tags": json.dumps(night.tags),  # MLflow would refuse many of their keys
            },
            failed=night.status == "failed",
        )

    def add_cell(self, cell: Cell, parent: str) -> None:
        row = formats.flat_cell(cell)
        tags = {f"edgebench.{name}": row[name] for name in _CELL_TAGS} | {"mlflow.parentRunId": parent}
        parameters = {name: row.get(name, getattr(cell, name)) for name in _PARAMETERS}
        self._add(cell.label, parameters, formats.cell_figures(cell), tags, failed=judging.has_error(cell))

    def _add(
        self,
        name: str,
        parameters: Mapping[str, Any],
        metrics: Mapping[str, float],
        tags: Mapping[str, Any],
        *,
        failed: bool,
    ) -> str:
        from mlflow.entities import Metric, Param

        texts = {key: str(value)[:_TAG_CHARS] for key, value in tags.items() if value not in (None, "")}
        run_id = self._client.create_run(
            self._experiment_id, self._time_ms, texts | {_NIGHT_TAG: self._night.id}, name[:250]
        ).info.run_id
        self._client.log_batch(
            run_id,
            metrics=[Metric(key, value, self._time_ms, 0) for key, value in metrics.items()],
            params=[Param(key, str(value)) for key, value in parameters.items() if value is not None],
        )
        self._client.set_terminated(run_id, "FAILED" if failed else "FINISHED", self._time_ms)
        return run_id
