"""Look a connection up, in a task, a trigger or a command."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_edge_provider.errors import InputError


def _unknown(conn_id: str, conn_type: str) -> InputError:
    return InputError(
        f"Airflow has no connection {conn_id!r}",
        f"create it (airflow connections add {conn_id} --conn-type {conn_type} ...), or correct the name",
    )


def _in_task() -> bool:
    return hasattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS")


def get_connection(conn_id: str, conn_type: str) -> Any:
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        if _in_task():
            raise _unknown(conn_id, conn_type) from None
    # The task SDK never reads the metadata database, but a command may.
    from airflow.models import Connection

    try:
        return Connection.get_connection_from_secrets(conn_id)
    except AirflowNotFoundException:
        raise _unknown(conn_id, conn_type) from None


async def aget_connection(conn_id: str, conn_type: str) -> Any:
    try:
        return await BaseHook.aget_connection(conn_id)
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
            found = {each.conn_id: each for each in session.scalars(select(Connection))} | found
    except SQLAlchemyError as error:
        logging.getLogger(__name__).warning(
            "Airflow's database cannot be read: %s", str(error).splitlines()[0]
        )
    return [each for each in found.values() if each.conn_type == conn_type]
