import os

import pytest

from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from tests.standins import trtexec, trtexec_models

RANGE = {"image": {"min": [1, 3, 8, 8], "opt": [2, 3, 8, 8], "max": [8, 3, 8, 8]}}


class Jetson:
    """The local device, with a stand-in trtexec on its PATH."""

    def __init__(self, folder, store, run):
        self.folder = folder
        self.trtexec = trtexec.install(folder / "bin")
        self.store = store
        self.run = run
        self.model = trtexec_models.classifier(folder / "net.onnx")
        self.data = trtexec_models.images(folder / "images.npz")

    def compile(self, **options):
        return self.run(TensorrtStep.of(**{"model": self.model, "shapes": RANGE, **options}))

    def profile(self, model, **options):
        return self.run(ProfileStep.of(**{"model": model, "processes": 1, "settle_s": 0, **options}))

    @property
    def builds(self):
        return self.trtexec.calls("--onnx")


@pytest.fixture
def jetson(tmp_path, monkeypatch, store, run_step, warm_work_dir):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("EDGEBENCH_WORK_DIR", str(warm_work_dir(tmp_path / "device")))
    return Jetson(tmp_path, store, run_step)
