"""The toy runtime on the controller."""

from airflow_edge_provider.records import Layer
from airflow_edge_provider.runtimes.base import Reading, Runtime, Setup, load_runtime


class Toy(Runtime):
    install_remedy = "on the device: python3 -m pip install onnx"

    def read_model(self, path):
        return load_runtime("onnxruntime").read_model(path)

    def set_up(self, artifact, options, device, shapes):
        self.installed(device)
        return Setup(args={}, settings={"target": "cpu"})

    def read_measurement(self, artifact, setup, subject, outcome):
        rows = subject["layers"]
        return Reading(layers=rows and [Layer(**row, compute_unit="TOY", ms=None) for row in rows])
