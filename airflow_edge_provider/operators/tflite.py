"""Convert an ONNX model to TFLite."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from airflow_edge_provider.operators.base import StepOperator


class TfliteCompileOperator(StepOperator):
    """Convert an ONNX model on the worker, and check it in LiteRT. Returns an ``artifact`` record.

    :param model: An upstream task's output, a path or URL, or a record id.
    :param precision: ``fp16``, ``fp32`` or ``int8``. Inputs and outputs stay float32.
    :param calibration: Samples that set the ranges for ``int8``.
    :param validation: Samples for the accuracy check. Default: from ``calibration``, or else random.
    :param shapes: Sizes for dynamic inputs. Default: those of the data, at batch 1.
    :param python: The interpreter of an environment with onnx2tf. Default: one made on first use.
    :param min_agreement: Lowest share of samples whose top class equals the ONNX model's.
    :param min_cosine: Lowest mean cosine similarity of an output.
    :param max_relative_error: Highest relative error of an output. Default: follows ``min_cosine``.
    :param max_accuracy_drop: Largest fall in real accuracy, where there are labels or a metric.
    :param metric: ``function(outputs, labels)``, or its ``package.module:function``; higher is better.
    """

    template_fields: Sequence[str] = (
        *StepOperator.template_fields,
        "model",
        "precision",
        "calibration",
        "validation",
        "shapes",
        "python",
    )
    step_class = "compile_tflite:TfliteStep"

    def __init__(
        self,
        *,
        model: Any,
        precision: str = "fp16",
        calibration: Any = None,
        validation: Any = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        python: str | None = None,
        min_agreement: float = 0.9,
        min_cosine: float = 0.99,
        max_relative_error: float | None = None,
        max_accuracy_drop: float = 0.02,
        metric: str | Callable[..., float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.precision = precision
        self.calibration = calibration
        self.validation = validation
        self.shapes = shapes
        self.python = python
        self.min_agreement = min_agreement
        self.min_cosine = min_cosine
        self.max_relative_error = max_relative_error
        self.max_accuracy_drop = max_accuracy_drop
        self.metric = metric
