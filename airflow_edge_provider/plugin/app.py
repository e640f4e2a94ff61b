"""The routes, for a logged-in user, on the configured store and those that the user's DAGs name."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends

from airflow_edge_provider.hooks.store import get_store
from airflow_edge_provider.plugin import dags
from airflow_edge_provider.plugin.access import Access
from airflow_edge_provider.plugin.routes import create_app
from airflow_edge_provider.report.reader import Reader


def _reader(access: Annotated[Access, Depends()]) -> Reader:
    return Reader(get_store(), access.may_read, dags.named_stores())


app = create_app(_reader, dags.run_state)
