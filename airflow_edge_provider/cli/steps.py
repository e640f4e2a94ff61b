"""A command for any step. Its flags come from the step's fields, so they match the operator's arguments."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from airflow_edge_provider.cli import flags
from airflow_edge_provider.cli.describe import print_record
from airflow_edge_provider.cli.devices import DEVICE_HELP, device_of, settings_flags
from airflow_edge_provider.cli.output import print_json, working
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.devices.address import KINDS
from airflow_edge_provider.engine.runner import Limits, open_runner
from airflow_edge_provider.engine.step import Step
from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.records import Record
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import RunOptions
from airflow_edge_provider.settings import open_store
from airflow_edge_provider.steps.latest import making_model
from airflow_edge_provider.store import Store

_EXPORT = "airflow_edge_provider.steps.export.step:ExportStep"


def _hosted(kind: type[Step]) -> dict[str, type[Step]]:
    """By kind of device: the step that takes this one's place, to build on that service."""
    name = f"{kind.__module__}:{kind.__name__}"
    found = [build.hosted for build in catalog.builds().values() if build.step == name and build.hosted]
    return {build.name: pkgutil.resolve_name(build.step) for build in found}


def _step(kind: type[Step], given: Mapping[str, Any]) -> Step:
    hosted = _hosted(kind)
    chosen = next((step for name, step in hosted.items() if name in given), kind)
    fields = chosen.model_fields
    for service, step in hosted.items():
        for name in sorted(given.keys() & {*kind.model_fields, *step.model_fields} - fields.keys()):
            cause = f"{flags.flag_of(name)} {'needs' if chosen is kind else 'does not go with'}"
            raise InputError(f"{cause} {flags.flag_of(service)}", "leave it out")
    return flags.step_from(chosen, given)


def _parameters(kind: type[Step]) -> list[inspect.Parameter]:
    hosted = _hosted(kind)
    fields = {name: field for step in (kind, *hosted.values()) for name, field in step.model_fields.items()}
    found = flags.parameters_for(fields)
    if kind.uses_device:
        found.insert(0, flags.option("device", str | None, DEVICE_HELP))
    if kind.uses_device or hosted:
        found.append(
            flags.option("lock_timeout_s", float | None, "How long to wait for the device. Default: 7200.")
        )
    found += settings_flags(KINDS if issubclass(kind, RunOptions) else hosted)
    return [
        *found,
        flags.option("timeout_s", float | None, "The job's deadline, once it has the device."),
        flags.option("name", str | None, "A name for the record."),
        flags.option(
            "tag", list[str] | None, "A tag for the record. Repeat it for more.", metavar="KEY=VALUE"
        ),
        flags.option("commit", str | None, "The model's commit. Default: that of its repository."),
        flags.option("check", bool, "Keep the records apart from the project's history.", default=False),
        flags.parameter("store", StoreOption, None),
        flags.parameter("project", ProjectOption, None),
        flags.parameter("as_json", JsonOption, False),
    ]


def _makes_model(kind: type[Step]) -> bool:
    steps = {_EXPORT, *(build.step for build in catalog.builds().values())}
    return f"{kind.__module__}:{kind.__name__}" in steps


def command_for(kind: type[Step]) -> Callable[..., None]:
    def command(**values: Any) -> None:
        given = flags.given_only(values)
        store = open_store(given.get("store"), given.get("project"))
        moves_latest = _makes_model(kind) and not given["check"]
        with making_model(store, str(given.get("model"))) if moves_latest else nullcontext():
            run(given, store)

    def run(given: Mapping[str, Any], store: Store) -> None:
        step = _step(kind, given)
        labels = Labels(
            name=given.get("name"),
            tags=flags.parse_pairs(given.get("tag")),
            commit=given.get("commit"),
            check=given["check"],
        )
        limits = Limits(given.get("timeout_s"), given.get("lock_timeout_s"))
        with working():  # a connection id imports Airflow, which logs to standard output
            device = device_of(given)
        as_json = given["as_json"]
        with open_runner(step, store, device, labels, limits) as runner:
            try:
                with working():
                    record = runner.run()
            except EdgebenchError as error:
                failure = runner.record_failure(error)
                if as_json and not isinstance(error, InputError):
                    print_json(failure.to_dict())
                raise type(error)(failure.cause, failure.remedy) from None
        assert isinstance(record, Record)
        print_record(record, as_json)
        step.enforce(record)

    flags.set_parameters(command, _parameters(kind))
    command.__doc__ = kind.__doc__
    return command
