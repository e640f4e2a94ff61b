"""Whole nights on real Airflow and a real sshd."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import yaml

from airflow_edge_provider.records import Artifact
from tests.support import models
from tests.support.cells import QUICK
from tests.support.sshd import free_port

FLEET_DAG = (
    "from airflow_edge_provider.fleet import fleet_dag  # an Airflow DAG\ndag = fleet_dag('fleet.yaml')"
)


def add_fleet(airflow, **keys):
    fleet = {"project": "default", "retries": 0, "defaults": QUICK, **keys}
    (airflow.dags / "fleet.yaml").write_text(yaml.safe_dump(fleet, sort_keys=False))
    airflow.add_dag(FLEET_DAG)


def by_key(night):
    return {(each["model"], each["device"], each["variant"]): each for each in night["cells"]}


def test_the_example_fleet_runs(airflow, board):
    airflow.add_examples("nightly_fleet.py", "fleet.yaml", "example_models.py")
    airflow.env |= board.connection("board")
    night = airflow.test("edgebench_example").assert_green().xcom("gate")
    assert [(each["status"], each["score"] > 0.9) for each in night["cells"]] == [("ok", True)] * 4
    assert sum(each["best"] for each in night["cells"]) == 2
    assert "digits" in Path(night["report_uri"]).read_text()


def test_the_example_wired_by_hand_runs_and_invoke_equals_a_direct_run(airflow, board, monkeypatch):
    airflow.add_examples("by_hand.py", "example_models.py")
    airflow.env |= board.connection("board")
    run = airflow.test("edgebench_by_hand").assert_green()

    quantized, invocation = run.xcom("quantize"), run.xcom("invoke")
    assert quantized["precision"] == "int8" and quantized["device"]["name"] == "board"
    monkeypatch.syspath_prepend(airflow.dags)
    images, _ = __import__("example_models").validation()
    session = onnxruntime.InferenceSession(quantized["uri"])
    direct = np.concatenate([session.run(None, {"image": image[None]})[0] for image in images])
    (outputs,) = np.load(invocation["uri"]).values()
    np.testing.assert_array_equal(outputs, direct)

    profiles = [run.xcom("profile", map_index=index) for index in (0, 1)]
    assert [each["device"]["name"] for each in profiles] == ["local", "board"]
    assert profiles[1]["tags"] == {"run": run.run_id} and profiles[1]["parents"] == [quantized["id"]]
    assert [each["profile_id"] for each in run.xcom("gate")["cells"]] == [each["id"] for each in profiles]


def test_a_failure_costs_only_its_own_cells_and_the_run_is_red(airflow, board, sshd, tmp_path, cnn, images):
    (tmp_path / "cut.onnx").write_bytes(cnn.read_bytes()[:900])
    airflow.env |= board.connection("pi") | sshd.device(tmp_path / "dead", port=free_port()).connection(
        "dead"
    )
    strict = {"calibration": str(images), "recipe": "static", "max_relative_error": 1e-9}
    add_fleet(
        airflow,
        models={"net": {"source": str(cnn)}, "cut": {"source": str(tmp_path / "cut.onnx")}},
        devices={
            "pi": {"device": "pi", "variants": {"fp32": {}, "int8": strict}},
            "dead": {"device": "dead", "variants": ["fp32"], "models": ["net"]},
        },
    )
    run = airflow.test("edgebench_default")

    assert (run.state, run.states["report"], run.states["gate"]) == ("failed", "success", "failed")
    assert {key: each["status"] for key, each in by_key(run.xcom("report")).items()} == {
        ("net", "pi", "fp32"): "ok",
        ("net", "pi", "int8"): "rejected",
        ("net", "dead", "fp32"): "offline",
        ("cut", "pi", "fp32"): "failed",
        ("cut", "pi", "int8"): "failed",
    }
    message = run.xcom("gate", "failure")["cause"]
    assert "ERROR net fp32 on dead, offline" in message and "WARNING net int8 on pi, rejected" in message
    assert "ERROR cut fp32 on pi and 1 more, failed" in message and "cut.onnx" in message


def test_an_unchanged_night_sends_and_builds_nothing_and_new_weights_rebuild(
    airflow, board, store, tmp_path, images
):
    model = models.cnn(tmp_path / "net.onnx", external=True)
    airflow.env |= board.connection("pi")
    add_fleet(
        airflow,
        models={
            "net": {"source": str(model), "calibration": str(images), "recipe": "static", "min_agreement": 0}
        },
        devices={"pi": {"device": "pi", "variants": ["int8"]}},
        severity={"not_compared": "warning", "answers_changed": "warning"},  # of the new weights
    )

    def night():
        run = airflow.test("edgebench_default").assert_green()
        (cell,) = run.xcom("gate")["cells"]
        files = {path: path.stat().st_ino for path in board.work_dir.glob("files/*/*")}
        return store.get(cell["artifact_id"], Artifact), files, "sending model" in run.output

    (first, files, sent), (second, files_later, sent_later) = night(), night()
    assert (first.cached, sent) == (False, True)
    assert (second.cached, sent_later, second.sha256, files_later) == (True, False, first.sha256, files)

    graph = model.read_bytes()
    assert models.cnn(model, seed=1, external=True).read_bytes() == graph
    third, _, sent = night()
    assert not third.cached and sent and third.sha256 != first.sha256


def test_a_profile_that_never_ran_is_missing_and_fails_the_gate(airflow, cnn):
    airflow.add_dag(f"""
        from airflow.sdk import DAG, task
        from airflow_edge_provider import operators as ops

        with DAG("wired"):
            quick = {QUICK!r}
            skipped = ops.ProfileOperator(task_id="skipped", model={str(cnn)!r})
            no = task.short_circuit(lambda: False, task_id="no", ignore_downstream_trigger_rules=False)
            no() >> skipped
            same = dict(baseline={str(cnn)!r}, candidate={str(cnn)!r})
            compare = ops.CompareOperator(task_id="compare", **same, **quick)
            report = ops.FleetReportOperator(task_id="report")
            [skipped, compare] >> report >> ops.RegressionGateOperator(task_id="gate")
    """)
    run = airflow.test("wired")
    assert run.state == "failed" and run.xcom("compare")["verdict"] == "same"
    assert [each["status"] for each in run.xcom("report")["cells"]] == ["missing", "ok"]


def test_the_run_command_never_touches_the_users_airflow(cli, tmp_path, cnn, board):
    devices = {"pi": {"device": board.url, "variants": ["fp32"], "budget": {"size_mb": 1e-6}}}
    fleet = {
        "project": "mine",
        "defaults": QUICK,
        "models": {"net": {"source": cnn.name}},
        "devices": devices,
    }
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump(fleet))
    own = {
        "AIRFLOW_HOME": str(tmp_path / "own"),
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{tmp_path}/own.db",
    }
    night = json.loads(cli("run", "fleet.yaml", "--json", "--tag", "by=me", code=1, env=own).stdout)
    assert (night["project"], night["tags"], night["cells"][0]["status"]) == ("mine", {"by": "me"}, "ok")
    assert "over its budget" in night["summary"] and not list(tmp_path.glob("own*"))
