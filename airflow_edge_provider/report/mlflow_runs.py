"""A night in MLflow: one run for the night, with its report, and under it one for each cell."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Night
from airflow_edge_provider.report import formats
from airflow_edge_provider.report.pages import Format, render_as
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import run_time
from airflow_edge_provider.store.mlflow_queue import MlflowQueue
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
_FORMATS: tuple[Format, ...] = ("html", "md", "csv")


def log_nights(store: Store, night: Night, experiment: str, *, samples: bool = False) -> None:
    """Log this night, and then those that the server missed while it was down."""
    queue = MlflowQueue(store, experiment, night.dag_id)
    queue.add(night.id)
    for night_id in queue.night_ids():
        if isinstance(found := store.find(night_id), Night):
            log_night(store, found, experiment, samples=samples)
        queue.remove(night_id)


def log_night(store: Store, night: Night, experiment: str, *, samples: bool = False) -> str:
    """Returns the id of the night's run. Logging a night again adds nothing, and mends a broken-off try."""
    with mlflow_client(f"log {night.id} to MLflow") as client:
        found = client.get_experiment_by_name(experiment)
        if found and found.lifecycle_stage == "deleted":
            raise InputError(
                f"the MLflow experiment {experiment!r} is deleted", "restore it, or name another"
            )
        experiment_id = found.experiment_id if found else client.create_experiment(experiment)
        own = f"tags.`{_NIGHT_TAG}` = '{night.id}'"
        if done := client.search_runs([experiment_id], f"{own} and tags.`{_COMPLETE_TAG}` = 'true'"):
            return done[0].info.run_id
        while unfinished := client.search_runs([experiment_id], own):
            for run in unfinished:
                client.delete_run(run.info.run_id)
        add_run = partial(_add_run, client, experiment_id, night)
        parent = add_run(
            f"{night.project} {run_time(night):%Y-%m-%d %H:%M}",
            night.model_dump(include={"project", "name", "dag_id", "run_id"}),
            formats.night_figures(night),
            {
                "edgebench.status": night.status,
                "edgebench.summary": night.summary,
                "edgebench.tags": json.dumps(night.tags),  # MLflow would refuse many of their keys
            },
            failed=night.status == "failed",
        )
        with scratch_folder() as folder:
            for format in _FORMATS:  # not the stored files, which may hold samples
                text = render_as(store, night, format, samples=samples)
                (folder / f"report.{format}").write_text(text, encoding="utf-8")
            client.log_artifacts(parent, str(folder))
        for cell in night.cells:
            row = formats.flat_cell(cell)
            tags = {f"edgebench.{name}": row[name] for name in _CELL_TAGS} | {"mlflow.parentRunId": parent}
            parameters = {name: row.get(name, getattr(cell, name)) for name in _PARAMETERS}
            add_run(cell.label, parameters, formats.cell_figures(cell), tags, failed=cell.has_error)
        client.set_tag(parent, _COMPLETE_TAG, "true")
    log.info("logged %s to the MLflow experiment %s, as run %s", night.id, experiment, parent)
    return parent


def _add_run(
    client: Any,
    experiment_id: str,
    night: Night,
    name: str,
    parameters: Mapping[str, Any],
    metrics: Mapping[str, float],
    tags: Mapping[str, Any],
    *,
    failed: bool,
) -> str:
    from mlflow.entities import Metric, Param

    time_ms = int(run_time(night).timestamp() * 1000)
    texts = {key: str(value)[:_TAG_CHARS] for key, value in tags.items() if value not in (None, "")}
    run_id = client.create_run(experiment_id, time_ms, texts | {_NIGHT_TAG: night.id}, name[:250]).info.run_id
    client.log_batch(
        run_id,
        metrics=[Metric(key, value, time_ms, 0) for key, value in metrics.items()],
        params=[Param(key, str(value)) for key, value in parameters.items() if value is not None],
    )
    client.set_terminated(run_id, "FAILED" if failed else "FINISHED", time_ms)
    return run_id
