"""A device that runs our agent: the job protocol over one byte stream, reopened whenever it breaks."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar, cast
from urllib.parse import quote, unquote

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeFloat, PositiveFloat
from rich.filesize import decimal
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_random_exponential

from airflow_edge_provider import IN_COMMAND_VARIABLE
from airflow_edge_provider.agent.blobs import file_hash
from airflow_edge_provider.agent.protocol import Settings
from airflow_edge_provider.devices.base import Device, FileSource
from airflow_edge_provider.devices.channel import Channel, LinkError
from airflow_edge_provider.errors import DeviceOfflineError, InputError, JobError, StoreError, nearest
from airflow_edge_provider.jobs import Job, JobResult, JobStatus, Outcome, Problem
from airflow_edge_provider.records import DeviceInfo

log = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_WORK_DIR = "~/.cache/edgebench"
LEASE_S = 60.0  # how long a job keeps the device's lock for a transfer that makes no progress
_FIRST_CONTACT_TRIES = 2
_MAX_BREAKS = 50  # in one operation, however well reconnecting goes
_PROBE_S = 180.0
_BACKOFF_S = 4  # the longest pause between two tries


def from_text(value: Any) -> Any:
    """In a URL every extra is text: JSON, or names between commas."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.startswith(("[", "{")) else [name.strip() for name in value.split(",")]


Names = Annotated[list[str], BeforeValidator(from_text)]


def url_options(query: str, known: Collection[str]) -> dict[str, str]:
    # Not parse_qsl: a host key is base64, whose "+" is not a space.
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    options = {unquote(key): unquote(value) for key, _, value in pairs}
    for key in sorted(options.keys() - known):
        raise InputError(f"unknown option {key!r} in the device's URL", nearest(key, known))
    return options


class AgentSettings(BaseModel):
    """The connection extras that are ours."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, hide_input_in_errors=True, coerce_numbers_to_str=True
    )

    python: str = "python3"
    work_dir: str = DEFAULT_WORK_DIR
    cache_gb: PositiveFloat = 10
    trtexec_path: str | None = None
    benchmark_model_path: str | None = None
    reconnect_s: NonNegativeFloat = 60
    adb_serial: str | None = None  # makes the device a phone that is plugged in there; "" is the only one
    adb_path: str = "adb"
    adb_libraries: Names = []

    @property
    def subfolder(self) -> str:
        """Of ``work_dir``. A phone has jobs and a cache of its own."""
        return "" if self.adb_serial is None else f"phones/adb-{quote(self.adb_serial, safe='')}"


def _changed(path: Path) -> StoreError:
    return StoreError(
        f"{path} does not have the content that was recorded for it",
        "if it changed meanwhile, run the step again; if it is in the store, delete it first",
    )


class AgentDevice(Device):
    def __init__(self, name: str, settings: AgentSettings) -> None:
        self.name = name
        self.settings = settings
        self._channel: Channel | None = None
        self._turn = asyncio.Lock()
        self._contacts = 0
        self._failure: LinkError | None = None

    @abstractmethod
    async def _open(self) -> Channel:
        """Start the device's Python with ``PYTHON_ARGUMENTS``. ``LinkError`` where another try may work."""

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            await channel.close()

    def _agent_settings(self) -> Settings:
        settings = cast(Settings, self.settings.model_dump() | {"lease_s": LEASE_S})
        if IN_COMMAND_VARIABLE in os.environ:
            # A device cannot tell a killed command from a cut link, so it allows for reconnecting.
            settings["unattended_s"] = self.settings.reconnect_s + _BACKOFF_S
        return settings

    async def _attempt(self, operation: Callable[[Channel], Awaitable[T]]) -> T:
        earlier = self._failure
        async with self._turn:
            # Callers that queued behind a failed try share it, or each would wait out its own timeout.
            if self._failure and self._failure is not earlier:
                raise self._failure
            try:
                if self._channel is None:
                    self._channel = await self._open()
                    settings = self._agent_settings()
                    await self._channel.greet(self.settings.python, settings, self.settings.subfolder)
                    self._contacts += 1
                return await operation(self._channel)
            except BaseException as error:
                if isinstance(error, LinkError):
                    self._failure = error
                await self.close()  # it may be in the middle of a message
                raise

    async def _call(self, operation: Callable[[Channel], Awaitable[T]], *, patient: bool = True) -> T:
        """Run an operation, reconnecting for up to ``reconnect_s`` after each break.

        Without ``patient``, a device that was never reached gets only two tries, so that a dead one
        costs seconds. One that answers and then hangs up is alive but busy (MaxStartups), and gets more.
        """
        contacts, since, breaks = -1, 0.0, 0

        def give_up(state: RetryCallState) -> bool:
            nonlocal contacts, since, breaks, patient
            error = state.outcome.exception() if state.outcome else None
            if contacts != self._contacts:
                contacts, since, breaks = self._contacts, time.monotonic(), breaks + 1
                if contacts:
                    log.warning("lost the connection to %s (%s); reconnecting", self.name, error)
            patient = patient or bool(contacts) or getattr(error, "answered", False)
            if not patient:
                return state.attempt_number >= _FIRST_CONTACT_TRIES
            return breaks > _MAX_BREAKS or time.monotonic() - since >= self.settings.reconnect_s

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(LinkError),
            wait=wait_random_exponential(multiplier=0.25, max=_BACKOFF_S),
            stop=give_up,
            reraise=True,
        )
        try:
            return await retrying(self._attempt, operation)
        except LinkError as error:
            raise DeviceOfflineError(
                f"cannot reach {self.name}: {error}",
                "check that it is on and on the network, and that its host and port are right",
            ) from error
        except OSError as error:  # those of the connection are LinkErrors
            raise StoreError(
                f"cannot copy a file between this machine and {self.name}: {error}",
                "check that the file is readable, and that the temporary folder (TMPDIR) has free space",
            ) from error

    async def connect(self) -> None:
        await self._call(lambda _: asyncio.sleep(0), patient=False)

    async def describe(self, runtimes: Sequence[str]) -> DeviceInfo:
        reply = await self._call(
            lambda c: c.ask("describe", _PROBE_S, runtimes=list(runtimes)), patient=False
        )
        return DeviceInfo(name=self.name, **reply)

    async def start(self, job: Job, files: FileSource) -> None:
        await self._call(lambda c: c.ask("start", job=job.to_dict()), patient=False)

    async def poll(self, job_id: str, log_offset: int = 0, wait_s: float = 0) -> JobStatus:
        request = {"job_id": job_id, "log_offset": log_offset, "wait_s": wait_s}
        return JobStatus(**await self._call(lambda c: c.ask("poll", wait_s, **request)))

    async def send(self, job_id: str, needs: Sequence[str], files: FileSource) -> None:
        for ref in needs:
            path = await asyncio.to_thread(files, ref)
            put = partial(self._put, job_id, ref, path)
            # A resumed file may have begun with damaged bytes; a second try starts from nothing.
            if not (await self._call(put) or await self._call(put)):
                raise _changed(path)

    async def _put(self, job_id: str, ref: str, path: Path, channel: Channel) -> bool:
        wanted = await channel.ask("put", _PROBE_S, job_id=job_id, ref=ref)
        if (offset := wanted["offset"]) is None:
            return True
        if path.stat().st_size != wanted["size_bytes"]:
            raise _changed(path)
        size = decimal(max(0, wanted["size_bytes"] - offset))
        log.info("sending %s to %s (%s)", PurePosixPath(ref).name, self.name, size)
        await channel.send_file(path, offset)
        return (await channel.reply())["whole"]

    async def fetch(self, job_id: str, folder: Path) -> JobResult:
        async def download(channel: Channel) -> dict[str, Any]:
            have = {str(p.relative_to(folder)): p.stat().st_size for p in folder.rglob("*") if p.is_file()}
            reply = await channel.ask("fetch", job_id=job_id, have=have)
            for name, size in reply["sizes"].items():
                if not (folder / name).resolve().is_relative_to(folder.resolve()):
                    raise JobError(
                        f"{self.name} offered a file outside the job: {name!r}", "check the device"
                    )
                await channel.receive_file(folder / name, size - have.get(name, 0))
            return reply

        reply = await self._call(download)
        for name, sha256 in reply["files"].items():
            if await asyncio.to_thread(file_hash, folder / name) != sha256:
                raise JobError(f"{name} was damaged on {self.name}", "run the step again; check its storage")
        outcomes = {}
        for index, item in enumerate(reply["items"]):
            outcome = reply["outcomes"][item]
            problem = Problem(**outcome["problem"]) if "problem" in outcome else None
            outcomes[item] = Outcome(folder / "out" / str(index), outcome.get("value") or {}, problem)
        return JobResult(self.name, outcomes, folder / "log")

    async def discard(self, job_id: str) -> None:
        await self._call(lambda c: c.ask("discard", job_id=job_id))
