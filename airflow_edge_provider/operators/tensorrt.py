"""Build a TensorRT engine on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_edge_provider.operators.accuracy import AccuracyOperator
from airflow_edge_provider.operators.base import DeviceOperator
from airflow_edge_provider.operators.data import DATA_TEMPLATES, DataOperator


class TrtexecCompileOperator(DeviceOperator, AccuracyOperator, DataOperator):
    """Build an engine with trtexec, on the device that will run it. Returns an ``artifact`` record.

    It also takes the limits of ``AccuracyOperator``.

    :param model: The ONNX model: an upstream task's output, a path or URL, or a record id.
    :param precision: ``fp16``, ``fp32`` or ``int8``.
    :param calibration: Samples for INT8 scales; without ``validation``, also for the check.
    :param calibration_cache: A TensorRT calibration cache with the INT8 scales. Not for TensorRT 11.
    :param validation: Samples for the check against the ONNX model. Default: from ``calibration``, or random.
    :param shapes: For each dynamic input, one shape or ``{"min": ..., "opt": ..., "max": ...}``.
    :param workspace_mb: Most scratch memory for one layer, in MiB.
    :param dla_core: Build for this DLA core of a Jetson.
    :param gpu_fallback: Run layers that the DLA lacks on the GPU.
    :param plugins: Plugin libraries, built for the device, as paths on the worker or URLs.
    :param tensorrt_version: Which install to use, such as ``"10.3"``.
    :param trtexec_args: Further flags for the build, such as ``["--builderOptimizationLevel=4"]``.
    :param batch_axes: The axis that counts samples, or ``None``, by input or output name. Default: inferred.
    """

    template_fields: Sequence[str] = (
        *DeviceOperator.template_fields,
        *DATA_TEMPLATES,
        "model",
        "precision",
        "calibration",
        "calibration_cache",
        "validation",
        "shapes",
        "plugins",
        "tensorrt_version",
        "trtexec_args",
    )
    step_class = "steps.tensorrt.step:TensorrtStep"

    def __init__(
        self,
        *,
        model: Any,
        precision: str = "fp16",
        calibration: Any = None,
        calibration_cache: Any = None,
        validation: Any = None,
        shapes: Mapping[str, Any] | None = None,
        workspace_mb: int | None = None,
        dla_core: int | None = None,
        gpu_fallback: bool = True,
        plugins: Sequence[Any] | None = None,
        tensorrt_version: str | None = None,
        trtexec_args: Sequence[str] | None = None,
        batch_axes: Mapping[str, int | None] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.precision = precision
        self.calibration = calibration
        self.calibration_cache = calibration_cache
        self.validation = validation
        self.shapes = shapes
        self.workspace_mb = workspace_mb
        self.dla_core = dla_core
        self.gpu_fallback = gpu_fallback
        self.plugins = plugins
        self.tensorrt_version = tensorrt_version
        self.trtexec_args = trtexec_args
        self.batch_axes = batch_axes
