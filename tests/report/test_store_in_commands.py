"""The commands that a night offers name its store, since they are pasted into another shell."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from airflow_edge_provider.cli.main import app
from airflow_edge_provider.errors import GateError
from airflow_edge_provider.night.step import GateStep, NightStep
from airflow_edge_provider.report.links import ServerLinks
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines
from tests.support.cells import run_step
from tests.support.nights import Nights, keys
from tests.support.pages import Page, client_of

CELLS = keys(1, 1)[:1]


def test_every_place_offers_a_command_that_works_for_a_fleets_own_store(tmp_path):
    own = Store(str(tmp_path / "the team's store"))
    (cell,) = Nights(own).add(CELLS, dict.fromkeys(CELLS, "slower")).cells
    red = run_step(NightStep.of(cells=[cell.model_copy(update={"p_slower": 0.001})]), own)
    command = f"edgebench promote {cell.artifact_id} --store {shlex.quote(own.location)}"

    assert red.summary.endswith(command)
    with pytest.raises(GateError, match=re.escape(command)):
        run_step(GateStep.of(night=red), own)
    assert command in own.files.read(red.files["markdown"]).decode()
    assert command in CliRunner().invoke(app, ["report", red.id, "--store", own.location]).stdout
    client, links = client_of(own.location), ServerLinks("")
    for address in (links.record(red.id), links.cell(red.id, cell)):
        assert command in Page(client.get(address)).text

    assert CliRunner().invoke(app, shlex.split(command)[1:]).exit_code == 0
    assert Baselines(own).of(cell).artifact_id == cell.artifact_id


def test_the_usual_store_is_named_too_and_a_urls_password_never_is(store):
    assert store_flag(store) == f" --store {store.location}"
    assert store_flag(Store("memory://me:secret@bucket/nights")) == " --store memory://bucket/nights"
