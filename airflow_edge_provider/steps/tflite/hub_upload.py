"""An ONNX model in the form that AI Hub's compiler takes, which is stricter than ONNX Runtime."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import ModelProto, TensorProto

from airflow_edge_provider.agent.drivers.litert.convert import give_plain_names
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.onnx_graph.graph import all_graphs, opset_of
from airflow_edge_provider.onnx_graph.opsets import with_opset
from airflow_edge_provider.onnx_graph.writing import load_with_weights, make_portable

# Later ones need IR version 12, and Qualcomm's own tools refuse the onnx that writes it.
_NEWEST_OPSET = 23


class Upload(NamedTuple):
    # By the plain name that AI Hub is given: the model's own.
    inputs: dict[str, str]
    outputs: dict[str, str]
    flags: list[str]  # that the compile job needs for this model


def write_upload(source: Path, shapes: dict[str, list[int]], target: Path) -> Upload:
    model = load_with_weights(source)
    if (opset_of(model) or 0) > _NEWEST_OPSET:
        try:
            model = with_opset(model, _NEWEST_OPSET)
        except InputError as error:
            remedy = f"for AI Hub, export it with opset {_NEWEST_OPSET} or lower"
            raise InputError(error.cause, remedy) from error
    inputs, outputs = give_plain_names(model, shapes)
    _drop_repeated_value_info(model)
    declared = model.ir_version
    make_portable(model)
    model.ir_version = min(declared, model.ir_version)  # above 3, an old model's weights would be inputs
    onnx.save(model, target)
    edges = {value.name: value for value in (*model.graph.input, *model.graph.output)}
    flags = []
    if any(edges[name].type.tensor_type.elem_type == TensorProto.INT64 for name in (*inputs, *outputs)):
        flags.append("--truncate_64bit_io")
    if _computes_in_int64(model, set(inputs)):
        flags.append("--truncate_64bit_tensors")
    return Upload(inputs, outputs, flags)


def _drop_repeated_value_info(model: ModelProto) -> None:
    """onnxslim and ONNX Runtime's tools list inputs and outputs there too, which AI Hub refuses."""
    for graph in all_graphs(model):
        edges = {value.name for value in (*graph.input, *graph.output)}
        for index in reversed(range(len(graph.value_info))):
            if graph.value_info[index].name in edges:
                del graph.value_info[index]


def _computes_in_int64(model: ModelProto, inputs: set[str]) -> bool:
    """Whether an int64 tensor depends on the inputs' values. Shapes are fixed, so they become constants."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    varying = set(inputs)
    for node in graph.node:
        has_body = any(attribute.HasField("g") for attribute in node.attribute)  # it may read any tensor
        if has_body or (node.op_type not in ("Shape", "Size") and varying.intersection(node.input)):
            varying.update(filter(None, node.output))
    return any(
        value.name in varying and value.type.tensor_type.elem_type == TensorProto.INT64
        for value in (*graph.input, *graph.value_info, *graph.output)
    )
