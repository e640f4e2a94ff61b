"""Asks Qualcomm's compiler which nodes of a model its NPU would run. It needs no NPU, and runs nothing."""

from __future__ import annotations

from typing import Any, Sequence

from .driver import load_error, register_custom_ops

PACKAGE = "onnxruntime_qnn"
# The NPU of Snapdragon 8 Gen 2, the first with 16-bit matrix products.
HTP_ARCH, _SOC_MODEL = 73, 43


def assign_nodes(model: str, custom_ops: Sequence[str]) -> list[dict[str, Any]]:
    """The model's parts: whether each is on the NPU, and its nodes as a name and an operator."""
    import onnxruntime
    import onnxruntime_qnn

    provider = onnxruntime_qnn.get_ep_name()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what matters is raised
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    register_custom_ops(options, custom_ops)
    settings = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "htp_arch": str(HTP_ARCH),
        "soc_model": str(_SOC_MODEL),
    }
    try:
        onnxruntime.register_execution_provider_library(provider, onnxruntime_qnn.get_library_path())
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
        options.add_provider_for_devices(devices[:1], settings)
        # With the fallback, a model that fails to compile would be loaded on the CPU alone.
        session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
    except Exception as error:  # its exceptions share no narrower base class
        raise load_error(str(error), onnxruntime.__version__) from error
    return [
        {
            "on_npu": part.ep_name == provider,
            "nodes": [[node.name, node.op_type] for node in part.get_nodes()],
        }
        for part in session.get_provider_graph_assignment_info()
    ]
