"""Work that should not be done twice: what an unchanged night sends, and a TensorRT check."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import onnxruntime

from airflow_edge_provider.night.cells import CellsStep
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from airflow_edge_provider.store import Store
from benchmarks import models
from tests.standins import trtexec, trtexec_models
from tests.support.cells import QUICK, run_step
from tests.support.relay import Relay
from tests.support.sshd import Sshd

DEVICES, SAMPLES = 5, 64


def night(store, devices):
    """The steps that a fleet's tasks run for MobileNetV2, whose untrained weights need an open gate."""
    data = {use: str(models.photo_crops(use, 8)) for use in ("calibration", "validation")}
    data |= {"min_agreement": 0, "min_cosine": 0}
    fp32 = run_step(ExportStep.of(model=models.mobilenet_v2()), store)
    int8 = run_step(QuantizeStep.of(model=fp32, recipe="static", **data), store)
    cells = []
    for name, url in devices.items():
        for variant, model in (("fp32", fp32), ("int8", int8)):
            spec = {"model": "net", "device": name, "variant": variant, "options": QUICK | data}
            step = CellsStep.of(cells=[spec], models=[model], billed=True)
            cells += run_step(step, store, url).cells
    return run_step(NightStep.of(cells=cells), store)


def two_nights(folder):
    store, run = Store(str(folder / "store")), onnxruntime.InferenceSession.run
    with Sshd(folder / "sshd") as sshd, Relay(sshd.port) as relay:
        devices = {f"board{n}": sshd.device(folder / f"{n}", port=relay.port).url for n in range(DEVICES)}
        for title in ("A first night", "An unchanged night"):
            sent, logins = relay.bytes["up"], relay.connections
            with mock.patch.object(
                onnxruntime.InferenceSession, "run", autospec=True, side_effect=run
            ) as runs:
                record = night(store, devices)
            sent, logins = relay.bytes["up"] - sent, relay.connections - logins
            print(
                f"{title} of {len(record.cells)} cells, {record.status}: {sent / 1e6:.2f} MB sent "
                f"in {logins} logins; {runs.call_count} inferences on the worker"
            )


def tensorrt_check(folder):
    standin = trtexec.install(folder / "bin")
    os.environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    os.environ["EDGEBENCH_WORK_DIR"] = str(folder / "device")
    model = trtexec_models.classifier(folder / "net.onnx")
    data = trtexec_models.images(folder / "images.npz", SAMPLES)
    for largest in (1, 8, SAMPLES):
        batches = {"min": 1, "opt": 1, "max": largest}
        shapes = {"image": {end: [batch, *trtexec_models.SAMPLE] for end, batch in batches.items()}}
        before = len(standin.calls("--loadInputs"))
        engine = run_step(
            TensorrtStep.of(model=model, shapes=shapes, validation=data), Store(str(folder / "store"))
        )
        count = len(standin.calls("--loadInputs")) - before
        print(f"A check of {engine.accuracy.samples} samples, {largest} at once: {count} trtexec processes")


if __name__ == "__main__":
    for part in (two_nights, tensorrt_check):
        with tempfile.TemporaryDirectory() as name:
            part(Path(name))
