"""What tasks and commands need from Airflow, and can get only past its public API.

A release of Airflow may move any of it. So each function imports what it uses, and says what is lost without.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk.exceptions import AirflowNotFoundException

log = logging.getLogger(__name__)

_OLD_ROUTE_TAG = "_CADWYN_DELETED_ROUTE"  # on a route that only older versions of the task API have


@contextmanager
def _if_moved(loss: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        log.warning("with this version of Airflow, %s (%s); upgrade airflow-edge-provider", loss, error)


def in_task() -> bool:
    return hasattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS")


def secrets_backends() -> list[Any]:
    with _if_moved("an outage of the secrets backend looks like an unknown connection"):
        from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded

        return ensure_secrets_backend_loaded()
    return []


def database_connection(conn_id: str) -> Any:
    """For a command, since the task SDK never reads the metadata database. None if there is none."""
    with _if_moved("commands cannot read the connections in its database"):
        from airflow.models import Connection

        try:
            return Connection.get_connection_from_secrets(conn_id)
        except AirflowNotFoundException:
            return None
    return None


def database_connections() -> list[Any]:
    with _if_moved("commands cannot list the connections in its database"):
        from airflow.models import Connection
        from airflow.utils.session import create_session
        from sqlalchemy import select
        from sqlalchemy.exc import SQLAlchemyError

        try:
            with create_session() as session:
                return list(session.scalars(select(Connection)))
        except SQLAlchemyError as error:
            log.warning("Airflow's database cannot be read: %s", str(error).splitlines()[0])
    return []


def mapped_over(task: Any) -> list[str]:
    """The ids of the tasks over whose output this one is expanded."""
    with _if_moved("a task counts as mapped over every task directly upstream"):
        return [source.task_id for source in task.iter_mapped_dependencies()] if task.is_mapped else []
    return sorted(task.upstream_task_ids)


def mapped_arguments(task: Any) -> set[str]:
    """The names that were given to ``expand``."""
    mapped = getattr(getattr(task, "expand_input", None), "value", None)
    return set(mapped) if isinstance(mapped, dict) else set()


def build_newest_task_api() -> None:
    """For ``dag.test()``, whose tasks speak only the newest version. Building the others takes seconds."""
    with _if_moved("a night starts some seconds later"):
        import httpx
        from airflow.api_fastapi.execution_api import versions
        from airflow.api_fastapi.execution_api.routes import execution_api_router as router
        from airflow.sdk.api.datamodels._generated import API_VERSION
        from airflow.sdk.execution_time.supervisor import in_process_api_server
        from cadwyn import Version, VersionBundle

        bundle, routes, forget_server = versions.bundle, router.routes, in_process_api_server.cache_clear
        if bundle.head_version.changes or bundle.versions[0].value != API_VERSION:
            return
        try:
            versions.bundle = VersionBundle(Version(API_VERSION), api_version_var=bundle.api_version_var)
            router.routes = [each for each in routes if _OLD_ROUTE_TAG not in getattr(each, "tags", ())]
            client = httpx.Client(transport=in_process_api_server().transport, base_url="http://in-process")
            client.get("/health").raise_for_status()  # the first request builds it
        except Exception:
            log.warning("Airflow will build every version of its task API", exc_info=True)
            forget_server()
        finally:
            versions.bundle, router.routes = bundle, routes
