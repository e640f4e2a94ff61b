"""What a candidate costs to run, and in which order to give layers back to float.

The search compares candidates by an estimate from the graph, and never by the clock: a busy worker must
build the same file as a quiet one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import layers
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.ranges import watch
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.wiring import Wiring, attribute


class _Price(NamedTuple):
    in_float: float
    in_int8: float


class _Kernels(NamedTuple):
    """Nanoseconds, measured on x86 with VNNI. Only their ratios matter."""

    product: _Price  # one multiplication
    few_inputs: _Price  # the same in a convolution that reads an image
    depthwise: _Price
    weight: _Price  # reading one
    output: _Price  # writing one value
    gated_output: _Price  # and applying hard-swish, SiLU or GELU to it
    conversion: float  # one value between a float and an INT8 convolution


_ONNX_RUNTIME = _Kernels(
    product=_Price(0.010, 0.0033),
    few_inputs=_Price(0.010, 0.012),
    depthwise=_Price(0.025, 0.022),
    weight=_Price(0.08, 0.02),
    output=_Price(0.03, 0.08),
    gated_output=_Price(0.15, 0.42),
    conversion=0.3,  # the two also differ in layout
)
# For TFLite's recipe ``mixed``, in which a layer with float activations still has INT8 weights.
_XNNPACK = _Kernels(
    product=_Price(0.0036, 0.0028),
    few_inputs=_Price(0.012, 0.011),
    depthwise=_Price(0.038, 0.026),
    weight=_Price(0.02, 0.02),
    output=_Price(0.08, 0.03),
    gated_output=_Price(0.22, 0.04),
    conversion=0.04,
)
_LAYER = 1500.0  # starting any
_DENSE_INPUT = {"static": 0.08, "dynamic": 0.12}  # rounding one value
_BALANCING = 0.15  # the Mul of tune_dense, for one value

_IMAGE_CHANNELS = 4
_GATED_OPS = ("Gelu", "HardSigmoid", "HardSwish", "Mul", "QuickGelu", "Sigmoid")
_LONGEST_RUN = 8  # of neighbouring layers that go to float in one step
_LEAST_COST = 0.003  # of a layer in float, as a share of the float model's time

Noise = Mapping[frozenset[str], float]  # the error that goes once all of these layers are float


class Step(NamedTuple):
    float_layers: tuple[str, ...]
    noise: float  # that is left


def layer_work(model: ModelProto, kind: str) -> dict[str, float]:
    """Multiplications per sample, as far as the graph tells its shapes."""
    wiring = Wiring(model)
    work = {}
    for node in layers(model, kind):
        shape = wiring.shape(node.output[0])
        positions = shape[2:] if node.op_type == "Conv" else shape[1:-1]
        work[node.name] = float(_weights(wiring, node) * math.prod(size or 1 for size in positions))
    return work


class Costs:
    """The time of a model's layers on one batch, with any of them in INT8."""

    def __init__(self, quantizer: Quantizer, batch: Feed) -> None:
        self._quantizer = quantizer
        model, wiring = quantizer.model, Wiring(quantizer.model)
        known = {node.name for kind in ("static", "dynamic", "tensorrt") for node in layers(model, kind)}
        nodes = [node for node in model.graph.node if node.name in known]
        shapes = _shapes(quantizer, nodes, batch)
        self._names = [node.name for node in nodes]
        self._weights = np.array([_weights(wiring, node) for node in nodes], float)
        self._prices = {
            kernels: np.array([_price(wiring, node, shapes, kernels) for node in nodes]).T
            for kernels in (_ONNX_RUNTIME, _XNNPACK)
        }
        inputs = np.array([math.prod(shapes[node.input[0]]) for node in nodes], float)
        self._dense_inputs = inputs * [node.op_type != "Conv" for node in nodes]
        # Each convolution with each one that feeds it. The place after the last layer stands for float.
        feeders = _feeders(model, nodes)
        edges = [(one, index, inputs[index] / len(some)) for index, some in feeders.items() for one in some]
        self._sources, self._targets = (np.array([edge[side] for edge in edges], int) for side in (0, 1))
        self._converted = np.array([edge[2] for edge in edges], float)
        self.float_ns = float(self._prices[_ONNX_RUNTIME][0].sum())

    def time(self, recipe: Recipe) -> float:
        """As a share of the float model's."""
        return float(self._times(recipe, self._quantized(recipe)[None])[0])

    def steps(self, recipe: Recipe, noise: Noise) -> Iterator[Step]:
        """Ever more layers in float. Each step removes the most noise for the time and size that it adds.

        Neighbours can go together, since they need no conversions between them.
        """
        names, quantized = np.array(self._names, object), self._quantized(recipe)
        sources = np.array([[name in source for name in names] for source in noise], np.float32)
        values, places = np.array(list(noise.values())), np.flatnonzero(quantized)
        runs = (places[at : at + size] for size in range(1, _LONGEST_RUN + 1) for at in range(len(places)))
        groups = np.array([*(np.isin(np.arange(len(names)), run) for run in runs), *(sources > 0)])
        first, sizes = quantized, self._weights / self._weights.sum() * (recipe.kind != "mixed")
        while True:
            choices = np.vstack([quantized, quantized & ~groups])
            added = quantized.sum() - choices.sum(1)
            left = (choices.astype(np.float32) @ sources.T > 0) @ values
            cost = self._times(recipe, choices) + ~choices @ sizes
            merit = (left[0] - left) / np.maximum(cost - cost[0], _LEAST_COST * np.maximum(added, 1))
            allowed = np.flatnonzero((added > 0) & choices.any(1))
            if not allowed.size:
                return
            best = allowed[merit[allowed].argmax()]
            quantized = choices[best]
            yield Step((*recipe.float_layers, *names[first & ~quantized]), float(left[best]))

    def _quantized(self, recipe: Recipe) -> np.ndarray:
        chosen = self._quantizer.chosen(recipe)
        return np.array([name in chosen for name in self._names])

    def _times(self, recipe: Recipe, quantized: np.ndarray) -> np.ndarray:
        """For each row of ``quantized``."""
        kernels = _XNNPACK if recipe.kind == "mixed" else _ONNX_RUNTIME
        in_float, in_int8 = self._prices[kernels]
        if recipe.kind in _DENSE_INPUT:
            per_input = _DENSE_INPUT[recipe.kind] + _BALANCING * recipe.tune_dense
            in_int8 = in_int8 + per_input * self._dense_inputs
        elif recipe.kind != "mixed":  # kernels that were not measured
            in_int8 = in_float * kernels.product.in_int8 / kernels.product.in_float
        padded = np.pad(quantized, ((0, 0), (0, 1)))
        converted = (padded[:, self._sources] != padded[:, self._targets]) @ self._converted
        in_layers = in_float.sum() + quantized @ (in_int8 - in_float)
        return (in_layers + kernels.conversion * converted) / self.float_ns


