import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from airflow_edge_provider.agent.drivers.onnxruntime.quantize import weights
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from tests.support.models import save, tensor
from tests.support.quantize_models import chain, convolutions, matmul, normal, pointwise


def with_loud_channels(path):
    return chain(path, layers=3, loud=[1]), {"x": normal(0, 64, 32)}


def old_with_batch_norm(path):
    model = convolutions(path, pointwise(0, 8, 4), pointwise(2, 8, 8), batch_norm=True, opset=11)
    return model, {"image": normal(0, 4, 4, 8, 8)}


def with_gemm(path):
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["y"], transB=1)]
    stored = {"w": normal(0, 8, 32), "b": normal(1, 8)}
    return save(path, nodes, [tensor("x", ["N", 32])], [tensor("y", ["N", 8])], stored), {
        "x": normal(2, 64, 32)
    }


def test_saving_gives_the_bytes_that_were_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_LARGE_VALUES", 1)
    source = chain(tmp_path / "m.onnx", loud=[1])
    model = onnx.load(source)
    model.doc_string = model.graph.doc_string = "before and after the weights"
    helper.set_model_props(model, {"task": "embedding"})
    onnx.save(model, source)
    loaded = weights.load(source, tmp_path)
    assert len(weights.on_disk(loaded)) == 6
    weights.save(loaded, tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("make", "kind"),
    [(make, kind) for make in (with_loud_channels, with_gemm) for kind in ("static", "dynamic", "int4")]
    + [(old_with_batch_norm, kind) for kind in ("static", "qnn", "tensorrt")],
)
def test_weights_on_disk_give_the_same_file(tmp_path, monkeypatch, make, kind):
    source, batch = make(tmp_path / "m.onnx")
    built = []
    for large in (np.inf, 1):
        monkeypatch.setattr(weights, "_LARGE_VALUES", large)
        quantizer = Quantizer(source, [batch], tmp_path, kind=kind)
        assert bool(weights.on_disk(quantizer.model)) == (large == 1)
        quantizer.build(Recipe(kind, tune_dense=True), tmp_path / "q.onnx")
        built.append((tmp_path / "q.onnx").read_bytes())
    assert built[0] == built[1]


def test_a_candidate_does_not_depend_on_those_before_it(tmp_path):
    source, batch = with_loud_channels(tmp_path / "m.onnx")
    used = Quantizer(source, [batch], tmp_path)
    for options in ({}, {"reduce_range": False}, {"per_channel": False}, {"activations": "int16"}, {}):
        recipe = Recipe("static", tune_dense=True, **options)
        used.build(recipe, tmp_path / "later.onnx")
        Quantizer(source, [batch], tmp_path).build(recipe, tmp_path / "first.onnx")
        assert (tmp_path / "later.onnx").read_bytes() == (tmp_path / "first.onnx").read_bytes()


def test_a_dense_layers_moments_add_up_over_many_batches(tmp_path):
    source, recipe = matmul(tmp_path / "m.onnx", normal(0, 8, 4)), Recipe("int4", tune_dense=True)
    batches = [{"x": normal(seed, 300, 8) @ normal(9, 8, 8) * (seed + 1)} for seed in range(5)]
    [moments] = Quantizer(source, batches, tmp_path).for_recipe(recipe).covariances(recipe)["product"]
    rows = np.concatenate([batch["x"] for batch in batches])
    assert moments == pytest.approx(rows.T @ rows / len(rows), rel=0.01)


MEMORY_PROBE = """
import pathlib, re, sys
import numpy as np
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe

rows = np.random.default_rng(0).normal(size=(16, 256)) * np.geomspace(1, 99, 256)
batch = {"x": rows.astype(np.float32)}
for model in map(pathlib.Path, sys.argv[1:]):
    quantizer = Quantizer(model, [batch], model.parent)
    for kind in ("dynamic", "static"):
        quantizer.build(Recipe(kind, per_channel=False, tune_dense=True), model.with_name("int8.onnx"))
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def dense(path, layers):
    names = ["x", *(f"h{index}" for index in range(layers))]
    nodes = [helper.make_node("MatMul", [names[at], f"w{at}"], [names[at + 1]]) for at in range(layers)]
    stored = {f"w{at}": normal(at, 256, 256, scale=1 / 16) for at in range(layers)}
    return save(path, nodes, [tensor("x", ["N", 256])], [tensor(names[-1], ["N", 256])], stored)


def test_memory_grows_by_less_than_three_times_the_model(tmp_path):
    small, large = dense(tmp_path / "small.onnx", 2), dense(tmp_path / "large.onnx", 96)
    command = [sys.executable, "-c", MEMORY_PROBE, small, large]
    small_kb, large_kb = map(int, subprocess.check_output(command).split())
    assert (large_kb - small_kb) * 1024 / large.stat().st_size < 3
