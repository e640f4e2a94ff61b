"""One detached job: take the lock, get the files, run the items, write the result, all within deadlines."""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Callable, Sequence

from ..blobs import file_hash
from ..protocol import BlobSpec, ItemResult, ItemSpec, JobSpec
from ..task import Task, WorkError, problem_of, run_item
from . import attendance, cache
from .jobdir import JobDir, modified, read_json, write_json

if TYPE_CHECKING:
    from .attached_phone import AttachedPhone

LARGE_OUTPUT_BYTES = 4 << 20
_RESERVE_BYTES = 64 << 10
_TICK_S = 0.01


class _DeadlineError(BaseException):
    """Not an ``Exception``, so that no runner can swallow it."""


class Supervisor:
    def __init__(self, folder: JobDir, lock: IO[bytes]) -> None:
        self.folder = folder
        self.lock = lock
        self.job: JobSpec = read_json(folder.spec)
        self.outcomes: dict[str, ItemResult] = {}
        self.kept: list[Path] = []
        self.expires_at = time.monotonic() + (self.job["expires_s"] or float("inf"))
        self.limit_bytes = self.job["settings"]["cache_gb"] * 1e9
        self.overdue = WorkError("")
        self.phone: AttachedPhone | None = None
        self.files = [blob for blob in self.job["files"] if not cache.is_chunk(blob)]
        self.chunks = {blob["sha256"]: blob for blob in self.job["files"] if cache.is_chunk(blob)}
        self.checked: set[str] = set()  # the files that were found whole since the lock was taken

    def run(self) -> None:
        reserve = self.folder.path / "reserve"  # so that a full disk can still be reported
        try:
            reserve.write_bytes(bytes(_RESERVE_BYTES))
            self._deadline(
                self.job["lock_timeout_s"],
                "the job waited {:g} s for the device's lock and its files",
                "spread the jobs over more time or devices, or raise lock_timeout_s",
            )
            if "unattended_s" in self.job["settings"]:
                attendance.watch(self.folder.attended, self.job["settings"]["unattended_s"], self._abandon)
            self._acquire(list(self.chunks.values()))
            if self.job["settings"].get("adb_serial") is not None:
                from .attached_phone import AttachedPhone

                write_json(self.folder.state, {"state": "waiting"})  # now for the phone's own lock
                self.phone = AttachedPhone(self.job["settings"])
            self._deadline(
                self.job["timeout_s"], "the job ran past its deadline of {:g} s", "raise timeout_s"
            )
            write_json(self.folder.state, {"state": "running"})
            print("running", flush=True)
            for index, item in enumerate(self.job["items"]):
                self.outcomes[item["name"]] = self._run_item(index, item)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except (_DeadlineError, OSError, MemoryError, WorkError) as error:
            signal.setitimer(signal.ITIMER_REAL, 0)
            problem = problem_of(self.overdue if isinstance(error, _DeadlineError) else error)
            for item in self.job["items"]:
                self.outcomes.setdefault(item["name"], {"problem": problem})
        self.folder.kill_children()
        shutil.rmtree(self.folder.path / "scratch", ignore_errors=True)
        with suppress(OSError):
            reserve.unlink()
        self._finish()

    def _deadline(self, seconds: float, cause: str, remedy: str) -> None:
        left = self.expires_at - time.monotonic()
        self.overdue = WorkError(cause.format(seconds), remedy, "timeout")
        if left < seconds:
            self.overdue = WorkError("the job outlived its task", "raise execution_timeout", "timeout")
        signal.setitimer(signal.ITIMER_REAL, max(min(seconds, left), 0.001))

    def _abandon(self) -> None:
        """End as at a deadline, from another thread."""
        self.overdue = WorkError(
            "the job was stopped, because its command was no longer connected",
            "run the command again; on a link that drops out, raise reconnect_s",
            "offline",
        )
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def room_bytes(self) -> int:
        return cache.room_bytes(self.folder.work_dir, self.files)

    def fetch(self, hashes: Sequence[str], output_bytes: float) -> int:
        count = self._acquire([self.chunks[sha256] for sha256 in hashes], output_bytes)
        write_json(self.folder.state, {"state": "running"})
        return count

    def _acquire(self, chunks: Sequence[BlobSpec], reserved: float = 0) -> int:
        """Return holding the lock, with every file in place. Of the chunks, so are as many as it returns."""
        work_dir, lease_s = self.folder.work_dir, self.job["settings"]["lease_s"]
        while True:
            if not self._try_lock():
                print("waiting for the device's lock", flush=True)
                fcntl.flock(self.lock, fcntl.LOCK_EX)
            cache.sweep(work_dir)
            count = len(chunks) and cache.chunks_that_fit(
                work_dir, self.limit_bytes, self.files, chunks, reserved
            )
            needed: JobSpec = {**self.job, "files": [*self.files, *chunks[:count]]}
            parts = cache.parts_of(needed)
            cache.drop_damaged(work_dir, {ref: parts[ref] for ref in parts.keys() - self.checked})
            cache.evict(work_dir, self.limit_bytes, needed, spare=True, reserved=reserved)
            if self._transfer(partial(self._ask_for_missing, list(parts)), lease_s):
                self.checked.update(parts)
                return count
            self.checked.clear()
            write_json(self.folder.state, {"state": "waiting"})
            fcntl.flock(self.lock, fcntl.LOCK_UN)
            seen = modified(self.folder.polled)
            while modified(self.folder.polled) == seen:
                time.sleep(0.2)
            # The controller is slow, not gone. Where every worker is late, equal turns would all lapse.
            lease_s *= 2

    def _ask_for_missing(self, refs: list[str]) -> bool:
        """Whether any of the files is still missing. The job's state names those, and ``refs`` keeps them."""
        refs[:] = [ref for ref in refs if not cache.path_of(self.folder.work_dir, ref).exists()]
        if refs and refs != (read_json(self.folder.state) or {}).get("needs"):
            write_json(self.folder.state, {"state": "needs_files", "needs": refs})
        return bool(refs)

    def _transfer(self, under_way: Callable[[], bool], lease_s: float) -> bool:
        """Keep the lock during a transfer, so that it disturbs nobody's measurement. False if it stalls.

        The lease runs on the monotonic clock: boards set theirs late.
        """
        seen, since = modified(self.folder.moving), time.monotonic()
        while under_way():
            time.sleep(_TICK_S)
            if modified(self.folder.moving) != seen:
                seen, since = modified(self.folder.moving), time.monotonic()
            if time.monotonic() - since >= lease_s:
                return False
        return True

    def _run_item(self, index: int, item: ItemSpec) -> ItemResult:
        task = Task(
            work_dir=self.folder.work_dir,
            scratch=self.folder.path / "scratch" / str(index),
            out=self.folder.out / str(index),
            log=self.folder.log,
            settings=self.job["settings"],
        )
        task.supply = self
        if self.phone:
            end = time.monotonic() + signal.getitimer(signal.ITIMER_REAL)[0]
            return self.phone.run_item(task, item, end, len(self.job["items"]) - index)
        result = run_item(task, item)
        if "value" in result:
            self.kept += [task.out / name for name in task.kept]
        return result

    def _finish(self) -> None:
        paths = [path for path in sorted(self.folder.out.rglob("*")) if path.is_file()]
        hashes = {path: file_hash(path) for path in paths}
        locked = self._try_lock()
        if locked:
            for path in self.kept:
                cached = cache.path_of(self.folder.work_dir, f"{hashes[path]}/{path.name}")
                with suppress(OSError):  # no loss: it would be sent when needed
                    cached.parent.mkdir(parents=True, exist_ok=True)
                    os.link(path, cached)
            with suppress(OSError):
                cache.evict(self.folder.work_dir, self.limit_bytes, self.job, spare=False)
        names = [item["name"] for item in self.job["items"]]
        files = {str(path.relative_to(self.folder.path)): sha256 for path, sha256 in hashes.items()}
        large = sum(path.stat().st_size for path in paths) > LARGE_OUTPUT_BYTES
        write_json(self.folder.result, {"items": names, "outcomes": self.outcomes, "files": files})
        if locked and large:
            lease_s = self.job["settings"]["lease_s"]
            self._transfer(lambda: self.folder.result.exists() and not self.folder.fetched.exists(), lease_s)


def main(path: str) -> None:
    folder = JobDir(Path(path))

    def on_alarm(*_: object) -> None:
        folder.kill_children()  # first, or a runner's clean-up could wait for them
        raise _DeadlineError

    signal.signal(signal.SIGALRM, on_alarm)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    with open(folder.work_dir / "lock", "ab") as lock:
        with suppress(_DeadlineError):  # it was abandoned while it was finishing
            Supervisor(folder, lock).run()
        # Where there is no /proc, the process group is the only way to reach what is left. It is the
        # job's own only where the server made this process the leader of a new session.
        if folder.leader() == os.getpid():
            os.killpg(os.getpid(), signal.SIGKILL)