def _weights(wiring: Wiring, node: NodeProto) -> int:
    names = node.input[1:3] if node.op_type == "LSTM" else node.input[1:2]
    return sum(math.prod(wiring.stored[name].dims) for name in names if name in wiring.stored)


def _price(wiring: Wiring, node: NodeProto, shapes: Mapping[str, list[int]], kernels: _Kernels) -> np.ndarray:
    weights = _weights(wiring, node)
    if node.op_type != "Conv":
        rows = math.prod(shapes[node.input[0]][:-1])
        return _LAYER + weights * (rows * np.array(kernels.product) + kernels.weight)
    outputs, inputs = wiring.stored[node.input[1]].dims[:2]
    product = kernels.product if inputs > _IMAGE_CHANNELS else kernels.few_inputs
    if inputs == 1 and attribute(node, "group", 1) > 1:
        product = kernels.depthwise
    gated = any(reader and reader.op_type in _GATED_OPS for reader in wiring.readers[node.output[0]])
    values = math.prod(shapes[node.output[0]])
    per_value = weights / outputs * np.array(product) + (kernels.gated_output if gated else kernels.output)
    return _LAYER + values * per_value + weights * np.array(kernels.weight)


def _shapes(quantizer: Quantizer, nodes: list[NodeProto], batch: Feed) -> dict[str, list[int]]:
    """From a run, since a graph does not tell the sizes that follow from a text's length."""
    names = {node.input[0] for node in nodes} | {node.output[0] for node in nodes if node.op_type == "Conv"}
    extra = ModelProto()
    for name in sorted(names):
        extra.graph.node.append(helper.make_node("Shape", [name], [f"{name}/shape"]))
        extra.graph.output.append(helper.make_tensor_value_info(f"{name}/shape", TensorProto.INT64, None))
    [found] = watch(quantizer.model, [extra], [batch], quantizer.custom_ops)
    return {name: found[f"{name}/shape"].tolist() for name in names}


def _feeders(model: ModelProto, nodes: list[NodeProto]) -> dict[int, list[int]]:
    """For each convolution, those whose outputs reach it through no other layer. All by their places."""
    places = {node.name: index for index, node in enumerate(nodes)}
    reached: dict[str, set[int]] = {}
    found = {}
    for node in model.graph.node:
        before = {place for name in node.input for place in reached.get(name, ())}
        if node.name in places and node.op_type == "Conv":
            found[places[node.name]] = sorted(before) or [len(nodes)]
            before = {places[node.name]}
        elif node.name in places or node.op_type == "Shape":
            before = set()
        reached.update(dict.fromkeys(node.output, before))
    return found
