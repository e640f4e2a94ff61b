"""From ``target`` to one of the execution providers that a device really has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_edge_provider.errors import InputError, nearest

SUFFIX = "ExecutionProvider"
CPU = f"CPU{SUFFIX}"

# In order of preference. Each setting keeps the work on the unit that was asked for, at the model's
# own precision where the unit has it.
PRESETS: dict[str, list[tuple[str, dict[str, str]]]] = {
    "cpu": [("CPU", {})],
    "gpu": [
        ("CUDA", {"cudnn_conv_algo_search": "HEURISTIC"}),
        ("MIGraphX", {}),
        ("ROCM", {}),
        ("Dml", {}),
        ("CoreML", {"MLComputeUnits": "CPUAndGPU", "ModelFormat": "MLProgram"}),
        ("OpenVINO", {"device_type": "GPU"}),
        ("QNN", {"backend_path": "libQnnGpu.so"}),
        ("WebGpu", {}),
    ],
    "igpu": [
        ("OpenVINO", {"device_type": "GPU.0"}),
        ("QNN", {"backend_path": "libQnnGpu.so"}),
        ("CoreML", {"MLComputeUnits": "CPUAndGPU", "ModelFormat": "MLProgram"}),
    ],
    "npu": [
        ("QNN", {"backend_path": "libQnnHtp.so", "htp_performance_mode": "sustained_high_performance"}),
        ("OpenVINO", {"device_type": "NPU"}),
        ("VitisAI", {}),
        ("CoreML", {"MLComputeUnits": "CPUAndNeuralEngine", "ModelFormat": "MLProgram"}),
        ("VSINPU", {}),
        ("Rknpu", {}),
        ("CANN", {}),
    ],
}

_UNITS = {
    **dict.fromkeys(["CPU", "Xnnpack", "Dnnl", "ACL", "ArmNN"], "CPU"),
    **dict.fromkeys(["CUDA", "Tensorrt", "NvTensorRTRTX", "MIGraphX", "ROCM", "Dml", "WebGpu"], "GPU"),
    **dict.fromkeys(["VitisAI", "VSINPU", "Rknpu", "CANN"], "NPU"),
}


def choose(target: str | None, available: Sequence[str], device: str) -> tuple[str, dict[str, Any]]:
    """The provider and its default options. Never another than the one asked for."""
    wanted = (target or "cpu").lower()
    short = {name.removesuffix(SUFFIX).lower(): name for name in available}
    for name, options in PRESETS.get(wanted, [(wanted.removesuffix(SUFFIX.lower()), {})]):
        if name.lower() in short:
            return short[name.lower()], dict(options)
    has = f"{device} has {', '.join(available)}"
    if wanted in PRESETS:
        needs = ", ".join(name + SUFFIX for name, _ in PRESETS[wanted])
        cause = f"target {target!r} needs one of {needs}; {has}"
        raise InputError(cause, "install an ONNX Runtime build with one of them there, or use target cpu")
    raise InputError(
        f"execution provider {target!r} is not available: {has}",
        f"install an ONNX Runtime build with it there, or {nearest(str(target), [*PRESETS, *available])}",
    )


def compute_unit(provider: str, options: dict[str, Any]) -> str:
    """CPU, GPU or NPU; or the provider's own name where it does not tell which unit it used."""
    name = provider.removesuffix(SUFFIX)
    if name == "OpenVINO" and (kind := str(options.get("device_type", "CPU"))[:3]) in ("CPU", "GPU", "NPU"):
        return kind
    if name == "QNN":
        backend = f"{options.get('backend_path', '')}{options.get('backend_type', '')}".lower()
        return "GPU" if "gpu" in backend else "CPU" if "cpu" in backend else "NPU"
    return _UNITS.get(name, name.upper())
