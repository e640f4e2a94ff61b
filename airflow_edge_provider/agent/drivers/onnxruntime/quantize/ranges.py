"""Calibration: the range of each activation, in one pass and in memory that the samples do not change.

ONNX Runtime's own histogram calibrators keep every activation of every sample.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ....batches import Feed
from ....task import WorkError, run_error
from ..driver import runnable
from . import weights
from .graph import biased_layers, layers, open_session

PERCENTILE = 99.99

_PREFIX = "edgebench_calibration"
_KINDS = ("high", "depth", "means", "values")  # depth: how far below zero
_VALUES_PER_BATCH = 1 << 16  # of one tensor, that reach its histogram
# A value's bin is the top bits of its float32 form. So no range is needed in advance, and a bin is
# never wider than 1.6% of its values.
_DROPPED_BITS = 17
_BINS = 1 << (32 - _DROPPED_BITS)
_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS) | (1 << _DROPPED_BITS - 1)).view(np.float32)


class Observed:
    """What one tensor held: in each channel where it is a feature map, and otherwise in all."""

    def __init__(self) -> None:
        self.lows = self.highs = np.zeros(1)  # INT8 must hold zero exactly, so every range includes it
        self.counts: np.ndarray | None = None
        self.batches = 0
        self.sum_of_means = np.zeros(1)

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())

    @property
    def means(self) -> np.ndarray:
        """Of each channel, where the tensor is the input of a Conv or a Gemm."""
        return self.sum_of_means / max(self.batches, 1)

    @property
    def finite(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all() and not np.isnan(self.sum_of_means).any())

    def add(self, found: Feed) -> None:
        """One batch's summaries, by kind."""
        rows = {kind: array.reshape(array.shape[:2] or (1, 1)) for kind, array in found.items()}
        self.highs = np.maximum(self.highs, rows["high"].max(0, initial=0))
        if "depth" in rows:
            self.lows = np.minimum(self.lows, -rows["depth"].max(0, initial=0))
        if "means" in rows and len(rows["means"]):
            self.batches += 1
            with np.errstate(invalid="ignore"):  # ``finite`` tells
                self.sum_of_means = self.sum_of_means + rows["means"].mean(0)
        if "values" in found:
            self.add_values(found["values"][np.isfinite(found["values"])])

    def divide(self, factors: np.ndarray) -> None:
        """Follow a change of the model that divides each channel. Histograms cannot."""
        self.lows, self.highs = self.lows / factors, self.highs / factors
        self.sum_of_means = self.sum_of_means / factors

    def limit(self, low: np.ndarray | float, high: float) -> None:
        """Give up the values that make no difference to the tensor's readers."""
        if self.finite:
            self.lows, self.highs = np.maximum(self.lows, low), np.minimum(self.highs, high)

    def add_values(self, values: np.ndarray) -> None:
        counts = np.bincount(values.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        self.counts = counts if self.counts is None else self.counts + counts

    def range(self, method: str) -> tuple[float, float]:
        if method == "minmax" or self.counts is None or not self.counts.any():
            return self.low, self.high
        used = np.flatnonzero(self.counts)
        used = used[np.argsort(_CENTRES[used])]
        values, counts = _CENTRES[used].astype(np.float64), self.counts[used]
        if method == "percentile":
            tail = counts.sum() * (1 - PERCENTILE / 100)
            first = np.searchsorted(counts.cumsum(), tail, side="right")
            last = len(counts) - 1 - np.searchsorted(counts[::-1].cumsum(), tail, side="right")
            low = min(values[first], 0) if first else self.low
            high = max(values[last], 0) if last < len(counts) - 1 else self.high
            return max(float(low), self.low), min(float(high), self.high)
        return self._least_error(values, counts)

    def _least_error(self, values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
        """The range where clipping and rounding together lose least."""
        shares = np.geomspace(1, 0.1, 48)
        lows, highs = self.low * shares, self.high * shares
        below, above = (
            np.maximum(excess, 0) ** 2 @ counts
            for excess in (lows[:, None] - values, values - highs[:, None])
        )
        rounded = counts[np.abs(values) > 1e-30].sum()  # zeros are exact
        rounding = ((highs - lows[:, None]) / 255) ** 2 / 12 * rounded
        low, high = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
        return float(lows[low]), float(highs[high])


class Survey:
    """Watches tensors. ``extra`` adds their small summaries to the model, and ``add`` takes the results."""

    def __init__(
        self, model: ModelProto, tensors: Collection[str], maps: Collection[str], histograms: bool
    ) -> None:
        """``maps`` are tensors known to have channels, beside those that a Conv reads or writes."""
        self.observed = {name: Observed() for name in sorted(tensors)}
        self.extra = ModelProto()
        self._outputs: dict[str, dict[str, str]] = {}
        graph, biased = self.extra.graph, biased_layers(layers(model, "static"))
        maps = {*maps, *(name for n in biased if n.op_type == "Conv" for name in (n.input[0], n.output[0]))}
        averaged, unsigned = {node.input[0] for node in biased}, _never_negative(model)
        constants = {"flat": -1, "start": 0, "two": 2, "one": 1, "share": _VALUES_PER_BATCH * 2}
        for name, value in constants.items() if histograms else ():
            graph.initializer.append(
                numpy_helper.from_array(np.array([value], np.int64), f"{_PREFIX}/{name}")
            )
        for index, name in enumerate(self.observed):
            here = f"{_PREFIX}/{index}"
            nodes = _summary(name, here, name in maps, name not in unsigned, name in averaged)
            nodes += _sample(name, here) if histograms else []
            graph.node.extend(nodes)
            kinds = {node.output[0].rpartition("/")[2]: node.output[0] for node in nodes}
            self._outputs[name] = {kind: kinds[kind] for kind in _KINDS if kind in kinds}
            for output in self._outputs[name].values():
                graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, None))

    def add(self, results: Feed) -> None:
        for name, seen in self.observed.items():
            seen.add({kind: results[output] for kind, output in self._outputs[name].items()})


