"""The ``measure`` runner: time one model, or several side by side, and read all that goes with it."""

from __future__ import annotations

import statistics
import sys
from contextlib import ExitStack
from typing import Any, cast

from ..protocol import DeviceState, Invoked, MeasureArgs, MeasuredSubject, Measurement, Subject, Telemetry
from ..task import Task, Worker, WorkError, driver, optional
from . import energy, gpu_telemetry, pairing, state, sustained
from .rounds import Rounds

_POINT_SHARE = 1 / 3  # of the time left, so that a sweep's point that hangs leaves some to the others


def run(task: Task, args: MeasureArgs, sensors: state.Sensors = state) -> Measurement:
    subjects = [task.resolve(subject) for subject in args["subjects"]]
    sustained.check_time(args["duration_s"])
    if args["sweep"]:
        task.call_share = _POINT_SHARE
    rounds = Rounds(task, subjects, args)
    before: DeviceState = {}
    after: DeviceState = {}
    telemetry: Telemetry = {}
    warnings: list[str] = []
    with optional("the device's state before measuring is unknown", warnings):
        # Interleaved models meet the same load, so the time is better spent measuring than waiting it out.
        busy_limit_s = 0 if rounds.interleaved else state.BUSY_WAIT_S
        before, problems = sensors.settle(args["settle_s"], task.say, busy_limit_s)
        warnings += problems
    watching = ExitStack()
    for subject in subjects:
        if gpu_telemetry.applies(task, subject):
            with optional("no GPU telemetry", warnings):
                telemetry = watching.enter_context(task.driver(subject["runtime"]).watch(task))
            break
    try:
        rounds.run()
    finally:
        with optional("no GPU telemetry", warnings):
            watching.close()
    with optional("the device's state after measuring is unknown", warnings):
        after, problems = sensors.after_measuring(before)
        warnings += problems
    measured: list[MeasuredSubject] = []
    for index, subject in enumerate(subjects):
        measured.append({"processes": rounds.processes[index], "layers": None, "warnings": []})
        if index in rounds.problems:
            measured[-1]["problem"] = rounds.problems[index]
            continue
        _add_layers(task.for_subject(subject), subject, measured[-1], args)
        if args["energy"] and sensors is state:  # this machine's sensors say nothing of a phone
            with optional("no energy figure", measured[-1]["warnings"]):
                if drawn := energy.measure(task.for_subject(subject), subject):
                    measured[-1]["energy"] = drawn
    found: Measurement = {
        "subjects": measured,
        "interleaved": rounds.interleaved,
        "state": {"before": before, "after": after},
        "telemetry": telemetry,
        "warnings": warnings,
        "alpha": args["alpha"],
        "error_share": rounds.error_share,
    }
    if args["duration_s"]:  # last, since it heats the device
        found["sustained"] = sustained.run(task.for_subject(subjects[-1]), subjects[-1], args, sensors)
    return found


def _add_layers(task: Task, subject: Subject, measured: MeasuredSubject, args: MeasureArgs) -> None:
    wanted, loss = args["layers"], "no layer times"
    if subject.get("accelerated"):  # only the layers show whether an accelerator took any of the model
        wanted, loss = True, f"{loss}, and it is unknown which layers the accelerator took"
    elif wanted and "usual_ms" in args:
        low_ms, high_ms = args["usual_ms"]
        if low_ms <= statistics.median(map(pairing.process_median, measured["processes"])) <= high_ms:
            wanted, measured["layers_skipped"] = False, True
    if wanted:
        task.say("timing the layers")
        with optional(loss, measured["warnings"]):
            measured["layers"] = task.driver(subject["runtime"]).layers(task, subject)


def invoke_noting_install(task: Task, args: dict[str, Any]) -> Invoked:
    """A runner around the ``runner`` that ``args`` name. It adds which install of the runtime that met."""
    install = f"{sys.executable} {driver(args['runtime']).fingerprint(task.settings)}"
    return {**cast(Invoked, task.run(args["runner"], args)), "install": install}


def describe(task: Task, args: dict[str, Any]) -> object:
    """A runner: the device and these ``runtimes``, as the interpreter ``python`` sees them."""
    try:
        with Worker(task.scratch, task.log, args["python"]) as worker:
            return worker.call("job.describe:describe", task.settings, args["runtimes"])
    except (OSError, WorkError) as error:
        remedy = "give the whole path of a Python 3.8 or later that is on the device"
        raise WorkError(
            f"the interpreter {args['python']} does not start: {error}", remedy, "input"
        ) from error
