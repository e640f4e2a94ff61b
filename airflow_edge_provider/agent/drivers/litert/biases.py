"""Bias correction, measured on the quantized model. This runs in the converter's environment.

Rounding and clipping an activation move its mean: behind SiLU or hard-swish, most values lie within a step
or two of zero. So, layer by layer, the bias is shifted until each output channel has the float model's mean.
"""

from __future__ import annotations

from itertools import takewhile
from typing import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...batches import Feed
from .graph import OUTPUT_CHANNEL_AXIS, Graph, Operator, Part
from .ranges import channel_means

_MAX_BATCHES = 32
_MAX_HELD_VALUES = 1 << 26  # of the largest tensor, over all batches
_MIN_VALUES = 32  # of one channel. The mean of fewer is mostly noise.
_LARGEST_BIAS = 2**30


def correct_biases(quantized: Graph, source: Graph, calibration: Sequence[Feed]) -> None:
    """The model runs a layer at a time, on inputs that the corrected layers before it gave."""
    graph = quantized
    operators = list(takewhile(lambda op: all(map(graph.has_fixed_shape, op.outputs)), graph.operators))
    largest = max((graph.size(tensor) for op in operators for tensor in op.outputs), default=1)
    count = max(min(len(calibration), _MAX_BATCHES, _MAX_HELD_VALUES // largest), 1)
    batches = [calibration[index * len(calibration) // count] for index in range(count)]
    positions = [position for position, op in enumerate(operators) if _is_correctable(graph, op, count)]
    if not positions:
        return
    wanted = _float_means(graph, source, [operators[position].outputs[0] for position in positions], batches)

    held, start = [graph.feed(batch) for batch in batches], 0
    for position in positions:
        layer, earlier = operators[position], operators[start:position]
        output, bias = layer.outputs[0], layer.inputs[2]
        needed = {tensor for operator in operators[position:] for tensor in operator.inputs}
        kept = [tensor for operator in earlier for tensor in operator.outputs if tensor in needed]
        part, means = Part(graph, [*earlier, layer], [*kept, output]), []
        for values in held:
            values.update(part.run(values))
            means.append(channel_means(values.pop(output)))
            for tensor in values.keys() - needed:
                del values[tensor]
        shift = wanted[output] - _real(graph, output, np.mean(means, axis=0))
        levels = graph.constant(bias) + np.rint(shift / graph.tensors[bias].quantization.scale)
        graph.set_constant(bias, np.clip(levels, -_LARGEST_BIAS, _LARGEST_BIAS))
        start = position


def _is_correctable(graph: Graph, operator: Operator, batches: int) -> bool:
    if graph.kind(operator) not in OUTPUT_CHANNEL_AXIS or len(operator.inputs) < 3:
        return False
    output, bias = operator.outputs[0], operator.inputs[2]
    return (
        graph.tensors[output].type == schema.TensorType.INT8
        and graph.constant(bias) is not None
        and sum(bias in other.inputs for other in graph.operators) == 1
        and batches * graph.size(output) >= _MIN_VALUES * graph.size(bias)
    )


def _float_means(
    quantized: Graph, source: Graph, tensors: Sequence[int], batches: Sequence[Feed]
) -> dict[int, np.ndarray]:
    """Of these tensors' channels in the float model, within the range that they now have."""
    by_name = {source.name(tensor): tensor for tensor in source.writers()}
    twins = {tensor: by_name[quantized.name(tensor)] for tensor in tensors}
    limits = {tensor: _real(quantized, tensor, np.array([-128, 127], np.float32)) for tensor in tensors}
    model = Part(source, source.operators, list(twins.values()))
    means: dict[int, list[np.ndarray]] = {tensor: [] for tensor in tensors}
    for batch in batches:
        values = model.run(source.feed(batch))
        for tensor, twin in twins.items():
            means[tensor].append(channel_means(np.clip(values[twin], *limits[tensor])))
    return {tensor: np.mean(rows, axis=0) for tensor, rows in means.items()}


def _real(graph: Graph, tensor: int, levels: np.ndarray) -> np.ndarray:
    quantization = graph.tensors[tensor].quantization
    return (levels - int(quantization.zeroPoint[0])) * quantization.scale[0]
