"""Rounds a convolution's weights so that their errors cancel on typical inputs.

Neighbouring pixels are alike, so the error of one weight can be made up for by those not yet rounded
(Frantar et al., GPTQ, 2022). It matters most in a network's first layer, which sees the image itself.
"""

from __future__ import annotations

import math
from typing import Iterable

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from .batches import Feed
from .ort_quantize_graph import layers
from .ort_quantize_ranges import watch

_MAX_PATCH = 640  # values under one filter. Cost goes with its square, and larger filters gain little.
_PATCHES_ALONG_AXIS = 16
_STRIDE = 7  # where the size of an axis is not known


def patch_covariances(model: ModelProto, batches: Iterable[Feed]) -> Feed:
    """By layer name: how the values under its filter vary together, as [group, value, value]."""
    dims = {each.name: list(each.dims) for each in model.graph.initializer}
    nodes = [
        node
        for node in layers(model, "static")
        if node.op_type == "Conv" and 1 < math.prod(dims[node.input[1]][1:]) <= _MAX_PATCH
    ]
    if not nodes:
        return {}
    extra = ModelProto()
    for node in nodes:
        _add_sampler(extra, model, node, dims[node.input[1]][1:])
    counts = [0] * len(nodes)
    sums, products = ([np.zeros(1) for _ in nodes] for _ in range(2))
    for results in watch(model, extra, batches):
        for index, (node, array) in enumerate(zip(nodes, results.values())):
            size = math.prod(dims[node.input[1]][1:])
            patches = np.moveaxis(array, 1, 0).reshape(array.shape[1] // size, size, -1).astype(np.float64)
            counts[index] += patches.shape[2]
            with np.errstate(invalid="ignore"):  # calibration names a tensor that is not finite
                sums[index] = sums[index] + patches.sum(2, keepdims=True)
                products[index] = products[index] + patches @ patches.swapaxes(1, 2)
    return {
        node.name: _covariance(product / count, total / count, count)
        for node, count, total, product in zip(nodes, counts, sums, products)
        if count and np.isfinite(product).all()
    }


def round_together(levels: np.ndarray, covariance: np.ndarray, limit: int) -> np.ndarray:
    """Whole numbers for ``levels``, which is [output channel, ...] and lies within the limit."""
    exact = levels.reshape(len(covariance), -1, covariance.shape[1]).swapaxes(1, 2).astype(np.float64)
    # Row i holds the shares in which the errors before it are made up for by value i.
    lower = np.linalg.cholesky(np.linalg.inv(covariance))
    lower /= np.diagonal(lower, axis1=1, axis2=2)[:, None, :]
    result, errors = np.rint(exact), np.zeros(exact.shape)
    # The largest weight sets the scale when the quantizer meets this result, so it must not move.
    pinned = np.abs(exact) > limit - 1e-3
    for index in range(exact.shape[1]):
        wanted = exact[:, index] - (lower[:, index, None, :index] @ errors[:, :index])[:, 0]
        nearest = np.clip(np.rint(wanted), -limit, limit)
        result[:, index] = np.where(pinned[:, index], result[:, index], nearest)
        errors[:, index] = wanted - result[:, index]
    return result.swapaxes(1, 2).reshape(levels.shape)


def _covariance(moments: np.ndarray, mean: np.ndarray, count: int) -> np.ndarray:
    """Drawn towards its diagonal the more, the fewer patches it rests on. It always has an inverse."""
    covariance = moments - mean @ mean.swapaxes(1, 2)  # the bias makes up for errors in the mean
    size = covariance.shape[1]
    variances = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
    doubt = min(1.0, size / count / 4)
    floor = 2e-3 * variances.mean(1, keepdims=True) + 1e-9 * (mean**2).sum(1) + 1e-20
    return (1 - doubt) * covariance + (doubt * variances + floor)[:, :, None] * np.eye(size)


def _add_sampler(extra: ModelProto, model: ModelProto, node: NodeProto, filter_shape: list[int]) -> None:
    """The same convolution with a long stride and filters that copy one value each."""
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    values = (*model.graph.input, *model.graph.value_info, *model.graph.output)
    source = next((each for each in values if each.name == node.input[0]), ValueInfoProto())
    sizes = [each.dim_value for each in source.type.tensor_type.shape.dim[2:]] or [0] * (
        len(filter_shape) - 1
    )
    attributes["strides"] = [max(size // _PATCHES_ALONG_AXIS, 1) if size > 0 else _STRIDE for size in sizes]
    copiers = np.tile(np.eye(math.prod(filter_shape), dtype=np.float32), (attributes.get("group", 1), 1))
    weight, patches = f"{node.name}/edgebench_copiers", f"{node.name}/edgebench_patches"
    extra.graph.initializer.append(numpy_helper.from_array(copiers.reshape(-1, *filter_shape), weight))
    extra.graph.node.append(helper.make_node("Conv", [node.input[0], weight], [patches], **attributes))
    extra.graph.output.append(helper.make_tensor_value_info(patches, TensorProto.FLOAT, None))
