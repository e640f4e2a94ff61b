"""Saving the graph that ONNX Runtime's optimizer makes. The worker uses it too, for the portable levels."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from ...task import Task
from .driver import CPU, OrtSubject, load_error, register_custom_ops

MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx.data"


class OptimizeArgs(OrtSubject):
    pruned: str  # the model without its dead nodes
    level: str
    external_weights: bool


def optimize(task: Task, args: OptimizeArgs) -> dict[str, object]:
    """A runner: save the graph, then run the source and the result here, where the result belongs."""
    subject = task.resolve(args)
    result = str(task.out / MODEL_FILE)
    pruned = str(task.file(args["pruned"]))
    settings = args["level"], args["external_weights"], subject["custom_ops"]
    task.call("drivers.onnxruntime.optimize:save_optimized", pruned, result, *settings)
    task.call("drivers.onnxruntime.driver:write_outputs", subject, str(task.out / "expected.npz"))
    optimized = {"model": result, "inputs": subject["inputs"], "custom_ops": subject["custom_ops"]}
    task.call("drivers.onnxruntime.driver:write_outputs", optimized, str(task.out / "actual.npz"))
    if not (task.out / WEIGHTS_FILE).exists():
        task.keep(MODEL_FILE)
    return {}


def save_optimized(
    source: str, target: str, level: str, external_weights: bool, custom_ops: Sequence[str] = ()
) -> None:
    import onnxruntime

    levels = onnxruntime.GraphOptimizationLevel
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    register_custom_ops(options, custom_ops)
    options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level.upper()}")
    options.optimized_model_filepath = target
    if external_weights:
        # Without this the saved graph would still point at the source's weight files.
        prefix = "session.optimized_model_external_initializers"
        options.add_session_config_entry(f"{prefix}_file_name", WEIGHTS_FILE)
        options.add_session_config_entry(f"{prefix}_min_size_in_bytes", "1024")
    if level != "all":
        # Otherwise x86 alone rewrites signed INT8 as unsigned.
        options.add_session_config_entry("session.qdqisint8allowed", "1")
    try:
        onnxruntime.InferenceSession(source, options, providers=[CPU])
    except Exception as error:  # its exceptions share no narrower base class
        text = str(error).replace(source, "the model").replace(str(Path(target)), "the result")
        raise load_error(text, onnxruntime.__version__) from error
