"""A fleet's tasks: an export per model, a build per variant, a task per cell, the report and the gate."""

from __future__ import annotations

import json
import os
import pkgutil
import re
import sys
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import pendulum
from airflow.sdk import DAG, Asset, BaseOperator, TaskGroup
from airflow.sdk.timezone import coerce_datetime

from airflow_edge_provider import operators
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.fleet.config import Fleet, FleetCell, FleetDevice, load_fleet
from airflow_edge_provider.fleet.options import has_template
from airflow_edge_provider.fleet.selection import select
from airflow_edge_provider.night.options import ReportOptions
from airflow_edge_provider.operators.base import RemoteOperator
from airflow_edge_provider.operators.cells import CellsOperator


def _load(path: str | os.PathLike[str]) -> Fleet:
    """A relative path starts at the DAG file, since Airflow's working folder could be anywhere."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("airflow_edge_provider.", "airflow.")
    ):
        frame = frame.f_back
    beside = Path(frame.f_code.co_filename).parent / path
    return load_fleet(Path(path) if Path(path).exists() and not beside.exists() else beside)


def _identifier(name: str, ascii_only: bool = False) -> str:
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII if ascii_only else 0).strip("_")[:80] or "unnamed"


class FleetTaskGroup(TaskGroup):
    """A fleet file's tasks, inside your own DAG. The file's ``schedule`` and ``dag_id`` do not apply.

    ``report`` and ``gate`` are its last two tasks, and ``exports`` maps each model's name to its first.

    :param path: The fleet file. A relative path starts at the DAG file.
    :param group_id: The prefix of the tasks' ids.
    :param deferrable: Whether tasks wait for remote devices in the triggerer.
    :param check: Judge a change against the baselines, and leave the project's history as it is.
    :param models: For a check: only these models.
    :param devices: For a check: only these devices.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        group_id: str = "fleet",
        *,
        deferrable: bool = True,
        check: bool = False,
        models: Sequence[str] = (),
        devices: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        fleet = select(_load(path), check=check, models=models, devices=devices)
        super().__init__(group_id=group_id, **kwargs)
        tasks = _Tasks(fleet, self, deferrable, check)
        self.exports, self.report, self.gate = tasks.exports, tasks.report, tasks.gate


def fleet_dag(
    path: str | os.PathLike[str],
    *,
    deferrable: bool = True,
    check: bool = False,
    models: Sequence[str] = (),
    devices: Sequence[str] = (),
    **dag_kwargs: Any,
) -> DAG:
    """The DAG of a fleet file.

    :param path: The fleet file. A relative path starts at the DAG file.
    :param deferrable: Whether tasks wait for remote devices in the triggerer.
    :param check: Judge a change against the baselines, and leave the project's history as it is.
        The DAG's id then ends in ``_check``, and it has no schedule.
    :param models: For a check: only these models.
    :param devices: For a check: only these devices.
    :param dag_kwargs: Arguments of ``DAG``, which override the file's.
    """
    fleet = select(_load(path), check=check, models=models, devices=devices)
    return build_dag(fleet, deferrable, dag_kwargs, check=check)


def build_dag(
    fleet: Fleet,
    deferrable: bool,
    dag_kwargs: dict[str, Any],
    *,
    check: bool = False,
    ascii_ids: bool = False,
) -> DAG:
    """``ascii_ids`` is for ``airflow dags test``, which loses the XComs of a task such as ``café.export``."""
    file = fleet.file
    # A cron schedule is in the time zone of the start date.
    start = coerce_datetime(datetime(2026, 1, 1), pendulum.timezone(file.timezone) if file.timezone else None)
    arguments = {
        "dag_id": file.dag_id or f"edgebench_{_identifier(file.project or 'fleet')}",
        "schedule": _schedule(fleet, start),
        "start_date": start,
        "catchup": False,
        "max_active_runs": 1,
        "dagrun_timeout": timedelta(seconds=file.night_timeout_s),  # or one stuck task stops all later nights
        "tags": ["edgebench"],
    }
    if check:
        arguments |= {"dag_id": f"{arguments['dag_id']}_check", "schedule": None}
    with DAG(**(arguments | dag_kwargs)) as dag:
        _Tasks(fleet, dag.task_group, deferrable, check, ascii_ids)
    return dag


