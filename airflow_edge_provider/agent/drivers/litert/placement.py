"""Which operators of a TFLite model get INT8 activations, and which only INT8 weights, by recipe.

This runs in the converter's environment. Operators go by their positions.
"""

from __future__ import annotations

from typing import Collection, NamedTuple

from onnx import helper

from ..onnxruntime.quantize.graph import between
from .depthwise import is_band
from .graph import CONVOLUTIONS, LAYERS, Graph, Operator

# Operators that can stay in INT8 between two convolutions, which saves converting there and back.
_GLUE = {
    *("ADD", "MUL", "CONCATENATION", "SPLIT", "SLICE", "STRIDED_SLICE", "RESHAPE", "TRANSPOSE"),
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("PAD", "PADV2", "MIRROR_PAD", "RELU", "LOGISTIC", "TANH", "HARD_SWISH", "GELU"),
}
# XNNPACK has these only in float, and LiteRT's own INT8 kernels are many times slower. Between two INT8
# tensors, XNNPACK turns a float activation function and its conversions into one table lookup.
_FASTER_IN_FLOAT = {"HARD_SWISH", "GELU", "RELU", "AVERAGE_POOL_2D"}
# With fewer weights, a layer takes as long to scale its input as to multiply in float, and saves no space.
_MIN_DYNAMIC_WEIGHTS = 4096


class Placement(NamedTuple):
    static: set[int]  # INT8 throughout
    dynamic: set[int]  # layers with INT8 weights, which scale their float input as they run


def place(graph: Graph, kind: str, float_layers: Collection[int]) -> Placement:
    """``float_layers`` keep float activations. In the recipe ``mixed`` they may still have INT8 weights."""
    operators = dict(enumerate(graph.operators))
    layers = {position for position, operator in operators.items() if _has_weights(graph, operator)}
    layers -= {position for position in layers if is_band(graph, operators[position])}  # sums need float
    if kind == "full":
        return Placement(set(operators), set())
    # XNNPACK has no dynamic depthwise convolution, and its weights are few.
    scalable = {position for position in layers if graph.kind(operators[position]) != "DEPTHWISE_CONV_2D"}
    if kind == "dynamic":
        return Placement(set(), scalable - set(float_layers))
    if kind == "convolutions":
        return Placement(_with_glue(graph, layers - set(float_layers)), set())

    static = _with_glue(graph, {p for p in layers - set(float_layers) if _is_static_for_cpu(graph, p)})
    static -= {position for position in static if graph.kind(operators[position]) in _FASTER_IN_FLOAT}
    large = {p for p in scalable if graph.size(operators[p].inputs[1]) >= _MIN_DYNAMIC_WEIGHTS}
    return Placement(static, large - static)


def _is_static_for_cpu(graph: Graph, position: int) -> bool:
    """Only convolutions of feature maps gain from fixed ranges. Other layers are as fast when dynamic.

    That leaves out classifiers, squeeze-and-excitation gates, and the dense layers of attention blocks.
    """
    operator = graph.operators[position]
    return graph.kind(operator) in CONVOLUTIONS and not graph.is_vector(operator.outputs[0])


def _has_weights(graph: Graph, operator: Operator) -> bool:
    return graph.kind(operator) in LAYERS and graph.constant(operator.inputs[1]) is not None


def _with_glue(graph: Graph, layers: set[int]) -> set[int]:
    nodes = [
        helper.make_node(graph.kind(op), list(map(str, op.inputs)), list(map(str, op.outputs)), str(position))
        for position, op in enumerate(graph.operators)
    ]
    convolutions = {str(position) for position in layers if nodes[position].op_type in CONVOLUTIONS}
    glue = {node.name for node in nodes if node.op_type in _GLUE}
    chosen = layers | set(map(int, between(nodes, convolutions, glue)))
    written = {tensor for position in chosen for tensor in graph.operators[position].outputs}
    read = {graph.operators[position].inputs[0] for position in layers}
    for position, operator in enumerate(graph.operators):
        kind = graph.kind(operator)
        pools = kind == "MEAN" and operator.inputs[0] in written and graph.is_vector(operator.outputs[0])
        # Pooling first leaves little to convert, and a convolution takes over a PAD that is next to it.
        if pools or (kind == "PAD" and operator.outputs[0] in read):
            chosen.add(position)
    return chosen
