"""Temporary folders, and the error for a full one.

A folder that a killed process left behind is removed when the next one is made.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from airflow_edge_provider.errors import EdgebenchError, GateError, TemporaryFolderError

_PREFIX = "edgebench-"
_LOCK = ".edgebench-lock"
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FULL_BELOW_BYTES = 2**16


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A new empty folder, removed at the end. Its process holds a lock beside it for as long as it lives."""
    _remove_abandoned()
    with (
        full_disk_errors(),
        tempfile.TemporaryDirectory(prefix=_PREFIX) as name,
        open(Path(name, "new-lock"), "wb") as lock,
    ):
        # The lock gets its name only once it is held, so that no other process finds it free.
        with suppress(OSError):  # a file system without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(lock.name).rename(Path(name, _LOCK))
        folder = Path(name, "files")
        folder.mkdir()
        with full_disk_errors():  # while the files that filled the disk are still there
            yield folder


@contextmanager
def full_disk_errors() -> Iterator[None]:
    """Name a full temporary folder as the cause of a failure, whatever the code that met it made of it."""
    try:
        yield
    except Exception as error:
        if _comes_from_full_folder(error):
            raise TemporaryFolderError.full() from error
        raise


def says_no_space(output: str) -> bool:
    """Whether another program's output reports a full disk."""
    return any(os.strerror(code) in output for code in _NO_SPACE)


def _comes_from_full_folder(error: BaseException) -> bool:
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    if any(isinstance(link, TemporaryFolderError | GateError) for link in chain):
        return False
    # Code that writes anywhere else reports a full disk as one of our errors, which names the place.
    explained = any(isinstance(link, EdgebenchError) for link in chain)
    if not explained and any(map(_is_failed_write, chain)):
        return True
    # Many libraries hide the reason for a failed write, or fail only on reading the short file.
    disk = shutil.disk_usage(tempfile.gettempdir())
    return disk.free < _FULL_BELOW_BYTES < disk.total  # some file systems report no size


def _is_failed_write(error: BaseException) -> bool:
    path = (error.filename2 or error.filename) if isinstance(error, OSError) else None
    return says_no_space(str(error)) and (not path or Path(str(path)).is_relative_to(tempfile.gettempdir()))


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with open(folder / _LOCK, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder, ignore_errors=True)
