"""Keeps a model's large weights on disk, so that copies of the model are cheap.

Protobuf frees no part of a message until all of it goes, and serializing takes several times its size.
So each large weight is ONNX external data, in a file of its own that never changes. Its location is an
absolute path, which lets copies of the model share the file. Use ``read`` for any tensor that may be large.
"""

from __future__ import annotations

import copy
import math
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterable, Iterator

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

_LARGE_VALUES = 1 << 16
_GRAPH_FIELD, _INITIALIZER_FIELD = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER


def load(path: Path, scratch: Path) -> ModelProto:
    """The model, with its large weights in files under ``scratch``."""
    model = onnx.load(str(path))
    for tensor in model.graph.initializer:
        is_weight = tensor.data_type == TensorProto.FLOAT and len(tensor.dims) > 1
        if is_weight and math.prod(tensor.dims) >= _LARGE_VALUES:
            _write_file(tensor, numpy_helper.to_array(tensor), scratch)
    return copy.deepcopy(model)  # the original still holds the bytes


def on_disk(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in model.graph.initializer if _is_on_disk(tensor)]


def file_of(tensor: TensorProto) -> Path:
    return Path(tensor.external_data[0].value)


def read(tensor: TensorProto) -> np.ndarray:
    if _is_on_disk(tensor):
        return np.fromfile(file_of(tensor), np.float32).reshape(tuple(tensor.dims))
    return numpy_helper.to_array(tensor)


def write(tensor: TensorProto, array: np.ndarray) -> None:
    """Give the tensor other values. If it was on disk, it stays there."""
    if _is_on_disk(tensor):
        _write_file(tensor, array, file_of(tensor).parent)
    else:
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def bring_into_memory(model: ModelProto) -> None:
    """For code that reads the weights without ``read``."""
    for tensor in on_disk(model):
        tensor.CopyFrom(_in_memory(tensor))


@contextmanager
def loadable(model: ModelProto, extras: Iterable[ModelProto] = ()) -> Iterator[bytes | Path]:
    """The model and what ``extras`` add to it, for ONNX Runtime. A file lies beside the weights."""
    added = b"".join(extra.SerializeToString() for extra in extras)  # protobuf merges concatenated messages
    if not (tensors := on_disk(model)):
        yield model.SerializeToString() + added
        return
    relative = copy.deepcopy(model)
    for tensor in on_disk(relative):
        tensor.external_data[0].value = file_of(tensor).name
    with tempfile.NamedTemporaryFile(suffix=".onnx", dir=file_of(tensors[0]).parent) as file:
        file.write(relative.SerializeToString() + added)
        file.flush()
        yield Path(file.name)


def save(model: ModelProto, path: Path) -> None:
    """One file with all the weights in it, as ``onnx.save`` would write it, but one weight at a time."""

    def graph_parts() -> Iterator[bytes]:
        before, after = _fields_around(model.graph, _INITIALIZER_FIELD)
        yield before
        for tensor in model.graph.initializer:
            data = _in_memory(tensor).SerializeToString()
            yield from (_field_header(_INITIALIZER_FIELD, len(data)), data)
        yield after

    before, after = _fields_around(model, _GRAPH_FIELD)
    with path.open("wb") as file:
        file.write(before + _field_header(_GRAPH_FIELD, sum(map(len, graph_parts()))))
        file.writelines(graph_parts())
        file.write(after)


def _is_on_disk(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _in_memory(tensor: TensorProto) -> TensorProto:
    if not _is_on_disk(tensor):
        return tensor
    data = file_of(tensor).read_bytes()
    return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data)


def _write_file(tensor: TensorProto, array: np.ndarray, folder: Path) -> None:
    with tempfile.NamedTemporaryFile(suffix=".weight", dir=folder.absolute(), delete=False) as file:
        file.write(np.ascontiguousarray(array, np.float32).data)
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=TensorProto.FLOAT, dims=array.shape))
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=file.name)


def _fields_around(message: Any, number: int) -> tuple[bytes, bytes]:
    """The message's fields with lower numbers than this, and those with higher ones, serialized."""
    fields = message.ListFields()
    lower = {field.name: value for field, value in fields if field.number < number}
    higher = {field.name: value for field, value in fields if field.number > number}
    return type(message)(**lower).SerializeToString(), type(message)(**higher).SerializeToString()


def _field_header(number: int, size: int) -> bytes:
    """What precedes a nested message in protobuf's encoding: its tag, and its size in groups of 7 bits."""
    header = bytearray([number << 3 | 2])
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])
