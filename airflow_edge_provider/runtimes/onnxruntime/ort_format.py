"""Reading an ``.ort`` file, the flatbuffer that ONNX Runtime's minimal builds load."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

from onnx import GraphProto, ModelProto, TypeProto

from airflow_edge_provider.agent.drivers.onnxruntime.driver import is_ort_format
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.onnx_graph.graph import load_graph

_TENSOR, _SEQUENCE = 1, 2  # of the schema's TypeInfoValue; the other kind is a map
_NUMBER, _NAME = 1, 2  # of its DimensionValueType


def load_outline(path: Path) -> ModelProto:
    """An ONNX file; or the nodes and tensor types of an ``.ort`` file, without weights or attributes."""
    if not is_ort_format(path):
        return load_graph(path)
    # The package puts its generated schema on the path, under the name ort_flatbuffers_py.
    from onnxruntime.tools.ort_format_model.ort_model_processor import fbs

    try:
        stored = fbs.InferenceSession.InferenceSession.GetRootAs(path.read_bytes(), 0).Model()
        model = ModelProto(ir_version=stored.IrVersion())
        for opset in _items(stored, "OpsetImport"):
            model.opset_import.add(domain=opset.Domain() or b"", version=opset.Version())
        _read_graph(stored.Graph(), model.graph, fbs)
    except (struct.error, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is a damaged .ort file", "copy or convert the model again") from error
    return model


def _items(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]


def _read_graph(stored: Any, graph: GraphProto, fbs: Any) -> None:
    types = {value.Name(): value.Type() for value in _items(stored, "NodeArgs")}
    for field, values in (("Inputs", graph.input), ("Outputs", graph.output)):
        for name in _items(stored, field):
            _read_type(types[name], values.add(name=name).type, fbs)
    for tensor in _items(stored, "Initializers"):
        graph.initializer.add(name=tensor.Name(), data_type=tensor.DataType(), dims=_items(tensor, "Dims"))
    for node in _items(stored, "Nodes"):
        graph.node.add(
            name=node.Name() or b"",
            op_type=node.OpType(),
            domain=node.Domain() or b"",
            input=_items(node, "Inputs"),
            output=_items(node, "Outputs"),
        )


def _read_type(stored: Any, kind: TypeProto, fbs: Any) -> None:
    if stored.ValueType() != _TENSOR:
        (kind.sequence_type if stored.ValueType() == _SEQUENCE else kind.map_type).SetInParent()
        return
    tensor = fbs.TensorTypeAndShape.TensorTypeAndShape()
    tensor.Init(stored.Value().Bytes, stored.Value().Pos)
    kind.tensor_type.elem_type = tensor.ElemType()
    if tensor.Shape() is None:
        return
    kind.tensor_type.shape.SetInParent()
    for dimension in _items(tensor.Shape(), "Dim"):
        size, added = dimension.Value(), kind.tensor_type.shape.dim.add()
        if size and size.DimType() == _NUMBER:
            added.dim_value = size.DimValue()
        elif size and size.DimType() == _NAME:
            added.dim_param = size.DimParam()
