"""Removing what does not affect a model's outputs: dead nodes, and what varies between two exports."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count

from onnx import GraphProto, ModelProto, NodeProto

from airflow_edge_provider.onnx_graph.graph import all_graphs, bodies
from airflow_edge_provider.records import TensorSpec

# tf2onnx merges equal nodes, which are mostly these, and the name that survives is left to chance.
_SHAPE_OPS = {
    "Cast", "Concat", "Constant", "ConstantOfShape", "Expand", "Gather", "Identity",
    "Reshape", "Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip


def prune(graph: GraphProto) -> bool:
    """Drop dead nodes, in the bodies of control flow too, and their weights. True if there were any.

    ONNX Runtime's optimizer keeps such nodes, and runs them.
    """
    dead = set(range(len(graph.node))) - set(live_nodes(graph))
    for index in sorted(dead, reverse=True):
        del graph.node[index]
    pruned = [prune(body) for node in graph.node for body in bodies(node)]
    kept = {name for node in graph.node for name in _reads(node)}
    kept |= {value.name for value in (*graph.input, *graph.output)}
    for items in (graph.initializer, graph.value_info):
        for index in reversed(range(len(items))):
            if items[index].name not in kept:
                del items[index]
    return bool(dead) or any(pruned)


def live_nodes(graph: GraphProto) -> list[int]:
    """The nodes that the outputs depend on, in an order that follows from the graph alone."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    ordered, seen = [], set()
    stack = [(makers[value.name], False) for value in reversed(graph.output) if value.name in makers]
    while stack:
        index, ready = stack.pop()
        if ready:
            ordered.append(index)
        elif index not in seen:
            seen.add(index)
            stack.append((index, True))
            stack += [(makers[name], False) for name in reversed(_reads(graph.node[index])) if name in makers]
    return ordered


def _reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer values that its bodies use."""
    inner = [name for body in bodies(node) for index in live_nodes(body) for name in _reads(body.node[index])]
    return [*node.input, *inner, *(value.name for body in bodies(node) for value in body.output)]


def strip_traces(model: ModelProto) -> None:
    """Exporters note stack traces and paths on every node, so equal models would get different hashes."""
    for graph in all_graphs(model):
        for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            item.ClearField("doc_string")
            item.ClearField("metadata_props")
    for node in model.graph.node:
        # Layers keep the user's own module path, without that of the exporter's wrapper.
        node.name = re.sub(r"^/model/(model\.(?=\d))?", "/", node.name)


def name_axes(model: ModelProto, layout: Sequence[TensorSpec]) -> None:
    """Give dynamic axes the names asked for; exporters number them, or leave them blank."""
    shapes = {spec.name: spec.shape or [] for spec in layout}
    names: dict[str, str] = {}
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        wanted = shapes.pop(value.name, [])
        for axis, dimension in enumerate(value.type.tensor_type.shape.dim):
            if axis < len(wanted) and isinstance(name := wanted[axis], str):
                if not dimension.HasField("dim_value"):
                    names.setdefault(dimension.dim_param, name)
                    dimension.dim_param = name
            elif dimension.dim_param and dimension.dim_param in names:
                dimension.dim_param = names[dimension.dim_param]


def renumber(model: ModelProto, names: Mapping[str, str]) -> None:
    """Give inputs and outputs these names, and all else names and an order that follow the graph alone.

    tf2onnx numbers and orders its nodes differently on every run.
    """
    _Renumbering(names).rename_graph(model.graph)


class _Renumbering:
    """The names given out so far, which a graph shares with the bodies of its control flow."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._values = {"": "", **names}
        self._taken = set(names.values())
        self._fresh = (f"value_{number}" for number in count(1))
        self._nodes: Counter[str] = Counter()

    def rename_graph(self, graph: GraphProto) -> None:
        nodes = [graph.node[index] for index in live_nodes(graph)]
        graph.name = "graph"
        for value in graph.input:
            value.name = self._value_name(value.name)
        for node in nodes:
            self._rename_node(node)
        del graph.node[:]
        graph.node.extend(nodes)
        graph.ClearField("value_info")
        for value in graph.output:
            value.name = self._value_name(value.name)
        self._rename_weights(graph)
        _clear_numbered_axes(graph)

    def _value_name(self, name: str) -> str:
        if name not in self._values:
            self._values[name] = next(fresh for fresh in self._fresh if fresh not in self._taken)
        return self._values[name]

    def _rename_node(self, node: NodeProto) -> None:
        own = "" if node.op_type in _SHAPE_OPS else re.sub(r"__\d+|_\d+(?=(__\d+)?$)", "", node.name)
        stem = own or node.op_type
        self._nodes[stem] += 1
        node.name = stem if self._nodes[stem] == 1 else f"{stem}__{self._nodes[stem]}"
        node.input[:] = [self._value_name(name) for name in node.input]
        node.attribute.sort(key=lambda attribute: attribute.name)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                self.rename_graph(attribute.g)
            elif attribute.HasField("t"):
                attribute.t.ClearField("name")
        node.output[:] = [self._value_name(name) for name in node.output]

    def _rename_weights(self, graph: GraphProto) -> None:
        """Those that no node has read are dropped."""
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name in self._values:
                graph.initializer[index].name = self._values[graph.initializer[index].name]
            else:
                del graph.initializer[index]
        graph.initializer.sort(key=lambda tensor: tensor.name)


def _clear_numbered_axes(graph: GraphProto) -> None:
    for value in (*graph.input, *graph.output):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param.startswith("unk__"):
                dimension.ClearField("dim_param")
