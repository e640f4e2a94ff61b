"""Where the layers ran, and the rows of benchmark_model's profile.

The two differ: a delegate shows as one row, or as its own fused kernels, whatever it replaced.
"""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any

from airflow_edge_provider.agent.drivers.litert.benchmark import Delegation
from airflow_edge_provider.agent.drivers.litert.log import OperatorTime
from airflow_edge_provider.errors import require
from airflow_edge_provider.records import Artifact, Layer

CPU = "CPU"
# XNNPACK runs what another delegate leaves. Its kernels name their layout, as in "Convolution (NHWC, F32)".
_XNNPACK = re.compile(r"xnnpack|\((NC|ND|NWC|NCW|NHWC|NCHW)\b", re.IGNORECASE)


def read_rows(rows: list[OperatorTime], unit: str) -> list[Layer]:
    layers = []
    for row in rows:
        op_type, name = row["op_type"], row["name"]
        builtin = re.fullmatch(r"[A-Z0-9_]+", op_type) and op_type != "DELEGATE"
        delegated = not builtin and "delegate" in f"{op_type} {name}".lower()
        if name.startswith("Delegate"):  # a fused kernel has no name but its number
            name = f"{op_type.removeprefix('Delegate/')}:{row['node']}"
            op_type = re.sub(r" \d+\b", "", op_type)  # the GPU's "convolution_2d 0 -> relu 1"
        layers.append(
            Layer(
                name=name,
                op_type=op_type.removeprefix("Delegate/"),
                compute_unit=unit if delegated and not _XNNPACK.search(op_type) else CPU,
                ms=row["ms"] * row["calls"],
            )
        )
    return layers


def read_placement(runtime_info: Path, unit: str) -> list[Layer] | None:
    """Every layer of the model with its compute unit; None where the runtime-info file cannot be read."""
    from google.protobuf.message import DecodeError

    messages = require("ai_edge_litert.model_runtime_info_pb2", "tflite")
    try:
        return _placed(messages.ModelRuntimeDetails.FromString(runtime_info.read_bytes()).subgraphs[0], unit)
    except (OSError, DecodeError, LookupError):
        return None


def _placed(graph: Any, unit: str) -> list[Layer]:
    edges = {edge.id: edge for edge in graph.edges}
    delegates = {
        node.id: node.delegate_node_details.delegate_name
        for node in graph.nodes
        if node.HasField("delegate_node_details")
    }
    layers = []
    for node in graph.nodes:
        if node.id in delegates:
            continue
        if node.name == "DEQUANTIZE" and edges[node.inputs[0]].allocation_type == "kTfLiteMmapRo":
            continue  # it unpacks a weight once, and is no layer of the user's model
        delegate = delegates.get(node.delegated_to_node_id) if node.HasField("delegated_to_node_id") else None
        layers.append(
            Layer(
                name=edges[node.outputs[0]].name if node.outputs else node.name,
                op_type=node.name,
                compute_unit=unit if delegate and not _XNNPACK.search(delegate) else CPU,
                ms=None,
            )
        )
    return layers


def count_layers(
    artifact: Artifact, unit: str, placement: list[Layer] | None, delegation: Delegation
) -> dict[str, int]:
    """Layers per compute unit, from the best evidence there is; empty where there is none."""
    total = artifact.details["layers"]
    if placement:
        return dict(Counter(str(layer.compute_unit) for layer in placement))
    if unit == CPU or delegation.get("complete"):
        return {unit: total}
    taken = [
        part["nodes"] for part in delegation.get("replaced", []) if not _XNNPACK.search(part["delegate"])
    ]
    # The log's count includes an unknown share of the operators that unpack weights.
    if not taken or artifact.details["weight_dequantizes"] or taken[0] > total:
        return {}
    return {name: count for name, count in ((unit, taken[0]), (CPU, total - taken[0])) if count}
