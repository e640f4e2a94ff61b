"""Which job a second try takes over, and which it replaces."""

import pytest

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import open_runner
from airflow_edge_provider.errors import JobError, StoreError
from tests.support.drill import retrying_journal
from tests.support.sshd import wait_for


@pytest.fixture
def journal(drill, leave_job):
    """Knows a job that is running, and held."""
    journal = retrying_journal()
    leave_job(drill.hold().step(text="first"), drill, journal)
    drill.await_start()
    return journal


def test_a_retry_takes_over_the_running_job_and_a_later_run_measures_again(drill, journal, run_step):
    drill.release()
    journal.attempt = 2
    run_step(drill.step(text="first"), drill, journal=journal)
    assert (len(drill.starts()), journal.load()) == (1, None)
    run_step(drill.step(text="first"), drill, journal=journal)
    assert len(set(drill.starts())) == 2


@pytest.mark.parametrize(("epoch", "text"), [(1, "first"), (0, "second")], ids=["cleared", "other options"])
def test_a_job_that_no_longer_fits_is_replaced(epoch, text, drill, journal, leave_job):
    journal.attempt, journal.epoch = 2, epoch
    second = leave_job(drill.step(text=text), drill, journal)
    assert drill.await_start(2) == second != drill.starts()[0]
    assert drill.board.jobs() == [second]


def test_a_task_that_wakes_keeps_its_job_though_a_template_changed(drill, journal, store):
    drill.release()
    with open_runner(drill.step(text="now later"), store, open_device(drill.url), journal=journal) as runner:
        assert runner.run(resumed=True).text == "first"


def test_a_result_damaged_on_the_device_is_refused_and_made_again(drill, leave_job, run_step):
    step, journal = drill.hold().step(output_bytes=100), retrying_journal()
    folder = drill.board.work_dir / "jobs" / leave_job(step, drill, journal)
    drill.release()
    wait_for((folder / "result.json").exists, "the result")
    (folder / "out" / "0" / "output").write_bytes(bytes(100))
    with pytest.raises(JobError, match="output was damaged"):
        run_step(step, drill, journal=journal)
    journal.attempt = 2
    assert run_step(step, drill, journal=journal).output_whole


def test_a_result_that_the_store_refused_is_collected_by_the_retry(drill, journal, run_step, store, tmp_path):
    store.prepare()
    obstacle = tmp_path / "store" / store.key / "cache"
    obstacle.touch()  # unlike a permission, this stops root too
    drill.release()
    with pytest.raises(StoreError, match="cannot write to the store"):
        run_step(drill.step(text="first"), drill, journal=journal)
    obstacle.unlink()
    journal.attempt = 2
    assert run_step(drill.step(text="first"), drill, journal=journal).text == "first"
    assert len(drill.starts()) == 1
