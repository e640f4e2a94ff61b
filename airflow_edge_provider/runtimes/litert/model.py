"""What a .tflite file says about itself."""

from __future__ import annotations

import math
import struct
from collections import Counter
from pathlib import Path
from typing import Any

from airflow_edge_provider.errors import InputError, require
from airflow_edge_provider.records import ModelFacts, TensorSpec
from airflow_edge_provider.records.details import TfliteFile

_REMEDY = "copy the file again, or make it with edgebench compile tflite"
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "int8": "int8", "uint8": "int8", "int4": "int4"}


def read_facts(path: Path) -> ModelFacts:
    schema = require("ai_edge_litert.schema_py_generated", "tflite")
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        raise InputError(f"{path.name} is not a TFLite model", _REMEDY)
    try:
        return _facts(schema, schema.ModelT.InitFromPackedBuf(content, 0), len(content))
    except (struct.error, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is cut short or damaged ({error})", _REMEDY) from error


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if isinstance(value, int)}


def _facts(schema: Any, model: Any, size_bytes: int) -> ModelFacts:
    dtypes = {code: name.lower() for code, name in _names(schema.TensorType).items()}
    builtins = _names(schema.BuiltinOperator)
    graph = model.subgraphs[0]
    if any(buffer.offset + buffer.size > size_bytes for buffer in model.buffers):
        raise ValueError("its weights end beyond the file")

    def is_constant(tensor: Any) -> bool:
        buffer = model.buffers[tensor.buffer]
        return bool(buffer.size or (buffer.data is not None and len(buffer.data)))

    weights: Counter[str] = Counter()
    for tensor in filter(is_constant, graph.tensors):
        if precision := _PRECISIONS.get(dtypes.get(tensor.type, "")):
            weights[precision] += math.prod(_dims(tensor.shape))

    layers = unpacked = 0
    for operator in graph.operators or []:
        code = model.operatorCodes[operator.opcodeIndex]
        name = builtins.get(max(code.builtinCode, code.deprecatedBuiltinCode))
        if name == "DEQUANTIZE" and is_constant(graph.tensors[operator.inputs[0]]):
            unpacked += 1
        else:
            layers += 1

    # The first subgraph is the one that runs, so its signature comes first.
    signatures = sorted(model.signatureDefs or [], key=lambda entry: entry.subgraphIndex)
    if (signature := next(iter(signatures), None)) and signature.subgraphIndex:
        raise InputError(
            "none of the model's signatures is its first subgraph", "convert it with one signature"
        )
    specs: dict[str, list[TensorSpec]] = {"inputs": [], "outputs": []}
    quantization = {}
    for side, found in specs.items():
        # A signature has the names that the model's author chose; tensors have the converter's.
        given = {entry.tensorIndex: entry.name for entry in getattr(signature, side, None) or []}
        for index in _dims(getattr(graph, side)):
            tensor = graph.tensors[index]
            name = (given.get(index) or tensor.name or f"tensor_{index}".encode()).decode()
            dims = _dims(tensor.shapeSignature) or _dims(tensor.shape)
            shape: list[int | str | None] = [size if size >= 0 else None for size in dims]
            found.append(TensorSpec(name=name, dtype=dtypes[tensor.type], shape=shape))
            if (scaled := tensor.quantization) and scaled.scale is not None and len(scaled.scale):
                zero_point = next(iter(_dims(scaled.zeroPoint)), 0)
                quantization[name] = {"scale": float(scaled.scale[0]), "zero_point": zero_point}
    details: TfliteFile = {"layers": layers, "weight_dequantizes": unpacked, "quantization": quantization}
    if len(signatures) > 1:
        details["signatures"] = [(entry.signatureKey or b"").decode() for entry in signatures]
    return ModelFacts(
        precision=weights.most_common(1)[0][0] if weights else "fp32",
        input_specs=specs["inputs"],
        output_specs=specs["outputs"],
        details=details,
    )


def _dims(vector: Any) -> list[int]:
    return [] if vector is None else [int(size) for size in vector]
