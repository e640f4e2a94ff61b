"""From a model and a precision to what trtexec needs for it: a graph, and for INT8 its scales."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from airflow_edge_provider.data.files import read_text
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact, Blob, Message, is_quantized
from airflow_edge_provider.runtimes.tensorrt import calibration
from airflow_edge_provider.runtimes.tensorrt.commands import strongly_typed
from airflow_edge_provider.runtimes.tensorrt.installs import CURRENT_PARSER, Target, Version
from airflow_edge_provider.steps.quantize.step import QuantizeStep, quantize_on_worker
from airflow_edge_provider.steps.tensorrt.options import TensorrtOptions

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset

log = logging.getLogger(__name__)

# By compute capability. On these GPUs TensorRT only warns, and computes in a wider type.
_WITHOUT_INT8 = {"5.0", "5.2", "5.3", "6.0", "6.2"}
_WITHOUT_FP16 = {"5.0", "5.2", "6.1"}


@dataclass(frozen=True)
class Prepared:
    model: Artifact  # the source, or its Q/DQ form
    cache: Blob | None = None
    converter: str | None = None  # what turns the graph into FP16, where a flag cannot
    warnings: list[Message | str] = field(default_factory=list)
    held_out: list[int] | None = None  # samples of the calibration data that did not shape the scales
    unseen: list[int] | None = None  # those of the validation data, where some did
    checkable: bool = True  # False where the only sample shaped them
    rewrites: list[str] = field(default_factory=list)  # of the graph, for an old parser


def check_precision(step: TensorrtOptions, source: Artifact) -> None:
    """The refusals that need no device."""
    quantized = source.precision == "int8"
    if step.precision == "int8" and is_quantized(source.precision) and not quantized:
        bits = source.precision.removeprefix("int")
        raise InputError(
            f"{source.model} has {bits}-bit weights, but precision is int8", "give the FP32 model"
        )
    if step.precision != "int8":
        if step.calibration_cache:
            raise InputError(
                f"calibration_cache is given, but precision is {step.precision}", "set precision to int8"
            )
        if quantized or (source.precision, step.precision) == ("fp16", "fp32"):
            raise InputError(
                f"{source.model} is an {source.precision.upper()} model, but precision is {step.precision}",
                f"set precision to {source.precision}, or give the FP32 model",
            )
    elif not (quantized or step.calibration or step.calibration_cache):
        raise InputError(
            "INT8 needs scales, and without them trtexec builds an engine whose outputs mean nothing",
            "give calibration data, a calibration_cache, or a Q/DQ model",
        )
    elif quantized and step.calibration_cache:
        raise InputError(
            f"{source.model} has its own Q/DQ scales, so TensorRT would ignore calibration_cache",
            "leave calibration_cache out, or give the FP32 model",
        )


def prepare(work: Workspace, step: TensorrtOptions, source: Artifact, target: Target) -> Prepared:
    gpu = f"{target.gpu or 'the GPU'} (compute capability {target.compute_capability})"
    if step.precision == "int8" and target.compute_capability in _WITHOUT_INT8:
        raise InputError(f"{gpu} has no INT8, so the engine would not compute in it", "set precision to fp16")
    prepared = _in_precision(work, step, source, target.release)
    if step.precision == "fp16" and target.compute_capability in _WITHOUT_FP16:
        prepared.warnings.append(f"{gpu} has no fast FP16, so expect the engine to compute in FP32")
    if target.release >= CURRENT_PARSER:
        return prepared
    from airflow_edge_provider.runtimes.tensorrt.lowering import needed_rewrites

    return replace(
        prepared, rewrites=needed_rewrites(work.path(prepared.model.files["model"]), target.release)
    )


def _in_precision(work: Workspace, step: TensorrtOptions, source: Artifact, version: Version) -> Prepared:
    if step.precision != "int8":
        if step.precision == "fp16" and source.precision == "fp32" and strongly_typed(version):
            import onnxruntime

            return Prepared(source, converter=f"onnxruntime {onnxruntime.__version__}")
        if is_quantized(source.precision) and strongly_typed(version):
            warning = (
                f"precision has no effect on an {source.precision} model in TensorRT {version[0]}: "
                "the engine computes in the model's own float type"
            )
            return Prepared(source, warnings=[warning])
        return Prepared(source)
    # Before 11 the DLA takes no Q/DQ layer: all of them would fall back to the GPU.
    needs_cache = step.dla_core is not None and not strongly_typed(version)
    if source.precision == "int8":
        from airflow_edge_provider.runtimes.tensorrt.graphs import check_quantized

        if needs_cache:
            raise InputError(
                "the DLA does not run Q/DQ models",
                "give the FP32 model with calibration data or a calibration_cache",
            )
        check_quantized(work.path(source.files["model"]), source.model)
        if step.calibration:
            log.info("calibration only checks the engine: %s has its own scales", source.model)
        return Prepared(source)
    unreadable = bool(step.calibration_cache and step.calibration and strongly_typed(version))
    if step.calibration_cache and not unreadable:
        if step.calibration:
            log.info("calibration only checks the engine: calibration_cache holds the scales")
        return _from_cache(work, step.calibration_cache, source, version)
    from airflow_edge_provider.steps.quantize.data import load_data

    quantize = QuantizeStep.of(
        model=source,
        recipe="tensorrt",
        calibration=step.calibration,
        validation=step.validation,
        **step.gate,
        **step.data_options(),
    )
    data = load_data(work, quantize, source)
    prepared = Prepared(source, held_out=data.held_out, unseen=data.unseen, checkable=data.verified)
    if needs_cache:
        cache = _calibrated(work, data.calibration, source, version)
        return replace(prepared, cache=cache, warnings=[*data.warnings])
    quantized = quantize_on_worker(work, source, quantize)
    warnings: list[Message | str] = [*quantized.coded_warnings]
    if unreadable:
        warnings.append(f"TensorRT {version[0]} reads no calibration cache: the scales come from calibration")
    return replace(prepared, model=quantized, warnings=warnings)


def graph_file(work: Workspace, prepared: Prepared, version: Version) -> Blob:
    """The ONNX file that goes to the device."""
    from airflow_edge_provider.onnx_graph.graph import load_graph
    from airflow_edge_provider.runtimes.tensorrt.graphs import write_half
    from airflow_edge_provider.runtimes.tensorrt.lowering import write_lowered

    blob = prepared.model.files["model"]
    if not (prepared.converter or prepared.rewrites):
        load_graph(work.path(blob))  # refuses an .ort file, which only ONNX Runtime reads
        return blob
    path, external_weights = work.folder() / "model.onnx", len(blob.parts) > 1
    if prepared.rewrites:
        log.info("rewriting the graph for TensorRT %d.%d: %s", *version[:2], ", ".join(prepared.rewrites))
        write_lowered(work.path(blob), path, version, external_weights)
    else:
        log.info("converting the graph to FP16, as TensorRT 11 has no flag for it")
        write_half(work.path(blob), path, external_weights)
    return work.add_file(path, path.name, [file.name for file in path.parent.iterdir() if file != path])


def _from_cache(work: Workspace, location: str, source: Artifact, version: Version) -> Prepared:
    from airflow_edge_provider.runtimes.tensorrt.graphs import model_tensors

    if strongly_typed(version):
        raise InputError(
            f"TensorRT {version[0]} cannot read a calibration cache; it takes INT8 only from Q/DQ nodes",
            "give calibration data instead, or a Q/DQ model; or pick an older install with tensorrt_version",
        )
    path = work.localize(location)
    if path.is_dir():
        raise InputError(f"{path.name} is a folder", "give the calibration cache file itself")
    cache = calibration.parse_cache(read_text(path, path.name), path.name)
    warnings = calibration.check_cache(cache, model_tensors(work.path(source.files["model"])), path.name)
    return Prepared(source, _cache_file(work, cache.scales, version), warnings=[*warnings])


def _calibrated(work: Workspace, samples: Dataset, source: Artifact, version: Version) -> Blob:
    from airflow_edge_provider.runtimes.tensorrt.graphs import activation_scales

    key = cache_key("tensorrt scales", 1, source.sha256, samples.sha256)
    scales = work.recall(key)
    if scales is None:
        log.info("calibrating for the DLA on %d samples", len(samples))
        with worker_lock():
            scales = activation_scales(work.path(source.files["model"]), samples.batches(1))
        work.remember(key, scales)
    return _cache_file(work, scales, version)


def _cache_file(work: Workspace, scales: dict[str, float], version: Version) -> Blob:
    return work.add_text(calibration.format_cache(dict(sorted(scales.items())), version), "calibration.cache")
