"""The rewrites of a float graph, run in LiteRT before and after."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from airflow_edge_provider.agent.drivers.litert import rewrite
from airflow_edge_provider.agent.drivers.litert.graph import Graph
from airflow_edge_provider.agent.drivers.litert.simplify import simplify
from tests.standins.tflite_models import FloatModel

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def simplified(graph):
    """The kinds of its operators, once it is known to compute the same."""
    x = np.random.default_rng(1).normal(0, 3, graph.shape(graph.inputs[0])).astype(np.float32)

    def run():
        return Interpreter(model_content=rewrite.packed(graph.model)).get_signature_runner()(x=x)

    before = run()
    simplify(graph.model)
    after = run()
    for name, wanted in before.items():
        np.testing.assert_allclose(after[name], wanted, rtol=1e-4, atol=1e-4, strict=True)
    result = Graph(graph.model)
    return [result.kind(operator) for operator in result.operators]


def hard_swish_by_relu6(net, x, offset=3.0):
    return net.add("DIV", net.add("MUL", x, net.add("RELU6", net.add("ADD", x, offset))), 6.0)


def hard_sigmoid(net, x):
    return net.add("RELU_0_TO_1", net.add("ADD", net.add("MUL", x, 1 / 6), 0.5))


def gelu_by_tanh(net, x):
    inner = net.add("MUL", net.add("ADD", x, net.add("MUL", net.add("POW", x, 3.0), 0.044715)), 0.7978845608)
    return net.add("MUL", net.add("MUL", x, 0.5), net.add("ADD", net.add("TANH", inner), 1.0))


@pytest.mark.parametrize(
    ("spelling", "kind"),
    [
        (hard_swish_by_relu6, "HARD_SWISH"),
        (lambda net, x: net.add("MUL", hard_sigmoid(net, x), x), "HARD_SWISH"),
        (gelu_by_tanh, "GELU"),
    ],
)
def test_an_activation_function_is_known_by_its_values(spelling, kind):
    net = FloatModel(2, 64)
    assert simplified(net.finish(spelling(net, net.x))) == [kind]


def test_a_function_that_is_only_close_to_hard_swish_stays():
    net = FloatModel(2, 64)
    assert "HARD_SWISH" not in simplified(net.finish(hard_swish_by_relu6(net, net.x, offset=3.01)))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_gate_that_onnx2tf_left_in_nchw_loses_its_transposes(batch):
    net = FloatModel(batch, 5, 6, 8)
    features = net.add("HARD_SWISH", net.transpose(net.convolve(net.x, 8), *TO_NCHW))
    pooled = net.add("RESHAPE", net.mean(features, 2, 3), [batch, 1, 1, 8], shape=[batch, 1, 1, 8])
    gate = net.add("RESHAPE", net.convolve(pooled, 8), [batch, 8, 1, 1], shape=[batch, 8, 1, 1])
    gated = net.transpose(net.add("MUL", features, hard_sigmoid(net, gate)), *TO_NHWC)
    kinds = simplified(net.finish(net.convolve(gated, 4)))
    assert kinds == ["CONV_2D", "HARD_SWISH", "MEAN", "CONV_2D", "MUL", "MUL", "CONV_2D"]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_computes_the_same_with_no_more_transposes(seed):
    random = np.random.default_rng(seed)
    net = FloatModel(2, 3, 3, 3)  # equal sizes hide a wrong axis from the shapes
    tensors, shapes, transposes = [net.x], {net.x: (2, 3, 3, 3)}, 0
    for _ in range(12):
        source = tensors[-1] if random.random() < 0.7 else tensors[random.integers(len(tensors))]
        shape, axis, choice = list(shapes[source]), int(random.integers(1, 4)), random.integers(8)
        if choice < 2:
            order = (TO_NCHW, TO_NHWC)[choice]
            made, shape = net.transpose(source, *order), [shape[each] for each in order]
            transposes += 1
        elif choice == 2:
            made = net.add("MUL", source, net.normal(shape[axis], *[1] * (3 - axis)), shape=shape)
        elif choice == 3:
            made = net.add("SUB", source, net.mean(source, axis))
        elif choice == 4:
            made = net.add("ADD", source, next(each for each in tensors if shapes[each] == tuple(shape)))
        elif choice == 5:
            shape[axis] += 1
            made = net.add("PAD", source, [[0, int(each == axis)] for each in range(4)], shape=shape)
        elif choice == 6:
            shape[axis] *= 2
            options = schema.ConcatenationOptionsT(axis=axis - 4)
            made = net.add("CONCATENATION", source, net.add("RELU", source), shape=shape, options=options)
        else:
            made = net.convolve(source, shape[3])
        tensors.append(made)
        shapes[made] = tuple(shape)
    assert simplified(net.finish(tensors[6], tensors[-1])).count("TRANSPOSE") <= transposes


def test_constants_and_a_clamp_go_into_the_layer_before_them():
    net = FloatModel(1, 4, 4, 8)
    normalized = net.add("ADD", net.normal(8), net.add("MUL", net.convolve(net.x, 8), net.normal(8)))
    product = net.add("BATCH_MATMUL", net.add("RELU", normalized), net.normal(8, 3), shape=[1, 4, 4, 3])
    assert simplified(net.finish(net.add("ADD", product, net.normal(3)))) == ["CONV_2D", "FULLY_CONNECTED"]


def test_a_layer_whose_output_is_clamped_or_read_twice_takes_in_nothing():
    net = FloatModel(1, 4, 4, 8)
    shared = net.convolve(net.add("ADD", net.convolve(net.x, 8, "RELU"), -1.0), 8)
    assert simplified(net.finish(shared, net.add("RELU", shared))) == ["CONV_2D", "ADD", "CONV_2D", "RELU"]


@pytest.mark.parametrize(("clamp", "pad"), [("RELU", "PAD"), ("NONE", "PADV2")])
def test_a_max_pool_is_padded_with_zeros_only_behind_a_relu(clamp, pad):
    net = FloatModel(1, 4, 4, 8)
    edges = [[0, 0], [1, 1], [1, 1], [0, 0]]
    padded = net.add("PADV2", net.convolve(net.x, 8, clamp), edges, -1e30, shape=[1, 6, 6, 8])
    options = schema.Pool2DOptionsT(schema.Padding.VALID, 2, 2, 2, 2)
    pooled = net.add("MAX_POOL_2D", padded, shape=[1, 3, 3, 8], options=options)
    assert simplified(net.finish(pooled)) == ["CONV_2D", pad, "MAX_POOL_2D"]


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "padding", "output", "bands"),
    [
        ((7, 7), 1, 1, "SAME", (16, 13), 3),
        ((7, 7), 2, 1, "SAME", (8, 7), 3),
        ((9, 4), 2, 1, "VALID", (4, 5), 2),
        ((6, 6), 1, 2, "SAME", (16, 13), 2),
        ((5, 5), 1, 1, "SAME", (16, 13), 1),
    ],
)
def test_a_large_depthwise_filter_becomes_a_sum_of_small_ones(
    kernel, stride, dilation, padding, output, bands
):
    net = FloatModel(2, 16, 13, 4)
    clamp = schema.ActivationFunctionType.RELU6
    options = schema.DepthwiseConv2DOptionsT(
        getattr(schema.Padding, padding), stride, stride, 1, clamp, dilation, dilation
    )
    weights = net.normal(1, *kernel, 4) / 10, net.normal(4)
    filtered = net.add("DEPTHWISE_CONV_2D", net.x, *weights, shape=[2, *output, 4], options=options)
    assert simplified(net.finish(filtered)).count("DEPTHWISE_CONV_2D") == bands
