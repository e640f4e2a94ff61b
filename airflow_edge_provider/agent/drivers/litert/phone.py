"""LiteRT on an Android phone: the agent stays on a host, and starts benchmark_model through adb."""

from __future__ import annotations

import copy
import time
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, cast

from ...blobs import file_hash
from ...measure import cpus
from ...measure import run as measure
from ...protocol import DeviceState, Invoked, MeasureArgs, Measurement, Pace
from ...task import Task, WorkError
from . import benchmark
from .adb import FOLDER, Adb
from .benchmark import Delegation, Layers, LiteRTProcess, LiteRTSubject
from .log import Report

RUNNERS = ("measure.run:run", "drivers.litert.driver:invoke")
PAIRED_BUDGET_S = 30
# Of the time that an item may take, the share after which a comparison starts no further process.
_TIMING_SHARE = 0.6
# The share that may go to waiting for a hot phone, which is billed like any other time.
_SETTLE_SHARE = 0.25
_SETTLE_POLL_S = 2
_HOT_BATTERY_C = 40  # whatever the thermal status, which some phones lack and others never raise
_HEAT_KEYS = ("thermal_status", "battery_temperature_c")
_LOW_BATTERY_PERCENT = 15
_PROPERTIES = {"build": "ro.build.fingerprint", "model": "ro.product.model", "soc": "ro.soc.model"}
# No warm-up: the program resets no variables, so that run's state would reach the outputs.
_ONCE = ("--num_runs=1", "--min_secs=0", "--warmup_runs=0", "--warmup_min_secs=0")


class Phone:
    """A driver, as ``task.py`` describes one. It lasts for a job, so each model is pushed once."""

    def __init__(self, adb: Adb, program: Path, libraries: list[Path]) -> None:
        self.adb = adb
        self.identity: dict[str, str | None] = {}
        self._tools = {"benchmark_model": program, **{library.name: library for library in libraries}}
        self._models: dict[str, str] = {}  # path on the host -> name on the phone
        self._batches: dict[str, tuple[tuple[str, int], list[tuple[str, benchmark.Shape]]]] = {}

    def install(self) -> None:
        if not self.identity:
            self.adb.run(["mkdir", "-p", FOLDER], inside=False)
            hashes = {name: file_hash(path) for name, path in self._tools.items()}
            for name, path in self._tools.items():
                self.adb.place(path, name, hashes[name])
            self.adb.run(["chmod", "755", "benchmark_model"])
            self.identity = dict(zip(_PROPERTIES, self.adb.properties(_PROPERTIES.values())))
            self.identity["benchmark_model_sha256"] = hashes["benchmark_model"]

    def task_for(self, task: Task, end: float, items_left: int) -> PhoneTask:
        """The task on this phone, with its part of the time until ``end``, on the monotonic clock."""
        left_s = end - time.monotonic()
        # A model that hangs must leave time for the ones after it.
        self.adb.deadline = end - (left_s / 3 if items_left > 1 else 0)
        folders = task.work_dir, task.scratch, task.out
        return PhoneTask(*folders, task.log, task.settings, self, left_s / items_left)

    @cached_property
    def _layout(self) -> cpus.Layout:
        return self.adb.layout()

    def time_process(self, task: Task, subject: LiteRTSubject, pace: Pace) -> LiteRTProcess:
        report = self._run(task, subject, benchmark.timing_flags(pace))
        assert report.summary
        delegation = Delegation(complete=report.complete, replaced=report.replaced, refusals=report.refusals)
        return {
            "blocks": [],  # the program prints statistics only
            "summary": report.summary,
            "load_ms": report.load_ms,
            "first_ms": report.first_ms,
            "peak_memory_mb": report.memory_mb,
            "delegation": delegation,
        }

    def layers(self, task: PhoneTask, subject: LiteRTSubject) -> Layers:
        # A layer pass that hangs must not take the time of the next items.
        self.adb.deadline = min(self.adb.deadline, time.monotonic() + task.share_s)
        info = task.out / f"layers{len(list(task.out.glob('*.pb')))}.pb"
        try:
            self.adb.run(["rm", "-f", info.name])
            report = self._run(task, subject, benchmark.layer_flags(info.name))
            if self.adb.run(["test", "-s", info.name])[1] == 0:
                self.adb.pull(info.name, info)
        except Exception as error:  # noqa: BLE001 - the timed runs are paid for, and stand without the layers
            return {"problem": str(error)}
        return {"rows": report.rows, "runtime_info": info.name if info.exists() else None}

    def invoke(self, task: Task, subject: LiteRTSubject) -> Invoked:
        subject = task.resolve(subject)
        with zipfile.ZipFile(subject["inputs"]) as archive:
            batches = {member.split("/")[0] for member in archive.namelist()}
        names = [f"outputs{n}.bin" for n in range(len(batches))]
        for batch, name in enumerate(names):
            self.adb.run(["rm", "-f", "outputs.bin"])
            self._run(task, subject, [*_ONCE, "--output_filepath=outputs.bin"], batch)
            self.adb.pull("outputs.bin", task.out / name)
        return {"raw_outputs": names}

    def stage(self, task: Task, subject: LiteRTSubject, batch: int = 0) -> list[str]:
        """Put the model and one batch on the phone, if need be, and return the flags that name them."""
        if (library := subject.get("library")) and "/" not in library and library not in self._tools:
            # An earlier job may have left one of that name.
            remedy = "add its path to adb_libraries, or give its full path on the phone"
            raise WorkError(f"the delegate {library} is not among the phone's libraries", remedy, "input")
        if subject["model"] not in self._models:
            sha256 = file_hash(Path(subject["model"]))
            name, cached = f"model{len(self._models)}.tflite", f"{sha256[:16]}.tflite"
            self.adb.place(Path(subject["model"]), cached, sha256)
            self.adb.run(["rm", "-f", name])  # so that a link that fails leaves no earlier job's model
            self.adb.run(["ln", "-s", cached, name])
            self._models[subject["model"]] = name
        model = self._models[subject["model"]]
        # Taken out meanwhile, since a push that fails leaves the files of two batches mixed.
        present, inputs = self._batches.pop(model, (None, []))
        if present != (wanted := (subject["inputs"], batch)):
            files = benchmark.unpack_batch(
                Path(subject["inputs"]), batch, subject["input_names"], task.scratch
            )
            inputs = [(f"{model}-{path.name}", shape) for path, shape in files]
            for path, _ in files:
                self.adb.push(path, f"{model}-{path.name}")
        self._batches[model] = wanted, inputs
        return benchmark.model_flags(subject, model, inputs)

    def _run(self, task: Task, subject: LiteRTSubject, flags: list[str], batch: int = 0) -> Report:
        flags = self.stage(task, subject, batch) + flags
        pin = []
        if cores := subject.get("cores"):
            pin = ["taskset", f"{sum(1 << cpu for cpu in cpus.choose(cores, self._layout)):x}"]
        text, code = self.adb.run_limited([*pin, "./benchmark_model", *flags])
        task.say(f"$ benchmark_model {' '.join(flags)}\n{text}")
        return benchmark.checked(subject, text, code)


