"""Adds channels that change nothing, where the CPU's fast integer convolutions need a round number."""

from __future__ import annotations

from typing import Collection, Literal

import numpy as np
from onnx import ModelProto, NodeProto, helper

from .wiring import Span, Wiring, attribute, is_op

_DEPTHWISE_BLOCK = 16  # with any other number of channels, a depthwise convolution takes five times as long
_FEWEST_CHANNELS = 8
_COLOURS = 3  # with a fourth channel, the first convolution takes half as long
_UNARY_OPS = (
    *("AveragePool", "Clip", "Gelu", "GlobalAveragePool", "HardSigmoid", "LeakyRelu"),
    *("MaxPool", "Mish", "QuickGelu", "Relu", "Sigmoid", "Tanh"),
)


def pad_depthwise(model: ModelProto, quantized: Collection[str]) -> None:
    """The new channels repeat the last one, so ranges stay as they are, and are read with weights of zero."""
    wiring = Wiring(model)
    convolutions = [node for node in model.graph.node if is_op(node, "Conv") and wiring.owns_weights(node)]
    ends = {node.name for node in convolutions if attribute(node, "group", 1) == 1}
    depthwise = [node for node in convolutions if node.name not in ends and _is_depthwise(wiring, node)]
    unary = [node for node in model.graph.node if node.op_type in _UNARY_OPS and len(node.output) == 1]
    ties = {node.name: [node.input[0], node.output[0]] for node in [*depthwise, *unary]}
    for node in model.graph.node:
        if is_op(node, "Add", "Mul") and all(_can_grow(wiring, name) for name in node.input):
            ties[node.name] = [name for name in [*node.input, *node.output] if name not in wiring.stored]
    for span in wiring.spans(ends, ties):
        channels = wiring.stored[span.writers[0].input[1]].dims[0]
        gains = any(node.name in quantized and node.input[0] in span.tensors for node in depthwise)
        if gains and channels >= _FEWEST_CHANNELS and channels % _DEPTHWISE_BLOCK:
            _pad_span(wiring, span, -channels % _DEPTHWISE_BLOCK)


def _is_depthwise(wiring: Wiring, node: NodeProto) -> bool:
    return list(wiring.stored[node.input[1]].dims[:2]) == [attribute(node, "group", 1), 1]


def pad_image(model: ModelProto, quantized: Collection[str], ranges: dict[str, tuple[float, float]]) -> None:
    """Only where the model's input goes straight in: after a Transpose, padding is slower than it gains."""
    wiring = Wiring(model)
    changes = {}
    for image in (value.name for value in model.graph.input):
        node = wiring.only_reader(image)
        if node is None or node.name not in quantized or not is_op(node, "Conv"):
            continue
        weight = wiring.read(node.input[1])
        overlaps = max(attribute(node, "strides", [1])) < max(weight.shape[2:])
        if weight.shape[1] == _COLOURS and attribute(node, "group", 1) == 1 and overlaps:
            name = node.input[0] = wiring.declare(f"{image}/padded", [])
            ranges[name] = ranges[image]
            node.input[1] = wiring.write(f"{name}/weight", _grown(weight, 1, 1, "constant"))
            pads = np.zeros((2, weight.ndim), np.int64)
            pads[1, 1] = 1
            pad = helper.make_node("Pad", [image, wiring.write(f"{name}/pads", pads.ravel())], [name], name)
            changes[node.name] = [pad, node]
    wiring.replace(changes)


def _can_grow(wiring: Wiring, name: str) -> bool:
    """An activation, or a constant of its reader's own with one value for each channel."""
    if name not in wiring.stored:
        return True
    node, dims = wiring.only_reader(name), list(wiring.stored[name].dims)
    shape = wiring.shape(node.output[0]) if node else []
    return len(shape) > 2 and dims == [shape[1], *[1] * (len(shape) - 2)]


def _pad_span(wiring: Wiring, span: Span, extra: int) -> None:
    for node in span.readers:
        wiring.write(node.input[1], _grown(wiring.read(node.input[1]), 1, extra, "constant"))
    for tensor in span.tensors:
        node = wiring.writers[tensor]
        if node.op_type in ("Conv", "Add", "Mul"):
            for name in (name for name in node.input if name in wiring.stored):
                wiring.write(name, _grown(wiring.read(name), 0, extra, "edge"))
        for groups in (each for each in node.attribute if each.name == "group" and each.i > 1):
            groups.i += extra
        if wiring.shape(tensor)[1:] and wiring.shape(tensor)[1]:
            wiring.types[tensor].tensor_type.shape.dim[1].dim_value += extra


def _grown(array: np.ndarray, axis: int, extra: int, mode: Literal["constant", "edge"]) -> np.ndarray:
    return np.pad(array, [(0, extra if each == axis else 0) for each in range(array.ndim)], mode)
