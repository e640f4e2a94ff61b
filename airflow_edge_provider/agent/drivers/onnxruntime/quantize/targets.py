"""What differs between the targets of a static recipe: which nodes get Q/DQ pairs, and in what form."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Collection, Mapping, NamedTuple, Sequence

from onnx import ModelProto, NodeProto
from onnxruntime.quantization import QuantType

from ....batches import Feed
from .gates import lower_gates
from .graph import with_glue
from .npu import prepare_for_npu, unsigned_norms, up_to_last_layers
from .padding import pad_depthwise, pad_image
from .recipe import Recipe


class Form(NamedTuple):
    # Given the chosen layers and the nodes to keep in float: all that are quantized.
    nodes: Callable[[ModelProto, Collection[str], Collection[str]], list[NodeProto]]
    activations: QuantType  # with 8 bits
    options: Mapping[str, object]  # the extra_options of ONNX Runtime's quantizer
    # Whether ONNX Runtime, which quantizes a float layer between two pairs as it loads, must be kept from it.
    protects_float_nodes: bool = True
    prepare: Callable[[ModelProto, Feed, Path, Sequence[Path]], ModelProto] | None = None
    # More options, given the nodes that are quantized.
    options_for: Callable[[Sequence[NodeProto]], Mapping[str, object]] = lambda nodes: {}
    # Rewrites a candidate for the target's kernels, and updates the nodes to quantize and their ranges.
    lower: Callable[[ModelProto, Recipe, set[str], dict[str, tuple[float, float]]], None] | None = None


def _for_cpu_kernels(
    model: ModelProto, recipe: Recipe, nodes: set[str], ranges: dict[str, tuple[float, float]]
) -> None:
    has_kernels = recipe.activations == "int8"
    lower_gates(model, nodes, ranges, integer=has_kernels and recipe.per_channel)
    if has_kernels:
        pad_depthwise(model, nodes)
        pad_image(model, nodes, ranges)


def _layers_alone(model: ModelProto, chosen: Collection[str], excluded: Collection[str]) -> list[NodeProto]:
    return [node for node in model.graph.node if node.name in chosen]


# By the recipe's kind.
FORMS = {
    # Unsigned activations have the CPU's fast kernels. A float output keeps close class scores apart.
    "static": Form(
        with_glue,
        QuantType.QUInt8,
        {"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        lower=_for_cpu_kernels,
    ),
    # The NPU takes a node as an integer one only with pairs on all its inputs and outputs.
    "qnn": Form(
        up_to_last_layers,
        QuantType.QUInt8,
        {"ForceQuantizeNoInputCheck": True, "MinimumRealRange": 1e-4},
        prepare=prepare_for_npu,
        options_for=unsigned_norms,
    ),
    "tensorrt": Form(
        _layers_alone,
        QuantType.QInt8,
        {
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,  # its parser rejects an int32 DequantizeLinear
            "AddQDQPairToWeight": True,  # older parsers reject int8 weights
            "DedicatedQDQPair": True,
            # It picks each layer's output type itself, and fuses more where the output has no pair.
            "OpTypesToExcludeOutputQuantization": ["Conv", "Gemm", "MatMul"],
        },
        protects_float_nodes=False,
    ),
}
