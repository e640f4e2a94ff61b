"""Phones on the command line. Airflow is imported only to read a connection."""

from __future__ import annotations

from typing import Any

from airflow_edge_provider.devices.base import Device
from airflow_edge_provider.devices.device_farm.phone import Listing, Phone
from airflow_edge_provider.validation import validated


def open_phone(phone: str, **options: Any) -> Device:
    """``options`` are the other fields of ``Phone``; one left at ``None`` takes its default."""
    address = validated(
        Phone, {"phone": phone} | {key: value for key, value in options.items() if value is not None}
    )
    if address.aws_conn_id:
        from airflow_edge_provider.hooks.device_farm import phone_device

        return phone_device(address.model_dump())
    from airflow_edge_provider.devices.device_farm.device import PhoneDevice

    return PhoneDevice(address)


def list_phones(aws_conn_id: str | None = None) -> list[Listing]:
    if aws_conn_id:
        from airflow_edge_provider.hooks.device_farm import DeviceFarmHook

        return DeviceFarmHook(aws_conn_id).list_phones()
    from airflow_edge_provider.devices.device_farm.api import DeviceFarm, default_client

    return DeviceFarm(default_client()).phones()
