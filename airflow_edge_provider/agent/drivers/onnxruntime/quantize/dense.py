"""Balancing and rounding for dense layers, which matter most in transformers.

A few channels of their inputs are far louder than the rest. Those set the activation's one scale, and
they magnify the rounding errors of the weights that they meet. So each channel is divided by a factor
that the weights take on (Xiao et al., SmoothQuant, 2022), and the weights are rounded together, as in
``rounding.py``. Unlike between convolutions, the division is an operator of its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ....batches import Feed
from .graph import by_output_channel, layers
from .wiring import all_graphs

_MAX_INPUTS = 4096  # of one layer. Memory goes with their square, and time with their cube.
_ROWS_AT_ONCE = 512  # since a few make a poor matrix product
_STRENGTH = 0.7  # at 1 the activations are level, and the weights bear all the difference
_QUIETEST = 1 / 256  # a channel that is silent on the calibration data must keep some room
_UNEVEN = 2.5  # the loudest channel over the median one, from which balancing is worth its time


class _Input:
    """What one tensor held, as rows of channels."""

    def __init__(self, channels: int) -> None:
        self.peaks = np.zeros(channels, np.float32)
        self._products = np.zeros((channels, channels))
        self._rows = 0
        self._waiting: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(-1, len(self.peaks))
        rows = rows[np.isfinite(rows).all(1)]  # calibration names a tensor that is not finite
        self.peaks = np.maximum(self.peaks, np.abs(rows).max(0, initial=0))
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self._multiply()

    def _multiply(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting).astype(np.float64), []
            self._products += rows.T @ rows
            self._rows += len(rows)

    def moments(self, divisors: np.ndarray | float) -> np.ndarray:
        """Not about the mean, as a MatMul has no bias to make up for it. The matrix has an inverse."""
        self._multiply()
        rows = max(self._rows, 1)
        moments = self._products / rows / np.outer(divisors, divisors)
        energies = np.diagonal(moments)
        doubt = min(1.0, len(energies) / rows / 16)  # few rows show correlations by chance
        floor = 2e-3 * np.median(energies) + 1e-9 * energies.max() + 1e-20
        return (1 - doubt) * moments + np.diag(doubt * energies + floor)


class DenseSurvey:
    """Watches the inputs of dense layers. ``extra`` adds them to the outputs; ``add`` takes the results."""

    def __init__(self, model: ModelProto) -> None:
        dims = {tensor.name: tensor.dims for tensor in model.graph.initializer}
        nodes = [node for graph in all_graphs(model.graph) for node in graph.node]
        readers = Counter(name for node in nodes for name in node.input)
        self.extra = ModelProto()
        self._layers: dict[str, list[NodeProto]] = defaultdict(list)  # by input
        self._inputs: dict[str, _Input] = {}
        for node in layers(model, "int4"):
            source, weight = node.input[:2]
            channels = by_output_channel(node, np.broadcast_to(0, dims[weight])).shape[1]
            if channels <= _MAX_INPUTS and readers[weight] == 1 and source not in dims:
                self._layers[source].append(node)
                self._inputs[source] = _Input(channels)
        for name in self._inputs:
            self.extra.graph.node.append(helper.make_node("Identity", [name], [f"{name}/watched"]))
            self.extra.graph.output.append(
                helper.make_tensor_value_info(f"{name}/watched", TensorProto.FLOAT, None)
            )

    def add(self, results: Feed) -> None:
        for name, seen in self._inputs.items():
            seen.add(results[f"{name}/watched"])

    def balance(self, model: ModelProto) -> Feed:
        """Change a copy of the watched model, and return what each input's channels are now divided by."""
        graph = model.graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        divisors = {}
        for name, nodes in self._layers.items():
            peaks = self._inputs[name].peaks
            if peaks.max() <= _UNEVEN * np.median(peaks):
                continue
            weights = [numpy_helper.to_array(stored[node.input[1]]).copy() for node in nodes]
            views = [by_output_channel(node, weight) for node, weight in zip(nodes, weights)]
            gains = np.max([np.abs(view).max(0) for view in views], axis=0)
            divisors[name] = _relative(peaks) ** _STRENGTH / _relative(gains) ** (1 - _STRENGTH)
            for node, weight, view in zip(nodes, weights, views):
                view *= divisors[name]
                stored[node.input[1]].CopyFrom(numpy_helper.from_array(weight, node.input[1]))

        changed = {node.name for name in divisors for node in self._layers[name]}
        pending = dict(divisors)
        for index in range(len(graph.node) + len(divisors)):
            node = graph.node[index]
            if node.name in changed and node.input[0] in divisors:
                source, balanced = node.input[0], f"{node.input[0]}/balanced"
                node.input[0] = balanced
                if source in pending:
                    factors = numpy_helper.from_array(1 / pending.pop(source), f"{balanced}/factors")
                    graph.initializer.append(factors)
                    graph.value_info.append(helper.make_tensor_value_info(balanced, TensorProto.FLOAT, None))
                    graph.node.insert(
                        index, helper.make_node("Mul", [source, factors.name], [balanced], balanced)
                    )
        return divisors

    def covariances(self, divisors: Mapping[str, np.ndarray]) -> Feed:
        """By layer name, as ``PatchSurvey`` gives them."""
        found: Feed = {}
        for name, seen in self._inputs.items():
            matrix = seen.moments(divisors.get(name, 1.0))[None]
            found.update((node.name, matrix) for node in self._layers[name])
        return found


def _relative(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes / (sizes.max() or 1), _QUIETEST).astype(np.float32)
