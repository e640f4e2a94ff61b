"""Records as if they had been stored long ago."""

import os
from datetime import UTC, datetime, timedelta

from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.records import Failure, new_id


def days_ago(days):
    return datetime.now(UTC) - timedelta(days=days)


def add_old(store, scratch, name, days, content=None, **fields):
    """A record of this age, with a file of its own."""
    work, at = Workspace(store, scratch), days_ago(days)
    blob = work.add_text(content or name, "log")
    stamp = {"id": new_id("failure", at), "created_at": at, "name": name, "files": {"log": blob}}
    record = work.add(Failure, **stamp, status="failed", cause="", remedy="", **fields)
    work.commit()
    if "://" not in store.location:
        os.utime(store.files.uri(blob), (at.timestamp(), at.timestamp()))
    return record
