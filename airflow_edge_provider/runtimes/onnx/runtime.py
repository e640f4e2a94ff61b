"""ONNX Runtime, as the steps see it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from airflow_edge_provider.agent.onnxruntime_driver import cpu_fallback
from airflow_edge_provider.agent.task import WorkError
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.jobs import Outcome
from airflow_edge_provider.records import Artifact, DeviceInfo, Layer, RuntimeInfo, Shapes
from airflow_edge_provider.runtimes.base import ModelFacts, Reading, RunOptions, Runtime, Setup
from airflow_edge_provider.runtimes.onnx import targets, tied


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    title = "ONNX Runtime"
    format = "onnx"
    file_name = "model.onnx"
    install_remedy = (
        "on the device: python3 -m pip install onnxruntime; or name a Python that has it in the "
        "connection's python extra"
    )

    def read_model(self, path: Path) -> ModelFacts:
        from airflow_edge_provider.runtimes.onnx.graph import read_facts

        return read_facts(path)

    def set_up(self, artifact: Artifact, options: RunOptions, device: DeviceInfo, shapes: Shapes) -> Setup:
        self.refuse(options, "streams", "tensorrt_version")
        tied.require_fit(artifact, device)
        available = self.installed(device).details["providers"]
        provider, preset = targets.choose(options.target, available, device.name)
        chosen = {
            "provider": provider,
            "provider_options": preset | options.target_options,
            "threads": options.threads or device.hardware["cores"],
        }
        return Setup(
            args={**chosen, "accelerated": provider != targets.CPU},
            settings={"target": options.target or "cpu", **chosen},
        )

    def read_measurement(
        self, artifact: Artifact, setup: Setup, subject: dict[str, Any], outcome: Outcome
    ) -> Reading:
        rows = subject["layers"]
        if rows is None:
            return Reading()
        provider, options = setup.args["provider"], setup.args["provider_options"]
        try:
            fallen, warnings = cpu_fallback(rows, provider)
        except WorkError as error:
            raise InputError(error.problem["cause"], error.problem["remedy"]) from error
        layers = [
            Layer(
                name=row["name"],
                op_type=row["op_type"],
                compute_unit=targets.compute_unit(row["provider"], options),
                ms=row["ms"],
            )
            for row in rows
        ]
        return Reading(layers=layers, cpu_fallback_layers=fallen, warnings=warnings)

    def fits(self, artifact: Artifact, device: DeviceInfo) -> bool:
        return tied.fits(artifact, device)

    def summarize(self, info: RuntimeInfo) -> str:
        providers = ", ".join(name.removesuffix(targets.SUFFIX) for name in info.details["providers"])
        return f"{info.version}; providers: {providers}"


RUNTIME = OnnxRuntime()
