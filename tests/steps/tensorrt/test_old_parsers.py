"""Graphs and GPUs with which an older TensorRT builds something else than it was asked for."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from tests.standins import trtexec_models as models

SHAPE = [2, 4, 6]
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "axes": np.array([1]),
    "scale": RANDOM.normal(size=(4, 6)).astype(np.float32),
    "bias": RANDOM.normal(size=(4, 6)).astype(np.float32),
}
CENTRE = [make_node("ReduceMean", ["x", "axes"], ["mean"]), make_node("Sub", ["x", "mean"], ["y"])]
OTHERS = [
    make_node("LayerNormalization", ["y", "scale", "bias"], ["normal"], "norm", axis=1, epsilon=0.1),
    make_node("HardSwish", ["normal"], ["swish"]),
    make_node("Shape", ["x"], ["size"], start=1, end=-1),
    make_node("Cast", ["size"], ["factor"], to=TensorProto.FLOAT),
    make_node("Mul", ["swish", "factor"], ["z"]),
]


def saved(jetson, nodes, opset=18, inputs=(), weights=WEIGHTS, **options):
    ends = [models.tensor("x", SHAPE), *inputs], [models.tensor(nodes[-1].output[0], SHAPE)]
    return models.save(jetson.folder / "new.onnx", nodes, *ends, weights, opset, **options)


@pytest.mark.parametrize(
    ("version", "nodes", "rewrites"),
    [
        ("8.2.1", CENTRE + OTHERS, ["opset 17", "HardSwish", "LayerNormalization", "Shape"]),
        ("8.6.2", CENTRE, ["opset 17"]),
        ("10.3.0", CENTRE + OTHERS, []),
    ],
)
def test_a_new_graph_gives_the_right_outputs(jetson, version, nodes, rewrites):
    jetson.trtexec.configure(version=version)
    np.savez(jetson.folder / "x.npz", x=RANDOM.normal(size=SHAPE).astype(np.float32))
    model = saved(jetson, nodes, save_as_external_data=True, location="weights.bin", size_threshold=64)
    engine = jetson.compile(model=model, shapes={}, precision="fp32", validation=jetson.folder / "x.npz")
    assert engine.accuracy.max_diff < 1e-4 and engine.details["rewrites"] == rewrites


def test_axes_that_cannot_become_an_attribute_are_refused(jetson):
    jetson.trtexec.configure(version="8.6.2")
    model = saved(jetson, CENTRE, inputs=[models.tensor("axes", [1], TensorProto.INT64)], weights={})
    with pytest.raises(InputError, match=r"(?s)would reduce every axis.*opset 17"):
        jetson.compile(model=model, shapes={})
    assert jetson.builds == []


def test_a_graph_without_a_form_in_17_is_still_built_where_nothing_is_misread(jetson):
    jetson.trtexec.configure(version="8.6.2")
    model = saved(jetson, [make_node("Mish", ["x"], ["y"])], weights={})
    assert jetson.compile(model=model, shapes={}).accuracy.passed


@pytest.mark.parametrize("capability", ["5.3", "6.2"])
def test_int8_is_refused_on_a_gpu_without_it(jetson, capability):
    jetson.trtexec.configure(version="8.2.1", compute_capability=capability)
    with pytest.raises(InputError, match=f"(?s)compute capability {capability}.*has no INT8.*fp16"):
        jetson.compile(precision="int8", calibration=jetson.data)
    assert jetson.builds == []


def test_fp16_on_a_gpu_without_it_says_so(jetson):
    jetson.trtexec.configure(version="8.2.1", compute_capability="6.1")
    assert "has no fast FP16" in str(jetson.compile().warnings)


def test_an_int8_input_is_refused_where_trtexec_would_read_it_as_float(jetson):
    ends = [models.tensor("x", [1, 4], TensorProto.INT8)], [models.tensor("y", [1, 4])]
    cast = make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)
    model = models.save(jetson.folder / "bytes.onnx", [cast], *ends)
    assert jetson.compile(model=model, shapes={}).accuracy.max_diff == 0
    jetson.trtexec.configure(version="8.6.2")
    with pytest.raises(InputError, match="'x' is of type int8"):
        jetson.compile(model=model, shapes={})


@pytest.mark.parametrize("version", ["8.2.1", "10.3.0"])
def test_a_model_whose_only_input_is_a_scalar(jetson, version):
    jetson.trtexec.configure(version=version)
    ends = [models.tensor("x", [])], [models.tensor("y", [])]
    model = models.save(jetson.folder / "scalar.onnx", [make_node("Neg", ["x"], ["y"])], *ends)
    np.savez(jetson.folder / "x.npz", x=np.float32(0.5))
    engine = jetson.compile(model=model, shapes={})
    invocation = jetson.run(InvokeStep.of(model=engine, inputs=jetson.folder / "x.npz"))
    assert engine.accuracy.passed and np.load(invocation.uri)["y"].item() == -0.5
