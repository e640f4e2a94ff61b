"""Ultralytics' ``data.yaml``: the names of the classes, and where the labels of a folder of images are."""

from __future__ import annotations

import os
import re
from pathlib import Path

import yaml

from airflow_edge_provider.data.files import read_text
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.urls import is_url, local_path, without_secrets

_REMEDY = "write names as a list, such as [cat, dog], or as a mapping from 0, such as {0: cat, 1: dog}"


def is_data_yaml(place: str) -> bool:
    return without_secrets(place).lower().endswith((".yaml", ".yml"))


def read_names(path: Path, name: str) -> list[str]:
    try:
        # This loader leaves every value as text, so that a class may be called "no" or "010".
        content = yaml.load(read_text(path, name), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())[:200]}", _REMEDY) from None
    names = content.get("names") if isinstance(content, dict) else None
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (names and isinstance(names, list) and all(isinstance(one, str) and one for one in names)):
        raise InputError(f"{name} does not name every class under the key names", _REMEDY)
    if content.get("nc", "") not in ("", str(len(names))):
        raise InputError(f"{name} has {len(names)} names, and another number as nc", "make them agree")
    return names


def labels_of(images: str) -> str:
    """The last ``images`` in the path becomes ``labels``. Without one, the labels lie beside the images."""
    place, mark, query = (
        images.partition("?") if is_url(images) else (os.path.normpath(local_path(images)), "", "")
    )
    return re.sub(r"(.*[^/]/|^/)images(?=/|$)", r"\1labels", place, count=1) + mark + query
