"""A deadline for work on the worker. A job's deadline is kept by its device."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from airflow_edge_provider.errors import JobError

_SOON_S = 0.001  # a timer of zero is no timer


class _OverdueError(BaseException):
    """Not an ``Exception``, so that a library in between cannot swallow it."""


def _on_alarm(*_: object) -> None:
    raise _OverdueError


class _Timer:
    """Airflow's execution_timeout uses the same signal. Where that is due first, it is left alone."""

    def __init__(self, seconds: float) -> None:
        self._left_s = seconds
        self._started = self._outer_s = 0.0
        self._outer_handler: Any = None

    def start(self) -> None:
        self._started, self._outer_s = time.monotonic(), signal.getitimer(signal.ITIMER_REAL)[0]
        if not 0 < self._outer_s <= self._left_s:
            self._outer_handler = signal.signal(signal.SIGALRM, _on_alarm) or signal.SIG_DFL
            signal.setitimer(signal.ITIMER_REAL, max(self._left_s, _SOON_S))

    def stop(self) -> None:
        spent_s = time.monotonic() - self._started
        self._left_s -= spent_s
        if self._outer_handler is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, self._outer_handler)
            signal.setitimer(signal.ITIMER_REAL, self._outer_s and max(self._outer_s - spent_s, _SOON_S))
            self._outer_handler = None


_current: ContextVar[_Timer | None] = ContextVar("deadline", default=None)


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return
    timer = _Timer(seconds)
    token = _current.set(timer)
    try:
        timer.start()
        yield
    except _OverdueError:
        raise JobError(f"the work ran past its deadline of {seconds:g} s", "raise timeout_s") from None
    finally:
        timer.stop()
        _current.reset(token)


@contextmanager
def paused() -> Iterator[None]:
    """Time that does not count towards the deadline, as waiting for a device's lock does not."""
    timer = _current.get()
    if timer:
        timer.stop()
    yield
    if timer:
        timer.start()
