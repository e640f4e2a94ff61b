"""Compare two models on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_edge_provider.operators.profile import MeasureOperator


class CompareOperator(MeasureOperator):
    """Measure two models interleaved in one job. Returns a ``comparison`` record.

    See the base classes for the other arguments.

    :param baseline: The model to compare against: a task's output, a path or URL, or a record id.
    :param candidate: The model in question. It may have another format, or be the same file.
    :param baseline_options: Settings of the baseline alone, such as ``{"python": "/old/bin/python"}``.
    :param candidate_options: Settings of the candidate alone.
    :param fail_on: Fail, once the record is stored, on ``slower``, ``slower_tail``, ``inconclusive`` or
        ``answers_changed``; or on a list of them.
    """

    template_fields: Sequence[str] = (
        *MeasureOperator.template_fields,
        "baseline",
        "candidate",
        "baseline_options",
        "candidate_options",
    )
    step_class = "steps.measure.profile:CompareStep"

    def __init__(
        self,
        *,
        baseline: Any,
        candidate: Any,
        baseline_options: Mapping[str, Any] | None = None,
        candidate_options: Mapping[str, Any] | None = None,
        fail_on: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.baseline = baseline
        self.candidate = candidate
        self.baseline_options = baseline_options
        self.candidate_options = candidate_options
        self.fail_on = fail_on
