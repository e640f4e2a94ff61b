"""The example DAGs for assets, MLflow and Slack on a running Airflow, with its gauges and task links."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support import models
from tests.support.airflow_home import Run
from tests.support.browser import chromium
from tests.support.cluster import Cluster
from tests.support.mlflow_server import mlflow_server
from tests.support.nights import Nights
from tests.support.sshd import wait_for

system = pytest.mark.system
pytestmark = pytest.mark.xdist_group("platform")

# The Slack example's fleet: one device is over its budget, and the other is not there.
FLEET = """
project: a.b
retries: 0
mlflow_experiment: unreachable
models:
  <!channel>: {{source: {model}, budget: {{size_mb: 0.000001}}}}
devices:
  worker: {{device: local, variants: [fp32], runs: 5, processes: 2, settle_s: 0}}
  gone: {{device: gone, variants: [fp32]}}
"""


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"ok")


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="module")
def platform(tmp_path_factory, mlflow):
    folder = tmp_path_factory.mktemp("platform")
    model = models.cnn(folder / "model.onnx")
    mlflow.client.delete_experiment(mlflow.client.create_experiment("unreachable"))
    for alias in ("champion", "challenger"):
        mlflow.register("classifier", alias, {"model.onnx": model})
    gauges = {}
    with HTTPServer(("127.0.0.1", 0), Webhook) as slack, socket.socket(type=socket.SOCK_DGRAM) as statsd:
        slack.heard = []
        statsd.bind(("127.0.0.1", 0))

        def listen():
            with suppress(OSError):
                while True:
                    name, _, value = statsd.recv(4096).decode().partition(":")
                    if name.startswith("airflow.edgebench."):
                        gauges[name.removeprefix("airflow.edgebench.")] = float(value.removesuffix("|g"))

        for serve in (listen, slack.serve_forever):
            threading.Thread(target=serve, daemon=True).start()
        webhook = {"conn_type": "slackwebhook", "password": f"http://127.0.0.1:{slack.server_port}/hook"}
        env = {
            "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "True",
            "AIRFLOW__METRICS__STATSD_ON": "True",
            "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
            "AIRFLOW__METRICS__STATSD_PORT": str(statsd.getsockname()[1]),
            "AIRFLOW_CONN_SLACK_DEFAULT": json.dumps(webhook),
            "AIRFLOW_VAR_CLASSIFIER_PATH": str(model),
            "MLFLOW_TRACKING_URI": mlflow.uri,
        }
        cluster = Cluster(folder / "airflow", folder / "store", slots=3, env=env)
        cluster.add_examples(
            "release_on_asset.py", "release.yaml", "mlflow_challenger.py", "slack_summary.py"
        )
        (cluster.dags / "fleet.yaml").write_text(FLEET.format(model=model))
        with cluster:
            runs = {name: cluster.trigger(f"edgebench_{name}") for name in ("train", "slack", "mlflow")}
            yield SimpleNamespace(cluster=cluster, runs=runs, mlflow=mlflow, gauges=gauges, slack=slack.heard)
        slack.shutdown()


def started_by_asset(cluster, dag_id):
    wait_for(lambda: cluster.runs(dag_id), f"a run of {dag_id}", 400)
    return cluster.finish(Run(cluster, dag_id, cluster.runs(dag_id)[0])).assert_green()


@system
def test_a_new_model_is_measured_promoted_and_deployed(platform):
    release = started_by_asset(platform.cluster, "edgebench_release")
    deploy = started_by_asset(platform.cluster, "edgebench_deploy")
    assert (
        deploy.xcom("deploy")["id"]
        == release.xcom("promote")["id"]
        == release.xcom("fleet.classifier.export")["id"]
    )


@system
def test_the_challenger_is_timed_against_the_champion_and_logged(platform):
    run = platform.cluster.finish(platform.runs["mlflow"]).assert_green()
    assert run.xcom("challenger")["tags"] == {"models:/classifier@challenger": "2"}
    logged = {each.info.run_name: each.data.metrics for each in platform.mlflow.runs("edge-benchmarks")}
    assert logged["classifier fp32 on local"]["median_ms"] == run.xcom("profile")["latency_ms"]["median"]


@system
def test_a_failed_night_reaches_slack_as_text_even_where_mlflow_refuses_it(platform):
    run = platform.cluster.finish(platform.runs["slack"])
    assert (run.states["fleet.report"], run.states["fleet.gate"]) == ("success", "failed")
    assert "The night is in the store" in platform.cluster.log(run, "fleet.report")
    wait_for(lambda: platform.slack, "the message", 120)
    [text] = [each["text"] for each in platform.slack]
    assert text.startswith("a.b: night failed.")
    assert "ERROR &lt;!channel&gt; fp32 on worker, budget" in text
    night_id = run.xcom("fleet.report")["id"]
    assert text.endswith(f"\n{platform.cluster.url}/plugin/edgebench/edgebench/records/{night_id}")


@system
def test_each_cell_has_gauges_of_its_own_and_an_absent_figure_has_none(platform):
    night = platform.cluster.finish(platform.runs["slack"]).xcom("fleet.report")
    measured, absent = "cell.a_b.__channel_.worker.fp32", "cell.a_b.__channel_.gone.fp32"
    wait_for(lambda: f"{absent}.ok" in platform.gauges, "the last gauge", 120)
    assert platform.gauges[f"{measured}.median_ms"] == night["cells"][0]["median_ms"]
    assert {name: value for name, value in platform.gauges.items() if name.startswith(absent)} == {
        f"{absent}.ok": 0
    }
    assert (platform.gauges["night.a_b.passed"], platform.gauges["night.a_b.cells_with_errors"]) == (0, 2)


@system
def test_each_task_links_to_its_result(platform):
    cluster = platform.cluster
    run = cluster.finish(platform.runs["slack"])
    night, path = run.xcom("fleet.report"), f"dags/{run.dag_id}/dagRuns/{quote(run.run_id)}/taskInstances"

    def link(task_id):
        def ask():
            return cluster.api("GET", f"{path}/{task_id}/links")["extra_links"]["Edgebench result"]

        wait_for(ask, f"the link of {task_id}", 120)  # it is pushed just after the task's state
        return ask()

    assert link("fleet.report").endswith(night["id"])
    assert link("fleet.channel.export").endswith(night["cells"][0]["artifact_id"])
    assert link("fleet.channel.fp32_on_worker").endswith(night["cells"][0]["profile_id"])
    with chromium() as page:
        frame = page.frame_locator("iframe")
        page.goto(link("fleet.channel.fp32_on_worker"))
        expect(frame.locator("h1")).to_have_text("Profile of <!channel> on worker")
        frame.get_by_role("link", name="over the nights").click()
        expect(frame.locator("h1")).to_have_text("<!channel> fp32 on worker: over budget")
        page.goto(link("fleet.channel.fp32_on_gone"))
        expect(frame.locator("h1")).to_have_text("Failure of <!channel> on gone")
        page.goto(link("fleet.gate"))
        expect(frame.locator("h1")).to_have_text("2 of 2 cells failed")


def test_a_backend_with_tags_gets_the_names_as_tags(store):
    night = Nights(store).add([("res,net=50", "pi5", "int8")])
    code = f"""if True:
        from airflow.sdk.observability import stats
        from airflow.sdk.observability.metrics.stats_utils import get_stats_factory
        from airflow_edge_provider.hooks.store import get_store
        from airflow_edge_provider.operators.publish import send_gauges

        stats.initialize(factory=get_stats_factory(), export_legacy_names=False)
        send_gauges(get_store().find({night.id!r}))
    """
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        statsd.settimeout(60)
        options = {"ON": True, "INFLUXDB_ENABLED": True, "HOST": "127.0.0.1", "PORT": statsd.getsockname()[1]}
        env = {f"AIRFLOW__METRICS__STATSD_{key}": str(value) for key, value in options.items()}
        subprocess.run([sys.executable, "-c", code], env=os.environ | env, check=True)
        first = next(line for line in iter(lambda: statsd.recv(4096).decode(), "") if "median_ms" in line)
    tags = "project=default,model=res_net_50,device=pi5,variant=int8"
    assert first == f"airflow.edgebench.cell.median_ms,{tags}:{night.cells[0].median_ms}|g"


def test_the_plugin_costs_other_processes_nothing():
    """Schedulers and tasks load it too."""
    code = (
        "import sys, airflow_edge_provider.plugin, airflow_edge_provider.operators.publish;"
        "print([each for each in sys.modules if each.startswith(("
        "'pygal', 'mlflow', 'onnx', 'airflow_edge_provider.report', 'airflow.api_fastapi.core_api'))])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"
