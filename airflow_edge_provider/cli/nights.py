"""``run`` and ``demo``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from airflow_edge_provider.cli.describe import print_record
from airflow_edge_provider.cli.embedded.airflow_home import EmbeddedAirflow
from airflow_edge_provider.cli.flags import parse_pairs
from airflow_edge_provider.cli.output import print_line, working
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.errors import GateError
from airflow_edge_provider.fleet.config import load_fleet
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.settings import open_store

NameOption = Annotated[str | None, typer.Option("--name", help="A name for the night's record.")]
TagOption = Annotated[
    list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="A tag for every record.")
]


def run(
    fleet_file: Annotated[Path, typer.Argument(metavar="FLEET.yaml", help="The fleet file.")],
    name: NameOption = None,
    tag: TagOption = None,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run one night through real Airflow, on a private SQLite database. Exits with 1 if the gate fails.

    Devices are local, ssh:// URLs, or connections in AIRFLOW_CONN_* variables.
    """
    file = load_fleet(fleet_file).file
    opened = open_store(store or file.store, project or file.project)
    with scratch_folder() as home, working():
        night = EmbeddedAirflow(home).night(fleet_file.absolute(), opened, parse_pairs(tag), name)
    print_record(night, as_json)
    if night.status == "failed":
        raise typer.Exit(1)


def demo(
    name: NameOption = None,
    tag: TagOption = None,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run two nights on this machine, through real Airflow, in the project "demo".

    Two small classifiers run in FP32 and INT8. For the second night one of them gains a layer.
    """
    from airflow_edge_provider.cli.demo import train_convnet, write_demo

    opened, tags = open_store(store, project or "demo"), parse_pairs(tag)
    with scratch_folder() as folder:
        airflow = EmbeddedAirflow(folder / "airflow")
        print_line("Night 1: two digit classifiers, in FP32 and INT8.", "bold", stderr=as_json)
        with working():
            fleet_file = write_demo(folder)
            first = airflow.night(fleet_file, opened, tags, name)
        if not as_json:
            print_record(first, as_json)
        print_line(
            "\nNight 2: convnet has gained a layer, so this night should fail.", "bold", stderr=as_json
        )
        with working():
            train_convnet(folder, ["conv1", "conv2", "conv3", "extra_conv"])
            second = airflow.night(fleet_file, opened, tags, name)
    print_record(second, as_json)
    if any(cell.status not in ("ok", "rejected") for cell in [*first.cells, *second.cells]):
        raise GateError(
            "some of the demo's cells did not run", "see their causes above, and try `edgebench doctor`"
        )
