"""Mapped tasks, and tasks whose state changes while a job runs. The plain cases run in real Airflow."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from airflow_edge_provider import operators
from airflow_edge_provider.engine.failures import failure_of
from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.errors import JobError
from airflow_edge_provider.night.cell import CellSpec
from airflow_edge_provider.night.cells import Cells
from airflow_edge_provider.operators.cells import CellsOperator
from airflow_edge_provider.operators.gather import Gatherer
from airflow_edge_provider.operators.xcoms import CurrentXComs
from tests.operators.test_failed_triggers import TaskState
from tests.standins.device_farm import DeviceFarm


class Instance:
    """A task instance of a run whose tasks have these states and results, by task id and map index."""

    dag_id, try_number = "dag", 1

    def __init__(self, tasks):
        self.tasks = tasks

    def get_task_states(self, dag_id, task_ids, run_ids):
        states = {
            task_id if index < 0 else f"{task_id}_{index}": state
            for (task_id, index), (state, _) in self.tasks.items()
            if task_ids is None or task_id in task_ids
        }
        return {"run": states}

    def xcom_pull(self, task_ids, key="return_value", map_indexes=-1, **_):
        return self.tasks[task_ids, map_indexes][1]

    def xcom_push(self, key, value):
        pass


def context_of(tasks, **more):
    return {"ti": Instance(tasks), "run_id": "run", **more}


def test_only_the_instances_that_ran_again_have_a_value():
    states = ["success", "upstream_failed", "failed", "skipped", None]
    xcoms = CurrentXComs(context_of({("build", at): (state, f"m{at}") for at, state in enumerate(states)}))
    assert xcoms.xcom_pull("build") == ["m0", None, None, None, None]
    assert xcoms.xcom_pull(["build"], map_indexes=[1, 0], default="none") == ["none", "m0"]
    assert xcoms.xcom_pull("build", map_indexes=2) is None
    assert xcoms.xcom_pull("build", map_indexes=2, run_id="another") == "m2"


@pytest.mark.parametrize(("model", "cause"), [("/old.onnx", "earlier try"), ("/new.onnx", "does not exist")])
def test_a_task_that_is_mapped_over_an_earlier_trys_output_fails(model, cause, store):
    with DAG("dag") as dag:
        build = operators.ExportOnnxOperator.partial(task_id="build").expand(model=["a", "b"])
        mapped = operators.ProfileOperator.partial(task_id="run", store=store.location).expand(
            model=build.output
        )
    tasks = {("build", 0): ("success", "/new.onnx"), ("build", 1): ("upstream_failed", "/old.onnx")}
    with pytest.raises(AirflowFailException, match=cause):
        mapped.unmap({"model": model}).execute(context_of(tasks, dag=dag))


def test_a_deferred_job_keeps_the_builds_that_it_began_with():
    cells = [{"model": name, "device": "phone", "variant": "fp32"} for name in "ab"]
    task = CellsOperator(
        task_id="phone",
        device="local",
        cells=cells,
        options=[{}, {}],
        chains=[["a"], ["b"]],
        night_cells=2,
        deferrable=True,
    )
    tasks = {("a", -1): ("failed", None), ("b", -1): ("success", {"id": "of b"})}
    context = context_of(tasks, task_state_store=TaskState())
    assert task.build_step(context).models == [{"id": "of b"}]
    tasks["a", -1], tasks["b", -1] = ("success", {"id": "of a"}), (None, {"id": "of b"})
    resumed = task.build_step(context)
    assert ([cell.model for cell in resumed.cells], resumed.models) == (["b"], ["of b"])
    context["ti"].try_number = 2
    assert task.build_step(context).models == [{"id": "of a"}]


@pytest.mark.parametrize(("state", "pulled"), [("success", "old"), ("upstream_failed", "None")])
def test_a_mapped_tasks_templates_see_only_current_results(state, pulled):
    with DAG("dag"):
        partial = operators.ProfileOperator.partial(task_id="profile", model="{{ ti.xcom_pull('build') }}")
        mapped = partial.expand(inputs=["https://me:mapped-secret@127.0.0.1/data.npz"])
    context = context_of({("build", -1): (state, "old")}, dag=mapped.dag, dag_run=SimpleNamespace(conf={}))
    context["ti"].map_index = 0
    mapped.render_template_fields(context)
    task = context["task"]
    assert (task.model, task.inputs) == (pulled, "https://me:mapped-secret@127.0.0.1/data.npz")


def test_only_profiles_and_comparisons_become_cells(store):
    with DAG("dag"):
        report = operators.FleetReportOperator(task_id="report")
        operators.ProfileOperator(task_id="profile", model="m") >> report
        operators.CompareOperator(task_id="compare", baseline="a", candidate="b") >> report
        operators.BisectOperator(task_id="bisect", models=["a", "b"]) >> report
    tasks = {(name, -1): ("failed", None) for name in ("profile", "compare", "bisect")}
    cells = Gatherer(report, context_of(tasks), store).other_cells([])
    assert [cell.model for cell in cells] == ["profile", "compare"]


@pytest.mark.parametrize(
    ("device", "retried"),
    [
        ("pi5", True),
        ({"phone": "Pixel 9", "project_arn": DeviceFarm.project_arn}, False),
        ({"ai_hub": "QCS6490"}, False),
    ],
)
def test_a_cell_whose_job_failed_is_not_retried_where_that_costs_money(store, device, retried):
    failure = failure_of(JobError("it crashed", "see the log"), Labels().stamp("failure", "default"), None)
    store.put(failure)
    spec = {"model": "net", "device": "phone", "variant": "fp32"}
    arguments = {"cells": [spec], "options": [{}], "chains": [["a"]], "night_cells": 1}
    task = CellsOperator(task_id="cell", device=device, **arguments)
    with pytest.raises(AirflowException, match="it crashed") as raised:
        task.finish({"ti": Mock()}, Cells(cells=[CellSpec(**spec).failed(failure)], may_retry=True))
    assert isinstance(raised.value, AirflowFailException) != retried