def _reference(asset: str) -> Any:
    """A second definition of an asset would clash with its producer's, so a fleet only refers to it."""
    if "://" not in asset:
        return Asset.ref(name=asset)
    try:
        return Asset.ref(uri=Asset(asset).uri)  # normalized, as the producer's is
    except ValueError as error:
        raise InputError(f"assets: {error}", "give the asset's name or URI, as its producer has it") from None


def _schedule(fleet: Fleet, start: pendulum.DateTime) -> Any:
    if not fleet.file.assets:
        return fleet.file.schedule
    from airflow.sdk import AssetAny, AssetOrTimeSchedule, CronTriggerTimetable

    assets = AssetAny(*map(_reference, fleet.file.assets))
    if not fleet.file.schedule:
        return assets
    return AssetOrTimeSchedule(
        timetable=CronTriggerTimetable(fleet.file.schedule, timezone=start.timezone or "UTC"), assets=assets
    )


def _commit(commit: str | None) -> dict[str, Any]:
    """Only exports and the report are given it. Builds and measurements take their model's."""
    return {"commit": commit} if commit else {}


def _from_source(cell: FleetCell) -> bool:
    return bool(cell.build and cell.build.step.from_source)


class _Tasks:
    def __init__(
        self, fleet: Fleet, root: TaskGroup, deferrable: bool, check: bool, ascii_ids: bool = False
    ) -> None:
        self._ascii_ids = ascii_ids
        self._fleet, self._root, self._deferrable = fleet, root, deferrable
        # For package.module:function beside the fleet file. A task runs this too, as it parses its DAG.
        if str(fleet.folder) not in sys.path:
            sys.path.append(str(fleet.folder))
        self._night_cells = sum(len(device.cells) for device in fleet.devices.values())
        self._taken = {(root.group_id, "report"), (root.group_id, "gate")}
        self._builds: dict[str, BaseOperator] = {}
        file = fleet.file
        self._common = file.model_dump(
            include={"project", "store", "store_conn_id", "tags"}, exclude_none=True
        )
        self._common |= {"dag": root.dag} | ({"check": True} if check else {})
        retrying = {"retries": file.retries, "retry_delay": timedelta(seconds=file.retry_delay_s)}
        inherited = {*getattr(root.dag, "default_args", {}), *root.default_args}
        self._common |= {key: value for key, value in retrying.items() if key not in inherited}
        self._groups = {
            model: TaskGroup(self._name(root, model), parent_group=root, dag=root.dag)
            for model in fleet.exports
        }
        cells = [cell for device in fleet.devices.values() for cell in device.cells]
        unexported = {cell.model for cell in cells} - {cell.model for cell in cells if not _from_source(cell)}
        self.exports = {
            model: self._add(
                operators.ExportOnnxOperator, self._groups[model], "export", **self._source(model) | arguments
            )
            for model, arguments in fleet.exports.items()
            if model not in unexported
        }
        measuring = [
            task for name, device in fleet.devices.items() for task in self._device_tasks(name, device)
        ]
        judging = file.model_dump(include=set(ReportOptions.model_fields))
        self.report = operators.FleetReportOperator(
            task_id="report", task_group=root, **judging, **_commit(file.commit), **self._common
        )
        self.report.set_upstream(measuring)
        self.gate = operators.RegressionGateOperator(task_id="gate", task_group=root, **self._common)
        self.gate.set_upstream(self.report)

    def _name(self, group: TaskGroup, wanted: str) -> str:
        name = base = _identifier(wanted, self._ascii_ids)
        count = 1
        while (group.group_id, name) in self._taken:
            count += 1
            name = f"{base}_{count}"
        self._taken.add((group.group_id, name))
        return name

    def _add(self, kind: type[BaseOperator], group: TaskGroup, wanted: str, /, **arguments: Any) -> Any:
        task = kind(task_id=self._name(group, wanted), task_group=group, **(self._common | arguments))
        # Any option may be a template. The names of models, devices and variants are plain text.
        templated = [key for key, value in arguments.items() if has_template(value)]
        fields = dict.fromkeys([*task.template_fields, *templated])
        task.template_fields = [key for key in fields if key not in ("name", "cells")]
        return task

    def _source(self, model: str) -> dict[str, Any]:
        """The arguments of a task that reads the model's source."""
        file, export = self._fleet.file, self._fleet.exports[model]
        commit = _commit(file.models[model].commit or file.commit)
        return {"name": model, "model": export["model"], "timeout_s": export["timeout_s"], **commit}

    def _placement(self, device: FleetDevice) -> dict[str, Any]:
        given = device.entry.model_dump(
            include={"queue", "pool", "timeout_s", "lock_timeout_s"}, exclude_none=True
        )
        return {"device": device.address.written, "deferrable": self._deferrable, **given}

    def _chain(self, name: str, device: FleetDevice, cell: FleetCell) -> list[BaseOperator]:
        """The tasks that make a cell's artifact. Devices that ask for the same build share it."""
        before, build = [] if _from_source(cell) else [self.exports[cell.model]], cell.build
        if build is None:
            return before
        key = json.dumps(
            [cell.model, build.step.name, build.options, build.on_device and name], sort_keys=True
        )
        if key not in self._builds:
            group, wanted = self._groups[cell.model], f"build_{cell.variant}"
            if build.on_device:
                wanted += f"_on_{name}"
            elif (group.group_id, _identifier(wanted)) in self._taken:
                wanted += f"_for_{name}"
            arguments = build.options | (self._placement(device) if build.on_device else {})
            kind = pkgutil.resolve_name(build.step.operator)
            if issubclass(kind, RemoteOperator):  # also one that builds on a service
                arguments["deferrable"] = self._deferrable
            arguments |= {"model": before[0].output} if before else self._source(cell.model)
            self._builds[key] = task = self._add(kind, group, wanted, multiple_outputs=False, **arguments)
            task.device_name = name if build.on_device else None
            self.exports.setdefault(cell.model, self._builds[key])
        return [*before, self._builds[key]]

    def _device_tasks(self, name: str, device: FleetDevice) -> list[BaseOperator]:
        placement, kind = self._placement(device), device.address.kind
        if kind.billed:
            limits = [limit for limit in (self._billed_share_s(device), device.entry.timeout_s) if limit]
            placement["timeout_s"] = min(limits, default=None)
        if kind.many_cells:
            placement["trigger_rule"] = "all_done"  # one failed build must not cost the other cells
            batches = [(self._root, f"{kind.name}_{name}", device.cells)]
        else:
            batches = [
                (self._groups[cell.model], f"{cell.variant}_on_{name}", [cell]) for cell in device.cells
            ]
        tasks, shared = [], {"device": name, "optional": device.entry.optional}
        for group, wanted, cells in batches:
            chains = [self._chain(name, device, cell) for cell in cells]
            task = self._add(
                CellsOperator,
                group,
                wanted,
                cells=[
                    {"model": cell.model, "variant": cell.variant, "budget": cell.budget, **shared}
                    for cell in cells
                ],
                options=[cell.options for cell in cells],
                chains=[[step.task_id for step in chain] for chain in chains],
                night_cells=self._night_cells,
                **placement,
            )
            task.device_name = name
            task.set_upstream(list({chain[-1].task_id: chain[-1] for chain in chains}.values()))
            tasks.append(task)
        return tasks

    def _billed_share_s(self, device: FleetDevice) -> float | None:
        """A minute for each billed device, and the rest of the night's cap by their number of cells."""
        minutes = self._fleet.file.max_device_minutes
        if minutes is None:
            return None
        cells = [len(other.cells) for other in self._fleet.devices.values() if other.address.kind.billed]
        return 60 * (1 + (minutes - len(cells)) * len(device.cells) / sum(cells))
