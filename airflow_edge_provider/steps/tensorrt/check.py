"""Comparing an engine's outputs with ONNX Runtime's: on which data, and what a difference means."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_edge_provider.accuracy.gate import describe_accuracy
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import RejectedError
from airflow_edge_provider.records import Accuracy, Artifact, Code, Shapes
from airflow_edge_provider.runtimes.tensorrt.shapes import Ranges, check_in_range, largest_batch

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset
    from airflow_edge_provider.data.shapes import Axes

# Each batch costs a trtexec process, and calibration sets can be large.
MAX_CALIBRATION_SAMPLES = 256
# Rounding does not explain a relative error above this, even on random data.
_GROSS_ERROR = 0.5
# After these, the least rounding can give another answer on random data.
_DISCONTINUOUS_OPS = {
    "ArgMax",
    "ArgMin",
    "TopK",
    "NonMaxSuppression",
    "NonZero",
    "Hardmax",
    "Round",
    "Floor",
    "Ceil",
    "Sign",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
}


def first_shapes(data: Dataset, ranges: Ranges, axes: Axes) -> Shapes:
    """Of the first of the largest batches that the engine takes. ``InputError`` if any does not fit it."""
    batches = data.batches(largest_batch(ranges, axes) or 1)
    shapes = [{name: list(feed[name].shape) for name in ranges} for feed in batches]
    for batch in shapes:
        check_in_range(ranges, batch)
    return shapes[0]


def judge_random(work: Workspace, engine: Artifact, reference: Artifact, accuracy: Accuracy) -> str:
    """The warning for a failed check on random data; ``RejectedError`` if the engine must be wrong."""
    from airflow_edge_provider.onnx_graph.graph import load_graph, operator_counts, random_operators

    reasons = "; ".join(accuracy.reasons)
    if Code.NOTHING_COMPARED in accuracy.codes:
        return f"random data cannot check the engine: {reasons}"
    errors = [
        accuracy.outputs.get(spec.name, {}).get("relative_error")
        for spec in engine.output_specs
        if spec.dtype.startswith("float")
    ]
    # INT8 scales are made for real data. An output of the wrong shape has no error figure.
    if engine.precision != "int8" and any(error is None or error > _GROSS_ERROR for error in errors):
        graph = load_graph(work.path(reference.files["model"]))
        if not (_DISCONTINUOUS_OPS & operator_counts(graph).keys() or random_operators(graph)):
            raise RejectedError(
                f"the engine of {engine.model} does not match its ONNX model: {reasons} "
                f"({describe_accuracy(accuracy)})",
                "use fp32, another opset or a newer TensorRT; if random values do not suit the model, "
                "give validation data",
            )
    return f"the engine differs from its ONNX model on random data: {reasons}; give validation data"
