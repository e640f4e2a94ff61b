"""What a night and a promotion tell the rest of the platform: gauges, MLflow runs and asset events."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import quote

from airflow.sdk import Asset, AssetAlias

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

    from airflow_edge_provider.records import Artifact, Night
    from airflow_edge_provider.store import Store

# Which model a task promotes is known only when it runs, so it declares an alias.
_PROMOTIONS = "edgebench-promotions"


def promotion_outlets() -> list[AssetAlias]:
    return [AssetAlias(_PROMOTIONS)]


def publish_promotion(operator: BaseOperator, context: Context, artifact: Artifact) -> None:
    """Emit an event on ``edgebench://promoted/<project>/<model>``, for a deployment DAG to wait on."""
    if "outlet_events" not in context:  # called outside a task
        return
    uri = f"edgebench://promoted/{quote(artifact.project, safe='')}/{quote(artifact.model, safe='')}"
    fields = {"id", "project", "model", "format", "precision", "uri", "sha256", "size_bytes"}
    extra = artifact.model_dump(include=fields) | {"device": artifact.device and artifact.device.name}
    context["outlet_events"][AssetAlias(_PROMOTIONS)].add(Asset(uri), extra=extra)
    operator.log.info("Emitted an event on the asset %s", uri)


def publish_night(operator: BaseOperator, context: Context, store: Store, night: Night) -> None:
    """Call it once the night is stored: nothing here can lose a result or fail the task."""
    operator.log.info("Report: %s", night.report_uri)
