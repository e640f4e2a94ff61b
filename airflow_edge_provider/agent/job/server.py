"""Answers one controller over standard input and output: a JSON line each way, then any raw bytes.

It keeps no state, so a controller that loses its connection opens another and asks again.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ..blobs import CHUNK_BYTES
from ..protocol import JobSpec, Settings
from ..task import WorkError, agent_command, problem_of, tail
from . import attendance, cache
from .describe import describe
from .jobdir import MARKER, JobDir, read_json, touch, write_json

_LOG_CHUNK_BYTES = 64 << 10


class Server:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.work_dir = Path(settings["work_dir"])
        self.input, self.output = sys.stdin.buffer, sys.stdout.buffer
        self.attending: dict[str, IO[bytes]] = {}  # by job

    def _folder(self, job_id: str) -> JobDir:
        """Any request about a command's job keeps it going, for as long as this connection lasts."""
        folder = JobDir.of(self.work_dir, job_id)
        if job_id not in self.attending and folder.attended.exists():
            self.attending[job_id] = attendance.attend(folder.attended)
        return folder

    def reply(self, **message: Any) -> None:
        self.output.write(json.dumps(message).encode() + b"\n")
        self.output.flush()

    def describe(self, runtimes: list[str]) -> None:
        self.reply(**describe(self.settings, runtimes))

    def start(self, job: JobSpec) -> None:
        folder = self._folder(job["id"])
        folder.path.mkdir(parents=True, exist_ok=True)
        with open(folder.path / "starting", "ab") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)  # a cut connection's server may be starting it too
            if not folder.spec.exists():
                self._spawn(folder, job)
        self.reply()

    def _spawn(self, folder: JobDir, job: JobSpec) -> None:
        if "unattended_s" in self.settings:
            self.attending[job["id"]] = attendance.attend(folder.attended)
        with open(folder.alive, "w") as alive, open(folder.log, "ab") as log:
            fcntl.flock(alive, fcntl.LOCK_EX)
            write_json(folder.spec, {**job, "settings": self.settings})
            process = subprocess.Popen(
                agent_command("supervise", str(folder.path)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder.path,
                env={**os.environ, MARKER: job["id"], "PYTHONIOENCODING": "utf-8:replace"},
                start_new_session=True,
                pass_fds=[alive.fileno()],
            )
            alive.write(str(process.pid))

    def poll(self, job_id: str, log_offset: int, wait_s: float) -> None:
        folder = self._folder(job_id)
        touch(folder.polled)
        started = time.monotonic()
        while True:
            status = folder.status()
            text = self._log_lines(folder, log_offset)
            waited = time.monotonic() - started
            if text or status["state"] not in ("waiting", "running") or waited >= wait_s:
                break
            time.sleep(min(0.1, 0.005 + waited * 0.02))  # rarely, once a measurement is under way
        if status["state"] == "lost":
            folder.kill_children()
            status["log_tail"] = tail(folder.log)
        self.reply(**status, log=text.decode(errors="replace"), log_offset=log_offset + len(text))

    @staticmethod
    def _log_lines(folder: JobDir, offset: int) -> bytes:
        with suppress(OSError), open(folder.log, "rb") as stream:
            stream.seek(offset)
            text = stream.read(_LOG_CHUNK_BYTES)
            return text if len(text) == _LOG_CHUNK_BYTES else text[: text.rfind(b"\n") + 1]
        return b""

    def put(self, job_id: str, ref: str) -> None:
        """Reply with the offset to resume from (none: do not send), take the bytes, and reply again."""
        folder = self._folder(job_id)
        target = cache.path_of(self.work_dir, ref)
        if folder.status()["state"] != "needs_files" or target.exists():
            self.reply(offset=None)
            return
        part = cache.parts_of(read_json(folder.spec))[ref]
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{part['sha256']}.partial")
        partial.touch()
        digest = hashlib.sha256()
        try:
            with open(partial, "r+b") as stream:
                while chunk := stream.read(CHUNK_BYTES):
                    digest.update(chunk)
                offset = stream.tell()
                if shutil.disk_usage(partial).free < part["size_bytes"] - offset:
                    raise OSError(errno.ENOSPC, f"no room for {part['size_bytes'] / 1e6:.1f} MB")
                self.reply(offset=offset, size_bytes=part["size_bytes"])
                self._receive(folder, stream, digest, part["size_bytes"] - offset)
        except BrokenPipeError:
            raise
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise
        whole = digest.hexdigest() == part["sha256"]
        with suppress(FileNotFoundError):  # a cut connection's server may have finished the same file
            os.replace(partial, target) if whole else partial.unlink()
        self.reply(whole=whole)

    def _receive(self, folder: JobDir, stream: Any, digest: Any, size: int) -> None:
        failure = None
        while size > 0:
            chunk = self.input.read1(min(size, CHUNK_BYTES))  # type: ignore[union-attr]
            if not chunk:
                raise SystemExit(0)  # cut off; the partial file stays, for the next attempt
            size -= len(chunk)
            touch(folder.moving)
            digest.update(chunk)
            try:
                if failure is None:
                    stream.write(chunk)
            except OSError as error:
                failure = error  # the rest must still be read, or it would be taken for a request
        if failure:
            raise failure

    def fetch(self, job_id: str, have: dict[str, int]) -> None:
        """Reply with the result and each file's size, then send what the controller lacks of them."""
        folder = self._folder(job_id)
        result = read_json(folder.result)
        if result is None:
            raise WorkError("the job's result is no longer there", "run the step again")
        sizes = {name: (folder.path / name).stat().st_size for name in ["log", *result["files"]]}
        self.reply(**result, sizes=sizes)
        for name, size in sizes.items():
            with open(folder.path / name, "rb") as stream:
                stream.seek(have.get(name, 0))
                while chunk := stream.read(max(0, min(CHUNK_BYTES, size - stream.tell()))):
                    self.output.write(chunk)
                    touch(folder.moving)
        self.output.flush()
        touch(folder.fetched)

    def discard(self, job_id: str) -> None:
        folder = self._folder(job_id)
        with suppress(OSError), open(folder.path / "starting", "rb") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)  # a cut connection's server may be half way through a start
        with suppress(FileNotFoundError):
            folder.spec.unlink()  # first, so that a poll sees it gone rather than lost
        folder.kill()
        shutil.rmtree(folder.path, ignore_errors=True)
        if job_id in self.attending:
            self.attending.pop(job_id).close()
        self.reply()


def serve(settings: Settings) -> None:
    server = Server(settings)
    for line in server.input:
        if not line.endswith(b"\n"):
            return
        request = json.loads(line)
        try:
            getattr(server, request.pop("op"))(**request)
        except BrokenPipeError:
            return
        except (OSError, WorkError) as error:
            server.reply(problem=problem_of(error))
