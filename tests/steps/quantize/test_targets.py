"""Building for Qualcomm's NPU, which its real compiler judges, and for TensorRT."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.fleet.config import load_fleet
from airflow_edge_provider.runtimes.onnxruntime import targets
from airflow_edge_provider.runtimes.tensorrt.graphs import check_quantized
from airflow_edge_provider.steps.quantize import placement
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support import models
from tests.support.environments import environment
from tests.support.models import save, tensor
from tests.support.quantize_models import chain, normal, rows

TOKENS, WIDTH = 8, 32


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """The qnn extra, for this test alone: in every other one the local device would list its plug-in."""
    python = environment("{}.{}".format(*sys.version_info), "onnxruntime-qnn==2.7.0")
    (folder := tmp_path / "extra").mkdir()
    for found in python.parents[1].glob("lib/*/site-packages/onnxruntime_qnn*"):
        (folder / found.name).symlink_to(found)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def quantize(run_step):
    return lambda model, data, **options: run_step(QuantizeStep.of(model=model, calibration=data, **options))


def encoder(path, opset=17):
    """One attention block as old exporters write it: a mask of -3e38, and LayerNorm and GELU in pieces."""
    steps = [
        ("Gather", "table ids", "x", {}),
        ("Cast", "mask", "kept", {"to": TensorProto.FLOAT}),
        ("Sub", "one kept", "hidden", {}),
        ("Mul", "hidden lowest", "penalty", {}),
        ("Unsqueeze", "penalty second", "penalties", {}),
        ("MatMul", "x query", "q", {}),
        ("Transpose", "x", "k", {"perm": [0, 2, 1]}),
        ("MatMul", "q k", "scores", {}),
        ("Add", "scores penalties", "masked", {}),
        ("Softmax", "masked", "shares", {}),
        ("MatMul", "shares x", "mixed", {}),
        ("ReduceMean", "mixed", "mean", {"axes": [-1]}),
        ("Sub", "mixed mean", "centred", {}),
        ("Pow", "centred two", "squares", {}),
        ("ReduceMean", "squares", "variance", {"axes": [-1]}),
        ("Add", "variance epsilon", "padded", {}),
        ("Sqrt", "padded", "spread", {}),
        ("Div", "centred spread", "unit", {}),
        ("Mul", "unit gain", "scaled", {}),
        ("Add", "scaled shift", "normed", {}),
        ("MatMul", "normed up", "wide", {}),
        ("Div", "wide root", "argument", {}),
        ("Erf", "argument", "erf", {}),
        ("Add", "erf one", "gate", {}),
        ("Mul", "wide gate", "twice", {}),
        ("Mul", "twice half", "active", {}),
        ("MatMul", "active down", "narrow", {}),
        ("Add", "narrow shift", "biased", {}),
        ("Add", "biased normed", "residual", {}),
        ("MatMul", "residual last", "last_hidden_state", {}),
    ]
    nodes = [helper.make_node(op, inputs.split(), [out], out, **more) for op, inputs, out, more in steps]
    numbers = {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5, "epsilon": 1e-6, "lowest": -3.4e38}
    weights = {name: np.array(value, np.float32) for name, value in numbers.items()}
    for seed, name in enumerate(("query", "up", "down", "last")):
        weights[name] = normal(seed, WIDTH, WIDTH, scale=0.05)
    weights |= {"table": normal(3, 50, WIDTH), "gain": normal(4, WIDTH), "shift": normal(5, WIDTH, scale=0.1)}
    inputs = [tensor(name, ["N", "T"], TensorProto.INT64) for name in ("ids", "mask")]
    outputs = [tensor("last_hidden_state", ["N", "T", WIDTH])]
    return save(path, nodes, inputs, outputs, weights | {"second": np.array([1])}, opset=opset)


def sentences(path, tokens=TOKENS):
    random = np.random.default_rng(tokens)
    mask = np.arange(tokens) < random.integers(3, tokens + 1, (64, 1))
    np.savez(path, ids=random.integers(50, size=mask.shape), mask=mask.astype(np.int64))
    return path


@pytest.mark.parametrize(("activations", "opset"), [("int8", 17), ("int16", 13)])
def test_an_encoder_is_one_partition(compiler, quantize, tmp_path, activations, opset):
    model, data = encoder(tmp_path / "m.onnx", opset), sentences(tmp_path / "s.npz")
    built = quantize(model, data, target="qnn", activations=activations, min_agreement=0.7)
    assert (built.details["placement"]["partitions"], built.details["placement"]["cpu_layers"]) == (1, [])
    assert built.accuracy.cosine > 0.99 and not built.details["recipe"]["float_layers"]
    assert [list(spec.shape) for spec in built.input_specs] == [[1, TOKENS]] * 2
    assert list(built.output_specs[0].shape) == [1, TOKENS, WIDTH]
    nodes = onnx.load(built.uri).graph.node
    assert {"LayerNormalization", "Gelu"} <= {node.op_type for node in nodes}
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert all(dequantized.issuperset(node.input) for node in nodes if node.op_type == "Add")
    assert built.details["worker_speedup"] is None  # a CPU's time says nothing about the NPU's


def test_a_classifier_is_one_partition_where_the_cpus_form_is_not(compiler, quantize, tmp_path, images):
    model = models.cnn(tmp_path / "m.onnx", batch=1)
    for_npu, for_cpu = (quantize(model, images, recipe="static", target=name) for name in ("qnn", "cpu"))
    assert (for_npu.details["placement"]["partitions"], for_npu.details["placement"]["cpu_layers"]) == (1, [])
    assert "placement" not in for_cpu.details
    found, (warning,) = placement.place(Path(for_cpu.uri), tmp_path, [])
    assert found["cpu_layers"][0] in warning


def test_a_file_that_the_compiler_fails_on_has_no_placement(compiler, tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"no model")
    found, (warning,) = placement.place(tmp_path / "m.onnx", tmp_path, [])
    assert found is None and "fails on this model" in warning


def test_the_npu_gets_16_bits_before_float_layers_and_no_placement_without_the_extra(quantize, tmp_path):
    model = chain(tmp_path / "m.onnx", loud=[1], layers=2)
    details = quantize(
        model, rows(tmp_path / "rows.npz"), target="qnn", tune_dense=False, min_agreement=0
    ).details
    assert [tried["activations"] for tried in details["tried"]][:2] == ["int8", "int16"]
    assert details["placement"] is None


def test_the_npu_refuses_data_of_two_shapes(quantize, tmp_path):
    data, longer = sentences(tmp_path / "s.npz"), sentences(tmp_path / "longer.npz", 12)
    with pytest.raises(InputError, match=r"has both \[1, 8\] and \[1, 12\]"):
        quantize(encoder(tmp_path / "m.onnx"), data, validation=longer, target="qnn")


def test_tensorrt_gets_the_symmetric_form_with_8_bit_weights(quantize, cnn, images):
    built = quantize(cnn, images, target="tensorrt")
    check_quantized(Path(built.uri), "net")
    stored = [numpy_helper.to_array(tensor) for tensor in onnx.load(built.uri).graph.initializer]
    assert any(array.dtype == np.int8 for array in stored) and not built.details["recipe"]["reduce_range"]


@pytest.mark.parametrize(
    ("precision", "given", "flag"),
    [("int8", {}, "1"), ("fp32", {}, None), ("int8", {"trt_int8_enable": "0"}, "0")],
)
def test_tensorrts_provider_is_told_of_int8(precision, given, flag):
    session, float32_as = targets.configure(
        targets.TENSORRT, given, precision=precision, threads=1, version="1.22.0", available=[]
    )
    assert (session["provider_options"].get("trt_int8_enable"), float32_as) == (flag, "fp32")


@pytest.mark.parametrize(
    ("target", "built_for"),
    [
        ("npu", "qnn"),
        ("QNNExecutionProvider", "qnn"),
        ("tensorrt", "tensorrt"),
        ("gpu", "cpu"),
        ("acme", "cpu"),
    ],
)
def test_a_fleet_builds_for_its_cells_target(tmp_path, target, built_for):
    fleet = tmp_path / "fleet.yaml"
    fleet.write_text(f"models: {{net: {{source: m.onnx}}}}\ndevices: {{b: {{device: b, target: {target}}}}}")
    _, cell = load_fleet(fleet).devices["b"].cells
    assert (cell.build.options["target"], cell.options["target"]) == (built_for, target)


@pytest.mark.parametrize(
    "options",
    [
        {"target": "qnm"},
        {"target": "tensorrt", "activations": "int16"},
        {"target": "qnn", "recipe": "tensorrt"},
    ],
)
def test_a_target_that_does_not_fit_is_refused(options):
    with pytest.raises(InputError, match=r"qnn|TensorRT"):
        QuantizeStep.of(model="m.onnx", **options)
