"""Find the change that made a model worse, and fetch the file to ship."""

from __future__ import annotations

from typing import Any

from airflow_edge_provider.night.get.step import GetStep
from airflow_edge_provider.operators.base import DeviceOperator, StepOperator
from airflow_edge_provider.steps.bisect.step import BisectStep


class BisectOperator(DeviceOperator):
    """Find the first slower or less accurate model of a series. Returns a ``bisection`` record.

    It succeeds whatever it finds.
    """

    step_class = BisectStep

    def finish(self, context: Any, record: Any) -> None:
        self.log.info("%s", record.summary)


class GetOperator(StepOperator):
    """Write a model's files and ``manifest.json`` to a folder. Returns its ``artifact`` record."""

    step_class = GetStep
