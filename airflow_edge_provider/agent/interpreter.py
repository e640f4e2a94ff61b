"""Requests to another Python process, and its replies: JSON, which may hold numpy arrays.

Nothing is pickled, so the two sides may differ in their versions of Python and numpy. Messages have
pipes of their own, because runtimes and users' code print. This file imports nothing from the
package, so that a script in another environment can load it by its path.
"""

from __future__ import annotations

import io
import json
import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any, Callable, Mapping, Sequence, TypeVar

_PIPES = "EDGEBENCH_PIPES"
_ARRAY = "\0array"
_Self = TypeVar("_Self", bound="Interpreter")


class Interpreter:
    """A process that calls ``serve``. It is killed on leaving ``with``. ``options`` go to ``Popen``."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] = os.environ, **options: Any) -> None:
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        self._requests, self._replies = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        self._has_own_group = options.get("start_new_session")
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=(their_requests, their_replies),
                env={**env, _PIPES: f"{their_requests} {their_replies}"},
                **options,
            )
        except OSError:
            self._close()
            raise
        finally:
            os.close(their_requests)
            os.close(their_replies)

    def request(self, *arguments: Any) -> Any:
        """What ``serve``'s handler returns for these arguments; ``EOFError`` if the process has ended."""
        self.send(*arguments)
        return self.receive()

    def send(self, *arguments: Any) -> None:
        with suppress(BrokenPipeError):
            _send(self._requests, arguments)

    def receive(self, timeout_s: float | None = None) -> Any:
        if timeout_s and not select.select([self._replies], [], [], timeout_s)[0]:
            raise TimeoutError
        return _receive(self._replies)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_own_group:
            with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a dead group
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self._close()

    def _close(self) -> None:
        self._replies.close()
        with suppress(BrokenPipeError):
            self._requests.close()


def serve(handler: Callable[..., Any]) -> None:
    """Answer the ``Interpreter`` that started this process, until it goes away."""
    descriptors = [int(number) for number in os.environ.pop(_PIPES).split()]
    for descriptor in descriptors:  # or a child process would hold the pipe open after this one has died
        os.set_inheritable(descriptor, False)
    if os.getsid(0) == os.getpid():  # nothing that kills its parent reaches it
        threading.Thread(target=_end_with_parent, args=(os.dup(descriptors[0]),), daemon=True).start()
    with open(descriptors[0], "rb") as requests, open(descriptors[1], "wb") as replies, suppress(EOFError):
        while True:
            reply = handler(*_receive(requests))
            sys.stdout.flush()
            _send(replies, reply)


def _end_with_parent(requests: int) -> None:
    """Even in the middle of a request, and with all that this process started."""
    closed = select.poll()
    closed.register(requests, select.POLLHUP)
    closed.poll()
    os.killpg(os.getpid(), signal.SIGKILL)


def _send(stream: IO[bytes], message: Any) -> None:
    buffers: list[io.BytesIO] = []

    def encode(value: Any) -> str | dict[str, int]:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        import numpy as np

        buffers.append(io.BytesIO())
        np.save(buffers[-1], value, allow_pickle=False)
        return {_ARRAY: buffers[-1].tell()}

    stream.write(json.dumps(message, default=encode).encode() + b"\n")
    for buffer in buffers:
        stream.write(buffer.getbuffer())
    stream.flush()


def _receive(stream: IO[bytes]) -> Any:
    def decode(value: Mapping[str, int]) -> object:
        if _ARRAY not in value:
            return value
        import numpy as np

        content = stream.read(value[_ARRAY])
        if len(content) < value[_ARRAY]:
            raise EOFError
        return np.load(io.BytesIO(content), allow_pickle=False)

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=decode)
