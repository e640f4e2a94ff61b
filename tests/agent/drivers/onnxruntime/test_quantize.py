import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from airflow_edge_provider.agent.drivers.onnxruntime.quantize import build as building
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.gates import useful_ranges
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import open_session
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.ranges import (
    PERCENTILE,
    Observed,
    observe,
    watch,
)
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.repair import rounded
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.rounding import PatchSurvey
from tests.support.models import save, tensor
from tests.support.quantize_models import convolutions, normal, pointwise, run


def build(model, samples, name="image", **options):
    quantizer = Quantizer(model, [{name: sample[None]} for sample in samples], model.parent)
    quantizer.build(Recipe("static", **options), model.with_name("int8.onnx"))
    return model.with_name("int8.onnx")


def kernels(model):
    """The operators that ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(model.with_name("loaded.onnx"))
    onnxruntime.InferenceSession(str(model), options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def stored_weight(model):
    """The values of the one quantized weight."""
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(model).graph.initializer}
    name = next(name for name, array in stored.items() if array.ndim > 1)
    scale = stored[name.replace("_quantized", "_scale")]
    return stored[name] * (scale.reshape(-1, 1, 1, 1) if stored[name].ndim == 4 else scale)


def observed(values):
    seen = Observed()
    seen.add({"high": values.max(), "depth": -values.min()})
    for part in np.array_split(values, 3):
        seen.add_values(part)
    return seen


@given(st.integers(0, 999), st.floats(-20, 20), st.floats(-3, 3))
def test_the_percentile_range_matches_numpy_at_any_scale(seed, exponent, shift):
    values = (normal(seed, 50_000) + np.float32(shift)) * np.float32(10**exponent)
    low, high = observed(values).range("percentile")
    ordered, cut = np.sort(values), int(len(values) * (1 - PERCENTILE / 100))
    assert min(ordered[cut - 1], 0) * 1.02 <= low <= min(ordered[cut + 1], 0) * 0.98
    assert max(ordered[-cut - 2], 0) * 0.98 <= high <= max(ordered[-cut], 0) * 1.02


def test_the_mse_range_loses_less_than_minmax_on_a_long_tail():
    values = np.random.default_rng(0).laplace(size=2_000_000).astype(np.float32)

    def loss(low, high):
        step = (high - low) / 255
        return np.mean((np.round(np.clip(values, low, high) / step) * step - values) ** 2)

    seen = observed(values)
    assert loss(*seen.range("mse")) < 0.75 * loss(*seen.range("minmax"))


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("reduce_range", [True, False])
def test_predicted_rounding_is_what_onnx_runtime_does(tmp_path, per_channel, reduce_range):
    weight = normal(0, 16, 8)
    options = {"per_channel": per_channel, "reduce_range": reduce_range}
    node, recipe = helper.make_node("Gemm", ["x", "w"], ["y"]), Recipe("static", **options)
    model = save(tmp_path / "m.onnx", [node], [tensor("x", ["N", 16])], [tensor("y", None)], {"w": weight})
    result = build(model, normal(1, 2, 16), "x", **options)
    assert stored_weight(result).reshape(16, 8) == pytest.approx(rounded(node, weight, recipe))


@pytest.mark.parametrize(
    ("operator", "shape", "attributes"),
    [
        ("Conv", (8, 64, 1, 1), {}),
        ("Conv", (8, 32, 1, 1), {"group": 2}),
        ("Gemm", (8, 64), {"transB": 1}),
        ("Gemm", (64, 8), {}),
    ],
)
def test_rounded_weights_do_not_shift_the_outputs(tmp_path, operator, shape, attributes):
    # Beside one large weight per channel all the others round to zero, which loses a fifth of the output.
    weight = np.full(shape, 0.006, np.float32)
    (weight.T if shape == (64, 8) else weight)[:, 0] = 1
    item = [64, 2, 2] if operator == "Conv" else [64]
    node = helper.make_node(operator, ["x", "w"], ["y"], **attributes)
    model = save(tmp_path / "m.onnx", [node], [tensor("x", ["N", *item])], [tensor("y", None)], {"w": weight})
    samples = (
        1
        + normal(0, 32, *item, scale=0.1)
        + np.linspace(0, 2, 64, dtype=np.float32).reshape(-1, *[1] * (len(item) - 1))
    )
    shift = run(build(model, samples, "x"), x=samples) - run(model, x=samples)
    assert np.abs(shift.mean(0)).max() < 0.01


@pytest.mark.parametrize(("method", "passes"), [("minmax", 1), ("mse", 2)])
def test_calibration_reads_the_data_once_and_again_only_for_histograms(tmp_path, method, passes):
    class Counted(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    model = convolutions(tmp_path / "m.onnx", *(pointwise(2 * index, 8, 8) for index in range(3)))
    batches = Counted({"image": image[None]} for image in normal(0, 4, 8, 8, 8))
    quantizer = Quantizer(model, batches, tmp_path)
    for float_layers in ((), ("conv0",)):
        quantizer.build(
            Recipe("static", calibration_method=method, float_layers=float_layers), tmp_path / "q"
        )
    assert batches.passes == passes


def test_a_dead_channel_keeps_its_bias(tmp_path):
    weight, bias = pointwise(0, 8, 64)
    weight[3], bias[3] = 1e-12, 2
    samples = np.abs(normal(0, 4, 64, 8, 8))
    result = build(convolutions(tmp_path / "m.onnx", (weight, bias)), samples)
    assert run(result, image=samples)[:, 3] == pytest.approx(2, abs=0.05)


def test_a_float_layer_between_int8_layers_really_runs_in_float(tmp_path):
    model = convolutions(tmp_path / "m.onnx", *(pointwise(2 * index, 8, 8) for index in range(3)))
    assert kernels(build(model, normal(0, 4, 8, 8, 8)))["QLinearConv"] == 3
    assert kernels(build(model, normal(0, 4, 8, 8, 8), float_layers=("conv1",)))["QLinearConv"] == 2


def test_a_skip_connection_around_a_matmul_is_not_rounded(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Add", ["h", "x"], ["y"])]
    ends = [tensor("x", ["N", 8])], [tensor("y", ["N", 8])]
    model = save(tmp_path / "m.onnx", nodes, *ends, {"w": normal(0, 8, 8, scale=1e-6)})
    samples = normal(1, 8, 8)
    assert run(build(model, samples, "x"), x=samples) == pytest.approx(samples, abs=1e-4)


MEMORY_PROBE = """
import pathlib, re, sys
import numpy as np
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe

