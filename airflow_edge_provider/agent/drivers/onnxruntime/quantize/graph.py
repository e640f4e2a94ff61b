"""Gets a float model ready for quantizing, and says which of its nodes a recipe touches.

ONNX Runtime's ``quant_pre_process`` is not used: it needs sympy, fails on common transformers and
writes to the working folder.
"""

from __future__ import annotations

import copy
from collections import Counter
from pathlib import Path
from typing import Any, Collection, Iterable, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ....task import WorkError
from ..driver import CPU, load_error, register_custom_ops
from . import weights
from .wiring import all_graphs

PER_CHANNEL_OPSET = 13  # older DequantizeLinear has no axis

LAYER_OPS = {
    "static": ("Conv", "Gemm", "MatMul"),
    "qnn": ("Conv", "Gemm", "MatMul"),
    "tensorrt": ("Conv", "Gemm", "MatMul"),
    "convolutions": ("Conv", "Gemm", "MatMul"),  # TFLite's
    "mixed": ("Conv",),  # TFLite's, but for those of a single position, which are dynamic there
    "int4": ("Gemm", "MatMul"),
    # ConvInteger is several times slower than float, and old runtimes lack it.
    "dynamic": ("Gemm", "MatMul", "LSTM"),
}
# Operators that can stay in INT8 between two convolutions, which saves converting there and back.
_GLUE_OPS = frozenset(
    (
        *("Add", "AveragePool", "Concat", "GlobalAveragePool", "HardSigmoid"),
        *("LeakyRelu", "MaxPool", "Mul", "Resize", "Sigmoid"),
    )
)
# These stay float, and what follows them is INT8 again.
# SiLU is faster in float than as two integer operators.
_FLOAT_FUNCTIONS = ("Gelu", "Mish", "QuickGelu")
_CLAMP_OPS = frozenset(("Relu", "Clip"))
_SMALL_TENSOR_VALUES = 64


def open_session(
    model: ModelProto | bytes | Path, options: Any = None, custom_ops: Sequence[Path] = (), **more: Any
) -> onnxruntime.InferenceSession:
    if isinstance(model, ModelProto):
        with weights.loadable(model) as loadable:
            return open_session(loadable, options, custom_ops, **more)
    options = options or onnxruntime.SessionOptions()
    register_custom_ops(options, custom_ops)
    options.log_severity_level = 4  # what matters is raised
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model if isinstance(model, bytes) else str(model)
    try:
        return onnxruntime.InferenceSession(source, options, providers=[CPU], **more)
    except Exception as error:  # its exceptions share no narrower base class
        raise load_error(str(error), onnxruntime.__version__) from error


def prepare(source: Path, scratch: Path, custom_ops: Sequence[Path] = ()) -> tuple[ModelProto, set[str]]:
    """The same model, with one graph, plain weights, named nodes, typed tensors and an opset fit for INT8.

    Also every name that a node had on the way. The large weights are in ``scratch``; see weights.py.
    """
    model = _inline_functions(weights.load(source, scratch))
    raise_opset(model, PER_CHANNEL_OPSET)
    _freeze_weights(model)
    tidy_versions(model)
    name_nodes(model.graph)
    names = {node.name for node in model.graph.node}
    if _needs_folding(model.graph):
        model = fold(model, scratch, custom_ops)
        name_nodes(model.graph)
    infer_types(model)
    return model, names | {node.name for node in model.graph.node}


def tidy_versions(model: ModelProto) -> None:
    """Claim no operator set and no IR version that the model does not need: old runtimes refuse them."""
    used = {"", "ai.onnx"} | {node.domain for graph in all_graphs(model.graph) for node in graph.node}
    used |= {entry.domain for function in model.functions for entry in function.opset_import}
    used |= {function.domain for function in model.functions}
    for entry in [entry for entry in model.opset_import if entry.domain not in used]:
        model.opset_import.remove(entry)
    known = [entry for entry in model.opset_import if entry.domain in ("", "ai.onnx", "ai.onnx.ml")]
    model.ir_version = max(helper.find_min_ir_version_for(known), 8 if model.functions else 7)


