"""Balancing and rounding for dense layers, which matter most in transformers.

A few channels of their inputs are far louder than the rest. Those set the activation's one scale, and
they magnify the rounding errors of the weights that they meet. So each channel is divided by a factor
that the weights take on (Xiao et al., SmoothQuant, 2022), and the weights are rounded together, as in
``rounding.py``. Unlike between convolutions, the division is an operator of its own.
"""

from __future__ import annotations

import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Iterator, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ....batches import Feed
from . import weights
from .graph import by_output_channel, layers
from .wiring import all_graphs

_MAX_INPUTS = 4096  # of one layer. Memory goes with their square, and time with their cube.
_ROWS_AT_ONCE = 512  # since a few make a poor matrix product
_STRENGTH = 0.7  # at 1 the activations are level, and the weights bear all the difference
_QUIETEST = 1 / 256  # a channel that is silent on the calibration data must keep some room
_UNEVEN = 2.5  # the loudest channel over the median one, from which balancing is worth its time


class _Input:
    """What one tensor held, as rows of channels.

    The sums of their products lie in a file: for all of a transformer's layers, they outweigh the model.
    """

    def __init__(self, channels: int, file: Path) -> None:
        self.peaks = np.zeros(channels, np.float32)
        self.divisors: np.ndarray | float = 1.0  # of the channels, once they are balanced
        self._file = file
        file.touch()
        self._rows = 0
        self._waiting: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(-1, len(self.peaks))
        rows = rows[np.isfinite(rows).all(1)]  # calibration names a tensor that is not finite
        self.peaks = np.maximum(self.peaks, np.abs(rows).max(0, initial=0))
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self.multiply()

    def multiply(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting).astype(np.float64), []
            products = self._products()
            products += rows.T @ rows
            with self._file.open("r+b") as file:  # in place, which the disk need not follow each time
                file.write(products.data)
            self._rows += len(rows)

    def _products(self) -> np.ndarray:
        shape = len(self.peaks), len(self.peaks)
        return np.fromfile(self._file).reshape(shape) if self._rows else np.zeros(shape)

    def moments(self) -> np.ndarray:
        """Not about the mean, as a MatMul has no bias to make up for it. The matrix has an inverse."""
        rows, moments = max(self._rows, 1), self._products()
        moments /= rows
        moments /= np.outer(self.divisors, self.divisors)
        energies = np.diagonal(moments).copy()
        doubt = min(1.0, len(energies) / rows / 16)  # few rows show correlations by chance
        floor = 2e-3 * np.median(energies) + 1e-9 * energies.max() + 1e-20
        moments *= 1 - doubt
        moments[np.diag_indices_from(moments)] += doubt * energies + floor
        return moments


class _Covariances(Mapping[str, np.ndarray]):
    """By layer name. Each is computed when it is asked for, and not kept."""

    def __init__(self, inputs: Mapping[str, _Input], others: Mapping[str, np.ndarray]) -> None:
        self._sources: dict[str, _Input | np.ndarray] = {**others, **inputs}

    def __getitem__(self, layer: str) -> np.ndarray:
        source = self._sources[layer]
        return source.moments()[None] if isinstance(source, _Input) else source

    def __contains__(self, layer: object) -> bool:
        return layer in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


class DenseSurvey:
    """Watches the inputs of dense layers. ``extra`` adds them to the outputs; ``add`` takes the results."""

    def __init__(self, model: ModelProto, scratch: Path) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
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
                if source not in self._inputs:
                    self._inputs[source] = _Input(channels, folder / f"{len(self._inputs)}.products")
        for name in self._inputs:
            self.extra.graph.node.append(helper.make_node("Identity", [name], [f"{name}/watched"]))
            self.extra.graph.output.append(
                helper.make_tensor_value_info(f"{name}/watched", TensorProto.FLOAT, None)
            )

    def add(self, results: Feed) -> None:
        for name, seen in self._inputs.items():
            seen.add(results[f"{name}/watched"])

    def balance(self, model: ModelProto) -> None:
        """Change a copy of the watched model. The covariances are then those of the copy."""
        graph = model.graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        divisors = {}
        for name, nodes in self._layers.items():
            peaks = self._inputs[name].peaks
            if peaks.max() <= _UNEVEN * np.median(peaks):
                continue
            arrays = [weights.read(stored[node.input[1]]).copy() for node in nodes]
            views = [by_output_channel(node, weight) for node, weight in zip(nodes, arrays)]
            gains = np.max([np.abs(view).max(0) for view in views], axis=0)
            divisors[name] = _relative(peaks) ** _STRENGTH / _relative(gains) ** (1 - _STRENGTH)
            self._inputs[name].divisors = divisors[name]
            for node, weight, view in zip(nodes, arrays, views):
                view *= divisors[name]
                weights.write(stored[node.input[1]], weight)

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

    def covariances(self, others: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """By layer name, together with ``others``, which ``PatchSurvey`` gave."""
        for seen in self._inputs.values():
            seen.multiply()
        inputs = {node.name: self._inputs[name] for name, nodes in self._layers.items() for node in nodes}
        return _Covariances(inputs, others)


def _relative(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes / (sizes.max() or 1), _QUIETEST).astype(np.float32)
