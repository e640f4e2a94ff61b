"""Write a store, jobs in flight and triggers' payloads. It runs on the first release's code, not on this one.

``release-1/`` is its output, and is never written again. Usage: write_as_release.py FOLDER [JOB ...]
"""

import json
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from airflow_edge_provider.steps.runner import Journal, open_runner

from airflow_edge_provider.devices.local import LocalDevice
from airflow_edge_provider.errors import DeviceOfflineError
from airflow_edge_provider.steps.builds import step_class
from airflow_edge_provider.store import Store
from tests.standins import trtexec
from tests.standins.tflite_models import write_tflite
from tests.support import models
from tests.support.cells import QUICK, artifact_of, night, run_step

root, wanted = Path(sys.argv[1]).absolute(), sys.argv[2:]
os.chdir(root)
os.environ.update(EDGEBENCH_WORK_DIR=str(root / "work"), PATH=f"{root / 'bin'}:{os.environ['PATH']}")
store = Store(str(root / "store"))
STEPS = {
    "Export": "export:ExportStep",
    "Profile": "profile:ProfileStep",
    "Compare": "profile:CompareStep",
    "Invoke": "invoke:InvokeStep",
    "Optimize": "optimize:OptimizeStep",
    "Quantize": "quantize:QuantizeStep",
    "Tensorrt": "compile_tensorrt:TensorrtStep",
    "Cells": "cells:CellsStep",
}


class Unreachable(LocalDevice):
    """Runs a job to its end, and is then out of reach."""

    remote = True

    async def fetch(self, job_id, folder):
        raise DeviceOfflineError("the link is down")


def build(name, **options):
    return run_step(step_class(STEPS[name]).of(**options), store)


def leave_in_flight(name, step, options):
    journal = Journal()
    journal.durable = True
    with (
        open_runner(step_class(STEPS[step]).of(**options), store, Unreachable(), journal=journal) as runner,
        suppress(DeviceOfflineError),
    ):
        runner.run()
    saved = journal.load().to_dict()
    time.sleep(0.2)
    shutil.copytree(root / "work" / "jobs" / saved["job"]["id"], root / "jobs" / saved["job"]["id"])
    kept = json.dumps({"step": step, "options": options, "saved": saved}, indent=1)
    (root / f"{name}.json").write_text(kept.replace(str(root), "<root>") + "\n")
    return saved["job"]["id"]


models.images(root / "images.npz", size=8)
int8 = {"calibration": "images.npz", "recipe": "static", "min_agreement": 0.5, "min_cosine": 0.9}
first = build("Export", model=str(models.cnn(root / "net.onnx", size=8)))
for variant, artifact in {"fp32": first, "int8": build("Quantize", model=first.id, **int8)}.items():
    night(store, artifact, variant=variant, **int8, **QUICK)
build("Optimize", model=first.id, level="extended")
second = artifact_of(store, models.cnn(root / "next.onnx", size=8, seed=1))

timing = QUICK | {"layers": True}
cell = {
    "model": "net",
    "device": "board",
    "variant": "fp32",
    "options": timing | {"validation": "images.npz"},
}
jobs = {
    "profile": ("Profile", {"model": second.id, "baseline": first.id, **timing}),
    "compare": ("Compare", {"candidate": second.id, "baseline": first.id, **QUICK}),
    "invoke": ("Invoke", {"model": first.id, "reference": first.id, "inputs": "images.npz"}),
    "optimize": ("Optimize", {"model": first.id, "level": "all"}),
    "quantize": ("Quantize", {"model": second.id, **int8}),
    "cells": ("Cells", {"cells": [cell], "models": [second.id]}),
}
if not wanted:
    from airflow_edge_provider.devices.device_farm.phone import Phone
    from airflow_edge_provider.triggers.job import JobTrigger

    trtexec.install(root / "bin")
    shapes = {"image": [1, 3, 8, 8]}
    engine = build("Tensorrt", model=first.id, shapes=shapes)
    tflite = artifact_of(store, write_tflite(root / "net.tflite"))
    jobs |= {
        "tensorrt-build": ("Tensorrt", {"model": second.id, "shapes": shapes}),
        "tensorrt-profile": ("Profile", {"model": engine.id, "runs": 10, "processes": 1, "settle_s": 0}),
        "tensorrt-invoke": ("Invoke", {"model": engine.id, "reference": first.id}),
        "litert-profile": ("Profile", {"model": tflite.id, **timing}),
        "litert-invoke": ("Invoke", {"model": tflite.id}),
    }
ids = {name: leave_in_flight(name, *jobs[name]) for name in wanted or jobs}
if not wanted:
    phone = Phone(
        phone="Samsung Galaxy S24", project_arn="arn:aws:devicefarm:us-west-2:123456789012:project:p"
    )
    addresses = {"connection": "pi", "phone": phone.model_dump()}
    payloads = {
        name: JobTrigger(address=address, job_id=ids["profile"], log_offset=8).serialize()
        for name, address in addresses.items()
    }
    (root / "triggers.json").write_text(json.dumps(payloads, indent=1) + "\n")
    for name in ("work", "bin", "store/projects/default/index"):
        shutil.rmtree(root / name)