def layers(model: ModelProto, kind: str) -> list[NodeProto]:
    """The nodes with float weights that this kind of recipe can quantize, in graph order."""
    stored = {
        tensor.name
        for tensor in model.graph.initializer
        if tensor.data_type == TensorProto.FLOAT and (kind != "int4" or len(tensor.dims) == 2)
    }
    pooled = {
        value.name
        for value in (*model.graph.value_info, *model.graph.output)
        if kind == "mixed" and {size.dim_value for size in value.type.tensor_type.shape.dim[2:]} == {1}
    }
    return [
        node
        for node in model.graph.node
        if node.op_type in LAYER_OPS[kind] and node.domain in ("", "ai.onnx") and node.input[1] in stored
        if (kind == "tensorrt" or _has_kernel(node)) and node.output[0] not in pooled
    ]


def with_glue(model: ModelProto, chosen: Collection[str], excluded: Collection[str] = ()) -> list[NodeProto]:
    """The chosen layers, and the nodes that lie between two chosen convolutions.

    Everything else stays float, so attention masks, normalization and softmax are never rounded.
    """
    nodes, floats = list(model.graph.node), float_activations(model)
    convolutions = {node.name for node in nodes if node.name in chosen and node.op_type == "Conv"}
    readers = Counter(name for node in nodes for name in node.input)
    glue = {
        node.name
        for node in nodes
        if node.op_type in _GLUE_OPS | _CLAMP_OPS and node.output[0] in floats and node.name not in excluded
    }
    functions = {node.name for node in nodes if node.op_type in _FLOAT_FUNCTIONS}
    inner = between(nodes, convolutions, glue | functions) - functions
    written = {node.output[0] for node in nodes if node.name in inner}
    # A clamp is folded into the range of the node before it.
    clamps = {
        node.name
        for node in nodes
        if node.op_type in _CLAMP_OPS and node.name in glue
        if node.input[0] in written and readers[node.input[0]] == 1
    }
    return [node for node in nodes if node.name in chosen or node.name in inner | clamps]


def between(nodes: Sequence[NodeProto], ends: Collection[str], glue: Collection[str]) -> set[str]:
    """The nodes named in ``ends``, and those in ``glue`` that lead from one of them to another.

    What follows the last layer is left out. A detector joins its boxes and scores there, and one scale
    for both would round every score to zero.
    """
    fed: dict[str, str] = {}  # the node that writes each tensor
    for node in nodes:
        if node.name in ends or (node.name in glue and any(name in fed for name in node.input)):
            fed.update(dict.fromkeys(node.output, node.name))
    found = set(ends)
    for node in reversed(nodes):
        if node.name in found:
            found.update(fed[name] for name in node.input if name in fed)
    return found


def biased_layers(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """Those that take a bias, and whose input has its channels on the second axis."""
    return [node for node in nodes if node.op_type in ("Conv", "Gemm") and _has_kernel(node)]


def by_output_channel(node: NodeProto, weight: np.ndarray) -> np.ndarray:
    """A view of the weight with the output channels first."""
    transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return weight if node.op_type == "Conv" or transposed else np.moveaxis(weight, -1, 0)


def checksum(weight: np.ndarray) -> int:
    """Of float32 values in any order, so that a weight is known after a converter has transposed it."""
    return int(weight.view(np.uint32).sum(dtype=np.uint64))


def float_activations(model: ModelProto) -> set[str]:
    graph = model.graph
    values = [*graph.input, *graph.value_info, *graph.output]
    floats = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    return floats - {tensor.name for tensor in graph.initializer}


def _has_kernel(node: NodeProto) -> bool:
    """A Gemm has an INT8 kernel only where it equals a MatMul and an Add."""
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return values.get("alpha", 1) == 1 and values.get("beta", 1) == 1 and not values.get("transA")


def _inline_functions(model: ModelProto) -> ModelProto:
    """The quantizers see only the main graph."""
    if not model.functions:
        return model
    try:
        from onnx.inliner import inline_local_functions

        return inline_local_functions(model, convert_version=True)
    except (ImportError, RuntimeError, onnx.checker.ValidationError) as error:
        raise WorkError(
            f"onnx {onnx.__version__} cannot inline the model's local functions: {error}",
            "upgrade onnx, or export the model without functions",
            "input",
        ) from error


def raise_opset(model: ModelProto, least: int) -> None:
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
    if opset is None:
        model.opset_import.append(helper.make_opsetid("", least))
    elif opset < least:
        try:
            converted = onnx.version_converter.convert_version(model, least)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise WorkError(
                f"the model has opset {opset} and cannot be raised to {least}: {error}",
                f"export it again with opset {least} or later",
                "input",
            ) from error
        on_disk = {tensor.name: tensor for tensor in weights.on_disk(model)}
        for tensor in converted.graph.initializer:
            if tensor.name in on_disk:  # older releases of onnx drop the location
                tensor.CopyFrom(on_disk[tensor.name])
        model.CopyFrom(converted)


def _freeze_weights(model: ModelProto) -> None:
    """Old exporters list weights as inputs too, and the runtime then treats them as variables."""
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in stored]:
        model.graph.input.remove(value)


