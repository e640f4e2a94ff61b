"""Keeps work on the worker from disturbing measurements on the ``local`` device, and the reverse."""

from __future__ import annotations

import fcntl
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from airflow_edge_provider.devices.local import local_work_dir
from airflow_edge_provider.engine.deadline import paused

log = logging.getLogger(__name__)

_held: ContextVar[bool] = ContextVar("worker_lock_held", default=False)


@contextmanager
def worker_lock() -> Iterator[None]:
    """Hold the local device's lock. It nests, but a ``local`` job started under it would never run."""
    with ExitStack() as stack:
        if not _held.get():
            try:
                local_work_dir().mkdir(parents=True, exist_ok=True, mode=0o700)
                lock = stack.enter_context((local_work_dir() / "lock").open("ab"))
            except OSError:
                pass  # where the folder is unwritable no local job can run, so none can be disturbed
            else:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    log.info("waiting for other work on this machine")
                    with paused():
                        fcntl.flock(lock, fcntl.LOCK_EX)
        stack.callback(_held.reset, _held.set(True))
        yield
