"""The limits of the accuracy gate. Steps mix them in, so this module imports no numpy."""

from __future__ import annotations

import math
from collections.abc import Callable

from pydantic import BaseModel, ConfigDict, Field

from airflow_edge_provider.records import Accuracy

# Relative error weighs large samples more than the mean cosine does, so it gets some room.
_ERROR_HEADROOM = 1.5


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

    @property
    def relative_error_limit(self) -> float:
        """Cosine is blind to scale. This limit is not: an output at half its size fails it."""
        if self.max_relative_error is not None:
            return self.max_relative_error
        return _ERROR_HEADROOM * math.sqrt(2 * (1 - self.min_cosine))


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
    kind = "" if accuracy.verified else "random "
    plural = "" if accuracy.samples == 1 else "s"
    return f"{', '.join(figures) or 'no figures'} on {accuracy.samples} {kind}sample{plural}"
