"""The arguments of the accuracy gate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_edge_provider.operators.base import StepOperator


class AccuracyOperator(StepOperator):
    """Mixed into every operator that checks outputs against an ONNX model's.

    :param min_agreement: Lowest share of samples whose top class equals the reference's.
    :param min_cosine: Lowest mean cosine similarity of an output.
    :param max_relative_error: Highest relative error of an output. Default: follows ``min_cosine``.
    :param max_accuracy_drop: Largest fall in real accuracy, where there are labels or a metric.
    :param metric: ``function(outputs, labels)``, or its ``package.module:function``; higher is better.
    """

    def __init__(
        self,
        *,
        min_agreement: float = 0.9,
        min_cosine: float = 0.99,
        max_relative_error: float | None = None,
        max_accuracy_drop: float = 0.02,
        metric: str | Callable[..., float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.min_agreement = min_agreement
        self.min_cosine = min_cosine
        self.max_relative_error = max_relative_error
        self.max_accuracy_drop = max_accuracy_drop
        self.metric = metric
