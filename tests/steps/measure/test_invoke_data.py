"""Models that ONNX Runtime runs give the same outputs through invoke."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from airflow_edge_provider.errors import InputError, RejectedError
from airflow_edge_provider.onnx_graph.graph import read_facts
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support.models import save, tensor

make = helper.make_node


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def plain(model, **feed):
    return onnxruntime.InferenceSession(model).run(None, feed)


def dense(path, dtype=TensorProto.FLOAT, sign=1, **options):
    weights = {"w": (sign * normal(32, 8)).astype(helper.tensor_dtype_to_np_dtype(dtype))}
    ends = [tensor("x", ["N", 32], dtype)], [tensor("y", ["N", 8], dtype)]
    return save(path, [make("MatMul", ["x", "w"], ["y"])], *ends, weights, **options)


@pytest.fixture
def invoke(run_step, tmp_path):
    def run(model, feed, **options):
        np.savez(tmp_path / "data.npz", **feed)
        record = run_step(InvokeStep.of(model=model, inputs=tmp_path / "data.npz", **options))
        return record, dict(np.load(record.uri))

    return run


@pytest.mark.parametrize("checked", [False, True])
def test_a_recurrent_model_without_names_is_cut_along_its_batch(invoke, tmp_path, checked):
    node = make("GRU", ["x", "w", "r", "", "", "h"], ["y", "hn"], hidden_size=8)
    inputs = [tensor("x", [None, None, 4]), tensor("h", [1, None, 8])]
    outputs = [tensor("y", [None, 1, None, 8]), tensor("hn", [1, None, 8])]
    model = save(tmp_path / "m.onnx", [node], inputs, outputs, {"w": normal(1, 24, 4), "r": normal(1, 24, 8)})
    feed = {"x": normal(20, 6, 4), "h": normal(1, 6, 8)}
    record, found = invoke(model, feed, reference=model if checked else None)
    for array, expected in zip(found.values(), plain(model, **feed), strict=True):
        np.testing.assert_allclose(array, expected, atol=1e-5)
    assert record.settings["shapes"] == {"x": [20, 1, 4], "h": [1, 1, 8]}
    assert not checked or record.accuracy.samples == 6


def test_quantize_and_profile_use_the_stated_axis(run_step, tmp_path):
    ends = [tensor("x", [None, None, 32])], [tensor("y", [None, None, 8])]
    model = save(tmp_path / "m.onnx", [make("MatMul", ["x", "w"], ["y"])], *ends, {"w": normal(32, 8)})
    np.savez(data := tmp_path / "data.npz", x=normal(10, 64, 32))
    options = {"model": model, "batch_axes": {"x": 1}}
    assert run_step(QuantizeStep.of(calibration=data, recipe="static", **options)).accuracy.samples == 32
    profile = run_step(ProfileStep.of(inputs=data, runs=3, processes=1, settle_s=0, layers=False, **options))
    assert profile.settings["shapes"] == {"x": [10, 1, 32]}


def test_batch_axes_keeps_a_sequence_whole(invoke, tmp_path):
    ends = [tensor("x", [None, 4])], [tensor("y", [None, 4])]
    model = save(tmp_path / "m.onnx", [make("CumSum", ["x", "axis"], ["y"])], *ends, {"axis": np.array(0)})
    _, found = invoke(model, {"x": normal(9, 4)}, reference=model, batch_axes={"x": "none"})
    np.testing.assert_allclose(found["y"], normal(9, 4).cumsum(0), atol=1e-5)


def test_rows_that_vary_stay_with_their_sample(invoke, tmp_path):
    nodes = [make("Greater", ["x", "zero"], ["kept"]), make("Reshape", ["kept", "flat"], ["which"])]
    nodes.append(make("Compress", ["x", "which"], ["y"]))
    weights = {"zero": np.array(0, np.float32), "flat": np.array([-1])}
    model = save(tmp_path / "m.onnx", nodes, [tensor("x", ["N", 3])], [tensor("y", ["found"])], weights)
    _, found = invoke(model, {"x": [[1.0, 2, -1], [-1, -1, -1], [3, -1, -1]]})
    assert {name: array.tolist() for name, array in found.items()} == {"y/0": [1, 2], "y/1": [], "y/2": [3]}


@pytest.mark.parametrize("given", [{}, {"gain": [5.0, 5, 5]}])
def test_a_value_overrides_an_inputs_default(invoke, tmp_path, given):
    ends = [tensor("x", ["N", 3]), tensor("gain", [3])], [tensor("y", ["N", 3])]
    model = save(tmp_path / "m.onnx", [make("Mul", ["x", "gain"], ["y"])], *ends, {"gain": np.ones(3, "f")})
    record, found = invoke(model, {"x": normal(3, 3), **given}, reference=model)
    np.testing.assert_allclose(found["y"], normal(3, 3) * (5 if given else 1))
    assert record.accuracy.passed and not any("left out" in warning for warning in record.warnings)


@pytest.mark.parametrize("given", [{}, {"bias": [1.0, 2, 3]}])
def test_an_optional_input_may_be_left_out(invoke, tmp_path, given):
    kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [3]))
    inputs = [tensor("x", ["N", 3]), helper.make_value_info("bias", kind)]
    outputs = [tensor("y", ["N", 3]), tensor("has", [], TensorProto.BOOL)]
    nodes = [make("Neg", ["x"], ["y"]), make("OptionalHasElement", ["bias"], ["has"])]
    model = save(tmp_path / "m.onnx", nodes, inputs, outputs, opset=18)
    _, found = invoke(model, {"x": normal(2, 3), **given})
    assert found["has"].tolist() == bool(given) and np.array_equal(found["y"], -normal(2, 3))


def test_float16_inputs_are_checked_against_float32_and_data_warnings_reach_the_record(invoke, tmp_path):
    half, full = dense(tmp_path / "half.onnx", TensorProto.FLOAT16), dense(tmp_path / "full.onnx")
    record, _ = invoke(half, {"x": normal(16, 32), "spare": [1]}, reference=full)
    assert record.accuracy.passed and record.accuracy.verified and record.accuracy.max_diff > 0
    assert any("'spare'" in warning for warning in record.warnings)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_external_weights_may_be_links(run_step, invoke, tmp_path, link):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    dense(tmp_path / "blobs/m.onnx", external=True)
    for name, blob in (("m.onnx", "aa"), ("m.onnx.data", "bb")):
        link((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob), tmp_path / "snapshot" / name)
    model = tmp_path / "snapshot/m.onnx"
    np.savez(tmp_path / "data.npz", x=normal(64, 32))
    built = run_step(QuantizeStep.of(model=model, calibration=tmp_path / "data.npz", recipe="static"))
    record, _ = invoke(built, {"x": normal(64, 32)}, reference=model)
    assert record.precision == "int8" and record.accuracy.passed


def test_two_fp32_models_are_not_told_to_use_a_higher_precision(invoke, tmp_path):
    with pytest.raises(RejectedError) as caught:
        invoke(
            dense(tmp_path / "a.onnx", sign=-1), {"x": normal(4, 32)}, reference=dense(tmp_path / "b.onnx")
        )
    assert "precision" not in caught.value.remedy and "built from" in caught.value.remedy


def test_data_that_shows_nothing_is_not_blamed_on_the_model(invoke, tmp_path):
    ends = [tensor("x", ["N", 3])], [tensor("y", [2, "found"], TensorProto.INT64)]
    model = save(tmp_path / "m.onnx", [make("NonZero", ["x"], ["y"])], *ends)
    with pytest.raises(RejectedError) as caught:
        invoke(model, {"x": np.zeros((4, 3))}, reference=model)
    assert "finds something" in caught.value.remedy


def test_labels_that_cannot_be_scored_are_refused_before_the_job(invoke, tmp_path):
    model = dense(tmp_path / "m.onnx")
    with pytest.raises(InputError, match="labels"):
        invoke(model, {"x": normal(4, 32), "labels": normal(4, 3)}, reference=model)
    assert not (tmp_path / "store").exists()


def test_a_random_operator_is_named_as_the_cause(invoke, tmp_path):
    ends = [tensor("x", ["N", 32])], [tensor("y", ["N", 32])]
    model, reference = (
        save(tmp_path / f"{seed}.onnx", [make("RandomNormalLike", ["x"], ["y"], seed=seed)], *ends)
        for seed in (1.0, 2.0)
    )
    with pytest.raises(RejectedError) as caught:
        invoke(model, {"x": normal(4, 32)}, reference=reference)
    assert "RandomNormalLike" in caught.value.remedy and "precision" not in caught.value.remedy


@pytest.mark.parametrize(
    ("node", "precision"),
    [
        (make("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", bits=4), "int4"),
        (make("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", bits=8), "int8"),
        (make("DequantizeLinear", ["narrow", "s"], ["y"]), "int4"),
    ],
)
def test_packed_weights_are_recorded_with_their_width(tmp_path, node, precision):
    model = onnx.load(save(tmp_path / "m.onnx", [node], [tensor("x", [1, 2])], [tensor("y", [1, 2])]))
    if "narrow" in node.input:
        model.graph.initializer.append(helper.make_tensor("narrow", TensorProto.INT4, [1, 2], [1, 2]))
    onnx.save(model, tmp_path / "m.onnx")
    assert read_facts(tmp_path / "m.onnx").precision == precision
