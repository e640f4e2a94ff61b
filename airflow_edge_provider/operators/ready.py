"""The task of a variant's ready file. Fleets make it; it is not public."""

from __future__ import annotations

from airflow_edge_provider.operators.base import StepOperator
from airflow_edge_provider.steps.ready import ReadyStep


class ReadyFileOperator(StepOperator):
    """Take a ready file as a variant of a model. Returns an ``artifact`` record."""

    step_class = ReadyStep
