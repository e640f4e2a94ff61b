"""Cross-layer equalization between convolutions. The float model computes the same, and rounds better.

An activation has one scale for all its channels, so a single loud channel leaves the others a few
levels. ReLU, pooling, addition and the product with a gate commute with a positive factor on a channel,
so the convolutions before them can divide by it and the ones after them multiply, at no cost when the
model runs. In hard-swish the gate must see the undivided values, which costs one more operator.
"""

from __future__ import annotations

import copy
from typing import Sequence

import numpy as np
from onnx import ModelProto

from ....batches import Feed
from .gates import find_gates, restore_inputs, restored_name
from .graph import layers
from .ranges import Observed
from .wiring import Span, Wiring, is_op

_COMMUTING_OPS = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu")
# A channel that is silent on the calibration data may not be on other data, and must keep some room.
_QUIETEST = 1 / 32
# At 1 the activations are level and the weights bear all the difference. Activations lose more.
_STRENGTH = 0.75


class Equalizer:
    def __init__(self, model: ModelProto, *, across_hard_swish: bool) -> None:
        self._wiring = wiring = Wiring(model)
        ends = {
            node.name
            for node in layers(model, "static")
            if node.op_type == "Conv" and wiring.owns_weights(node)
        }
        ties = {
            node.name: [*node.input, *node.output]
            for node in model.graph.node
            if is_op(node, *_COMMUTING_OPS) and len(node.output) == 1
        }
        gates = [
            gate
            for gate in find_gates(wiring)
            if not gate.is_activation or (gate.is_hard and across_hard_swish)
        ]
        ties.update((gate.product.name, [gate.source, *gate.product.output]) for gate in gates)
        self._activations = [gate for gate in gates if gate.is_activation]
        ties.update((gate.function.name, [gate.source]) for gate in self._activations)
        self._spans = list(wiring.spans(ends, ties))

        self.maps = [name for span in self._spans for name in span.tensors]  # that it may divide
        self.needs = [name for span in self._spans for name in self._rounded(span)]  # to have been observed

    def apply(self, observed: dict[str, Observed]) -> Feed:
        """Change the model and what was seen of it. Returns what each tensor's channels are divided by."""
        divisors: Feed = {}
        for span in self._spans:
            if (factors := self._factors(span, [observed[name] for name in self._rounded(span)])) is not None:
                self._rescale(span, factors)
                divisors.update(dict.fromkeys(span.tensors, factors))
        gates = [gate for gate in self._activations if gate.source in divisors]
        observed.update((restored_name(gate), copy.copy(observed[gate.source])) for gate in gates)
        for name in observed.keys() & divisors.keys():
            observed[name].divide(divisors[name])
        restore_inputs(self._wiring, gates, divisors)
        return divisors

    def _rounded(self, span: Span) -> list[str]:
        """What only a ReLU reads is never rounded on its own."""
        return [name for name in span.tensors if not is_op(self._wiring.only_reader(name), "Relu")]

    def _factors(self, span: Span, seen: Sequence[Observed]) -> np.ndarray | None:
        loudness = [np.maximum(stats.highs, -stats.lows) for stats in seen]
        if not (all(stats.finite for stats in seen) and all(peaks.any() for peaks in loudness)):
            return None  # calibration names the tensor that is at fault
        channels = len(loudness[0])
        gains = [_gains(_by_input(self._wiring.read(node.input[1]), channels)) for node in span.readers]
        factors = _relative(loudness) ** _STRENGTH / _relative(gains) ** (1 - _STRENGTH)
        return factors.astype(np.float32)

    def _rescale(self, span: Span, factors: np.ndarray) -> None:
        wiring = self._wiring
        for node in span.writers:
            for name in filter(None, node.input[1:]):
                wiring.write(name, (wiring.read(name).T / factors).T)
        for node in span.readers:
            weight = wiring.read(node.input[1])
            view = _by_input(weight, len(factors))
            wiring.write(node.input[1], (view * factors.reshape(len(view), 1, -1, 1)).reshape(weight.shape))


def _by_input(weight: np.ndarray, channels: int) -> np.ndarray:
    """A Conv's weight as [group, output in it, input in it, position]."""
    groups = channels // weight.shape[1]
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _gains(view: np.ndarray) -> np.ndarray:
    """For each input channel, how much of an output channel's range its weights take."""
    sizes = np.abs(view).max(3)
    shares = sizes / np.maximum(sizes.max(2, keepdims=True), np.finfo(np.float32).tiny)
    return np.sqrt(np.mean(shares**2, axis=1)).reshape(-1)


def _relative(rows: Sequence[np.ndarray]) -> np.ndarray:
    return np.maximum(np.max([row / (row.max() or 1) for row in rows], axis=0), _QUIETEST)
