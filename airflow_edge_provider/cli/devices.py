"""``doctor`` and ``list-devices``."""

from __future__ import annotations

import os
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from airflow_edge_provider.cli.output import print_json, print_pairs, print_table, working
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption, open_store
from airflow_edge_provider.devices.address import direct_device
from airflow_edge_provider.devices.base import Device
from airflow_edge_provider.devices.blocking import BlockingDevice
from airflow_edge_provider.devices.names import LOCAL
from airflow_edge_provider.errors import InputError, JobError
from airflow_edge_provider.records import DeviceInfo
from airflow_edge_provider.runtimes import FORMATS, runtime_for

DEVICE_HELP = "local (the default), an Airflow ssh connection's id, or ssh://user@host:port?key_file=..."
_RECENT_RECORDS = 5000


def device_at(address: str) -> Device:
    if device := direct_device(address, allow_secrets=True):
        return device
    from airflow_edge_provider.hooks.devices import get_device

    return get_device(address)


def _checks(info: DeviceInfo) -> list[dict[str, Any]]:
    checks = []
    for runtime in map(runtime_for, FORMATS):
        found = info.runtimes[runtime.name]
        if found.version:
            checks.append(
                {"name": runtime.title, "ok": True, "detail": runtime.summarize(found), "remedy": None}
            )
        else:
            detail = found.problem or "not found"
            checks.append(
                {"name": runtime.title, "ok": False, "detail": detail, "remedy": runtime.install_remedy}
            )
    if info.runtimes["onnxruntime"].version:
        onnx = info.runtimes["onnxruntime"].details["onnx"]
        remedy = None if onnx else "only quantizing on the device needs it: python3 -m pip install onnx"
        checks.insert(1, {"name": "onnx", "ok": bool(onnx), "detail": onnx or "not found", "remedy": remedy})
    return checks


def doctor(
    address: Annotated[str | None, typer.Argument(metavar="[DEVICE]", help=DEVICE_HELP)] = None,
    device: Annotated[str | None, typer.Option(help="The same, as in the other commands.")] = None,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what a device has and lacks, with the remedy. Exits with 1 if it has no runtime at all."""
    with working(), BlockingDevice(device_at(address or device or LOCAL)) as reached:
        info = reached.describe(*(runtime_for(each).name for each in FORMATS))
    checks = _checks(info)
    if as_json:
        print_json(info.to_dict() | {"checks": checks})
    else:
        hardware = {key.replace("_mb", " (MB)"): value for key, value in info.hardware.items()}
        print_pairs({"device": info.name, **hardware, "os": info.os, "python": info.python})
        print()
        rows = [
            (each["name"], "ok" if each["ok"] else "missing", each["detail"], each["remedy"] or "")
            for each in checks
        ]
        print_table(("part", "state", "detail", "remedy"), rows)
    if not any(each["ok"] for each in checks):
        raise JobError(f"{info.name} has no runtime to measure with", runtime_for("onnx").install_remedy)


def _connections() -> list[dict[str, Any]]:
    """Airflow's ssh connections. Where Airflow was never set up, asking it would create its home."""
    home = Path(os.environ.get("AIRFLOW_HOME") or "~/airflow").expanduser()
    if not home.is_dir() and not any(
        key.startswith(("AIRFLOW_CONN_", "AIRFLOW__DATABASE__")) for key in os.environ
    ):
        return []
    from airflow_edge_provider.hooks.connections import list_connections

    return [
        {"name": each.conn_id, "kind": "connection", "address": f"{each.host}:{each.port or 22}"}
        for each in list_connections("ssh")
    ]


def list_devices(
    phones: Annotated[bool, typer.Option("--phones", help="List AWS Device Farm's Android phones.")] = False,
    aws_conn_id: Annotated[str | None, typer.Option(help="With --phones: an Airflow aws connection.")] = None,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """List local, Airflow's ssh connections, and the devices in recent records. None is contacted."""
    if phones:
        from airflow_edge_provider.cli.phones import list_phones

        with working():
            listings = list_phones(aws_conn_id)
        if as_json:
            print_json([each.to_dict() for each in listings])
        else:
            rows = [(each.name, each.os_version, each.architecture, each.availability) for each in listings]
            print_table(("phone", "os_version", "architecture", "availability"), rows)
        return
    if aws_conn_id:
        raise InputError("--aws-conn-id is for Device Farm", "add --phones")
    with working():
        known = [{"name": LOCAL, "kind": LOCAL, "address": sys.executable}, *_connections()]
    devices = {each["name"]: {**each, "last_record": None} for each in known}
    for row in islice(open_store(store, project).rows(), _RECENT_RECORDS):
        if name := row.get("device"):
            entry = devices.setdefault(
                name, {"name": name, "kind": "in records", "address": None, "last_record": None}
            )
            entry["last_record"] = entry["last_record"] or row["id"]
    if as_json:
        print_json(list(devices.values()))
    else:
        print_table(
            ("device", "kind", "address", "last record"), [list(each.values()) for each in devices.values()]
        )
