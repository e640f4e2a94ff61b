"""The pages in a real API server, under a path prefix: the login, rights per DAG, and a real browser."""

import os
import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import open_runner
from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.night.cells import CellsStep
from airflow_edge_provider.night.speed import with_timing
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.plugin.routes import router
from airflow_edge_provider.records import Cell
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from airflow_edge_provider.store import Store
from tests.plugin.site import CELLS, MARKUP, visit
from tests.standins import benchmark_model, trtexec, trtexec_models
from tests.standins.tflite_models import write_tflite
from tests.support.nights import EXTRA_LAYER, Nights

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("pages")]


def addresses(night):
    """An address in this night for every route; a new route fails here until it has one."""
    cell = night.cells[0]
    found = {
        "/": [f"/?dag_id={night.dag_id or ''}&project={night.project}"],
        "/runs": ["/runs"],
        "/records/{record_id}": [
            f"/records/{name}" for name in (night.id, cell.profile_id, cell.artifact_id)
        ],
        "/records/{record_id}/cell": [
            f"/records/{night.id}/cell?model={cell.model}&device={cell.device}&variant={cell.variant}"
        ],
        "/records/{record_id}/report.{suffix}": [
            f"/records/{night.id}/report.{suffix}" for suffix in ("html", "md", "csv", "json")
        ],
        "/records/{record_id}/file": [
            f"/records/{cell.artifact_id}/file?role=model",
            f"/records/{cell.profile_id}/file?role=log",
        ],
    }
    assert set(found) == {route.path for route in router.routes}
    return [address for group in found.values() for address in group]


@pytest.mark.parametrize("query", [{}, {"format": "json"}])
def test_every_route_refuses_a_stranger_and_answers_a_user(site, query):
    for address in addresses(site.nights["vision"]):
        answer = site.get("admin", address, **query)
        assert (answer.status_code, answer.headers["Cache-Control"]) == (200, "no-store"), address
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
    listed = [
        night
        for project in ("edge", "laptop")
        for night in site.get(user, "/runs", project=project, kind="night", format="json").json()["records"]
    ]
    assert {night["dag_id"] or "outside" for night in listed} == readable


def test_another_dags_nights_are_in_no_page_of_ones_own(site):
    others = [night for name, night in site.nights.items() if name != "vision"]
    traces = [night.id for night in others] + ["speech", "laptop"]
    everything = "".join(
        site.get("admin", path, format="json").text for path in ["/", *addresses(site.nights["vision"])]
    )
    assert all(trace in everything for trace in traces)
    for address in ["/", "/runs?kind=night", *addresses(site.nights["vision"])]:
        for query in ({}, {"format": "json"}):
            text = site.get("alice", address, **query).text
            assert not [trace for trace in traces if trace in text], address


def test_a_person_logs_in_and_follows_a_slower_cell_to_its_layers(site):
    with visit(site, "/") as (page, frame):
        page.get_by_role("link", name="Edgebench").click()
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
            frame.get_by_role("link", name=re.compile("resnet50-fp32-.*onnx")).first.click()
        assert download.value.path().read_text() == "vision resnet50 fp32 1"

        # The page follows Airflow's own switch, and not the system's.
        expect(frame.locator("html")).to_have_css("color-scheme", "light")
        page.evaluate("localStorage.setItem('theme', 'dark')")
        page.reload()
        expect(frame.locator("h1")).to_have_text("resnet50 fp32 on pi5: slower, over budget")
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
            url.startswith((site.url.removesuffix("/airflow"), "data:", "blob:")) for url in page.asked
        )


def test_a_reload_keeps_the_night_its_filter_and_the_way_back(site):
    with visit(site, "/plugin/edgebench", width=1024) as (page, frame):
        heading, tiles = frame.locator("h1"), frame.locator(".tile:visible")
        loaded = "document.querySelector('iframe').contentDocument.readyState == 'complete'"
        expect(page).to_have_url(re.compile(site.nights["vision"].id))
        for start in (None, f"{site.url}/dags/vision/plugin/edgebench-dag"):
            if start:
                page.goto(start)
            frame.get_by_label("Filter the cells").fill("nothing like it")
            expect(frame.get_by_text("No cell matches")).to_be_visible()
            frame.get_by_label("Filter the cells").fill("budget")
            page.reload()
            expect(frame.get_by_label("Filter the cells")).to_have_value("budget")
            expect(tiles).to_have_count(1)

            tiles.click()
            expect(heading).to_contain_text("resnet50 fp32 on pi5")
            page.wait_for_function(loaded)
            page.reload()
            expect(heading).to_contain_text("resnet50 fp32 on pi5")
            page.wait_for_function(loaded)
            on_screen_px = "text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a"
            assert min(text.evaluate(on_screen_px) for text in frame.locator(".chart .axis text").all()) >= 10
            page.evaluate("history.back()")
            expect(heading).to_have_text("3 of 18 cells failed")
            expect(tiles).to_have_count(1)
            page.evaluate("history.forward()")
            expect(heading).to_contain_text("resnet50 fp32 on pi5")


