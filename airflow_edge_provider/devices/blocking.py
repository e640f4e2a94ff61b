"""A device for code that is not asynchronous: the steps, and signal handlers that must cancel a job."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from airflow_edge_provider.devices.base import Device
from airflow_edge_provider.records import DeviceInfo

T = TypeVar("T")


class BlockingDevice:
    """Runs the device's coroutines on a thread of its own, which keeps the connection alive meanwhile."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.name = device.name
        self.remote = device.remote
        self._described: dict[tuple[str, ...], DeviceInfo] = {}
        self._pending: Future[Any] | None = None
        self._login: Future[None] | None = None

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()

        def serve() -> None:
            loop.run_forever()
            loop.close()

        threading.Thread(target=serve, name=f"edgebench {self.name}", daemon=True).start()
        return loop

    def connect_meanwhile(self) -> None:
        """Start logging in. The next call waits for that, and raises its error."""
        self._login = asyncio.run_coroutine_threadsafe(self.device.connect(), self._loop)

    def call(
        self, method: Callable[..., Coroutine[Any, Any, T]], *arguments: Any, limit_s: float | None = None
    ) -> T:
        if self._pending:
            self._pending.cancel()  # a signal handler has interrupted another call, or ``begin`` started it
        login, self._login = self._login, None
        if login:
            self._wait(login, limit_s)
        return self._wait(asyncio.run_coroutine_threadsafe(method(*arguments), self._loop), limit_s)

    def begin(self, method: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> Future[T]:
        """Do not wait for it. The next call cancels it."""
        self._pending = future = asyncio.run_coroutine_threadsafe(method(*arguments), self._loop)
        return future

    def _wait(self, future: Future[T], limit_s: float | None) -> T:
        self._pending = future
        try:
            return future.result(limit_s)
        finally:
            future.cancel()
            self._pending = None

    def describe(self, *runtimes: str) -> DeviceInfo:
        if runtimes not in self._described:
            self._described[runtimes] = self.call(self.device.describe, runtimes)
        return self._described[runtimes]

    def __enter__(self) -> BlockingDevice:
        return self

    def __exit__(self, *_: object) -> None:
        login, self._login = self._login, None
        if login:
            login.cancel()
        if "_loop" in self.__dict__:
            with suppress(TimeoutError):
                self.call(self.device.close, limit_s=5)
            self._loop.call_soon_threadsafe(self._loop.stop)
