"""The flags that name a device, and ``list-devices``."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from airflow_edge_provider.cli import flags
from airflow_edge_provider.cli.output import print_json, print_table, working
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.devices.address import KINDS, airflow_connection, open_device
from airflow_edge_provider.devices.base import LOCAL, Device, DeviceKind
from airflow_edge_provider.devices.device_farm.phone import Listing
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.options import help_of
from airflow_edge_provider.settings import open_store

DEVICE_HELP = (
    "local (the default), an Airflow ssh connection, ssh://user@host:port?key_file=... or adb://SERIAL"
)
_RECENT_RECORDS = 5000


def _settings() -> dict[str, tuple[DeviceKind, FieldInfo]]:
    return {
        name: (kind, field)
        for kind in KINDS.values()
        if kind.settings
        for name, field in kind.settings.model_fields.items()
    }


def settings_flags(kinds: Collection[str]) -> list[inspect.Parameter]:
    """For the devices of these kinds that are named by settings, such as --phone."""
    return [
        flags.option(
            name, list[str] | None if field.default == [] else str | None, f"{kind.title}: {help_of(field)}"
        )
        for name, (kind, field) in _settings().items()
        if kind.name in kinds
    ]


def device_of(given: Mapping[str, Any]) -> Device:
    """The device that --device or those flags name."""
    known = _settings()
    settings = {name: given[name] for name in known if name in given}
    if settings and ("device" in given or not settings.keys() & KINDS):
        name = next(iter(settings))
        kind = known[name][0]
        remedy = f"give {flags.flag_of(kind.name)} NAME, and no --device"
        raise InputError(f"{flags.flag_of(name)} is for {kind.title}", remedy)
    return open_device(settings or given.get("device", LOCAL), allow_secrets=True)


def _connections() -> dict[str, str]:
    """The addresses of Airflow's ssh connections. Asking an unused Airflow would create its home."""
    home = Path(os.environ.get("AIRFLOW_HOME") or "~/airflow").expanduser()
    if not home.is_dir() and not any(
        key.startswith(("AIRFLOW_CONN_", "AIRFLOW__DATABASE__")) for key in os.environ
    ):
        return {}
    from airflow_edge_provider.hooks.connections import list_connections

    return {found.conn_id: f"{found.host}:{found.port or 22}" for found in list_connections("ssh")}


def list_phones(aws_conn_id: str | None = None) -> list[Listing]:
    from airflow_edge_provider.devices.device_farm.api import DeviceFarm, client_for

    return DeviceFarm(client_for(airflow_connection(aws_conn_id, "aws") if aws_conn_id else None)).phones()


def print_phones(aws_conn_id: str | None, as_json: bool) -> None:
    with working():
        found = list_phones(aws_conn_id)
    if as_json:
        print_json([phone.to_dict() for phone in found])
    else:
        rows = [(phone.name, phone.os_version, phone.architecture, phone.availability) for phone in found]
        print_table(("phone", "os_version", "architecture", "availability"), rows)


def print_hub_devices(conn_id: str | None, as_json: bool) -> None:
    from airflow_edge_provider.devices.ai_hub.client import HubClient

    with working(), closing(HubClient(airflow_connection(conn_id, "generic") if conn_id else None)) as client:
        found = client.devices()
    if as_json:
        print_json([device.to_dict() for device in found])
    else:
        rows = [(one.name, one.os_version, one.attribute("os"), one.attribute("chipset")) for one in found]
        print_table(("ai_hub", "ai_hub_os", "os", "chipset"), rows)


def list_devices(
    phones: Annotated[bool, typer.Option("--phones", help="List AWS Device Farm's Android phones.")] = False,
    aws_conn_id: Annotated[str | None, typer.Option(help="With --phones: an Airflow aws connection.")] = None,
    ai_hub: Annotated[bool, typer.Option("--ai-hub", help="List Qualcomm AI Hub's devices.")] = False,
    ai_hub_conn_id: Annotated[str | None, typer.Option(help="With --ai-hub: an Airflow connection.")] = None,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """List local, Airflow's ssh connections, and the devices in recent records. None is contacted."""
    if aws_conn_id and not phones:
        raise InputError("--aws-conn-id is for Device Farm", "add --phones")
    if (ai_hub_conn_id and not ai_hub) or (ai_hub and phones):
        raise InputError("the flags are for different lists", "give either --ai-hub or --phones")
    if phones or ai_hub:
        (print_phones if phones else print_hub_devices)(aws_conn_id or ai_hub_conn_id, as_json)
        return
    with working():
        places = {LOCAL: (LOCAL, sys.executable)}
        places |= {name: ("connection", address) for name, address in _connections().items()}
    last: dict[str, str] = {}
    for row in islice(open_store(store, project).rows(), _RECENT_RECORDS):
        if name := row.get("device"):
            last.setdefault(name, row["id"])
    devices = [(name, *places.get(name, ("in records", None)), last.get(name)) for name in places | last]
    if as_json:
        keys = ("name", "kind", "address", "last_record")
        print_json([dict(zip(keys, device, strict=True)) for device in devices])
    else:
        print_table(("device", "kind", "address", "last record"), devices)
