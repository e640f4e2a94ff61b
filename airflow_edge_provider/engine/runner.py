"""The one path of all work: plan, submit, follow, collect. Reattaching and cancelling live here too."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from airflow_edge_provider import __version__
from airflow_edge_provider.devices.base import Device
from airflow_edge_provider.devices.blocking import BlockingDevice
from airflow_edge_provider.engine.deadline import deadline
from airflow_edge_provider.engine.failures import add_failure, failure_of
from airflow_edge_provider.engine.model_names import model_of
from airflow_edge_provider.engine.step import Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Labels, Workspace, cache_key
from airflow_edge_provider.errors import (
    DeviceOfflineError,
    EdgebenchError,
    InputError,
    JobError,
    RejectedError,
    StoreError,
)
from airflow_edge_provider.jobs import Job, JobResult, JobStatus
from airflow_edge_provider.records import Failure, Value
from airflow_edge_provider.scratch import full_disk_errors, scratch_folder
from airflow_edge_provider.store import Store

log = logging.getLogger(__name__)

CANCEL_S = 8.0
_POLL_S = 2.0
_STOPPED = ("the task was told to stop, so its job was cancelled", "run the step again")


class Saved(Value):
    """All that another process needs to take a job over."""

    version: str
    fingerprint: str
    attempt: int
    job: Job
    notes: SavedNotes
    tags: dict[str, str] = {}  # planning can add some, such as a registered model's version

    @property
    def job_id(self) -> str:
        return self.job.id


class Outdated(Value):
    """A job that another version of this package saved. Its notes and results may mean something else."""

    job_id: str


def parse_saved(values: Mapping[str, Any]) -> Saved | Outdated:
    if values.get("version") == __version__:
        return Saved.model_validate(values)
    return Outdated(job_id=values["job"]["id"])


class Waiting(Value):
    """A job that a triggerer should watch from here on."""

    job_id: str
    log_offset: int


class Journal:
    """Where a job's id is kept from before its start until it is collected. This one is only memory."""

    attempt = 1
    epoch = 0  # changes when earlier work must not be reused
    durable = False  # whether someone may come back for the job
    _saved: Saved | None = None

    def load(self) -> Saved | Outdated | None:
        return self._saved

    def save(self, saved: Saved | None) -> None:
        self._saved = saved


@dataclass(frozen=True)
class Limits:
    timeout_s: float | None = None
    lock_timeout_s: float | None = None
    expires_at: float | None = None  # seconds since the epoch

    def __post_init__(self) -> None:
        for name in ("timeout_s", "lock_timeout_s"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < 1e8):
                raise InputError(f"{name} is {value!r}", "give a positive number of seconds")


