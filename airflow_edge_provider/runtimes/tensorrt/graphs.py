"""What TensorRT needs of an ONNX graph: checks, the FP16 form, and INT8 scales for the DLA."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.errors import InputError, agent_errors
from airflow_edge_provider.onnx_graph.graph import INTEGER_OPS, all_graphs, all_nodes, load_graph
from airflow_edge_provider.runtimes.tensorrt.calibration import ModelTensors

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ASYMMETRIC_TYPES: dict[int, str] = {TensorProto.UINT8: "uint8", TensorProto.INT32: "int32"}


def model_tensors(path: Path) -> ModelTensors:
    model = load_graph(path)
    weights = {tensor.name for graph in all_graphs(model) for tensor in graph.initializer}
    inputs = [tensor for tensor in model.graph.input if tensor.name not in weights]
    entering = [node.input[0] for node in model.graph.node if node.op_type in _LAYERS]
    return ModelTensors(
        every={name for node in all_nodes(model) for name in (*node.input, *node.output)},
        float_inputs=[tensor.name for tensor in inputs if tensor.type.tensor_type.elem_type in _FLOATS],
        outputs=[tensor.name for tensor in model.graph.output],
        layer_inputs=[name for name in dict.fromkeys(entering) if name not in weights],
    )


def check_quantized(path: Path, name: str) -> None:
    """Refuse INT8 models that were made for a CPU: TensorRT takes only symmetric int8 Q/DQ."""
    model = load_graph(path)
    stored = {tensor.name: tensor for graph in all_graphs(model) for tensor in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in all_nodes(model) if node.op_type == "Constant"}
    for node in all_nodes(model):
        if flaw := _flaw(node, stored):
            raise InputError(
                f"{name} is quantized in a form that TensorRT rejects: node "
                f"{node.name or node.output[0]!r} {flaw}",
                "give the FP32 model with calibration data, or quantize it for the target tensorrt",
            )


def _flaw(node: onnx.NodeProto, stored: dict[str, TensorProto]) -> str | None:
    if node.op_type.startswith(INTEGER_OPS):
        return f"is a {node.op_type}"
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    zero_point = stored.get(node.input[2]) if len(node.input) > 2 else None
    for tensor in (zero_point, stored.get(node.input[0])):
        if tensor is not None and tensor.data_type in _ASYMMETRIC_TYPES:
            return f"uses {_ASYMMETRIC_TYPES[tensor.data_type]}"
    if zero_point is None or zero_point.data_location == TensorProto.EXTERNAL:
        return None
    return "has a zero point other than 0" if numpy_helper.to_array(zero_point).any() else None


def write_half(source: Path, target: Path, external_weights: bool) -> None:
    """Write the model in FP16, with its inputs and outputs unchanged."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # Types are inferred before the weights are read, since protobuf cannot pass more than 2 GiB.
    model = onnx.shape_inference.infer_shapes(load_graph(source))
    onnx.load_external_data_for_model(model, str(source.parent))
    try:
        model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
        # The converter appends its casts at the end of the graph.
        OnnxModel.graph_topological_sort(model.graph, is_deterministic=True)
        onnx.save(model, target, save_as_external_data=external_weights, location="model.weights")
        onnx.shape_inference.infer_shapes(load_graph(target), check_type=True)
    except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"TensorRT 11 takes FP16 only from the graph, and the model cannot be converted: {error}",
            "convert it with NVIDIA's modelopt.onnx.autocast and pass that file, or set precision to fp32",
        ) from error


def activation_scales(path: Path, batches: Iterable[Feed]) -> dict[str, float]:
    """A symmetric scale for every float tensor, from the largest value that it held."""
    from airflow_edge_provider.agent.drivers.onnxruntime.quantize.ranges import observe

    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    names = dict.fromkeys(
        tensor.name
        for tensor in (*graph.input, *graph.value_info, *graph.output)
        if tensor.type.tensor_type.elem_type == TensorProto.FLOAT and tensor.name not in constants
    )
    with agent_errors(where="", remedy="correct the data, or give calibration_cache", kind="input"):
        seen = observe(model, list(names), batches, histograms=False)
    return {name: (max(-span.low, span.high) or 1.0) / 127 for name, span in seen.items()}
