"""Messages between two interpreters: JSON with arrays in it. No pickle, so numpy versions may differ."""

from __future__ import annotations

import io
import json
from typing import IO, Any

import numpy as np


def send(stream: IO[bytes], message: Any) -> None:
    buffers: list[io.BytesIO] = []

    def set_aside(array: np.ndarray) -> dict[str, int]:
        buffers.append(io.BytesIO())
        np.save(buffers[-1], array, allow_pickle=False)
        return {"\0array": buffers[-1].tell()}

    stream.write(json.dumps(message, default=set_aside).encode() + b"\n")
    for buffer in buffers:
        stream.write(buffer.getbuffer())
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """The next message, or ``EOFError`` where the other side has gone."""

    def restore(value: dict[str, Any]) -> Any:
        if "\0array" not in value:
            return value
        content = stream.read(value["\0array"])
        if len(content) < value["\0array"]:
            raise EOFError
        return np.load(io.BytesIO(content), allow_pickle=False)

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=restore)
