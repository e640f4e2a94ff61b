"""Quantize an ONNX model to INT8."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_edge_provider.operators.accuracy import AccuracyOperator
from airflow_edge_provider.operators.base import DeviceOperator
from airflow_edge_provider.operators.data import DATA_TEMPLATES, DataOperator


class OrtQuantizeOperator(DeviceOperator, AccuracyOperator, DataOperator):
    """Quantize with ONNX Runtime and check the accuracy on ``device``. Returns an ``artifact`` record.

    The task fails as ``rejected`` where the model misses the gate. An unchanged model comes from the cache.

    It also takes the limits of ``AccuracyOperator``.

    :param model: An FP32 ONNX model: an upstream task's output, a path or URL, or a record id.
    :param calibration: Typical inputs. Without any data, random inputs are used and the result is unverified.
    :param validation: Inputs for the gate, optionally with labels. Default: half of ``calibration``.
    :param recipe: ``auto`` searches on the worker; ``static``, ``dynamic`` and ``tensorrt`` apply one recipe.
        ``int4`` gives dense layers 4-bit weights, but for those that the gate needs in float.
    :param per_channel: One weight scale per output channel.
    :param reduce_range: 7-bit weights, which x86 without VNNI needs. Default: on, except for ``tensorrt``
        and ``int16``.
    :param calibration_method: ``minmax`` (the default), ``percentile`` or ``mse``.
    :param activations: ``int8`` or ``int16``. By default ``auto`` tries ``int16`` where nothing else passes.
    :param tune_dense: Fit dense layers to the calibration data. Default: for ``int4`` and ``int16``, and as
        ``auto`` needs.
    :param exclude_nodes: Names of nodes to keep in float.
    :param shapes: Sizes for inputs with dynamic dimensions, for random data.
    :param time_budget_s: When a search starts no further candidate.
    :param batch_axes: The axis that counts samples, or ``None``, by input or output name. Default: inferred.
    :param custom_ops: Libraries of custom operators that the model needs, as paths or URLs.
    """

    template_fields: Sequence[str] = (
        *DeviceOperator.template_fields,
        *DATA_TEMPLATES,
        "model",
        "calibration",
        "validation",
        "recipe",
        "shapes",
        "custom_ops",
    )
    step_class = "steps.quantize.step:QuantizeStep"

    def __init__(
        self,
        *,
        model: Any,
        calibration: Any = None,
        validation: Any = None,
        recipe: str = "auto",
        per_channel: bool = True,
        reduce_range: bool | None = None,
        calibration_method: str | None = None,
        activations: str | None = None,
        tune_dense: bool | None = None,
        exclude_nodes: Sequence[str] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        time_budget_s: float = 240,
        batch_axes: Mapping[str, int | None] | None = None,
        custom_ops: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.calibration = calibration
        self.validation = validation
        self.recipe = recipe
        self.per_channel = per_channel
        self.reduce_range = reduce_range
        self.calibration_method = calibration_method
        self.activations = activations
        self.tune_dense = tune_dense
        self.exclude_nodes = exclude_nodes
        self.shapes = shapes
        self.batch_axes = batch_axes
        self.custom_ops = custom_ops
        self.time_budget_s = time_budget_s
