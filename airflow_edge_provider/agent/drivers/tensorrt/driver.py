"""Build, time and invoke engines with trtexec. It needs neither numpy nor TensorRT's Python package.

The controller chooses the flags, since they depend on the version. A subject's ``inputs`` is a zip,
in which ``batches.json`` lists the batches.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import statistics
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, NamedTuple, TypedDict

from ...measure.gpu_telemetry import watch
from ...protocol import Invoked, Pace, Process, Subject
from ...task import Task, WorkError
from . import output
from .failures import diagnose
from .installs import environment, fingerprint, probe

__all__ = ["build", "fingerprint", "invoke", "layers", "probe", "time_process", "watch"]

ENGINE = "model.engine"
LOG = "trtexec.log"
LAYER_INFO = "layers.json"
OUTPUTS = "outputs.zip"
WARM_UP_MS = 200
MIN_RUNS = 10
# trtexec's count of warm-up runs can be off by one or two, as it keeps two runs in flight.
_SPARE_RUNS = 3
_TYPE_BYTES = {"fp32": 4, "fp16": 2, "int64": 8, "int32": 4, "int8": 1, "uint8": 1, "bool": 1}
_ONCE = ["--warmUp=0", "--duration=0", "--iterations=1"]


class Command(TypedDict):
    trtexec: str
    version: str
    flags: list[str]


class BuildArgs(Command):
    files: list[list[str]]  # each a flag and a file of the job
    timing_cache: str  # the name of a cache on the device


class EngineSubject(Subject, Command):
    plugins: list[list[str]]  # each a flag and a path beside the engine
    streams_flag: str | None
    raw_outputs: bool


class BatchEntry(TypedDict):
    flags: list[str]
    names: list[str]  # of the inputs
    files: list[str]


class EngineProcess(Process, total=False):
    gpu_memory_mb: float | None
    gpu_uuid: str | None
    compute_ms: float
    h2d_ms: float
    d2h_ms: float
    enqueue_ms: float | None
    qps: float | None
    warning: str


class Run(NamedTuple):
    log: str
    peak_memory_mb: float


def build(task: Task, args: BuildArgs) -> dict[str, float]:
    kept = task.work_dir / "files" / args["timing_cache"] / "timing.cache"
    # trtexec rewrites the cache in place, and a build that is killed must not damage it.
    working = task.scratch / "timing.cache"
    if kept.exists():
        shutil.copyfile(kept, working)
    flags = [
        *(f"{flag}={task.file(ref)}" for flag, ref in args["files"]),
        *args["flags"],
        f"--timingCacheFile={working}",
        f"--saveEngine={task.out / ENGINE}",
        f"--exportLayerInfo={task.out / LAYER_INFO}",
    ]
    task.say(f"building with TensorRT {args['version']}: {' '.join(args['flags'])}")
    log = _trtexec(task, args, flags, task.scratch).log
    if "Calibrated batch" in log:
        raise WorkError(
            "trtexec ignored the calibration cache and calibrated on random data",
            "give calibration data instead of calibration_cache",
            "input",
        )
    _expect(task.out / ENGINE)
    if working.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(working, kept.with_suffix(".new"))
        os.replace(kept.with_suffix(".new"), kept)
        os.utime(kept.parent)
    task.keep(ENGINE)
    return output.figures(log)


def time_process(task: Task, subject: EngineSubject, pace: Pace) -> EngineProcess:
    runs = pace.get("runs")
    length = _length(0, runs + _SPARE_RUNS) if runs else _length(pace["seconds"], MIN_RUNS)
    with _batch(task, subject) as batch:
        run = batch.run(*length, "--exportTimes=times.json")
        rows = output.timed_runs(_expect(batch.folder / "times.json").read_text(), WARM_UP_MS)[:runs]
        if len(rows) < (runs or 1):
            raise WorkError(f"trtexec timed only {len(rows)} runs", "read trtexec's log")
        figures = output.figures(run.log)
        process: EngineProcess = {
            "blocks": [[row["latencyMs"] for row in rows]],
            "load_ms": figures["load_s"] * 1e3 if "load_s" in figures else None,
            "first_ms": None,
            "peak_memory_mb": run.peak_memory_mb,
            "gpu_memory_mb": figures.get("gpu_memory_mb"),
            "gpu_uuid": output.gpu(run.log).get("uuid"),
            "compute_ms": statistics.median(row["computeMs"] for row in rows),
            "h2d_ms": statistics.median(row["h2dMs"] for row in rows),
            "d2h_ms": statistics.median(row["d2hMs"] for row in rows),
            "enqueue_ms": figures.get("enqueue_ms"),
            "qps": figures.get("qps"),
        }
        if subject["streams_flag"]:
            # Streams delay each other, so they get a process of their own and leave the latency alone.
            try:
                crowded = batch.run(*_length(1, MIN_RUNS), subject["streams_flag"])
                process["qps"] = output.figures(crowded.log).get("qps")
            except WorkError as error:
                process["qps"] = None
                process["warning"] = f"no throughput on several streams: {error.problem['cause']}"
    return process


def layers(task: Task, subject: EngineSubject) -> dict[str, str]:
    exports = ["--exportProfile=profile.json", "--exportLayerInfo=info.json", "--profilingVerbosity=detailed"]
    with _batch(task, subject) as batch:
        batch.run(*_length(1, MIN_RUNS), *exports)
        files = {name: _expect(batch.folder / f"{name}.json") for name in ("profile", "info")}
        return {name: path.read_text(errors="replace") for name, path in files.items()}


def invoke(task: Task, subject: EngineSubject) -> Invoked:
    """Write ``<batch>/raw.json`` and the files that it lists, or else ``<batch>/text.json``, to a zip."""
    subject = task.resolve(subject)
    count = len(_manifest(subject["inputs"]))
    raw = subject["raw_outputs"]
    reason = f"TensorRT {subject['version']} writes outputs only as text; 8.6 and later are exact"
    with zipfile.ZipFile(task.out / OUTPUTS, "w") as archive:
        for number in range(count):
            if number % 20 == 0:
                task.say(f"running batch {number + 1} of {count}")
            with _batch(task, subject, number) as batch:
                if raw and not _dump_raw(batch, archive, number):
                    raw, reason = False, "trtexec's raw files for this engine clash or are incomplete"
                if not raw:
                    batch.run(*_ONCE, "--exportOutput=text.json")
                    archive.write(_expect(batch.folder / "text.json"), f"{number}/text.json")
    return {"warnings": [] if raw else [f"outputs are rounded to six significant digits: {reason}"]}


class _Batch(NamedTuple):
    """One batch's input files, unpacked in a folder of their own."""

    task: Task
    subject: EngineSubject
    entry: BatchEntry
    folder: Path

    def run(self, *flags: str) -> Run:
        engine = Path(self.subject["model"])
        plugins = [f"{flag}={engine.parent / name}" for flag, name in self.subject["plugins"]]
        command = [f"--loadEngine={engine}", *plugins, *self.subject["flags"], *self.entry["flags"], *flags]
        run = _trtexec(self.task, self.subject, command, self.folder)
        names = self.entry["names"]
        unread = sorted({*names, *output.random_inputs(run.log)} - {*output.loaded_inputs(run.log)})
        if names and unread:
            raise WorkError(
                f"trtexec did not take our values for the input {unread[0]!r}",
                "build the engine again from its ONNX model",
            )
        return run


