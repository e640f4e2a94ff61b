"""A float32 TFLite file to INT8, with ai-edge-quantizer. This runs in the converter's environment.

Layers go by their names in the ONNX model, so that the search can rank them there.
"""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import Any, Collection, Mapping, Sequence, TypedDict

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

from ...batches import Batches, Feed
from ...task import WorkError
from ..onnxruntime.quantize.graph import checksum
from ..onnxruntime.quantize.ranges import Observed
from ..onnxruntime.quantize.recipe import Recipe
from ..onnxruntime.quantize.repair import repaired
from ..onnxruntime.quantize.run import speed_ratio
from . import rewrite
from .benchmark import LiteRTSubject
from .biases import correct_biases
from .driver import open_session
from .graph import LAYERS, Graph, Operator
from .placement import Placement, place
from .ranges import Ranges, choose_ranges, observe

# The transposes that give a weight the order of ONNX's Conv: output channel, input channel, position.
_AS_IN_ONNX = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "FULLY_CONNECTED": (0, 1)}
_WEIGHT_NAME = re.compile(r"(?:wa(?=/))?(.*?)(?:_group\d+)?_(?:conv_filter|depthwise_filter|fc_weights)")


class Layer(TypedDict):
    """What the worker knows of one layer of the ONNX model."""

    checksum: int  # of its weight
    covariance: np.ndarray | None


class Built(TypedDict):
    int8_layers: int  # those with INT8 weights
    float_operators: list[str]  # the kinds that compute in float


_opened: dict[str, _Builder] = {}  # calibrated once, for all the candidates that this process builds


def open_model(source: str, layers: Mapping[str, Layer], calibration: str) -> None:
    _opened[source] = _Builder(Path(source), layers, Batches(Path(calibration)))


def quantize(source: str, recipe: Mapping[str, Any], target: str) -> Built:
    """Per-channel INT8 weights, between float32 inputs and outputs."""
    return _opened[source].build(Recipe.from_dict(dict(recipe)), Path(target))


def speedup(source: str, candidate: str, feed: Feed) -> float:
    """As a multiple of the float model's speed, on one thread."""
    subject: LiteRTSubject = {"runtime": "litert", "model": source, "inputs": "", "threads": 1}
    subject["input_names"] = list(feed)
    return speed_ratio(open_session(subject, feed), open_session({**subject, "model": candidate}, feed))


class _Builder:
    def __init__(self, path: Path, layers: Mapping[str, Layer], calibration: Batches) -> None:
        self._path, self._layers, self._calibration = path, layers, calibration
        self._source = Graph(rewrite.load(path))
        self._names = _layer_names(self._source, layers)

    def build(self, recipe: Recipe, target: Path) -> Built:
        in_float = {position for position, name in self._names.items() if name in recipe.float_layers}
        placement = place(self._source, recipe.kind, in_float)
        graph = Graph(rewrite.load(self._path))
        ranges: Ranges = {}
        if placement.static:
            ranges = choose_ranges(self._source, self._observed, recipe.calibration_method)
            placement.static.difference_update(self._uncalibrated())
            for position in placement.static | placement.dynamic:
                for tensor, values in self._tuned.get(position, {}).items():
                    graph.set_constant(tensor, values)
        rewrite.save(graph.model, target)
        target.write_bytes(_quantized(target, graph, placement, ranges))

        result = Graph(rewrite.load(target))
        if all(tensor.type != schema.TensorType.INT8 for tensor in result.tensors):
            raise WorkError("the model has no operator that this recipe quantizes", "use fp16")
        # The tool renames them. Bias correction goes by the names that it leaves to the layers' outputs.
        rewrite.set_interface(result.model, "inputs", result.inputs, list(map(graph.name, graph.inputs)))
        correct_biases(result, self._source, self._calibration)
        rewrite.set_interface(result.model, "outputs", result.outputs, list(map(graph.name, graph.outputs)))
        rewrite.save(result.model, target)
        return _describe(result)

    @cached_property
    def _observed(self) -> dict[int, Observed]:
        return observe(self._source, self._calibration)

    def _uncalibrated(self) -> set[int]:
        graph = self._source
        return {
            position
            for position, operator in enumerate(graph.operators)
            if not self._observed.keys() >= set(graph.activations([*operator.inputs, *operator.outputs]))
        }

    @cached_property
    def _tuned(self) -> dict[int, dict[int, np.ndarray]]:
        """For each layer's position: weights that round well and a corrected bias, by tensor."""
        graph, tuned = self._source, {}
        readers = graph.readers()
        for position, operator in enumerate(graph.operators):
            order, slots = _AS_IN_ONNX.get(graph.kind(operator)), operator.inputs[1:3]
            if not order or len(slots) < 2 or any(len(readers[tensor]) > 1 for tensor in slots):
                continue
            (weight, bias), seen = map(graph.constant, slots), self._observed.get(operator.inputs[0])
            if weight is None or bias is None or seen is None or len(seen.means) % weight.shape[order[1]]:
                continue
            low, high = seen.range("percentile")
            weight, bias = repaired(
                helper.make_node("Conv", [], []),
                np.ascontiguousarray(weight.transpose(order)),
                bias,
                Recipe("convolutions", reduce_range=False),
                (high - low) / 255 or 1.0,
                seen.means,
                self._covariance(position, operator),
            )
            tuned[position] = dict(zip(slots, (weight.transpose(np.argsort(order)), bias)))
        return tuned

    def _covariance(self, position: int, operator: Operator) -> np.ndarray | None:
        whole = "_group" not in self._source.name(
            operator.inputs[1]
        )  # onnx2tf splits some grouped convolutions
        return (
            self._layers[self._names[position]]["covariance"] if whole and position in self._names else None
        )


