"""Convert an ONNX model to TFLite."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_edge_provider.operators.accuracy import AccuracyOperator
from airflow_edge_provider.operators.data import DATA_TEMPLATES, DataOperator


class TfliteCompileOperator(AccuracyOperator, DataOperator):
    """Convert an ONNX model on the worker, and check it in LiteRT. Returns an ``artifact`` record.

    It also takes the limits of ``AccuracyOperator``.

    :param model: An upstream task's output, a path or URL, or a record id.
    :param precision: ``fp16``, ``fp32`` or ``int8``. Inputs and outputs stay float32.
    :param calibration: Samples that set the ranges for ``int8``.
    :param validation: Samples for the accuracy check. Default: from ``calibration``, or else random.
    :param shapes: Sizes for dynamic inputs. Default: those of the data, at batch 1.
    :param python: The interpreter of an environment with onnx2tf. Default: one made on first use.
    :param time_budget_s: When the search for ``int8`` layers to keep in float starts no further candidate.
    :param batch_axes: The axis that counts samples, or ``None``, by input or output name. Default: inferred.
    """

    template_fields: Sequence[str] = (
        *AccuracyOperator.template_fields,
        *DATA_TEMPLATES,
        "model",
        "precision",
        "calibration",
        "validation",
        "shapes",
        "python",
    )
    step_class = "steps.tflite.step:TfliteStep"

    def __init__(
        self,
        *,
        model: Any,
        precision: str = "fp16",
        calibration: Any = None,
        validation: Any = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        python: str | None = None,
        time_budget_s: float = 600,
        batch_axes: Mapping[str, int | None] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.precision = precision
        self.calibration = calibration
        self.validation = validation
        self.shapes = shapes
        self.python = python
        self.time_budget_s = time_budget_s
        self.batch_axes = batch_axes
