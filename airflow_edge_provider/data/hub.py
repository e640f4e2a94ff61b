"""The files of a Hugging Face model, given its id or its folder."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from airflow_edge_provider.data.files import Files, read_text
from airflow_edge_provider.data.options import is_hub_id
from airflow_edge_provider.errors import InputError, StoreError, require
from airflow_edge_provider.urls import is_url, local_path, without_secrets


def model_file(work: Files, model: str, file: str) -> Path | None:
    """``None`` where the model has no such file. ``model`` may also name one of its files."""
    if model.endswith(".json"):
        path = work.localize(model)
        path = path if file in ("tokenizer.json", "preprocessor_config.json") else path.with_name(file)
    elif model.endswith("vocab.txt"):
        path = work.localize(model).with_name(file)
    elif is_url(model):
        try:
            path = work.localize(f"{model.rstrip('/')}/{file}")  # the weights stay where they are
        except InputError:
            return None
    elif local_path(model).exists() or not is_hub_id(model):
        path = work.localize(model) / file
    else:
        return _download(model, file)
    return path if path.is_file() else None


def model_config(work: Files, model: str, file: str) -> dict[str, Any] | None:
    if (path := model_file(work, model, file)) is None:
        return None
    name = f"{file} of {without_secrets(model)}"
    try:
        return dict(json.loads(read_text(path, name)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a JSON object: {error}", "save it again") from error


def _download(model: str, file: str) -> Path | None:
    hub, errors = require("huggingface_hub", "huggingface"), require("huggingface_hub.errors", "huggingface")
    with hub_errors(model, f"{file} of {model}"):
        try:
            return Path(hub.hf_hub_download(model, file))
        except errors.EntryNotFoundError as error:
            # The client takes a mirror's plain 404 for a network failure.
            if isinstance(error, errors.LocalEntryNotFoundError) and _status(error) != 404:
                raise
            return None


def _status(error: Exception) -> int | None:
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)


@contextmanager
def hub_errors(model: str, wanted: str) -> Iterator[None]:
    """Turn the failures of Hugging Face's client into ours."""
    errors = require("huggingface_hub.errors", "huggingface")
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, ValueError | errors.RepositoryNotFoundError) or _status(error) in (
            401,
            403,
            404,
        ):
            raise InputError(
                f"{model!r} is neither a folder nor a model that Hugging Face lets you read: {reason}",
                "correct the name; a private or gated model needs HF_TOKEN",
            ) from error
        raise StoreError(
            f"cannot download {wanted} from Hugging Face: {reason}",
            "check the network, or give a folder that holds the model's files",
        ) from error
