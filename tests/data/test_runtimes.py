"""A folder of images through the builds and checks of TensorRT and LiteRT."""

import os

import pytest

from airflow_edge_provider.data.readers import request
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from airflow_edge_provider.steps.tflite.step import TfliteStep
from tests.standins import trtexec

LIMITS = {"min_agreement": 0.5, "max_accuracy_drop": 0.5}


@pytest.fixture
def check_build(run_step, cnn, pictures, monkeypatch):
    monkeypatch.setattr(request, "CALIBRATION_SAMPLES", 32)
    folder = pictures(*(f"{n}.png" for n in range(40)))

    def check(step, **options):
        options |= {"model": cnn, "precision": "int8", "calibration": folder, **LIMITS}
        built = run_step(step.of(**options, preprocess="imagenet"))
        assert built.verified
        assert built.accuracy.samples == len(built.details["held_out"])
        assert max(built.details["held_out"]) < 32
        assert built.build["options"]["preprocess"] == "imagenet"
        assert run_step(step.of(**options, preprocess="imagenet")).cached
        assert not run_step(step.of(**options, preprocess="yolo")).cached
        invoke = InvokeStep.of(model=built, reference=cnn, inputs=folder, preprocess="imagenet", **LIMITS)
        accuracy = run_step(invoke).accuracy
        assert accuracy.samples == 40
        assert accuracy.cosine > 0.99

    return check


def test_tensorrt(check_build, tmp_path, monkeypatch):
    trtexec.install(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("EDGEBENCH_WORK_DIR", str(tmp_path / "device"))
    check_build(TensorrtStep, shapes={"image": [8, 3, 16, 16]})


@pytest.mark.system
def test_litert(check_build):
    check_build(TfliteStep)
