"""What each provider is given, and what the record says of it. test_real_gpu.py runs CUDA itself."""

import os

import onnxruntime
import pytest

from airflow_edge_provider.agent.drivers.onnxruntime import driver
from airflow_edge_provider.agent.drivers.onnxruntime.driver import CPU, CUDA, TENSORRT, XNNPACK
from airflow_edge_provider.runtimes.base import RunOptions, load_runtime
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.support.cells import artifact_of
from tests.support.measurements import Described, measure

TF32_OFF = {"NVIDIA_TF32_OVERRIDE": "0"}


@pytest.fixture
def set_up(store, cnn):
    artifact = artifact_of(store, cnn)

    def make(device, precision="fp32", **options):
        model = artifact.model_copy(update={"precision": precision})
        return load_runtime("onnxruntime").set_up(model, RunOptions(**options), device.info, {})

    return make


@pytest.fixture
def opened(monkeypatch, cnn):
    """``opened(setup)``: what the driver asks of ONNX Runtime, in order."""
    calls = []

    class Session:
        def __init__(self, model, options, providers):
            calls.append((options, providers, dict(os.environ)))
            self.get_providers = lambda: [name for name, _ in providers]
            self.disable_fallback = lambda: None

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    driver._load_cuda_libraries.cache_clear()

    def open_session(setup):
        driver.new_session(setup.args | {"model": str(cnn)})
        return calls

    return open_session


@pytest.mark.parametrize(
    ("version", "given", "option", "environment", "computed"),
    [
        ("1.18.0", {}, "0", {}, "fp32"),
        ("1.17.3", {}, None, TF32_OFF, "fp32"),  # which would refuse the option
        ("1.22.0", {"use_tf32": 1}, 1, {}, "tf32"),
    ],
)
def test_cuda_computes_fp32_unless_tf32_is_asked_for(set_up, version, given, option, environment, computed):
    setup = set_up(Described("CUDA", version=version), target="cuda", target_options=given)
    assert setup.args["provider_options"].get("use_tf32") == option
    assert (setup.args["environment"], setup.settings["float32_as"]) == (environment, computed)
    assert bool(setup.warnings) == (computed != "fp32")


@pytest.mark.parametrize(
    ("options", "precision", "asked", "computed"),
    [
        ({"target": "gpu"}, "fp32", "FP32", "fp32"),
        ({"target": "igpu"}, "fp32", "FP32", "fp32"),
        ({"target": "gpu"}, "fp16", None, "fp16"),
        ({"target": "gpu", "target_options": {"precision": "FP16"}}, "fp32", "FP16", "fp16"),
        ({"target": "openvino", "target_options": {"device_type": "GPU_FP16"}}, "fp32", None, "fp16"),
        ({"target": "npu"}, "fp32", None, "fp16"),
    ],
)
def test_openvino_runs_the_models_precision_or_says_that_it_does_not(
    set_up, options, precision, asked, computed
):
    setup = set_up(Described("OpenVINO"), precision, **options)
    assert (setup.args["provider_options"].get("precision"), setup.settings["float32_as"]) == (
        asked,
        computed,
    )
    warning = "OpenVINOExecutionProvider computes this fp32 model in fp16"
    assert setup.warnings == [warning] * (computed != precision)


def test_tensorrt_falls_back_to_cuda_on_the_same_gpu_with_pips_libraries_loaded(set_up, opened):
    setup = set_up(Described("Tensorrt", "CUDA"), target="tensorrt", target_options={"device_id": "1"})
    first, (_, providers, environment) = opened(setup)
    assert first == "preload" and TF32_OFF.items() <= environment.items()
    assert providers == [
        (TENSORRT, {"device_id": "1"}),
        (CUDA, {"use_tf32": "0", "device_id": "1"}),
        (CPU, {}),
    ]
    rows = [{"name": name, "provider": by} for name, by in zip("abc", (TENSORRT, CUDA, CPU), strict=True)]
    assert driver.cpu_fallback(rows, TENSORRT) == (
        ["c"],
        ["1 of 3 layers fell back to CUDA: b", "1 of 3 layers fell back to the CPU: c"],
    )


def test_xnnpack_has_the_only_thread_pool(set_up, opened):
    ((options, providers, _),) = opened(set_up(Described("Xnnpack"), target="xnnpack", threads=3))
    assert providers[0] == (XNNPACK, {"intra_op_num_threads": "3"}) and options.intra_op_num_threads == 1
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_launch_times_are_not_reported_as_layer_times(store, cnn):
    def on_directml(value):
        for row in value["subjects"][0]["layers"]:
            row["provider"] = "DmlExecutionProvider"

    profile = measure(ProfileStep.of(model=cnn, target="gpu"), store, Described("Dml"), edit=on_directml)
    assert profile.slowest_layers == [] and set(profile.layers_by_compute_unit) == {"GPU"}
    assert "times only the launch" in profile.warnings[0]
