"""A float32 TFLite file to INT8, with ai-edge-quantizer. This runs in the converter's environment.

Layers go by their names in the ONNX model, so that the search can rank them there.
"""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any, Collection, Dict, Mapping, TypedDict

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from onnx import NodeProto, helper

from ...batches import Batches, Feed, write_npz
from ...task import WorkError
from ..onnxruntime.quantize.graph import between, checksum
from ..onnxruntime.quantize.recipe import Recipe
from ..onnxruntime.quantize.repair import repaired
from . import rewrite

Ranges = Dict[str, Feed]  # by tensor: min and max

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_LAYERS = (*_CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL")
# Operators that can stay in INT8 between two convolutions, which saves converting there and back.
_GLUE = {
    *("ADD", "MUL", "CONCATENATION", "SPLIT", "SLICE", "STRIDED_SLICE", "RESHAPE", "TRANSPOSE"),
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("PAD", "PADV2", "MIRROR_PAD", "RELU", "LOGISTIC", "HARD_SWISH"),
}
# The transposes that give a weight the order of ONNX's Conv: output channel, input channel, position.
_AS_IN_ONNX = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "FULLY_CONNECTED": (0, 1)}
_WEIGHT_NAME = re.compile(r"(?:wa(?=/))?(.*?)(?:_group\d+)?_(?:conv_filter|depthwise_filter|fc_weights)")
_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


class Layer(TypedDict):
    """What the worker knows of one layer of the ONNX model."""

    checksum: int  # of its weight
    means: np.ndarray | None  # of its input's channels
    covariance: np.ndarray | None


def prepare(source: str) -> None:
    """Replace, in this file, what the quantizer or the INT8 kernels get wrong. It computes the same."""
    model = rewrite.load(Path(source))
    rewrite.make_pad_values_scalar(model)
    rewrite.make_matmuls_dense(model)
    rewrite.save(model, Path(source))


def calibrate(source: str, calibration: str) -> Ranges:
    """Given all samples at once, the tool holds them in memory and keeps a moving average of their
    ranges, which depends on their order. So the ranges are merged here."""
    from ai_edge_quantizer import calibrator, recipe, recipe_manager
    from ai_edge_quantizer.utils.calibration_utils import min_max_update

    interpreter = Interpreter(source)
    signature = next(iter(interpreter.get_signature_list()))
    dtypes = {tensor["name"]: tensor["dtype"] for tensor in interpreter.get_input_details()}
    tool, everything = calibrator.Calibrator(source, num_threads=1), recipe_manager.RecipeManager()
    everything.load_quantization_recipe(recipe.static_wi8_ai8())
    ranges: Ranges = {}
    for feed in Batches(Path(calibration)):
        tool.reset_model_qsvs()
        sample = {name: feed[name].astype(dtype) for name, dtype in dtypes.items()}
        tool.calibrate({signature: [sample]}, everything)
        for name, seen in tool.get_model_qsvs().items():
            ranges[name] = min_max_update(ranges[name], seen) if ranges.get(name) else seen
    return ranges


def tune(source: str, layers: Mapping[str, Layer], ranges: Ranges, target: str) -> dict[str, list[int]]:
    """Write weights that round well and corrected biases, by tensor. Returns each layer's operators."""
    model = rewrite.load(Path(source))
    graph = model.subgraphs[0]
    readers = Counter(index for operator in graph.operators for index in operator.inputs)
    by_checksum = {layer["checksum"]: name for name, layer in layers.items()}
    operators: dict[str, list[int]] = {}
    tuned: list[tuple[str, np.ndarray]] = []
    for position, (operator, node) in enumerate(zip(graph.operators, _nodes(model))):
        if node.op_type not in _LAYERS or (weight := rewrite.floats(model, operator.inputs[1])) is None:
            continue
        # onnx2tf names a weight after its node, but for a MatMul's. Simplifying may change either's values.
        named = _WEIGHT_NAME.match(node.input[1])
        name = named[1] if named and named[1] in layers else by_checksum.get(checksum(weight))
        if name is None:
            continue
        operators.setdefault(name, []).append(position)
        means, order, slots = layers[name]["means"], _AS_IN_ONNX.get(node.op_type), operator.inputs[1:3]
        bias = rewrite.floats(model, slots[-1]) if len(slots) == 2 else None
        whole = "_group" not in node.input[1]  # onnx2tf splits some grouped convolutions
        if order and whole and means is not None and bias is not None and all(readers[i] == 1 for i in slots):
            seen = ranges[node.input[0]]
            step = (max(seen["max"].item(), 0) - min(seen["min"].item(), 0)) / 255 or 1.0
            weight, bias = repaired(
                helper.make_node("Conv", [], []),
                np.ascontiguousarray(weight.transpose(order)),
                bias,
                Recipe("convolutions", reduce_range=False),
                step,
                means,
                layers[name]["covariance"],
            )
            tuned += zip(map(str, slots), (weight.transpose(np.argsort(order)), bias))
    write_npz(Path(target), tuned)
    return operators


