"""How much of INT8's error each layer causes.

One float session holds a switch for every rounding step, so trying a layer costs a few runs and no
rebuild. The figures only rank layers; a candidate is always judged on its real file.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from airflow_edge_provider.accuracy.compare import compare_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.agent.drivers.onnxruntime.driver import runnable
from airflow_edge_provider.agent.drivers.onnxruntime.quantize import weights
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.gates import find_gates
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import (
    biased_layers,
    float_activations,
    open_session,
    with_glue,
)
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.repair import bias_shift, rounded
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.wiring import Wiring
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.records import Accuracy, Meaning

Range = tuple[float, float]


class Sensitivity:
    """The sources of a recipe's error. Each is a set of layers, and goes once all of them are float.

    One layer's source is its weights and the tensors that it alone rounds. A tensor between two layers is
    rounded as long as either is INT8, so it is a source of its own.
    """

    def __init__(self, quantizer: Quantizer, recipe: Recipe) -> None:
        chosen = quantizer.chosen(recipe)
        self._quantizer, self._recipe = quantizer.for_recipe(recipe), recipe
        self._covariances = self._quantizer.covariances(recipe)
        model = self._quantizer.model
        nodes = [node for node in model.graph.node if node.name in chosen]
        floats = float_activations(model) if recipe.kind != "int4" else set()
        by_layer, self._ranges = _rounded_activations(self._quantizer, recipe, nodes, floats)
        self._layers = {frozenset([node.name]): node for node in nodes}
        self._biases = _correctable_biases(model, nodes, floats) if recipe.has_ranges else {}
        self._tensors: dict[frozenset[str], list[str]] = {source: [] for source in self._layers}
        for tensor in self._ranges:
            source = frozenset(name for name, tensors in by_layer.items() if tensor in tensors)
            self._tensors.setdefault(source, []).append(tensor)
        self.sources = list(self._tensors)

    def measure(
        self,
        sources: Iterable[frozenset[str]],
        probe: Dataset,
        gate: AccuracyOptions,
        settled: Meaning | None,
    ) -> Iterator[Accuracy]:
        """For each, the outputs' figures when it is the only error."""
        model, steps = self._quantizer.model, self._recipe.activation_steps
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        replaced = [*(node.input[1] for node in self._layers.values()), *self._biases.values()]
        simulator = QuantizationSimulator(model, self._ranges, steps, replaced, self._quantizer.custom_ops)
        batches = list(probe.batches())
        reference = list(probe.trim(simulator.run(batches, [], {})))
        for source in sources:
            changes = self._rounded_weights(self._layers[source], stored) if source in self._layers else {}
            outputs = probe.trim(simulator.run(batches, self._tensors[source], changes))
            yield compare_outputs(reference, outputs, gate, data=probe, scored=False, settled=settled)

    def _rounded_weights(self, node: NodeProto, stored: Mapping[str, TensorProto]) -> Feed:
        tensor = stored[node.input[1]]
        weight = weights.read(tensor)
        if node.name in self._covariances:
            coarse = weights.read(self._quantizer.rounded_weight(node, tensor, self._recipe))
        else:
            coarse = rounded(node, weight, self._recipe)
        changes = {node.input[1]: coarse}
        if name := self._biases.get(node.name):
            bias, means = numpy_helper.to_array(stored[name]), self._quantizer.observed[node.input[0]].means
            shift = bias_shift(node, coarse - weight, means)
            changes[name] = bias - shift if shift.shape == bias.shape else bias
        return changes


def _rounded_activations(
    quantizer: Quantizer, recipe: Recipe, nodes: Sequence[NodeProto], floats: set[str]
) -> tuple[dict[str, set[str]], Mapping[str, Range | None]]:
    """The tensors that each layer rounds, by its name, and each such tensor's calibrated range."""
    if recipe.kind == "static":
        return _rounded_with_glue(quantizer, recipe, {node.name for node in nodes})
    clamps = {node.input[0]: node for node in quantizer.model.graph.node if node.op_type in ("Relu", "Clip")}
    # A Conv also rounds its output, after the clamp that follows it. Some kinds do so for every layer.
    ends = {
        node.name: clamps.get(node.output[0], node)
        for node in nodes
        if node.op_type == "Conv" or recipe.kind in ("convolutions", "qnn")
    }
    tensors = {
        node.name: floats & {node.input[0], *(ends[node.name].output if node.name in ends else ())}
        for node in nodes
    }
    used = sorted(set().union(*tensors.values()))
    if not recipe.has_ranges:
        return tensors, dict.fromkeys(used)
    known = quantizer.ranges([*nodes, *ends.values()], recipe.calibration_method)
    return tensors, {name: known[name] for name in used}


