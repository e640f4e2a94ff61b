"""Run a model on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_edge_provider.operators.accuracy import AccuracyOperator
from airflow_edge_provider.operators.profile import RunOperator


class InvokeOperator(RunOperator, AccuracyOperator):
    """Run ``inputs`` through a model on a device. Returns an ``invocation`` record.

    It also takes the limits of ``AccuracyOperator``.

    :param model: An upstream task's output, a path or URL, or a record id.
    :param reference: An ONNX or GenAI model, run on the worker. The task fails where the outputs do not match
        its own. Without one, labelled data gives the model's own score.
    :param max_perplexity_rise: For a language model: the largest rise in perplexity over the reference's.
    """

    template_fields: Sequence[str] = (*RunOperator.template_fields, "model", "reference")
    step_class = "steps.measure.invoke:InvokeStep"

    def __init__(
        self, *, model: Any, reference: Any = None, max_perplexity_rise: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.reference = reference
        self.max_perplexity_rise = max_perplexity_rise
