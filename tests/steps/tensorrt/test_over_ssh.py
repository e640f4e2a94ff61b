"""The whole path over real SSH: against the stand-in, or against a real device on request.

EDGEBENCH_TENSORRT_DEVICE='ssh://me@orin' pytest -m hardware tests/steps/tensorrt
"""

import json
import os

import pytest

from airflow_edge_provider.errors import EdgebenchError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from tests.standins import trtexec
from tests.standins import trtexec_models as models
from tests.support.environments import environment

REAL_DEVICE = os.environ.get("EDGEBENCH_TENSORRT_DEVICE")
SHAPES = {"image": {"min": [1, 3, 8, 8], "opt": [1, 3, 8, 8], "max": [8, 3, 8, 8]}}


def check_device(run_step, device, folder):
    """What must hold on any device with TensorRT."""
    model, data = models.classifier(folder / "net.onnx"), models.images(folder / "images.npz")
    for precision in ("fp32", "fp16", "int8"):
        step = TensorrtStep.of(
            model=model, precision=precision, calibration=data, validation=data, shapes=SHAPES
        )
        engine = run_step(step, device)
        assert engine.accuracy.passed and engine.verified and not engine.cached
    assert run_step(step, device).cached
    assert run_step(InvokeStep.of(model=engine, inputs=data), device).output_specs[0].shape == [16, 4]
    profile = run_step(ProfileStep.of(model=engine, runs=100, processes=2, streams=2, settle_s=0), device)
    assert profile.runs == 200 and profile.load_ms > 0
    assert 0 < profile.details["gpu_compute_ms"] < profile.latency_ms.median
    assert profile.details["throughput_qps"] > 0
    assert profile.slowest_layers[0].op_type and set(profile.layers_by_compute_unit) == {"GPU"}
    unknown = models.classifier(folder / "unknown.onnx", more=["my.Fancy"])
    with pytest.raises(EdgebenchError, match=r"'fancy2'.*Fancy is an unsupported operator"):
        run_step(TensorrtStep.of(model=unknown, shapes=SHAPES), device)


@pytest.mark.hardware
@pytest.mark.skipif(not REAL_DEVICE, reason="set EDGEBENCH_TENSORRT_DEVICE to local or an ssh:// URL")
@pytest.mark.timeout(3600)
def test_a_real_device(run_step, tmp_path):
    check_device(run_step, REAL_DEVICE, tmp_path)


@pytest.mark.system
def test_a_device_with_only_python_3_8_and_trtexec(run_step, sshd, tmp_path):
    standin = trtexec.install(tmp_path / "tensorrt's bin")
    device = sshd.device(tmp_path / "work dir", python=environment("3.8"), trtexec_path=standin.path)
    check_device(run_step, device, tmp_path)


@pytest.mark.system
def test_the_example_dag(airflow, sshd, tmp_path):
    standin = trtexec.install(tmp_path / "bin")
    airflow.env |= sshd.device(tmp_path / "orin", trtexec_path=standin.path).connection("orin")
    airflow.add_examples("tensorrt_jetson.py")
    data = str(models.images(tmp_path / "images.npz"))
    conf = {"calibration": data, "validation": data, "shapes": {"image": [8, 3, 8, 8]}}
    conf["model"] = str(models.classifier(tmp_path / "net.onnx"))
    run = airflow.test("tensorrt_jetson", "--conf", json.dumps(conf)).assert_green()
    assert run.xcom("check_int8")["accuracy"]["passed"]
    medians = [run.xcom(f"profile_{precision}")["latency_ms"]["median"] for precision in ("fp16", "int8")]
    assert medians == pytest.approx([1.35, 0.85], rel=0.01)