def _heat(state: DeviceState) -> str | None:
    status, degrees = state.get("thermal_status"), state.get("battery_temperature_c") or 0
    if status:
        return f"thermal status {status}"
    return f"battery at {degrees:.0f} °C" if degrees >= _HOT_BATTERY_C else None


@dataclass
class PhoneTask(Task):
    """An item whose model runs on a phone."""

    phone: Phone
    share_s: float  # the item's part of the time that the job has left

    def run(self, runner: str, args: Any) -> object:
        if runner not in RUNNERS:
            raise WorkError(
                f"a phone cannot run {runner}", "phones profile and invoke .tflite models only", "input"
            )
        self.phone.install()
        value = self._measure(args) if runner == "measure.run:run" else self.phone.invoke(self, args)
        return {**value, "phone": self.phone.identity}

    def _measure(self, args: MeasureArgs) -> Measurement:
        if (duration_s := args["duration_s"]) > self.share_s:
            cause = f"duration_s is {duration_s:g}, but this model has {self.share_s:.0f} s of the phone"
            raise WorkError(cause, "raise the job's time limit, or lower duration_s", "input")
        for subject in args["subjects"]:  # before the phone cools, and outside the comparison's budget
            self.phone.stage(self, cast(LiteRTSubject, self.resolve(subject)))
        args = copy.copy(args)
        args["settle_s"] = min(args["settle_s"], self.share_s * _SETTLE_SHARE)
        args["budget_s"] = min(args["budget_s"] or PAIRED_BUDGET_S, self.share_s * _TIMING_SHARE)
        return measure.run(self, args, sensors=self)

    def driver(self, runtime: str) -> Phone:
        return self.phone

    def settle(
        self, limit_s: float, say: Callable[[str], None], busy_limit_s: float
    ) -> tuple[DeviceState, list[str]]:
        end = time.monotonic() + limit_s
        while (heat := _heat(state := self._state())) and (left_s := end - time.monotonic()) > 0:
            say(f"waiting for the phone to cool ({heat})")
            time.sleep(min(_SETTLE_POLL_S, left_s))
        return state, []

    def after_measuring(self, before: DeviceState) -> tuple[DeviceState, list[str]]:
        after = self._state()
        status = max(state.get("thermal_status") or 0 for state in (before, after))
        warnings = [f"the phone was throttling (thermal status {status} of 6)"] if status else []
        if not status and (heat := _heat(before) or _heat(after)):
            warnings.append(f"the phone was hot ({heat})")
        if (percent := after.get("battery_percent")) is not None and percent <= _LOW_BATTERY_PERCENT:
            warnings.append(f"the phone's battery was at {percent}%, where phones slow down to save power")
        if any(all(state.get(key) is None for key in _HEAT_KEYS) for state in (before, after)):
            warnings.append("the phone's state could not be read, so it may have been throttling")
        return after, warnings

    def _state(self) -> DeviceState:
        try:
            return self.phone.adb.state()
        except WorkError as error:
            self.say(str(error))
            return {}
