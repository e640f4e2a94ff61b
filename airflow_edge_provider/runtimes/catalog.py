"""What the steps, the fleet and the commands know about each runtime. Importing this imports none.

Classes are named as ``package.module:Class``. To add a runtime, add its entry to ``RUNTIMES``.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Literal

from airflow_edge_provider.errors import InputError, nearest


@dataclass(frozen=True)
class ModelFormat:
    name: str  # stored as Artifact.format
    suffixes: tuple[str, ...] = ()
    main_file: str | None = None  # for a model that is a folder: the file that marks it

    @property
    def file_name(self) -> str:
        """In the store."""
        return self.main_file or f"model{self.suffixes[0]}"


@dataclass(frozen=True)
class BuildStep:
    """A step that turns a model into what a runtime runs."""

    name: str  # stored as Artifact.build["step"]
    step: str
    operator: str
    place: Literal["worker", "device", "either"]  # with "either", a fleet's build_on chooses
    tied_by: Mapping[str, str] = field(default_factory=dict)  # option values that tie it to its device
    from_source: bool = False  # it takes a fleet model's source itself, and not its export to ONNX
    fixed: Mapping[str, str] = field(default_factory=dict)  # option values that select the precision
    only_with: str | None = None  # without this option, a fleet runs the exported model itself
    shape_ranges: bool = False  # whether its shapes may have min, opt and max
    rebuild_step: str | None = None  # builds a baseline again from the files that were stored with it
    compile_help: str | None = None  # makes it the command "edgebench compile NAME"
    hosted: BuildStep | None = None  # the same build by a service, named after its kind of device


@dataclass(frozen=True)
class RuntimeEntry:
    name: str  # in a fleet file, and in DeviceInfo.runtimes
    title: str
    formats: tuple[ModelFormat, ...]
    precisions: Mapping[str, BuildStep | None]  # None runs the exported model itself
    default_variants: tuple[str, ...]  # a variant that names no precision has the first
    runtime_class: str
    driver: str  # the package with its driver.py, which devices get as the agent's drivers/NAME
    # Where outputs are not arrays: a module that can plan and record an invocation, and compare two.
    check: str | None = None

    @property
    def builds(self) -> dict[str, BuildStep]:
        own = list(filter(None, self.precisions.values()))
        return {build.name: build for build in (*own, *(build.hosted for build in own)) if build}


ONNX = ModelFormat("onnx", (".onnx", ".ort"))
GENAI = ModelFormat("genai", main_file="genai_config.json")

OPTIMIZE = BuildStep(
    name="optimize",
    step="airflow_edge_provider.steps.optimize:OptimizeStep",
    operator="airflow_edge_provider.operators:OptimizeOnnxOperator",
    place="either",
    tied_by={"level": "all"},
    only_with="level",
)
QUANTIZE = BuildStep(
    name="quantize",
    step="airflow_edge_provider.steps.quantize.step:QuantizeStep",
    operator="airflow_edge_provider.operators:OrtQuantizeOperator",
    place="either",
)
_ENGINE = BuildStep(
    name="tensorrt",
    step="airflow_edge_provider.steps.tensorrt.step:TensorrtStep",
    operator="airflow_edge_provider.operators:TrtexecCompileOperator",
    place="device",
    shape_ranges=True,
    rebuild_step="airflow_edge_provider.steps.tensorrt.step:TensorrtRebuildStep",
    compile_help="Build a TensorRT engine on a device.",
)
_TFLITE = BuildStep(
    name="tflite",
    step="airflow_edge_provider.steps.tflite.step:TfliteStep",
    operator="airflow_edge_provider.operators:TfliteCompileOperator",
    place="worker",
    compile_help="Convert an ONNX model to TFLite, on this machine or on Qualcomm AI Hub.",
    hosted=BuildStep(
        name="ai_hub",
        step="airflow_edge_provider.steps.tflite.ai_hub:AiHubCompileStep",
        operator="airflow_edge_provider.operators:AiHubCompileOperator",
        place="worker",
    ),
)
_GENAI = BuildStep(
    name="genai",
    step="airflow_edge_provider.steps.genai.step:GenaiStep",
    operator="airflow_edge_provider.operators:GenaiCompileOperator",
    place="worker",
    from_source=True,
    compile_help="Build a language model for ONNX Runtime GenAI on this machine.",
)
# Stands in for a build where a variant's file was made by other tools. No record names it.
READY = BuildStep(
    name="ready",
    step="airflow_edge_provider.steps.ready:ReadyStep",
    operator="airflow_edge_provider.operators.ready:ReadyFileOperator",
    place="worker",
)
READY_FORMATS = ("onnx", "tflite")  # those that the worker can also run as a reference

# A format's first runtime here is its default, and checks its files.
RUNTIMES = {
    entry.name: entry
    for entry in (
        RuntimeEntry(
            name="onnxruntime",
            title="ONNX Runtime",
            formats=(ONNX,),
            precisions={
                "fp32": OPTIMIZE,
                "int8": QUANTIZE,
                "int4": replace(QUANTIZE, fixed={"recipe": "int4"}),
            },
            default_variants=("fp32", "int8"),
            runtime_class="airflow_edge_provider.runtimes.onnxruntime.runtime:OnnxRuntime",
            driver="airflow_edge_provider.agent.drivers.onnxruntime",
        ),
        RuntimeEntry(
            name="tensorrt",
            title="TensorRT",
            formats=(ModelFormat("tensorrt", (".engine", ".plan", ".trt")),),
            precisions=dict.fromkeys(("fp32", "fp16", "int8"), _ENGINE),
            default_variants=("fp16",),
            runtime_class="airflow_edge_provider.runtimes.tensorrt.runtime:Tensorrt",
            driver="airflow_edge_provider.agent.drivers.tensorrt",
        ),
        RuntimeEntry(
            name="litert",
            title="LiteRT",
            formats=(ModelFormat("tflite", (".tflite",)),),
            precisions=dict.fromkeys(("fp32", "fp16", "int8"), _TFLITE),
            default_variants=("fp16",),
            runtime_class="airflow_edge_provider.runtimes.litert.runtime:LiteRT",
            driver="airflow_edge_provider.agent.drivers.litert",
        ),
        RuntimeEntry(
            name="genai",
            title="ONNX Runtime GenAI",
            formats=(GENAI,),
            precisions=dict.fromkeys(("fp32", "int4"), _GENAI),
            default_variants=("int4",),
            runtime_class="airflow_edge_provider.runtimes.genai.runtime:Genai",
            driver="airflow_edge_provider.agent.drivers.genai",
            check="airflow_edge_provider.steps.genai.check",
        ),
    )
}


def formats() -> dict[str, ModelFormat]:
    return {found.name: found for entry in RUNTIMES.values() for found in entry.formats}


def builds() -> dict[str, BuildStep]:
    return {name: build for entry in RUNTIMES.values() for name, build in entry.builds.items()}


def format_of(file_name: str) -> str:
    """The format that a file's name promises. Anything unknown is read as ONNX, which then checks it."""
    path = PurePath(file_name)
    for found in formats().values():
        if path.suffix.lower() in found.suffixes or path.name == found.main_file:
            return found.name
    return ONNX.name


def marks() -> list[str]:
    """The suffixes and the main files of every format."""
    return [mark for found in formats().values() for mark in (*found.suffixes, found.main_file) if mark]


def main_file(path: Path) -> Path:
    """The file that marks a folder as a model. Any other path is returned as it is."""
    marks = (path / found.main_file for found in formats().values() if found.main_file)
    return next((mark for mark in marks if mark.is_file()), path)


def reader_of(model_format: str, name: str | None = None) -> RuntimeEntry:
    """The runtime of this name, which must read the format; or else the format's first."""
    if name and name not in RUNTIMES:
        raise InputError(f"there is no runtime {name!r}", nearest(name, RUNTIMES))
    readers = [
        entry.name for entry in RUNTIMES.values() if model_format in (found.name for found in entry.formats)
    ]
    if not readers:
        raise InputError(f"no runtime reads {model_format} models", "upgrade airflow-edge-provider")
    if name and name not in readers:
        raise InputError(
            f"the runtime {name} does not read {model_format} models",
            f"use {' or '.join(readers)}, or build the model for {name}",
        )
    return RUNTIMES[name or readers[0]]
