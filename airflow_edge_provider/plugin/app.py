"""The routes, for a logged-in user, on the configured store and those that the user's DAGs name."""

from __future__ import annotations

from functools import partial
from typing import Annotated

from fastapi import Depends

from airflow_edge_provider.hooks.store import get_store
from airflow_edge_provider.plugin import dags
from airflow_edge_provider.plugin.access import Access
from airflow_edge_provider.plugin.routes import create_app
from airflow_edge_provider.report.reader import DagStore, Reader


def _reader(access: Annotated[Access, Depends()]) -> Reader:
    own_stores = [
        DagStore(named.dag_id, partial(get_store, named.location, conn_id=named.conn_id))
        for named in dags.named_stores()
    ]
    return Reader(get_store(), access.may_read, own_stores)


app = create_app(_reader, dags.run_state)