def _rounded_with_glue(
    quantizer: Quantizer, recipe: Recipe, chosen: set[str]
) -> tuple[dict[str, set[str]], Mapping[str, Range | None]]:
    """An operator between convolutions rounds its tensors for as long as a layer that feeds it is INT8."""
    nodes = with_glue(quantizer.model, chosen, recipe.float_layers)
    known, quantized = quantizer.ranges(nodes, recipe.calibration_method), {node.name for node in nodes}
    wiring = Wiring(quantizer.model)
    # These exist only in the float graph, or get no scale of their own.
    unrounded = {node.input[0] for node in nodes if node.op_type in ("Relu", "Clip")}
    inputs = {name for node in nodes for name in node.input}
    unrounded |= {node.output[0] for node in nodes if node.op_type in ("Gemm", "MatMul")} - inputs
    unrounded |= {gate.restore.output[0] for gate in find_gates(wiring) if gate.restore}
    tensors: dict[str, set[str]] = {name: set() for name in chosen}
    fed_by: dict[str, set[str]] = {}
    for node in quantizer.model.graph.node:
        feeders = {name for tensor in node.input for name in fed_by.get(tensor, ())}
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            feeders = chosen & {node.name}
        fed_by.update(dict.fromkeys(node.output, feeders))
        for name in feeders if node.name in quantized else ():
            tensors[name] |= ({*node.input, *node.output} & known.keys()) - unrounded
    return tensors, {name: known[name] for name in sorted(set().union(*tensors.values()))}


def _correctable_biases(model: ModelProto, nodes: list[NodeProto], floats: set[str]) -> dict[str, str]:
    """By layer, the bias that bias correction may shift: a stored vector that no other node reads."""
    vectors = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 1}
    readers = Counter(name for node in model.graph.node for name in node.input)
    return {
        node.name: node.input[2]
        for node in biased_layers(nodes)
        if node.input[2:] and node.input[2] in vectors and node.input[0] in floats
        if readers[node.input[2]] == 1
    }


class QuantizationSimulator:
    """The float model, in which any activation can be rounded and any weight replaced for one run."""

    def __init__(
        self,
        source: ModelProto,
        ranges: Mapping[str, Range | None],
        steps: int,
        replaced: Iterable[str],
        custom_ops: Sequence[Path] = (),
    ) -> None:
        """A range of ``None`` is found anew on each run, as the dynamic recipe does."""
        model = copy.deepcopy(source)
        graph = model.graph
        nodes = [node for value in graph.input for node in _switch(value.name, ranges, steps)]
        for node in source.graph.node:
            rewired = copy.deepcopy(node)
            rewired.input[:] = [f"{name}/switched" if name in ranges else name for name in node.input]
            nodes += [rewired, *(added for name in node.output for added in _switch(name, ranges, steps))]
        del graph.node[:]
        graph.node.extend(nodes)
        for value in graph.output:
            value.name += "/switched" if value.name in ranges else ""
        graph.initializer.extend(numpy_helper.from_array(np.array(False), f"{name}/on") for name in ranges)
        # An initializer that is also an input is a default, which a run may override.
        replaceable = {*replaced, *(f"{name}/on" for name in ranges)}
        graph.input.extend(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in graph.initializer
            if tensor.name in replaceable
        )
        self._session = open_session(model, custom_ops=custom_ops)
        self._outputs = {  # by the name that the caller knows
            known.name: value.name
            for known, value in zip(source.graph.output, graph.output, strict=True)
            if value.type.HasField("tensor_type")
        }

    def run(self, batches: Sequence[Feed], tensors: Iterable[str], replacements: Feed) -> list[Feed]:
        changes = {f"{name}/on": np.array(True) for name in tensors} | replacements
        results = (
            self._session.run([*self._outputs.values()], runnable(batch) | changes) for batch in batches
        )
        return [dict(zip(self._outputs, arrays, strict=True)) for arrays in results]


def _switch(tensor: str, ranges: Mapping[str, Range | None], steps: int) -> list[NodeProto]:
    if tensor not in ranges:
        return []
    make = helper.make_node
    scale, coarse, plain = (f"{tensor}/{suffix}" for suffix in ("scale", "dq", "plain"))
    if (limits := ranges[tensor]) is None:
        codes = [f"{tensor}/q", scale, f"{tensor}/zero"]
        nodes = [make("DynamicQuantizeLinear", [tensor], codes), make("DequantizeLinear", codes, [coarse])]
        constants = {}
    else:  # in float, as QuantizeLinear has 16 bits only from opset 21
        step = (limits[1] - limits[0]) / steps or 1.0
        lowest = round(limits[0] / step)
        low, high, exact, whole, kept = (f"{tensor}/{suffix}" for suffix in ("low", "high", "x", "n", "q"))
        constants = {scale: step, low: lowest, high: lowest + steps}
        nodes = [
            make("Div", [tensor, scale], [exact]),
            make("Round", [exact], [whole]),
            make("Clip", [whole, low, high], [kept]),
            make("Mul", [kept, scale], [coarse]),
        ]
    stored = [numpy_helper.from_array(np.array(value, np.float32), name) for name, value in constants.items()]
    on, off = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in (coarse, plain))
    branches = {
        "then_branch": helper.make_graph(nodes, coarse, [], on, stored),
        "else_branch": helper.make_graph([make("Identity", [tensor], [plain])], plain, [], off),
    }
    return [make("If", [f"{tensor}/on"], [f"{tensor}/switched"], **branches)]
