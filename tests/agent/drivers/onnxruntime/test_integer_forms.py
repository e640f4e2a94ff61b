"""Hard-swish, SiLU, GELU and squeeze-and-excitation: what INT8 computes, and which kernels it runs on."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import open_session
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.padding import pad_depthwise, pad_image
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from tests.support.mobile_blocks import ACTIVATIONS, GATES, mobile_block
from tests.support.quantize_models import normal

IMAGES = normal(0, 16, 3, 12, 12)
HARD = [name for name in ACTIVATIONS if name.startswith("hard")]


def calibrated(model):
    return Quantizer(model, [{"image": image[None]} for image in IMAGES], model.parent)


def build(model, **recipe):
    calibrated(model).build(Recipe("static", **recipe), path := model.with_name("int8.onnx"))
    onnx.checker.check_model(path)
    return path


def error(source, other):
    expected, actual = (open_session(model).run(None, {"image": IMAGES})[0] for model in (source, other))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def optimized(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    open_session(path, options)
    return onnx.load(options.optimized_model_filepath).graph


def kernels(path):
    return Counter(node.op_type for node in optimized(path).node)


@given(st.sampled_from(sorted(ACTIVATIONS)), st.sampled_from(sorted(GATES)), st.integers(7, 24), st.data())
def test_no_rewrite_changes_what_the_float_model_computes(tmp_path_factory, activation, gate, width, data):
    exposed = data.draw(st.sets(st.sampled_from(["expand", "first", "depthwise", "gate"]), max_size=1))
    path = tmp_path_factory.getbasetemp() / "block.onnx"
    source = mobile_block(path, activation, gate, width, loud=30, also_outputs=exposed)
    quantizer = calibrated(source)
    quantizer.tune()
    everything = {node.name for node in quantizer.model.graph.node}
    pad_depthwise(quantizer.model, everything)
    pad_image(quantizer.model, everything, {"image": (0, 1)})
    feed = {"image": 3 * normal(1, 2, 3, 12, 12)}
    before, after = (
        open_session(each).run(None, feed) for each in (source, quantizer.model.SerializeToString())
    )
    for expected, actual in zip(before, after, strict=True):
        assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("gate", sorted(GATES))
@pytest.mark.parametrize("activation", HARD)
def test_hard_swish_and_its_excitation_stay_in_integers(tmp_path, activation, gate):
    source = mobile_block(tmp_path / "m.onnx", activation, gate)
    found = kernels(built := build(source))
    assert (found["QuantizeLinear"], found["DequantizeLinear"], found["Transpose"]) == (1, 1, 2)
    assert found["QLinearGlobalAveragePool"] == 1 and found["QLinearMul"] == 3
    assert error(source, built) < 0.06


@pytest.mark.parametrize("activation", sorted({*ACTIVATIONS} - {*HARD}))
def test_silu_and_gelu_are_one_float_operator_with_no_transposes_around_it(tmp_path, activation):
    source = mobile_block(tmp_path / "m.onnx", activation, "sigmoid")
    found = kernels(built := build(source))
    assert found["QuickGelu"] + found["Gelu"] == 2 and found["Transpose"] == 2
    assert (found["QuantizeLinear"], found["DequantizeLinear"], found["QLinearMul"]) == (3, 3, 1)
    assert error(source, built) < 0.06


def test_a_loud_channel_before_hard_swish_does_not_drown_the_others(tmp_path):
    source = mobile_block(tmp_path / "m.onnx", "hard_swish", "hard_sigmoid", loud=100)
    assert error(source, build(source, per_channel=True)) < 0.08


@pytest.mark.parametrize("activation", ["hard_swish", "silu"])
def test_convolutions_get_the_numbers_of_channels_that_their_fast_kernels_need(tmp_path, activation):
    graph = optimized(build(mobile_block(tmp_path / "m.onnx", activation, "hard_sigmoid", width=24)))
    dims = {tensor.name: tensor.dims for tensor in graph.initializer}
    first, *others = (dims[node.input[3]] for node in graph.node if node.op_type == "QLinearConv")
    assert first[1] == 4
    assert {outputs for outputs, inputs, *_ in others if inputs == 1} == {32}


@pytest.mark.parametrize(
    "recipe",
    [
        {"float_layers": ("expand",)},
        {"float_layers": ("depthwise",)},
        {"float_layers": ("expand", "depthwise", "excite")},
        {"float_layers": ("project", "first")},
        {"calibration_method": "mse"},
        {"per_channel": False},
        {"activations": "int16"},
    ],
    ids=str,
)
@pytest.mark.parametrize("activation", ["hard_swish", "silu"])
def test_every_recipe_keeps_a_gated_block_accurate(tmp_path, activation, recipe):
    source = mobile_block(tmp_path / "m.onnx", activation, "hard_sigmoid", width=24, loud=3)
    assert error(source, build(source, **recipe)) < 0.1
