"""What becomes of a job when its trigger ends badly. Airflow calls no ``on_kill`` then."""

from types import SimpleNamespace

import pytest
from airflow.sdk import exceptions

from tests.support.drill import Drill
from tests.system.drill_dags import DrillOperator


class TaskState(dict):
    set, delete = dict.__setitem__, dict.__delitem__


def problem(kind):
    return "execute_complete", {"event": {"problem": {"kind": kind, "cause": "no luck", "remedy": ""}}}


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
    context = {
        "ti": SimpleNamespace(try_number=1, max_tries=retries, xcom_push=lambda **_: None),
        "dag_run": SimpleNamespace(conf={"options": {"control": str(tmp_path)}}),
        "task_state_store": TaskState(),
    }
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
