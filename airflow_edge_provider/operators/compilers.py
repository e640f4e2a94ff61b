"""Build a model for TensorRT, LiteRT or ONNX Runtime GenAI."""

from __future__ import annotations

from airflow_edge_provider.operators.base import DeviceOperator, SourceOperator, StepOperator
from airflow_edge_provider.steps.genai.step import GenaiStep
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from airflow_edge_provider.steps.tflite.step import TfliteStep


class TrtexecCompileOperator(DeviceOperator):
    """Build an engine with trtexec, on the device that will run it. Returns an ``artifact`` record."""

    step_class = TensorrtStep


class TfliteCompileOperator(StepOperator):
    """Convert an ONNX model on the worker, and check it in LiteRT. Returns an ``artifact`` record."""

    step_class = TfliteStep


class GenaiCompileOperator(SourceOperator):
    """Build a language model on the worker, and check INT4 against FP32. Returns an ``artifact`` record."""

    step_class = GenaiStep
