"""What the first release left in a store, on a device and in a triggerer carries on after an upgrade."""

import asyncio
import io
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from airflow_edge_provider.devices.local import LocalDevice, local_work_dir
from airflow_edge_provider.engine.runner import Journal, Saved, open_runner
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from airflow_edge_provider.steps.night.cells import CellsStep
from airflow_edge_provider.steps.optimize import OptimizeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from tests.standins import trtexec
from tests.standins.device_farm import device_farm  # noqa: F401
from tests.support.cells import QUICK, night

# Jobs here share their ids, and discarding a job ends every process that carries its id.
pytestmark = pytest.mark.xdist_group("released jobs")

HERE = Path(__file__).parent
RELEASE = "ddaba20545501537618dedbf82afe10bf2755480"
STEPS = {
    "Profile": ProfileStep,
    "Compare": CompareStep,
    "Invoke": InvokeStep,
    "Optimize": OptimizeStep,
    "Quantize": QuantizeStep,
    "Tensorrt": TensorrtStep,
    "Cells": CellsStep,
}
INT8 = {"calibration": "images.npz", "recipe": "static", "min_agreement": 0.5, "min_cosine": 0.9}
WHOLE = {
    "profile": lambda got: got.comparison.ratio > 0 and got.runs == 10 and got.slowest_layers,
    "compare": lambda got: got.ratio > 0 and got.candidate_ms > 0,
    "invoke": lambda got: got.accuracy.passed and got.accuracy.samples == 32,
    "optimize": lambda got: got.accuracy.passed and got.build["step"] == "optimize",
    "quantize": lambda got: got.precision == "int8" and got.verified,
    "cells": lambda got: got.cells[0].status == "ok" and got.cells[0].ratio > 0,
    "tensorrt-build": lambda got: (got.format, got.precision) == ("tensorrt", "fp16"),
    "tensorrt-profile": lambda got: got.runs == 10 and got.slowest_layers,
    "tensorrt-invoke": lambda got: got.accuracy.cosine > 0.99,
    "litert-profile": lambda got: got.runs == 10 and got.format == "tflite",
    "litert-invoke": lambda got: got.output_specs and got.format == "tflite",
}


class Remote(LocalDevice):
    remote = True


def saved_job(folder, name):
    kept = json.loads((folder / f"{name}.json").read_text().replace("<root>", str(folder)))
    journal = Journal()
    journal.attempt = 2
    journal.save(Saved.model_validate(kept["saved"]))
    return STEPS[kept["step"]].of(**kept["options"]), journal


@pytest.mark.parametrize("on_device", ["finished", "never started"])
@pytest.mark.parametrize("name", WHOLE)
def test_a_deferred_task_resumes_its_job(name, on_device, released, store, monkeypatch, caplog):

    if name.startswith("tensorrt"):
        trtexec.install(released / "bin")
        monkeypatch.setenv("PATH", f"{released / 'bin'}:{os.environ['PATH']}")
    if on_device == "finished":
        shutil.copytree(released / "jobs", local_work_dir() / "jobs")
    step, journal = saved_job(released, name)
    job_id = journal.load().job.id
    with caplog.at_level("INFO"), open_runner(step, store, Remote(), journal=journal) as runner:
        assert WHOLE[name](runner.run(resumed=True))
    assert (f"starting job {job_id}" in caplog.text) == (on_device == "never started")


def fire(released, name, **address):
    path, arguments = json.loads((released / "triggers.json").read_text())[name]
    if address:
        arguments["address"] |= address
    trigger = pkgutil.resolve_name(path)(**arguments)

    async def first_event():
        return (await anext(trigger.run())).payload

    return asyncio.run(first_event())


def test_a_stored_trigger_finds_its_job_over_ssh(released, board, monkeypatch):
    shutil.copytree(released / "jobs", board.work_dir / "jobs")
    for name, value in board.connection("pi").items():
        monkeypatch.setenv(name, value)
    event = fire(released, "connection")
    assert event["problem"] is None and event["log_offset"] > 8


def test_a_stored_trigger_asks_device_farm(released, device_farm):  # noqa: F811
    assert fire(released, "phone", project_arn=device_farm.project_arn)["problem"] is None
    assert device_farm.calls.total() > 0


def test_the_next_night_keeps_the_baselines(released, store, run_step):
    exported = run_step(ExportStep.of(model="net.onnx"))
    built = {"fp32": exported, "int8": run_step(QuantizeStep.of(model=exported.id, **INT8))}
    for variant, artifact in built.items():
        (cell,) = night(store, artifact, variant=variant, **INT8, **QUICK).cells
        assert cell.status == "ok" and not cell.pinned
        assert list((HERE / "release-1").glob(f"**/{cell.baseline_id}.json"))


def test_builds_come_from_the_releases_cache_and_a_retry_reattaches(
    tmp_path, store, run_step, monkeypatch, caplog
):
    """Keys cover this machine's tools and the store's place, so the release itself runs here."""
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=HERE.parents[1], capture_output=True, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(tmp_path / "release", filter="data")
    subprocess.run(
        [sys.executable, "-P", HERE / "write_as_release.py", tmp_path, "profile", "cells"],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "release")},
        check=True,
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGEBENCH_WORK_DIR", str(tmp_path / "work"))
    with caplog.at_level("INFO"):
        for name in ("profile", "cells"):
            step, journal = saved_job(tmp_path, name)
            assert WHOLE[name](run_step(step, Remote(), journal=journal))
    assert caplog.text.count("reattaching to job") == 2

    exported = run_step(ExportStep.of(model=str(tmp_path / "net.onnx")))
    quantized = run_step(QuantizeStep.of(model=exported.id, **INT8))
    optimized = run_step(OptimizeStep.of(model=exported.id, level="extended"))
    assert (exported.cached, quantized.cached, optimized.cached) == (True, True, True)
