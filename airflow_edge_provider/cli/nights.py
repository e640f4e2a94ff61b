"""``run`` and ``demo``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from airflow_edge_provider.cli.describe import print_record
from airflow_edge_provider.cli.embedded.airflow_home import EmbeddedAirflow, Request
from airflow_edge_provider.cli.flags import parse_pairs
from airflow_edge_provider.cli.output import print_line, working
from airflow_edge_provider.cli.report import format_of, write_report
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.errors import GateError, InputError
from airflow_edge_provider.fleet.config import load_fleet
from airflow_edge_provider.fleet.selection import select
from airflow_edge_provider.report.pages import render_as
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.settings import open_store

NameOption = Annotated[str | None, typer.Option("--name", help="A name for the night's record.")]
TagOption = Annotated[
    list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="A tag for every record.")
]


def run(
    fleet_file: Annotated[Path, typer.Argument(metavar="FLEET.yaml", help="The fleet file.")],
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Judge a change against the baselines. It pins nothing, and enters no history."
        ),
    ] = False,
    models: Annotated[
        list[str] | None, typer.Option("--models", "--model", help="Check only these models.")
    ] = None,
    devices: Annotated[
        list[str] | None,
        typer.Option("--devices", "--device", help="Check only on these devices of the fleet file."),
    ] = None,
    commit: Annotated[
        str | None, typer.Option(help="The models' commit. Default: that of each model's repository.")
    ] = None,
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "--output", "-o", help="Also write the night as .md, .xml (JUnit), .html, .csv or .json."
        ),
    ] = None,
    name: NameOption = None,
    tag: TagOption = None,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run one night through real Airflow, on a private SQLite database. Exits with 1 if the gate fails.

    Devices are local, ssh:// URLs, or connections in AIRFLOW_CONN_* variables.
    """
    models, devices = models or [], devices or []
    file = select(load_fleet(fleet_file), check=check, models=models, devices=devices).file
    outputs = {path: format_of(path) for path in output or ()}
    for path in outputs:
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: its folder does not exist", "choose another --output")
    request = Request(
        path=fleet_file.absolute(),
        name=name,
        tags=parse_pairs(tag),
        commit=commit,
        check=check,
        models=models,
        devices=devices,
    )
    opened = open_store(store or file.store, project or file.project)
    with scratch_folder() as home, working():
        night = EmbeddedAirflow(home).night(request, opened)
    print_record(night, as_json)
    for path, format in outputs.items():
        write_report(path, render_as(opened, night, format, samples=file.report_samples), night)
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
            request = Request(path=write_demo(folder), name=name, tags=tags)
            first = airflow.night(request, opened)
        if not as_json:
            print_record(first, as_json)
        print_line(
            "\nNight 2: convnet has gained a layer, so this night should fail.", "bold", stderr=as_json
        )
        with working():
            train_convnet(folder, ["conv1", "conv2", "conv3", "extra_conv"])
            second = airflow.night(request, opened)
    print_record(second, as_json)
    if any(cell.status not in ("ok", "rejected") for cell in [*first.cells, *second.cells]):
        raise GateError(
            "some of the demo's cells did not run", "see their causes above, and try `edgebench doctor`"
        )
