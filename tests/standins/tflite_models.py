"""Small .tflite files, written directly, so that most tests need no converter."""

import copy

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from airflow_edge_provider.agent.drivers.litert import rewrite as litert_rewrite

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
        index = litert_rewrite._add_tensor(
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
            litert_rewrite._operator(model, getattr(schema.BuiltinOperator, name), 1, inputs, last)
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
