"""The controller's end of a conversation with the agent, over a process's standard streams."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import json
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from airflow_edge_provider.agent.bootstrap import GREETING, REQUEST
from airflow_edge_provider.agent.protocol import Settings
from airflow_edge_provider.errors import InputError, from_agent
from airflow_edge_provider.runtimes.catalog import RUNTIMES

# The only text that the device's shell sees, besides the name of its Python. It reads the same in
# sh, csh and fish, and needs no SFTP. Everything else arrives on standard input, as data.
# It drops the working folder from the path: a random.py in the user's home must not replace Python's.
_LOADER = "import sys;sys.path=list(filter(None,sys.path));i=sys.stdin.buffer;exec(i.read(int(i.readline())))"
PYTHON_ARGUMENTS = ("-X", "utf8", "-c", _LOADER)

_STALL_S = 60.0
_CHUNK_BYTES = 256 << 10


def agent_sources() -> dict[str, str]:
    """The text of the agent's modules, by their paths. A runtime's driver may lie in another package."""
    packages = {"": "airflow_edge_provider.agent"}
    packages |= {f"drivers/{entry.name}/": entry.driver for entry in RUNTIMES.values()}
    folders = {prefix: Path(str(files(package))) for prefix, package in packages.items()}
    return {
        prefix + path.relative_to(folder).as_posix(): path.read_text("utf-8")
        for prefix, folder in folders.items()
        for path in sorted(folder.rglob("*.py"))
    }


class LinkError(Exception):
    """The stream could not be opened, or broke. ``answered``: something was listening."""

    def __init__(self, reason: str, *, answered: bool = False) -> None:
        super().__init__(reason)
        self.answered = answered


@functools.cache
def agent_archive() -> tuple[bytes, bytes]:
    """The bootstrap, which each login sends, and the whole agent, which a device keeps."""
    sources = agent_sources()
    return sources["bootstrap.py"].encode(), json.dumps(sources).encode()


def _with_size(content: bytes) -> bytes:
    return b"%d\n%b" % (len(content), content)


class Channel:
    """``process`` has asyncio's ``stdin``, ``stdout`` and ``stderr``; asyncssh's processes have too."""

    def __init__(
        self,
        device: str,
        process: Any,
        close: Callable[[], Awaitable[None]],
        breaks: tuple[type[Exception], ...] = (),
    ) -> None:
        self._device = device
        self._process = process
        self._breaks: tuple[type[Exception], ...] = (OSError, *breaks)
        self._buffer = bytearray()
        self._errors = b""
        # Unread error output would fill its pipe and stop the agent.
        self._draining = asyncio.create_task(self._drain_errors())
        self._close = close

    async def close(self) -> None:
        self._draining.cancel()
        await self._close()

    async def _drain_errors(self) -> None:
        try:
            while chunk := await self._process.stderr.read(4096):
                self._errors = (self._errors + chunk)[-1000:]
        except self._breaks:
            pass  # the same break reaches whoever reads the replies

    @asynccontextmanager
    async def _guard(self, seconds: float = 0) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_STALL_S + seconds):
                yield
        except TimeoutError as error:
            raise LinkError(f"no answer for {_STALL_S + seconds:.0f} s") from error
        except self._breaks as error:
            raise LinkError(str(error) or type(error).__name__, answered=True) from error

    async def _write(self, data: bytes) -> None:
        async with self._guard():
            self._process.stdin.write(data)
            await self._process.stdin.drain()

    async def _fill(self, seconds: float = 0) -> None:
        async with self._guard(seconds):
            chunk = await self._process.stdout.read(4 * _CHUNK_BYTES)
        if not chunk:
            raise LinkError("the connection closed", answered=True)
        self._buffer += chunk

    async def _line(self, seconds: float = 0) -> bytes:
        while (end := self._buffer.find(b"\n")) < 0:
            await self._fill(seconds)
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        return line

    def _parse(self, line: bytes) -> dict[str, Any]:
        try:
            reply = json.loads(line)
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            raise LinkError(f"unexpected output: {line[:80]!r}", answered=True)
        if problem := reply.pop("problem", None):
            raise from_agent(**problem, where=self._device)
        return reply

    async def greet(self, python: str, settings: Settings, subfolder: str) -> None:
        """Name the agent by its hash, and send it if the device asks."""
        bootstrap, archive = agent_archive()
        sha256 = hashlib.sha256(archive).hexdigest()
        header = {"sha256": sha256, "min_python": [3, 8], "settings": settings, "subfolder": subfolder}
        printed = b""
        try:
            await self._write(_with_size(bootstrap) + json.dumps(header).encode() + b"\n")
            while True:
                line = await self._line()
                if line == REQUEST.encode():
                    await self._write(_with_size(zlib.compress(archive)))
                elif line.startswith(GREETING.encode()):
                    break
                else:  # from a login script
                    printed = line[-200:].strip() or printed
        except LinkError as error:
            await asyncio.wait([self._draining], timeout=2)
            await asyncio.sleep(0.1)  # the exit status follows the end of the streams
            if (self._process.returncode or 0) <= 0:
                raise
            said = (self._errors.strip() or printed).decode(errors="replace").strip() or "no message"
            raise InputError(
                f"{python!r} did not start on {self._device}: {said.splitlines()[-1]}",
                "install Python 3.8 or later there, or give its path in the connection's python extra",
            ) from error
        self._parse(line.removeprefix(GREETING.encode()))

    async def ask(self, op: str, takes_s: float = 0, /, **arguments: Any) -> dict[str, Any]:
        await self._write(json.dumps({"op": op, **arguments}).encode() + b"\n")
        return await self.reply(takes_s)

    async def reply(self, takes_s: float = 0) -> dict[str, Any]:
        return self._parse(await self._line(takes_s))

    async def send_file(self, path: Path, offset: int) -> None:
        with path.open("rb") as stream:
            stream.seek(offset)
            while chunk := stream.read(_CHUNK_BYTES):
                await self._write(chunk)

    async def receive_file(self, path: Path, size: int) -> None:
        """Append the next ``size`` bytes of the stream."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as stream:
            while size > 0:
                if not self._buffer:
                    await self._fill()
                written = stream.write(self._buffer[:size])
                del self._buffer[:written]
                size -= written
