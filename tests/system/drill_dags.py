"""The DAGs of the fault drills. A run's conf names its device and its step's options."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_edge_provider.operators import ProfileOperator
from airflow_edge_provider.operators.base import DeviceOperator


class DrillOperator(DeviceOperator):
    def __init__(self, *, text="", **kwargs):
        super().__init__(**kwargs)
        self.text = text

    def build_step(self, context):
        from tests.support.drill import DrillStep

        return DrillStep.of(text=self.text, **context["dag_run"].conf["options"])


DEVICE = "{{ dag_run.conf.device }}"
RETRYING = {"retries": 9, "retry_delay": timedelta(seconds=1)}
LIMITED = {
    f"{kind}_for_{seconds}": {
        "deferrable": kind == "deferred",
        "execution_timeout": timedelta(seconds=seconds),
    }
    for kind in ("deferred", "blocking")
    for seconds in (30, 120)
}

for dag_id, arguments in {
    "deferred": {"deferrable": True, **RETRYING},
    "blocking": {"deferrable": False, **RETRYING},
    "once": {"deferrable": True},
    "doomed_worker": {"deferrable": False, "queue": "doomed", **RETRYING},
    **LIMITED,
}.items():
    with DAG(dag_id, max_active_runs=64):
        DrillOperator(task_id="task", device=DEVICE, **arguments)

for dag_id in ("crowd_a", "crowd_b"):
    with DAG(dag_id):
        DrillOperator.partial(task_id="task", device=DEVICE, deferrable=True).expand(text=list("abcde"))

with DAG("profile"):
    ProfileOperator(
        task_id="task",
        device=DEVICE,
        model="{{ dag_run.conf.model }}",
        tags={"note": "{{ dag_run.conf.note }}"},
        runs=3,
        processes=1,
        settle_s=0,
        deferrable=True,
        **RETRYING,
    )
