"""Edits to a TFLite flatbuffer. They run in the converter's environment, never on a device."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_OPS = schema.BuiltinOperator
_TYPES = schema.TensorType
# For these, kernels and delegates look behind a DEQUANTIZE for the constant. They hold nearly all weights.
_WEIGHTED = {
    _OPS.CONV_2D,
    _OPS.DEPTHWISE_CONV_2D,
    _OPS.TRANSPOSE_CONV,
    _OPS.CONV_3D,
    _OPS.FULLY_CONNECTED,
    _OPS.BATCH_MATMUL,
}
# Elsewhere a small constant (an epsilon, a mask value) saves nothing and is the first to lose its meaning.
_MIN_HALVED_ELEMENTS = 1024
_FLOAT16_DEQUANTIZE_VERSION = 3


class _AlignedBuilder(flatbuffers.Builder):
    """The schema asks for weights on 16-byte boundaries, and its generated code ignores that."""

    def CreateNumpyVector(self, values: np.ndarray) -> int:
        self.Prep(16, values.nbytes)
        return super().CreateNumpyVector(values)


def load(path: Path) -> Any:
    content = bytearray(path.read_bytes())
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    # Large weights may lie behind the flatbuffer, at offsets that saving it again would break.
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def save(model: Any, path: Path) -> None:
    path.write_bytes(packed(model))


def packed(model: Any) -> bytes:
    # Tensors may share a buffer, so replaced values go only once nothing points at them.
    used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
    used |= {entry.buffer for entry in model.metadata or []}
    for index, buffer in enumerate(model.buffers):
        if index not in used:
            buffer.data = None
    builder = _AlignedBuilder(1 << 20)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def set_interface(model: Any, side: str, tensors: Sequence[int], names: Sequence[str]) -> None:
    """Make these tensors the model's ``inputs`` or ``outputs``, in this order and under these names."""
    graph = model.subgraphs[0]
    setattr(graph, side, list(tensors))
    taken = {name.encode() for name in names}
    for index, tensor in enumerate(graph.tensors):
        if tensor.name in taken and index not in tensors:
            tensor.name += f"_{index}".encode()
    for index, name in zip(tensors, names):
        graph.tensors[index].name = name.encode()
    entries = [schema.TensorMapT(name.encode(), index) for index, name in zip(tensors, names)]
    setattr(model.signatureDefs[0], side, entries)


def transpose_output(model: Any, index: int, order: Sequence[int]) -> int:
    """Append a transpose of this tensor, and return the new tensor."""
    graph = model.subgraphs[0]
    source = graph.tensors[index]
    axes = np.array(order, np.int32)
    constant = add_tensor(model, graph, source.name + b"_axes", _TYPES.INT32, [len(order)], axes)
    shape = [source.shape[axis] for axis in order]
    result = add_tensor(model, graph, source.name + b"_transposed", source.type, shape)
    graph.operators.append(
        operator(model, _OPS.TRANSPOSE, 4 if len(order) > 4 else 1, [index, constant], result)
    )
    return result


def halve_weights(model: Any) -> None:
    """Store float weights as FLOAT16 behind DEQUANTIZE operators. Everything else stays float32.

    onnx2tf's own float16 file changes the type of every tensor, and older LiteRT cannot run it.
    """
    codes = operator_codes(model)
    for graph in model.subgraphs:
        weights = {i for op in graph.operators if codes[op.opcodeIndex] in _WEIGHTED for i in op.inputs}
        added = []
        for index, tensor in enumerate(list(graph.tensors)):
            data = model.buffers[tensor.buffer].data
            if tensor.type != _TYPES.FLOAT32 or data is None or not len(data) or tensor.isVariable:
                continue
            values = np.frombuffer(bytes(data), np.float32)
            small = index not in weights and values.size < _MIN_HALVED_ELEMENTS
            if small or not np.abs(values).max() <= np.finfo(np.float16).max:
                continue
            name = tensor.name + b"_fp16"
            half = add_tensor(model, graph, name, _TYPES.FLOAT16, tensor.shape, values.astype(np.float16))
            tensor.buffer = add_buffer(model, None)
            added.append(operator(model, _OPS.DEQUANTIZE, _FLOAT16_DEQUANTIZE_VERSION, [half], index))
        graph.operators = added + list(graph.operators)


def operator_codes(model: Any) -> list[int]:
    return [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]


def add_buffer(model: Any, values: np.ndarray | None) -> int:
    model.buffers.append(
        schema.BufferT(None if values is None else np.frombuffer(values.tobytes(), np.uint8))
    )
    return len(model.buffers) - 1


def add_tensor(
    model: Any, graph: Any, name: bytes, kind: int, shape: Any, values: np.ndarray | None = None
) -> int:
    graph.tensors.append(schema.TensorT(shape, kind, add_buffer(model, values), name))
    return len(graph.tensors) - 1


def operator(model: Any, builtin: int, version: int, inputs: list[int], output: int) -> Any:
    return schema.OperatorT(_opcode(model, builtin, version), inputs, [output])


def _opcode(model: Any, builtin: int, version: int) -> int:
    known = [(code.builtinCode, code.version) for code in model.operatorCodes]
    if (builtin, version) not in known:
        short = min(builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        code = schema.OperatorCodeT(deprecatedBuiltinCode=short, version=version, builtinCode=builtin)
        model.operatorCodes.append(code)
        known.append((builtin, version))
    return known.index((builtin, version))
