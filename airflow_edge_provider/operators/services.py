"""Build and measure TFLite models on AWS Device Farm and Qualcomm AI Hub."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_edge_provider.devices.ai_hub.address import HubAddress
from airflow_edge_provider.devices.device_farm.phone import Phone
from airflow_edge_provider.operators.base import RemoteOperator
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.tflite.ai_hub import AiHubCompileStep

if TYPE_CHECKING:
    from airflow_edge_provider.devices.address import Written


class _ServiceOperator(RemoteOperator):
    """Its ``options_class`` holds the settings of a kind of device."""

    def address(self) -> Written:
        return self.parsed(self.options_class).model_dump()


class DeviceFarmProfileOperator(_ServiceOperator):
    """Profile a ``.tflite`` model on a phone, in your own AWS account. Returns a ``profile`` record.

    ``timeout_s`` caps the billed time, at ten minutes by default. ``lock_timeout_s`` caps the wait for a
    handset, which is free.
    """

    step_class, options_class = ProfileStep, Phone


class AiHubProfileOperator(_ServiceOperator):
    """Profile a ``.tflite`` model on one of AI Hub's devices. Returns a ``profile`` record.

    The model and its data are uploaded to Qualcomm. ``target`` is ``npu`` by default.
    """

    step_class, options_class = ProfileStep, HubAddress


class AiHubCompileOperator(_ServiceOperator):
    """Compile an ONNX model to TFLite on AI Hub, and check it on the worker. Returns an ``artifact`` record.

    The model and its data are uploaded to Qualcomm. ``lock_timeout_s`` caps the wait in AI Hub's queue.
    """

    step_class, options_class = AiHubCompileStep, HubAddress
