"""A store's connection is opened for every page that the API server shows."""

import asyncio
import gc
import json

from s3fs import S3FileSystem

from airflow_edge_provider.hooks.store import get_store
from tests.support import services


def test_views_share_one_file_system_until_the_connection_changes(tmp_path, monkeypatch):
    def file_systems():
        gc.collect()
        return sum(type(found) is S3FileSystem for found in gc.get_objects())

    def view(login):
        connection = {"conn_type": "aws", "login": login, "password": secret, "extra": extra}
        monkeypatch.setenv("AIRFLOW_CONN_BUCKET", json.dumps(connection))
        store = get_store("s3://bucket/views", conn_id="bucket")
        assert store.projects() == []
        return asyncio.run(store.options["session"].get_credentials()).access_key

    with services.s3(tmp_path, "bucket", users=("first", "second", "third")) as s3:
        extra = {key: s3[key] for key in ("endpoint_url", "region_name")}
        secret = s3["aws_secret_access_key"]
        view("first")
        before = file_systems()
        assert {view("first") for _ in range(5)} == {"first"}
        assert [view("second"), view("third")] == ["second", "third"]
        assert file_systems() <= before
