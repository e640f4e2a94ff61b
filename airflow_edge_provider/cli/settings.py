"""Which store and project a command uses: its flags, the environment, what ``init`` saved, the default."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from airflow_edge_provider.cli.output import print_json, print_pairs
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.store import DEFAULT_PROJECT, Store, default_location
from airflow_edge_provider.urls import without_secrets

StoreOption = Annotated[str | None, typer.Option("--store", help="A folder or an object-store URL.")]
ProjectOption = Annotated[str | None, typer.Option("--project", help="The project in the store.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


class Setting(NamedTuple):
    value: str
    source: str


def config_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "edgebench" / "config.json"


def _saved() -> dict[str, str]:
    try:
        saved = json.loads(config_file().read_text(encoding="utf-8-sig"))
        return {key: str(value) for key, value in saved.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError) as error:
        remedy = "delete it, and run `edgebench init` again"
        raise InputError(f"cannot read {config_file()}: {error}", remedy) from error


def setting(key: str, flag: str | None) -> Setting:
    variable = f"AIRFLOW__EDGEBENCH__{key.upper()}"
    if flag is not None:
        if not flag.strip():
            raise InputError(f"--{key} is empty", "give it a value, or leave it out")
        return Setting(flag, f"--{key}")
    if os.environ.get(variable):
        return Setting(os.environ[variable], variable)
    if saved := _saved().get(key):
        return Setting(saved, str(config_file()))
    return Setting(default_location() if key == "store" else DEFAULT_PROJECT, "the default")


def open_store(store: str | None, project: str | None) -> Store:
    return Store(setting("store", store).value, setting("project", project).value)


def show_settings(store: str | None, project: str | None, as_json: bool) -> None:
    chosen = {"store": setting("store", store), "project": setting("project", project)}
    if as_json:
        values = {key: without_secrets(each.value) for key, each in chosen.items()}
        print_json(values | {"config_file": str(config_file())})
    else:
        print_pairs(
            {key: f"{without_secrets(value)}  (from {source})" for key, (value, source) in chosen.items()}
        )


def init(store: StoreOption = None, project: ProjectOption = None, as_json: JsonOption = False) -> None:
    """Save the store and project that commands use by default. Operators read Airflow's config instead."""
    opened = open_store(store, project)
    opened.prepare()
    try:
        config_file().parent.mkdir(parents=True, exist_ok=True)
        config_file().write_text(
            json.dumps({"store": opened.location, "project": opened.project}, indent=2) + "\n"
        )
    except OSError as error:
        raise InputError(
            f"cannot write {config_file()}: {error}", "set XDG_CONFIG_HOME to a writable folder"
        ) from error
    show_settings(None, None, as_json)
