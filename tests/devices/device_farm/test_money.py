"""Never a second run, and no run that nobody waits for."""

import asyncio
import time

import pytest

from airflow_edge_provider.engine.runner import Journal, open_runner, parse_saved
from airflow_edge_provider.errors import DeviceOfflineError, InputError, JobError
from airflow_edge_provider.jobs import Job
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.standins.device_farm import Refusal


@pytest.fixture
def step(model):
    return ProfileStep.of(model=model, processes=1, layers=False)


@pytest.fixture
def journal():
    journal = Journal()
    journal.durable = True
    return journal


def submit(step, store, device, journal):
    with open_runner(step, store, device, journal=journal) as runner:
        return runner.run(defer=True).job_id


@pytest.mark.parametrize("status", [500, None], ids=["HTTP 500", "broken connection"])
def test_a_run_whose_answer_was_lost_is_found_not_repeated(status, farm, phone, step, run_step):
    farm.faults["schedule_run"] = [Refusal("InternalFailure", "", status, after=True)]
    farm.unlisted_for = 3
    assert run_step(step, phone()).runs
    assert (farm.calls["schedule_run"], len(farm.runs)) == (1, 1)


def test_a_run_that_is_listed_very_late_is_taken_over_by_the_retry(farm, phone, step, run_step, journal):
    farm.faults["schedule_run"] = [Refusal("InternalFailure", "", 500, after=True)]
    farm.unlisted_for = 1000
    with pytest.raises(DeviceOfflineError, match="was not repeated"):
        run_step(step, phone(), journal=journal)
    farm.unlisted_for, journal.attempt = 0, 2
    assert run_step(step, phone(), journal=journal).runs
    assert (farm.calls["schedule_run"], farm.uploads) == (1, {})


def test_after_a_500_that_made_no_run_the_retry_makes_one(farm, phone, step, run_step, journal):
    farm.faults["schedule_run"] = [Refusal("InternalFailure", "", 500)]
    with pytest.raises(DeviceOfflineError):
        run_step(step, phone(), journal=journal)
    journal.attempt = 2
    assert run_step(step, phone(), journal=journal).runs
    assert (len(farm.runs), farm.uploads) == (1, {})


def test_a_restarted_worker_finds_its_run_on_a_later_page(farm, phone, step, run_step, store, journal):
    other = {"status": "COMPLETED", "result": "PASSED", "created": time.time()}
    farm.runs += [other | {"arn": f"{farm.project_arn}/{n}", "name": f"other {n}"} for n in range(5)]
    submit(step, store, phone(), journal)
    asyncio.run(phone().start(journal.load().job, None))
    journal.attempt = 2
    assert run_step(step, phone(), journal=journal).runs
    assert farm.calls["schedule_run"] == 1


def test_cancelling_stops_the_run_and_a_retry_then_measures_anew(farm, phone, step, run_step, store, journal):
    farm.handset_free.clear()
    job_id = submit(step, store, phone(), journal)
    asyncio.run(phone().discard(job_id))
    assert (farm.calls["stop_run"], farm.uploads) == (1, {})
    assert asyncio.run(phone().poll(job_id)).state == "gone"
    farm.handset_free.set()
    journal.attempt = 2
    assert run_step(step, phone(), journal=journal).runs
    assert [run["result"] for run in farm.runs] == ["STOPPED", "PASSED"]


def test_cancelling_during_the_upload_schedules_nothing(farm, phone):
    async def scenario():
        device, job = phone(), Job(items=[])
        starting = asyncio.create_task(device.start(job, None))
        await asyncio.sleep(0)
        await device.discard(job.id)
        await starting

    with pytest.raises(JobError, match="cancelled"):
        asyncio.run(scenario())
    assert (farm.runs, farm.uploads) == ([], {})


@pytest.mark.parametrize("limit", ["lock_timeout_s", "expires_at"])
def test_a_run_past_its_deadline_is_stopped(limit, farm, phone, step, run_step):
    farm.handset_free.clear()
    with pytest.raises(JobError, match="in time, so it was stopped"):
        run_step(step, phone(), **{limit: 1 if limit == "lock_timeout_s" else time.time() + 1})
    assert (farm.runs[0]["result"], farm.uploads) == ("STOPPED", {})


@pytest.mark.parametrize(
    ("timeout_s", "minutes", "own_limit_s"), [(419, 6, 315), (120, 5, 75), (20, 5, 20), (86400, 150, 8955)]
)
def test_the_test_ends_before_the_cap_even_below_the_lowest_that_aws_takes(
    timeout_s, minutes, own_limit_s, farm, phone
):
    farm.handset_free.clear()
    asyncio.run(phone().start(Job(items=[], timeout_s=timeout_s), None))
    assert farm.requests[0]["executionConfiguration"]["jobTimeoutMinutes"] == minutes
    assert farm.plans[0]["time_limit_s"] == own_limit_s


def test_the_wait_for_a_handset_is_the_jobs_whatever_the_run_says(farm, phone, step, run_step):
    farm.handset_free.clear()
    farm.queued_run_status = "RUNNING"
    with pytest.raises(JobError, match="no handset became free in time"):
        run_step(step, phone(), lock_timeout_s=1, expires_at=time.time() + 20)


def test_a_job_that_has_its_handset_is_not_stopped_for_waiting(farm, phone, model, run_step, store, journal):
    farm.reports_start = False
    job_id = submit(ProfileStep.of(model=model, processes=50), store, phone(), journal)
    while farm.runs[0]["status"] != "RUNNING":
        time.sleep(0.01)
    farm.runs[0]["created"] -= 86400
    assert (asyncio.run(phone().poll(job_id)).state, farm.calls["stop_run"]) == ("running", 0)


@pytest.mark.parametrize(
    ("address", "billed"), [({}, "METERED"), ({"billing_method": "unmetered"}, "UNMETERED")]
)
def test_prepaid_slots_are_used_when_asked_for_and_aws_chooses_the_host(address, billed, farm, phone):
    farm.handset_free.clear()
    asyncio.run(phone(**address).start(Job(items=[]), None))
    assert farm.runs[0]["billingMethod"] == billed
    assert any(b"android_test_host: default" in content for content in farm._contents.values())


def test_a_run_of_another_version_is_repeated_only_on_request(farm, phone, step, run_step, store, journal):
    submit(step, store, phone(), journal)
    journal.save(parse_saved(journal.load().to_dict() | {"version": "0.0.1"}))
    with pytest.raises(InputError, match=r"(?s)another version.*clear the task") as caught:
        run_step(step, phone(), journal=journal)
    assert (caught.value.retry, farm.calls["schedule_run"]) == (False, 1)
    assert run_step(step, phone(), journal=journal).runs