model = pathlib.Path(sys.argv[1])
batch = {"image": np.random.default_rng(0).normal(size=(64, 4, 8, 8)).astype(np.float32)}
for count in (4, 100):
    quantizer = Quantizer(model, [batch] * count, model.parent)
    quantizer.build(Recipe("static", calibration_method="percentile"), model.with_name("int8.onnx"))
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def test_percentile_calibration_needs_no_more_memory_for_more_samples(tmp_path):
    model = convolutions(tmp_path / "m.onnx", pointwise(0, 128, 4), pointwise(2, 4, 128))
    done = subprocess.run(
        [sys.executable, "-c", MEMORY_PROBE, model], capture_output=True, text=True, check=True
    )
    few_kb, many_kb = map(int, done.stdout.split())
    assert many_kb - few_kb < 20_000  # the activations of those batches come to 400 MB


def error(model, samples):
    expected = run(model, image=samples)
    return np.linalg.norm(run(build(model, samples), image=samples) - expected) / np.linalg.norm(expected)


def test_a_loud_channel_between_two_convolutions_does_not_drown_the_others(tmp_path):
    first, second = pointwise(0, 16, 16), pointwise(2, 16, 16)
    first[0][0] *= 100
    second[0][:, 0] /= 100
    # With one scale for the unbalanced channels, the error is 0.37.
    assert error(convolutions(tmp_path / "m.onnx", first, second), normal(0, 16, 16, 8, 8)) < 0.06


