"""A graph saved at full optimization holds operators for one kind of CPU and one runtime version."""

from __future__ import annotations

from airflow_edge_provider.records import DeviceInfo


def identity(device: DeviceInfo) -> dict[str, str]:
    runtime = device.runtimes.get("onnxruntime")
    return {
        "cpu": str(device.hardware.get("cpu")),
        "machine": str(device.hardware.get("machine")),
        "onnxruntime": str(runtime and runtime.version),
    }
