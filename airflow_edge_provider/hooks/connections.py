"""Look a connection up, in a task, a trigger or a command."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_edge_provider.devices.base import Connections
from airflow_edge_provider.errors import DeviceOfflineError, EdgebenchError, InputError

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSES_S = (1, 2, 4, 8)  # a worker waits out a short outage; a longer one is for the task's retries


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
    from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded

    for backend in ensure_secrets_backend_loaded():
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
    for pause_s in _PAUSES_S:
        try:
            return connect()
        except SecretsOutageError as error:
            log.warning("%s; trying again in %d s", error.cause, pause_s)
            time.sleep(pause_s)
    return connect()


def _in_task() -> bool:
    return hasattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS")


def get_connection(conn_id: str, conn_type: str) -> Any:
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        if _in_task():
            raise _not_found(conn_id, conn_type) from None
    # The task SDK never reads the metadata database, but a command may.
    from airflow.models import Connection

    try:
        return Connection.get_connection_from_secrets(conn_id)
    except AirflowNotFoundException:
        raise _not_found(conn_id, conn_type) from None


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
    from airflow.models import Connection
    from airflow.utils.session import create_session
    from sqlalchemy import select
    from sqlalchemy.exc import SQLAlchemyError

    prefix = "AIRFLOW_CONN_"
    ids = sorted(key.removeprefix(prefix).lower() for key in os.environ if key.startswith(prefix))
    found = {conn_id: get_connection(conn_id, conn_type) for conn_id in ids}
    try:
        with create_session() as session:
            found = {row.conn_id: row for row in session.scalars(select(Connection))} | found
    except SQLAlchemyError as error:
        log.warning("Airflow's database cannot be read: %s", str(error).splitlines()[0])
    return [connection for connection in found.values() if connection.conn_type == conn_type]
