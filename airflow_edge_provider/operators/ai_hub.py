"""Compile and measure TFLite models on Qualcomm AI Hub."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.devices.ai_hub.address import HubAddress
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.operators.base import RemoteOperator
from airflow_edge_provider.operators.profile import ProfileOperator
from airflow_edge_provider.operators.tflite import TfliteCompileOperator
from airflow_edge_provider.validation import validated

if TYPE_CHECKING:
    from airflow_edge_provider.devices.address import Written


class AiHubOperator(RemoteOperator):
    """The arguments of every operator that uses AI Hub. The model and its data are uploaded to Qualcomm.

    :param ai_hub: The device's exact name: see ``edgebench list-devices --ai-hub``.
    :param ai_hub_os: The version of its OS. Default: the oldest that the device has.
    :param ai_hub_conn_id: A connection whose password is the token. Default: the client's configuration file.
    """

    def __init__(
        self, *, ai_hub: str, ai_hub_os: str | None = None, ai_hub_conn_id: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.ai_hub = ai_hub
        self.ai_hub_os = ai_hub_os
        self.ai_hub_conn_id = ai_hub_conn_id

    def address(self) -> Written:
        if getattr(self, "device", "local") != "local":
            raise InputError("device does not apply to AI Hub", "leave it out, or use ProfileOperator")
        return validated(
            HubAddress, {key: getattr(self, key) for key in HubAddress.model_fields}
        ).model_dump()


class AiHubProfileOperator(AiHubOperator, ProfileOperator):
    """Profile a ``.tflite`` model on one of AI Hub's devices. Returns a ``profile`` record.

    It takes the arguments of ``ProfileOperator``, except ``device``. ``target`` is ``npu`` by default.
    """

    template_fields: Sequence[str] = (*ProfileOperator.template_fields, *HubAddress.model_fields)


class AiHubCompileOperator(AiHubOperator, TfliteCompileOperator):
    """Compile an ONNX model to TFLite on AI Hub, and check it on the worker. Returns an ``artifact`` record.

    It takes the arguments of ``TfliteCompileOperator``, except those of the local converter.

    :param ai_hub_options: Further flags for the compile job, such as ``"--quantize_io"``.
    :param ai_hub_quantize_options: Flags for the quantize job of ``int8``.
    :param lock_timeout_s: How long the jobs may wait in AI Hub's queue. Default: two hours.
    """

    template_fields: Sequence[str] = (
        *TfliteCompileOperator.template_fields,
        *HubAddress.model_fields,
        "ai_hub_options",
        "ai_hub_quantize_options",
    )
    step_class = "steps.tflite.ai_hub:AiHubCompileStep"

    def __init__(
        self,
        *,
        ai_hub_options: str | None = None,
        ai_hub_quantize_options: str | None = None,
        lock_timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.ai_hub_options = ai_hub_options
        self.ai_hub_quantize_options = ai_hub_quantize_options
        self.lock_timeout_s = lock_timeout_s
