"""ONNX Runtime, as the steps see it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_edge_provider.agent.drivers.onnxruntime.driver import NVIDIA, NodeTime, cpu_fallback
from airflow_edge_provider.agent.protocol import MeasuredSubject
from airflow_edge_provider.errors import InputError, agent_errors
from airflow_edge_provider.jobs import Outcome
from airflow_edge_provider.records import (
    Artifact,
    DeviceInfo,
    Layer,
    ModelFacts,
    RunSettings,
    RuntimeInfo,
    Shapes,
)
from airflow_edge_provider.runtimes.base import Diagnostic, Reading, RunOptions, Runtime, Setup
from airflow_edge_provider.runtimes.onnxruntime import plugins, targets
from airflow_edge_provider.runtimes.tensorrt import telemetry

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed


@dataclass(frozen=True, kw_only=True)
class _TracedReading(Reading):
    """With the profiler's rows, from which ``fallback_warnings`` are written again under new names."""

    rows: list[NodeTime]
    provider: str


class OnnxRuntime(Runtime):
    package = "onnxruntime"
    install_remedy = (
        "on the device: python3 -m pip install onnxruntime; or name a Python that has it in the "
        "connection's python extra"
    )

    def takes_chunks(self, device: DeviceInfo) -> bool:
        return True

    def read_model(self, path: Path) -> ModelFacts:
        from airflow_edge_provider.onnx_graph.graph import facts_of
        from airflow_edge_provider.runtimes.onnxruntime.ort_format import load_outline

        return facts_of(load_outline(path), path)

    def set_up(self, artifact: Artifact, options: RunOptions, device: DeviceInfo, shapes: Shapes) -> Setup:
        if not self.fits(artifact, device):
            words = "{cpu} ({machine}) with ONNX Runtime {onnxruntime}".format_map
            raise InputError(
                f"{artifact.model} was optimized at level all for {words(artifact.details['tied_to'])}; "
                f"{device.name} is {words(optimized_for(device))}",
                "optimize its source on this device, or at the level basic or extended",
            )
        installed = self.installed(device)
        available = installed.details["providers"]
        plugged = plugins.devices_of(installed)
        provider, preset = targets.choose(options.target, available, device.name, plugged)
        if "backend_type" in options.target_options:  # QNN takes either name for its backend, but not both
            preset.pop("backend_path", None)
        given = preset | options.target_options
        target = (options.target or "cpu").lower()
        plugin = targets.choose_plugin_device(provider, given, target, plugged, device.name)
        threads = options.threads or device.hardware["cores"]
        session, float32_as = targets.configure(
            provider,
            given,
            precision=artifact.precision,
            threads=threads,
            version=str(installed.version),
            available=available,
            plugin=plugin,
        )
        chosen = RunSettings(provider=provider, provider_options=session["provider_options"], threads=threads)
        named = RunSettings(plugin=plugin["package"], plugin_device=plugin["id"]) if plugin else RunSettings()
        lowered = artifact.precision == "fp32" and float32_as not in (None, "fp32")
        return Setup(
            args={**chosen, **session, "accelerated": provider != targets.CPU, "watch": provider in NVIDIA},
            settings={
                "target": options.target or "cpu",
                **chosen,
                **named,
                "float32_as": float32_as,
                "custom_ops": {},  # the subject lists its libraries here
            },
            warnings=[f"{provider} computes this fp32 model in {float32_as}"] if lowered else [],
        )

    def run_on_worker(
        self, artifact: Artifact, path: Path, batches: Iterable[Feed], libraries: Sequence[Path]
    ) -> Iterator[Feed]:
        from airflow_edge_provider.runtimes.onnxruntime.session import run_batches

        return run_batches(path, batches, libraries)

    def read_measurement(
        self, artifact: Artifact, setup: Setup, subject: MeasuredSubject, outcome: Outcome
    ) -> Reading:
        state, warnings = telemetry.device_state(outcome.value["telemetry"])
        rows = subject["layers"]
        if rows is None:
            return Reading(device_state=state, warnings=warnings)
        provider, options = setup.args["provider"], setup.args["provider_options"]
        with agent_errors(where=""):
            fallen, fallback_warnings = cpu_fallback(rows, provider)
        timed = provider.removesuffix(targets.SUFFIX) not in targets.ASYNCHRONOUS
        if not timed:
            warnings.append(f"no layer times: on {provider} the profiler times only the launch of a layer")
        units = {provider: setup.args["plugin"]["unit"]} if "plugin" in setup.args else {}
        layers = [
            Layer(
                name=row["name"],
                op_type=row["op_type"],
                compute_unit=units.get(row["provider"]) or targets.compute_unit(row["provider"], options),
                ms=row["ms"] if timed else None,
            )
            for row in rows
        ]
        return _TracedReading(
            rows=rows,
            provider=provider,
            layers=layers,
            cpu_fallback_layers=fallen,
            device_state=state,
            warnings=warnings,
            fallback_warnings=fallback_warnings,
        )

    def name_layers(self, reading: Reading, source: Callable[[], Path]) -> Reading:
        from airflow_edge_provider.runtimes.onnxruntime.layer_names import name_layers

        assert isinstance(reading, _TracedReading)
        named, names = name_layers(reading, source())
        rows = [row | {"name": names[row["name"]]} for row in reading.rows]
        return replace(named, fallback_warnings=cpu_fallback(rows, reading.provider)[1])

    def fits(self, artifact: Artifact, device: DeviceInfo) -> bool:
        return artifact.details.get("tied_to") in (None, optimized_for(device))

    def summarize(self, info: RuntimeInfo) -> str:
        names = [*info.details["providers"], *(found["provider"] for found in plugins.devices_of(info))]
        providers = ", ".join(name.removesuffix(targets.SUFFIX) for name in dict.fromkeys(names))
        return f"{info.version}; providers: {providers}"

    def targets(self, device: DeviceInfo) -> list[str]:
        installed = self.installed(device)
        return targets.offered(installed.details["providers"], plugins.devices_of(installed))

    def optional_parts(self, info: RuntimeInfo) -> list[Diagnostic]:
        onnx = info.details["onnx"]
        remedy = None if onnx else "only quantizing on the device needs it: python3 -m pip install onnx"
        return [Diagnostic("onnx", bool(onnx), onnx or "not found", remedy), *plugins.diagnostics(info)]


def optimized_for(device: DeviceInfo) -> dict[str, str]:
    """A graph saved at full optimization holds operators for one kind of CPU and one runtime version."""
    runtime = device.runtimes.get("onnxruntime")
    return {
        "cpu": str(device.hardware.get("cpu")),
        "machine": str(device.hardware.get("machine")),
        "onnxruntime": str(runtime and runtime.version),
    }
