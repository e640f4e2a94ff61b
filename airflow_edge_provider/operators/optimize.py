"""Optimize an ONNX graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_edge_provider.operators.base import DeviceOperator
from airflow_edge_provider.operators.data import DATA_TEMPLATES, DataOperator


class OptimizeOnnxOperator(DeviceOperator, DataOperator):
    """Fold constants, fuse and remove nodes, and check every output. Returns an ``artifact`` record.

    :param model: An upstream task's output, a path or URL, or a record id.
    :param level: ``basic`` gives standard ONNX and ``extended`` a graph for ONNX Runtime on any CPU; both
        run on the worker. ``all`` runs on ``device``, and its result runs only on such a device.
    :param inputs: Samples for the check. Default: random data.
    :param shapes: Sizes for inputs with dynamic dimensions.
    :param tolerance: Allowed difference, absolute plus relative. Default: 0.001, or 0.02 for float16.
    :param batch_axes: The axis that counts samples, or ``None``, by input or output name. Default: inferred.
    :param custom_ops: Libraries of custom operators that the model needs, as paths or URLs.
    """

    template_fields: Sequence[str] = (
        *DeviceOperator.template_fields,
        *DATA_TEMPLATES,
        "model",
        "inputs",
        "shapes",
        "custom_ops",
    )
    step_class = "steps.optimize:OptimizeStep"

    def __init__(
        self,
        *,
        model: Any,
        level: str = "basic",
        inputs: Any = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        tolerance: float | None = None,
        batch_axes: Mapping[str, int | None] | None = None,
        custom_ops: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.level = level
        self.inputs = inputs
        self.shapes = shapes
        self.batch_axes = batch_axes
        self.custom_ops = custom_ops
        self.tolerance = tolerance
