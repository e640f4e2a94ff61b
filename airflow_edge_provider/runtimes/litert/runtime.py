"""LiteRT: which delegate to use, and what its measurements mean."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from airflow_edge_provider.agent.drivers.litert.benchmark import LiteRTProcess, LiteRTSubject
from airflow_edge_provider.agent.protocol import MeasuredSubject
from airflow_edge_provider.errors import InputError, JobError, agent_errors, install_command, nearest
from airflow_edge_provider.jobs import Outcome
from airflow_edge_provider.records import (
    Artifact,
    DeviceInfo,
    ModelFacts,
    RunSettings,
    RuntimeInfo,
    Shapes,
    TensorSpec,
)
from airflow_edge_provider.runtimes.base import Reading, RunOptions, Runtime, Setup
from airflow_edge_provider.runtimes.litert import ai_hub
from airflow_edge_provider.runtimes.litert.layers import CPU, count_layers, read_placement, read_rows
from airflow_edge_provider.runtimes.litert.model import (
    file_dtypes,
    from_file,
    is_for_edge_tpu,
    read_facts,
    to_file,
)

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed

# Target -> compute unit. NNAPI may choose any processor, and an external delegate may drive any.
_UNITS = {"cpu": CPU, "gpu": "GPU", "npu": "NPU", "nnapi": "NNAPI", "external": "DELEGATE"}
# The options that benchmark_model has for its built-in delegates.
_OPTION_PATTERNS = {
    "cpu": r"use_xnnpack|xnnpack_\w+",
    "gpu": r"gpu_\w+|max_delegated_partitions|min_nodes_per_partition|require_full_delegation",
    "nnapi": r"\w*nnapi_\w+|max_delegated_partitions|min_nodes_per_partition|require_full_delegation",
}
# Most phones have four fast cores; a thread on a slow one holds the others up.
PHONE_THREADS = 4
# On a phone, each batch is a start of benchmark_model, in billed time.
PHONE_SAMPLES = 32
_NNAPI_DEPRECATED = (
    "this runs through NNAPI, which Android 15 deprecates; for the NPU, name its vendor's delegate in "
    'target_options, as in {"library": "libQnnTFLiteDelegate.so", "backend_type": "htp"} on a Snapdragon'
)


class LiteRT(Runtime):
    install_remedy = f"on a board: pip install ai-edge-litert; on the worker: {install_command('tflite')}"
    package = "ai_edge_litert"

    def read_model(self, path: Path) -> ModelFacts:
        return read_facts(path)

    def set_up(self, artifact: Artifact, options: RunOptions, device: DeviceInfo, shapes: Shapes) -> Setup:
        if self.installed(device).details.get("ai_hub"):
            return ai_hub.set_up(artifact, options, shapes, options.threads or PHONE_THREADS)
        on_phone = bool(self.installed(device).details.get("phone"))
        attached = self.installed(device).details.get("attached")  # its time is not billed
        target = (options.target or "cpu").lower()
        delegate, library, settings = _choose_delegate(target, options.target_options, on_phone)
        if is_for_edge_tpu(artifact.details) and not library:
            raise InputError(
                f"{artifact.model} was compiled for an Edge TPU, and runs only through its delegate",
                'with a Coral, give target external, and target_options {"library": "libedgetpu.so.1"}',
            )
        if on_phone:
            _check_phone_inputs(artifact)
        threads = options.threads or (PHONE_THREADS if on_phone else device.hardware.get("cores") or 1)
        warnings = [_NNAPI_DEPRECATED] if delegate == "nnapi" else []
        if delegate == "nnapi" and "nnapi_accelerator_name" not in settings:
            warnings.append(
                "NNAPI chooses its own processor; set nnapi_accelerator_name to be sure of an NPU"
            )
        signature: RunSettings = {}
        if signatures := artifact.details.get("signatures"):
            signature = {"signature": signatures[0]}
            warnings.append(
                f"only the signature {signatures[0]} was run, not {', '.join(signatures[1:])}; "
                "convert another on its own to measure it"
            )
        return Setup(
            args={
                **signature,
                "input_names": [spec.name for spec in artifact.input_specs],
                "output_names": [spec.name for spec in artifact.output_specs],
                "threads": threads,
                "delegate": delegate,
                "accelerated": delegate is not None,
                "library": library,
                "options": settings,
                "unit": _UNITS["nnapi" if delegate == "nnapi" else target],
            },
            settings={
                "target": target,
                "delegate": library or delegate or "xnnpack",
                "target_options": options.target_options,
                "threads": threads,
                "shapes": shapes,
                "scoring": "state_reset",
                **signature,
            },
            warnings=warnings,
            max_samples=PHONE_SAMPLES if on_phone and not attached else None,
        )

    def read_measurement(
        self, artifact: Artifact, setup: Setup, subject: MeasuredSubject, outcome: Outcome
    ) -> Reading:
        if "ai_hub" in outcome.value:
            return ai_hub.read_measurement(setup, subject, outcome)
        unit, raw = setup.args["unit"], subject["layers"] or {}
        delegation = cast(LiteRTProcess, subject["processes"][0]).get("delegation", {})
        placement = None
        if raw.get("runtime_info"):
            placement = read_placement(outcome.folder / raw["runtime_info"], unit)
        counts = count_layers(artifact, unit, placement, delegation)
        fallback = [layer.name for layer in placement or [] if unit != CPU and layer.compute_unit == CPU]
        warnings = []
        if raw and not raw.get("rows"):
            problem = raw.get("problem", "benchmark_model printed no table that can be read")
            warnings.append(f"no layer times: {problem}")
        if not counts:
            warnings.append("layers per compute unit are unknown; they need a recent benchmark_model")
        if any(
            process.get("summary") and process["summary"]["median"] is None
            for process in subject["processes"]
        ):
            warnings.append(
                "this benchmark_model prints no median, so latency_ms.median is the median of means"
            )
        details: dict[str, object] = {}
        if refusals := delegation.get("refusals"):
            details["delegate_refusals"] = refusals
            warnings.append(f"the delegate refused some layers: {'; '.join(refusals[:3])}")
        if run := outcome.value.get("device_farm"):
            details["device_farm"] = run
        return Reading(
            layers=read_rows(raw["rows"], unit) if raw.get("rows") else None,
            layers_by_compute_unit=counts,
            cpu_fallback_layers=fallback,
            device_state=outcome.value.get("phone", {}),
            details=details,
            warnings=warnings,
        )

    def takes_chunks(self, device: DeviceInfo) -> bool:
        details = self.installed(device).details
        return not (details.get("phone") or details.get("ai_hub"))

    def device_feeds(self, artifact: Artifact, batches: Iterable[Feed]) -> Iterable[Feed]:
        return to_file(batches, artifact.details, artifact.input_specs)

    def read_outputs(self, artifact: Artifact, setup: Setup, outcome: Outcome) -> Iterator[Feed]:
        feeds = (
            (_split(artifact, (outcome.folder / name).read_bytes()) for name in outcome.value["raw_outputs"])
            if "raw_outputs" in outcome.value
            else super().read_outputs(artifact, setup, outcome)
        )
        if "ai_hub" in outcome.value:
            ai_hub.check_placement(outcome.value["layers"], setup.args["unit"])
            feeds = (ai_hub.named(feed, artifact) for feed in feeds)
        return from_file(feeds, artifact.details, artifact.output_specs)

    def run_on_worker(
        self, artifact: Artifact, path: Path, batches: Iterable[Feed], libraries: Sequence[Path]
    ) -> Iterator[Feed]:
        from airflow_edge_provider.agent.drivers.litert.driver import Session

        subject = {
            "model": str(path),
            "threads": os.cpu_count() or 1,
            "input_names": [spec.name for spec in artifact.input_specs],
            "output_names": [spec.name for spec in artifact.output_specs],
        }
        with agent_errors():
            session = Session(cast(LiteRTSubject, subject))
            outputs = map(session.run, to_file(batches, artifact.details, artifact.input_specs))
            yield from from_file(outputs, artifact.details, artifact.output_specs)

    def targets(self, device: DeviceInfo) -> list[str]:
        details = self.installed(device).details
        if details.get("ai_hub"):
            return list(ai_hub.TARGETS)
        if not details.get("phone"):
            return ["cpu"]
        android = re.search(r"\d+", device.os or "")
        return ["cpu", "gpu", *(["nnapi"] if android and int(android[0]) < 15 else [])]

    def summarize(self, info: RuntimeInfo) -> str:
        if info.details.get("ai_hub") or (info.details.get("phone") and not info.details.get("attached")):
            return str(info.version)  # the service brings its own tools
        program = info.details.get("benchmark_model")
        return f"{info.version}, " + (
            f"layers from {program}" if program else "no benchmark_model for layer times"
        )


def _check_phone_inputs(artifact: Artifact) -> None:
    """Refuse the inputs that benchmark_model cannot be given, before a run is paid for."""
    specs = artifact.input_specs
    if strings := [spec.name for spec in specs if spec.dtype == "string"]:
        raise InputError(f"a phone cannot take the string input {strings[0]!r}", "tokenize beforehand")
    if [spec.shape for spec in specs] == [[]]:
        raise InputError(
            "a phone cannot run a model whose only input is a scalar",
            f"export the model with the shape [1] for {specs[0].name!r}",
        )


def _choose_delegate(
    target: str, options: dict[str, object], on_phone: bool
) -> tuple[str | None, str | None, dict[str, object]]:
    """The delegate (none is XNNPACK), its library if it is external, and its options."""
    if target not in _UNITS:
        raise InputError(f"LiteRT has no target {target!r}", nearest(target, _UNITS))
    settings = dict(options)
    library = settings.pop("library", None)
    if library and target not in ("cpu", "nnapi"):
        if bad := [key for key, value in settings.items() if re.search("[:;]", f"{key}{value}")]:
            raise InputError(
                f"the delegate option {bad[0]!r} holds ':' or ';'", "benchmark_model splits at those"
            )
        return "external", str(library), settings
    if target == "external" or (target != "cpu" and not on_phone):
        raise InputError(
            f"target {target} needs an external delegate on this device",
            'name it in target_options, as in {"library": "libedgetpu.so.1"}',
        )
    delegate = "nnapi" if target == "npu" else target
    for key in options:
        if not on_phone or not re.fullmatch(_OPTION_PATTERNS[delegate], key):
            raise InputError(
                f"target {target} has no option {key!r} here", "see the targets in docs/litert.md"
            )
    return None if delegate == "cpu" else delegate, None, settings


def _split(artifact: Artifact, content: bytes) -> Feed:
    """benchmark_model writes all outputs as one run of bytes."""
    import numpy as np

    specs = artifact.output_specs
    if any(spec.dtype == "string" for spec in specs):
        raise InputError(
            "string outputs cannot be read from a phone", "invoke this model on a board or locally"
        )
    dtypes = [np.dtype(file_dtypes(artifact.details).get(spec.name, spec.dtype)) for spec in specs]
    size = _dynamic_size(specs, [dtype.itemsize for dtype in dtypes], len(content))
    feed, offset = {}, 0
    for spec, dtype in zip(specs, dtypes, strict=True):
        shape = [fixed if isinstance(fixed, int) else size for fixed in spec.shape or []]
        feed[spec.name] = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
        offset += feed[spec.name].nbytes
    return feed


def _dynamic_size(specs: list[TensorSpec], item_bytes: list[int], total_bytes: int) -> int:
    """The one size of all dynamic dimensions at which the outputs take this many bytes."""
    known = [[size for size in spec.shape or [] if isinstance(size, int)] for spec in specs]
    unknown = [len(spec.shape or []) - len(sizes) for spec, sizes in zip(specs, known, strict=True)]
    units = [math.prod(sizes) * item for sizes, item in zip(known, item_bytes, strict=True)]
    scaling = sum(unit for unit, count in zip(units, unknown, strict=True) if count)
    left = total_bytes - (sum(units) - scaling)
    size = left // scaling if scaling else 0
    if max(unknown) > 1 or size < 0 or size * scaling != left:
        raise JobError(
            f"the phone returned {total_bytes} bytes, which do not tell the shapes of the model's outputs",
            "compile the model with fixed shapes",
        )
    return size
