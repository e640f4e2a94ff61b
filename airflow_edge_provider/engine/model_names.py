"""What records call a model."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from airflow_edge_provider.errors import EdgebenchError, as_utf8
from airflow_edge_provider.records import ID_PATTERN, Record
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.registry import registered_name
from airflow_edge_provider.urls import without_secrets


def model_name(source: str | Path) -> str:
    """A model's name from its file's. ``minilm/onnx/model.onnx`` is ``minilm``."""
    if registered := registered_name(str(source)):
        return registered
    path = PurePosixPath(as_utf8(without_secrets(str(source))))
    names = [path.stem, *(parent.name for parent in path.parents)]
    return next((name for name in names if name not in ("model", "onnx", "", "..")), path.stem)


def model_of(step: object, store: Store) -> str | None:
    """The name of the model that a step or an operator was given, which need not exist."""
    model = getattr(step, "model", None) or getattr(step, "candidate", None)
    if isinstance(model, dict):
        return name if isinstance(name := model.get("model"), str) else None
    if not isinstance(model, str | os.PathLike) or model == "latest":
        return getattr(model, "model", None)
    if not ID_PATTERN.fullmatch(str(model)):
        return model_name(str(model))
    with suppress(EdgebenchError):
        return getattr(store.get(str(model), Record), "model", None)
    return None
