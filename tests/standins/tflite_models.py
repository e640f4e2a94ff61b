"""Small .tflite files, written directly, so that most tests need no converter."""

import copy

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from airflow_edge_provider.agent.drivers.litert import rewrite as litert_rewrite
from airflow_edge_provider.agent.drivers.litert.graph import Graph

WIDTH = 32
WEIGHTS = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32) / 4


def write_tflite(path, operators=("FULLY_CONNECTED", "TANH"), dynamic=False, *, size=(1, WIDTH), more=()):
    """A chain of these operators, from ``pixels:0`` to ``scores``. ``more`` names further signatures."""
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.signatureDefs = 3, [graph], [schema.SignatureDefT()]
    model.buffers, model.operatorCodes, graph.tensors, graph.operators = [schema.BufferT()], [], [], []
    model.signatureDefs[0].signatureKey = b"serving_default"

    def tensor(name, values=None):
        shape = list(size) if values is None else values.shape
        index = litert_rewrite.add_tensor(
            model, graph, name.encode(), schema.TensorType.FLOAT32, shape, values
        )
        if dynamic and values is None:
            graph.tensors[index].shapeSignature = [-1, WIDTH]
        return index

    first = last = tensor("first")
    for number, name in enumerate(operators):
        inputs = [last, tensor(f"weights{number}", WEIGHTS), -1] if name == "FULLY_CONNECTED" else [last]
        last = tensor(f"{name.lower()}{number}")
        graph.operators.append(
            litert_rewrite.operator(model, getattr(schema.BuiltinOperator, name), 1, inputs, last)
        )
    litert_rewrite.set_interface(model, "inputs", [first], ["pixels:0"])
    litert_rewrite.set_interface(model, "outputs", [last], ["scores"])
    for key in more:
        signature = copy.deepcopy(model.signatureDefs[0])
        signature.signatureKey, signature.subgraphIndex = key.encode(), len(model.subgraphs)
        model.subgraphs.append(copy.deepcopy(graph))
        model.signatureDefs.insert(0, signature)
    litert_rewrite.save(model, path)
    return str(path)


