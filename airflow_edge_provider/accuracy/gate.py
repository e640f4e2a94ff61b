"""The limits of the accuracy gate. Steps mix them in, so this module imports no numpy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, field_validator, model_validator

from airflow_edge_provider.accuracy.heads.head import LAYOUTS, OBJECT_TASKS, Head
from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.options import NOT_FOR_GENAI
from airflow_edge_provider.records import Accuracy, words
from airflow_edge_provider.records.figures import is_perplexity, lower_is_better
from airflow_edge_provider.validation import validated

# Relative error weighs large samples more than the mean cosine does, so it gets some room.
_ERROR_HEADROOM = 1.5
_LEAST_PART_LIMIT = 0.21  # parts are checked for ruin, so a strict limit on the whole does not tighten theirs
# Raise it when the same outputs could get another verdict. It is part of a build's cache key.
GATE_VERSION = 6
ROUNDING = 1e-9  # so that 9 of 10 meets 0.9, and equal outputs meet a cosine of 1
NOTHING_COMPARED = "there was nothing to compare: every output of the reference is empty or all one value"
NOTHING_COMPARED_REMEDY = "give data in which the model finds something, and check its preprocessing"
_MIN_COSINE = 0.99
_AGREEMENT_NAMES = {
    "detection": "F1 of boxes",
    "pose": "F1 of poses",
    "instance_segmentation": "F1 of masks",
    "oriented_detection": "F1 of rotated boxes",
    "segmentation": "mIoU of masks",
    "embedding": "neighbours kept",
    "ranking": "rank correlation",
    "token_classification": "F1 of entities",
    "regression": "agreement",
    "ctc": "word agreement",
    "generation": "next-token agreement",
}

ModelTask = Literal[
    "classification",
    "detection",
    "pose",
    "instance_segmentation",
    "oriented_detection",
    "segmentation",
    "embedding",
    "ranking",
    "token_classification",
    "regression",
    "ctc",
    "values",
]


def name_of(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    name = getattr(function, "__qualname__", type(function).__name__)
    return f"{getattr(function, '__module__', '')}:{name}"


def as_recorded(decode: str | dict[str, Any] | Callable[..., Any]) -> str | dict[str, Any]:
    return decode if isinstance(decode, dict) else name_of(decode)


class AccuracyOptions(BaseModel):
    """What outputs must meet, against a reference. Every limit applies to every output that it fits."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    min_agreement: float = Field(
        0.9,
        ge=0,
        le=1,
        description="Lowest agreement with the reference: in top classes, boxes, masks, words or neighbours. "
        "A language model has its own default.",
    )
    min_cosine: Annotated[float | None, NOT_FOR_GENAI] = Field(
        None,
        ge=-1,
        le=1,
        description="Lowest mean cosine similarity of an output. Default: 0.99, but none where top classes, "
        "objects or masks are compared.",
    )
    max_relative_error: Annotated[float | None, NOT_FOR_GENAI] = Field(
        None, ge=0, description="Highest relative error of an output. Default: follows min_cosine (0.21)."
    )
    max_accuracy_drop: float = Field(
        0.02,
        ge=0,
        description="Largest fall in real accuracy, or rise in word error rate, where there are labels or "
        "a metric.",
    )
    metric: Annotated[str | Callable[..., float] | None, NOT_FOR_GENAI] = Field(
        None,
        exclude=True,
        description="A function(outputs, labels), or its package.module:function; higher is better.",
    )

    model_task: Annotated[ModelTask | None, NOT_FOR_GENAI] = Field(
        None,
        description="What the outputs mean; with values, they are judged as plain numbers. "
        "Default: inferred.",
    )
    decode: Annotated[
        Annotated[str | dict[str, Any] | Callable[..., Any], PlainSerializer(as_recorded, when_used="json")]
        | None,
        NOT_FOR_GENAI,
    ] = Field(
        None,
        description="A detector's layout: yolo, yolox, detr, rtdetr, ssd, boxes, a mapping that states "
        "its head, or package.module:function. Default: inferred.",
    )

    @field_validator("decode")
    @classmethod
    def _is_a_layout(cls, decode: Any) -> Any:
        if isinstance(decode, dict):
            try:
                return validated(Head, decode).to_mapping()
            except InputError as error:
                raise ValueError(f"{error.cause}; {error.remedy}") from None
        if isinstance(decode, str) and decode not in LAYOUTS and not is_function(decode):
            raise ValueError(f"it is none of {', '.join(LAYOUTS)}, and not package.module:function")
        return decode

    @model_validator(mode="after")
    def _decode_is_for_detectors(self) -> Self:
        task, decode = self.model_task, self.decode
        if not decode or task in (None, "detection"):
            return self
        if task not in OBJECT_TASKS:
            raise ValueError(f"decode is for detection, but model_task is {task}")
        if decode not in LAYOUTS and not (isinstance(decode, dict) and Head(**decode).task == task):
            raise ValueError(
                f"this decode does not give what {task} needs; state the whole head as a mapping"
            )
        return self

    @model_validator(mode="after")
    def _drop_is_a_fraction(self) -> Self:
        if self.metric is None and self.max_accuracy_drop > 1:
            raise ValueError(
                f"max_accuracy_drop is {self.max_accuracy_drop:g}, but it is a fraction: 0.02 is two points"
            )
        return self

    @property
    def runs_user_code(self) -> bool:
        """No cache key covers that code, so a verdict that depends on it is never reused."""
        return bool(self.metric) or not (isinstance(self.decode, dict) or self.decode in (None, *LAYOUTS))

    @property
    def states_value_limits(self) -> bool:
        """The user's own limits on cosine and relative error apply whatever the task."""
        return self.min_cosine is not None or self.max_relative_error is not None

    @property
    def cosine_limit(self) -> float:
        return _MIN_COSINE if self.min_cosine is None else self.min_cosine

    @property
    def part_error_limit(self) -> float:
        return max(self.relative_error_limit, _LEAST_PART_LIMIT)

    @property
    def relative_error_limit(self) -> float:
        """Cosine is blind to scale. This limit is not: an output at half its size fails it."""
        if self.max_relative_error is not None:
            return self.max_relative_error
        return _ERROR_HEADROOM * math.sqrt(2 * (1 - self.cosine_limit))


