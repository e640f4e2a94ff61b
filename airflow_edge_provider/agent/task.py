"""What a runner gets to work with, and how it fails.

A runner is ``function(task, args)``; its arguments and its result are JSON objects. It runs in the job's
supervisor, which must survive a crash, so it imports a runtime only through ``call`` or ``Worker``.

A driver is the module ``drivers/<runtime>/driver.py``. With the types of ``protocol.py``, it has:

``fingerprint(settings) -> str``
    Cheap, and changes when the install does. ``probe``'s answer is kept until then.
``probe(settings) -> Probe``
    Runs in a process of its own.
``invoke(task, subject) -> Invoked``
    A runner: run every batch of ``subject["inputs"]`` and write the outputs under ``task.out``.
``open_runner(subject) -> Callable[[Feed], Feed]`` (optional)
    Loads the model, for a runtime that takes its data in chunks. See ``chunked.py``.
``layers(task, subject) -> Any``
    Raw per-layer figures from a separate, profiled pass.
``prepare`` and ``open_session``, or ``time_process``
    See ``measure/timing.py`` and ``measure/run.py``.
``watch(task) -> ContextManager[Telemetry]`` (optional)
    Fills its dict with raw telemetry while the timed runs go on, unless a subject's ``watch`` is false.
"""

from __future__ import annotations

import copy
import ctypes
import errno
import importlib
import os
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Callable, Iterator, Protocol, Sequence, TypeVar, cast

from .interpreter import Interpreter
from .protocol import ItemResult, ItemSpec, ProblemKind, ProblemSpec, Settings, Subject

S = TypeVar("S", bound=Subject)

_PR_SET_PDEATHSIG = 1
_LOG_TAIL_BYTES = 2000
_MEMORY_REMEDY = "use a smaller model or batch, or free memory on the device"


class WorkError(Exception):
    """A failure with a remedy."""

    def __init__(self, cause: str, remedy: str = "", kind: ProblemKind = "failed") -> None:
        super().__init__(cause)
        self.problem: ProblemSpec = {"kind": kind, "cause": cause, "remedy": remedy}


def problem_of(error: BaseException) -> ProblemSpec:
    if isinstance(error, WorkError):
        return error.problem
    if isinstance(error, OSError) and error.errno == errno.EROFS:
        remedy = "check its storage, which Linux makes read-only after errors, or move its work_dir"
        return {"kind": "disk", "cause": "the device's disk is read-only", "remedy": remedy}
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return {
            "kind": "disk",
            "cause": f"the device's disk is full ({error.strerror})",
            "remedy": "free space there, lower the connection's cache_gb, or move its work_dir",
        }
    if isinstance(error, MemoryError):
        return {"kind": "crashed", "cause": "the device ran out of memory", "remedy": _MEMORY_REMEDY}
    return {"kind": "failed", "cause": f"{type(error).__name__}: {error}", "remedy": "see the job's log"}


@contextmanager
def optional(loss: str, warnings: list[str]) -> Iterator[None]:
    """Around the reading of an extra, such as layers: a failure becomes a warning that says what is lost."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - no extra is worth the measurement
        traceback.print_exc()
        warnings.append(f"{loss}: {problem_of(error)['cause'].partition(chr(10))[0][:300]}")


def run_error(error: Exception) -> WorkError:
    remedy = "check the inputs' shapes and values; random inputs do not suit every model"
    return WorkError(f"the model failed to run: {error}", remedy)


def lookup(name: str) -> Callable[..., Any]:
    """The function that ``module:function`` names in this package."""
    module, function = name.split(":")
    return getattr(importlib.import_module(f".{module}", __package__), function)


def driver(runtime: str) -> ModuleType:
    return importlib.import_module(f".drivers.{runtime}.driver", __package__)


def agent_command(*arguments: str, python: str | None = None) -> list[str]:
    """Start this package again. As a script, so the user's PYTHONPATH reaches the runtime unchanged."""
    interpreter = os.path.expanduser(python) if python else sys.executable
    return [interpreter, str(Path(__file__).with_name("__main__.py")), *arguments]


def _check_cpus(cpus: Sequence[int]) -> None:
    """Linux pins to those that are left, without a word, if some went off while the job waited."""
    if cpus and (gone := sorted(set(cpus) - os.sched_getaffinity(0))):
        remedy = "check the device's power mode and temperature, or name other cores"
        raise WorkError(f"the CPUs {gone} of cores can no longer be used", remedy)


def _prepare_child(cpus: Sequence[int]) -> None:
    if cpus:  # before the program starts, so that all its threads inherit it
        os.sched_setaffinity(0, cpus)
    # The lock dies with the supervisor, so nothing that it started may outlive it.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Short of memory, the kernel should take this process, and spare the supervisor that reports it.
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as stream:
            stream.write("1000")


def tail(path: Path) -> str:
    with suppress(OSError), open(path, "rb") as stream:
        stream.seek(max(0, os.fstat(stream.fileno()).st_size - _LOG_TAIL_BYTES))
        return stream.read().decode(errors="replace").strip()
    return ""


