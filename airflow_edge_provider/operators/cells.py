"""The task of a fleet's cell. Fleets make it; it is not public."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.devices.address import Address
from airflow_edge_provider.operators.base import RemoteOperator
from airflow_edge_provider.operators.xcoms import CurrentXComs

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_edge_provider.devices.address import Written
    from airflow_edge_provider.engine.step import Step
    from airflow_edge_provider.records import Value
    from airflow_edge_provider.store import Store

CELLS_KEY = "cells"
_MODELS_KEY = "edgebench_models"


class CellsOperator(RemoteOperator):
    """Check and time cells on one device, in one job.

    :param device: The device's address.
    :param cells: Each cell's names, budget and ``optional``.
    :param options: Each cell's options, apart from the rest because they are templates.
    :param chains: For each cell, the ids of the tasks that make its artifact, in order.
    :param night_cells: How many cells the whole night has.
    """

    template_fields: Sequence[str] = (*RemoteOperator.template_fields, "device", "options")

    def __init__(
        self,
        *,
        device: Written,
        cells: list[dict[str, Any]],
        options: list[dict[str, Any]],
        chains: list[list[str]],
        night_cells: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"multiple_outputs": False, **kwargs})
        self.device = device
        self.cells = cells
        self.options = options
        self.chains = chains
        self.night_cells = night_cells

    def address(self) -> Written:
        return self.device

    def model_name(self, store: Store) -> str | None:
        return ", ".join(dict.fromkeys(cell["model"] for cell in self.cells))

    def _models(self, context: Context) -> list[Any]:
        """A task of many cells runs even when some builds failed; the report names those cells' causes."""
        xcoms = CurrentXComs(context)
        models = [xcoms.pull(chain[-1]) for chain in self.chains]
        if "task_state_store" not in context or not self.deferrable:
            return models
        # The job's results belong to the builds that it began with, even if one is cleared while it runs.
        state, attempt = context["task_state_store"], context["ti"].try_number
        ids = [model and model["id"] for model in models]
        saved: Any = state.get(_MODELS_KEY)
        if saved and saved["attempt"] == attempt:
            return models if saved["ids"] == ids else saved["ids"]
        state.set(_MODELS_KEY, {"attempt": attempt, "ids": ids})
        return models

    def build_step(self, context: Context) -> Step:
        from airflow_edge_provider.night.cells import CellsStep

        models = self._models(context)
        built = [index for index, model in enumerate(models) if model]
        return CellsStep.of(
            cells=[{**self.cells[index], "options": self.options[index]} for index in built],
            models=[models[index] for index in built],
            night_cells=self.night_cells,
            billed=Address.parse(self.device).kind.billed,
        )

    def finish(self, context: Context, record: Value) -> None:
        from airflow_edge_provider.night.cells import Cells
        from airflow_edge_provider.records import Failure

        assert isinstance(record, Cells)
        if len(self.cells) == 1 and record.cells and record.cells[0].failure_id:
            context["ti"].xcom_push(key=CELLS_KEY, value=record.to_dict())
            retry = record.may_retry and not Address.parse(self.device).kind.failures_are_final
            raise self.fail(context, self.open_store().get(record.cells[0].failure_id, Failure), retry=retry)