def observe(
    model: ModelProto,
    tensors: Collection[str],
    batches: Iterable[Feed],
    histograms: bool,
    custom_ops: Sequence[Path] = (),
) -> dict[str, Observed]:
    survey = Survey(model, tensors, (), histograms)
    for results in watch(model, [survey.extra], batches, custom_ops):
        survey.add(results)
    require_finite(survey.observed, tensors)
    return survey.observed


def require_finite(observed: Mapping[str, Observed], tensors: Collection[str]) -> None:
    for name in sorted(tensors):
        if not observed[name].finite:
            raise WorkError(
                f"the tensor {name!r} becomes NaN or infinite on the calibration data",
                "check the data's scale, or keep the nodes around it in float with exclude_nodes",
                "input",
            )


def watch(
    model: ModelProto,
    extras: Collection[ModelProto],
    batches: Iterable[Feed],
    custom_ops: Sequence[Path] = (),
) -> Iterator[Feed]:
    """For each batch, the outputs that ``extras`` add to the model."""
    wanted = [value.name for extra in extras for value in extra.graph.output]
    if not wanted:
        return
    options = onnxruntime.SessionOptions()
    # In this order each tensor is reduced and freed at once.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    with weights.loadable(model, extras) as loadable:
        session = open_session(loadable, options, custom_ops)
    for batch in batches:
        try:
            results = session.run(wanted, runnable(batch))
        except Exception as error:  # its exceptions share no narrower base class
            raise run_error(error) from error
        yield dict(zip(wanted, results))


def _never_negative(model: ModelProto) -> set[str]:
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored.update((node.output[0], node.attribute[0].t) for node in graph.node if node.op_type == "Constant")
    zeros = {
        name
        for name, tensor in stored.items()
        if tensor.data_type == TensorProto.FLOAT and not tensor.dims and numpy_helper.to_array(tensor) == 0
    }
    return {
        node.output[0]
        for node in graph.node
        if node.op_type == "Relu" or (node.op_type == "Clip" and zeros.intersection(node.input[1:2]))
    }


def _summary(tensor: str, here: str, is_map: bool, signed: bool, averaged: bool) -> list[NodeProto]:
    make = helper.make_node
    # Pooling works on the blocked layout of the CPU's fast convolutions. A reduction would convert it first.
    largest = partial(make, "GlobalMaxPool") if is_map else partial(make, "ReduceMax", keepdims=0)
    nodes = [largest([tensor], [f"{here}/high"])]
    if signed:
        negated = f"{here}/negated"
        nodes += [make("Neg", [tensor], [negated]), largest([negated], [f"{here}/depth"])]
    if is_map or averaged:  # also since a maximum can pass over a NaN
        nodes.append(make("GlobalAveragePool" if is_map else "Identity", [tensor], [f"{here}/means"]))
    return nodes


def _sample(tensor: str, here: str) -> list[NodeProto]:
    make, start = helper.make_node, f"{_PREFIX}/start"
    return [
        make("Reshape", [tensor, f"{_PREFIX}/flat"], [f"{here}/flat"]),
        make("Shape", [f"{here}/flat"], [f"{here}/size"]),
        # An odd stride, since an even one would meet the same few channels every time.
        make("Div", [f"{here}/size", f"{_PREFIX}/share"], [f"{here}/half"]),
        make("Mul", [f"{here}/half", f"{_PREFIX}/two"], [f"{here}/even"]),
        make("Add", [f"{here}/even", f"{_PREFIX}/one"], [f"{here}/stride"]),
        make("Slice", [f"{here}/flat", start, f"{here}/size", start, f"{here}/stride"], [f"{here}/values"]),
    ]