def part_excess(accuracy: Accuracy) -> float:
    """The error of the worst part of any output, as a multiple of its limit."""
    pairs = ((figures.get("part_error"), figures.get("part_limit")) for figures in accuracy.outputs.values())
    return max((error / limit for error, limit in pairs if error and limit), default=0.0)


def randomness_remedy(operators: Iterable[str]) -> str:
    remedy = "export the model without sampling, or with its noise as an input"
    return f"{', '.join(operators)} draws random values, so two runs differ; {remedy}"


def fall(metric: str | None, before: float, after: float) -> float:
    """How much worse a score got, as ``max_accuracy_drop`` counts it. For perplexity: its relative rise."""
    if is_perplexity(metric):
        return after / before - 1
    return after - before if lower_is_better(metric) else before - after


def before_fall(metric: str | None, score: float, fallen: float) -> float:
    """What a score was, before it got worse by this much."""
    if is_perplexity(metric):
        return score / (1 + fallen)
    return score - fallen if lower_is_better(metric) else score + fallen


def worsened(metric: str | None) -> str:
    """The verb for a score that got worse."""
    return "rose" if lower_is_better(metric) else "fell"


def comparable_scores(before: Accuracy, after: Accuracy) -> tuple[float, float] | None:
    """Two models' scores on the same data, if they are of one metric."""
    if before.score is None or after.score is None or before.metric != after.metric:
        return None
    # Two tokenizers cut the same text into different numbers of tokens.
    tokens = before.samples / max(after.samples, 1)
    return before.score**tokens if is_perplexity(after.metric) else before.score, after.score


def agreement_name(model_task: str | None) -> str:
    return _AGREEMENT_NAMES.get(model_task or "", "top-1 agreement")


def describe_task(accuracy: Accuracy) -> str | None:
    """What the outputs were read as, and on what grounds."""
    task = accuracy.model_task or (accuracy.inferred and "no task")
    return task and ", ".join(filter(None, [task, accuracy.inferred or accuracy.decode]))


def describe_accuracy(accuracy: Accuracy) -> str:
    """The figures on one line, for a log or an error."""
    figures = [
        template.format(value)
        for template, value in (
            (f"{agreement_name(accuracy.model_task)} {{:.1%}}", accuracy.agreement),
            ("cosine {:.4f}", accuracy.cosine),
            ("relative error {:.3f}", accuracy.relative_error),
        )
        if value is not None
    ]
    if accuracy.score is not None:
        against = "" if accuracy.reference_score is None else f" against {accuracy.reference_score:.4g}"
        figures.append(f"{words.metric(accuracy.metric)} {accuracy.score:.4g}{against}")
    if accuracy.box_score is not None:
        figures.append(f"box mAP {accuracy.box_score:.4g}")
    unit = "token" if is_perplexity(accuracy.metric) else "sample"
    samples = words.count(accuracy.samples, unit if accuracy.on_real_data else f"random {unit}")
    task = f"; read as {describe_task(accuracy)}" if accuracy.inferred else ""
    return f"{', '.join(figures) or 'no figures'} on {samples}{task}"
