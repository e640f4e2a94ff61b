"""One real API server and one store, under a path prefix, for all tests of the pages in Airflow."""

import json
import os
import secrets
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import pytest

from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.store import Store
from tests.standins import trtexec_models
from tests.support import services
from tests.support.airflow_home import REPO, AirflowHome
from tests.support.browser import chromium
from tests.support.nights import Nights, keys
from tests.support.sshd import free_port, listening

USERS = ("admin", "alice", "each", "nobody", "no_xcoms", "one_team")
MARKUP = '<img src=x onerror="console.error(1)">'
CELLS = keys(3, 3)
DAGS = """
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.sdk import DAG

    for name in ("vision", "speech", "reused"):
        with DAG(name, schedule=None):
            EmptyOperator(task_id="report")

    with DAG("hardware", schedule=None):
        from airflow_edge_provider.fleet import FleetTaskGroup

        FleetTaskGroup("hardware.yaml")

    with DAG("cleared", schedule=None):
        FleetTaskGroup("cleared.yaml")

    with DAG("by_hand", schedule=None, params={"store": "/nowhere"}):
        from airflow_edge_provider.operators import ProfileOperator

        ProfileOperator(task_id="missing", model="/nowhere/absent.onnx")
        ProfileOperator(task_id="offline", model="MODEL", device="gone")
        ProfileOperator(task_id="templated", model="MODEL", store="{{ params.store }}://a")
"""
CLEARED = """
project: cleared
defaults: {runs: 10, processes: 1, settle_s: 0, layers: false, threads: 1}
models: {net: {source: net.onnx}}
devices: {worker: {device: local, variants: [fp32]}}
"""
HARDWARE = """
store: s3://bucket/own
store_conn_id: bucket
models: {net: {source: net.onnx}}
devices: {worker: {device: local}}
"""


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with services.s3(tmp_path_factory.mktemp("s3"), "bucket") as client:
        yield client


@pytest.fixture(scope="session")
def site(tmp_path_factory, migrated_database, s3):
    folder = tmp_path_factory.mktemp("site")
    store = Store(str(folder / "store"), "edge")
    nights = {
        "speech": Nights(store, "speech", tags={"secret": "speech"}).add(CELLS[:2], days_ago=0.3),
        "outside": Nights(store.for_project("laptop"), None).add(CELLS[:2], days_ago=0.2),
        "deleted": Nights(store, "deleted").add(CELLS[:2], days_ago=0.1),
    }
    vision = Nights(store, "vision", text=MARKUP)
    vision.add(CELLS, days_ago=1)
    both = {"event": "slower", "findings": [finding("budget", "latency_ms is over its budget")]}
    nights["vision"] = vision.add(CELLS, {CELLS[0]: both, CELLS[4]: "offline", CELLS[7]: "rejected"})

    port, password = free_port(), secrets.token_hex(8)
    url = f"http://127.0.0.1:{port}/airflow"
    (folder / "passwords.json").write_text(json.dumps(dict.fromkeys(USERS, password)))
    home = AirflowHome(folder / "airflow", store.location, migrated_database)
    home.add_dag(DAGS.replace("MODEL", str(trtexec_models.classifier(home.dags / "net.onnx"))))
    (home.dags / "hardware.yaml").write_text(HARDWARE)
    (home.dags / "cleared.yaml").write_text(CLEARED)
    bucket = {"conn_type": "aws", "login": s3["aws_access_key_id"], "password": s3["aws_secret_access_key"]}
    bucket["extra"] = {key: s3[key] for key in ("endpoint_url", "region_name")}
    home.env |= {
        "AIRFLOW_CONN_BUCKET": json.dumps(bucket),
        "AIRFLOW_CONN_GONE": f"ssh://nobody@127.0.0.1:{free_port()}",
        "PYTHONPATH": str(REPO),
        "AIRFLOW__API__BASE_URL": url,
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.standins.per_dag_auth.PerDagAuthManager",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(f"{name}:admin" for name in USERS),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(folder / "passwords.json"),
    }
    home.command("dags", "reserialize")
    command = [sys.executable, "-m", "airflow", "api-server", "--host", "127.0.0.1", "--port", port]
    with (
        services.Service(command, folder / "api-server.log", env=os.environ | home.env) as server,
        httpx.Client(base_url=url, timeout=120, trust_env=False, headers={"Connection": "close"}) as client,
    ):
        server.wait_until(lambda: listening(port))
        tokens = {
            name: client.post("/auth/token", json={"username": name, "password": password}).json()[
                "access_token"
            ]
            for name in USERS
        }

        def get(user, path, **query):
            headers = {"Authorization": f"Bearer {tokens.get(user, user)}"} if user else {}
            client.cookies.clear()
            return client.get(httpx.URL(f"/edgebench{path}").copy_merge_params(query), headers=headers)

        def api(method, path, **body):
            headers = {"Authorization": f"Bearer {tokens['admin']}"}
            return (
                client.request(method, f"/api/v2/{path}", json=body or None, headers=headers)
                .raise_for_status()
                .json()
            )

        yield SimpleNamespace(
            url=url, password=password, nights=nights, get=get, api=api, home=home, store=store
        )


@contextmanager
def visit(site, address, width=1400):
    """A browser that signs in and reaches an address. Yields its page and Airflow's frame."""
    if not address.startswith("/edgebench"):  # Airflow's own pages would only load twice to get there
        address = f"/auth/login?next=/airflow{quote(address)}"
    with chromium(color_scheme="light") as page:
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(site.url + address)
        page.locator("[name=username]").fill("admin")
        page.locator("[name=password]").fill(site.password)
        page.locator("button[type=submit]").click()
        page.wait_for_url(lambda url: "/auth/" not in url)
        yield page, page.frame_locator("iframe")