def name_nodes(graph: GraphProto) -> None:
    """Recipes pick nodes by name, which ONNX lets a file leave out or repeat."""
    taken, seen = {node.name for node in graph.node}, {""}
    for index, node in enumerate(graph.node):
        if node.name in seen:
            name = f"{node.op_type}_{index}"
            while name in taken:
                name += "_"
            node.name = name
        seen.add(node.name)


def _needs_folding(graph: GraphProto) -> bool:
    """Folding costs a pass over the weights, so it is done only where a layer gains from it."""
    stored = {tensor.name for tensor in graph.initializer} | {""}
    computed: set[str] = set()
    convolved: set[str] = set()
    for node in graph.node:
        if node.op_type == "BatchNormalization":
            return True
        if node.op_type in ("Add", "Mul") and {*node.input} - stored <= convolved and stored & {*node.input}:
            return True  # a scale or a bias that the convolution can take on
        if node.op_type == "Conv":
            convolved.update(node.output)
        if node.op_type in ("Conv", "Gemm", "MatMul", "LSTM") and computed.intersection(node.input):
            return True
        if all(name in stored or name in computed for name in node.input):
            computed.update(node.output)
    return False


def fold(model: ModelProto, scratch: Path, custom_ops: Sequence[Path]) -> ModelProto:
    """The result takes this model's place, whose weights in ``scratch`` are deleted."""
    path = scratch / "folded.onnx"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    # That fusion would rename the user's MatMuls, and hide them from the dynamic kernels.
    open_session(model, options, custom_ops, disabled_optimizers={"MatMulAddFusion"})
    folded = weights.load(path, scratch)
    for file in (path, *map(weights.file_of, weights.on_disk(model))):
        file.unlink()
    return folded


def infer_types(model: ModelProto) -> None:
    # On a copy without the weights' bytes, which inference would otherwise serialize twice.
    graph = model.graph
    small, large = [], []
    for tensor in graph.initializer:
        if len(tensor.dims) < 2 and sum(tensor.dims) <= _SMALL_TENSOR_VALUES:
            small.append(tensor)
        else:
            large.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    outline = helper.make_model(
        helper.make_graph(graph.node, "outline", [*graph.input, *large], graph.output, small),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
    )
    inferred = onnx.shape_inference.infer_shapes(outline).graph.value_info
    types = {value.name: value for value in [*graph.value_info, *inferred] if value.type.ListFields()}
    # Inference stops at an operator that it does not know, but a layer's weights give its type away.
    edges = {value.name for value in [*graph.input, *graph.output, *graph.initializer]}
    for node in layers(model, "static"):
        for name in {node.input[0], node.output[0]} - edges:
            types.setdefault(name, helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    values = copy.deepcopy(list(types.values()))
    del graph.value_info[:]
    graph.value_info.extend(values)
