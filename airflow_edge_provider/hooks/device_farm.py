"""An Airflow ``aws`` connection, or boto3's own chain, as a Device Farm client."""

from __future__ import annotations

from typing import Any

from airflow.sdk import BaseHook

from airflow_edge_provider.devices.device_farm.api import DeviceFarm, client_for
from airflow_edge_provider.devices.device_farm.phone import Listing
from airflow_edge_provider.hooks.connections import get_connection


class DeviceFarmHook(BaseHook):
    """AWS Device Farm, which is always in us-west-2.

    :param aws_conn_id: An ``aws`` connection, read by the Amazon provider. Default: boto3's usual chain.
    """

    def __init__(self, aws_conn_id: str | None = None) -> None:
        super().__init__()
        self.aws_conn_id = aws_conn_id

    def get_conn(self) -> Any:
        """A boto3 client that never repeats a call, since a repeated ``schedule_run`` is a second run."""
        return client_for(get_connection(self.aws_conn_id, "aws") if self.aws_conn_id else None)

    def list_phones(self) -> list[Listing]:
        return DeviceFarm(self.get_conn()).phones()
