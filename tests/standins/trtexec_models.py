"""Small synthetic models and data for the TensorRT checks, on a stand-in or a real device."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SAMPLE = [3, 8, 8]


def tensor(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def save(path, nodes, inputs, outputs, weights=None, opset=13, **options):
    stored = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    opsets = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in nodes} - {""}]
    model = helper.make_model(
        helper.make_graph(nodes, path.stem, inputs, outputs, stored),
        opset_imports=[helper.make_opsetid("", opset), *opsets],
        ir_version=7 if opset < 15 else 9,
    )
    onnx.save(model, path, **options)
    return path


def classifier(path, *, batch="batch", prefix="", more=(), seed=0, **options):
    """Five layers from ``image`` to four ``scores``; ``more`` are operators to add after the ReLU."""
    random = np.random.default_rng(seed)
    weights = {
        "kernel": random.normal(0, 0.3, (8, 3, 3, 3)).astype(np.float32),
        "matrix": random.normal(0, 0.5, (8, 4)).astype(np.float32),
    }
    chain = [("Conv", "kernel"), ("Relu",), *((op,) for op in more), ("GlobalAveragePool",), ("Flatten",)]
    chain.append(("MatMul", "matrix"))
    nodes, previous = [], "image"
    for index, (op, *parameters) in enumerate(chain):
        domain, _, op = op.rpartition(".")
        name = f"{prefix}{op.lower()}{index}"
        output = "scores" if index == len(chain) - 1 else f"{name}_out"
        nodes.append(helper.make_node(op, [previous, *parameters], [output], name, domain=domain))
        previous = output
    ends = [tensor("image", [batch, *SAMPLE])], [tensor("scores", [batch, 4])]
    return save(path, nodes, *ends, weights, **options)


def images(path, count=16, seed=1):
    random = np.random.default_rng(seed)
    colours = random.normal(0, 1, (count, 3, 1, 1))
    np.savez(path, image=(colours + random.normal(0, 0.2, (count, *SAMPLE))).astype(np.float32))
    return path


def calibration_cache(path, model):
    names = ["image", *(node.output[0] for node in onnx.load(model).graph.node)]
    path.write_text("TRT-8502-MinMaxCalibration\n" + "".join(f"{name}: 3d010204\n" for name in names))
    return path
