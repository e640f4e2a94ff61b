"""The kinds of device, and how users name one. DAG parsing reads this, so it imports no device's client."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import JsonValue

from airflow_edge_provider.devices.ai_hub.address import HubAddress
from airflow_edge_provider.devices.base import LOCAL, SCHEME, Connections, Device, DeviceKind, device_name
from airflow_edge_provider.devices.device_farm.phone import Phone
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.validation import validated

_PACKAGE = "airflow_edge_provider"

KINDS = {
    kind.name: kind
    for kind in (
        DeviceKind(LOCAL, "The worker", f"{_PACKAGE}.devices.local:open_local", deferrable=False),
        DeviceKind("ssh", "SSH", f"{_PACKAGE}.devices.ssh.device:open_ssh", scheme=SCHEME),
        DeviceKind(
            "adb", "adb", f"{_PACKAGE}.devices.adb:open_adb", "adb://", runtime="litert", deferrable=False
        ),
        DeviceKind(
            "phone",
            "Device Farm",
            f"{_PACKAGE}.devices.device_farm.device:open_phone",
            settings=Phone,
            runtime="litert",
            billed=True,
            usd_per_minute=0.17,
            many_cells=True,
        ),
        DeviceKind(
            "ai_hub",
            "AI Hub",
            f"{_PACKAGE}.devices.ai_hub.device:open_hub",
            settings=HubAddress,
            runtime="litert",
            retries_itself=True,
        ),
    )
}

# An address as users write it, and as Airflow keeps it in the arguments of tasks and triggers.
Written = str | Mapping[str, JsonValue]


@dataclass(frozen=True)
class Address:
    kind: DeviceKind
    target: str  # "local", a URL, a connection's id, or a name such as a phone's
    settings: Mapping[str, JsonValue] = field(default_factory=dict)  # for kind.settings

    @classmethod
    def parse(cls, written: Written) -> Address:
        """The kind is a key of the settings, or a URL's scheme. Other text is an ssh connection's id."""
        if isinstance(written, Mapping):
            for kind in KINDS.values():
                if kind.settings and kind.name in written:
                    return cls(kind, str(written[kind.name]), written)
            raise InputError(f"the keys {', '.join(written)} name no device", "give the device's name too")
        for kind in KINDS.values():
            if kind.scheme and written.startswith(kind.scheme):
                return cls(kind, written)
        return cls(KINDS[LOCAL if written == LOCAL else "ssh"], written)

    @property
    def written(self) -> Written:
        return dict(self.settings) or self.target

    @property
    def is_connection(self) -> bool:
        return self.kind.name == "ssh" and not self.target.startswith(SCHEME)

    def check(self) -> None:
        """Refuse a bad URL or one with a secret, before Airflow stores it. It reads no connection."""
        if self.is_connection:
            if not self.target.strip() or any(mark in self.target for mark in ("@", "?", "://")):
                remedy = (
                    "use local, the id of an Airflow ssh connection, ssh://user@host:port or adb://SERIAL"
                )
                shown = device_name(SCHEME + self.target).removeprefix(SCHEME).rpartition("@")[2]
                raise InputError(f"{shown!r} does not name a device", remedy)
        elif self.kind.scheme:
            open_device(self.target)


def airflow_connection(conn_id: str, conn_type: str) -> object:
    """By name, so that a command imports Airflow only if its device needs a connection."""
    return pkgutil.resolve_name(f"{_PACKAGE}.hooks.connections:get_connection")(conn_id, conn_type)


def open_device(
    written: Written, connections: Connections = airflow_connection, *, allow_secrets: bool = False
) -> Device:
    """The device, not yet contacted. ``allow_secrets`` is for an address that Airflow does not store."""
    address = Address.parse(written)
    if address.is_connection:
        address.check()
    kind = address.kind
    where = validated(kind.settings, address.settings) if kind.settings else address.target
    device: Device = pkgutil.resolve_name(kind.opener)(where, connections)
    device.kind = kind
    if device.secret_in_address and not allow_secrets:
        raise InputError(
            f"the URL of {device.name} holds a secret, which Airflow would store in plain text",
            f"put the login in an Airflow {kind.name} connection, and give its id",
        )
    return device