@contextmanager
def _batch(task: Task, subject: EngineSubject, number: int = 0) -> Iterator[_Batch]:
    entry = _manifest(subject["inputs"])[number]
    with tempfile.TemporaryDirectory(dir=task.scratch) as folder:
        with zipfile.ZipFile(subject["inputs"]) as archive:
            archive.extractall(folder, entry["files"])
        yield _Batch(task, subject, entry, Path(folder))


def _manifest(inputs: str) -> list[BatchEntry]:
    with zipfile.ZipFile(inputs) as archive:
        return json.loads(archive.read("batches.json"))


def _dump_raw(batch: _Batch, archive: zipfile.ZipFile, number: int) -> bool:
    """False where two outputs share a mangled name, or a file's size is not that of its tensor."""
    log = batch.run(*_ONCE, "--dumpRawBindingsToFile").log
    written = [raw for raw in output.raw_files(log) if raw["role"] == "output"]
    if not written or len({raw["file"] for raw in written}) < len(written):
        return False
    for raw in written:
        path = batch.folder / raw["file"]
        size = math.prod(raw["shape"]) * _TYPE_BYTES.get(raw["type"], -1)
        if not path.is_file() or path.stat().st_size != size:
            return False
    for raw in written:
        archive.write(batch.folder / raw["file"], f"{number}/{raw['file']}")
    archive.writestr(f"{number}/raw.json", json.dumps(written))
    return True


def _length(seconds: float, runs: int) -> list[str]:
    return [f"--warmUp={WARM_UP_MS}", f"--duration={seconds:g}", f"--iterations={runs}"]


def _trtexec(task: Task, install: Command, flags: list[str], folder: Path) -> Run:
    """Run trtexec once. Its log stays in ``task.out``, so the last one is there after a failure."""
    program = install["trtexec"]
    with open(task.out / LOG, "wb") as stream:
        process = task.spawn([program, *flags], stream, cwd=folder, env=environment(program))
        _, ending, usage = os.wait4(process.pid, 0)
    process.returncode = -os.WTERMSIG(ending) if os.WIFSIGNALED(ending) else os.WEXITSTATUS(ending)
    log = (task.out / LOG).read_text(errors="replace")
    found = output.version(log)
    if found and found != install["version"]:
        raise WorkError(f"{program} changed from TensorRT {install['version']} to {found}", "run it again")
    for name, shape in output.guessed_shapes(log).items():
        raise WorkError(
            f"the input {name!r} has dynamic dimensions, and trtexec guessed {shape}",
            f"give its size in shapes: {{{name!r}: [...]}}",
            "input",
        )
    if process.returncode or output.status(log) != "PASSED":
        raise diagnose(log, process.returncode)
    return Run(log, usage.ru_maxrss / 1024)


def _expect(path: Path) -> Path:
    if not path.is_file() or path.stat().st_size == 0:
        raise WorkError(f"trtexec passed but did not write {path.name}", "check the device's free disk space")
    return path
