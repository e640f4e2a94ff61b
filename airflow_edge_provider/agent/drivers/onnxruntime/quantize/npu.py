"""The graph that Qualcomm's NPU takes whole: fixed shapes, and integers up to the last layers."""

from __future__ import annotations

from pathlib import Path
from typing import Collection, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper
from onnxruntime.quantization import QuantType

from ....batches import Feed
from ....task import WorkError
from . import weights
from .graph import float_activations, fold, infer_types, layers, name_nodes, raise_opset
from .wiring import CONTRIB, Wiring

_LAYER_NORM_OPSET = 17
_MASKED_BELOW, _MASKED = -1e4, -100.0  # an attention mask's value as exporters write it, and as we do
_MASK_OPS = frozenset(
    (
        "Add",
        "Cast",
        "Concat",
        "Expand",
        "Flatten",
        "Mul",
        "Reshape",
        "Slice",
        "Sub",
        "Trilu",
        "Unsqueeze",
        "Where",
    )
)
_NEVER_QUANTIZED = frozenset(("Cast", "Constant", "ConstantOfShape", "If", "Loop", "Range", "Scan"))


def prepare_for_npu(
    model: ModelProto, example: Feed, scratch: Path, custom_ops: Sequence[Path]
) -> ModelProto:
    """A prepared model with this example's input shapes, and without tensors that no scale could hold."""
    for value in model.graph.input:
        if value.name in example:
            sizes = example[value.name].shape
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, sizes))
    del model.graph.value_info[:]
    for axis in (axis for value in model.graph.output for axis in value.type.tensor_type.shape.dim):
        axis.ClearField("dim_param")  # folding fills in the sizes that have no name
    raise_opset(model, _LAYER_NORM_OPSET)
    # With the shapes known, the nodes that compute sizes become constants.
    model = fold(model, scratch, custom_ops)
    infer_types(model)  # now, since inference would stop at the first fused GELU
    _fuse(model)
    _soften_masks(model)
    name_nodes(model.graph)
    infer_types(model)
    return model


def up_to_last_layers(
    model: ModelProto, chosen: Collection[str], excluded: Collection[str]
) -> list[NodeProto]:
    """The chosen layers, and every float node that leads to a layer.

    What follows the last layers stays float, which the NPU runs in FP16. A detector joins its boxes and
    scores there, and one scale for both would round every score to zero.
    """
    floats, ends = float_activations(model), {node.name for node in layers(model, "qnn")}
    needed: set[str] = set()
    found = []
    for node in reversed(model.graph.node):
        is_end = node.name in ends or node.op_type == "ConvTranspose"
        if not (is_end or needed.intersection(node.output)) or node.op_type in _NEVER_QUANTIZED:
            continue
        needed.update(floats.intersection(node.input))
        is_known = node.domain in ("", "ai.onnx") or (node.domain, node.op_type) == (CONTRIB, "Gelu")
        if node.name in chosen or (is_known and node.name not in ends and node.name not in excluded):
            found.append(node)
    return found[::-1]


def unsigned_norms(nodes: Sequence[NodeProto]) -> dict[str, object]:
    """The NPU refuses a normalization whose factors are signed, as other weights are."""
    factors = [node.input[1] for node in nodes if node.op_type.endswith("Normalization") and node.input[1:]]
    return {
        "TensorQuantOverrides": {
            name: [{"quant_type": QuantType.QUInt8, "symmetric": False}] for name in factors
        }
    }


def _fuse(model: ModelProto) -> None:
    """As single operators, these two need no scale for the squares and quotients inside them."""
    try:
        from onnxruntime.quantization.fusions import FusionGelu, FusionLayerNormalization
        from onnxruntime.quantization.onnx_model import ONNXModel
    except ImportError as error:
        raise WorkError("the target qnn needs ONNX Runtime 1.17 or later", "upgrade it", "input") from error
    edited = ONNXModel(model)
    FusionLayerNormalization(edited).apply()
    if FusionGelu(edited).apply():
        Wiring(model).use_contrib_operators()
    edited.topological_sort()


def _soften_masks(model: ModelProto) -> None:
    """A mask of -3e38 before a Softmax would leave the scores no steps at all, and is infinite in FP16."""
    reached: set[str] = set()
    for node in reversed(model.graph.node):
        if node.op_type == "Softmax" or (node.op_type in _MASK_OPS and reached.intersection(node.output)):
            reached.update(node.input)
    for tensor in model.graph.initializer:
        if tensor.name in reached and tensor.data_type == TensorProto.FLOAT:
            values = weights.read(tensor)
            softened = np.where(values <= _MASKED_BELOW, np.float32(_MASKED), values)
            weights.write(tensor, softened)
