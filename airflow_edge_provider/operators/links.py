"""Addresses of the pages in Airflow's UI, and the link from each task to its result."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urlsplit

from airflow.sdk import BaseOperatorLink, conf

from airflow_edge_provider.errors import EdgebenchError

if TYPE_CHECKING:
    from airflow.sdk.types import TaskInstanceKey

URL_PREFIX = "/edgebench"
NAV_ROUTE = "edgebench"


def _base_url() -> str:
    return (conf.get("api", "base_url", fallback=None) or "").rstrip("/")


def pages_path() -> str:
    return urlsplit(_base_url()).path + URL_PREFIX


def login_url(then: str) -> str:
    """Airflow's login, which goes on to an address of this server."""
    return f"{urlsplit(_base_url()).path}/api/v2/auth/login?{urlencode({'next': then})}"


def page_url(page: str) -> str:
    """A page inside Airflow's frame, which also sends a stranger to the login. Whole if ``base_url`` is."""
    return f"{_base_url()}/plugin/{NAV_ROUTE}{pages_path()}{page}"


class ResultLink(BaseOperatorLink):
    """To the task's record; without a single one, to the night of its run, or else to its records."""

    name = "Edgebench result"

    def get_link(self, operator: Any, *, ti_key: TaskInstanceKey) -> str:
        if record_id := _record_id(operator):
            return page_url(f"/records/{record_id}")
        task = {"dag_id": ti_key.dag_id, "run_id": ti_key.run_id, "task_id": ti_key.task_id}
        return page_url(f"/?{urlencode(task)}")


def _record_id(operator: Any) -> str | None:
    outcome = getattr(operator, "outcome", None)
    if getattr(outcome, "kind", None) == "failure":
        with suppress(EdgebenchError):  # the store itself may be what failed
            return operator.outcome.id if operator.open_store().find(operator.outcome.id) else None
        return None
    cells = getattr(outcome, "cells", [])  # of a fleet's task, which has no record of its own
    only = (cells[0].profile_id or cells[0].failure_id) if len(cells) == 1 else None
    return getattr(outcome, "id", only)
