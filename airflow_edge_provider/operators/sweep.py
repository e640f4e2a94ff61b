"""Measure a model under several settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_edge_provider.operators.profile import TimingOperator


class SweepOperator(TimingOperator):
    """Measure every combination of some settings, interleaved in one job. Returns a ``sweep`` record.

    A point that fails has an ``error``, and the task fails only if all do. See the base classes for the
    other arguments; ``processes`` is 5 by default.

    :param model: An upstream task's output, a path or URL, or a record id.
    :param vary: The values to try, by option, such as ``{"threads": [1, 2, 4]}``.
    """

    template_fields: Sequence[str] = (*TimingOperator.template_fields, "model", "vary")
    step_class = "steps.measure.sweep:SweepStep"

    def __init__(self, *, model: Any, vary: Mapping[str, Sequence[Any]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.vary = vary
