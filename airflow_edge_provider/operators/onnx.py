"""Export, optimize and quantize ONNX models."""

from __future__ import annotations

from airflow_edge_provider.operators.base import DeviceOperator, SourceOperator
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.optimize import OptimizeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep


class ExportOnnxOperator(SourceOperator):
    """Export a model to ONNX and check every output against the source. Returns an ``artifact`` record."""

    step_class = ExportStep


class OptimizeOnnxOperator(DeviceOperator):
    """Fold constants, fuse and remove nodes, and check every output. Returns an ``artifact`` record."""

    step_class = OptimizeStep


class OrtQuantizeOperator(DeviceOperator):
    """Quantize with ONNX Runtime and check the accuracy on ``device``. Returns an ``artifact`` record.

    The task fails as ``rejected`` where the model misses the gate. An unchanged model comes from the cache.
    """

    step_class = QuantizeStep
