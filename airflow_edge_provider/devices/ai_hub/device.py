"""AI Hub behind the ``Device`` interface. Its client blocks, so each method does its work on a thread."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from threading import Event
from typing import TypeVar

from tenacity import (
    AsyncRetrying,
    Retrying,
    retry_if_exception_type,
    stop_after_delay,
    stop_before_delay,
    wait_exponential,
    wait_fixed,
)

from airflow_edge_provider.devices.ai_hub.address import HubAddress, HubListing, choose
from airflow_edge_provider.devices.ai_hub.client import HubClient, NoAnswerError, RateLimitedError
from airflow_edge_provider.devices.ai_hub.jobs import HubJob, Request, find, is_whole, requests_of
from airflow_edge_provider.devices.ai_hub.results import outcome_of
from airflow_edge_provider.devices.base import Connections, Device, FileSource, warn_of_retry
from airflow_edge_provider.errors import DeviceOfflineError, InputError, JobError
from airflow_edge_provider.jobs import Job, JobResult, JobStatus
from airflow_edge_provider.records import DeviceInfo, RuntimeInfo

log = logging.getLogger(__name__)

T = TypeVar("T")

PAUSE_S = 1.0  # the first wait of every retry here; later ones are multiples of it
_LOOKS = 6  # for a job that is not yet listed; about half a minute
_PATIENCE_S = 600  # with a rate limit or an outage; a longer wait is for the task's retries


class HubDevice(Device):
    poll_interval_s = 15.0

    def __init__(self, address: HubAddress, client: HubClient) -> None:
        self.address = address
        self.name = address.label
        self._client = client
        # A thread cannot be cancelled, so a start that is under way must see for itself that it should end.
        self._discarded: dict[str, Event] = defaultdict(Event)

    @cached_property
    def _listing(self) -> HubListing:
        return choose(self._client.devices(), self.address)

    async def describe(self, runtimes: Sequence[str]) -> DeviceInfo:
        if set(runtimes) - {"litert"}:
            remedy = "convert the model first: edgebench compile tflite"
            raise InputError("on AI Hub, only .tflite models are measured", remedy)
        listing = await asyncio.to_thread(lambda: self._listing)
        tools = await asyncio.to_thread(self._client.call, "default_tools")
        return DeviceInfo(
            name=self.name,
            hardware={"board": listing.name, "cpu": listing.attribute("chipset")},
            os=f"{listing.attribute('os').title()} {listing.os_version}".strip(),
            runtimes={"litert": RuntimeInfo(version=", ".join(tools) or "AI Hub", details={"ai_hub": True})},
        )

    async def start(self, job: Job, files: FileSource) -> None:
        self._discarded[job.id].clear()
        await asyncio.to_thread(self._start, job, files)

    def _start(self, job: Job, files: FileSource) -> None:
        from airflow_edge_provider.agent.batches import Batches

        until = time.monotonic() + min(job.lock_timeout_s, _PATIENCE_S)

        @cache
        def model_id(ref: str) -> str:
            log.info("uploading a model of %.1f MB to AI Hub", files(ref).stat().st_size / 1e6)
            return self._create(job.id, until, "upload_model", files(ref).absolute(), Path(ref).name)

        @cache
        def data_id(ref: str) -> str:
            feeds = list(Batches(files(ref)))
            arrays = {name: [feed[name] for feed in feeds] for name in feeds[0]}
            return self._create(job.id, until, "upload_data", arrays)

        requests, found, before = requests_of(job), find(self._client, job.id), ""
        for name, request in requests.items():
            if name in found:
                before = found[name].id
                continue
            model = model_id(request.model) if request.model else self._client.call("result_model", before)
            before = self._submit(job.id, name, request, model, request.data and data_id(request.data), until)
        # Whoever polls next must find them all, or would take the job for lost.
        for name, listed in self._await_listed(job.id, list(requests)).items():
            log.info("%s the %s job %s", "found" if name in found else "submitted", listed.kind, listed.url)

    def _submit(
        self, job_id: str, name: str, request: Request, model: str, data: str | None, until: float
    ) -> str:
        hosted = [self._listing.name, self._listing.os_version]
        try:
            return self._create(
                job_id, until, "submit", name, request.kind, hosted, model, data, request.options
            )
        except NoAnswerError as error:
            # The request has no idempotency key, so only a retry, which looks first, sends it again.
            log.warning("%s; looking whether the job exists", error.cause)
            return self._await_listed(job_id, [name], f"{error.cause} ")[name].id

    def _create(self, job_id: str, until: float, method: str, *arguments: object) -> str:
        """The id of a new model, data set or job. A call that the rate limit refused is safe to repeat."""
        self._check_wanted(job_id)
        return Retrying(
            retry=retry_if_exception_type(RateLimitedError),
            stop=stop_before_delay(until - time.monotonic()),
            wait=wait_exponential(2 * PAUSE_S, max=60 * PAUSE_S),
            sleep=partial(self._check_wanted, job_id),
            before_sleep=warn_of_retry(log),
            reraise=True,
        )(self._client.call, method, *arguments)

    def _await_listed(self, job_id: str, names: list[str], cause: str = "") -> dict[str, HubJob]:
        for look in range(_LOOKS):
            self._check_wanted(job_id, after_s=2 * look * PAUSE_S)
            if (found := find(self._client, job_id)).keys() >= set(names):
                return found
        raise NoAnswerError(f"{cause}AI Hub does not list a job that was sent to it", "run it again")

    def _check_wanted(self, job_id: str, after_s: float = 0) -> None:
        if self._discarded[job_id].wait(after_s):
            raise JobError("the job was cancelled before all of it was submitted")

    async def poll(self, job_id: str, log_offset: int = 0, wait_s: float = 0) -> JobStatus:
        found = await _despite_outages(find, self._client, job_id)
        if not is_whole(found):
            return JobStatus(state="gone")  # ``start`` submits what is missing
        failed = {job.item for job in found.values() if job.state == "FAILED"}
        over = sum(job.is_over or job.item in failed for job in found.values())
        # There is no log to follow, so the news is the count, and the offset is one more.
        news = "" if over + 1 == log_offset else f"{over} of {len(found)} jobs have ended\n"
        if wait_s and over < len(found) and not news:
            await asyncio.sleep(10 * PAUSE_S)  # the client's own interval, since AI Hub limits the rate
        return JobStatus(state="done" if over == len(found) else "running", log=news, log_offset=over + 1)

    async def fetch(self, job_id: str, folder: Path) -> JobResult:
        return await _despite_outages(self._fetch, job_id, folder)

    def _fetch(self, job_id: str, folder: Path) -> JobResult:
        if not is_whole(found := find(self._client, job_id)):
            raise DeviceOfflineError(f"AI Hub no longer lists all jobs of {job_id}", "run it again")
        items: dict[str, list[HubJob]] = {}
        for job in found.values():
            items.setdefault(job.item, []).append(job)
        outcomes = {
            item: outcome_of(self._client, jobs, folder / "out" / str(jobs[0].number))
            for item, jobs in items.items()
        }
        (folder / "log").write_text(
            "".join(f"{name}: {job.state}, {job.url}\n" for name, job in found.items())
        )
        return JobResult(self.name, outcomes, folder / "log")

    async def discard(self, job_id: str) -> None:
        """AI Hub cannot stop a job. Those that it has run on, and a later start takes them over."""
        self._discarded[job_id].set()

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)


async def _despite_outages(read: Callable[..., T], *arguments: object) -> T:
    """The jobs go on meanwhile. The client reports a rate limit on reading as an outage too."""
    return await AsyncRetrying(
        retry=retry_if_exception_type(DeviceOfflineError),
        stop=stop_after_delay(_PATIENCE_S),
        wait=wait_fixed(30 * PAUSE_S),
        before_sleep=warn_of_retry(log),
        reraise=True,
    )(asyncio.to_thread, read, *arguments)


def open_hub(address: HubAddress, connections: Connections) -> HubDevice:
    conn_id = address.ai_hub_conn_id
    return HubDevice(address, HubClient(connections(conn_id, "generic") if conn_id else None))
