"""A deadline for work on the worker. A job's deadline is kept by its device."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_edge_provider.errors import JobError


class _OverdueError(BaseException):
    """Not an ``Exception``, so that a library in between cannot swallow it."""


def _on_alarm(*_: object) -> None:
    raise _OverdueError


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    # Airflow's execution_timeout uses the same timer. Where it is due first, it is left alone.
    outer_s = signal.getitimer(signal.ITIMER_REAL)[0]
    if not seconds or 0 < outer_s <= seconds or threading.current_thread() is not threading.main_thread():
        yield
        return
    started = time.monotonic()
    handler = signal.signal(signal.SIGALRM, _on_alarm)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _OverdueError:
        raise JobError(f"the work ran past its deadline of {seconds:g} s", "raise timeout_s") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer_s and max(outer_s - (time.monotonic() - started), 0.001))
        signal.signal(signal.SIGALRM, handler)
