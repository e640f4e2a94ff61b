"""From the names in ONNX Runtime's profile back to the model's own nodes.

Optimizers and quantizers rename what they rewrite, often with a counter (``conv1_token_25``) that
changes when any other layer does.
"""

from __future__ import annotations

import hashlib
import re
from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from onnx import AttributeProto, ModelProto, TensorProto

from airflow_edge_provider.onnx_graph.graph import all_nodes
from airflow_edge_provider.records import Layer
from airflow_edge_provider.runtimes.base import Reading
from airflow_edge_provider.runtimes.onnxruntime.ort_format import load_outline

# What is added to the name of a node. Several can pile up.
_AFFIX = re.compile(
    r"(_token_\d+|_quant|_scales_mul|_output_scale_mul|_output_quantized_cast|_MatMul|_transformed"
    r"|_new_reshape|/\w*Fusion\w*/?|/duplicated)$|^fused "
)
# A node in the blocked layout is named after the tensor that it writes.
_BLOCKED = re.compile(r"(?P<tensor>.+?)(?P<as_conv>_bn|_mul)?_nchwc(_token_\d+)?")
_COUNTER = re.compile(r"_token_\d+|_\d{10,}")
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
# Some fusions keep no name. Part of the fused operator's type -> the nodes that it can stand for.
_FUSED_FROM = {
    "Gemm|MatMul": ("Gemm", "MatMul"),
    "LayerNormalization": ("LayerNormalization",),
    "(?<!Quick)Gelu": ("Gelu", "Erf"),
}
_FUSED_AFTER = 3  # the most nodes that are folded into the one before them
_HASHED_BYTES = 4096
_BODIES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


def name_layers(reading: Reading, source: Path) -> tuple[Reading, dict[str, str]]:
    """Name each layer after its node in the source. Layers that come from one node become one.

    Also returns each layer's new name, by its old one.
    """
    assert reading.layers
    graph = _Graph(load_outline(source), reading.layers)
    nodes = [graph.find(layer) for layer in reading.layers]
    graph.place_unnamed_fusions(reading.layers, nodes)
    renamed: dict[str, str] = {}
    merged: dict[tuple[str, str | None], Layer] = {}
    for layer, node in zip(reading.layers, nodes, strict=True):
        name = renamed[layer.name] = _generated_name(layer) if node is None else graph.name(node)
        if other := merged.get((name, layer.compute_unit)):
            total = None if layer.ms is None else layer.ms + (other.ms or 0)
            layer = max(other, layer, key=lambda part: part.ms or 0).model_copy(update={"ms": total})
        merged[name, layer.compute_unit] = layer.model_copy(update={"name": name})
    fallen = dict.fromkeys(renamed[name] for name in reading.cpu_fallback_layers)
    found = sorted({node for node in nodes if node is not None})
    named = replace(
        reading,
        layers=list(merged.values()),
        cpu_fallback_layers=list(fallen),
        layer_digests={graph.name(node): graph.digests(node, source.parent) for node in found},
    )
    return named, renamed


def _generated_name(layer: Layer) -> str:
    """For what the model has no node for, such as a change of layout. All of one kind share a name."""
    name = _COUNTER.sub("", layer.name)
    is_bare = layer.op_type in _CONVERSIONS or not _without_affixes(name)[-1]
    return f"{layer.op_type if is_bare else name} (generated)"


def _without_affixes(name: str) -> list[str]:
    """The name, and what is left of it as each affix comes off."""
    names = [name]
    while (shorter := _AFFIX.sub("", names[-1], count=1)) != names[-1]:
        names.append(shorter)
    return names


