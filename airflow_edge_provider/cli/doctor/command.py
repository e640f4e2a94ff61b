"""The command: its flags, its question about money, and its tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import typer

from airflow_edge_provider.cli import flags
from airflow_edge_provider.cli.devices import DEVICE_HELP, device_of, settings_flags
from airflow_edge_provider.cli.doctor.bug_report import create_report, write_report
from airflow_edge_provider.cli.doctor.trials import JOB_MINUTES, TargetResult, Trials
from airflow_edge_provider.cli.output import print_json, print_line, print_pairs, print_table, working
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.devices.address import KINDS
from airflow_edge_provider.devices.base import Device
from airflow_edge_provider.devices.blocking import BlockingDevice
from airflow_edge_provider.errors import InputError, JobError, nearest
from airflow_edge_provider.records import DeviceInfo
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import Diagnostic, RunOptions, load_runtime
from airflow_edge_provider.steps.trial.step import STEPS, StepResult

_STEPS = ("build", *STEPS)
_ONLY_WITH_TRY = ("runtime", "target", "target_options", "yes")


def doctor(**values: Any) -> None:
    """Say what a device has and lacks, with the remedy. With --try, also run a tiny model on it.

    Exits with 1 if it has no runtime at all, or if a step that was tried fails.
    """
    given = flags.given_only(values)
    if "address" in given and given.setdefault("device", given["address"]) != given["address"]:
        raise InputError("DEVICE and --device name two devices", "give one of them")
    if not given["try_it"] and (stray := [name for name in _ONLY_WITH_TRY if given.get(name)]):
        raise InputError(f"{flags.flag_of(stray[0])} is for --try", "add --try")
    if given.get("runtime", "") not in ("", *catalog.RUNTIMES):
        raise InputError(
            f"there is no runtime {given['runtime']!r}", nearest(given["runtime"], catalog.RUNTIMES)
        )
    if "target_options" in given:
        field = RunOptions.model_fields["target_options"]
        given["target_options"] = flags.value_for("target_options", field, given["target_options"])
    with working():  # a connection id imports Airflow, which logs to standard output
        device = device_of(given)
    if given["try_it"]:
        _try(device, partial(device_of, given), given)
        return
    info = _describe(device)
    if given["as_json"]:
        print_json(_as_dict(info))
    else:
        _print_device(info)
    _usable_runtimes(info)


flags.set_parameters(
    doctor,
    [
        flags.parameter(
            "address", Annotated[str | None, typer.Argument(metavar="[DEVICE]", help=DEVICE_HELP)], None
        ),
        flags.option("device", str | None, "The same, as in the other commands."),
        flags.option(
            "try_it",
            bool,
            "Build, invoke and profile a tiny model on every runtime and target, and write a bug report.",
            "--try",
            default=False,
        ),
        flags.option("runtime", str | None, "With --try: only this runtime."),
        flags.option("target", str | None, "With --try: only this target."),
        flags.parameter_for("target_options", RunOptions.model_fields["target_options"]),
        flags.option("yes", bool, "With --try: accept the cost of a billed device.", default=False),
        *settings_flags(KINDS),
        flags.parameter("store", StoreOption, None),
        flags.parameter("project", ProjectOption, None),
        flags.parameter("as_json", JsonOption, False),
    ],
)


def _describe(device: Device) -> DeviceInfo:
    with working(), BlockingDevice(device) as reached:
        return reached.describe(*([device.kind.runtime] if device.kind.runtime else catalog.RUNTIMES))


def _diagnostics(info: DeviceInfo) -> list[Diagnostic]:
    rows = []
    for name, found in info.runtimes.items():
        runtime = load_runtime(name)
        if found.version:
            rows += [
                Diagnostic(runtime.title, True, runtime.summarize(found)),
                *runtime.optional_parts(found),
            ]
        else:
            rows.append(Diagnostic(runtime.title, False, found.problem or "not found", runtime.remedy(found)))
    return rows


def _usable_runtimes(info: DeviceInfo) -> list[str]:
    if names := [name for name, found in info.runtimes.items() if found.version]:
        return names
    raise JobError(f"{info.name} has no runtime to measure with", _diagnostics(info)[0].remedy or "")


def _as_dict(info: DeviceInfo) -> dict[str, Any]:
    return info.to_dict() | {"checks": [one._asdict() for one in _diagnostics(info)]}


def _print_device(info: DeviceInfo) -> None:
    hardware = {key.replace("_mb", " (MB)"): value for key, value in info.hardware.items()}
    print_pairs({"device": info.name, **hardware, "os": info.os, "python": info.python})
    print()
    rows = [
        (name, "ok" if ok else "missing", detail, remedy or "")
        for name, ok, detail, remedy in _diagnostics(info)
    ]
    print_table(("part", "state", "detail", "remedy"), rows)


def _try(device: Device, open_again: Callable[[], Device], given: Mapping[str, Any]) -> None:
    if device.kind.billed:
        _confirm_cost(device, given["yes"])
    path, trials = create_report(), Trials(open_again)
    found: dict[str, Any] = {}
    try:
        info = _describe(device)
        found["device"] = _as_dict(info)
        if not given["as_json"]:
            _print_device(info)
        with working():
            for runtime in map(
                load_runtime, [given["runtime"]] if "runtime" in given else _usable_runtimes(info)
            ):
                runtime.installed(info)
                targets = [given["target"]] if "target" in given else runtime.targets(info)
                trials.run(runtime, targets, given.get("target_options", {}))
    except Exception as error:
        found["error"] = StepResult.of_error(error).to_dict()
        raise
    finally:  # also after Ctrl-C, which is how a hang ends
        found["trials"] = [_trial_as_dict(result) for result in trials.results]
        write_report(path, found, trials.logs)
        if trials.results and not given["as_json"]:
            _print_trials(trials.results)
        print_line(f"\nFor a bug report: {path}", stderr=True)
    if given["as_json"]:
        print_json(found["device"] | {"trials": found["trials"], "report": str(path)})
    if failed := [result for result in trials.results if result.failed_steps]:
        places = (
            f"{' and '.join(one.failed_steps)} failed for {one.runtime} on {one.target}" for one in failed
        )
        raise JobError(
            "; ".join(places), "follow the remedies given for each, or send that file with a bug report"
        )


def _confirm_cost(device: Device, accepted: bool) -> None:
    kind = device.kind
    cost = f"{kind.title} bills this: one run of at most {JOB_MINUTES} device minutes on {device.name}"
    if kind.usd_per_minute:
        cost += f", which is about USD {JOB_MINUTES * kind.usd_per_minute:.2f} at the metered price"
    print_line(f"{cost}.", stderr=True)
    try:
        if not accepted:
            typer.confirm("Go on?", abort=True, err=True)
    except typer.Abort:
        raise InputError("the cost was not accepted, so nothing was run", "answer y, or add --yes") from None


def _trial_as_dict(result: TargetResult) -> dict[str, Any]:
    steps = {name: result.steps[name].to_dict() if name in result.steps else None for name in _STEPS}
    return {"runtime": result.runtime, "target": result.target, "ok": not result.failed_steps, **steps}


def _print_trials(results: list[TargetResult]) -> None:
    rows = []
    for one in results:
        states = {name: "ok" if result.ok else "FAILED" for name, result in one.steps.items()}
        detail = "" if one.failed_steps else one.steps["profile"].detail
        rows.append((one.runtime, one.target, *(states.get(name, "not run") for name in _STEPS), detail))
    print()
    print_table(("runtime", "target", *_STEPS, "detail"), rows)
    # A build serves all targets, and invoke and profile often fail alike, so each cause is printed once.
    places: dict[tuple[str, str], list[str]] = {}
    for one in results:
        for name in one.failed_steps:
            failure = one.steps[name]
            places.setdefault((failure.detail, failure.remedy), []).append(
                f"{one.runtime} {one.target} {name}"
            )
    for (cause, remedy), where in places.items():
        print_line(f"\n{', '.join(where)}: {cause}", "red")
        if remedy:
            print_line(f"Remedy: {remedy}")
