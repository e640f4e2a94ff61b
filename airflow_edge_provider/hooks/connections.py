"""Look a connection up, in a task, a trigger or a command."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from airflow_edge_provider.devices.base import Connections, warn_of_retry
from airflow_edge_provider.errors import DeviceOfflineError, EdgebenchError, InputError
from airflow_edge_provider.hooks import internals

log = logging.getLogger(__name__)

T = TypeVar("T")

# A worker waits out a short outage, with pauses that double. A longer one is for the task's retries.
_TRIES, _FIRST_PAUSE_S = 5, 1


class SecretsOutageError(DeviceOfflineError):
    """A connection cannot be read just now. As with a device that is offline, a retry takes over the job."""

    def __init__(self, cause: str, remedy: str = "check the secrets backend and the API server") -> None:
        super().__init__(cause, remedy)


class UnknownConnectionError(InputError):
    def as_outage(self) -> SecretsOutageError:
        """For a connection that a job was started with. The API server reports its own backend's outage
        as an unknown connection.
        """
        return SecretsOutageError(f"{self.cause} now, though it had when the job started")


def _unknown(conn_id: str, conn_type: str) -> InputError:
    return UnknownConnectionError(
        f"Airflow has no connection {conn_id!r}",
        f"create it (airflow connections add {conn_id} --conn-type {conn_type} ...), or correct the name",
    )


def _not_found(conn_id: str, conn_type: str) -> EdgebenchError:
    """Airflow takes a backend's error for "not found", so ask each again to tell the two apart."""
    for backend in internals.secrets_backends():
        try:
            if backend.get_connection(conn_id=conn_id):
                return SecretsOutageError(f"{type(backend).__name__} gives {conn_id!r} only at times")
        except Exception as error:  # noqa: BLE001
            # Each backend raises its own client's errors, whose text may hold secrets.
            return SecretsOutageError(
                f"the connection {conn_id!r} cannot be read: "
                f"{type(backend).__name__} raised {type(error).__name__}"
            )
    return _unknown(conn_id, conn_type)


def keep_trying(connect: Callable[[], T]) -> T:
    return Retrying(
        retry=retry_if_exception_type(SecretsOutageError),
        stop=stop_after_attempt(_TRIES),
        wait=wait_exponential(_FIRST_PAUSE_S),
        before_sleep=warn_of_retry(log),
        reraise=True,
    )(connect)


def get_connection(conn_id: str, conn_type: str) -> Any:
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        found = None if internals.in_task() else internals.database_connection(conn_id)
    if found is None:
        raise _not_found(conn_id, conn_type)
    return found


class _NotFetchedError(Exception):
    """Its arguments are a connection's id and type."""


async def with_connections(build: Callable[[Connections], T]) -> T:
    """``build`` for an event loop: when it asks for a connection, await that and call it again."""
    fetched: dict[str, object] = {}

    def connections(conn_id: str, conn_type: str) -> object:
        if conn_id not in fetched:
            raise _NotFetchedError(conn_id, conn_type)
        return fetched[conn_id]

    while True:
        try:
            return build(connections)
        except _NotFetchedError as wanted:
            conn_id, conn_type = wanted.args
        try:
            fetched[conn_id] = await BaseHook.aget_connection(conn_id)
        except AirflowNotFoundException:
            raise _unknown(conn_id, conn_type) from None


def list_connections(conn_type: str) -> list[Any]:
    """For commands: those in the environment and the database. A secrets backend cannot be listed."""
    prefix = "AIRFLOW_CONN_"
    ids = sorted(key.removeprefix(prefix).lower() for key in os.environ if key.startswith(prefix))
    found = {row.conn_id: row for row in internals.database_connections()}
    found |= {conn_id: get_connection(conn_id, conn_type) for conn_id in ids}
    return [connection for connection in found.values() if connection.conn_type == conn_type]
