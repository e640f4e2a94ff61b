"""Who writes and who reads each tensor of a graph, and the edits that rewrites have in common."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Collection, Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from . import weights

CONTRIB = "com.microsoft"


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """This one, and the bodies of its control flow."""
    yield graph
    for each in (each for node in graph.node for each in node.attribute):
        for body in [each.g] if each.HasField("g") else each.graphs:
            yield from all_graphs(body)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def is_op(node: NodeProto | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain in ("", "ai.onnx")


@dataclass
class Span:
    """Tensors whose channels belong together, such as one stage's residual stream."""

    tensors: list[str] = field(default_factory=list)
    writers: list[NodeProto] = field(default_factory=list)
    readers: list[NodeProto] = field(default_factory=list)


class Wiring:
    """A graph as it was when this was made. After ``replace``, make another."""

    def __init__(self, model: ModelProto) -> None:
        self.graph = graph = model.graph
        self._opsets = model.opset_import
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.writers = {name: node for node in graph.node for name in node.output}
        # ``None`` stands for the caller, or for the body of some control flow.
        self.readers: dict[str, list[NodeProto | None]] = defaultdict(list)
        for value in graph.output:
            self.readers[value.name].append(None)
        for scope in all_graphs(graph):
            for node in scope.node:
                for name in node.input:
                    self.readers[name].append(node if scope is graph else None)
        self.types = {value.name: value.type for value in [*graph.input, *graph.value_info, *graph.output]}

    def shape(self, name: str) -> list[int]:
        """With 0 for a size that is not known. Empty where the rank is not known."""
        dims = self.types[name].tensor_type.shape.dim if name in self.types else []
        return [max(dimension.dim_value, 0) for dimension in dims]

    def is_float(self, name: str) -> bool:
        return name in self.types and self.types[name].tensor_type.elem_type == TensorProto.FLOAT

    def only_reader(self, name: str) -> NodeProto | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 else None

    def owns_weights(self, node: NodeProto) -> bool:
        """Whether its weight and bias are stored, and no other node reads them."""
        return all(name in self.stored and len(self.readers[name]) == 1 for name in node.input[1:] if name)

    def constant(self, name: str) -> np.ndarray | None:
        if name in self.stored:
            return self.read(name)
        node = self.writers.get(name)
        value = attribute(node, "value", None) if node is not None and is_op(node, "Constant") else None
        return None if value is None else numpy_helper.to_array(value)

    def read(self, name: str) -> np.ndarray:
        return weights.read(self.stored[name])

    def write(self, name: str, array: np.ndarray) -> str:
        """Store a constant, in place of any that has this name."""
        if name not in self.stored:
            self.stored[name] = self.graph.initializer.add(name=name)
        weights.write(self.stored[name], array)
        return name

    def declare(self, name: str, shape: Sequence[int]) -> str:
        """A new float tensor. Only tensors of a known type are quantized."""
        sizes = [size or None for size in shape] or None
        self.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes))
        return name

    def declare_like(self, name: str, other: str) -> str:
        if other in self.types:
            self.graph.value_info.append(helper.make_value_info(name, self.types[other]))
        return name

    def use_contrib_operators(self) -> str:
        """Those of ONNX Runtime's own domain, which this returns."""
        if all(entry.domain != CONTRIB for entry in self._opsets):
            self._opsets.append(helper.make_opsetid(CONTRIB, 1))
        return CONTRIB

    def replace(self, nodes: Mapping[str, Sequence[NodeProto]]) -> None:
        """Put these in the place of the nodes with those names."""
        if nodes:
            result = GraphProto(node=[new for old in self.graph.node for new in nodes.get(old.name, [old])])
            del self.graph.node[:]
            self.graph.node.extend(result.node)

    def spans(self, ends: Collection[str], ties: Mapping[str, Sequence[str]]) -> Iterator[Span]:
        """Those that only the convolutions named in ``ends`` write and read.

        Between them may lie the nodes named in ``ties``, each of which ties the listed tensors together.
        """
        seen: set[str] = set()
        for start in (node.output[0] for node in self.graph.node if node.name in ends):
            span, closed, pending = Span(), True, [start]
            while pending:
                name = pending.pop()
                if name in seen:
                    continue
                seen.add(name)
                span.tensors.append(name)
                neighbours = [(node, span.readers) for node in self.readers[name]]
                for node, side in [(self.writers.get(name), span.writers), *neighbours]:
                    if node is not None and node.name in ends:
                        side.append(node)
                    elif node is not None and name in ties.get(node.name, ()):
                        pending += ties[node.name]
                    else:
                        closed = False
            # An Add may broadcast one channel over many.
            widths = {self.stored[node.input[1]].dims[0] for node in span.writers}
            if closed and span.readers and len(widths) == 1:
                yield span
