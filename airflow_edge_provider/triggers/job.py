"""Watch a job until its task has something to do."""

from __future__ import annotations

import asyncio
import json
import pkgutil
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypedDict

from airflow.sdk import conf
from airflow.triggers.base import BaseTrigger, TriggerEvent
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from airflow_edge_provider.devices.address import Address, Written, open_device
from airflow_edge_provider.devices.base import Device, warn_of_retry
from airflow_edge_provider.engine.runner import relay
from airflow_edge_provider.errors import EdgebenchError
from airflow_edge_provider.hooks.connections import (
    SecretsOutageError,
    UnknownConnectionError,
    with_connections,
)

_OUTAGE_S = 600
_OUTAGE_PAUSE_S = 10

# Triggers of one device share a connection, so a long queue costs that device one login and one process.
_devices: dict[str, Device] = {}
_users: Counter[str] = Counter()
# The event loop keeps only weak references to tasks.
_cancelling: set[asyncio.Task[None]] = set()


class _Problem(TypedDict):
    kind: str  # the name of a class in errors.py
    cause: str
    remedy: str


class JobEvent(TypedDict):
    log_offset: int
    problem: _Problem | None


def problem_of(error: EdgebenchError) -> _Problem:
    """A device's own subclass is reported as its base in errors.py, where the task can find it."""
    kind = next(base for base in type(error).__mro__ if base.__module__ == EdgebenchError.__module__)
    return {"kind": kind.__name__, "cause": error.cause, "remedy": error.remedy}


@asynccontextmanager
async def _shared(address: Written) -> AsyncIterator[Device]:
    key = json.dumps(address, sort_keys=True)
    if not (device := _devices.get(key)):
        # A triggerer's loop must never block, not even on an import.
        await asyncio.to_thread(pkgutil.resolve_name, Address.parse(address).kind.opener)
        device = _devices.setdefault(key, await with_connections(partial(open_device, address)))
    _users[key] += 1
    try:
        yield device
    finally:
        _users[key] -= 1
        if not _users[key]:
            del _users[key]
            await _devices.pop(key).close()


def _least_deferral_s() -> float:
    """A worker may report a task's deferral a heartbeat late. If the task has resumed by then, Airflow 3.3
    takes the report for the end of the resumed task, and fails it (apache/airflow issue 72716).
    """
    return 2 * conf.getfloat("workers", "min_heartbeat_interval", fallback=5)


class JobTrigger(BaseTrigger):
    """Fires when the job ends or needs files, or its device is out of reach.

    Airflow stores these arguments, and may hand them to a later version. The task then starts its job afresh.

    :param address: The device: a connection id, never a login.
    :param job_id: The job.
    :param log_offset: How much of its log the task has shown.
    """

    def __init__(self, *, address: Written, job_id: str, log_offset: int = 0) -> None:
        super().__init__()
        self.address = address
        self.job_id = job_id
        self.log_offset = log_offset
        self._held = AsyncExitStack()

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"address": self.address, "job_id": self.job_id, "log_offset": self.log_offset}
        return f"{__name__}.{type(self).__name__}", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        problem: _Problem | None = None
        earliest = time.monotonic() + _least_deferral_s()
        try:
            device = await self._open()
            while True:
                status = await device.poll(self.job_id, self.log_offset)
                self.log_offset = status.log_offset
                relay(self.log, device.name, status.log)
                if status.state not in ("waiting", "running"):
                    break
                await asyncio.sleep(device.poll_interval_s)
        except EdgebenchError as error:
            problem = problem_of(error)
        await asyncio.sleep(earliest - time.monotonic())
        await self.cleanup()
        yield TriggerEvent(JobEvent(log_offset=self.log_offset, problem=problem))

    async def _open(self) -> Device:
        """The job was started with this connection, so one that is missing now is an outage to wait out."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(SecretsOutageError),
            stop=stop_after_delay(_OUTAGE_S),
            wait=wait_fixed(_OUTAGE_PAUSE_S),
            before_sleep=warn_of_retry(self.log),
            reraise=True,
        )
        return await retrying(self._open_once)

    async def _open_once(self) -> Device:
        try:
            return await self._held.enter_async_context(_shared(self.address))
        except UnknownConnectionError as error:
            raise error.as_outage() from None

    async def cleanup(self) -> None:
        """Airflow calls it after ``on_kill``, which so finds the connection open. It never stops the job."""
        await self._held.aclose()

    async def on_kill(self) -> None:
        # Airflow cancels this method after about a second. A shielded task of its own goes on.
        task = asyncio.create_task(self._cancel())
        _cancelling.add(task)
        task.add_done_callback(_cancelling.discard)
        await asyncio.shield(task)

    async def _cancel(self) -> None:
        try:
            async with _shared(self.address) as device:
                await device.discard(self.job_id)
        except EdgebenchError as error:
            self.log.warning("could not stop job %s, which will end at its deadline: %s", self.job_id, error)
