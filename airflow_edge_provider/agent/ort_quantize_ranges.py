"""Calibration: the range of each activation, in one pass and in memory that the samples do not change.

ONNX Runtime's own histogram calibrators keep every activation of every sample.
"""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

import numpy as np
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from .batches import Feed
from .ort_quantize_graph import biased_layers, layers, open_session
from .task import WorkError, run_error

PERCENTILE = 99.99

_PREFIX = "edgebench_calibration"
_VALUES_PER_BATCH = 1 << 16  # of one tensor, that reach its histogram
# A value's bin is the top bits of its float32 form. So no range is needed in advance, and a bin is
# never wider than 1.6% of its values.
_DROPPED_BITS = 17
_BINS = 1 << (32 - _DROPPED_BITS)
_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS) | (1 << _DROPPED_BITS - 1)).view(np.float32)


class Observed:
    """What one tensor held."""

    def __init__(self) -> None:
        self.low = self.high = 0.0  # INT8 must hold zero exactly, so every range includes it
        self.counts: np.ndarray | None = None
        self.batches = 0
        self.sum_of_means = np.zeros(1)

    @property
    def means(self) -> np.ndarray:
        """Of each channel, where the tensor is the input of a Conv or a Gemm."""
        return self.sum_of_means / max(self.batches, 1)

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


def observe(
    model: ModelProto, tensors: Sequence[str], batches: Iterable[Feed], histograms: bool
) -> dict[str, Observed]:
    """Run the float model on the batches, and watch these tensors."""
    found = {name: Observed() for name in tensors}
    for results in watch(model, _summaries(model, tensors, histograms), batches):
        for index, (name, seen) in enumerate(found.items()):
            low, high = (results[f"{_PREFIX}/{index}/{kind}"] for kind in ("low", "high"))
            values, means = (results.get(f"{_PREFIX}/{index}/{kind}") for kind in ("values", "means"))
            if low > high:  # an empty tensor
                continue
            if not np.isfinite([low, high]).all() or (means is not None and np.isnan(means).any()):
                raise WorkError(
                    f"the tensor {name!r} becomes NaN or infinite on the calibration data",
                    "check the data's scale, or keep the nodes around it in float with exclude_nodes",
                    "input",
                )
            seen.low, seen.high = min(seen.low, float(low)), max(seen.high, float(high))
            if values is not None:
                seen.add_values(values[np.isfinite(values)])
            if means is not None:
                seen.batches += 1
                seen.sum_of_means = seen.sum_of_means + means.reshape(*means.shape[:2]).mean(0)
    return found


def channel_peaks(model: ModelProto, tensors: Sequence[str], batches: Iterable[Feed]) -> Feed:
    """The largest magnitude in each channel of these feature maps."""
    extra = ModelProto()
    for index, name in enumerate(tensors):
        size, peak = f"{_PREFIX}/{index}/size", f"{_PREFIX}/{index}/peak"
        extra.graph.node.extend(
            [helper.make_node("Abs", [name], [size]), helper.make_node("GlobalMaxPool", [size], [peak])]
        )
        extra.graph.output.append(helper.make_tensor_value_info(peak, TensorProto.FLOAT, None))
    peaks = dict.fromkeys(tensors, np.zeros(1, np.float32))
    for results in watch(model, extra, batches):
        for name, array in zip(tensors, results.values()):
            peaks[name] = np.maximum(peaks[name], array.max(0, initial=0).reshape(-1))
    return peaks


def watch(model: ModelProto, extra: ModelProto, batches: Iterable[Feed]) -> Iterator[Feed]:
    """For each batch, the outputs that ``extra`` adds to the model."""
    options = onnxruntime.SessionOptions()
    # In file order each tensor is reduced and freed at once. Fusions are lost anyway with all watched.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Protobuf merges concatenated messages, which spares a copy of the weights.
    session = open_session(model.SerializeToString() + extra.SerializeToString(), options)
    wanted = [value.name for value in extra.graph.output]
    for batch in batches:
        try:
            results = session.run(wanted, runnable(batch))
        except Exception as error:  # its exceptions share no narrower base class
            raise run_error(error) from error
        yield dict(zip(wanted, results))


def runnable(batch: Feed) -> Feed:
    return {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in batch.items()}


def _summaries(model: ModelProto, tensors: Sequence[str], histograms: bool) -> ModelProto:
    """What to add to the model, so that it also gives small summaries of the tensors."""
    biased = biased_layers(layers(model, "static"))
    pools = {node.input[0]: "GlobalAveragePool" if node.op_type == "Conv" else "Identity" for node in biased}
    extra = ModelProto()
    graph = extra.graph
    for name, value in {"flat": -1, "start": 0, "two": 2, "one": 1, "share": _VALUES_PER_BATCH * 2}.items():
        graph.initializer.append(numpy_helper.from_array(np.array([value], np.int64), f"{_PREFIX}/{name}"))
    for index, tensor in enumerate(tensors):
        nodes, outputs = _summary(tensor, f"{_PREFIX}/{index}", histograms, pools.get(tensor))
        graph.node.extend(nodes)
        graph.output.extend(outputs)
    return extra


def _summary(
    tensor: str, here: str, histograms: bool, pool: str | None
) -> tuple[list[NodeProto], list[ValueInfoProto]]:
    make = helper.make_node
    nodes = [
        make("ReduceMin", [tensor], [f"{here}/low"], keepdims=0),
        make("ReduceMax", [tensor], [f"{here}/high"], keepdims=0),
    ]
    outputs = ["low", "high"]
    if pool:
        outputs.append("means")
        nodes.append(make(pool, [tensor], [f"{here}/means"]))
    if histograms:
        outputs.append("values")
        start = f"{_PREFIX}/start"
        nodes += [
            make("Reshape", [tensor, f"{_PREFIX}/flat"], [f"{here}/flat"]),
            make("Shape", [f"{here}/flat"], [f"{here}/size"]),
            # An odd stride, since an even one would meet the same few channels every time.
            make("Div", [f"{here}/size", f"{_PREFIX}/share"], [f"{here}/half"]),
            make("Mul", [f"{here}/half", f"{_PREFIX}/two"], [f"{here}/even"]),
            make("Add", [f"{here}/even", f"{_PREFIX}/one"], [f"{here}/stride"]),
            make(
                "Slice", [f"{here}/flat", start, f"{here}/size", start, f"{here}/stride"], [f"{here}/values"]
            ),
        ]
    return nodes, [
        helper.make_tensor_value_info(f"{here}/{each}", TensorProto.FLOAT, None) for each in outputs
    ]
