"""A password or a signature in a URL serves its download, and is kept or shown nowhere."""

import base64
import logging
import os
import pkgutil
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import Journal, open_runner
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import EdgebenchError
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.builds import rebuild_step
from airflow_edge_provider.store import Store
from tests.standins import trtexec, trtexec_models
from tests.standins.device_farm import device_farm  # noqa: F401
from tests.standins.tflite_models import write_tflite
from tests.support.cells import QUICK

SECRET = "hunter2"
# Each step, with its arguments that take a URL.
STEPS = {
    "steps.export.step:ExportStep": ["model", "inputs"],
    "steps.optimize:OptimizeStep": ["model", "inputs"],
    "steps.quantize.step:QuantizeStep": ["model", "calibration", "validation"],
    "steps.measure.invoke:InvokeStep": ["model", "inputs", "reference"],
    "steps.measure.profile:ProfileStep": ["model", "baseline", "inputs"],
    "steps.measure.profile:CompareStep": ["baseline", "candidate", "inputs"],
    "night.promote:PromoteStep": ["model"],
}
COMPILERS = {
    "steps.tflite.step:TfliteStep": ["model", "calibration", "validation"],
    "steps.tensorrt.step:TensorrtStep": ["model", "calibration", "validation"],
}
DATA = ("inputs", "calibration", "validation")


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        login = base64.b64encode(f"me:{SECRET}".encode()).decode()
        if self.headers["Authorization"] == f"Basic {login}" and f"sig={SECRET}" in self.path:
            return super().send_head()
        return self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def url(tmp_path, cnn, images):
    """``url(name)``: a file of the test's folder, behind a password and a signature."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield (
            lambda name, signature=SECRET: (
                f"http://me:{SECRET}@127.0.0.1:{server.server_port}/{name}?sig={signature}"
            )
        )
        server.shutdown()


def step_class(name):
    return pkgutil.resolve_name(f"airflow_edge_provider.{name}")


class KeepingJournal(Journal):
    kept = ""

    def save(self, saved):
        self.kept += saved.model_dump_json() if saved else ""
        super().save(saved)


@pytest.fixture
def run(store, caplog):
    """A step's record or failure, once nothing that it kept or showed is found to hold the secret."""
    caplog.set_level(logging.INFO)

    def run(step, device=None):
        journal, shown = KeepingJournal(), ""
        with open_runner(step, store, device or open_device("local"), journal=journal) as runner:
            try:
                record = runner.run()
            except EdgebenchError as error:
                record, shown = runner.record_failure(error), str(error)
        assert SECRET not in record.model_dump_json() + shown + journal.kept + caplog.text
        files = [path for path in Path(store.location).rglob("*") if path.is_file()]
        assert [path for path in files if SECRET.encode() in bytes(path) + path.read_bytes()] == []
        return record

    return run


def step_of(name, url, arguments, **changed):
    kind = step_class(name)
    options = {key: url("images.npz" if key in DATA else "cnn.onnx") for key in arguments}
    quick = {key: value for key, value in QUICK.items() if key in kind.model_fields}
    quick |= {"processes": 2, "compare_budget_s": 1} if "processes" in quick else {}
    return kind.of(**quick | options | changed)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_that_works_keeps_no_secret(name, url, run):
    assert run(step_of(name, url, STEPS[name])).kind != "failure"


@pytest.fixture
def jetson(tmp_path, monkeypatch):
    trtexec.install(tmp_path / "bin").configure(version="8.6.2")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("scales", ["calibration", "calibration_cache"])
def test_an_engine_keeps_no_secret(scales, url, run, jetson, tmp_path):
    model = trtexec_models.classifier(tmp_path / "net.onnx")
    np.savez(tmp_path / "few.npz", image=np.load(trtexec_models.images(tmp_path / "small.npz"))["image"][:1])
    trtexec_models.calibration_cache(tmp_path / "scales.cache", model)
    (tmp_path / "plugin.so").write_text("Fancy")
    step = step_class("steps.tensorrt.step:TensorrtStep").of(
        model=url("net.onnx"),
        precision="int8",
        shapes={"image": [1, 3, 8, 8]},
        plugins=[url("plugin.so")],
        validation=url("few.npz"),
        **{scales: url("small.npz" if scales == "calibration" else "scales.cache")},
    )
    assert run(step).kind == "artifact"


