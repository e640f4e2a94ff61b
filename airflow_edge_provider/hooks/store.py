"""The store that Airflow's configuration and connections describe."""

from __future__ import annotations

import time
from functools import lru_cache
from typing import Any

from airflow.sdk import conf, io

from airflow_edge_provider.errors import InputError, require
from airflow_edge_provider.hooks.connections import get_connection
from airflow_edge_provider.store import DEFAULT_PROJECT, Store, default_location
from airflow_edge_provider.urls import is_url

# Credentials can also change outside the connection, as in the file of an AWS profile that it names.
_REUSE_S = 300


def _configured(key: str) -> str | None:
    return conf.get("edgebench", key, fallback=None)


def get_store(location: str | None = None, project: str | None = None, conn_id: str | None = None) -> Store:
    location = str(location or _configured("store") or default_location())
    conn_id = conn_id or _configured("store_conn_id")
    options = _credentials(location, conn_id) if conn_id and is_url(location) else {}
    return Store(location, project or _configured("project") or DEFAULT_PROJECT, options)


def _credentials(location: str, conn_id: str) -> dict[str, Any]:
    """The options that the filesystem of this connection's provider was made with."""
    scheme = location.partition("://")[0]
    if scheme.startswith("s3"):
        require("s3fs", "aws")
        require("airflow.providers.amazon", "aws")
    if not io.has_fs(scheme):
        raise InputError(f"no installed Airflow provider opens {scheme}:// URLs", "install that provider")
    found = get_connection(conn_id, "aws")  # a provider would fall back on other credentials without a word
    connection = (found.host, found.port, found.schema, found.login, found.password, found.extra)
    return dict(_storage_options(scheme, conn_id, connection, time.monotonic() // _REUSE_S))


@lru_cache(maxsize=16)
def _storage_options(scheme: str, conn_id: str, connection: object, period: float) -> dict[str, Any]:
    """A provider makes a new session on each call, and fsspec keeps a filesystem for each for ever."""
    filesystem = io.get_fs(scheme, conn_id)
    filesystem.clear_instance_cache()
    return filesystem.storage_options
