"""Pin a new baseline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.sdk import Asset, AssetAlias

from airflow_edge_provider.night.promote import PromoteStep
from airflow_edge_provider.operators.base import StepOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

# Which model a task promotes is known only when it runs, so it declares an alias.
PROMOTIONS = AssetAlias("edgebench-promotions")


class PromoteOperator(StepOperator):
    """Make an artifact the baseline of the cells that measured it, and emit an asset event. Returns it."""

    step_class = PromoteStep

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_outlets([PROMOTIONS])

    def finish(self, context: Context, record: Any) -> None:
        """Emit an event on ``edgebench://promoted/<project>/<model>``, for a deployment DAG to wait on."""
        if self.check or "outlet_events" not in context:  # outside a task, there are no events
            return
        uri = f"edgebench://promoted/{quote(record.project, safe='')}/{quote(record.model, safe='')}"
        fields = {"id", "project", "model", "format", "precision", "uri", "sha256", "size_bytes"}
        extra = record.model_dump(include=fields) | {"device": record.device.name if record.device else None}
        context["outlet_events"][PROMOTIONS].add(Asset(uri), extra=extra)
        self.log.info("Emitted an event on the asset %s", uri)
