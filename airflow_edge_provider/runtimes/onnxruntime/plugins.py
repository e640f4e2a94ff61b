"""Plug-in execution providers: which of a plug-in's processors to use, and the options that it heeds."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from pydantic import JsonValue, TypeAdapter, ValidationError

from airflow_edge_provider.agent.drivers.onnxruntime.plugins import Plugin, PluginDevice
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import RuntimeInfo
from airflow_edge_provider.runtimes.base import Diagnostic

OPENVINO = "OpenVINOExecutionProvider"
_PRECISION = "INFERENCE_PRECISION_HINT"
# OpenVINO's name for a precision -> ours.
_PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}
# Options of the built-in provider that the plug-in takes without heeding them -> what replaces each.
_IGNORED = {
    "num_of_threads": "INFERENCE_NUM_THREADS",
    "num_streams": "NUM_STREAMS",
    "cache_dir": "CACHE_DIR",
    "model_priority": "MODEL_PRIORITY",
}


def _installed(info: RuntimeInfo) -> Mapping[str, Plugin]:
    return info.details.get("plugins", {})


def devices_of(info: RuntimeInfo) -> list[PluginDevice]:
    """Where ONNX Runtime has the same provider built in, that one is used."""
    found = (device for plugin in _installed(info).values() for device in plugin["devices"])
    return [device for device in found if device["provider"] not in info.details["providers"]]


def find(devices: Sequence[PluginDevice], wanted: str) -> PluginDevice | None:
    """By its id or its unit. OpenVINO calls its only GPU both ``GPU`` and ``GPU.0``."""
    return next(
        (found for found in devices if wanted in (found["id"], f"{found['id']}.0", found["unit"])), None
    )


def diagnostics(info: RuntimeInfo) -> list[Diagnostic]:
    rows = []
    for package, plugin in _installed(info).items():
        devices = plugin["devices"]
        if problem := plugin.get("problem"):
            rows.append(Diagnostic(package, False, problem, "upgrade it, and onnxruntime to 1.23 or later"))
        elif devices:
            rows.append(
                Diagnostic(package, True, f"{plugin['version']}; on {', '.join(d['id'] for d in devices)}")
            )
        else:
            remedy = (
                "a plug-in serves only its maker's processors; for a GPU or an NPU, "
                "install the driver, and let the login's user open its file in /dev"
            )
            rows.append(
                Diagnostic(package, False, f"{plugin['version']} finds no hardware to run on", remedy)
            )
    return rows


def configure_openvino(
    device: PluginDevice, given: Mapping[str, object], precision: str, threads: int
) -> tuple[dict[str, object], str | None]:
    """The provider's options, and what float32 layers then compute in.

    The plug-in reads all its settings from ``load_config``, and left alone it picks the lowest precision.
    """
    options = {key: value for key, value in given.items() if key != "device_type"}
    unit = device["unit"]
    for key in sorted(options.keys() & _IGNORED):
        example = json.dumps({unit: {_IGNORED[key]: str(options[key])}})
        raise InputError(f"the OpenVINO plug-in ignores the option {key}", f"give load_config={example}")
    config = _load_config(options.pop("load_config", {}))
    properties = config[unit] = config.get(unit, {}) | config.pop(device["id"], {})
    if asked := str(options.pop("precision", "")).lower():
        if asked not in _PRECISIONS.values():
            raise InputError(f"the OpenVINO plug-in has no precision {asked!r}", "use FP32, FP16 or BF16")
        properties.setdefault(_PRECISION, asked.replace("fp", "f"))
    if unit == "CPU":
        properties.setdefault("INFERENCE_NUM_THREADS", str(threads))
    if unit != "NPU":
        properties.setdefault(_PRECISION, "f32" if unit == "CPU" or precision == "fp32" else "f16")
    computed = "fp16" if unit == "NPU" else _PRECISIONS.get(str(properties[_PRECISION]).lower())
    # It takes a hint that the processor lacks, and then either emulates that precision or ignores it.
    known = computed == "fp32" or unit == "NPU" or str(computed).upper() in device["capabilities"]
    return options | {"load_config": json.dumps(config, sort_keys=True)}, computed if known else None


def _load_config(value: object) -> dict[str, dict[str, JsonValue]]:
    adapter = TypeAdapter(dict[str, dict[str, JsonValue]])
    try:
        return adapter.validate_json(value) if isinstance(value, str) else adapter.validate_python(value)
    except ValidationError:
        remedy = 'give properties by device, as in {"CPU": {"NUM_STREAMS": "1"}}'
        raise InputError("the option load_config is not valid", remedy) from None
