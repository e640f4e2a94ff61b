"""Cross-layer equalization between convolutions. The float model computes the same, and rounds better.

An activation has one scale for all its channels, so a single loud channel leaves the others a few
levels. ReLU, pooling and addition commute with a positive factor on a channel, so the convolutions
before them can divide by it and the ones after them multiply, at no cost when the model runs.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Mapping, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, numpy_helper

from ....batches import Feed
from .graph import all_graphs, layers
from .ranges import Observed

_COMMUTING_OPS = frozenset(("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu"))
# A channel that is silent on the calibration data may not be on other data, and must keep some room.
_QUIETEST = 1 / 32
# At 1 the activations are level and the weights bear all the difference. Activations lose more.
_STRENGTH = 0.75


@dataclass
class Span:
    """Tensors that must share their factors, such as one stage's residual stream."""

    tensors: list[str] = field(default_factory=list)
    rounded: list[str] = field(default_factory=list)  # those of them whose loudness matters
    writers: list[NodeProto] = field(default_factory=list)
    readers: list[NodeProto] = field(default_factory=list)


def equalize_channels(model: ModelProto, spans: Sequence[Span], observed: Mapping[str, Observed]) -> Feed:
    """Change the weights, and return what each tensor's channels are now divided by."""
    divisors = {}
    stored = {tensor.name: tensor for tensor in model.graph.initializer}

    def read(name: str) -> np.ndarray:
        return numpy_helper.to_array(stored[name])

    def write(name: str, array: np.ndarray) -> None:
        stored[name].CopyFrom(numpy_helper.from_array(array.astype(np.float32), name))

    for span in spans:
        seen = [observed[name] for name in span.rounded]
        loudness = [np.maximum(stats.highs, -stats.lows) for stats in seen]
        if not (all(stats.finite for stats in seen) and all(peaks.any() for peaks in loudness)):
            continue  # calibration names the tensor that is at fault
        channels = len(loudness[0])
        gains = [_gains(_by_input(read(node.input[1]), channels)) for node in span.readers]
        factors = _relative(loudness) ** _STRENGTH / _relative(gains) ** (1 - _STRENGTH)
        factors = factors.astype(np.float32)
        for node in span.writers:
            for name in filter(None, node.input[1:]):
                write(name, (read(name).T / factors).T)
        for node in span.readers:
            weight = read(node.input[1])
            view = _by_input(weight, channels)
            write(node.input[1], (view * factors.reshape(len(view), 1, -1, 1)).reshape(weight.shape))
        divisors.update(dict.fromkeys(span.tensors, factors))
    return divisors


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


def find_spans(model: ModelProto) -> list[Span]:
    finder = _SpanFinder(model)
    starts = (node.output[0] for node in model.graph.node if node.name in finder.convolutions)
    return [span for span in map(finder.span_from, starts) if span]


class _SpanFinder:
    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self._uses = uses = _uses(graph)
        self._stored = stored = {tensor.name: tensor for tensor in graph.initializer}
        self.convolutions = {
            node.name
            for node in layers(model, "static")
            if node.op_type == "Conv"
            and all(name in stored and len(uses[name]) == 1 for name in node.input[1:] if name)
        }
        self._commuting = {
            node.name
            for node in graph.node
            if node.op_type in _COMMUTING_OPS and node.domain in ("", "ai.onnx") and len(node.output) == 1
        }
        self._makers = {name: node for node in graph.node for name in node.output}
        self._seen: set[str] = set()

    def span_from(self, start: str) -> Span | None:
        """None if an earlier span has this tensor, or if a factor on its channels would change the result."""
        span, closed, pending = Span(), True, [start]
        while pending:
            name = pending.pop()
            if name in self._seen:
                continue
            self._seen.add(name)
            span.tensors.append(name)
            readers = self._uses[name]
            for node, side in [
                (self._makers.get(name), span.writers),
                *((one, span.readers) for one in readers),
            ]:
                if node is not None and node.name in self.convolutions:
                    side.append(node)
                elif node is not None and node.name in self._commuting:
                    pending += [*node.input, *node.output]
                else:
                    closed = False
            # What only a ReLU reads is never rounded on its own.
            if [node and node.op_type for node in readers] != ["Relu"]:
                span.rounded.append(name)
        # An Add may broadcast one channel over many.
        widths = {self._stored[node.input[1]].dims[0] for node in span.writers}
        return span if closed and span.readers and len(widths) == 1 else None


def _uses(graph: GraphProto) -> dict[str, list[NodeProto | None]]:
    """Each tensor's readers. ``None`` stands for the caller, or for the body of some control flow."""
    uses: dict[str, list[NodeProto | None]] = defaultdict(list)
    for value in graph.output:
        uses[value.name].append(None)
    for scope in all_graphs(graph):
        for node in scope.node:
            for name in node.input:
                uses[name].append(node if scope is graph else None)
    return uses
