"""The main graph of a TFLite model, to be read and edited. This runs in the converter's environment."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from typing import Any, Mapping, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from . import rewrite

Operator = Any  # the schema's OperatorT

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
LAYERS = (*CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL")
OUTPUT_CHANNEL_AXIS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}  # of the weight
Clamp = schema.ActivationFunctionType

_SIDES = ("inputs", "outputs", "intermediates")  # an operator's tensors
_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {name: getattr(schema.TensorType, name.upper()) for name in ("float32", "int32", "int64")}
_DTYPES = {code: name for name, code in _TYPES.items()}


class Graph:
    """Tensors go by their indexes. An edit may leave operators unread, which ``prune`` then removes."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._main = model.subgraphs[0]
        self.tensors = self._main.tensors
        self._first_names, self._numbers = {tensor.name for tensor in self.tensors}, itertools.count()
        self.inputs = [int(index) for index in self._main.inputs]
        self.outputs = [int(index) for index in self._main.outputs]
        for operator in self.operators:
            for side in _SIDES:
                indexes = getattr(operator, side)
                setattr(operator, side, [] if indexes is None else [int(index) for index in indexes])

    @property
    def operators(self) -> list[Operator]:
        return self._main.operators

    @operators.setter
    def operators(self, operators: list[Operator]) -> None:
        self._main.operators = operators

    def kind(self, operator: Operator) -> str:
        code = self.model.operatorCodes[operator.opcodeIndex]
        return _KINDS[max(code.builtinCode, code.deprecatedBuiltinCode)]

    def name(self, tensor: int) -> str:
        return self.tensors[tensor].name.decode() if tensor >= 0 else ""

    def shape(self, tensor: int) -> list[int]:
        shape = self.tensors[tensor].shape
        return [] if shape is None else [int(size) for size in shape]

    def size(self, tensor: int) -> int:
        return int(np.prod(self.shape(tensor)))

    def is_float(self, tensor: int) -> bool:
        return tensor >= 0 and self.tensors[tensor].type == schema.TensorType.FLOAT32

    def is_vector(self, tensor: int) -> bool:
        """Whether it has one value for each sample and channel, and so is no feature map or sequence."""
        return all(size == 1 for size in self.shape(tensor)[1:-1])

    def has_fixed_shape(self, tensor: int) -> bool:
        signature = self.tensors[tensor].shapeSignature
        return signature is None or min(signature, default=0) >= 0

    def is_stored(self, tensor: int) -> bool:
        data = self.model.buffers[self.tensors[tensor].buffer].data
        return data is not None and len(data) > 0 and not self.tensors[tensor].isVariable

    def constant(self, tensor: int) -> np.ndarray | None:
        """Its values, if it is a stored array of floats or indexes."""
        if tensor < 0 or not self.is_stored(tensor) or self.tensors[tensor].type not in _DTYPES:
            return None
        found = self.tensors[tensor]
        values = np.frombuffer(self.model.buffers[found.buffer].data, _DTYPES[found.type])
        return values.reshape(self.shape(tensor))

    def set_constant(self, tensor: int, values: np.ndarray) -> None:
        found = self.tensors[tensor]
        found.buffer = rewrite.add_buffer(self.model, values.astype(_DTYPES[found.type]))

    def activations(self, tensors: Sequence[int]) -> list[int]:
        """Those of them that are floats and computed."""
        return [tensor for tensor in tensors if self.is_float(tensor) and self.constant(tensor) is None]

    def feed(self, batch: Mapping[str, np.ndarray]) -> dict[int, np.ndarray]:
        return {tensor: batch[self.name(tensor)] for tensor in self.inputs}

    def readers(self) -> dict[int, list[Operator | None]]:
        """By tensor. ``None`` stands for the model's caller."""
        found: dict[int, list[Operator | None]] = defaultdict(list)
        for operator in self.operators:
            for tensor in dict.fromkeys(operator.inputs):
                found[tensor].append(operator)
        for tensor in self.outputs:
            found[tensor].append(None)
        return found

    def writers(self) -> dict[int, Operator]:
        return {tensor: operator for operator in self.operators for tensor in operator.outputs}

    def add_constant(self, values: np.ndarray, name: str = "constant") -> int:
        kind = _TYPES[values.dtype.name]
        return rewrite.add_tensor(self.model, self._main, self._unused(name), kind, [*values.shape], values)

    def add_activation(self, like: int, shape: Sequence[int] | None = None) -> int:
        name, shape = self._unused(self.name(like)), self.shape(like) if shape is None else list(shape)
        return rewrite.add_tensor(self.model, self._main, name, self.tensors[like].type, shape)

    def _unused(self, name: str) -> bytes:
        """The quantizer knows tensors by their names."""
        numbered = (f"{name}/{number}".encode() for number in self._numbers)
        return next(name for name in numbered if name not in self._first_names)

    def operator(
        self, kind: str, inputs: Sequence[int], output: int, options: Any = None, version: int = 1
    ) -> Operator:
        """A new one, which the caller puts in its place among ``operators``."""
        made = rewrite.operator(
            self.model, getattr(schema.BuiltinOperator, kind), version, list(inputs), output
        )
        made.intermediates = []
        if options is not None:
            made.builtinOptions = options
            made.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        return made

    def reshape(self, source: int, output: int) -> Operator:
        shape = np.array(self.shape(output), np.int32)
        inputs = [source, self.add_constant(shape)]
        return self.operator("RESHAPE", inputs, output, schema.ReshapeOptionsT(shape.tolist()))

    def needed_operators(self) -> list[Operator]:
        """Those that lead to an output, or that set a state and so have no output of their own."""
        needed, kept = set(self.outputs), []
        for operator in reversed(self.operators):
            if not operator.outputs or needed.intersection(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        return kept[::-1]

    def prune(self) -> None:
        """Remove the operators and tensors that are not needed. The other tensors get new indexes."""
        kept = self.operators = self.needed_operators()
        lists = [self.inputs, self.outputs, *(getattr(op, side) for op in kept for side in _SIDES)]
        used = sorted({tensor for tensors in lists for tensor in tensors} - {-1})
        moved = {-1: -1, **{old: new for new, old in enumerate(used)}}
        self.tensors[:] = [self.tensors[old] for old in used]
        for tensors in lists:
            tensors[:] = [moved[tensor] for tensor in tensors]
        for side, tensors in (("inputs", self.inputs), ("outputs", self.outputs)):
            rewrite.set_interface(self.model, side, tensors, [self.name(tensor) for tensor in tensors])


class Part:
    """Some of a graph's operators as a model of their own, to look at tensors that the whole one hides."""

    def __init__(self, graph: Graph, operators: Sequence[Operator], outputs: Sequence[int]) -> None:
        model = copy.copy(graph.model)
        main = copy.copy(model.subgraphs[0])
        written = {tensor for operator in operators for tensor in operator.outputs}
        read = {tensor for operator in operators for tensor in operator.inputs} - {-1}
        given = (tensor for tensor in read - written if not graph.tensors[tensor].isVariable)
        self._inputs = sorted(tensor for tensor in given if not graph.is_stored(tensor))
        self._outputs = outputs
        used = sorted({tensor for op in operators for side in _SIDES for tensor in getattr(op, side)} - {-1})
        self._indexes = indexes = {-1: -1, **{old: new for new, old in enumerate(used)}}
        main.tensors = [copy.copy(graph.tensors[old]) for old in used]
        main.operators = [copy.copy(operator) for operator in operators]
        for operator, side in itertools.product(main.operators, _SIDES):
            setattr(operator, side, [indexes[tensor] for tensor in getattr(operator, side)])
        main.inputs, main.outputs = ([indexes[old] for old in side] for side in (self._inputs, outputs))
        model.subgraphs = [main, *copy.deepcopy(model.subgraphs[1:])]
        model.buffers, model.signatureDefs, model.metadata = [schema.BufferT()], None, None
        for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
            model.buffers.append(graph.model.buffers[tensor.buffer])
            tensor.buffer = len(model.buffers) - 1
        self._interpreter = Interpreter(model_content=rewrite.packed(model), num_threads=1)
        self._interpreter.allocate_tensors()
        self._input_details = self._interpreter.get_input_details()

    def run(self, values: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Both go by the whole graph's tensors."""
        interpreter = self._interpreter
        interpreter.reset_all_variables()
        for tensor, details in zip(self._inputs, self._input_details):
            interpreter.set_tensor(details["index"], values[tensor].astype(details["dtype"], copy=False))
        interpreter.invoke()
        return {tensor: interpreter.get_tensor(self._indexes[tensor]) for tensor in self._outputs}


def clamp_of(operator: Operator) -> int | None:
    """The activation that is fused into the operator; None where it can have none."""
    return getattr(operator.builtinOptions, "fusedActivationFunction", None)
