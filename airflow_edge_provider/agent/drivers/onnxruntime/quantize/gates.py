"""Products of a feature map and a gate between 0 and 1: hard-swish and squeeze-and-excitation.

ONNX Runtime's CPU has no integer hard sigmoid. But a depthwise convolution with one weight for each
channel can scale and shift, and its 8-bit output saturates, which together make one. The same
convolution lets a gate see its input's true values after equalization has divided the channels.
"""

from __future__ import annotations

from typing import Collection, Iterator, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper

from .wiring import Wiring, attribute, is_op

_SIGMOID_FLAT = 7.0  # from here on, a sigmoid is within a quarter of an 8-bit step of 0 or 1
_GELU_FLAT = 4.0  # below minus this, GELU is as near to 0
_RESTORED = "/restored"  # ends the name of the Mul that undoes equalization for a gate


class Gate(NamedTuple):
    product: NodeProto  # the Mul
    function: NodeProto  # the Sigmoid or HardSigmoid
    source: str  # the other factor
    restore: NodeProto | None  # in an equalized model, the Mul between the source and the function

    @property
    def is_activation(self) -> bool:
        """Whether the source is gated by itself, as in hard-swish."""
        return self.restore is not None or self.function.input[0] == self.source

    @property
    def is_hard(self) -> bool:
        return self.function.op_type == "HardSigmoid"

    @property
    def slope(self) -> tuple[float, float]:
        """The inputs between which the function is not flat."""
        if not self.is_hard:
            return -_SIGMOID_FLAT, _SIGMOID_FLAT
        alpha, beta = _coefficients(self.function)
        return -beta / alpha, (1 - beta) / alpha


def find_gates(wiring: Wiring) -> Iterator[Gate]:
    """Those on feature maps whose channels are known."""
    for function in wiring.graph.node:
        if not is_op(function, "Sigmoid", "HardSigmoid") or _coefficients(function)[0] <= 0:
            continue
        product, shape = wiring.only_reader(function.output[0]), wiring.shape(function.input[0])
        if product is not None and is_op(product, "Mul") and len(shape) > 2 and shape[1]:
            [source] = (name for name in product.input if name != function.output[0])
            restore = wiring.writers[function.input[0]] if function.input[0].endswith(_RESTORED) else None
            yield Gate(product, function, source, restore)


def restore_inputs(wiring: Wiring, gates: Collection[Gate], divisors: dict[str, np.ndarray]) -> None:
    """Give these activations' functions back what their sources were divided by."""
    changes = {}
    for gate in gates:
        name = wiring.declare_like(restored_name(gate), gate.source)
        factors = divisors[gate.source].reshape(-1, *[1] * (len(wiring.shape(gate.source)) - 2))
        gate.function.input[0] = name
        restore = helper.make_node(
            "Mul", [gate.source, wiring.write(f"{name}/factors", factors)], [name], name
        )
        changes[gate.function.name] = [restore, gate.function]
    wiring.replace(changes)


def restored_name(gate: Gate) -> str:
    return gate.function.name + _RESTORED


def useful_ranges(model: ModelProto) -> dict[str, tuple[np.ndarray | float, float]]:
    """For tensors that only a gate or an activation reads: the values beyond which nothing changes."""
    wiring = Wiring(model)
    found: dict[str, tuple[np.ndarray | float, float]] = {}
    for node in model.graph.node:
        if node.op_type in ("Gelu", "QuickGelu") and wiring.only_reader(node.input[0]):
            is_silu = node.op_type == "QuickGelu" and attribute(node, "alpha", 1.702) >= 1
            if is_silu or node.op_type == "Gelu":
                found[node.input[0]] = -_SIGMOID_FLAT if is_silu else -_GELU_FLAT, np.inf
    for gate in find_gates(wiring):
        low, high = gate.slope
        if wiring.only_reader(gate.function.input[0]):
            found[gate.function.input[0]] = low, high
        if gate.is_activation and len(wiring.readers[gate.source]) == 2:
            found[gate.source] = low / _factors(wiring, gate), np.inf
    return found


def lower_gates(
    model: ModelProto, nodes: set[str], ranges: dict[str, tuple[float, float]], integer: bool
) -> None:
    """Give each hard gate its fastest form, and update ``nodes``, which are to be quantized, and ``ranges``.

    Without ``integer``, all of them stay float.
    """
    wiring = Wiring(model)
    changes: dict[str, list[NodeProto]] = {}
    for gate in (gate for gate in find_gates(wiring) if gate.is_hard):
        product, function, _, restore = gate
        if integer and {product.name, function.name} <= nodes:
            changes[function.name] = [_as_convolution(wiring, gate)]
            changes.update({restore.name: []} if restore else {})
            ranges[function.output[0]] = 0, 1
            continue
        nodes.discard(function.name)
        if gate.is_activation:
            nodes.discard(product.name)
        if restore:
            nodes.discard(restore.name)
            changes[product.name] = _fusable(wiring, gate)
    wiring.replace(changes)


def _as_convolution(wiring: Wiring, gate: Gate) -> NodeProto:
    """It stands for the hard sigmoid and the restoring Mul, once its output is quantized from 0 to 1."""
    function, name = gate.function, gate.function.name
    alpha, beta = _coefficients(function)
    _, channels, *sizes = wiring.shape(function.input[0])
    weight = np.full(channels, alpha * _factors(wiring, gate), np.float32).reshape(-1, 1, *[1] * len(sizes))
    inputs = [
        gate.source if gate.restore else function.input[0],
        wiring.write(f"{name}/weight", weight),
        wiring.write(f"{name}/bias", np.full(channels, beta, np.float32)),
    ]
    return helper.make_node("Conv", inputs, function.output, name, group=channels)


def _fusable(wiring: Wiring, gate: Gate) -> list[NodeProto]:
    """The activation on the restored values, in the form that the runtime fuses, and then the division."""
    assert gate.restore
    name, result = gate.product.name, gate.product.output[0]
    whole = wiring.declare_like(f"{name}/undivided", result)
    inverse = wiring.write(f"{name}/inverse", 1 / wiring.read(gate.restore.input[1]))
    return [
        helper.make_node("Mul", [gate.function.input[0], gate.function.output[0]], [whole], name),
        helper.make_node("Mul", [whole, inverse], [result], f"{name}/divide"),
    ]


def _factors(wiring: Wiring, gate: Gate) -> np.ndarray | float:
    return wiring.read(gate.restore.input[1]).ravel() if gate.restore else 1.0


def _coefficients(function: NodeProto) -> tuple[float, float]:
    return attribute(function, "alpha", 0.2), attribute(function, "beta", 0.5)
