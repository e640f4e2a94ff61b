"""An Airflow ``aws`` connection, or boto3's own chain, as a Device Farm client."""

from __future__ import annotations

from functools import partial
from typing import Any

from airflow.sdk import BaseHook

from airflow_edge_provider.devices.device_farm.api import CLIENT_CONFIG, DeviceFarm, default_client
from airflow_edge_provider.devices.device_farm.device import PhoneDevice
from airflow_edge_provider.devices.device_farm.phone import REGION, Listing, Phone
from airflow_edge_provider.errors import DeviceOfflineError, InputError, require
from airflow_edge_provider.hooks.connections import aget_connection, get_connection
from airflow_edge_provider.validation import validated


class DeviceFarmHook(BaseHook):
    """AWS Device Farm, which is always in us-west-2.

    :param aws_conn_id: An ``aws`` connection, read by the Amazon provider. Default: boto3's usual chain.
    """

    def __init__(self, aws_conn_id: str | None = None) -> None:
        super().__init__()
        self.aws_conn_id = aws_conn_id

    def get_conn(self) -> Any:
        """A boto3 client that never repeats a call, since a repeated ``schedule_run`` is a second run."""
        return _client(get_connection(self.aws_conn_id, "aws") if self.aws_conn_id else None)

    def list_phones(self) -> list[Listing]:
        return DeviceFarm(self.get_conn()).phones()


def phone_device(address: dict[str, Any]) -> PhoneDevice:
    phone = validated(Phone, address)
    return _device(phone, get_connection(phone.aws_conn_id, "aws") if phone.aws_conn_id else None)


async def open_phone(address: dict[str, Any]) -> PhoneDevice:
    phone = validated(Phone, address)
    return _device(phone, await aget_connection(phone.aws_conn_id, "aws") if phone.aws_conn_id else None)


def _device(phone: Phone, connection: Any) -> PhoneDevice:
    return PhoneDevice(phone, partial(_client, connection))


def _client(connection: Any) -> Any:
    # Not AwsBaseHook: where the connection is missing it falls back to other credentials, and so
    # would bill another account.
    if connection is None:
        return default_client()
    if connection.conn_type not in (None, "", "aws"):
        raise InputError(
            f"the connection {connection.conn_id!r} has the type {connection.conn_type}",
            "set aws_conn_id to a connection of the type aws",
        )
    from botocore import exceptions

    amazon = require("airflow.providers.amazon.aws.hooks.base_aws", "aws")
    settings = amazon.AwsConnectionWrapper(conn=connection, region_name=REGION)
    try:
        return (
            amazon.SessionFactory(conn=settings, region_name=REGION)
            .create_session()
            .client(
                "devicefarm",
                region_name=REGION,
                endpoint_url=settings.get_service_endpoint_url("devicefarm"),
                verify=settings.verify,
                config=settings.botocore_config.merge(CLIENT_CONFIG)
                if settings.botocore_config
                else CLIENT_CONFIG,
            )
        )
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:  # while assuming a role
        raise DeviceOfflineError(
            f"cannot reach AWS: {error}", "check the network; then run it again"
        ) from error
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise InputError(
            f"the connection {connection.conn_id!r} gives no credentials: {error}",
            "check its keys, role and profile",
        ) from error
