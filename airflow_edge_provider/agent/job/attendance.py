"""Whether a command is still connected to its job. Nobody else would collect it.

Each server that serves the job holds a shared lock on one file, and ends when its connection closes.
"""

from __future__ import annotations

import fcntl
import signal
import threading
import time
from pathlib import Path
from typing import IO, Callable

_TICK_S = 0.1


def attend(path: Path) -> IO[bytes]:
    """The job is attended until this stream is closed."""
    stream = open(path, "ab")  # noqa: SIM115
    fcntl.flock(stream, fcntl.LOCK_SH)
    return stream


def watch(path: Path, grace_s: float, on_abandoned: Callable[[], None]) -> None:
    """Call back, from a thread, once nobody has attended for this long. Until then it uses no CPU."""
    stream = open(path, "ab")  # noqa: SIM115

    def wait() -> None:
        fcntl.flock(stream, fcntl.LOCK_EX)
        while _is_attended_within(stream, grace_s):
            fcntl.flock(stream, fcntl.LOCK_EX)
        on_abandoned()

    # The thread inherits this mask, so that signals still interrupt whatever the main thread waits for.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_attended_within(stream: IO[bytes], seconds: float) -> bool:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        fcntl.flock(stream, fcntl.LOCK_UN)
        time.sleep(_TICK_S)
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