def test_a_copied_link_leads_through_the_login_and_one_cut_short_says_so(site):
    night = site.nights["vision"]
    address = f"/edgebench/records/{night.id}/cell?model=resnet50&device=pi5&variant=int8"
    with visit(site, address, width=960) as (page, _):  # what Airflow's frame leaves of 1024
        expect(page.locator("h1")).to_have_text("resnet50 int8 on pi5: ok")
        page.goto(f"{site.url}{address[:-16]}")
        expect(page.locator(".banner")).to_contain_text("check that you have all of it")

        Nights(site.store.for_project("long"), "speech", text=f" {'x' * 50}" * 4, connection="ssh_{}").add(
            CELLS[:1], {CELLS[0]: "failed"}, days_ago=3
        )
        page.goto(f"{site.url}/edgebench/runs?project=long")
        expect(page.locator(".runs")).to_contain_text("xxx")
        assert page.locator(".scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
        assert page.get_by_role("link", name="resnet50").first.bounding_box()["height"] < 25


def test_a_task_that_failed_before_its_job_links_to_its_cause_and_a_run_shows_its_state(site):
    run = site.home.test("by_hand")
    path = f"dags/by_hand/dagRuns/{quote(run.run_id)}"
    tab = f"/dags/by_hand/runs/{quote(run.run_id)}/plugin/edgebench-run"
    with visit(site, tab) as (page, frame):
        expect(frame.locator("h1")).to_have_text("This run failed")
        expect(frame.locator(".runs tbody tr", has_text="failure")).to_have_count(2)
        for task_id, says in {
            "missing": r"Failure of absent.*absent\.onnx.*Remedy",
            "offline": "Failure of net on gone.*offline.*Remedy",
            "templated": "The task templated stored no record",
        }.items():
            links = site.api("GET", f"{path}/taskInstances/{task_id}/links")["extra_links"]
            frame.locator("html").evaluate(  # as Airflow does, without loading all of its UI again
                "(_, address) => location.replace(address)",
                links["Edgebench result"].removeprefix(f"{site.url}/plugin/edgebench"),
            )
            expect(frame.locator("header")).to_have_text(re.compile(says, re.S))
        assert site.get("admin", "/", format="json").json()["problems"] == []

        site.api("POST", f"{path}/clear", dry_run=False)
        page.goto(site.url + tab)
        expect(frame.locator("h1")).to_have_text("This run is queued")
        assert "queued" not in site.get("alice", "/", dag_id="by_hand", run_id=run.run_id).text


def test_a_dags_tab_has_its_newest_run_even_under_a_deleted_runs_id(site):
    def heading():
        return re.search("<h1>(.*)</h1>", site.get("admin", "/", dag_id="reused").text)[1]

    Nights(site.store.for_project("reused"), "reused").add(CELLS[:1], days_ago=1, run_id="used")
    assert heading().startswith("Passed")
    for run_id, run_after in (("used", None), ("not_due", "2100-01-01T00:00:00Z")):
        site.api("POST", "dags/reused/dagRuns", dag_run_id=run_id, logical_date=None, run_after=run_after)
    site.api("PATCH", "dags/reused/dagRuns/used", state="success")
    assert heading() == "This run has no night"
    site.api("PATCH", "dags/reused/dagRuns/used", state="failed")
    assert heading() == "This run failed"


def test_tensorrt_and_phone_cells_show_from_a_fleets_own_s3_store(
    site, s3, device_farm, tmp_path, monkeypatch
):
    store = Store("s3://bucket/own", "accelerators", {"client_kwargs": s3})
    monkeypatch.setenv(
        "PATH", f"{trtexec.install(tmp_path / 'bin').path.parent}{os.pathsep}{os.environ['PATH']}"
    )
    program = benchmark_model.install(tmp_path / "benchmark_model", ms_per_layer=1)
    phone = open_device(
        {"phone": "Samsung Galaxy S24", "project_arn": device_farm.project_arn, "benchmark_model": program}
    )

    def run(step, device=None):
        labels = Labels(dag_id="hardware", run_id="tonight")
        with open_runner(step, store, device or open_device("local"), labels) as runner:
            return runner.run()

    quick = {"processes": 1, "runs": 10}
    engine = run(
        TensorrtStep.of(model=trtexec_models.classifier(tmp_path / "net.onnx", batch=2), precision="fp16")
    )
    options = quick | {"settle_s": 0, "validation": str(trtexec_models.images(tmp_path / "images.npz"))}
    spec = {"model": "net", "device": "orin", "variant": "fp16", "options": options}
    tflite = write_tflite(tmp_path / "net.tflite", ["FULLY_CONNECTED", "TANH", "FLOOR"])
    on_phone = run(ProfileStep.of(model=tflite, target="gpu", **quick), phone)
    cells = [
        *run(CellsStep.of(cells=[spec], models=[engine])).cells,
        with_timing(Cell(model="net", device="s24", variant="fp32", status="ok", verified=False), on_phone),
    ]
    night = run(NightStep.of(cells=cells))
    assert [cell.status for cell in night.cells] == ["ok", "ok"], night.summary
    assert site.get("alice", f"/records/{night.id}").status_code == 404

    with visit(site, "/dags/hardware/plugin/edgebench-dag") as (page, frame):
        frame.locator(".tile", has_text="fp16").click()
        expect(frame.locator(".layers tbody tr").first).to_contain_text("GPU")
        expect(frame.locator(".cards")).to_contain_text(re.compile(r"tensorrt\s*10.3.0"))
        with page.expect_download() as download:
            frame.get_by_role("link", name=f"net-fp16-{engine.sha256[:8]}.engine").click()
        assert download.value.path().read_bytes() == store.files.read(engine.files["model"])
        page.evaluate("history.back()")
        frame.locator(".tile", has_text="fp32").click()
        expect(frame.locator("h1")).to_contain_text("net fp32 on s24")
        expect(frame.locator(".cards")).to_contain_text(re.compile("GPU.*Samsung Galaxy S24.*Android", re.S))
