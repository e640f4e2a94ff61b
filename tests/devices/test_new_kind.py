"""A kind of device needs its entry in the table, and no other edit."""

import json

import pytest
import typer
import yaml
from typer.testing import CliRunner

from airflow_edge_provider.cli.steps import command_for
from airflow_edge_provider.devices.address import KINDS
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from tests.standins.toy_device import TOYS
from tests.support import models
from tests.support.airflow_home import REPO
from tests.support.cells import QUICK

DAG_FILE = """
from airflow_edge_provider.devices.address import KINDS
from airflow_edge_provider.fleet import fleet_dag  # an Airflow DAG
from tests.standins.toy_device import TOYS

KINDS.update(TOYS)
dag = fleet_dag("fleet.yaml")
"""


def command(step, *arguments):
    app = typer.Typer()
    app.command()(command_for(step))
    quick = ["--runs", 10, "--processes", 2, "--settle-s", 0, "--no-layers", "--json"]
    done = CliRunner().invoke(app, list(map(str, [*arguments, *quick])), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_commands_profile_and_compare_on_a_toy(cnn, tmp_path, monkeypatch):
    for name, toy in TOYS.items():
        monkeypatch.setitem(KINDS, name, toy)
    profile = command(ProfileStep, cnn, "--device", f"toy://{tmp_path}/top")
    assert profile["device"]["name"] == "top" and profile["latency_ms"]["median"] > 0
    deeper = models.cnn(tmp_path / "deeper.onnx", layers=3)
    comparison = command(CompareStep, cnn, deeper, "--rented", "kite", "--cupboard", tmp_path)
    assert comparison["device"]["name"] == "kite" and comparison["ratio"] > 0
    assert (tmp_path / "top" / "jobs").is_dir() and (tmp_path / "kite" / "jobs").is_dir()


@pytest.mark.system
def test_a_fleet_night_runs_on_toys_by_their_abilities(airflow, cnn, tmp_path):
    fleet = {
        "project": "toys",
        "retries": 0,
        "defaults": QUICK,
        "models": {"a": {"source": str(cnn)}, "b": {"source": str(cnn)}},
        "devices": {
            "top": {"device": f"toy://{tmp_path}/top", "variants": ["fp32"], "models": ["a"]},
            "kite": {"rented": "kite", "cupboard": str(tmp_path), "variants": ["fp32"]},
        },
    }
    (airflow.dags / "fleet.yaml").write_text(yaml.safe_dump(fleet))
    airflow.add_dag(DAG_FILE)
    airflow.env["PYTHONPATH"] = str(REPO)
    run = airflow.test("edgebench_toys").assert_green()
    assert run.states.keys() == {"a.export", "b.export", "a.fp32_on_top", "rented_kite", "report", "gate"}
    cells = {(cell["model"], cell["device"]): cell["status"] for cell in run.xcom("gate")["cells"]}
    assert cells == {("a", "top"): "ok", ("a", "kite"): "ok", ("b", "kite"): "ok"}
    assert "DEFERRED" in run.output.upper()
