"""Where the layers of an NPU build would run, as the vendor's compiler says. It tells nothing of speed."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from airflow_edge_provider.agent.drivers.onnxruntime.placement import HTP_ARCH, PACKAGE
from airflow_edge_provider.agent.task import Worker, WorkError
from airflow_edge_provider.errors import install_command
from airflow_edge_provider.records.details import Placement

log = logging.getLogger(__name__)

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_NAMED_LAYERS = 5


def compiler_version() -> str | None:
    """``None`` without the extra."""
    return next((found.version for found in metadata.distributions(name=PACKAGE)), None)


def place(model: Path, scratch: Path, custom_ops: Sequence[Path]) -> tuple[Placement | None, list[str]]:
    """The placement, where it can be had, and warnings about it."""
    if not (version := compiler_version()):
        log.info("to learn which layers the NPU would run: %s", install_command("qnn"))
        return None, []
    log.info("asking Qualcomm's compiler where each layer would run")
    try:
        # In a process of its own, since the compiler may crash, and a plug-in stays registered.
        with Worker(scratch) as worker:
            parts = worker.call("drivers.onnxruntime.placement:assign_nodes", model, custom_ops)
    except WorkError as error:
        return None, [f"Qualcomm's compiler fails on this model, so the NPU may not load it: {error}"]
    on_cpu = [node for part in parts if not part["on_npu"] for node in part["nodes"]]
    at_ends = _conversions_at_ends(model)
    placement = Placement(
        compiler=f"onnxruntime-qnn {version}, for HTP v{HTP_ARCH}",
        partitions=sum(part["on_npu"] for part in parts),
        cpu_layers=[name or op_type for name, op_type in on_cpu if name not in at_ends],
    )
    return placement, _warnings(placement)


def _conversions_at_ends(path: Path) -> set[str]:
    """The nodes that quantize an input or dequantize an output. ONNX Runtime keeps them on the CPU."""
    from airflow_edge_provider.onnx_graph.graph import load_graph

    graph = load_graph(path).graph
    ends = {value.name for value in (*graph.input, *graph.output)}
    return {
        node.name
        for node in graph.node
        if node.op_type in _CONVERSIONS and ends & {node.input[0], node.output[0]}
    }


def _warnings(placement: Placement) -> list[str]:
    left, partitions = placement["cpu_layers"], placement["partitions"]
    if not partitions:
        return ["Qualcomm's compiler gives the NPU no layer of this model"]
    if not left:
        return []
    named = ", ".join(left[:_NAMED_LAYERS]) + (", ..." if len(left) > _NAMED_LAYERS else "")
    return [f"Qualcomm's compiler leaves layers to the CPU: {named} (NPU partitions: {partitions})"]
