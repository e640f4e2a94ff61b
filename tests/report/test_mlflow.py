"""Models from MLflow's registry and nights as its runs, against a real server."""

import shutil
import socket
from pathlib import Path

import pytest

from airflow_edge_provider.agent.blobs import file_hash
from airflow_edge_provider.engine.runner import Journal
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, StoreError
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.report.mlflow_runs import log_night, log_nights
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.store.mlflow_queue import MlflowQueue
from airflow_edge_provider.store.sources import download
from tests.standins.tflite_models import write_tflite
from tests.support import models
from tests.support.nights import Nights, keys

pytestmark = pytest.mark.xdist_group("mlflow")

CELLS = keys(1, 2)


@pytest.fixture
def dead_server(monkeypatch):
    """A port of our own that refuses connections."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://user:hunter2@127.0.0.1:{held.getsockname()[1]}"


def test_an_alias_is_followed_and_its_version_recorded(mlflow, run_step, tmp_path):
    source = "models:/net.v2@champion"
    for seed in (1, 2):
        path = models.cnn(tmp_path / "model.onnx", seed=seed)
        version = mlflow.register("net.v2", "champion", {"model.onnx": path})
        artifact = run_step(ExportStep.of(model=source))
        assert (artifact.model, artifact.sha256, artifact.tags) == (
            "net.v2",
            file_hash(path),
            {source: version},
        )
    assert run_step(ExportStep.of(model="models:/net.v2/1")).sha256 != artifact.sha256


def test_latest_a_stage_and_a_models_id_are_sources(mlflow, run_step, store, tmp_path):
    paths = [models.cnn(tmp_path / f"{seed}.onnx", seed=seed) for seed in range(3)]
    for path in paths[:2]:
        mlflow.register("staged", "a", {"model.onnx": path})
    with pytest.warns(FutureWarning):
        mlflow.client.transition_model_version_stage("staged", "1", "Production")
    for source, version in {"models:/staged/latest": 2, "models:/staged/Production": 1}.items():
        artifact = run_step(ExportStep.of(model=source))
        assert (artifact.model, artifact.sha256) == ("staged", file_hash(paths[version - 1]))
        assert artifact.tags == {source: str(version)}
    with pytest.raises(InputError, match="matches no version"):
        run_step(ExportStep.of(model="models:/staged/Staging"))

    logged = mlflow.client.create_logged_model(mlflow.client.create_experiment("logged"), name="detector")
    mlflow.client.log_model_artifact(logged.model_id, str(paths[2]))
    artifact = run_step(ExportStep.of(model=logged.model_uri))
    assert (artifact.model, artifact.sha256) == ("detector", file_hash(paths[2]))


def test_the_version_is_recorded_by_the_worker_that_collects_the_job(mlflow, leave_job, run_step, board, cnn):
    version = mlflow.register("net", "a", {"model.onnx": cnn})
    step, journal = ProfileStep.of(model="models:/net@a", runs=3, processes=1, settle_s=0), Journal()
    with board.busy():
        leave_job(step, board, journal)
    mlflow.register("net", "a", {"model.onnx": cnn})
    assert run_step(step, board, journal=journal).tags == {"models:/net@a": version}


def test_a_registered_model_runs_directly_with_its_external_weights(mlflow, run_step, tmp_path, images):
    path = models.cnn(tmp_path / "model.onnx", external=True)
    mlflow.register("big", "a", {"data/model.onnx": path, "data/model.onnx.data": f"{path}.data"})
    invocation = run_step(InvokeStep.of(model="models:/big@a", inputs=images, reference=path))
    assert (invocation.model, invocation.accuracy.passed) == ("big", True)


def test_a_registered_model_has_the_format_of_its_file(mlflow, store, tmp_path):
    write_tflite(tmp_path / "small.tflite")
    mlflow.register("lite", "a", {"small.tflite": tmp_path / "small.tflite"})
    assert resolve(Workspace(store, tmp_path), "models:/lite@a").format == "tflite"


def test_a_saved_model_is_its_folder(mlflow, cnn, tmp_path):
    mlflow.register("tf", "a", {"tf2model/saved_model.pb": cnn})
    assert download("models:/tf@a", tmp_path / "into", {}) == tmp_path / "into" / "tf2model"


@pytest.mark.parametrize(
    ("source", "files", "says"),
    [
        ("models:/absent@a", [], "absent"),
        ("models:/absent/latest", [], "absent"),
        ("models:/m-0123abcd", [], "m-0123abcd"),
        ("models:/plain", [], "models:/name@alias"),
        ("models:/one@other", ["model.onnx"], "alias other"),
        ("models:/pickled@a", ["model.pkl"], "pickles are never loaded"),
        ("models:/two@a", ["a.onnx", "b.onnx"], "several models .found: a.onnx, b.onnx"),
    ],
)
def test_a_source_that_is_no_model_is_bad_input(mlflow, run_step, cnn, source, files, says):
    if files:
        mlflow.register(source.removeprefix("models:/").partition("@")[0], "a", dict.fromkeys(files, cnn))
    with pytest.raises(InputError, match=says):
        run_step(ExportStep.of(model=source))


def test_without_a_server_named_no_database_is_made(mlflow, monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(InputError, match="set MLFLOW_TRACKING_URI"):
        download("models:/net@a", tmp_path, {})
    assert [path.name for path in tmp_path.iterdir()] == ["local-work"]


def test_a_night_is_a_run_with_its_report_and_a_run_for_each_cell(mlflow, store, run_step, cli):
    made = Nights(store).add(CELLS, {CELLS[0]: "slower", CELLS[3]: "offline"})
    night = run_step(NightStep.of(cells=made.cells), tags={"odd key!": "x"})
    cli("report", "--mlflow-experiment", "whole")
    parent_id = log_night(store, night, "whole")

    runs = {run.info.run_name: run for run in mlflow.runs("whole")}
    assert len(mlflow.runs("whole")) == 1 + len(CELLS)
    parent = mlflow.client.get_run(parent_id)
    assert (parent.info.status, parent.data.params["project"]) == ("FAILED", "default")
    assert parent.data.metrics == {"passed": 0, "cells": 4, "cells_with_errors": 2, "cells_with_warnings": 0}
    report = mlflow.client.download_artifacts(parent_id, "report.html")
    assert night.id in Path(report).read_text() and night.cells[0].label in Path(report).read_text()
    assert len(mlflow.client.list_artifacts(parent_id)) == len(night.files)
    for cell in night.cells:
        data = runs[cell.label].data
        assert (data.params["model"], data.params["device"], data.params["variant"]) == cell.key
        assert (data.metrics.get("median_ms"), data.metrics.get("ratio")) == (cell.median_ms, cell.ratio)
        assert (data.tags["mlflow.parentRunId"], data.tags["edgebench.status"]) == (parent_id, cell.status)
    assert runs[night.cells[0].label].data.params["threads"] == "4"
    outcomes = [runs[night.cells[index].label].data.tags["edgebench.outcome"] for index in (0, 3)]
    assert outcomes == [night.cells[0].verdict, "offline"]


def test_nights_that_a_dead_server_missed_follow_with_the_next(mlflow, store, dead_server, monkeypatch):
    nights = [Nights(store).add(CELLS[:1], days_ago=days_ago) for days_ago in (2, 1, 0)]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", dead_server)
    for night in nights[:2]:
        with pytest.raises(StoreError, match="is up") as raised:
            log_nights(store, night, "outage")
        assert "hunter2" not in str(raised.value)
    shutil.rmtree(Path(store.location, store.key, "cache"), ignore_errors=True)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.uri)
    log_nights(store, nights[2], "outage")
    logged = sorted(run.data.tags["edgebench.night"] for run in mlflow.runs("outage"))
    assert logged == [night.id for night in nights for _ in ("the night", "its cell")]


def test_the_queue_that_the_first_release_left_in_the_cache_is_taken_over(store):
    missed, tonight = (Nights(store).add(CELLS[:1], days_ago=days_ago).id for days_ago in (1, 0))
    store.remember("ab91fae395953e184d2d8f00c4b72da16e08ae9ffe56e50fb8bba43941067115", {"nights": [missed]})
    queue = MlflowQueue(store, "outage", "fleet")
    queue.add(tonight)
    assert queue.night_ids() == [tonight, missed]
    queue.remove(missed)
    assert queue.night_ids() == [tonight]
    assert MlflowQueue(store, "other", "fleet").night_ids() == []


def test_a_night_that_broke_off_is_logged_whole_and_once(mlflow, store, monkeypatch):
    night = Nights(store).add(CELLS)

    def drop(*_):
        raise ConnectionError("reset")

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr("mlflow.MlflowClient.set_tag", drop)
        log_night(store, night, "broken")
    broken = {run.info.run_id for run in mlflow.runs("broken")}
    log_night(store, night, "broken")
    mended = {run.info.run_id for run in mlflow.runs("broken")}
    assert (len(broken), len(mended), broken & mended) == (5, 5, set())
