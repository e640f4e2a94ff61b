"""An artifact's ``details``: what its file says, and what the step that made it adds.

Each format and each step writes a type of its own. ``Details`` is all of them, for reading.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from airflow_edge_provider.records.base import Shapes


class DataUsed(TypedDict, total=False):
    name: str
    sha256: str  # of the samples as the model got them, and of their labels
    samples: int
    preprocess: str | Mapping[str, object]


class Stated(TypedDict, total=False):
    """What a file's metadata and operators say. Its builds inherit it."""

    stated_task: str
    class_names: list[str]
    stated_head: str  # Ultralytics' name for its last module, or the operator that makes its outputs
    image_size: list[int]  # the usual height and width, for a file that takes any
    keypoint_shape: list[int]  # how many, and the numbers for each
    tokenizer: str  # the Hugging Face model that it was exported from, whose files prepare its inputs


class OnnxFile(Stated, total=False):
    opset: int | None
    ir_version: int
    nodes: int
    qdq: bool
    optional_inputs: list[dict[str, object]]  # each a TensorSpec
    random_operators: list[str]
    batch_axes: dict[str, int | None]  # by tensor: the axis that counts samples


class TfliteFile(Stated, total=False):
    layers: int
    weight_dequantizes: int
    quantization: dict[str, dict[str, float]]  # by tensor: scale and zero_point
    custom_operators: list[str]  # only where there are any
    signatures: list[str]  # only where there are several; the first one runs


class GenaiFolder(TypedDict, total=False):
    context_length: int
    vocab_size: int
    target: str  # cpu, or the execution provider that it was built for


class Partner(TypedDict):
    """The tensor of another model that one of this model's stands for."""

    name: str
    order: list[int]  # of the partner's axes, to give this one's layout; empty where none moves


class ReadyFile(TypedDict):
    name: str
    inputs: dict[str, Partner]  # in its source


class Imported(TypedDict, total=False):
    ready: ReadyFile  # for a variant that other tools made from ``parents[0]``
    only_for_comparison: bool  # as a baseline or a reference, so it is never ``latest``


class _Built(TypedDict, total=False):
    data: dict[str, DataUsed]  # by option: inputs, calibration or validation
    tools: dict[str, str | None]  # their versions


class Exported(_Built, Stated, total=False):
    source: Mapping[str, str | int | None]
    tolerance: float
    second_sizes: list[Shapes]
    speed: dict[str, float | list[float]]


class Optimized(_Built, total=False):
    level: str
    nodes_before: int
    nodes_after: int
    tolerance: float
    tied_to: dict[str, str]  # the only CPU and ONNX Runtime version that the graph runs on


class Searched(TypedDict, total=False):
    """How an INT8 recipe was found."""

    tried: list[dict[str, object]]
    worst_layers: list[dict[str, str | float]]  # name, and share of the error
    out_of_time: bool


class _Calibrated(_Built, total=False):
    held_out: list[int]  # calibration samples that were kept for the check


class Placement(TypedDict):
    """What the vendor's compiler does with an NPU build."""

    compiler: str
    partitions: int  # on the NPU
    cpu_layers: list[str]  # apart from the conversions of the model's inputs and outputs


class Quantized(_Calibrated, Searched, total=False):
    recipe: Any  # the fields of a Recipe; for TFLite, a name
    int8_layers: int  # with INT8 or 4-bit weights
    calibration_samples: int
    worker_speedup: float | None
    search_s: float
    placement: Placement | None


class TensorrtBuilt(_Calibrated, total=False):
    built_for: dict[str, str | None]  # a Target; absent for an engine that was built elsewhere
    shapes: dict[str, Shapes]  # by input: min, opt and max
    flags: list[str]
    fp16_converter: str | None
    rewrites: list[str]  # of the graph, for an old parser
    checked_by: str  # the id of the invocation that compared it with its ONNX model
    needs_rebuild: bool  # before it can serve as a baseline
    build_s: float
    engine_mb: float
    build_gpu_memory_mb: float
    layers_by_compute_unit: dict[str, int] | None
    batch_axes: dict[str, int | None]


class TensorMapping(TypedDict, total=False):
    """Where a converted file's tensors differ from its ONNX model's."""

    dtypes: dict[str, str]  # by tensor: its type in the file
    transposed_outputs: dict[str, list[int]]  # by output: the order of axes that restores it


class TfliteBuilt(Quantized, total=False):
    mapping: TensorMapping
    float_layers: list[str]  # those that the search kept in float
    ai_hub: dict[str, str | list[str]]  # where it was compiled there: device, os and job_urls
    batch_axes: dict[str, int | None]


class GenaiBuilt(_Calibrated, total=False):
    repository: str  # on Hugging Face
    revision: str  # its commit


class Details(
    OnnxFile, TfliteFile, GenaiFolder, Imported, Exported, Optimized, TensorrtBuilt, TfliteBuilt, GenaiBuilt
):
    pass
