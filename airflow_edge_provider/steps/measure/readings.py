"""From what the agent measured of one subject to its figures and its profile."""

from __future__ import annotations

import json
import logging
import statistics
from dataclasses import replace
from typing import Literal, TypedDict

from airflow_edge_provider.agent.protocol import Energy, MeasuredSubject, Measurement, Process
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import EdgebenchError
from airflow_edge_provider.jobs import JobResult, Outcome
from airflow_edge_provider.records import Generation, Latency, Profile, Sustained
from airflow_edge_provider.runtimes.base import Reading
from airflow_edge_provider.runtimes.tensorrt import telemetry
from airflow_edge_provider.steps.builds import source_of
from airflow_edge_provider.steps.measure.subjects import Subject
from airflow_edge_provider.timing import latency, sustained
from airflow_edge_provider.timing import layers as layer_analysis

log = logging.getLogger(__name__)

_MAX_NAMED_LAYERS = 50  # the record stays small; the full table is a file


class Figures(TypedDict):
    """What a profile and a sweep's point both hold."""

    latency_ms: Latency
    samples_per_s: float | None
    peak_memory_mb: float | None
    model_memory_mb: float | None
    energy_mj: float | None
    energy_sensor: str | None
    generation: Generation | None


def _across(
    processes: list[Process], key: Literal["load_ms", "first_ms", "peak_memory_mb", "model_memory_mb"]
) -> float | None:
    values = [value for process in processes if (value := process.get(key)) is not None]
    return statistics.median(values) if values else None


def read_extras(work: Workspace, subject: Subject, measured: MeasuredSubject, outcome: Outcome) -> Reading:
    """Layers and telemetry. What cannot be read is left out with a warning, and the timings stand."""
    runtime, artifact = subject.runtime, subject.artifact
    no_layers = measured | {"layers": None}
    no_telemetry = replace(outcome, value=outcome.value | {"telemetry": {}})
    attempts = [
        (measured, outcome, ""),
        (no_layers, outcome, "the layers"),
        (measured, no_telemetry, "the GPU telemetry"),
        (no_layers, no_telemetry, "the layers and the GPU telemetry"),
    ]
    cause = ""
    for raw, part, lost in attempts:
        try:
            reading = runtime.read_measurement(artifact, subject.setup, raw, part)
        except EdgebenchError:  # a verdict on the measurement, such as an accelerator that took no layer
            raise
        except Exception as error:
            log.warning("part of the measurement cannot be read", exc_info=not cause)
            cause = cause or f"{type(error).__name__}: {error}"[:300]
        else:
            return _with_own_names(work, subject, _warned(reading, lost, cause) if lost else reading)
    return _warned(Reading(), "all but the timings", cause)


def _warned(reading: Reading, lost: str, cause: str) -> Reading:
    return replace(reading, warnings=[*reading.warnings, f"{lost} could not be read: {cause}"])


def _with_own_names(work: Workspace, subject: Subject, reading: Reading) -> Reading:
    if not reading.layers:
        return reading
    try:
        return subject.runtime.name_layers(
            reading, lambda: work.path(source_of(work, subject.artifact).files["model"])
        )
    except Exception as error:
        log.warning("the layers keep the runtime's names", exc_info=True)
        return _warned(reading, "the model's own names for its layers", str(error).partition("\n")[0])


def renumbered(baseline: Reading, candidate: Reading) -> Reading:
    """The baseline's layers under the names that they have in the candidate."""
    names = layer_analysis.renumbered(baseline.layer_digests, candidate.layer_digests)
    layers = baseline.layers and [
        layer.model_copy(update={"name": names.get(layer.name, layer.name)}) for layer in baseline.layers
    ]
    fallen = [names.get(name, name) for name in baseline.cpu_fallback_layers]
    return replace(baseline, layers=layers, cpu_fallback_layers=fallen)


