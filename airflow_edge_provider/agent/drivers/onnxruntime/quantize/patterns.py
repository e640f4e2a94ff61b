"""Exporters spell one operation in many ways. This gives each the spelling that the CPU's recipe knows."""

from __future__ import annotations

import math
from typing import Any

from onnx import ModelProto, NodeProto, helper

from .wiring import Wiring, attribute, is_op


def normalize(model: ModelProto) -> None:
    """The model computes the same afterwards."""
    wiring = Wiring(model)
    rules = {
        "Clip": _hard_sigmoid,
        "Erf": _gelu,
        "HardSwish": _hard_swish,
        "ReduceMean": _global_pool,
        "Sigmoid": _silu,
    }
    changes: dict[str, list[NodeProto]] = {}
    for node in model.graph.node:
        if is_op(node, *rules):
            found = rules[node.op_type](wiring, node)
            if not found.keys() & changes.keys():
                changes.update(found)
    wiring.replace(changes)


def _hard_swish(wiring: Wiring, node: NodeProto) -> dict[str, list[NodeProto]]:
    """As the product of a tensor and its gate."""
    source = node.input[0]
    name = wiring.declare_like(f"{node.name}/gate", source)
    gate = helper.make_node("HardSigmoid", [source], [name], name, alpha=1 / 6, beta=0.5)
    return {node.name: [gate, helper.make_node("Mul", [source, name], node.output, node.name)]}


def _silu(wiring: Wiring, sigmoid: NodeProto) -> dict[str, list[NodeProto]]:
    """As one operator. ONNX Runtime fuses the two by itself, but not after an INT8 convolution."""
    source, product = sigmoid.input[0], wiring.only_reader(sigmoid.output[0])
    if product is None or not (is_op(product, "Mul") and source in product.input):
        return {}
    return _fused(wiring, "QuickGelu", source, [sigmoid, product], alpha=1.0)


def _gelu(wiring: Wiring, erf: NodeProto) -> dict[str, list[NodeProto]]:
    """From ``x * (erf(x / sqrt(2)) + 1) * 0.5``, with the two products in any order. As for SiLU."""
    before, plus = wiring.writers.get(erf.input[0]), wiring.only_reader(erf.output[0])
    scaled, shifted = _affine(wiring, before), _affine(wiring, plus)
    if not (before and plus and scaled and shifted and wiring.only_reader(erf.input[0])):
        return {}
    if not math.isclose(scaled[1], math.sqrt(0.5), rel_tol=1e-6) or shifted[1:] != (1, 1):
        return {}
    source, nodes = scaled[0], [before, erf, plus]
    factors: list[str] = []
    while len(factors) < 2 and (product := wiring.only_reader(nodes[-1].output[0])) and is_op(product, "Mul"):
        [other] = (name for name in product.input if name != nodes[-1].output[0])
        if wiring.only_reader(other) and _affine(wiring, wiring.writers.get(other)) == (source, 0.5, 0):
            nodes.append(wiring.writers[other])
            factors += [source, "half"]
        else:
            factors.append("half" if _scalar(wiring, other) == 0.5 else other)
        nodes.append(product)
    return _fused(wiring, "Gelu", source, nodes) if sorted(factors) == sorted([source, "half"]) else {}


def _fused(
    wiring: Wiring, op_type: str, source: str, nodes: list[NodeProto], **attributes: Any
) -> dict[str, list[NodeProto]]:
    if not (is_op(wiring.writers.get(source), "Conv") and wiring.is_float(source)):
        return {}
    last, domain = nodes[-1], wiring.use_contrib_operators()
    fused = helper.make_node(op_type, [source], last.output, last.name, domain=domain, **attributes)
    return {node.name: [fused] if node is last else [] for node in nodes}


def _hard_sigmoid(wiring: Wiring, clip: NodeProto) -> dict[str, list[NodeProto]]:
    """From such forms as ``relu6(x + 3) / 6`` and ``x * relu6(x + 3) / 6``."""
    low, high = (_scalar(wiring, name) for name in [*clip.input[1:], "", ""][:2])
    if low != 0 or not high or high < 0:
        return {}
    source, alpha, beta = clip.input[0], 1 / high, 0.0
    changes: dict[str, list[NodeProto]] = {}
    while wiring.only_reader(source) and (step := _affine(wiring, wiring.writers.get(source))):
        changes[wiring.writers[source].name] = []
        source, alpha, beta = step[0], alpha * step[1], beta + alpha * step[2]
    if alpha <= 0 or beta <= 0:
        return {}
    gate = helper.make_node("HardSigmoid", [source], clip.output, clip.name, alpha=alpha, beta=beta)
    changes[clip.name] = [gate]
    if high == 1:
        return changes

    last, after = gate, wiring.only_reader(clip.output[0])
    if after is not None and is_op(after, "Mul") and not _affine(wiring, after):
        last = helper.make_node("Mul", after.input, after.output, after.name)
        changes[after.name] = [last]
        after = wiring.only_reader(after.output[0])
    step = _affine(wiring, after)
    if after is None or not step or step[2] or not math.isclose(step[1] * high, 1, rel_tol=1e-6):
        return {}
    last.output[0] = after.output[0]
    return {**changes, after.name: []}


def _global_pool(wiring: Wiring, node: NodeProto) -> dict[str, list[NodeProto]]:
    """A mean over a whole feature map has an integer kernel only under this name."""
    source = node.input[0]
    shape = wiring.shape(source)
    axes = wiring.constant(node.input[1]) if node.input[1:] else attribute(node, "axes", None)
    if len(shape) < 4 or axes is None or not wiring.is_float(source):
        return {}
    if sorted(axis % len(shape) for axis in axes) != list(range(2, len(shape))):
        return {}
    if attribute(node, "keepdims", 1):
        return {node.name: [helper.make_node("GlobalAveragePool", [source], node.output, node.name)]}
    pooled = wiring.declare(f"{node.name}/pooled", [*shape[:2], *[1] * (len(shape) - 2)])
    pool = helper.make_node("GlobalAveragePool", [source], [pooled], node.name)
    return {node.name: [pool, helper.make_node("Flatten", [pooled], node.output, f"{node.name}/flat")]}


def _affine(wiring: Wiring, node: NodeProto | None) -> tuple[str, float, float] | None:
    """The tensor, factor and offset of a node that multiplies by one number or adds one."""
    if node is None or not is_op(node, "Add", "Mul", "Div"):
        return None
    orders = [list(node.input)] if node.op_type == "Div" else [list(node.input), list(node.input)[::-1]]
    for source, other in orders:
        value = _scalar(wiring, other)
        if value and wiring.is_float(source) and wiring.shape(source) == wiring.shape(node.output[0]):
            factor = {"Add": 1.0, "Mul": value, "Div": 1 / value}[node.op_type]
            return source, factor, value if node.op_type == "Add" else 0.0
    return None


def _scalar(wiring: Wiring, name: str) -> float | None:
    if name in wiring.stored and math.prod(wiring.stored[name].dims) != 1:
        return None
    value = wiring.constant(name)
    return float(value.item()) if value is not None and value.size == 1 else None