def write_stateful(path, state):
    """A model from ``x`` to ``y``, both (1, 5, 4), that remembers its inputs in this kind of ``state``."""
    model, graph = schema.ModelT(), schema.SubGraphT(tensors=[], operators=[])
    model.version, model.subgraphs = 3, [graph]
    model.buffers, model.operatorCodes = [schema.BufferT()], []
    model.signatureDefs = [schema.SignatureDefT(signatureKey=b"serving_default")]

    def tensor(graph, shape, values=None, kind=schema.TensorType.FLOAT32):
        return litert_rewrite.add_tensor(model, graph, b"t%d" % len(model.buffers), kind, shape, values)

    def operator(graph, name, inputs, outputs, options=None):
        code = litert_rewrite._opcode(model, getattr(schema.BuiltinOperator, name), 1)
        kind = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        graph.operators.append(schema.OperatorT(code, inputs, outputs, kind, options))

    def handle(graph):
        index = tensor(graph, [], kind=schema.TensorType.RESOURCE)
        operator(graph, "VAR_HANDLE", [], [index], schema.VarHandleOptionsT(b"", b"sum"))
        return index

    x, y = tensor(graph, [1, 5, 4]), tensor(graph, [1, 5, 4])
    if state == "variable tensors":
        rng = np.random.default_rng(0)
        weights = [tensor(graph, [4, 4], rng.normal(size=(4, 4)).astype("f")) for _ in range(8)]
        biases = [tensor(graph, [4], np.zeros(4, "f")) for _ in range(4)]
        states = [tensor(graph, [1, 4]) for _ in range(2)]
        for index in states:
            graph.tensors[index].isVariable = True
        options = schema.UnidirectionalSequenceLSTMOptionsT(schema.ActivationFunctionType.TANH)
        inputs = [x, *weights, -1, -1, -1, *biases, -1, -1, *states, -1, -1, -1, -1]
        operator(graph, "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [y], options)
    else:
        start = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        model.subgraphs.append(start)
        ones = tensor(start, [1, 5, 4], np.ones((1, 5, 4), "f"))
        operator(start, "ASSIGN_VARIABLE", [handle(start), ones], [])
        operator(graph, "CALL_ONCE", [], [], schema.CallOnceOptionsT(1))
        variable, before = handle(graph), tensor(graph, [1, 5, 4])
        operator(graph, "READ_VARIABLE", [variable], [before])
        operator(graph, "ADD", [x, before], [y], schema.AddOptionsT())
        operator(graph, "ASSIGN_VARIABLE", [variable, y], [])
    litert_rewrite.set_interface(model, "inputs", [x], ["x"])
    litert_rewrite.set_interface(model, "outputs", [y], ["y"])
    litert_rewrite.save(model, path)
    return str(path)


def fresh_outputs(path, samples):
    """Each from an interpreter of its own."""
    return np.concatenate([Interpreter(path).get_signature_runner()(x=x[None])["y"] for x in samples])


def write_converted(path, weights, input_step=None, custom=None):
    """A dense layer on an NHWC image of 4 by 4, as a converter writes it: with names of its own.

    ``weights`` are [classes, 3, 4, 4]. With an ``input_step`` it is int8 throughout, from end to end.
    """
    model, graph = schema.ModelT(), schema.SubGraphT(tensors=[], operators=[])
    model.version, model.subgraphs, model.buffers, model.operatorCodes = 3, [graph], [schema.BufferT()], []

    def tensor(name, shape, step, zero, values=None):
        kind = schema.TensorType.INT8 if input_step else schema.TensorType.FLOAT32
        if input_step and values is not None:
            values = np.rint(values / step).astype(np.int8)
        index = litert_rewrite.add_tensor(model, graph, name, kind, shape, values)
        if input_step:
            graph.tensors[index].quantization = schema.QuantizationParametersT(scale=[step], zeroPoint=[zero])
        return index

    rows = weights.transpose(0, 2, 3, 1).reshape(len(weights), -1)
    graph.inputs = [tensor(b"serving_default_x:0", [1, 4, 4, 3], input_step, -128)]
    stored = tensor(b"weights", rows.shape, np.abs(rows).max() / 127, 0, rows)
    graph.outputs = [tensor(b"Identity", [1, len(rows)], 0.1, 3)]
    kind = schema.BuiltinOperator.CUSTOM if custom else schema.BuiltinOperator.FULLY_CONNECTED
    graph.operators = [litert_rewrite.operator(model, kind, 1, [*graph.inputs, stored, -1], *graph.outputs)]
    model.operatorCodes[0].customCode = custom
    litert_rewrite.save(model, path)
    return str(path)


class FloatModel:
    """A graph that a test writes operator by operator, from the input ``x``."""

    def __init__(self, *shape):
        model, main = schema.ModelT(), schema.SubGraphT(tensors=[], operators=[], inputs=[0], outputs=[])
        model.version, model.subgraphs, model.signatureDefs = (
            3,
            [main],
            [schema.SignatureDefT(signatureKey=b"f")],
        )
        model.buffers, model.operatorCodes = [schema.BufferT()], []
        self.x = litert_rewrite.add_tensor(model, main, b"x", schema.TensorType.FLOAT32, list(shape))
        self._graph = Graph(model)
        self._random = np.random.default_rng(0)

    def normal(self, *shape):
        return self._random.normal(size=shape).astype(np.float32)

    def add(self, kind, *inputs, shape=None, options=None):
        """An input is a tensor's index, or else a constant. The shape defaults to that of the largest."""
        graph = self._graph
        tensors = [each if isinstance(each, int) else self._constant(each) for each in inputs]
        output = graph.add_activation(self.x, shape or graph.shape(max(tensors, key=graph.size)))
        if kind in ("ADD", "SUB", "MUL", "DIV"):
            options = options or getattr(schema, f"{kind.title()}OptionsT")()
        graph.operators.append(graph.operator(kind, tensors, output, options))
        return output

    def transpose(self, source, *order):
        return self.add("TRANSPOSE", source, order, shape=[self._graph.shape(source)[axis] for axis in order])

    def convolve(self, source, channels, clamp="NONE"):
        *rest, width = self._graph.shape(source)
        options = schema.Conv2DOptionsT(strideW=1, strideH=1)
        options.fusedActivationFunction = getattr(schema.ActivationFunctionType, clamp)
        weights = self.normal(channels, 1, 1, width) / np.sqrt(width), self.normal(channels)
        return self.add("CONV_2D", source, *weights, shape=[*rest, channels], options=options)

    def mean(self, source, *axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(self._graph.shape(source))]
        return self.add("MEAN", source, axes, shape=shape, options=schema.ReducerOptionsT(keepDims=True))

    def finish(self, *outputs):
        model = self._graph.model
        litert_rewrite.set_interface(model, "inputs", [self.x], ["x"])
        litert_rewrite.set_interface(model, "outputs", outputs, [f"y{n}" for n in range(len(outputs))])
        return Graph(model)

    def _constant(self, values):
        array = np.atleast_1d(values)
        return self._graph.add_constant(array.astype(np.float32 if array.dtype.kind == "f" else np.int32))
