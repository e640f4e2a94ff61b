"""From ``target`` to one of the execution providers that a device really has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from airflow_edge_provider.agent.drivers.onnxruntime.driver import (
    CPU,
    CUDA,
    NVIDIA,
    TENSORRT,
    XNNPACK,
    SessionOptions,
)
from airflow_edge_provider.agent.drivers.onnxruntime.plugins import PluginDevice
from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.runtimes.onnxruntime import plugins

SUFFIX = "ExecutionProvider"
_QNN = f"QNN{SUFFIX}"
_AZURE = f"Azure{SUFFIX}"  # in every wheel; it calls web services, and runs no layer itself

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

# Their nodes return once the work is queued, and nothing makes them wait for it.
ASYNCHRONOUS = ("NvTensorRTRTX", "MIGraphX", "ROCM", "Dml", "WebGpu", "CANN")

BuildTarget = Literal["cpu", "qnn", "tensorrt"]
_BUILD_TARGETS: dict[str, BuildTarget] = {
    **{name.lower(): "cpu" for name in (*PRESETS, *_UNITS, "CoreML", "OpenVINO")},
    "npu": "qnn",
    "qnn": "qnn",
    "tensorrt": "tensorrt",
    "nvtensorrtrtx": "tensorrt",
}


def build_target(target: str) -> BuildTarget | None:
    """The form of INT8 that a preset or a provider takes. ``None`` for a name that is not known."""
    return _BUILD_TARGETS.get(target.lower().removesuffix(SUFFIX.lower()))


def choose(
    target: str | None, built_in: Sequence[str], device: str, plugged: Sequence[PluginDevice] = ()
) -> tuple[str, dict[str, object]]:
    """The provider and its default options. Never another than the one asked for.

    A plug-in lists its processors, so a preset passes over one that lacks the preset's unit.
    """
    wanted = (target or "cpu").lower()
    unit = wanted.removeprefix("i").upper()
    fitting = [found["provider"] for found in plugged if wanted not in PRESETS or found["unit"] == unit]
    short = {name.removesuffix(SUFFIX).lower(): name for name in (*built_in, *fitting)}
    for name, options in PRESETS.get(wanted, [(wanted.removesuffix(SUFFIX.lower()), {})]):
        if name.lower() in short:
            return short[name.lower()], dict(options)
    if wanted in ("gpu", "npu") and fitting:
        return fitting[0], {}
    listed = [*built_in, *(f"{found['provider']} on {found['id']}" for found in plugged)]
    has = f"{device} has {', '.join(listed)}"
    install = "install an ONNX Runtime build or a plug-in with"
    if wanted in PRESETS:
        needs = ", ".join(name + SUFFIX for name, _ in PRESETS[wanted])
        cause = f"target {target!r} needs one of {needs}; {has}"
        raise InputError(cause, f"{install} one of them there, and its driver; or use target cpu")
    names = [*PRESETS, *built_in, *fitting]
    raise InputError(
        f"execution provider {target!r} is not available: {has}",
        f"{install} it there (edgebench doctor lists plug-ins), or {nearest(str(target), names)}",
    )


def offered(built_in: Sequence[str], plugged: Sequence[PluginDevice]) -> list[str]:
    """The presets that a device can serve, and by name each provider that none of them would use."""
    presets = {}
    for preset in ("cpu", "gpu", "npu"):
        with suppress(InputError):
            presets[preset], _ = choose(preset, built_in, "", plugged)
    others = [name for name in built_in if name not in (*presets.values(), _AZURE)]
    # The preset cpu never means a plug-in.
    others += [
        found["provider"]
        for found in plugged
        if found["unit"] == "CPU" or found["provider"] not in presets.values()
    ]
    return [*presets, *dict.fromkeys(name.removesuffix(SUFFIX).lower() for name in others)]


def choose_plugin_device(
    provider: str, options: dict[str, object], target: str, plugged: Sequence[PluginDevice], device: str
) -> PluginDevice | None:
    """The processor that the options or the preset name. None for a provider that is built in."""
    own = [found for found in plugged if found["provider"] == provider]
    if not own:
        return None
    if provider == _QNN:  # its backend decides, and on Linux it lists no more than the NPU
        unit = compute_unit(provider, options)
        return (plugins.find(own, unit) or own[0]) | {"unit": unit}
    usual = "CPU" if provider == plugins.OPENVINO else target.upper() if target in PRESETS else own[0]["id"]
    wanted = str(options.get("device_type", usual.removeprefix("I"))).upper()
    if found := plugins.find(own, wanted):
        return found
    raise InputError(
        f"{provider} finds no {wanted} on {device}, only {', '.join(found['id'] for found in own)}",
        "name one of those in device_type, or install the missing one's driver",
    )


def configure(
    provider: str,
    options: dict[str, object],
    *,
    precision: str,
    threads: int,
    version: str,
    available: Sequence[str],
    plugin: PluginDevice | None = None,
) -> tuple[SessionOptions, str | None]:
    """Add the options that keep a provider to the precision and the threads. The given ones win.

    Also returns what the model's float32 layers compute in, where that is known.
    """
    session = _session(options)
    float32_as = "fp32" if provider in (CPU, XNNPACK) else None
    if provider == XNNPACK:
        session = _session({"intra_op_num_threads": str(threads)} | options)
    elif provider in NVIDIA:
        session, float32_as = _without_tf32(provider, options, version, available), _nvidia_precision(options)
        if provider == TENSORRT and precision == "int8":  # without it, TensorRT refuses Q/DQ nodes
            session["provider_options"] = {"trt_int8_enable": "1", **session["provider_options"]}
    elif provider == _QNN:
        float32_as = "fp16" if compute_unit(provider, options) == "NPU" else None
        if plugin and "backend_type" not in options:  # unlike the built-in provider, it may have no default
            session = _session({"backend_path": "libQnnHtp.so"} | options)
    elif provider == plugins.OPENVINO:
        options, float32_as = (
            plugins.configure_openvino(plugin, options, precision, threads)
            if plugin
            else _configure_built_in_openvino(options, precision)
        )
        session = _session(options)
    if plugin:
        session["plugin"] = plugin
    return session, float32_as


def _session(options: Mapping[str, object]) -> SessionOptions:
    return SessionOptions(provider_options=dict(options), fallbacks={}, environment={})


def _without_tf32(
    provider: str, options: dict[str, object], version: str, available: Sequence[str]
) -> SessionOptions:
    """From Ampere on, NVIDIA's libraries round float32 to TF32's 10 bits unless they are told not to."""
    has_option = tuple(map(int, version.split(".")[:2])) >= (1, 18)
    exact: dict[str, object] = {"use_tf32": "0"} if has_option else {}
    session = _session(exact | options if provider == CUDA else options)
    if provider != CUDA and CUDA in available:
        session["fallbacks"] = {CUDA: exact | {key: options[key] for key in options.keys() & {"device_id"}}}
    if not _is_on(options.get("use_tf32")) and (provider == TENSORRT or not has_option):
        session["environment"] = {"NVIDIA_TF32_OVERRIDE": "0"}
    return session


def _nvidia_precision(options: dict[str, object]) -> str:
    """The lowest that the options allow for float32 layers."""
    for lower in ("int8", "fp16", "bf16"):
        if _is_on(options.get(f"trt_{lower}_enable")):
            return lower
    return "tf32" if _is_on(options.get("use_tf32")) else "fp32"


def _configure_built_in_openvino(
    options: dict[str, object], precision: str
) -> tuple[dict[str, object], str | None]:
    """Its GPU and NPU compute in FP16 by default. The GPU can be kept to FP32."""
    device, _, suffix = str(options.get("device_type", "")).partition("_")  # GPU_FP16 is the old form
    if device.startswith("GPU") and not suffix and precision == "fp32":
        options = {"precision": "FP32"} | options
    default = "FP16" if device.startswith(("GPU", "NPU")) else ""
    float32_as = str(options.get("precision", suffix or default)).lower()
    return options, float32_as if float32_as in ("fp32", "fp16") else None


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true")


def compute_unit(provider: str, options: dict[str, object]) -> str:
    """CPU, GPU or NPU; or the provider's own name where it does not tell which unit it used."""
    name = provider.removesuffix(SUFFIX)
    if name == "OpenVINO" and (kind := str(options.get("device_type", "CPU"))[:3]) in ("CPU", "GPU", "NPU"):
        return kind
    if name == "QNN":
        backend = f"{options.get('backend_path', '')}{options.get('backend_type', '')}".lower()
        return "GPU" if "gpu" in backend else "CPU" if "cpu" in backend else "NPU"
    return _UNITS.get(name, name.upper())
