"""The flags that every command shares, and the commands that show and save their defaults."""

from __future__ import annotations

from typing import Annotated

import typer

from airflow_edge_provider.cli.output import print_json, print_pairs
from airflow_edge_provider.settings import config_file, open_store, save_as_default, setting
from airflow_edge_provider.urls import without_secrets

StoreOption = Annotated[str | None, typer.Option("--store", help="A folder or an object-store URL.")]
ProjectOption = Annotated[str | None, typer.Option("--project", help="The project in the store.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def show_settings(store: str | None, project: str | None, as_json: bool) -> None:
    chosen = {"store": setting("store", store), "project": setting("project", project)}
    if as_json:
        values = {key: without_secrets(value) for key, (value, _) in chosen.items()}
        print_json(values | {"config_file": str(config_file())})
    else:
        print_pairs(
            {key: f"{without_secrets(value)}  (from {source})" for key, (value, source) in chosen.items()}
        )


def init(store: StoreOption = None, project: ProjectOption = None, as_json: JsonOption = False) -> None:
    """Save the store and project that commands use by default. Operators read Airflow's config instead."""
    opened = open_store(store, project)
    opened.prepare()
    save_as_default(opened)
    show_settings(None, None, as_json)