def _layer_names(graph: Graph, layers: Mapping[str, Layer]) -> dict[int, str]:
    """By position. onnx2tf names a weight after its node. Only a MatMul's must be known by its values."""
    by_checksum = {layer["checksum"]: name for name, layer in layers.items()}
    names = {}
    for position, operator in enumerate(graph.operators):
        if graph.kind(operator) in LAYERS and (weight := graph.constant(operator.inputs[1])) is not None:
            named = _WEIGHT_NAME.match(graph.name(operator.inputs[1]))
            if name := named[1] if named and named[1] in layers else by_checksum.get(checksum(weight)):
                names[position] = name
    return names


def _quantized(path: Path, graph: Graph, placement: Placement, ranges: Ranges) -> bytes:
    from ai_edge_quantizer import qtyping, quantizer

    tool, operators = quantizer.Quantizer(str(path)), qtyping.TFLOperationName
    # Given a scale for each channel, BATCH_MATMUL's INT8 kernel silently returns zeros.
    one_scale = qtyping.QuantGranularity.TENSORWISE
    if placement.dynamic:
        scope = _scope(graph, placement.dynamic)
        for name in ("CONV_2D", "CONV_2D_TRANSPOSE", "FULLY_CONNECTED"):
            tool.add_dynamic_config(scope, operators[name], 8)
        tool.add_dynamic_config(scope, operators.BATCH_MATMUL, 8, one_scale)
    if placement.static:
        scope = _scope(graph, placement.static)
        tool.add_static_config(scope, operators.ALL_SUPPORTED, activation_num_bits=8, weight_num_bits=8)
        tool.add_static_config(scope, operators.BATCH_MATMUL, 8, 8, one_scale)
    for edge in (operators.INPUT, operators.OUTPUT):
        tool.update_quantization_recipe(".*", edge, algorithm_key="no_quantize")
    limits = {graph.name(tensor): _limits(graph.shape(tensor), ends) for tensor, ends in ranges.items()}
    return bytes(tool.quantize(limits or None).quantized_model)


def _limits(shape: Sequence[int], ends: Sequence[float]) -> dict[str, np.ndarray]:
    return {name: np.full([1] * len(shape), end, np.float32) for name, end in zip(("min", "max"), ends)}


def _scope(graph: Graph, positions: Collection[int]) -> str:
    """The tool picks operators by a pattern for their outputs' names, which it joins with semicolons."""
    outputs = (tensor for position in sorted(positions) for tensor in graph.operators[position].outputs[:1])
    return f"^({'|'.join(re.escape(graph.name(tensor)) for tensor in outputs)});"


def _describe(graph: Graph) -> Built:
    layers = [operator for operator in graph.operators if graph.kind(operator) in LAYERS]
    weights = [operator.inputs[1] for operator in layers if graph.is_stored(operator.inputs[1])]
    in_float = {graph.kind(op) for op in graph.operators if any(map(graph.is_float, op.outputs))}
    return {
        "int8_layers": sum(graph.tensors[tensor].type == schema.TensorType.INT8 for tensor in weights),
        "float_operators": sorted(in_float - {"DEQUANTIZE"}),
    }
