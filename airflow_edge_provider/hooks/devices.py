"""From an address to a device. An address holds no secret, so a trigger may store it."""

from __future__ import annotations

import asyncio
import importlib
from typing import Any

from airflow_edge_provider.devices.address import direct_device
from airflow_edge_provider.devices.base import Device

# "local", a connection id or an ssh:// URL; or the fields of a Device Farm phone.
Address = str | dict[str, Any]


def get_device(address: Address) -> Device:
    if isinstance(address, dict):
        from airflow_edge_provider.hooks.device_farm import phone_device

        return phone_device(address)
    if device := direct_device(address):
        return device
    from airflow_edge_provider.hooks.ssh import ssh_device

    return ssh_device(address)


async def open_device(address: Address) -> Device:
    """``get_device`` for a triggerer, whose loop must never block, not even on an import."""
    name = "device_farm" if isinstance(address, dict) else "ssh"
    hooks = await asyncio.to_thread(importlib.import_module, f"{__package__}.{name}")
    if isinstance(address, dict):
        return await hooks.open_phone(address)
    return direct_device(address) or await hooks.open_ssh_device(address)
