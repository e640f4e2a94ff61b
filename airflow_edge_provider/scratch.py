"""Temporary folders. One that a killed process left behind is removed when the next one is made."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "edgebench-"
_LOCK = ".edgebench-lock"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A new empty folder, removed at the end. Its process holds a lock beside it for as long as it lives."""
    _remove_abandoned()
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, open(Path(name, "new-lock"), "wb") as lock:
        # The lock gets its name only once it is held, so that no other process finds it free.
        with suppress(OSError):  # a file system without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(lock.name).rename(Path(name, _LOCK))
        folder = Path(name, "files")
        folder.mkdir()
        yield folder


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with open(folder / _LOCK, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder, ignore_errors=True)
