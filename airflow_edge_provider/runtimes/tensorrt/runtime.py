"""TensorRT engines, as the profile, invoke and compare steps see them."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from airflow_edge_provider.agent.drivers.tensorrt.driver import OUTPUTS, EngineProcess
from airflow_edge_provider.agent.protocol import MeasuredSubject
from airflow_edge_provider.data.axes import hints_for
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.jobs import Outcome
from airflow_edge_provider.records import Artifact, DeviceInfo, ModelFacts, RunSettings, RuntimeInfo, Shapes
from airflow_edge_provider.runtimes.base import Reading, RunOptions, Runtime, Setup
from airflow_edge_provider.runtimes.tensorrt import commands, layers, telemetry
from airflow_edge_provider.runtimes.tensorrt.installs import (
    Version,
    choose,
    installs_of,
    target_of,
)
from airflow_edge_provider.runtimes.tensorrt.shapes import check_in_range, largest_batch, ranges_of

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed

PLUGIN_FOLDER = "plugins"
# A profile's details, and the key of each in the driver's processes.
_DETAILS = {
    "gpu_compute_ms": "compute_ms",
    "host_to_device_ms": "h2d_ms",
    "device_to_host_ms": "d2h_ms",
    "enqueue_ms": "enqueue_ms",
    "gpu_memory_mb": "gpu_memory_mb",
    "throughput_qps": "qps",
}
TIMING_MODES: RunSettings = {"data_transfers": True, "spin_wait": True, "cuda_graph": False}


class Tensorrt(Runtime):
    install_remedy = (
        "install trtexec (on a Jetson: sudo apt install nvidia-jetpack; pip's tensorrt lacks it), "
        "or set the connection's trtexec_path"
    )

    def read_model(self, path: Path) -> ModelFacts:
        # The format is private to TensorRT, so only the device can tell whether this is an engine.
        return ModelFacts(precision="unknown", input_specs=[], output_specs=[])

    def default_shapes(self, artifact: Artifact) -> Shapes:
        """The shapes that the engine was tuned for."""
        return {name: span.opt for name, span in ranges_of(artifact).items()}

    def set_up(self, artifact: Artifact, options: RunOptions, device: DeviceInfo, shapes: Shapes) -> Setup:
        self.installed(device)
        install = choose(device, options.tensorrt_version, artifact)
        built = artifact.build.get("options", {})
        dla_core = built.get("dla_core")
        target = "gpu" if dla_core is None else "dla"
        if options.target not in (None, target):
            raise InputError(
                f"target is {options.target!r}, but this engine was built for the {target.upper()}",
                "leave target out; dla_core chooses the DLA when the engine is built",
            )
        ranges = ranges_of(artifact)
        check_in_range(ranges, shapes)
        flags = commands.run_flags(install.version, dla_core, built.get("trtexec_args", []))
        warnings = []
        if target_of(artifact) is None:
            flags += [commands.shapes_flag(options.shapes)] if options.shapes else []
            warnings.append("the engine was built elsewhere: its inputs are trtexec's own random values")
        streams = options.streams or 1
        parts = [part.name for part in artifact.files["model"].parts]
        return Setup(
            args={
                "trtexec": install.path,
                "version": install.target.version,
                "flags": flags,
                "plugins": [
                    [commands.plugin_flag(install.version), name]
                    for name in parts
                    if name.startswith(f"{PLUGIN_FOLDER}/")
                ],
                "streams_flag": commands.streams_flag(install.version, streams) if streams > 1 else None,
                "raw_outputs": install.version >= (8, 6),
            },
            settings={
                "target": target,
                "tensorrt_version": install.target.version,
                "streams": streams,
                **TIMING_MODES,
            },
            warnings=warnings,
            max_batch=largest_batch(ranges, hints_for(artifact, options.batch_axes).axes),
        )

    def write_inputs(self, artifact: Artifact, setup: Setup, batches: Iterable[Feed], path: Path) -> None:
        from airflow_edge_provider.runtimes.tensorrt.tensors import write_inputs

        write_inputs(path, batches, artifact.input_specs, ranges_of(artifact), _version(setup))

    def read_outputs(self, artifact: Artifact, setup: Setup, outcome: Outcome) -> Iterator[Feed]:
        from airflow_edge_provider.runtimes.tensorrt.tensors import read_outputs

        return read_outputs(outcome.folder / OUTPUTS, artifact.output_specs, _version(setup))

    def read_measurement(
        self, artifact: Artifact, setup: Setup, subject: MeasuredSubject, outcome: Outcome
    ) -> Reading:
        processes = cast(list[EngineProcess], subject["processes"])
        state, warnings = telemetry.device_state(outcome.value["telemetry"], processes[0]["gpu_uuid"])
        details: dict[str, object] = {}
        for name, key in _DETAILS.items():
            known: list[Any] = [value for process in processes if (value := process.get(key)) is not None]
            details[name] = statistics.median(known) if known else None
        warnings += dict.fromkeys(process["warning"] for process in processes if "warning" in process)
        table = units = None
        if raw := subject["layers"]:
            on_gpu = target_of(artifact) is not None and setup.settings["target"] == "gpu"
            default_unit = "GPU" if on_gpu else None
            placed = layers.placed_layers(layers.parse_layer_info(raw["info"]), default_unit)
            table = layers.timed_layers(layers.parse_profile(raw["profile"]), placed, default_unit)
            units = layers.count_units(placed or table) or None
            if any(layer.compute_unit == "DLA" for layer in table):
                warnings.append("a DLA layer covers many nodes, and its time can show in the copy after it")
        return Reading(
            layers=table, layers_by_compute_unit=units, device_state=state, details=details, warnings=warnings
        )

    def fits(self, artifact: Artifact, device: DeviceInfo) -> bool:
        built = target_of(artifact)
        if built is None:
            return True
        installed = any(install.target == built for install in installs_of(device))
        return installed and not artifact.details.get("needs_rebuild")

    def targets(self, device: DeviceInfo) -> list[str]:
        return ["gpu"]

    def summarize(self, info: RuntimeInfo) -> str:
        installs = ", ".join(f"{found['version']} at {found['path']}" for found in info.details["installs"])
        return f"{installs} on {info.details['gpu']}" if info.details.get("gpu") else installs


def _version(setup: Setup) -> Version:
    return tuple(map(int, setup.args["version"].split(".")))
