"""The pages in a real API server, under a path prefix: the login, rights per DAG, and a real browser."""

import json
import os
import re
import secrets
import sys
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from airflow_edge_provider.plugin.routes import router
from airflow_edge_provider.store import Store
from tests.support.airflow_home import REPO, AirflowHome
from tests.support.browser import chromium
from tests.support.nights import EXTRA_LAYER, Nights, keys
from tests.support.services import Service
from tests.support.sshd import free_port, listening

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("pages")]

USERS = ("admin", "alice", "each", "nobody", "no_xcoms", "one_team")
MARKUP = '<img src=x onerror="console.error(1)">'
CELLS = keys(3, 3)
DAGS = """
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.sdk import DAG

    for name in ("vision", "speech"):
        with DAG(name, schedule=None):
            EmptyOperator(task_id="report")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, migrated_database):
    folder = tmp_path_factory.mktemp("site")
    store = Store(str(folder / "store"), "edge")
    nights = {
        "speech": Nights(store, "speech", tags={"secret": "speech"}).add(CELLS[:2], days_ago=0.3),
        "outside": Nights(store.for_project("laptop"), None).add(CELLS[:2], days_ago=0.2),
        "deleted": Nights(store, "deleted").add(CELLS[:2], days_ago=0.1),
    }
    vision = Nights(store, "vision", text=MARKUP)
    vision.add(CELLS, days_ago=1)
    nights["vision"] = vision.add(CELLS, {CELLS[0]: "slower", CELLS[4]: "offline", CELLS[7]: "rejected"})

    port, password = free_port(), secrets.token_hex(8)
    url = f"http://127.0.0.1:{port}/airflow"
    (folder / "passwords.json").write_text(json.dumps(dict.fromkeys(USERS, password)))
    home = AirflowHome(folder / "airflow", store.location, migrated_database)
    home.add_dag(DAGS)
    home.env |= {
        "PYTHONPATH": str(REPO),
        "AIRFLOW__API__BASE_URL": url,
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.standins.per_dag_auth.PerDagAuthManager",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(f"{name}:admin" for name in USERS),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(folder / "passwords.json"),
    }
    home.command("dags", "reserialize")
    command = [sys.executable, "-m", "airflow", "api-server", "--host", "127.0.0.1", "--port", port]
    with (
        Service(command, folder / "api-server.log", env=os.environ | home.env) as server,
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

        yield SimpleNamespace(url=url, password=password, nights=nights, get=get)


def addresses(night):
    """An address in this night for every route; a new route fails here until it has one."""
    cell = night.cells[0]
    found = {
        "/": [f"/?dag_id={night.dag_id or ''}&project={night.project}"],
        "/runs": ["/runs"],
        "/records/{record_id}": [
            f"/records/{each}" for each in (night.id, cell.profile_id, cell.artifact_id)
        ],
        "/records/{record_id}/cell": [
            f"/records/{night.id}/cell?model={cell.model}&device={cell.device}&variant={cell.variant}"
        ],
        "/records/{record_id}/report.{suffix}": [
            f"/records/{night.id}/report.{each}" for each in ("html", "md", "csv", "json")
        ],
        "/records/{record_id}/file": [
            f"/records/{cell.artifact_id}/file?role=model",
            f"/records/{cell.profile_id}/file?role=log",
        ],
    }
    assert set(found) == {route.path for route in router.routes}
    return [each for group in found.values() for each in group]


@pytest.mark.parametrize("query", [{}, {"format": "json"}])
def test_every_route_refuses_a_stranger_and_answers_a_user(site, query):
    for address in addresses(site.nights["vision"]):
        assert site.get("admin", address, **query).status_code == 200, address
        assert site.get(None, address, **query).status_code == 401, address
        assert site.get("not-a-token", address, **query).status_code == 403, address


def test_there_are_no_open_api_docs(site):
    assert [site.get(None, path).status_code for path in ("/docs", "/redoc", "/openapi.json")] == [404] * 3


@pytest.mark.parametrize(
    ("user", "readable"),
    [
        ("admin", {"vision", "speech", "outside", "deleted"}),
        ("alice", {"vision"}),
        ("one_team", {"vision"}),
        ("each", {"vision", "speech"}),
        ("nobody", set()),
        ("no_xcoms", set()),
    ],
)
def test_a_user_reaches_the_records_of_their_dags_and_no_others(site, user, readable):
    for name, night in site.nights.items():
        for address in addresses(night):
            if address != "/runs":
                status = site.get(user, address, format="json").status_code
                assert status == (200 if name in readable else 404), (name, address)
    listed = site.get(user, "/runs", kind="night", format="json").json()["records"]
    assert {each["dag_id"] or "outside" for each in listed} == readable


def test_another_dags_nights_are_in_no_page_of_ones_own(site):
    others = [night for name, night in site.nights.items() if name != "vision"]
    traces = [night.id for night in others] + ["speech", "laptop"]
    everything = "".join(
        site.get("admin", each, format="json").text for each in ["/", *addresses(site.nights["vision"])]
    )
    assert all(trace in everything for trace in traces)
    for address in ["/", "/runs?kind=night", *addresses(site.nights["vision"])]:
        for query in ({}, {"format": "json"}):
            text = site.get("alice", address, **query).text
            assert not [trace for trace in traces if trace in text], address


def test_a_person_logs_in_and_follows_a_slower_cell_to_its_layers(site):
    with chromium(color_scheme="light") as page:
        page.goto(f"{site.url}/auth/login")
        page.locator("[name=username]").fill("admin")
        page.locator("[name=password]").fill(site.password)
        page.locator("button[type=submit]").click()
        page.get_by_role("link", name="Edgebench").click()
        frame = page.frame_locator("iframe")
        expect(frame.locator("h1")).to_have_text("3 of 18 cells failed")

        frame.get_by_label("Only what needs attention").check()
        expect(frame.locator(".tile:visible")).to_have_count(3)
        frame.get_by_label("Filter the cells").fill("offline")
        expect(frame.locator(".tile:visible")).to_have_count(1)

        frame.locator(".attention").get_by_role("link", name="resnet50 fp32 on pi5").click()
        expect(frame.locator(".layers tr.cause")).to_contain_text(EXTRA_LAYER + MARKUP)
        expect(frame.locator(".history svg")).to_be_visible()
        expect(frame.locator("img")).to_have_count(0)
        with page.expect_download() as download:
            frame.get_by_role("link", name="model.onnx").first.click()
        assert download.value.path().read_text() == "vision resnet50 fp32 1"

        # The page follows Airflow's own switch, and not the system's.
        expect(frame.locator("html")).to_have_css("color-scheme", "light")
        page.evaluate("localStorage.setItem('theme', 'dark')")
        page.reload()
        expect(frame.locator("h1")).to_have_text("resnet50 fp32 on pi5: slower")
        expect(frame.locator("html")).to_have_css("color-scheme", "dark")

        page.goto(f"{site.url}/dags/speech")
        page.locator("a[href$='plugin/edgebench-dag']").click()
        expect(frame.locator("h1")).to_have_text(re.compile("Passed: 2 cells"))
        frame.get_by_role("link", name="Runs").click()
        frame.get_by_label("Kind").select_option("night")
        frame.get_by_role("button", name="Filter").click()
        expect(frame.locator(".runs tbody tr")).to_have_count(1)

        assert page.problems == []
        assert all(
            each.startswith((site.url.removesuffix("/airflow"), "data:", "blob:")) for each in page.asked
        )
