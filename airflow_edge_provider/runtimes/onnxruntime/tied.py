"""A graph saved at full optimization holds operators for one kind of CPU and one runtime version."""

from __future__ import annotations

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact, DeviceInfo


def identity(device: DeviceInfo) -> dict[str, str]:
    runtime = device.runtimes.get("onnxruntime")
    return {
        "cpu": str(device.hardware.get("cpu")),
        "machine": str(device.hardware.get("machine")),
        "onnxruntime": str(runtime and runtime.version),
    }


def fits(artifact: Artifact, device: DeviceInfo) -> bool:
    return artifact.details.get("tied_to") in (None, identity(device))


def require_fit(artifact: Artifact, device: DeviceInfo) -> None:
    if not fits(artifact, device):
        words = "{cpu} ({machine}) with ONNX Runtime {onnxruntime}"
        raise InputError(
            f"{artifact.model} was optimized at level all for {words.format(**artifact.details['tied_to'])}; "
            f"{device.name} is {words.format(**identity(device))}",
            "optimize its source on this device, or at the level basic or extended",
        )