def quantize(
    source: str, tuned: str, ranges: Ranges, kind: str, in_float: Collection[int], target: str
) -> int:
    """Per-channel INT8 weights, between float32 inputs and outputs. Returns how many layers have them.

    ``full`` gives INT8 activations to every operator that it can. ``convolutions`` gives them to the
    layers, but for those at the positions ``in_float``, and to the operators between convolutions. With
    ``dynamic``, layers scale their activations as they run.
    """
    model = rewrite.load(Path(source))
    graph, nodes = model.subgraphs[0], _nodes(model)
    layers = [node for index, node in enumerate(nodes) if node.op_type in _LAYERS and index not in in_float]
    if kind != "dynamic":
        with np.load(tuned) as arrays:
            for index in (index for node in layers for index in graph.operators[int(node.name)].inputs[1:3]):
                if str(index) in arrays:
                    rewrite.set_floats(model, index, arrays[str(index)])
    rewrite.save(model, Path(target))

    tool = _configured(target, kind, nodes, layers)
    Path(target).write_bytes(tool.quantize(None if kind == "dynamic" else ranges).quantized_model)

    result = rewrite.load(Path(target))
    types = [tensor.type for subgraph in result.subgraphs for tensor in subgraph.tensors]
    if schema.TensorType.INT8 not in types:
        raise WorkError("the model has no operator that this recipe quantizes", "use fp16")
    for side in ("inputs", "outputs"):  # the tool renames them
        names = [graph.tensors[index].name.decode() for index in getattr(graph, side)]
        rewrite.set_interface(result, side, getattr(result.subgraphs[0], side), names)
    rewrite.save(result, Path(target))
    return sum(
        node.op_type in _LAYERS and types[operator.inputs[1]] == schema.TensorType.INT8
        for operator, node in zip(result.subgraphs[0].operators, _nodes(result))
    )


def _configured(path: str, kind: str, nodes: list[NodeProto], layers: list[NodeProto]) -> Any:
    """The quantizer for this file, with the recipe of this kind."""
    from ai_edge_quantizer import qtyping, quantizer

    tool, operators = quantizer.Quantizer(path), qtyping.TFLOperationName
    # Given a scale for each channel, BATCH_MATMUL's INT8 kernel silently returns zeros.
    one_scale = qtyping.QuantGranularity.TENSORWISE
    if kind == "dynamic":
        for name in ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_2D_TRANSPOSE", "FULLY_CONNECTED"):
            tool.add_dynamic_config(".*", operators[name], 8)
        tool.add_dynamic_config(".*", operators.BATCH_MATMUL, 8, one_scale)
    else:
        scope = ".*" if kind == "full" else _scope(nodes, layers)
        tool.add_static_config(scope, operators.ALL_SUPPORTED, activation_num_bits=8, weight_num_bits=8)
        tool.add_static_config(scope, operators.BATCH_MATMUL, 8, 8, one_scale)
    for edge in (operators.INPUT, operators.OUTPUT):
        tool.update_quantization_recipe(".*", edge, algorithm_key="no_quantize")
    return tool


def _nodes(model: Any) -> list[NodeProto]:
    """The main graph's operators in ONNX's form, named by their positions."""
    graph, codes = model.subgraphs[0], rewrite.operator_codes(model)

    def names(indexes: Any) -> list[str]:
        return [graph.tensors[index].name.decode() if index >= 0 else "" for index in indexes]

    return [
        helper.make_node(
            _OPERATOR_NAMES[codes[op.opcodeIndex]], names(op.inputs), names(op.outputs), str(index)
        )
        for index, op in enumerate(graph.operators)
    ]


def _scope(nodes: list[NodeProto], layers: list[NodeProto]) -> str:
    """The tool picks operators by a pattern for their outputs' names, which it joins with semicolons."""
    convolutions = {node.name for node in layers if node.op_type in _CONVOLUTIONS}
    chosen = between(nodes, convolutions, {node.name for node in nodes if node.op_type in _GLUE})
    chosen |= {node.name for node in layers}
    return f"^({'|'.join(re.escape(node.output[0]) for node in nodes if node.name in chosen)});"
