"""A block of a mobile network, with its activations as different exporters write them."""

import numpy as np
from onnx import parser

from tests.support.quantize_models import normal, save, tensor

_RELU6 = "{y}_a = Add({x}, three)\n{y}_b = Clip({y}_a, zero, six)\n"
_ERF = "{y}_a = Div({x}, root)\n{y}_b = Erf({y}_a)\n{y}_c = Add({y}_b, one)\n"
ACTIVATIONS = {
    "hard_swish": "{y} = HardSwish({x})",
    "hard_sigmoid_product": "{y}_a = HardSigmoid<alpha=0.2, beta=0.5>({x})\n{y} = Mul({y}_a, {x})",
    "hard_relu6_divided_first": _RELU6 + "{y}_c = Div({y}_b, six)\n{y} = Mul({x}, {y}_c)",
    "hard_relu6_divided_last": _RELU6 + "{y}_c = Mul({x}, {y}_b)\n{y} = Mul({y}_c, sixth)",
    "silu": "{y}_a = Sigmoid({x})\n{y} = Mul({x}, {y}_a)",
    "gelu_halved_last": _ERF + "{y}_d = Mul({x}, {y}_c)\n{y} = Mul({y}_d, half)",
    "gelu_halved_first": _ERF + "{y}_d = Mul({x}, half)\n{y} = Mul({y}_d, {y}_c)",
    "gelu_halved_gate": _ERF + "{y}_d = Mul(half, {y}_c)\n{y} = Mul({x}, {y}_d)",
}
GATES = {
    "sigmoid": "{y} = Sigmoid({x})",
    "hard_sigmoid": "{y} = HardSigmoid<alpha=0.1666667, beta=0.5>({x})",
    "relu6": _RELU6 + "{y} = Div({y}_b, six)",
}
_SCALARS = {"zero": 0, "sixth": 1 / 6, "half": 0.5, "one": 1, "root": 2**0.5, "three": 3, "six": 6}


def mobile_block(path, activation, gate, width=16, loud=1, also_outputs=()):
    """Each node is named after its output. One channel of the first activation is `loud` times the others."""
    text = f"""
        expand = Conv(image, expand_w, expand_b)
        {ACTIVATIONS[activation].format(x="expand", y="first")}
        depthwise = Conv<group={width}>(first, depthwise_w, depthwise_b)
        {ACTIVATIONS[activation].format(x="depthwise", y="second")}
        mean = ReduceMean<axes=[-1, -2]>(second)
        squeeze = Conv(mean, squeeze_w, squeeze_b)
        squeezed = Relu(squeeze)
        excite = Conv(squeezed, excite_w, excite_b)
        {GATES[gate].format(x="excite", y="gate")}
        gated = Mul(second, gate)
        project = Conv(gated, project_w, project_b)
    """
    nodes = parser.parse_graph(f"block () => () {{ {text} }}").node
    for node in nodes:
        node.name = node.output[0]
    shapes = {
        "expand": (width, 3, 3, 3),
        "depthwise": (width, 1, 3, 3),
        "squeeze": (4, width, 1, 1),
        "excite": (width, 4, 1, 1),
        "project": (8, width, 1, 1),
    }
    weights = {name: np.array(value, np.float32) for name, value in _SCALARS.items()}
    for seed, (name, shape) in enumerate(shapes.items()):
        weights[f"{name}_w"] = normal(seed, *shape, scale=1.5 / np.prod(shape[1:]) ** 0.5)
        weights[f"{name}_b"] = normal(seed + 9, shape[0], scale=0.3)
    weights["expand_w"][0] *= loud
    weights["depthwise_w"][0] /= loud
    outputs = [tensor(name, ["N", None, None, None]) for name in ("project", *also_outputs)]
    return save(path, nodes, [tensor("image", ["N", 3, 12, 12])], outputs, weights)
