"""What decides a TFLite model's INT8 form. The quantizer itself runs in tests/steps/tflite."""

import numpy as np
import pytest

from airflow_edge_provider.agent.drivers.litert.placement import place
from airflow_edge_provider.agent.drivers.litert.ranges import choose_ranges, observe
from tests.standins.tflite_models import FloatModel


def silu(net, x):
    return net.add("MUL", x, net.add("LOGISTIC", x))


def input_range(net, output, method="minmax"):
    graph = net.finish(output)
    x = np.linspace(-40, 40, 128, dtype=np.float32).reshape(1, 4, 4, 8)
    return choose_ranges(graph, observe(graph, [{"x": x}]), method)[net.x]


@pytest.mark.parametrize(
    ("activation", "low", "high"),
    [
        (lambda net, x: net.add("HARD_SWISH", x), -3, 40),
        (lambda net, x: net.add("GELU", x), -2.2, 40),
        (silu, -4.9, 40),
        (lambda net, x: net.add("LOGISTIC", x), -7, 7),
        (lambda net, x: net.add("ADD", net.add("HARD_SWISH", x), net.convolve(x, 8)), -40, 40),
        (lambda net, x: net.add("MUL", x, 2.0), -40, 40),
    ],
)
def test_a_range_ends_where_its_readers_stop_telling_values_apart(activation, low, high):
    net = FloatModel(1, 4, 4, 8)
    assert input_range(net, net.convolve(activation(net, net.x), 8)) == pytest.approx((low, high), abs=0.15)


def test_rare_values_are_clipped_before_a_layer_but_never_in_a_result():
    net = FloatModel(1, 64, 64, 4)
    result = net.convolve(net.x, 4)
    graph, batches = net.finish(result), [{"x": net.normal(1, 64, 64, 4)} for _ in range(8)]
    batches[0]["x"][0, 0, 0] = 1000
    observed = observe(graph, batches)
    ranges = choose_ranges(graph, observed, "percentile")
    assert ranges[net.x][1] < 5
    assert ranges[result] == observed[result].range("minmax") and np.ptp(ranges[result]) > 100


@pytest.mark.parametrize(
    ("kind", "float_layers", "expected"),
    [  # static, dynamic or float: conv, hard-swish, mean, conv, logistic, mul, conv, logistic
        ("mixed", [], "sfsdfssf"),
        ("mixed", [0], "fffdffsf"),
        ("mixed", [6], "sffdffdf"),
        ("convolutions", [6], "ssssffff"),
        ("dynamic", [], "dffdffdf"),
        ("full", [], "ssssssss"),
    ],
)
def test_a_block_with_a_gate_is_placed_by_its_recipe(kind, float_layers, expected):
    net = FloatModel(1, 4, 4, 8)
    features = net.add("HARD_SWISH", net.convolve(net.x, 64))
    gate = net.add("LOGISTIC", net.convolve(net.mean(features, 1, 2), 64))
    graph = net.finish(net.add("LOGISTIC", net.convolve(net.add("MUL", features, gate), 64)))
    static, dynamic = place(graph, kind, float_layers)
    assert "".join("s" if n in static else "d" if n in dynamic else "f" for n in range(8)) == expected
