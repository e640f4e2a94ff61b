"""Converting an ONNX model to another opset."""

from __future__ import annotations

import re
from collections.abc import Mapping

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, version_converter

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.onnx_graph.graph import DEFAULT_DOMAINS, all_graphs, all_nodes, opset_of


def check_opset(opset: int) -> None:
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise InputError(f"opset {opset} is unknown to onnx {onnx.__version__}", f"use {newest} or lower")


def with_opset(model: ModelProto, opset: int) -> ModelProto:
    """The model in this opset, or ``InputError``. The one passed in is used up."""
    check_opset(opset)
    present = opset_of(model)
    if present is None or present == opset:
        return model
    if model.ir_version < 4:
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
        model.ir_version = 4
    # The converter serializes the model, so large weights wait outside it.
    aside = {}
    for tensor in model.graph.initializer:
        if len(raw := tensor.raw_data) > 2**20:
            aside[tensor.name] = raw
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="#aside")
    try:
        if model.functions:
            from onnx.inliner import inline_local_functions

            model = inline_local_functions(model)
        if opset < 18 <= present:
            model = _from_18_to_17(_converted(model, 18))
        model = _converted(model, opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = re.sub(r".*failed: ", "", str(error).strip()).replace("$", "")
        raise InputError(
            f"the model cannot be converted from opset {present} to {opset}: {reason}",
            f"use opset {present}, if the runtimes on your devices support it",
        ) from error
    for tensor in model.graph.initializer:
        if tensor.name in aside:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = aside.pop(tensor.name)
    return model


def _converted(model: ModelProto, opset: int) -> ModelProto:
    return model if opset_of(model) == opset else version_converter.convert_version(model, opset)


def _from_18_to_17(model: ModelProto) -> ModelProto:
    """onnx's converter lacks most of this step, and PyTorch's current exporter writes nothing below 18."""
    constants = {tensor.name: tensor for graph in all_graphs(model) for tensor in graph.initializer}
    for node in all_nodes(model):
        if node.op_type == "Constant" and node.attribute[0].name in ("value", "value_ints"):
            value = node.attribute[0]
            ints = helper.make_tensor("", TensorProto.INT64, [len(value.ints)], value.ints)
            constants[node.output[0]] = value.t if value.name == "value" else ints
    for node in all_nodes(model):
        if node.domain in DEFAULT_DOMAINS and not _lower_node(node, constants):
            raise RuntimeError(f"{node.op_type} (node {node.name!r}) uses what opset 18 added")
    read = {name for node in all_nodes(model) for name in node.input}
    read |= {value.name for graph in all_graphs(model) for value in (*graph.input, *graph.output)}
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name not in read:
            del model.graph.initializer[index]
    for entry in model.opset_import:
        if entry.domain in DEFAULT_DOMAINS:
            entry.version = 17
    return model


def _lower_node(node: NodeProto, constants: Mapping[str, TensorProto]) -> bool:
    if onnx.defs.get_schema(node.op_type, 18).since_version < 18:
        return True
    if not onnx.defs.has(node.op_type, 17):
        return False
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type.startswith("Reduce"):
        axes = node.input[1] if len(node.input) > 1 else ""
        if axes and axes not in constants:
            return False
        listed = numpy_helper.to_array(constants[axes]).reshape(-1).tolist() if axes else []
        if attributes.pop("noop_with_empty_axes", 0) and not listed:
            return False
        del node.input[1:]
        attributes |= {"axes": listed} if listed else {}
    elif node.op_type == "Split":
        # Opset 17 splits evenly by default; an uneven split fails when the result is checked.
        attributes.pop("num_outputs", None)
    elif node.op_type == "Resize":
        if (
            attributes.pop("antialias", 0)
            or attributes.pop("keep_aspect_ratio_policy", b"stretch") != b"stretch"
        ):
            return False
    elif node.op_type in ("ScatterND", "ScatterElements"):
        return attributes.get("reduction") not in (b"min", b"max")
    elif node.op_type != "Pad":
        return False
    older = onnx.defs.get_schema(node.op_type, 17)
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    return set(attributes) <= set(older.attributes) and len(node.input) <= older.max_input
