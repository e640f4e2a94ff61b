"""Rewrites onnx2tf's float graph with fewer and faster operators. It computes the same.

This runs in the converter's environment, for every precision.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from . import pointwise
from .depthwise import split_large_filters
from .graph import CONVOLUTIONS, OUTPUT_CHANNEL_AXIS, Clamp, Graph, Operator, clamp_of
from .transposes import cancel_transposes

_FUSABLE_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")
_KEEP_DIMS_FULLY_CONNECTED_VERSION = 5

_FAR = np.geomspace(8, 1e6, 60)
_X = np.concatenate([-_FAR, np.linspace(-8, 8, 321), _FAR])
# Each operator, with its options and its values at _X.
_ACTIVATIONS = (
    ("HARD_SWISH", None, pointwise.hard_swish(_X)),
    ("GELU", schema.GeluOptionsT(approximate=False), pointwise.gelu(_X)),
    ("GELU", schema.GeluOptionsT(approximate=True), pointwise.approximate_gelu(_X)),
)


def simplify(model: Any, *, for_cpu: bool = True) -> None:
    graph = Graph(model)
    for step in (
        cancel_transposes,
        fuse_activations,
        replace_unit_clamps,
        make_matmuls_dense,
        fold_into_layers,
        simplify_pads,
        *([split_large_filters] if for_cpu else []),
    ):
        step(graph)
        graph.prune()


def fuse_activations(graph: Graph) -> None:
    """Replace arithmetic that amounts to GELU or hard-swish. onnx2tf writes a GELU as 24 operators."""
    readers, fused = graph.readers(), {}
    for source in graph.activations(list(readers)):
        for tensor, values in pointwise.functions_of(graph, source, readers, _X).items():
            for kind, options, expected in _ACTIVATIONS:
                if np.allclose(values, expected, rtol=1e-5, atol=1e-5):
                    fused[tensor] = graph.operator(kind, [source], tensor, options)
    graph.operators = [fused.get(op.outputs[0], op) if op.outputs else op for op in graph.operators]


def replace_unit_clamps(graph: Graph) -> None:
    """A hard sigmoid ends in RELU_0_TO_1, which XNNPACK and the quantizer lack. It is RELU6(6x) / 6."""
    operators = []
    for operator in graph.operators:
        if graph.kind(operator) != "RELU_0_TO_1":
            operators.append(operator)
            continue
        source, output = operator.inputs[0], operator.outputs[0]
        clamped = graph.add_activation(output)
        six, sixth = (graph.add_constant(np.array([factor], np.float32)) for factor in (6, 1 / 6))
        operators += [
            graph.operator("MUL", [source, six], clamped, schema.MulOptionsT(Clamp.RELU6)),
            graph.operator("MUL", [clamped, sixth], output, schema.MulOptionsT()),
        ]
    graph.operators = operators


def make_matmuls_dense(graph: Graph) -> None:
    """Turn each product with a stored matrix from BATCH_MATMUL, which onnx2tf writes, into FULLY_CONNECTED.

    Only that has a bias, and a scale for each channel of INT8 weights.
    """
    transposed: dict[int, int] = {}
    for position, operator in enumerate(graph.operators):
        options = operator.builtinOptions
        if graph.kind(operator) != "BATCH_MATMUL" or (options and (options.adjX or options.adjY)):
            continue
        source, matrix = operator.inputs
        weight = graph.constant(matrix)
        if weight is None or weight.ndim != 2 or not graph.is_float(matrix):
            continue
        if matrix not in transposed:
            transposed[matrix] = graph.add_constant(weight.T, graph.name(matrix))
        graph.operators[position] = graph.operator(
            "FULLY_CONNECTED",
            [source, transposed[matrix], -1],  # no bias
            operator.outputs[0],
            schema.FullyConnectedOptionsT(keepNumDims=True),
            _KEEP_DIMS_FULLY_CONNECTED_VERSION,
        )


def fold_into_layers(graph: Graph) -> None:
    """Merge clamps, and products or sums with one constant for each channel, into the operator before."""
    readers, writers, kept = graph.readers(), graph.writers(), []
    for operator in graph.operators:
        sources = graph.activations(operator.inputs)
        before = writers.get(sources[0]) if len(sources) == 1 and len(readers[sources[0]]) == 1 else None
        if before and clamp_of(before) == Clamp.NONE and _absorbs(graph, before, operator):
            before.outputs = operator.outputs
            writers[operator.outputs[0]] = before
        else:
            kept.append(operator)
    graph.operators = kept


def _absorbs(graph: Graph, before: Operator, operator: Operator) -> bool:
    """Make ``before`` compute the operator's result too, if it can."""
    kind, axis = graph.kind(operator), OUTPUT_CHANNEL_AXIS.get(graph.kind(before))
    if kind in _FUSABLE_CLAMPS and (axis is not None or graph.kind(before) in ("ADD", "SUB", "MUL")):
        before.builtinOptions.fusedActivationFunction = getattr(Clamp, kind)
        return True
    if kind not in ("ADD", "MUL") or axis is None:
        return False
    shape, weight = graph.shape(before.outputs[0]), graph.constant(before.inputs[1])
    values = graph.constant(operator.inputs[operator.inputs[0] == before.outputs[0]])
    if weight is None or values is None or graph.shape(operator.outputs[0]) != shape:
        return False
    channels = weight.shape[axis]
    has_bias = len(before.inputs) > 2 and before.inputs[2] >= 0
    bias = graph.constant(before.inputs[2]) if has_bias else np.zeros(channels, np.float32)
    if bias is None or not (values.size == 1 or values.size == values.shape[-1] == channels):
        return False
    values = values.reshape(-1)
    if kind == "MUL":
        # A dense layer is known by its weight's values, and a copy of a shared weight would grow the file.
        shared = sum(before.inputs[1] in other.inputs for other in graph.operators) > 1
        if shared or graph.kind(before) not in CONVOLUTIONS:
            return False
        scaled = np.moveaxis(np.moveaxis(weight, axis, -1) * values, -1, axis)
        before.inputs[1] = graph.add_constant(scaled, graph.name(before.inputs[1]))
    before.inputs[2:] = [graph.add_constant(bias * values if kind == "MUL" else bias + values, "bias")]
    before.builtinOptions.fusedActivationFunction = clamp_of(operator) or Clamp.NONE
    return True


def simplify_pads(graph: Graph) -> None:
    """onnx2tf pads before a max pool with PADV2, which XNNPACK lacks. Behind a ReLU, zeros do as well.

    Elsewhere its value becomes a scalar, since the quantizer fails on one of the shape [1].
    """
    readers, writers = graph.readers(), graph.writers()
    for position, operator in enumerate(graph.operators):
        if graph.kind(operator) != "PADV2" or (value := graph.constant(operator.inputs[2])) is None:
            continue
        before, output = writers.get(operator.inputs[0]), operator.outputs[0]
        pooled = all(reader and graph.kind(reader) == "MAX_POOL_2D" for reader in readers[output])
        if pooled and value.item() <= 0 and before and clamp_of(before) in (Clamp.RELU, Clamp.RELU6):
            graph.operators[position] = graph.operator("PAD", operator.inputs[:2], output)
        else:
            operator.inputs[2] = graph.add_constant(value.reshape(()))
