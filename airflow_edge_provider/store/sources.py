"""The user's own files, by path, by URL or from MLflow's registry."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from airflow_edge_provider.errors import InputError, StoreError
from airflow_edge_provider.store.backend import open_filesystem
from airflow_edge_provider.store.registry import download_registered, is_registered
from airflow_edge_provider.urls import is_url, local_path, without_secrets


def download(source: str, folder: Path, options: Mapping[str, Any]) -> Path:
    """The file or folder on this machine. A local one is used where it is."""
    if is_registered(source):
        return download_registered(source, folder)[0]
    if not is_url(source):
        path = local_path(source)
        if not source or not path.exists():
            raise InputError(f"{source!r} does not exist", f"check the path (it was read as {path})")
        return path
    return _get(source, folder / (PurePosixPath(without_secrets(source)).name or "download"), options)


def download_beside(source: str, local: Path, name: str, options: Mapping[str, Any]) -> None:
    """Make sure that a model's external weights lie beside its local copy."""
    target = local.parent / name
    if is_url(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        _get(f"{source.split('?')[0].rpartition('/')[0]}/{name}", target, options)
    elif not target.is_file():
        raise InputError(
            f"the external weights {name!r} of {source} are missing", f"put them beside it, at {target}"
        )


def _get(url: str, target: Path, options: Mapping[str, Any]) -> Path:
    filesystem, path = open_filesystem(url, options)
    shown = without_secrets(url)
    try:
        if not url.startswith("http") and filesystem.isdir(path):
            filesystem.get(f"{path.rstrip('/')}/", f"{target}/", recursive=True)
        else:
            filesystem.get_file(path, str(target))
    except FileNotFoundError:
        raise InputError(f"{shown} does not exist", "check the URL") from None
    except Exception as error:  # noqa: BLE001 - each store has its own, and they may quote a signed URL
        reason = str(error) if "?" not in url else type(error).__name__
        raise StoreError(f"cannot download {shown}: {reason}", "check the URL and the credentials") from None
    return target
