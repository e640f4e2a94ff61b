"""The store that Airflow's configuration and connections describe."""

from __future__ import annotations

import threading
import time
from typing import Any, NamedTuple

from airflow.sdk import conf

from airflow_edge_provider.errors import InputError, require
from airflow_edge_provider.hooks.connections import get_connection
from airflow_edge_provider.store import DEFAULT_PROJECT, Store, default_location
from airflow_edge_provider.store.backend import is_url

# Credentials can also change outside the connection, as in the file of an AWS profile that it names.
_REUSE_S = 300


class _Opened(NamedTuple):
    connection: tuple[object, ...]
    filesystem: Any
    expires_at: float


# A provider makes a new session on each call, and fsspec keeps a filesystem for each session for ever.
_opened: dict[tuple[str, str], _Opened] = {}
_opening = threading.Lock()


def _configured(key: str) -> str | None:
    return conf.get("edgebench", key, fallback=None)


def get_store(location: str | None = None, project: str | None = None, conn_id: str | None = None) -> Store:
    location = str(location or _configured("store") or default_location())
    conn_id = conn_id or _configured("store_conn_id")
    options = _credentials(location, conn_id) if conn_id and is_url(location) else {}
    return Store(location, project or _configured("project") or DEFAULT_PROJECT, options)


def _credentials(location: str, conn_id: str) -> dict[str, Any]:
    """The options that the filesystem of this connection's provider was made with."""
    from airflow.sdk.io import get_fs, has_fs

    scheme = location.partition("://")[0]
    if scheme.startswith("s3"):
        require("s3fs", "aws")
        require("airflow.providers.amazon", "aws")
    if not has_fs(scheme):
        raise InputError(f"no installed Airflow provider opens {scheme}:// URLs", "install that provider")
    found = get_connection(conn_id, "aws")  # a provider would fall back on other credentials without a word
    connection = (found.host, found.port, found.schema, found.login, found.password, found.extra)
    with _opening:
        opened = _opened.get((scheme, conn_id))
        if opened is None or opened.connection != connection or opened.expires_at < time.monotonic():
            if opened:
                opened.filesystem.clear_instance_cache()
            opened = _Opened(connection, get_fs(scheme, conn_id), time.monotonic() + _REUSE_S)
            _opened[scheme, conn_id] = opened
    return dict(opened.filesystem.storage_options)
