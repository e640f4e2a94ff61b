"""Pin a new baseline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.operators.base import StepOperator
from airflow_edge_provider.operators.publish import PROMOTIONS, publish_promotion

if TYPE_CHECKING:
    from airflow.sdk import Context


class PromoteOperator(StepOperator):
    """Make an artifact the baseline of the cells that measured it, and emit an asset event. Returns it.

    :param model: A task's output or a record id. An exported model also promotes the variants built from it.
    :param devices: Only on these devices of the fleet file.
    :param variants: Only in these variants.
    :param force: Promote it even where it is unverified or was rejected.
    """

    template_fields: Sequence[str] = (*StepOperator.template_fields, "model", "devices", "variants")
    step_class = "night.promote:PromoteStep"

    def __init__(
        self,
        *,
        model: Any,
        devices: Sequence[str] | None = None,
        variants: Sequence[str] | None = None,
        force: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.devices = devices
        self.variants = variants
        self.force = force
        self.add_outlets([PROMOTIONS])

    def finish(self, context: Context, record: Any) -> None:
        publish_promotion(self, context, record)