class Runner:
    def __init__(
        self, step: Step, work: Workspace, device: BlockingDevice, limits: Limits, journal: Journal
    ) -> None:
        self.step = step
        self._work = work
        self._device = device
        self._limits = limits
        self._journal = journal
        options = step.model_dump(mode="json")
        self._fingerprint = cache_key(
            type(step).__name__, options, device.name, work.store.location, journal.epoch
        )
        self._job: Job | None = None  # the one that is not yet collected
        self._result: JobResult | None = None
        self._offset = 0
        self._stopped = False

    def run(self, *, defer: bool = False, log_offset: int = 0, resumed: bool = False) -> Value:
        """The step's record; or, with ``defer``, ``Waiting`` as soon as there is only waiting to do.

        ``resumed``: this attempt began the journal's job, even if its templates now render differently.
        """
        self._offset = log_offset
        try:
            with full_disk_errors():
                current: Value = self._reattach(resumed) or self._plan()
                while isinstance(current, Plan | Saved):
                    saved = self._submit(current) if isinstance(current, Plan) else current
                    current = self._advance(saved, defer and self._device.remote)
                self._work.commit()
        except BaseException as error:  # also Ctrl-C, a task's timeout, or a bug
            if not (isinstance(error, EdgebenchError) and self.leaves_job(error)):
                self.cancel()
            if self._stopped and isinstance(error, CancelledError):
                raise JobError(*_STOPPED) from None
            raise
        return current

    def follow_meanwhile(self) -> Future[JobStatus]:
        """After ``run`` gave ``Waiting``: send the job its files and relay its log, until it ends."""
        return self._device.begin(self._follow, self._job, False)

    def leaves_job(self, error: EdgebenchError) -> bool:
        """Whether a retry will come, and can still make use of the job."""
        reusable = isinstance(error, DeviceOfflineError | StoreError) or self._device.device.kind.billed
        return self._journal.durable and error.retry and reusable

    def stop(self) -> None:
        """Cancel, and start no further job. For a signal handler, after which the step goes on running."""
        self._stopped = True
        self.cancel()

    def cancel(self) -> None:
        """Stop any job. On an unreachable device it ends at its deadline. Safe in a signal handler."""
        job, self._job = self._job, None
        if job:
            self._discard(job.id)

    def _check_not_stopped(self) -> None:
        if self._stopped:
            raise JobError(*_STOPPED)

    def abandon(self) -> None:
        """Stop whatever job the journal knows, and forget it unless it is out of reach."""
        saved = self._journal.load()
        if saved and self._discard(saved.job_id):
            self._journal.save(None)

    def _discard(self, job_id: str) -> bool:
        try:
            self._device.call(self._device.device.discard, job_id, limit_s=CANCEL_S)
        except (EdgebenchError, TimeoutError) as error:
            reason = str(error) or "no answer"
            log.warning("could not remove job %s from %s: %s", job_id, self._device.name, reason)
            return False
        return True

    def _plan(self) -> Value:
        if self.step.uses_device and self._device.remote:
            self._device.connect_meanwhile()
        with deadline(self._limits.timeout_s if self.step.works_in_plan else None):
            return self.step.plan(self._work, self._device)

    def _reattach(self, resumed: bool) -> Saved | None:
        saved = self._journal.load()
        if isinstance(saved, Outdated):
            self._cancel_outdated(saved.job_id)
            return None
        if saved and not resumed and saved.fingerprint != self._fingerprint:
            self.abandon()
            return None
        if saved:
            self._job = saved.job
            self._work.add_tags(saved.tags | self._work.labels.tags)
            if saved.attempt != self._journal.attempt:
                log.info("reattaching to job %s on %s", saved.job.id, self._device.name)
        return saved

    def _cancel_outdated(self, job_id: str) -> None:
        self._discard(job_id)
        self._journal.save(None)
        cause = f"job {job_id} on {self._device.name} was started by another version of airflow-edge-provider"
        if self._device.device.kind.billed:
            raise InputError(f"{cause}, and a new one would be billed too", "clear the task to run it again")
        log.warning("%s; starting afresh", cause)

    def _submit(self, plan: Plan) -> Saved:
        limits = self._limits
        job = Job(
            items=plan.items,
            files=plan.files,
            timeout_s=limits.timeout_s or self._device.device.default_timeout_s,
            lock_timeout_s=limits.lock_timeout_s or Job.model_fields["lock_timeout_s"].default,
        )
        self._work.commit(plan.files)  # whichever worker carries on must find them
        return self._start(job, plan.notes)

    def _start(self, job: Job, notes: SavedNotes) -> Saved:
        expires_at = self._limits.expires_at
        job = job.model_copy(update={"expires_s": expires_at and max(expires_at - time.time(), 0.001)})
        saved = Saved(
            version=__version__,
            fingerprint=self._fingerprint,
            attempt=self._journal.attempt,
            job=job,
            notes=notes,
            tags=self._work.labels.tags,
        )
        self._work.store.holds.add_job(job, notes, self.step.model_dump(mode="json"))
        self._journal.save(saved)
        self._job, self._offset = job, 0
        self._check_not_stopped()
        log.info("starting job %s on %s", job.id, self._device.name)
        self._device.call(self._device.device.start, job, partial(self._work.part_path, job.files))
        return saved

    def _advance(self, saved: Saved, defer: bool) -> Value:
        job = saved.job
        try:
            status = self._device.call(self._follow, job, defer)
        except StoreError:
            self._drop()  # otherwise the job would hold the lock, waiting for files that never come
            raise
        if status.state == "done":
            return self._collect(saved)
        if status.state not in ("lost", "gone"):
            return Waiting(job_id=job.id, log_offset=self._offset)
        inherited = saved.attempt != self._journal.attempt
        if inherited and status.state == "gone":
            # Under the same id: if the earlier start does arrive late, there is still only one job.
            return self._start(job, saved.notes)
        self._drop()
        if inherited:
            log.info("job %s did not survive; starting afresh", job.id)
            return self._plan()
        ending = f". The log ends:\n{status.log_tail}" if status.log_tail else ""
        raise DeviceOfflineError(
            f"{self._device.name} lost job {job.id}: it rebooted, or the job's process was killed{ending}",
            "run the step again; if this repeats, check the device's power supply and memory",
        )

    async def _follow(self, job: Job, defer: bool) -> JobStatus:
        device, files = self._device.device, partial(self._work.part_path, job.files)
        while True:
            self._check_not_stopped()
            status = await device.poll(job.id, self._offset, _POLL_S)
            self._offset = status.log_offset
            relay(log, device.name, status.log)
            if status.state == "needs_files":
                await device.send(job.id, status.needs, files)
            elif defer or status.state not in ("waiting", "running"):
                return status

    def _collect(self, saved: Saved) -> Value:
        result = self._device.call(self._device.device.fetch, saved.job.id, self._work.folder())
        # Where a whole run failed, its outcomes give the same problem for any name, and list none.
        result = replace(result, outcomes={item.name: result.outcomes[item.name] for item in saved.job.items})
        self._result = result
        try:
            with full_disk_errors():
                outcome = self.step.read(self._work, self._device, saved.notes, result)
            self._work.commit()
        except EdgebenchError as error:
            if not isinstance(error, StoreError):  # then a retry can still collect the result
                self._drop()
            raise
        self._drop()
        return outcome

    def _drop(self) -> None:
        try:
            self._journal.save(None)
            if self._job:
                self._work.store.holds.remove(self._job.id)
        finally:
            self.cancel()

    def may_retry(self, error: EdgebenchError) -> bool:
        kind = self._device.device.kind
        final = kind.failures_are_final and self._result and not isinstance(error, StoreError)
        return error.retry and not final

    def record_failure(self, error: EdgebenchError) -> Failure:
        """The error as a record. It is stored, with the job's log, only where work was really done."""
        ran = self._result is not None
        if self._result and isinstance(error, InputError):  # only if the device refused the input
            ran = any(outcome.problem for outcome in self._result.outcomes.values())
        if (ran or isinstance(error, RejectedError)) and not isinstance(error, StoreError):
            with suppress(StoreError):
                work, model = self._work, model_of(self.step, self._work.store)
                failure = add_failure(work, error, self._device.name, self._result, work.pending(), model)
                self._work.commit()
                return failure
        return failure_of(error, self._work.stamp("failure"), self._device.name)


def relay(logger: Any, device: str, text: str) -> None:
    for line in text.splitlines():
        logger.info("%s: %s", device, line)


@contextmanager
def open_runner(
    step: Step,
    store: Store,
    device: Device,
    labels: Labels | None = None,
    limits: Limits | None = None,
    journal: Journal | None = None,
) -> Iterator[Runner]:
    with scratch_folder() as scratch, BlockingDevice(device) as blocking:
        work = Workspace(store, scratch, labels)
        yield Runner(step, work, blocking, limits or Limits(), journal or Journal())
