"""The deadline and the lock of work on the worker."""

import fcntl
import signal
import threading
import time

import pytest

from airflow_edge_provider.devices.local import local_work_dir
from airflow_edge_provider.engine.deadline import deadline
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.runner import Limits
from airflow_edge_provider.errors import InputError, JobError

pytestmark = pytest.mark.timeout(600, method="thread")  # the default method takes the same signal


@pytest.fixture
def task_timeout():
    """Sets a timer as Airflow's execution_timeout does."""

    def expire(*_):
        raise TimeoutError

    earlier = signal.signal(signal.SIGALRM, expire)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert signal.signal(signal.SIGALRM, earlier) is expire


def test_overdue_work_ends_and_the_tasks_own_timeout_goes_on(task_timeout):
    task_timeout(500)
    with pytest.raises(JobError, match=r"deadline of 0\.05 s"), deadline(0.05):
        time.sleep(100)
    assert 0 < signal.getitimer(signal.ITIMER_REAL)[0] < 500


def test_an_earlier_task_timeout_wins(task_timeout):
    with pytest.raises(TimeoutError):
        task_timeout(0.3)
        with deadline(50):
            time.sleep(100)


def test_waiting_for_the_workers_lock_does_not_count():
    with (local_work_dir() / "lock").open("ab") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        threading.Timer(1.5, fcntl.flock, [other, fcntl.LOCK_UN]).start()
        with deadline(1), worker_lock(), worker_lock():
            assert 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= 1
            with pytest.raises(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("value", [0, -1, "ten", float("nan"), float("inf")])
def test_a_limit_must_be_a_positive_number(value):
    with pytest.raises(InputError, match="timeout_s is"):
        Limits(timeout_s=value)