@given(st.integers(0, 999), st.sampled_from(["Relu", "LeakyRelu", "Sigmoid", "HardSwish"]), st.data())
def test_balancing_never_changes_what_the_float_model_computes(tmp_path_factory, seed, activation, data):
    """A residual block, in which any part may be of a kind that rules balancing out."""
    make = helper.make_node
    groups, width = data.draw(st.sampled_from([1, 2, 4])), data.draw(st.sampled_from([4, 1]))
    last = data.draw(st.sampled_from(["w3", "w0"]))
    shapes = {
        "w0": (4, 4, 1, 1),
        "b0": (4,),
        "w1": (4, 4 // groups, 3, 3),
        "w2": (width, 4, 1, 1),
        "w3": (4, 4, 1, 1),
    }
    weights = {name: normal(seed + index, *shape) for index, (name, shape) in enumerate(shapes.items())}
    nodes = [
        make("Conv", ["image", "w0", "b0"], ["a"]),
        make(activation, ["a"], ["b"]),
        make("Conv", ["b", "w1"], ["c"], group=groups, pads=[1] * 4),
        make("Relu", ["c"], ["d"]),
        make("Conv", ["d", "w2", ""], ["e"]),
        make("Add", ["e", data.draw(st.sampled_from(["b", "d", "image"]))], ["f"]),
        make("MaxPool", ["f"], ["g"], kernel_shape=[2, 2]),
        make("Conv", ["g", last], ["y"]),
    ]
    outputs = [tensor(name, None) for name in ("y", *data.draw(st.sets(st.sampled_from("bdf"), max_size=1)))]
    path = tmp_path_factory.getbasetemp() / "block.onnx"
    model = save(path, nodes, [tensor("image", ["N", 4, 8, 8])], outputs, weights)
    feed = {"image": normal(seed, 2, 4, 8, 8)}
    quantizer = Quantizer(model, [feed], path.parent)
    covariances = quantizer.tune(set("abcdefg"))
    before, after = (
        open_session(source).run(None, feed) for source in (model, quantizer.model.SerializeToString())
    )
    for expected, actual in zip(before, after, strict=True):
        assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()

    # What was seen before the weights changed is what a second pass over the balanced model sees.
    for name, seen in observe(quantizer.model, set("abcdefg"), [feed], False).items():
        ours = quantizer.observed[name]
        seen.limit(*useful_ranges(quantizer.model).get(name, (-np.inf, np.inf)))
        assert (ours.low, ours.high) == pytest.approx((seen.low, seen.high), rel=1e-3, abs=1e-4)
        if name in "bdg":
            assert ours.means == pytest.approx(seen.means, rel=1e-3, abs=1e-3)
    patches = PatchSurvey(quantizer.model)
    patches.add(next(watch(quantizer.model, [patches.extra], [feed])))
    for name, again in patches.covariances({}).items():
        assert np.abs(covariances[name] - again).max() <= 1e-3 * np.abs(again).max() + 1e-6


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("per_channel", [True, False])
def test_rounding_errors_cancel_on_smooth_images_and_reach_the_file_unchanged(tmp_path, groups, per_channel):
    weight, recipe = normal(0, 8, 4 // groups, 5, 5), Recipe("static", per_channel=per_channel)
    node = helper.make_node("Conv", ["image", "w"], ["y"], "conv", group=groups)

    def model(name, values):
        ends = [tensor("image", ["N", 4, 16, 16])], [tensor("y", None)]
        return save(tmp_path / name, [node], *ends, {"w": values})

    seen, unseen = (normal(seed, 32, 4, 16, 16).cumsum(2).cumsum(3) for seed in (1, 2))
    quantizer = Quantizer(model("m.onnx", weight), [{"image": image[None]} for image in seen], tmp_path)
    tuned = rounded(node, weight, recipe, quantizer.tune()["conv"])
    nearest, together = (
        run(model("error.onnx", weights - weight), image=unseen).std()
        for weights in (rounded(node, weight, recipe), tuned)
    )
    assert together < nearest / 2

    quantizer.build(recipe, tmp_path / "int8.onnx")
    assert stored_weight(tmp_path / "int8.onnx") == pytest.approx(tuned, rel=1e-5)


@pytest.mark.parametrize("level", [0, 1234.567])
@pytest.mark.parametrize(
    ("size", "attributes"),
    [
        ([40], {"dilations": [2]}),
        (["H", "W"], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ([4, 4, 4], {"pads": [1] * 6}),
    ],
)
def test_any_convolution_survives_calibration_data_that_never_varies(tmp_path, size, attributes, level):
    nodes = [
        helper.make_node("Conv", ["image", "w"], ["hidden"], **attributes),
        helper.make_node("Conv", ["hidden", "v"], ["y"]),
    ]
    weights = {"w": normal(0, 4, 2, *[3] * len(size)), "v": normal(1, 4, 4, *[1] * len(size))}
    model = save(tmp_path / "m.onnx", nodes, [tensor("image", ["N", 2, *size])], [tensor("y", None)], weights)
    samples = np.full((8, 2, *(dim if isinstance(dim, int) else 40 for dim in size)), level, np.float32)
    expected = run(model, image=samples)
    assert np.abs(run(build(model, samples), image=samples) - expected).max() <= 0.1 * np.abs(expected).max()


def dense(path, weight, operator="MatMul", bias=None, **attributes):
    node = helper.make_node(operator, ["x", "w", *["b"] * (bias is not None)], ["y"], "dense", **attributes)
    inputs = weight.shape[attributes.get("transB", 0)]
    weights = {"w": weight} | ({} if bias is None else {"b": bias})
    return node, save(path, [node], [tensor("x", ["N", inputs])], [tensor("y", None)], weights)


@pytest.mark.parametrize("inputs", [1, 32, 75])
@pytest.mark.parametrize(("operator", "attributes"), [("MatMul", {}), ("Gemm", {}), ("Gemm", {"transB": 1})])
def test_the_int4_file_computes_with_the_predicted_weights(tmp_path, inputs, operator, attributes):
    weight, bias = normal(0, inputs, 6), normal(1, 6) if operator == "Gemm" else None
    weight[:, 0] = 0
    node, model = dense(tmp_path / "m.onnx", weight.T if attributes else weight, operator, bias, **attributes)
    Quantizer(model, [], tmp_path).build(Recipe("int4"), tmp_path / "int4.onnx")
    coarse = rounded(node, weight.T if attributes else weight, Recipe("int4"))
    coarse = coarse.T if attributes else coarse
    found = run(tmp_path / "int4.onnx", x=np.eye(inputs, dtype=np.float32)) - (0 if bias is None else bias)
    assert found == pytest.approx(coarse, abs=1e-5)
    assert np.abs(coarse - weight).max() <= np.abs(weight).max() / 8


@pytest.mark.parametrize("recipe", [Recipe("int4"), Recipe("static", activations="int16")], ids=str)
def test_rounding_errors_cancel_where_a_dense_layers_inputs_move_together(tmp_path, recipe):
    _, model = dense(tmp_path / "m.onnx", normal(0, 96, 16))
    seen, unseen = (
        normal(seed, 400, 8) @ normal(3, 8, 96) + normal(seed, 400, 96, scale=0.1) for seed in (1, 2)
    )
    quantizer = Quantizer(model, [{"x": seen}, {"x": 2 * seen}], tmp_path)

    def error(tune_dense):
        quantizer.build(replace(recipe, tune_dense=tune_dense), tmp_path / "q.onnx")
        return (run(tmp_path / "q.onnx", x=unseen) - run(model, x=unseen)).std()

    assert error(True) < error(False) / 2


def test_balancing_dense_layers_never_changes_what_the_float_model_computes(tmp_path):
    """Three layers and a skip connection read one loud tensor, and two of the layers share a weight."""
    make = helper.make_node
    nodes = [
        make("MatMul", ["x", "shared"], ["a"]),
        make("MatMul", ["x", "w"], ["b"]),
        make("Gemm", ["x", "v"], ["c"], transB=1),
        make("MatMul", ["b", "shared"], ["d"]),
        make("Sum", ["x", "a", "c", "d"], ["y"]),
    ]
    weights = {name: normal(seed, 8, 8) for seed, name in enumerate(["shared", "w", "v"])}
    model = save(tmp_path / "m.onnx", nodes, [tensor("x", ["N", 8])], [tensor("y", None)], weights)
    feed = {"x": normal(3, 16, 8) * np.float32([100, 0, *[1] * 6])}
    tuned = Quantizer(model, [feed], tmp_path).for_recipe(Recipe("dynamic", tune_dense=True)).model
    assert Counter(node.op_type for node in tuned.graph.node)["Mul"] == 1
    unseen = normal(4, 16, 8)
    [after] = open_session(tuned.SerializeToString()).run(None, {"x": unseen})
    assert after == pytest.approx(run(model, x=unseen), abs=1e-4)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("static"),
        Recipe("static", reduce_range=False, activations="int16"),
        Recipe("tensorrt", reduce_range=False),
    ],
    ids=str,
)
@pytest.mark.parametrize("shared", [False, True])
def test_scales_from_whole_arrays_equal_onnx_runtimes_own(recipe, shared, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    shapes = {"c": (6, 3, 3, 3), "cb": (6,), "g": (5, 6), "gb": (5,), "h": (5, 5), "m": (5, 5)}
    weights = {name: rng.normal(0, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    weights["c"][1] = weights["m"][:, 2] = 0
    nodes = [
        helper.make_node("Conv", ["image", "c", "cb"], ["a"]),
        helper.make_node("Flatten", ["a"], ["b"]),
        helper.make_node("Gemm", ["b", "g", "gb"], ["d"], transB=1),
        helper.make_node("Gemm", ["d", "h"], ["e"]),
        helper.make_node("MatMul", ["e", "m"], ["f"]),
        helper.make_node("MatMul", ["f", "m"], ["y"]) if shared else helper.make_node("Neg", ["f"], ["y"]),
    ]
    model = save(tmp_path / "m.onnx", nodes, [tensor("image", [1, 3, 3, 3])], [tensor("y", [1, 5])], weights)
    batches = [{"image": sample} for sample in rng.normal(0, 1, (8, 1, 3, 3, 3)).astype(np.float32)]
    built, taken, usual = [], [], building.float_values
    for take in (lambda *given: taken.append(usual(*given)) or taken[0], lambda *_: {}):
        monkeypatch.setattr(building, "float_values", take)
        Quantizer(model, batches, tmp_path).build(recipe, tmp_path / "int8.onnx")
        graph = onnx.load(tmp_path / "int8.onnx").graph
        values = {stored.name: numpy_helper.to_array(stored).tolist() for stored in graph.initializer}
        built.append((list(graph.node), values))
    assert built[0] == built[1] and len(taken[0]) == (0 if shared else 4)