class _Graph:
    """A model's nodes, each known by its position."""

    def __init__(self, model: ModelProto, layers: Sequence[Layer]) -> None:
        self._nodes = list(all_nodes(model))
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        computing = [index for index, node in enumerate(self._nodes) if node.op_type != "Constant"]
        self._writers = {name: index for index in computing for name in self._nodes[index].output if name}
        # A node without a name is called by its position, which the quantizer counts with the constants
        # and the profiler without them.
        seen = {name for layer in layers for name in _without_affixes(layer.name)}
        numberings = [
            {f"{self._nodes[index].op_type}_{number}": index for number, index in enumerate(indexes)}
            for indexes in (computing, range(len(self._nodes)))
        ]
        numbered = max(numberings, key=lambda names: len(seen & names.keys()))
        self._by_name = {name: index for name, index in numbered.items() if not self._nodes[index].name}
        self._by_name |= {self._nodes[index].name: index for index in computing if self._nodes[index].name}

    def name(self, index: int) -> str:
        node = self._nodes[index]
        return node.name or next(filter(None, node.output), node.op_type)

    def find(self, layer: Layer) -> int | None:
        if layer.name in self._by_name:
            return self._by_name[layer.name]
        if (blocked := _BLOCKED.fullmatch(layer.name)) and blocked["tensor"] in self._writers:
            writer = self._writers[blocked["tensor"]]
            return writer if blocked["as_conv"] else self._start_of_fusion(writer, layer.op_type)
        # Transpose_token_3 is a new node, even where the model has one that is called Transpose.
        names = [name for name in _without_affixes(layer.name) if name != layer.op_type]
        return next((self._by_name[name] for name in names if name in self._by_name), None)

    def _sources(self, index: int) -> list[int]:
        return [self._writers[name] for name in self._nodes[index].input if name in self._writers]

    def _start_of_fusion(self, last: int, op_type: str | None) -> int:
        """The Conv of a fused Conv and Relu, from the Relu."""
        level = [last]
        for _ in range(_FUSED_AFTER + 1):
            for index in level:
                if self._nodes[index].op_type == op_type:
                    return index
            level = [source for index in level for source in self._sources(index)]
        return last

    def place_unnamed_fusions(self, layers: Sequence[Layer], nodes: list[int | None]) -> None:
        """Fill in ``nodes`` by order, where as many are left as layers, and each feeds the next."""
        taken = set(nodes)
        for pattern, op_types in _FUSED_FROM.items():
            unplaced = [
                place
                for place, layer in enumerate(layers)
                if nodes[place] is None and re.search(pattern, layer.op_type or "")
            ]
            left = [i for i, node in enumerate(self._nodes) if node.op_type in op_types and i not in taken]
            if len(unplaced) == len(left) and all(self._feeds(*pair) for pair in pairwise(left)):
                for place, index in zip(unplaced, left, strict=True):
                    nodes[place] = index

    def _feeds(self, first: int, last: int) -> bool:
        reached = {first}
        for index in range(first + 1, last + 1):
            if reached.intersection(self._sources(index)):
                reached.add(index)
        return last in reached

    def digests(self, index: int, folder: Path) -> tuple[str, str]:
        """Of the node's structure, and of its weights if it has any. Neither depends on a name."""
        node = self._nodes[index]
        weights = [self._weights[name] for name in node.input if name in self._weights]
        attributes = sorted(item.SerializeToString() for item in node.attribute if item.type not in _BODIES)
        structure = repr([node.op_type, [list(tensor.dims) for tensor in weights], attributes])
        values = b"".join(_first_bytes(tensor, folder) for tensor in weights)
        return _digest(structure.encode()), _digest(values) if values else ""


def _first_bytes(tensor: TensorProto, folder: Path) -> bytes:
    if tensor.data_location != TensorProto.EXTERNAL:
        return tensor.raw_data[:_HASHED_BYTES] or array("f", tensor.float_data[:_HASHED_BYTES]).tobytes()
    place = {entry.key: entry.value for entry in tensor.external_data}
    with (folder / place["location"]).open("rb") as file:
        file.seek(int(place.get("offset", 0)))
        return file.read(min(int(place.get("length", 0)) or _HASHED_BYTES, _HASHED_BYTES))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