def _gpu_uuid(processes: list[Process]) -> str | None:
    uuid = processes[0].get("gpu_uuid")
    return str(uuid) if uuid else None


def sustained_of(measurement: Measurement, duration_s: float, rate_hz: float | None) -> Sustained:
    run, uuid = measurement["sustained"], _gpu_uuid(measurement["subjects"][-1]["processes"])
    ends_s = [window["end_s"] for window in run["windows"]]
    gpu = telemetry.states_over_time(run.get("telemetry", {}), ends_s, uuid)
    return sustained.summarize(run, duration_s, rate_hz, gpu)


def _watts(energy: Energy, processes: list[Process]) -> float | None:
    if "telemetry" not in energy:
        return energy.get("watts")
    watts = dict(telemetry.device_state(energy["telemetry"], _gpu_uuid(processes))[0]).get("power_w")
    return watts if isinstance(watts, float) else None


def _stays_in_package(subject: Subject, reading: Reading) -> bool:
    """Any other accelerator than the integrated GPU may be a card or a stick, with a supply of its own."""
    if not subject.setup.args.get("accelerated") or subject.setup.settings.get("target") == "igpu":
        return True
    return {layer.compute_unit for layer in reading.layers or []} == {"CPU"}


def figures_of(subject: Subject, measured: MeasuredSubject, reading: Reading) -> Figures:
    processes, energy = measured["processes"], measured.get("energy", {})
    latency_ms, watts = latency.summarize(processes), _watts(energy, processes)
    if energy.get("package_only") and not _stays_in_package(subject, reading):
        watts = None
    return Figures(
        latency_ms=latency_ms,
        samples_per_s=subject.samples * 1000 / latency_ms.median if subject.samples else None,
        peak_memory_mb=_across(processes, "peak_memory_mb") or reading.peak_memory_mb,
        model_memory_mb=_across(processes, "model_memory_mb"),
        energy_mj=watts * energy["run_ms"] if watts else None,
        energy_sensor=energy["sensor"] if watts else None,
        generation=reading.generation,
    )


def raw_samples(processes: list[Process]) -> dict[str, object]:
    keys = ("blocks", "summary", "load_ms", "first_ms", *({"phases"} & {*processes[0]} if processes else ()))
    return {"processes": [{key: process.get(key) for key in keys} for process in processes]}


def add_profile(
    work: Workspace,
    subject: Subject,
    measured: MeasuredSubject,
    reading: Reading,
    measurement: Measurement,
    result: JobResult,
) -> Profile:
    processes = measured["processes"]
    figures = figures_of(subject, measured, reading)
    median_ms = figures["latency_ms"].median
    layers = reading.layers and layer_analysis.within(reading.layers, median_ms)
    files = {
        "samples": work.add_text(json.dumps(raw_samples(processes)), "samples.json"),
        "log": work.add_file(result.log, "job.log"),
        "inputs": subject.inputs,
    }
    if layers is not None:
        files["layers"] = work.add_text(json.dumps([layer.model_dump() for layer in layers]), "layers.json")
    state = measurement["state"]
    return work.add(
        Profile,
        **subject.record_fields(
            [*measurement["warnings"], *measured.get("warnings", []), *reading.all_warnings]
        ),
        **figures,
        files=files,
        fps=1000 / median_ms,
        real_time_factor=median_ms / 1000 / subject.audio_s if subject.audio_s else None,
        load_ms=_across(processes, "load_ms") or reading.load_ms,
        first_inference_ms=_across(processes, "first_ms"),
        slowest_layers=layers and layer_analysis.slowest(layers),
        layers_by_compute_unit=reading.layers_by_compute_unit
        or (layer_analysis.count_by_unit(layers) if layers else None),
        cpu_fallback_layers=reading.cpu_fallback_layers[:_MAX_NAMED_LAYERS],
        runs=latency.count_runs(processes),
        processes=len(processes),
        device_state={**state["before"], "after": state["after"], **reading.device_state},
        details=reading.details,
    )
