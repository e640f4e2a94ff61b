"""A job's folder, through which the supervisor and any number of controllers talk."""

from __future__ import annotations

import fcntl
import json
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..task import WorkError

MARKER = "EDGEBENCH_JOB"  # in the environment of everything that a job starts


def write_json(path: Path, value: Any) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps(value))
    os.replace(partial, path)


def read_json(path: Path) -> Any:
    """``None`` where the file is missing, or was cut short by a power loss."""
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None


class JobDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work_dir = path.parent.parent
        self.spec = path / "job.json"
        self.state = path / "state.json"
        self.result = path / "result.json"
        self.log = path / "log"
        self.out = path / "out"
        self.alive = path / "alive"  # locked while the supervisor lives; holds its pid
        self.polled = path / "polled"  # touched by a controller that asks after the job
        self.attended = path / "attended"  # only for a command's job; see attendance.py
        self.moving = path / "moving"  # touched while files go up or down
        self.fetched = path / "fetched"

    @classmethod
    def of(cls, work_dir: Path, job_id: str) -> JobDir:
        if not re.fullmatch(r"[A-Za-z0-9-]+", job_id):
            raise WorkError(
                f"{job_id!r} is not a job id", "use the id that the job was started with", "input"
            )
        return cls(work_dir / "jobs" / job_id)

    def is_alive(self) -> bool:
        # A lock, not a pid: it cannot survive a reboot or be mistaken for another process.
        try:
            with open(self.alive, "rb") as stream:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    def status(self) -> dict[str, Any]:
        alive = self.is_alive()  # first, or a job that ends just now would look lost
        if self.result.exists():
            return {"state": "done" if read_json(self.result) else "lost"}
        if not self.spec.exists():
            return {"state": "gone"}
        if not alive:
            return {"state": "lost"}
        return read_json(self.state) or {"state": "waiting"}

    def leader(self) -> int | None:
        """The living supervisor's pid, which also names the job's session and process group.

        The number comes from a file, so it counts only if that process is provably this job's.
        """
        with suppress(OSError, ValueError, OverflowError):
            pid = int(self.alive.read_text())
            leads = pid > 1 and self.is_alive() and os.getsid(pid) == os.getpgid(pid) == pid
            command = f"/{self.path.name}\0".encode()  # how the supervisor's command line ends
            has_proc = os.path.isdir("/proc/self")
            if leads and (not has_proc or Path(f"/proc/{pid}/cmdline").read_bytes().endswith(command)):
                return pid
        return None

    def kill(self) -> None:
        """End the supervisor and everything that it started."""
        leader = self.leader()
        if leader and leader != os.getpgrp():
            with suppress(OSError):
                os.killpg(leader, signal.SIGKILL)
        self.kill_children()

    def kill_children(self) -> None:
        """End the job's other processes: those with its marker, and the rest of the supervisor's session."""
        session = os.getpid() if self.leader() == os.getpid() else None
        marker = f"{MARKER}={self.path.name}".encode()
        for _ in range(20):
            found = False
            for pid in {int(path.name) for path in Path("/proc").glob("[0-9]*")} - {os.getpid()}:
                with suppress(OSError):
                    stat, environ = Path(f"/proc/{pid}/stat"), Path(f"/proc/{pid}/environ")
                    in_session = os.getsid(pid) == session and b") Z " not in stat.read_bytes()  # Z: ended
                    if in_session or marker in environ.read_bytes().split(b"\0"):
                        os.kill(pid, signal.SIGKILL)
                        found = True
            if not found:
                return
            time.sleep(0.02)


def touch(path: Path) -> None:
    with suppress(OSError):
        path.touch()


def modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
