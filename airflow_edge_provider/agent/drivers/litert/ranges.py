"""The range of each activation of a float TFLite model. This runs in the converter's environment."""

from __future__ import annotations

from typing import Dict, Iterable, Mapping, Tuple

import numpy as np

from ...batches import Feed
from ..onnxruntime.quantize.ranges import Observed
from .graph import LAYERS, Graph, Operator, Part
from .pointwise import functions_of

Range = Tuple[float, float]
Ranges = Dict[int, Range]  # by tensor

_VALUES_PER_BATCH = 1 << 15  # of one tensor, that reach its histogram
_MASKED = -1e30  # lower values stand for minus infinity, in a mask or around a max pool
_FLAT = 1 / 1024  # of an activation function's range, which is a quarter of an INT8 step


def observe(graph: Graph, batches: Iterable[Feed]) -> dict[int, Observed]:
    """By tensor. One whose shape depends on the data is left out, and so stays float."""
    written = [tensor for operator in graph.operators for tensor in operator.outputs]
    watched = [tensor for tensor in graph.activations(written) if graph.has_fixed_shape(tensor)]
    averaged = {operator.inputs[0] for operator in graph.operators if graph.kind(operator) in LAYERS}
    seen = {tensor: Observed() for tensor in (*graph.activations(graph.inputs), *watched)}
    model = Part(graph, graph.operators, watched)
    for batch in batches:
        inputs = graph.feed(batch)
        values = {**inputs, **model.run(inputs)}
        for tensor, observed in seen.items():
            observed.add(_summary(values[tensor], tensor in averaged))
    return {tensor: observed for tensor, observed in seen.items() if observed.finite}


def _summary(array: np.ndarray, averaged: bool) -> Feed:
    if (lowest := array.min(initial=0)) < _MASKED:
        array = np.where(array < _MASKED, np.float32(0), array)
        lowest = array.min()
    found = {"high": array.max(initial=0), "depth": -lowest}
    channels = array.shape[-1] if array.ndim else 1
    stride = array.size // _VALUES_PER_BATCH + 1
    while np.gcd(stride, channels) > 1 and array.size:  # or it would meet the same few channels every time
        stride += 1
    found["values"] = array.reshape(-1)[::stride]
    if averaged:
        found["means"] = channel_means(array)[None]
    return found


def channel_means(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(-1, array.shape[-1]).astype(np.float32, copy=False)
    return np.full(len(rows), 1 / len(rows), np.float32) @ rows  # many times faster than mean(0)


def choose_ranges(graph: Graph, observed: Mapping[int, Observed], method: str) -> Ranges:
    """Only what lies before a layer is clipped. In a model's results, the rare values matter most."""
    readers = graph.readers()
    before_layers: set[int] = set()
    for operator in reversed(graph.operators):
        if graph.kind(operator) in LAYERS or before_layers.intersection(operator.outputs):
            before_layers.update(operator.inputs)
    ranges = {}
    for tensor, seen in observed.items():
        ranges[tensor] = seen.range("minmax")
        if tensor in before_layers and None not in readers[tensor]:
            clipped = ranges[tensor] if graph.is_vector(tensor) else seen.range(method)
            ranges[tensor] = _without_flat_ends(graph, tensor, readers, clipped)
    return ranges


def _without_flat_ends(
    graph: Graph, tensor: int, readers: Mapping[int, list[Operator]], limits: Range
) -> Range:
    """Leave out the values that its readers cannot tell apart, such as those below -3 before a hard-swish."""
    x = np.linspace(*limits, 1024)
    known = functions_of(graph, tensor, readers, x)
    results = [
        values
        for result, values in known.items()
        if any(reader is None or not known.keys() & reader.outputs for reader in readers.get(result, []))
    ]
    curves = np.array(results)
    if len(known) == 1 or not np.isfinite(curves).all():
        return limits
    tolerance = _FLAT * np.ptp(curves, axis=1, keepdims=True)
    flat_below, flat_above = (
        int(np.argmax((np.abs(side - side[:, :1]) > tolerance).any(0))) for side in (curves, curves[:, ::-1])
    )
    return min(float(x[max(flat_below - 1, 0)]), 0), max(float(x[-max(flat_above, 1)]), 0)
