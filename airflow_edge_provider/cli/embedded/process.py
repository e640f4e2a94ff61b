"""A script, or ``-m`` and a module, in a process that ends with the command that started it.

The command holds the other end of standard input. That closes however the command ends, even by ``kill -9``.
"""

from __future__ import annotations

import gc
import os
import runpy
import signal
import sys
import threading
import time
from collections.abc import Callable

_STOP_S = 15  # to cancel the jobs
# Airflow answers SIGINT and SIGTERM by failing one task. It would go on to the report, and pin baselines.
_STOP = signal.SIGUSR1
on_stop: list[Callable[[], None]] = []  # each cancels jobs that no running task holds


def _kill_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def _cancel_and_end(*_: object) -> None:
    try:
        for cancel in on_stop:
            cancel()
        if sdk := sys.modules.get("airflow.sdk"):
            sdk.get_current_context()["task"].on_kill()  # it raises between tasks
    finally:
        _kill_group()


def _await_end_of_command(pipe: int, main_thread: int) -> None:
    os.read(pipe, 1)
    signal.pthread_kill(main_thread, _STOP)
    time.sleep(_STOP_S)
    _kill_group()


def resume_collecting(_context: object) -> None:
    """Before a task runs, since its garbage can be large."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def main() -> None:
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # users' code must not wait on the pipe
    signal.signal(_STOP, _cancel_and_end)
    threading.Thread(target=_await_end_of_command, args=(pipe, threading.get_ident()), daemon=True).start()
    # Looking for garbage takes a quarter of Airflow's start, and finds little.
    gc.disable()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
