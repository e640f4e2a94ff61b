"""What a night and a promotion tell the platform: a message, gauges, MLflow runs and asset events."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote

from airflow.sdk import Asset, AssetAlias, conf

from airflow_edge_provider.errors import EdgebenchError
from airflow_edge_provider.operators.links import page_url
from airflow_edge_provider.urls import without_secrets

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

    from airflow_edge_provider.records import Artifact, Night
    from airflow_edge_provider.store import Store

# Which model a task promotes is known only when it runs, so it declares an alias.
PROMOTIONS = AssetAlias("edgebench-promotions")
_TAGGED_BACKENDS = ("otel_on", "statsd_datadog_enabled", "statsd_influxdb_enabled")
_CELL_GAUGES = ("median_ms", "ratio", "peak_memory_mb", "size_bytes", "top1_agreement", "cosine", "score")


def publish_promotion(operator: BaseOperator, context: Context, artifact: Artifact) -> None:
    """Emit an event on ``edgebench://promoted/<project>/<model>``, for a deployment DAG to wait on."""
    if "outlet_events" not in context:  # called outside a task
        return
    uri = f"edgebench://promoted/{quote(artifact.project, safe='')}/{quote(artifact.model, safe='')}"
    fields = {"id", "project", "model", "format", "precision", "uri", "sha256", "size_bytes"}
    extra = artifact.model_dump(include=fields)
    extra["device"] = artifact.device.name if artifact.device else None
    context["outlet_events"][PROMOTIONS].add(Asset(uri), extra=extra)
    operator.log.info("Emitted an event on the asset %s", uri)


def publish_night(operator: BaseOperator, context: Context, store: Store, night: Night) -> None:
    """Call it once the night is stored. An MLflow server that is down costs a warning, and no result."""
    from airflow_edge_provider.report.mlflow_runs import log_nights

    page = page_url(f"/records/{night.id}")
    where = page if "://" in page else without_secrets(night.report_uri)
    context["ti"].xcom_push(key="message", value=f"{night.summary}\n{where}")
    send_gauges(night)
    if experiment := getattr(operator, "mlflow_experiment", None):
        try:
            log_nights(store, night, experiment)
        except EdgebenchError as error:
            operator.log.warning("%s", error)
            operator.log.warning("The night is in the store. The next one will log it to MLflow too.")


def send_gauges(night: Night) -> None:
    from airflow.sdk.observability import stats

    from airflow_edge_provider.report.formats import cell_figures, night_figures

    # Plain StatsD drops tags, and every cell would then overwrite the same gauge.
    tagged = any(conf.getboolean("metrics", option, fallback=False) for option in _TAGGED_BACKENDS)

    def send(scope: str, figures: Mapping[str, float], **names: str) -> None:
        tags = {key: re.sub(r"[^A-Za-z0-9_-]", "_", name)[:48] for key, name in names.items()}
        prefix = ".".join(["edgebench", scope, *([] if tagged else tags.values())])
        for name, value in figures.items():
            stats.gauge(f"{prefix}.{name}", value, tags=tags if tagged else None)

    send("night", night_figures(night), project=night.project)
    for cell in night.cells:
        figures = {name: value for name, value in cell_figures(cell).items() if name in _CELL_GAUGES}
        figures["ok"] = int(cell.status == "ok")  # a gauge keeps its last value while a device is offline
        send(
            "cell", figures, project=night.project, model=cell.model, device=cell.device, variant=cell.variant
        )
