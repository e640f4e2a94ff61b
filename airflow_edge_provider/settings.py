"""The store and project outside Airflow: from a flag, the environment, what ``init`` saved, the default."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path
from typing import NamedTuple

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.store import DEFAULT_PROJECT, Store, default_location
from airflow_edge_provider.urls import without_secrets


class Setting(NamedTuple):
    value: str
    source: str


def config_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "edgebench" / "config.json"


def _saved() -> dict[str, str]:
    try:
        saved = json.loads(config_file().read_bytes())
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


def store_flag(store: Store) -> str:
    """What a suggested command ends in. Its reader's shell may have another store than this process."""
    return f" --store {shlex.quote(without_secrets(store.location))}"


def save_as_default(store: Store) -> None:
    try:
        config_file().parent.mkdir(parents=True, exist_ok=True)
        config_file().write_text(
            json.dumps({"store": store.location, "project": store.project}, indent=2) + "\n"
        )
    except OSError as error:
        raise InputError(
            f"cannot write {config_file()}: {error}", "set XDG_CONFIG_HOME to a writable folder"
        ) from error
