"""Removes the pairs of transposes that onnx2tf leaves around operators to which the layout means nothing.

Each transpose is put off for as long as its readers can work on the untransposed tensor. Most then meet
their inverse. This runs in the converter's environment.
"""

from __future__ import annotations

import copy
from typing import NamedTuple, Sequence

import numpy as np

from .graph import Graph, Operator

_ELEMENTWISE = {
    *("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "POW", "PRELU"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "LEAKY_RELU", "ELU", "HARD_SWISH", "GELU"),
    *("LOGISTIC", "TANH", "EXP", "LOG", "SQRT", "RSQRT", "SQUARE", "ABS", "SIGN", "NEG"),
}
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
_PADS = ("PAD", "PADV2", "MIRROR_PAD")


class _Transposed(NamedTuple):
    """A tensor that is not computed yet: it is ``source.transpose(order)``."""

    source: int
    order: tuple[int, ...]


def cancel_transposes(graph: Graph) -> None:
    """The graph stays as it is unless it gets cheaper."""
    before, cost = graph.operators, _cost(graph)
    graph.operators = _Deferral(graph).operators()
    graph.operators = graph.needed_operators()
    if _cost(graph) >= cost:
        graph.operators = before


def _cost(graph: Graph) -> tuple[int, int]:
    """The values that transposes move, and then the number of operators."""
    moved = sum(graph.size(op.outputs[0]) for op in graph.operators if graph.kind(op) == "TRANSPOSE")
    return moved, len(graph.operators)


class _Deferral:
    """Every tensor keeps an operator that computes it. Those that end up unread are pruned later."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._deferred: dict[int, _Transposed] = {}
        self._result: list[Operator] = []

    def operators(self) -> list[Operator]:
        graph = self._graph
        for original in graph.operators:
            operator = copy.deepcopy(original)
            operator.inputs = [self._without_identity(tensor) for tensor in operator.inputs]
            found = None
            if all(graph.has_fixed_shape(tensor) for tensor in (*operator.inputs, *operator.outputs)):
                order = self._order(operator)
                found = self._compose(operator.inputs[0], order) if order else self._apply_to_source(operator)
            if found:
                self._deferred[original.outputs[0]] = found
                self._transpose(found, original.outputs[0])
            else:
                self._result.append(operator)
        return self._result

    def _without_identity(self, tensor: int) -> int:
        found = self._deferred.get(tensor)
        return found.source if found and list(found.order) == sorted(found.order) else tensor

    def _order(self, operator: Operator) -> list[int] | None:
        """Of a transpose; or of a reshape that only moves axes of size 1, which onnx2tf writes for one."""
        graph, kind = self._graph, self._graph.kind(operator)
        if kind == "TRANSPOSE" and (order := graph.constant(operator.inputs[1])) is not None:
            return order.tolist()
        if kind != "RESHAPE":
            return None
        before, after = graph.shape(operator.inputs[0]), graph.shape(operator.outputs[0])
        if len(before) != len(after) or [n for n in before if n != 1] != [n for n in after if n != 1]:
            return None
        ones = [axis for axis, size in enumerate(before) if size == 1]
        others = [axis for axis, size in enumerate(before) if size != 1]
        return [(ones if size == 1 else others).pop(0) for size in after]

    def _compose(self, tensor: int, order: Sequence[int]) -> _Transposed:
        source, earlier = self._deferred.get(tensor, (tensor, range(len(order))))
        return _Transposed(source, tuple(earlier[axis] for axis in order))

    def _apply_to_source(self, operator: Operator) -> _Transposed | None:
        """Run the operator before the transpose of its largest input, where it can."""
        graph, kind = self._graph, self._graph.kind(operator)
        if kind not in (*_ELEMENTWISE, *_REDUCTIONS, *_PADS, "CONCATENATION"):
            return None
        has_axes = kind in (*_REDUCTIONS, *_PADS)
        data, output = operator.inputs[:1] if has_axes else operator.inputs, operator.outputs[0]
        largest = max(data, key=lambda tensor: (graph.size(tensor), tensor in self._deferred))
        if largest not in self._deferred:
            return None
        order = self._deferred[largest].order
        ranks = {len(graph.shape(tensor)) for tensor in (*graph.activations(data), output)}
        axes = graph.constant(operator.inputs[1]) if has_axes else np.empty(0, int)
        if ranks != {len(order)} or axes is None or not graph.is_float(output):
            return None
        inverse = np.argsort(order)
        if kind in _REDUCTIONS:
            operator.inputs[1] = graph.add_constant(np.sort(np.array(order, np.int32)[axes.reshape(-1)]))
        elif kind in _PADS:
            operator.inputs[1] = graph.add_constant(axes[inverse])
        elif kind == "CONCATENATION":
            operator.builtinOptions.axis = order[operator.builtinOptions.axis]
        operator.inputs[: len(data)] = [self._in_layout(tensor, inverse) for tensor in data]
        operator.outputs = [graph.add_activation(output, [graph.shape(output)[axis] for axis in inverse])]
        self._result.append(operator)
        return _Transposed(operator.outputs[0], order)

    def _in_layout(self, tensor: int, order: np.ndarray) -> int:
        """The tensor, transposed by this order."""
        graph = self._graph
        if (values := graph.constant(tensor)) is not None:
            if values.size == 1:
                return tensor
            return graph.add_constant(values[(None,) * (len(order) - values.ndim)].transpose(order))
        wanted = self._compose(tensor, order.tolist())
        if list(wanted.order) == sorted(wanted.order):
            return wanted.source
        result = graph.add_activation(tensor, [graph.shape(tensor)[axis] for axis in order])
        self._transpose(wanted, result)
        return result

    def _transpose(self, wanted: _Transposed, output: int) -> None:
        """Where only axes of size 1 move, it is a reshape, which costs nothing."""
        graph, (source, order) = self._graph, wanted
        moving = [axis for axis in order if graph.shape(source)[axis] != 1]
        if moving == sorted(moving):
            self._result.append(graph.reshape(source, output))
        else:
            axes = graph.add_constant(np.array(order, np.int32))
            version = 4 if len(order) > 4 else 1
            self._result.append(graph.operator("TRANSPOSE", [source, axes], output, version=version))
