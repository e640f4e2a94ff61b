"""Run a model on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from airflow_edge_provider.operators.profile import RunOperator


class InvokeOperator(RunOperator):
    """Run ``inputs`` through a model on a device. Returns an ``invocation`` record.

    :param model: An upstream task's output, a path or URL, or a record id.
    :param reference: An ONNX model, run on the worker. The task fails where the outputs do not match its own.
    :param min_agreement: Lowest share of samples whose top class equals the reference's.
    :param min_cosine: Lowest mean cosine similarity of an output.
    :param max_relative_error: Highest relative error of an output. Default: follows ``min_cosine``.
    :param max_accuracy_drop: Largest fall in real accuracy, where there are labels or a metric.
    :param metric: ``function(outputs, labels)``, or its name as ``package.module:function``.
    """

    template_fields: Sequence[str] = (*RunOperator.template_fields, "model", "reference")
    step_class = "invoke:InvokeStep"

    def __init__(
        self,
        *,
        model: Any,
        reference: Any = None,
        min_agreement: float = 0.9,
        min_cosine: float = 0.99,
        max_relative_error: float | None = None,
        max_accuracy_drop: float = 0.02,
        metric: str | Callable[..., float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.reference = reference
        self.min_agreement = min_agreement
        self.min_cosine = min_cosine
        self.max_relative_error = max_relative_error
        self.max_accuracy_drop = max_accuracy_drop
        self.metric = metric
