"""Jobs on several devices at once under ``dag.test()``, which runs one task at a time.

A task that has started its job is rescheduled, and its connection follows the job in the background.
A task starts only once its device is free, so that no job spends its ``lock_timeout_s`` behind the others.
"""

from __future__ import annotations

from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NoReturn

from airflow.sdk.exceptions import AirflowRescheduleException

from airflow_edge_provider.devices.address import Written
from airflow_edge_provider.engine.runner import Runner
from airflow_edge_provider.errors import EdgebenchError
from airflow_edge_provider.jobs import JobStatus
from airflow_edge_provider.triggers.job import JobEvent, problem_of

# Airflow tries every task that can run once per pass, in any order. Three tries enclose a whole pass.
_TRIES_BEFORE_WAITING = 3


@dataclass(frozen=True)
class _Followed:
    address: Written
    runner: Runner
    opened: ExitStack
    ending: Future[JobStatus]


class SideBySide:
    def __init__(self) -> None:
        self._jobs: dict[str, _Followed] = {}  # by task id
        self._idle_tries: Counter[str] = Counter()  # since any task last had something to do

    def follow(self, task_id: str, address: Written, runner: Runner, opened: ExitStack) -> NoReturn:
        """Take over a runner whose job has started. ``opened`` closes it."""
        self._jobs[task_id] = _Followed(address, runner, opened, runner.follow_meanwhile())
        raise AirflowRescheduleException(datetime.now(UTC))

    def await_turn(self, task_id: str, address: Written) -> JobEvent | None:
        """How the task's job ended, if it had one. While its device is at work, the task is rescheduled."""
        while not self._is_due(task_id, address):
            self._idle_tries[task_id] += 1
            if self._idle_tries[task_id] < _TRIES_BEFORE_WAITING:
                raise AirflowRescheduleException(datetime.now(UTC))
            wait([job.ending for job in self._jobs.values()], return_when=FIRST_COMPLETED)
            self._idle_tries.clear()
        self._idle_tries.clear()
        job = self._jobs.pop(task_id, None)
        return _event_of(job) if job else None

    def _is_due(self, task_id: str, address: Written) -> bool:
        if job := self._jobs.get(task_id):
            return job.ending.done()
        return all(job.ending.done() for job in self._jobs.values() if job.address == address)

    def stop(self) -> None:
        """Cancel all jobs at once, so that a device out of reach does not hold up the others."""
        with ThreadPoolExecutor(len(self._jobs) or 1) as pool:
            for job in self._jobs.values():
                pool.submit(job.runner.stop)


def _event_of(job: _Followed) -> JobEvent:
    with job.opened:
        try:
            return JobEvent(log_offset=job.ending.result().log_offset, problem=None)
        except EdgebenchError as error:
            return JobEvent(log_offset=0, problem=problem_of(error))
        except BaseException:
            job.runner.cancel()
            raise