def crash(what: str, code: int, log: Path | None) -> WorkError:
    """The error for a process that ended without an answer."""
    ending = f"exited with code {code}"
    remedy = "check that the runtime works on the device: edgebench doctor"
    if code < 0:
        names = {known.value: known.name for known in signal.Signals}
        ending = f"was killed by {names.get(-code, f'signal {-code}')}"
    if code == -signal.SIGKILL:
        ending += ", most often for lack of memory"
        remedy = _MEMORY_REMEDY
    end = tail(log) if log else ""
    return WorkError(f"{what} {ending}" + (f". The log ends:\n{end}" if end else ""), remedy, "crashed")


def seconds_left() -> float:
    """Until the job's deadline, which is the supervisor's timer. Zero where there is none."""
    return signal.getitimer(signal.ITIMER_REAL)[0]


class Worker(Interpreter):
    """A fresh process that runs this package's functions on request, and keeps its state between them."""

    call_share: float = 0  # of the job's remaining time, after which a call is given up; 0 is never

    def __init__(
        self, cwd: Path, log: Path | None = None, python: str | None = None, cpus: Sequence[int] = ()
    ) -> None:
        command = agent_command("worker", python=python)
        # What a runtime prints joins our standard error, which is the log.
        super().__init__(command, stdout=2, cwd=cwd, preexec_fn=lambda: _prepare_child(cpus))
        self._log = log

    def call(self, function: str, *arguments: Any) -> Any:
        self.begin(function, *arguments)
        return self.result()

    def begin(self, function: str, *arguments: Any) -> None:
        """Start a call, and do not wait for it. ``result`` must follow before another."""
        self.send(function, arguments)

    def result(self) -> Any:
        timeout_s = self.call_share * seconds_left()
        try:
            reply = self.receive(timeout_s)
        except TimeoutError:
            cause = f"the runtime gave no answer in {timeout_s:.0f} s"
            raise WorkError(cause, "if it is only slow, raise timeout_s", "timeout") from None
        except EOFError:
            raise crash("the runtime's process", self.process.wait(), self._log) from None
        if "problem" in reply:
            raise WorkError(**reply["problem"])
        return reply["value"]


class Supply(Protocol):
    """Brings a job's chunks to the device while the job runs."""

    def room_bytes(self) -> int:
        """What the disk would have free, were the cache to keep only the job's other files."""

    def fetch(self, hashes: Sequence[str], output_bytes: float) -> int:
        """Get the first of these chunks, and say how many. Others may go, to leave room for the outputs."""


@dataclass
class Task:
    """One item of a running job. A subclass overrides ``run`` and ``driver`` to run it on another machine."""

    work_dir: Path  # the device's; keep lasting caches under work_dir / "files" / <a name of your own>
    scratch: Path  # the working folder, removed with the job
    out: Path  # what is written here is fetched
    log: Path | None
    settings: Settings
    supply: Supply | None = field(default=None, init=False)
    kept: list[str] = field(default_factory=list, init=False)
    call_share: float = field(default=0, init=False)  # for its workers
    _python: str | None = field(default=None, init=False)
    _cpus: Sequence[int] = field(default=(), init=False)

    def run(self, runner: str, args: Any) -> object:
        return lookup(runner)(self.for_subject(args) if runner.endswith(":invoke") else self, args)

    def for_subject(self, subject: Subject) -> Task:
        """This task, starting its processes with the subject's interpreter and on its CPUs."""
        task = copy.copy(self)
        task._python, task._cpus = subject.get("python"), subject.get("cpus", ())
        return task

    def driver(self, runtime: str) -> Any:
        return driver(runtime)

    def file(self, ref: str) -> Path:
        """Where one of the job's files lies, from its ``Blob.ref``."""
        return self.work_dir / "files" / ref

    def resolve(self, subject: S) -> S:
        """The subject, with paths for its files."""
        resolved = copy.copy(subject)
        resolved["model"] = str(self.file(subject["model"]))
        resolved["inputs"] = str(self.file(subject["inputs"]))
        libraries = cast(Subject, subject).get("custom_ops", [])
        resolved["custom_ops"] = [str(self.file(ref)) for ref in libraries]
        return resolved

    def keep(self, name: str) -> None:
        """Leave ``out / name`` in the device's cache once it is fetched, so it is never sent back."""
        self.kept.append(name)

    def say(self, message: str) -> None:
        print(message, flush=True)

    def worker(self) -> Worker:
        _check_cpus(self._cpus)
        worker = Worker(self.scratch, self.log, self._python, self._cpus)
        worker.call_share = self.call_share
        return worker

    def call(self, function: str, *arguments: Any) -> Any:
        """Run ``module:function`` in a fresh process. Arguments and result are JSON."""
        with self.worker() as worker:
            return worker.call(function, *arguments)

    def spawn(
        self, command: Sequence[str], output: IO[bytes] | int | None, **options: Any
    ) -> subprocess.Popen:
        """Start a program, with no shell. Both its streams go to ``output``, or else to the job's log."""
        _check_cpus(self._cpus)
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: _prepare_child(self._cpus),
            **{"cwd": self.scratch, **options},
        )


def run_item(task: Task, item: ItemSpec) -> ItemResult:
    try:
        task.out.mkdir(parents=True)
        task.scratch.mkdir(parents=True)
        return {"value": task.run(item["runner"], item["args"])}
    except Exception as error:  # noqa: BLE001 - it is this item's outcome, and the next items still run
        if not isinstance(error, (WorkError, OSError)):
            traceback.print_exc()
        return {"problem": problem_of(error)}
