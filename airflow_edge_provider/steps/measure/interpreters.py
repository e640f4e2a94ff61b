"""Other Pythons on a device. What each has installed is learnt in a short job before the measuring one."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from airflow_edge_provider.engine.step import DeviceView, Plan, SavedNotes
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.jobs import Item, JobResult
from airflow_edge_provider.records import DeviceInfo, Value
from airflow_edge_provider.runtimes import catalog


class _Notes(Value):
    stage: Literal["interpreters"] = "interpreters"
    models: list[str]  # resolved once, since "latest" may move meanwhile


def plan_probe(
    device: DeviceView, pythons: Iterable[str], runtimes: Iterable[str], models: list[str]
) -> Plan:
    """``models`` are the ids of artifacts, which ``probed_models`` gives back."""
    names = sorted(set(runtimes))
    for name in names:
        if not runs_in_python(device.describe(name), name):
            cause = f"python does not apply to {catalog.RUNTIMES[name].title} on {device.name}"
            raise InputError(cause, "leave python out")
    items = [
        Item(name=python, runner="measure.run:describe", args={"python": python, "runtimes": names})
        for python in dict.fromkeys(pythons)
    ]
    return Plan(items=items, notes=_Notes(models=models))


def probed_models(notes: SavedNotes) -> list[str] | None:
    """None where the notes are those of another job."""
    return _Notes.model_validate(notes).models if notes.get("stage") == "interpreters" else None


def runs_in_python(device: DeviceInfo, runtime: str) -> bool:
    """False where a separate program does the timing, as trtexec does, and ``benchmark_model`` on a phone."""
    driver = importlib.import_module(f"{catalog.RUNTIMES[runtime].driver}.driver")
    on_phone = any(info.details.get("phone") for info in device.runtimes.values())
    return bool(device.python) and not on_phone and not hasattr(driver, "time_process")


@dataclass
class _OtherPython:
    name: str
    remote: bool
    python: str
    info: DeviceInfo

    def describe(self, *runtimes: str) -> DeviceInfo:
        for name in runtimes:
            if (found := self.info.runtimes[name]).version is None:
                title = catalog.RUNTIMES[name].title
                cause = f"{self.python} on {self.name} has no usable {title}: {found.problem}"
                raise InputError(cause, "install it for that interpreter, or name another")
        return self.info.model_copy(
            update={"runtimes": {name: self.info.runtimes[name] for name in runtimes}}
        )


def seen_by(device: DeviceView, changes: Mapping[str, object], probe: JobResult | None) -> DeviceView:
    """The device, with the runtimes of the ``python`` among these changes, if there is one."""
    if not (probe and (python := changes.get("python"))):
        return device
    info = DeviceInfo(name=device.name, **probe.require(str(python)).value)
    return _OtherPython(device.name, device.remote, str(python), info)
