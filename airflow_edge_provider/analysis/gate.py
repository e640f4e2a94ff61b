"""The limits of the accuracy gate. Steps mix them in, so this module imports no numpy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from airflow_edge_provider.analysis import words
from airflow_edge_provider.records import Accuracy

# Relative error weighs large samples more than the mean cosine does, so it gets some room.
_ERROR_HEADROOM = 1.5
_LEAST_PART_LIMIT = 0.21  # parts are checked for ruin, so a strict limit on the whole does not tighten theirs
# Raise it when the same outputs could get another verdict. Cached builds are then checked again.
GATE_VERSION = 2
ROUNDING = 1e-9  # so that 9 of 10 meets 0.9, and equal outputs meet a cosine of 1
WITHOUT_RANDOMNESS = "export the model without sampling, or with its noise as an input"
NO_FINITE_VALUE = "holds no finite value, even in the reference"
NEAR_CHANCE = "no better than chance"
NOTHING_COMPARED = "there was nothing to compare: every output of the reference is empty or all one value"
NOTHING_COMPARED_REMEDY = "give data in which the model finds something, and check its preprocessing"


class AccuracyOptions(BaseModel):
    """What outputs must meet, against a reference. Every limit applies to every output that it fits."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    min_agreement: float = Field(
        0.9, ge=0, le=1, description="Lowest share of samples whose top class equals the reference's."
    )
    min_cosine: float = Field(0.99, ge=-1, le=1, description="Lowest mean cosine similarity of an output.")
    max_relative_error: float | None = Field(
        None, ge=0, description="Highest relative error of an output. Default: follows min_cosine (0.21)."
    )
    max_accuracy_drop: float = Field(
        0.02, ge=0, description="Largest fall in real accuracy, where there are labels or a metric."
    )
    metric: str | Callable[..., float] | None = Field(
        None,
        exclude=True,
        description="package.module:function, called as function(outputs, labels); higher is better.",
    )

    @model_validator(mode="after")
    def _drop_is_a_fraction(self) -> Self:
        if self.metric is None and self.max_accuracy_drop > 1:
            raise ValueError(
                f"max_accuracy_drop is {self.max_accuracy_drop:g}, but it is a fraction: 0.02 is two points"
            )
        return self

    @property
    def part_error_limit(self) -> float:
        return max(self.relative_error_limit, _LEAST_PART_LIMIT)

    @property
    def relative_error_limit(self) -> float:
        """Cosine is blind to scale. This limit is not: an output at half its size fails it."""
        if self.max_relative_error is not None:
            return self.max_relative_error
        return _ERROR_HEADROOM * math.sqrt(2 * (1 - self.min_cosine))


def part_excess(accuracy: Accuracy) -> float:
    """The error of the worst part of any output, as a multiple of its limit."""
    pairs = ((figures.get("part_error"), figures.get("part_limit")) for figures in accuracy.outputs.values())
    return max((error / limit for error, limit in pairs if error and limit), default=0.0)


def randomness_remedy(operators: Iterable[str]) -> str:
    return f"{', '.join(operators)} draws random values, so two runs differ; {WITHOUT_RANDOMNESS}"


def describe_accuracy(accuracy: Accuracy) -> str:
    """The figures on one line, for a log or an error."""
    figures = [
        template.format(value)
        for template, value in (
            ("top-1 agreement {:.1%}", accuracy.top1_agreement),
            ("cosine {:.4f}", accuracy.cosine),
            ("relative error {:.3f}", accuracy.relative_error),
        )
        if value is not None
    ]
    if accuracy.score is not None and accuracy.reference_score is not None:
        figures.append(f"score {accuracy.score:.4g} against {accuracy.reference_score:.4g}")
    samples = words.count(accuracy.samples, "sample" if accuracy.verified else "random sample")
    return f"{', '.join(figures) or 'no figures'} on {samples}"
