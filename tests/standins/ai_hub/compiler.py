"""AI Hub's compiler, for the few operators of the tests' models.

Like the real one it keeps the inputs' names but not their order, and calls the outputs ``output_N``
unless it is told their names. It writes no signature. What it refuses comes from public reports of real
jobs, and from Qualcomm's own recipes in ai-hub-models.
"""

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert import schema_py_generated as schema
from onnx import numpy_helper

from airflow_edge_provider.agent.drivers.litert import rewrite

OPS, TYPES = schema.BuiltinOperator, schema.TensorType
NEWEST_IR = 11  # that of onnx 1.18, the last that Qualcomm's tools accept


class Failed(Exception):
    """The job fails with this reason."""


def _load(content):
    model = onnx.load_from_string(content)
    if model.ir_version > NEWEST_IR:
        raise Failed(f"Unsupported model IR version: {model.ir_version}.")
    edges = {value.name for value in (*model.graph.input, *model.graph.output)}
    if twice := edges & {value.name for value in model.graph.value_info}:
        raise Failed(f"Tensors {twice} occur in value_info but also in model IO.")
    return model


def ranges_of(content, feeds):
    """What a quantize job finds: the largest magnitude of each input and output."""
    _load(content)
    session = onnxruntime.InferenceSession(content)
    names = [output.name for output in session.get_outputs()]
    seen = [feed | dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
    return {name: max(float(np.abs(one[name]).max()) for one in seen) for name in seen[0]}


def compile_tflite(content, options, ranges, path):
    source = onnx.shape_inference.infer_shapes(_load(content)).graph
    values = {value.name: value for value in (*source.input, *source.value_info, *source.output)}
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer}
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.buffers, model.operatorCodes = 3, [graph], [schema.BufferT()], []
    graph.tensors, graph.operators = [], []

    def shape(name):
        dims = [dim.dim_value for dim in values[name].type.tensor_type.shape.dim]
        if not all(dims):
            raise Failed(f"Model input '{name}' has dynamic shapes. Please use a static shape.")
        return dims

    def tensor(dims, kind=TYPES.FLOAT32, data=None, largest=None):
        index = rewrite.add_tensor(model, graph, f"t{len(graph.tensors)}".encode(), kind, dims, data)
        if largest:
            scaled = graph.tensors[index].quantization = schema.QuantizationParametersT()
            scaled.scale, scaled.zeroPoint = [largest / 127], [0]
        return index

    def operator(code, inputs, output, table=None, **fields):
        graph.operators.append(
            rewrite.operator(model, code, 2 if code == OPS.DEQUANTIZE else 1, inputs, output)
        )
        if table:
            graph.operators[-1].builtinOptionsType = getattr(schema.BuiltinOptions, table)
            graph.operators[-1].builtinOptions = getattr(schema, f"{table}T")()
            vars(graph.operators[-1].builtinOptions).update(fields)
        return output

    def weight(array):
        if not ranges:
            return tensor(array.shape, data=array)
        largest = float(np.abs(array).max())
        stored = tensor(array.shape, TYPES.INT8, np.rint(array / largest * 127).astype(np.int8), largest)
        return operator(OPS.DEQUANTIZE, [stored], tensor(array.shape))

    def integers(*numbers):
        return tensor([len(numbers)], TYPES.INT32, np.array(numbers, np.int32))

    def transposed(index, *order):
        dims = [graph.tensors[index].shape[axis] for axis in order]
        return operator(OPS.TRANSPOSE, [index, integers(*order)], tensor(dims))

    known, graph.inputs, graph.outputs = {}, [], []
    for value in reversed(source.input):
        if value.type.tensor_type.elem_type == onnx.TensorProto.INT64:
            if not options.truncate_64bit_io:
                raise Failed("Must use --truncate_64bit_io when input tensors have type int64.")
            edge = known[value.name] = tensor(shape(value.name), TYPES.INT32)
        elif options.quantize_io:
            edge = tensor(shape(value.name), TYPES.INT8, largest=ranges[value.name])
            known[value.name] = operator(OPS.DEQUANTIZE, [edge], tensor(shape(value.name)))
        else:
            edge = known[value.name] = tensor(shape(value.name))
        graph.tensors[edge].name = value.name.encode()
        graph.inputs.append(edge)
    for node in source.node:
        first, dims = known[node.input[0]], shape(node.output[0])
        if node.op_type == "Conv":  # with a stride of 1, padded to its input's size
            kernel, bias = weights[node.input[1]].transpose(0, 2, 3, 1), np.zeros(dims[1], np.float32)
            inputs = [transposed(first, 0, 2, 3, 1), weight(kernel), tensor(bias.shape, data=bias)]
            last = tensor([dims[0], *dims[2:], dims[1]])
            result = transposed(
                operator(OPS.CONV_2D, inputs, last, "Conv2DOptions", strideW=1, strideH=1), 0, 3, 1, 2
            )
        elif node.op_type == "GlobalAveragePool":
            result = operator(
                OPS.MEAN, [first, integers(2, 3)], tensor(dims), "ReducerOptions", keepDims=True
            )
        elif node.op_type == "Flatten":
            result = operator(OPS.RESHAPE, [first, integers(*dims)], tensor(dims))
        elif node.op_type == "MatMul":
            result = operator(
                OPS.FULLY_CONNECTED, [first, weight(weights[node.input[1]].T), -1], tensor(dims)
            )
        elif values[node.output[0]].type.tensor_type.elem_type == onnx.TensorProto.INT64:
            if not options.truncate_64bit_tensors:
                raise Failed(f"The tensor '{node.output[0]}' has the type int64.")
            result = operator(getattr(OPS, node.op_type.upper()), [first], tensor(dims, TYPES.INT32))
        elif node.op_type in ("Relu", "Tanh", "Cast", "Sub"):
            inputs = [known[name] for name in node.input]
            result = operator(getattr(OPS, node.op_type.upper()), inputs, tensor(dims))
        else:
            raise Failed(f"Layer '{node.op_type}' is not supported by the target runtime.")
        known[node.output[0]] = result
    names = options.output_names or [f"output_{number}" for number in range(len(source.output))]
    for value, name in zip(source.output, names, strict=True):
        edge = known[value.name]
        if options.quantize_io:
            edge = operator(
                OPS.QUANTIZE, [edge], tensor(shape(value.name), TYPES.INT8, None, ranges[value.name])
            )
        graph.tensors[edge].name = name.encode()
        graph.outputs.append(edge)
    if options.quantize_weight_type:
        rewrite.halve_weights(model)
    rewrite.save(model, path)
    return path.read_bytes()
