"""Small synthetic ONNX models and data."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save(path, nodes, inputs, outputs, weights=None, opset=17, ir_version=8, external=False, task=None):
    initializers = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version)
    helper.set_model_props(model, {"task": task} if task else {})
    if external:
        (path.parent / f"{path.name}.data").unlink(missing_ok=True)  # onnx would append to it
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=64)
    return path


def tensor(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def cnn(path, *, seed=0, layers=2, channels=8, size=16, batch="N", external=False):
    """``image`` [batch, 3, size, size] to ``logits`` [batch, 10]."""
    random = np.random.default_rng(seed)
    nodes, weights, previous, width = [], {}, "image", 3
    for index in range(layers):
        scale = np.sqrt(2 / (9 * width))
        weights[f"w{index}"] = random.normal(0, scale, (channels, width, 3, 3)).astype(np.float32)
        nodes += [
            helper.make_node("Conv", [previous, f"w{index}"], [f"conv{index}"], f"conv{index}", pads=[1] * 4),
            helper.make_node("Relu", [f"conv{index}"], [f"relu{index}"], f"relu{index}"),
        ]
        previous, width = f"relu{index}", channels
    weights["head"] = random.normal(0, 1, (channels, 10)).astype(np.float32)
    nodes += [
        helper.make_node("GlobalAveragePool", [previous], ["pooled"], "pool"),
        helper.make_node("Flatten", ["pooled"], ["flat"], "flatten"),
        helper.make_node("MatMul", ["flat", "head"], ["logits"], "classifier"),
    ]
    inputs, outputs = [tensor("image", [batch, 3, size, size])], [tensor("logits", [batch, 10])]
    return save(path, nodes, inputs, outputs, weights, external=external)


def images(path, *, samples=32, size=16, seed=1):
    """Data for ``cnn``. Each image has a colour of its own, so that the classes differ."""
    random = np.random.default_rng(seed)
    image = random.normal(0, 1, (samples, 3, 1, 1)) + random.normal(0, 0.3, (samples, 3, size, size))
    np.savez(path, image=image.astype(np.float32))
    return path
