"""What a .tflite file says about itself, and arrays in the types that its tensors take."""

from __future__ import annotations

import ast
import io
import json
import math
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_edge_provider.data.quantized import QuantizedSpec, real_specs
from airflow_edge_provider.errors import InputError, require
from airflow_edge_provider.onnx_graph.metadata import stated_details
from airflow_edge_provider.records import Details, ModelFacts, TensorSpec
from airflow_edge_provider.records.details import TfliteFile

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed

T = TypeVar("T")

_REMEDY = "copy the file again, or make it with edgebench compile tflite"
_SSD_OPERATOR = "TFLite_Detection_PostProcess"
_METADATA_FILES = ("metadata.json", "TFLITE_ULTRALYTICS_METADATA.json", "temp_meta.txt")
_MAX_METADATA_BYTES = 1 << 20
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "int8": "int8", "uint8": "int8", "int4": "int4"}


def is_for_edge_tpu(details: Details | TfliteFile) -> bool:
    return "edgetpu-custom-op" in details.get("custom_operators", [])


def read_facts(path: Path) -> ModelFacts:
    return _read(path, _facts)


def read_contents(path: Path) -> dict[str, Any]:
    """For ``inspect``."""
    return _read(path, _contents)


def _read(path: Path, reader: Callable[[Any, Any, bytes], T]) -> T:
    schema = require("ai_edge_litert.schema_py_generated", "tflite")
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        raise InputError(f"{path.name} is not a TFLite model", _REMEDY)
    try:
        return reader(schema, schema.ModelT.InitFromPackedBuf(content, 0), content)
    except (struct.error, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is cut short or damaged ({error})", _REMEDY) from error


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if isinstance(value, int)}


def _facts(schema: Any, model: Any, content: bytes) -> ModelFacts:
    dtypes = {code: name.lower() for code, name in _names(schema.TensorType).items()}
    if any(buffer.offset + buffer.size > len(content) for buffer in model.buffers):
        raise ValueError("its weights end beyond the file")
    precision = _weight_precision(model, dtypes)
    layers, dequantizes = _count_layers(model, _names(schema.BuiltinOperator))
    signatures = _signatures(model)
    inputs, outputs = (
        _named_tensors(model.subgraphs[0], next(iter(signatures), None), side)
        for side in ("inputs", "outputs")
    )
    quantization = {name: scaled for name, tensor in inputs + outputs if (scaled := _quantization(tensor))}
    details: TfliteFile = {"layers": layers, "weight_dequantizes": dequantizes, "quantization": quantization}
    if custom := sorted({code.customCode.decode() for code in model.operatorCodes or [] if code.customCode}):
        details["custom_operators"] = custom
    if is_for_edge_tpu(details):  # its weights are inside that one operator
        precision = "int8"
    details |= {**stated_details(_metadata(content))}
    if _SSD_OPERATOR in custom:
        details["stated_head"] = _SSD_OPERATOR
    if len(signatures) > 1:
        details["signatures"] = [(entry.signatureKey or b"").decode() for entry in signatures]
    return ModelFacts(
        precision=precision,
        input_specs=[_spec(name, tensor, dtypes) for name, tensor in inputs],
        output_specs=[_spec(name, tensor, dtypes) for name, tensor in outputs],
        details=details,
    )


def _contents(schema: Any, model: Any, content: bytes) -> dict[str, Any]:
    builtins = _names(schema.BuiltinOperator)
    names = [
        code.customCode.decode() if code.customCode else builtins.get(_builtin(code), "unknown")
        for code in model.operatorCodes or []
    ]
    operators = Counter(names[one.opcodeIndex] for graph in model.subgraphs for one in graph.operators or [])
    constants = (
        tensor for graph in model.subgraphs for tensor in graph.tensors if _is_constant(model, tensor)
    )
    return {
        "producer": (model.description or b"").decode(errors="replace") or None,
        "parameters": sum(math.prod(_dims(tensor.shape)) for tensor in constants),
        "nodes": operators.total(),
        "operators": dict(operators.most_common()),
    }


def _builtin(code: Any) -> int:
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def _metadata(content: bytes) -> dict[str, str]:
    """Ultralytics appends a ZIP archive to the model, with one file of JSON or of a Python literal."""
    with suppress(
        zipfile.BadZipFile, zlib.error, ValueError, SyntaxError, RuntimeError, TypeError, OSError, EOFError
    ):
        archive = zipfile.ZipFile(io.BytesIO(content))
        for name in (name for name in _METADATA_FILES if name in archive.namelist()):
            text = archive.open(name).read(_MAX_METADATA_BYTES).decode()
            found = json.loads(text) if name.endswith(".json") else ast.literal_eval(text)
            return {key: str(value) for key, value in dict(found).items() if value}
    return {}


