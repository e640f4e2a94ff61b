"""The routes, for a logged-in user and the configured store."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends

from airflow_edge_provider.hooks.store import get_store
from airflow_edge_provider.plugin.access import Access
from airflow_edge_provider.plugin.routes import create_app
from airflow_edge_provider.report.reader import Reader


def _reader(access: Annotated[Access, Depends()]) -> Reader:
    return Reader(get_store(), access.may_read)


app = create_app(_reader)
