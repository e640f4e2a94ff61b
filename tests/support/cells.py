"""Nights without Airflow: the steps that a fleet's tasks run, called in order."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pytest

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import open_runner
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import EdgebenchError
from airflow_edge_provider.night.cells import CellsStep
from airflow_edge_provider.night.evidence import NO_BASELINE
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Cell, Night, new_id
from airflow_edge_provider.steps.artifacts import resolve

QUICK = {"runs": 10, "processes": 1, "settle_s": 0, "layers": False, "threads": 1}


def run_step(step, store, device="local", labels=None):
    device = open_device(device, allow_secrets=True) if isinstance(device, str) else device
    with open_runner(step, store, device, labels) as runner:
        return runner.run()


def failure_of(step, store):
    """Of a step that fails. It is stored, as a command or a task would store it."""
    with open_runner(step, store, open_device("local")) as runner:
        with pytest.raises(EdgebenchError) as raised:
            runner.run()
        return runner.record_failure(raised.value)


def artifact_of(store, path):
    with tempfile.TemporaryDirectory() as scratch:
        work = Workspace(store, Path(scratch))
        artifact = resolve(work, str(path))
        work.commit()
    return artifact


def night(
    store,
    model,
    *,
    device="local",
    name="board",
    variant="fp32",
    budget=None,
    severity=None,
    labels=None,
    data=None,
    **options,
):
    """A night of one cell, net on board. ``model`` is a path or an artifact.

    ``labels`` are the records'; ``data`` holds further options, such as the labels of pictures.
    """
    options |= data or {}
    options = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
    spec = {"model": "net", "device": name, "variant": variant, "budget": budget or {}, "options": options}
    cells = run_step(CellsStep.of(cells=[spec], models=[model]), store, device, labels).cells
    return run_step(NightStep.of(cells=cells, severity=severity or {}), store, labels=labels)


def cell(model="net", device="board", variant="fp32", status="ok", **fields):
    fields = {"speed_evidence": NO_BASELINE, "accuracy_evidence": NO_BASELINE} | fields
    return Cell(model=model, device=device, variant=variant, status=status, **fields)


def night_record(store, cells, at=None):
    """A night that nothing measured."""
    at = at or datetime.now(UTC)
    fields = {"project": store.project, "created_at": at, "status": "passed", "report_uri": ""}
    return Night(id=new_id("night", at), cells=cells, **fields)


def kinds(cell, severity=None):
    return [each.kind for each in cell.findings if each.kind != "note" and severity in (None, each.severity)]
