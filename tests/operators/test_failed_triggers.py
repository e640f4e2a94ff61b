"""What becomes of a job when its trigger ends badly, which calls no ``on_kill``, or outlives an upgrade."""

import asyncio
import pkgutil
from types import SimpleNamespace

import pytest
from airflow.sdk import exceptions

from tests.support.drill import Drill
from tests.system.drill_dags import DrillOperator


class TaskState(dict):
    set, delete = dict.__setitem__, dict.__delitem__


def problem(kind):
    event = {"log_offset": 0, "problem": {"kind": kind, "cause": "no luck", "remedy": ""}}
    return "execute_complete", {"event": event}


def task_context(control, retries=0):
    return {
        "ti": SimpleNamespace(try_number=1, max_tries=retries, xcom_push=lambda **_: None),
        "dag_run": SimpleNamespace(conf={"options": {"control": str(control)}}),
        "task_state_store": TaskState(),
    }


@pytest.mark.parametrize(
    ("resumption", "retries", "raised", "job_stays"),
    [
        (("__fail__", {"error": "Trigger timeout"}), 1, "TaskDeferralTimeout", False),
        (("__fail__", {"error": "Trigger failure"}), 0, "TaskDeferralError", False),
        (("__fail__", {"error": "Trigger failure"}), 1, "TaskDeferralError", True),
        (problem("InputError"), 1, "AirflowFailException", False),
        (problem("DeviceOfflineError"), 0, "AirflowException", False),
        (problem("DeviceOfflineError"), 1, "AirflowException", True),
    ],
)
def test_the_job_stays_only_for_a_retry_that_can_use_it(
    resumption, retries, raised, job_stays, sshd, tmp_path
):
    drill = Drill(sshd, tmp_path).hold()
    context = task_context(tmp_path, retries)
    operator = DrillOperator(task_id="task", device=drill.url, deferrable=True)
    try:
        with pytest.raises(exceptions.TaskDeferred) as deferred:
            operator.execute(context)
        with pytest.raises(Exception) as caught:
            operator.resume_execution(*resumption, context)
        assert type(caught.value).__name__ == raised
        assert drill.board.jobs() == [deferred.value.trigger.job_id] * job_stays
    finally:
        drill.release()


def test_a_job_of_another_version_is_cancelled_and_started_afresh(sshd, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL", "0")
    drill, context = Drill(sshd, tmp_path).hold(), task_context(tmp_path)
    operator = DrillOperator(task_id="task", device=drill.url, deferrable=True)
    with pytest.raises(exceptions.TaskDeferred) as deferred:
        operator.execute(context)
    old_job = deferred.value.trigger.job_id
    drill.await_start()
    drill.release()
    # Of the saved job, only the id can be counted on. The trigger is stored as 0.1.0 stored it.
    context["task_state_store"]["edgebench_job"] = {"job": {"id": old_job}, "notes": "of another shape"}
    stored = {"address": drill.url, "job_id": old_job, "log_offset": 0}
    trigger = pkgutil.resolve_name("airflow_edge_provider.triggers.job.JobTrigger")(**stored)

    async def fire():
        return [event.payload async for event in trigger.run()]

    (event,) = asyncio.run(fire())
    operator.deferrable = False
    assert operator.execute_complete(context, event)
    first, second = drill.starts()
    assert first == old_job != second and drill.board.jobs() == []
