"""The user's samples stay behind Airflow's login, unless they are asked for."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Night
from airflow_edge_provider.report.mlflow_runs import log_nights
from tests.support import models
from tests.support.cells import QUICK, night
from tests.support.pages import client_of

SIGNS = ("patient-", "data:image/jpeg")


def signs_in(text):
    return tuple(sign for sign in SIGNS if sign in text)


@pytest.fixture
def options(store, cnn, tmp_path):
    """Of a cell that has a baseline, and photos to compare the next model on."""
    (tmp_path / "photos").mkdir()
    for index, colour in enumerate(np.random.default_rng(0).integers(0, 255, (40, 3)).tolist()):
        Image.new("RGB", (16, 16), tuple(colour)).save(tmp_path / "photos" / f"patient-{index}.png")
    options = QUICK | {"validation": str(tmp_path / "photos"), "preprocess": "imagenet"}
    night(store, cnn, **options)
    return options


@pytest.fixture
def changed(tmp_path):
    return models.cnn(tmp_path / "changed.onnx", seed=1)


def test_no_file_of_a_night_holds_samples_by_default(store, options, changed, cli):
    made, client = night(store, changed, **options), client_of(store.location)
    texts = [store.files.read(blob).decode() for blob in made.files.values()]
    for suffix in ("html", "md", "csv", "json", "xml"):
        texts.append(client.get(f"/records/{made.id}/report.{suffix}").text)
    texts.append(cli("report", "--format", "html").stdout)
    assert all(made.cells[0].model in text and not signs_in(text) for text in texts)
    assert "What changed most" in texts[0] and f"report {made.id} --samples" in texts[0]

    cell = {"model": "net", "device": "board", "variant": "fp32"}
    assert signs_in(client.get(f"/records/{made.id}/cell", params=cell).text) == SIGNS
    assert signs_in(cli("report", "--format", "html", "--samples").stdout) == SIGNS


@pytest.mark.xdist_group("mlflow")
def test_mlflow_gets_samples_only_when_asked_whatever_the_stored_report_holds(
    store, options, changed, run_step, mlflow
):
    made = run_step(NightStep.of(cells=night(store, changed, **options).cells, report_samples=True))
    assert signs_in(Path(made.report_uri).read_text()) == SIGNS
    for experiment, asked, expected in (("plain", {}, ()), ("asked", {"samples": True}, SIGNS)):
        log_nights(store, made, experiment, **asked)
        (run,) = (run for run in mlflow.runs(experiment) if "mlflow.parentRunId" not in run.data.tags)
        report = Path(mlflow.client.download_artifacts(run.info.run_id, "report.html"))
        assert signs_in(report.read_text()) == expected


def test_the_fleet_key_puts_samples_into_the_reports_of_run(store, options, changed, cli, tmp_path):
    fleet = {
        "report_samples": True,
        "models": {"net": {"source": str(changed), **options}},
        "devices": {"board": {"device": "local", "variants": ["fp32"]}},
    }
    (tmp_path / "fleet.yaml").write_text(json.dumps(fleet))
    stdout, stderr = cli.start("run", "fleet.yaml", "-o", "night.html", "--json").communicate()
    assert not signs_in(stdout + stderr)
    for path in (tmp_path / "night.html", Night(**json.loads(stdout)).report_uri):
        assert signs_in(Path(path).read_text()) == SIGNS
