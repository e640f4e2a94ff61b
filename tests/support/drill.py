"""A step for fault drills. It takes the whole job path, loads no runtime, and waits while it is held."""

import fcntl
import hashlib
import random
import shlex
import sys
from pathlib import Path

import psutil

from airflow_edge_provider.engine.runner import Journal
from airflow_edge_provider.engine.step import Plan, Source, Step
from airflow_edge_provider.jobs import Item
from airflow_edge_provider.records import Value
from tests.support.sshd import wait_for

STANDIN = Path(__file__).parents[1] / "standins" / "drill"


class Drilled(Value):
    hashes: list[str]
    text: str
    output_whole: bool
    log: str


class DrillStep(Step):
    control: Source
    files: list[Source] = []
    text: str = ""
    seconds: float = 0
    output_bytes: int = 0
    children: bool = False
    signal: int = 0

    def plan(self, work, device):
        device.describe()
        blobs = [work.add_file(work.localize(path), Path(path).name) for path in self.files]
        args = self.model_dump() | {"refs": [blob.ref for blob in blobs]}
        return Plan(items=[Item(name="drill", runner="drill_runner:run", args=args)], files=blobs)

    def read(self, work, device, notes, result):
        outcome = result.require("drill")
        whole = (outcome.folder / "output").read_bytes() == hashlib.shake_128(b"drill").digest(
            self.output_bytes
        )
        work.remember("drill", {"ran": True})
        return Drilled(**outcome.value, output_whole=whole, log=result.log.read_text())


class Drill:
    """A device that can run a ``DrillStep``. ``before`` is shell text to run ahead of its Python."""

    def __init__(self, server, folder, before="", **extras):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.python = self.folder / "python"
        run = f'PYTHONPATH={shlex.quote(str(STANDIN))} exec {shlex.quote(sys.executable)} "$@"'
        self.python.write_text(f"#!/bin/sh\n{before}\n{run}\n")
        self.python.chmod(0o755)
        self.board = server.device(self.folder / "work", python=self.python, **extras)
        self.url = self.board.url

    def step(self, **options):
        return DrillStep.of(control=self.folder, **options)

    def payload(self, size_bytes, name="payload.bin"):
        """A file and its hash."""
        content = random.Random(name).randbytes(size_bytes)
        (self.folder / name).write_bytes(content)
        return self.folder / name, hashlib.sha256(content).hexdigest()

    def hold(self):
        (self.folder / "hold").touch()
        return self

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)

    def events(self):
        path = self.folder / "events"
        return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []

    def starts(self):
        return [job for word, job in self.events() if word == "start"]

    def await_start(self, count=1):
        return wait_for(lambda: self.starts()[count - 1 :], "a job to start", 400)[0]

    def assert_no_overlap(self):
        assert self.events() == [(word, job) for job in self.starts() for word in ("start", "end")]

    def lock_is_free(self):
        with open(self.board.work_dir / "lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def processes(self):
        """The job's, with the child that dropped its marker."""
        found = self.board.processes()
        try:
            bare = psutil.Process(int((self.folder / "bare.pid").read_text()))
            return [*found, bare] if bare.cmdline() == ["/bin/sleep", "900"] else found
        except (OSError, psutil.Error):
            return found

    def await_quiet(self):
        wait_for(
            lambda: self.lock_is_free() and not self.processes(), "the job's processes to end", every=0.1
        )

    def kill(self):
        for process in self.processes():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue


def retrying_journal():
    """As in a task that has a retry left. Raise ``attempt`` for the retry, and ``epoch`` too for a clear."""
    journal = Journal()
    journal.durable = True
    return journal
