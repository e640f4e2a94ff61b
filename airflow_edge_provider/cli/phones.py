"""Phones on the command line. Airflow is imported only to read a connection."""

from __future__ import annotations

from airflow_edge_provider.devices.address import airflow_connection
from airflow_edge_provider.devices.device_farm.phone import Listing


def list_phones(aws_conn_id: str | None = None) -> list[Listing]:
    from airflow_edge_provider.devices.device_farm.api import DeviceFarm, client_for

    return DeviceFarm(client_for(airflow_connection(aws_conn_id, "aws") if aws_conn_id else None)).phones()
