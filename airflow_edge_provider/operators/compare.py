"""Compare two models on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_edge_provider.operators.profile import MeasureOperator


class CompareOperator(MeasureOperator):
    """Measure two models interleaved in one job. Returns a ``comparison`` record, whatever its verdict.

    It also takes the arguments of ``ProfileOperator``.

    :param baseline: The model to compare against: a task's output, a path or URL, or a record id.
    :param candidate: The model in question.
    """

    template_fields: Sequence[str] = (*MeasureOperator.template_fields, "baseline", "candidate")
    step_class = "measure.profile:CompareStep"

    def __init__(self, *, baseline: Any, candidate: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.baseline = baseline
        self.candidate = candidate
