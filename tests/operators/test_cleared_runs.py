"""What a clear leaves in XCom, and what a lost store does to a night."""

import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import open_runner
from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Failure, Night
from airflow_edge_provider.store.gc import prune
from airflow_edge_provider.store.history import index_night
from tests.support.cells import QUICK, cell, kinds, night_record

# "build" and "old_report" end as upstream_failed, with the XComs that a clear would have left them.
DAG = """
from airflow.sdk import DAG, task
from airflow.sdk.execution_time.xcom import XCom
from airflow_edge_provider import operators as ops
from airflow_edge_provider.operators.cells import CellsOperator

@task
def leave_xcoms(artifact, uri, night, run_id=None):
    offline = dict(artifact, kind="failure", status="offline", cause="", remedy="", device=dict(name="old"))
    for task_id, key, value in [
        ("build", "return_value", artifact), ("build", "uri", uri), ("build", "failure", offline),
        ("old_report", "return_value", night), ("never_ran", "failure", offline),
    ]:
        XCom.set(key=key, value=value, dag_id="cleared", task_id=task_id, run_id=run_id)
    return uri

def cells_task(task_id, *chain, **more):
    spec = dict(model="net", device=task_id, variant="fp32")
    chains = [[source.task_id for source in chain]]
    return chain[-1] >> CellsOperator(
        task_id=task_id, cells=[spec], options=[QUICK], chains=chains, night_cells=2, **more
    )

with DAG("cleared") as dag:
    good = ops.ExportOnnxOperator(task_id="good", model=MODEL)
    broken = ops.ExportOnnxOperator(task_id="broken", model="/no/such/resnet.onnx")
    leave_xcoms(good.output, good.output["uri"], NIGHT) >> broken
    build = ops.OptimizeOnnxOperator(task_id="build", model=broken.output)
    always = dict(trigger_rule="all_done")
    for task_id, model in dict(
        by_output=build.output,
        by_field=build.output["uri"],
        by_jinja="{{ ti.xcom_pull('build', key='uri') }}",
    ).items():
        build >> ops.ProfileOperator(task_id=task_id, model=model, **QUICK, **always)
    old_report = broken >> ops.FleetReportOperator(task_id="old_report", trigger_rule="all_success")
    old_report >> ops.RegressionGateOperator(task_id="old_gate", **always)
    quick = {key: value for key, value in QUICK.items() if key != "threads"}
    [
        cells_task("phone", broken, build, device="local", **always),
        cells_task("board", good, device="{{ 'LOCAL' | lower }}", deferrable=True),
        ops.ProfileOperator(task_id="never_ran", model=build.output),
        ops.ProfileOperator.partial(task_id="sweep", model=good.output, **quick).expand(threads=[2, 1]),
    ] >> ops.FleetReportOperator(task_id="report")

with DAG("forgetful"):
    profile = ops.ProfileOperator(task_id="profile", model=MODEL, **QUICK)
    profile >> ops.FleetReportOperator(task_id="report") >> ops.RegressionGateOperator(task_id="gate")
"""


def add_dags(airflow, store, cnn):
    night = night_record(store, [cell()]).to_dict()
    airflow.add_dag(f"MODEL, QUICK, NIGHT = {(str(cnn), QUICK, night)!r}\n{DAG}")


def test_no_task_reads_an_earlier_trys_xcom_and_the_report_names_every_cell(airflow, store, cnn):
    add_dags(airflow, store, cnn)
    run = airflow.test("cleared")

    assert run.xcom("leave_xcoms") == run.xcom("good")["uri"], run.output[-5000:]
    assert run.xcom("build") == run.xcom("good") and run.states["build"] == "upstream_failed"
    readers = ["by_output", "by_field", "by_jinja", "old_gate"]
    assert [run.states[task_id] for task_id in readers] == ["failed"] * 4
    assert all(run.xcom(task_id, "failure")["status"] == "failed" for task_id in readers)
    assert "has not pushed a record" in run.xcom("old_gate", "failure")["cause"]

    night = Night.model_validate(run.xcom("report"))
    assert {found.key: found.status for found in night.cells} == {
        ("net", "phone", "fp32"): "failed",
        ("net", "board", "fp32"): "ok",
        ("never_ran", "local", "?"): "failed",
        (cnn.stem, "local", "fp32 (threads=2)"): "ok",
        (cnn.stem, "local", "fp32 (threads=1)"): "ok",
    }
    assert "never_ran on local" in [found.label for found in night.cells]
    assert night.run_after and night.run_after < night.created_at

    failure = store.get(run.xcom("broken", "failure")["id"], Failure)
    assert (failure.model, failure.task_id, failure.run_id) == ("resnet", "broken", run.run_id)
    assert run.xcom("broken", "_link_ResultLink").endswith(f"/records/{failure.id}")


def test_a_dag_whose_store_did_not_outlive_its_run_fails(airflow, store, cnn):
    add_dags(airflow, store, cnn)
    airflow.test("forgetful").assert_green()
    shutil.rmtree(Path(store.location))
    run = airflow.test("forgetful")
    assert run.state == "failed"
    assert f"earlier nights are not in {store.location}" in run.xcom("gate", "failure")["cause"]


def report(store, run_id, reported_runs, dag_id="nightly", **options):
    step = NightStep.of(cells=[cell()], reported_runs=reported_runs, **options)
    labels = Labels(dag_id=dag_id, run_id=run_id, task_id="report")
    with open_runner(step, store, open_device("local"), labels) as runner:
        return runner.run()


def test_a_new_store_costs_one_red_night_which_neither_a_clear_nor_another_dag_turns_green(store):
    report(store, "other", 0, dag_id="ad_hoc")
    assert [report(store, run_id, 5).status for run_id in ("a", "a", "b")] == ["failed", "failed", "passed"]


@pytest.mark.parametrize("move", ["project", "store"])
def test_a_deliberate_move_only_warns(store, move):
    if move == "project":
        report(store.for_project("before"), "a", 0)
    night = report(store, "b", 1, severity={"history_lost": "warning"} if move == "store" else {})
    assert (night.status, kinds(night.cells[0], "warning")) == ("passed", ["history_lost"])


def test_nights_that_gc_pruned_are_not_a_lost_store(store):
    old = night_record(store, [cell()], datetime.now(UTC) - timedelta(days=200))
    old = old.model_copy(update={"dag_id": "nightly", "run_id": "a"})
    store.put(old)
    index_night(store, old)
    assert prune(store, 90).records == [old.id]
    assert kinds(report(store, "b", 1).cells[0]) == []
