"""The devices that need no Airflow connection: ``local`` and ``ssh://`` URLs."""

from __future__ import annotations

from airflow_edge_provider.devices.base import Device
from airflow_edge_provider.devices.local import LocalDevice
from airflow_edge_provider.devices.names import LOCAL, SCHEME
from airflow_edge_provider.devices.ssh.settings import SSHSettings
from airflow_edge_provider.errors import InputError


def direct_device(address: str, *, allow_secrets: bool = False) -> Device | None:
    """The device at this address, or ``None`` where the address is a connection's id."""
    if address == LOCAL:
        return LocalDevice()
    if not address.startswith(SCHEME):
        if not address.strip() or "@" in address or "://" in address:
            remedy = "use local, the id of an Airflow ssh connection, or ssh://user@host:port"
            shown = address.rpartition("@")[2].partition("?")[0]
            raise InputError(f"{shown!r} does not name a device", remedy)
        return None
    from airflow_edge_provider.devices.ssh.device import SSHDevice

    settings = SSHSettings.from_url(address)
    if settings.has_secret and not allow_secrets:
        raise InputError(
            f"the URL of {settings.name} holds a secret, which Airflow would store in plain text",
            "put the login in an Airflow ssh connection, and give its id",
        )
    return SSHDevice(settings)