@pytest.mark.parametrize(
    ("name", "argument"), [(name, key) for name, keys in (STEPS | COMPILERS).items() for key in keys]
)
def test_a_step_that_fails_on_a_url_shows_no_secret(name, argument, url, run, jetson, tmp_path):
    options = {"precision": "int8", "shapes": {"image": [1, 3, 16, 16]}} if name in COMPILERS else {}
    suffix = ".npz" if argument in DATA else ".onnx"
    (tmp_path / f"empty{suffix}").touch()
    (tmp_path / f"garbage{suffix}").write_text("garbage")
    wrong = [url(f"{stem}{suffix}") for stem in ("empty", "garbage", "missing")]
    for source in [*wrong, url(f"empty{suffix}", f"old-{SECRET}"), f"odd{url(f'empty{suffix}')}"]:
        failure = run(step_of(name, url, (STEPS | COMPILERS)[name], **options, **{argument: source}))
        assert re.search("empty|garbage|missing|oddhttp|model", failure.cause), failure.cause


@pytest.mark.parametrize("name", [name for name in STEPS if "custom_ops" in step_class(name).model_fields])
def test_a_library_of_custom_operators_shows_no_secret(name, url, run, tmp_path):
    (tmp_path / "garbage.so").write_text("garbage")
    for library in ("garbage.so", "missing.so"):
        assert library in run(step_of(name, url, STEPS[name], custom_ops=[url(library)])).model_dump_json()


def test_a_new_signature_finds_the_cached_build_and_serves_a_rebuild(url, run):
    name = "steps.quantize.step:QuantizeStep"
    first = run(step_of(name, url, ["model", "calibration"]))
    renewed = url("images.npz", f"{SECRET}-renewed")
    assert run(step_of(name, url, ["model"], calibration=renewed)).cached
    assert run(rebuild_step(first, {"calibration": renewed})).sha256 == first.sha256


def test_a_model_behind_a_query_has_the_format_of_its_file(url, store, tmp_path):
    write_tflite(tmp_path / "small.tflite")
    artifact = resolve(Workspace(store, tmp_path), url("small.tflite"))
    assert (artifact.model, artifact.format) == ("small", "tflite")
    (tmp_path / "small.engine").write_bytes(b"ftrt")
    assert resolve(Workspace(store, tmp_path), url("small.engine")).format == "tensorrt"


def test_a_phone_keeps_no_secret(url, run, device_farm, tmp_path):  # noqa: F811
    shutil.copy(device_farm.benchmark_model, tmp_path / "benchmark_model")
    (tmp_path / "library.so").write_text("synthetic")
    write_tflite(tmp_path / "small.tflite")
    step = step_class("steps.measure.profile:ProfileStep").of(model=url("small.tflite"), processes=1)
    for program, kind in {
        "library.so": "failure",
        "missing": "failure",
        "benchmark_model": "profile",
    }.items():
        phone = open_device(
            {"phone": "Samsung Galaxy S24", "project_arn": device_farm.project_arn}
            | {"benchmark_model": url(program), "libraries": [url("library.so")]}
        )
        assert run(step, phone).kind == kind


def test_a_login_in_the_stores_url_stays_out_of_records(run_step, cnn, tmp_path):
    store = Store(f"memory://me:{SECRET}@host/{tmp_path.name}")
    export = step_class("steps.export.step:ExportStep")
    artifact = run_step(export.of(model=cnn), store=store)
    assert SECRET not in artifact.model_dump_json()
    assert run_step(export.of(model=artifact.uri), store=store).sha256 == artifact.sha256
