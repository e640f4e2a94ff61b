"""Reading an ONNX file: what it takes, gives and holds. External weights stay on disk."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from airflow_edge_provider.data.axes import is_unnamed
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.onnx_graph.metadata import stated_details
from airflow_edge_provider.records import ModelFacts, TensorSpec
from airflow_edge_provider.records.details import OnnxFile

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
DEFAULT_DOMAINS = ("", "ai.onnx")

INTEGER_OPS = ("QLinear", "QGemm", "QAttention", "DynamicQuantize", "MatMulInteger", "ConvInteger")
_QDQ_OPS = {"QuantizeLinear", "DequantizeLinear"}
_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")
_PACKED_OPS = {"MatMulNBits", "MatMulBnb4", "MatMulFpQ4", "GatherBlockQuantized"}
_NARROW_TYPES = {TensorProto.INT4, TensorProto.UINT4}
_MAX_DEFAULTS = 32  # some exporters list every weight as an input, and the record travels through XCom
_EXPORT_FIRST = "export it to ONNX first: edgebench export, or ExportOnnxOperator"
_LOOKALIKES = {
    b"version https://git-lfs": ("a Git LFS pointer", "fetch the real file: git lfs pull"),
    b"PK\x03\x04": ("a zip archive, as PyTorch and Keras write", _EXPORT_FIRST),
    b"\x89HDF": ("an HDF5 file, as Keras writes", _EXPORT_FIRST),
    b"\x80": ("a pickle", "name a function that builds the model, as package.module:function, and export it"),
    b"<": ("a web page", "download the file itself, not the page about it"),
}


def read_facts(path: Path) -> ModelFacts:
    """Check an ONNX file and describe it. Its external weights need not have arrived yet."""
    return facts_of(load_graph(path), path)


def facts_of(model: ModelProto, path: Path) -> ModelFacts:
    operators = operator_counts(model)
    weights = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    weights |= {sparse.values.name: math.prod(sparse.dims) for sparse in model.graph.sparse_initializer}
    # Before IR 4 every weight is listed as an input too. Since then, such a weight is the input's default.
    defaults = [value for value in model.graph.input if value.name in weights and model.ir_version >= 4]
    optional = [value for value in model.graph.input if value.type.HasField("optional_type")]
    optional += sorted(defaults, key=lambda value: weights[value.name])[:_MAX_DEFAULTS]
    outputs = [_spec(value) for value in model.graph.output]
    details: OnnxFile = {
        "opset": opset_of(model),
        "ir_version": model.ir_version,
        "nodes": operators.total(),
        "qdq": "DequantizeLinear" in operators,
    }
    if optional:
        details["optional_inputs"] = [_spec(value).to_dict() for value in optional]
    if axes := _recurrent_axes(model) | _detection_axes(outputs, operators):
        details["batch_axes"] = axes
    if random := random_operators(model):
        details["random_operators"] = random
    details |= _stated(model)
    return ModelFacts(
        precision=_precision(model, operators),
        input_specs=[_spec(value) for value in model.graph.input if value.name not in weights],
        output_specs=outputs,
        companions=_companions(model, path),
        details=details,
    )


def load_graph(path: Path) -> ModelProto:
    """The model without its external weights, or ``InputError``."""
    try:
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise InputError(
                f"{path.name} is {size / 2**30:.1f} GiB; an ONNX file holds at most 2 GiB",
                "save the model with its weights as external data",
            )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}", "check the path and its permissions"
        ) from error
    model = ModelProto()
    try:
        model.ParseFromString(content)
    except DecodeError as error:
        raise _not_onnx(path, content) from error
    # A file that is cut between two fields still parses.
    if not (model.ir_version > 0 and model.graph.output and model.opset_import and _names_are_text(model)):
        raise _not_onnx(path, content)
    return model


def opset_of(model: ModelProto) -> int | None:
    """The version of the standard operator set; ``None`` for a model of other domains alone."""
    return next((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS), None)


def all_graphs(model: ModelProto) -> Iterator[GraphProto]:
    """The main graph, and the bodies of its control flow."""
    yield model.graph
    yield from _subgraphs(model.graph.node)
    for function in model.functions:
        yield from _subgraphs(function.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for graph in all_graphs(model):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every stored tensor: weights, and constants in attributes."""
    for graph in all_graphs(model):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            yield from attribute.tensors


def operator_counts(model: ModelProto) -> Counter[str]:
    return Counter(node.op_type for node in all_nodes(model))


def random_operators(model: ModelProto) -> list[str]:
    """The operators that give other values on every run, or in every runtime."""
    return sorted(name for name in operator_counts(model) if name.startswith(_RANDOM_OPS))


def domains(model: ModelProto) -> set[str]:
    """The operator sets that its nodes really use."""
    return {node.domain or "ai.onnx" for node in all_nodes(model)}


def parameter_count(model: ModelProto) -> int:
    """Stored numbers, without the int64 tensors that hold shapes and axes."""
    return sum(
        math.prod(tensor.dims) for tensor in all_tensors(model) if tensor.data_type != TensorProto.INT64
    )