def _is_constant(model: Any, tensor: Any) -> bool:
    buffer = model.buffers[tensor.buffer]
    return bool(buffer.size or (buffer.data is not None and len(buffer.data)))


def _weight_precision(model: Any, dtypes: dict[int, str]) -> str:
    """The precision that most weights have."""
    weights: Counter[str] = Counter()
    for tensor in model.subgraphs[0].tensors:
        if _is_constant(model, tensor) and (precision := _PRECISIONS.get(dtypes.get(tensor.type, ""))):
            weights[precision] += math.prod(_dims(tensor.shape))
    return weights.most_common(1)[0][0] if weights else "fp32"


def _count_layers(model: Any, builtins: dict[int, str]) -> tuple[int, int]:
    """How many operators are layers, and how many only dequantize a weight."""
    graph = model.subgraphs[0]
    layers = dequantizes = 0
    for operator in graph.operators or []:
        code = model.operatorCodes[operator.opcodeIndex]
        name = builtins.get(_builtin(code))
        if name == "DEQUANTIZE" and _is_constant(model, graph.tensors[operator.inputs[0]]):
            dequantizes += 1
        else:
            layers += 1
    return layers, dequantizes


def _signatures(model: Any) -> list[Any]:
    """The first subgraph is the one that runs, so its signature comes first."""
    signatures = sorted(model.signatureDefs or [], key=lambda entry: entry.subgraphIndex)
    if signatures and signatures[0].subgraphIndex:
        raise InputError(
            "none of the model's signatures is its first subgraph", "convert it with one signature"
        )
    return signatures


def _named_tensors(graph: Any, signature: Any, side: str) -> list[tuple[str, Any]]:
    """The graph's ``inputs`` or ``outputs``, each with its name."""
    # A signature has the names that the model's author chose; tensors have the converter's.
    given = {entry.tensorIndex: entry.name for entry in getattr(signature, side, None) or []}
    named = []
    for index in _dims(getattr(graph, side)):
        tensor = graph.tensors[index]
        name = given.get(index) or tensor.name or f"tensor_{index}".encode()
        named.append((name.decode(), tensor))
    return named


def _spec(name: str, tensor: Any, dtypes: dict[int, str]) -> TensorSpec:
    dims = _dims(tensor.shapeSignature) or _dims(tensor.shape)
    return TensorSpec(
        name=name, dtype=dtypes[tensor.type], shape=[size if size >= 0 else None for size in dims]
    )


def _quantization(tensor: Any) -> dict[str, float] | None:
    scaled = tensor.quantization
    if not scaled or scaled.scale is None or not len(scaled.scale) or not scaled.scale[0] > 0:
        return None
    return {"scale": float(scaled.scale[0]), "zero_point": next(iter(_dims(scaled.zeroPoint)), 0)}


def _dims(vector: Any) -> list[int]:
    return [] if vector is None else [int(size) for size in vector]


def file_dtypes(details: Details) -> dict[str, str]:
    """The tensors whose type in the file is not the one in the specs, which are the ONNX model's."""
    return details.get("mapping", {}).get("dtypes", {})


def to_file(feeds: Iterable[Feed], details: Details, specs: Sequence[TensorSpec] = ()) -> Iterator[Feed]:
    """``specs`` are the inputs of a file that other tools made."""
    real = real_specs(specs, details)
    quantized = {spec.name: spec.stored_as for spec in real if isinstance(spec, QuantizedSpec)}
    return _converted(feeds, quantized | file_dtypes(details), details)


def from_file(feeds: Iterable[Feed], details: Details, specs: Sequence[TensorSpec]) -> Iterator[Feed]:
    dtypes = {
        spec.name: spec.dtype
        for spec in real_specs(specs, details)
        if isinstance(spec, QuantizedSpec) or spec.name in file_dtypes(details)
    }
    return _converted(feeds, dtypes, details)


def _converted(feeds: Iterable[Feed], dtypes: dict[str, str], details: Details) -> Iterator[Feed]:
    scales = details.get("quantization", {})
    for feed in feeds:
        yield feed | {name: _as(feed[name], dtypes[name], scales.get(name)) for name in dtypes.keys() & feed}


def _as(array: Any, dtype: str, scaled: dict[str, float] | None) -> Any:
    import numpy as np

    is_float, wants_float = array.dtype.kind == "f", np.dtype(dtype).kind == "f"
    if scaled and is_float and not wants_float:
        limits = np.iinfo(dtype)
        array = np.clip(np.rint(array / scaled["scale"]) + scaled["zero_point"], limits.min, limits.max)
    elif scaled and wants_float and not is_float:
        array = (array.astype(dtype) - scaled["zero_point"]) * scaled["scale"]
    return array.astype(dtype, copy=False)
