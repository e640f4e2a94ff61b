"""For owners of an NVIDIA GPU with onnxruntime-gpu. The device is ``local`` or an ``ssh://`` address:

EDGEBENCH_TEST_GPU=local pytest tests/runtimes/onnxruntime/test_real_gpu.py
"""

import json
import os

import numpy as np
import pytest
from onnx import helper

from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from tests.support.models import save, tensor

DEVICE = os.environ.get("EDGEBENCH_TEST_GPU")
SIZE = 2048

pytestmark = [
    pytest.mark.hardware,
    pytest.mark.skipif(not DEVICE, reason="set EDGEBENCH_TEST_GPU to a device with an NVIDIA GPU"),
]


def chain(path, **layers):
    """One large matrix through these layers, by name and operator."""
    names = ["x", *layers]
    nodes = [
        helper.make_node(op, [previous, *["w"] * (op == "MatMul")], [name], name)
        for previous, (name, op) in zip(names, layers.items(), strict=False)
    ]
    weights = {"w": np.random.default_rng(0).normal(0, SIZE**-0.5, (SIZE, SIZE)).astype(np.float32)}
    return save(path, nodes, [tensor("x", [1, SIZE, SIZE])], [tensor(names[-1], [1, SIZE, SIZE])], weights)


def test_a_profile_has_the_gpus_state_and_the_time_of_each_layers_kernels(run_step, store, tmp_path):
    model = chain(tmp_path / "m.onnx", before="Abs", product="MatMul", after="Sin")
    profile = run_step(ProfileStep.of(model=model, target="gpu", settle_s=0), DEVICE)
    assert profile.settings["provider"] == "CUDAExecutionProvider"
    assert profile.layers_by_compute_unit == {"GPU": 3}
    assert profile.device_state["gpu_temperature_c"] > 0 and profile.device_state["power_w"] > 0
    # The product is thousands of times the work of the others, yet takes about as long to launch.
    times = {layer["name"]: layer["ms"] for layer in json.loads(store.files.read(profile.files["layers"]))}
    assert times["product"] > 5 * max(times["before"], times["after"])


def test_fp32_is_computed_in_fp32_unless_tf32_is_asked_for(run_step, tmp_path):
    model = chain(tmp_path / "m.onnx", product="MatMul")
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(1).normal(size=(1, SIZE, SIZE)).astype(np.float32))
    options = {"model": model, "reference": model, "inputs": tmp_path / "x.npz", "target": "gpu"}
    exact = run_step(InvokeStep.of(**options), DEVICE)
    assert exact.settings["float32_as"] == "fp32" and exact.accuracy.relative_error < 1e-5
    fast = run_step(InvokeStep.of(**options, target_options={"use_tf32": 1}), DEVICE)
    assert fast.settings["float32_as"] == "tf32" and fast.accuracy.passed


def test_a_comparison_names_the_layers_that_were_added(run_step, tmp_path):
    old = chain(tmp_path / "old.onnx", first="MatMul", last="Sin")
    new = chain(tmp_path / "new.onnx", first="MatMul", extra="MatMul", last="Sin")
    comparison = run_step(CompareStep.of(baseline=old, candidate=new, target="gpu", settle_s=0), DEVICE)
    assert comparison.verdict == "slower" and comparison.interleaved
    assert [change.name for change in comparison.layer_changes] == ["extra"]
