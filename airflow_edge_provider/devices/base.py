"""The interface of a device. It is asynchronous so that one triggerer can watch many."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from airflow_edge_provider.jobs import Job, JobResult, JobStatus
from airflow_edge_provider.records import DeviceInfo
from airflow_edge_provider.urls import without_secrets

if TYPE_CHECKING:
    from tenacity import RetryCallState

# Gives the local path of "<blob hash>/<part name>". It may download, so call it in a thread.
FileSource = Callable[[str], Path]
# Gives the Airflow connection with this id, which should be of this type.
Connections = Callable[[str, str], Any]

LOCAL = "local"
SCHEME = "ssh://"


def device_name(address: str) -> str:
    """What records call a device: a connection's id, or a URL without its password and its options."""
    if address.startswith(SCHEME):
        return without_secrets(address).rstrip("/")
    return address.partition("?")[0] if address.startswith("adb://") else address


@dataclass(frozen=True)
class DeviceKind:
    """An entry of ``address.KINDS``. Users name its devices by URL (``scheme``) or by ``settings``."""

    name: str
    title: str
    opener: str  # "module:function", called with the address (text, or parsed settings) and Connections
    scheme: str | None = None  # such as "ssh://"
    # Its fields become flags and fleet keys. The one called ``name`` names the device. None is a secret.
    settings: type[BaseModel] | None = None
    runtime: str | None = None  # the only one that it runs
    deferrable: bool = True  # whether a triggerer can reach it
    billed: bool = False  # whether a job costs money, so that none is run twice, even to confirm a result
    usd_per_minute: float | None = None  # its list price, to tell users roughly what they agree to
    retries_itself: bool = False  # whether a job that it reports as failed is final
    many_cells: bool = False  # whether all its cells of a night share one job

    @property
    def failures_are_final(self) -> bool:
        """Whether a job that ran and failed must not be run again."""
        return self.billed or self.retries_itself


class Device(ABC):
    """Constructors do no I/O. Every method may be repeated safely, by any process with the job's id."""

    name: str
    kind: DeviceKind  # open_device sets it
    secret_in_address: bool = False
    default_timeout_s: float = 3600
    poll_interval_s: float = 1.0  # for a triggerer

    @property
    def remote(self) -> bool:
        return self.kind.deferrable

    async def connect(self) -> None:  # noqa: B027
        """Log in now, if it keeps a connection. Otherwise the first call does."""

    @abstractmethod
    async def describe(self, runtimes: Sequence[str]) -> DeviceInfo:
        """Hardware, OS, and the state of these runtimes."""

    @abstractmethod
    async def start(self, job: Job, files: FileSource) -> None:
        """Start the job, unless one with its id exists."""

    @abstractmethod
    async def poll(self, job_id: str, log_offset: int = 0, wait_s: float = 0) -> JobStatus:
        """The job's state. With ``wait_s``, wait up to that long for news."""

    async def send(self, job_id: str, needs: Sequence[str], files: FileSource) -> None:
        """Deliver what a job in the state ``needs_files`` asked for."""
        raise NotImplementedError

    @abstractmethod
    async def fetch(self, job_id: str, folder: Path) -> JobResult:
        """Download the outcomes, files and log of a job that is done."""

    @abstractmethod
    async def discard(self, job_id: str) -> None:
        """Stop the job if it still runs, and remove what it left."""

    async def close(self) -> None:  # noqa: B027
        """Release the connection, if it keeps one. Jobs go on."""


def warn_of_retry(logger: Any) -> Callable[[RetryCallState], None]:
    """For tenacity's ``before_sleep``, where one of our errors is retried."""

    def warn(state: RetryCallState) -> None:
        error: Any = state.outcome and state.outcome.exception()
        logger.warning("%s; trying again in %.0f s", error.cause, state.upcoming_sleep)

    return warn