def bodies(node: NodeProto) -> list[GraphProto]:
    return [body for field in node.attribute for body in ([field.g] if field.HasField("g") else field.graphs)]


def _subgraphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for graph in bodies(node):
            yield graph
            yield from _subgraphs(graph.node)


def _names_are_text(model: ModelProto) -> bool:
    """Protobuf hands over a damaged string as bytes."""
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    names += [entry.domain for entry in model.opset_import]
    names += [name for node in all_nodes(model) for name in (node.op_type, node.domain)]
    return all(isinstance(name, str) for name in names)


def _not_onnx(path: Path, content: bytes) -> InputError:
    if content[4:8] == b"ORTM":
        return InputError(
            f"{path.name} is in ONNX Runtime's .ort format, which can be run but not converted or inspected",
            "give the ONNX model that it was made from",
        )
    for start, (kind, remedy) in _LOOKALIKES.items():
        if content.startswith(start):
            return InputError(f"{path.name} is not an ONNX model: it looks like {kind}", remedy)
    state = "truncated, or not an ONNX model" if content else "empty"
    return InputError(f"{path.name} is {state}", "copy or export the model again")


def _spec(value: ValueInfoProto) -> TensorSpec:
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    if kind.HasField("sequence_type") or kind.HasField("map_type"):
        return TensorSpec(
            name=value.name, dtype="map" if kind.HasField("map_type") else "sequence", shape=None
        )
    tensor = kind.tensor_type
    shape = [_dimension(dimension) for dimension in tensor.shape.dim] if tensor.HasField("shape") else None
    return TensorSpec(name=value.name, dtype=_dtype(tensor.elem_type), shape=shape)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    # Some exporters write -1 or "?" for a dynamic dimension.
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return None if dimension.dim_param in ("", "?", "-1") else dimension.dim_param


def _dtype(element_type: int) -> str:
    if element_type == TensorProto.STRING:
        return "string"
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type).name
    except KeyError:
        return "unknown"


def _stated(model: ModelProto) -> OnnxFile:
    texts = {entry.key: entry.value for entry in model.metadata_props if isinstance(entry.value, str)}
    return {**stated_details(texts)}


def _recurrent_axes(model: ModelProto) -> dict[str, int | None]:
    """A recurrent layer fixes the batch axis of what it reads and writes, whatever their names."""
    axes: dict[str, int | None] = {}
    for node in model.graph.node:
        if node.op_type in ("LSTM", "GRU", "RNN") and not _integer(node, "layout", 0):
            sequence_and_states = [*node.input[:1], *node.input[5:7], *node.output[1:]]
            axes |= dict.fromkeys(sequence_and_states, 1) | dict.fromkeys(node.output[:1], 2)
    ends = {value.name for value in (*model.graph.input, *model.graph.output)}
    ends -= {tensor.name for tensor in model.graph.initializer}
    return {name: axis for name, axis in axes.items() if name in ends}


def _detection_axes(outputs: list[TensorSpec], operators: Counter[str]) -> dict[str, int | None]:
    """After NMS, a first axis without a name counts detections."""
    if "NonMaxSuppression" not in operators:
        return {}
    return {spec.name: None for spec in outputs if spec.shape and is_unnamed(spec.shape[0])}


def _integer(node: NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _precision(model: ModelProto, operators: Counter[str]) -> str:
    bits = [_integer(node, "bits", 4) for node in all_nodes(model) if node.op_type in _PACKED_OPS]
    bits += [4 for tensor in all_tensors(model) if tensor.data_type in _NARROW_TYPES]
    if bits:
        return f"int{min(bits)}"
    if any(name in _QDQ_OPS or name.startswith(INTEGER_OPS) for name in operators):
        return "int8"
    sizes: Counter[int] = Counter()
    for tensor in all_tensors(model):
        sizes[tensor.data_type] += math.prod(tensor.dims)
    sizes.update(value.type.tensor_type.elem_type for value in model.graph.input)
    return "fp16" if sizes[TensorProto.FLOAT16] > sizes[TensorProto.FLOAT] else "fp32"


def _companions(model: ModelProto, path: Path) -> list[str]:
    ends: dict[str, int] = {}
    for tensor in all_tensors(model):
        if tensor.data_location != TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        name = PurePosixPath(location)
        numbers = [str(entries.get(key, "0")) for key in ("offset", "length")]
        remedy = "save the model again with its weights in its own folder"
        if not name.parts or name.is_absolute() or ".." in name.parts or set(location) & {"\\", "\0"}:
            raise InputError(f"{path.name} keeps weights outside its own folder, at {location!r}", remedy)
        if not all(number.isdecimal() for number in numbers):
            raise InputError(f"{path.name} gives no valid place for the weight {tensor.name!r}", remedy)
        ends[str(name)] = max(ends.get(str(name), 0), sum(map(int, numbers)))
    for location, end in ends.items():
        file = path.parent / location
        if file.is_file() and file.stat().st_size < end:
            raise InputError(
                f"{location}, the external weights of {path.name}, is truncated: "
                f"it has {file.stat().st_size} of {end} bytes",
                "copy or export the model again, with its weights",
            )
    return sorted(ends)
