"""4-bit weights for dense layers, in ONNX Runtime's operator MatMulNBits. Activations stay float.

Its own quantizer rounds each weight to the nearest level. Here they can be rounded together.
"""

from __future__ import annotations

from typing import Collection, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from . import weights
from .graph import by_output_channel
from .rounding import round_dense
from .wiring import Wiring, all_graphs

BLOCK = 32  # weights that share a scale
_LOWEST, _HIGHEST = -8, 7
_INTEGER_KERNEL = 4  # the accuracy_level that lets the CPU multiply in INT8, a block at a time


def rounded(node: NodeProto, weight: np.ndarray, covariance: np.ndarray | None) -> np.ndarray:
    """The values that the weight has after quantizing."""
    result = weight.copy()
    view = by_output_channel(node, result)
    levels, scales = _levels(view, covariance)
    view[...] = levels * np.repeat(scales, BLOCK, 1)[:, : view.shape[1]]
    return result


def pack_layers(model: ModelProto, chosen: Collection[str], covariances: Mapping[str, np.ndarray]) -> None:
    graph, domain = model.graph, Wiring(model).use_contrib_operators()
    stored = {tensor.name: tensor for tensor in graph.initializer}
    replaced = set()
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.name not in chosen:
            continue
        replaced.add(node.input[1])
        view = by_output_channel(node, weights.read(stored[node.input[1]]))
        levels, scales = _levels(view, covariances.get(node.name))
        codes = (_in_blocks(levels) - _LOWEST).astype(np.uint8)
        packed = numpy_helper.from_array(codes[..., ::2] | codes[..., 1::2] << 4, f"{node.name}/weight_int4")
        factors = numpy_helper.from_array(scales.ravel(), f"{node.name}/scales")
        graph.initializer.extend([packed, factors])
        product, bias = node.output[0], node.input[2:] and node.input[2]
        if bias:  # of a Gemm
            product = f"{node.name}/product"
            graph.node.insert(
                index + 1, helper.make_node("Add", [product, bias], node.output, f"{node.name}/bias")
            )
        outputs, inputs = view.shape
        sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": BLOCK, "accuracy_level": _INTEGER_KERNEL}
        operands = [node.input[0], packed.name, factors.name]
        node.CopyFrom(helper.make_node("MatMulNBits", operands, [product], node.name, domain=domain, **sizes))

    read = {name for scope in all_graphs(graph) for node in scope.node for name in node.input}
    unused = replaced - read - {value.name for value in graph.output}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in unused:
            del graph.initializer[index]


def _levels(view: np.ndarray, covariance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers as [output, input], and their scales as [output, block]."""
    blocks = _in_blocks(view)
    # There is one more level below zero than above, so the largest weight goes there, whatever its sign.
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2)[..., 0] / np.float32(_LOWEST)
    scales[np.abs(scales) < np.finfo(np.float32).tiny] = np.finfo(np.float32).tiny
    steps = np.repeat(scales, BLOCK, 1)[:, : view.shape[1]]
    if covariance is None:
        return np.clip(np.rint(view / steps), _LOWEST, _HIGHEST), scales
    return round_dense(view, steps, covariance, _LOWEST, _HIGHEST), scales


def _in_blocks(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(len(rows), -1, BLOCK)
