"""The pages over a real store, without Airflow's login."""

import io
import re
import shutil
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import onnx
import onnxruntime
import pytest
from fastapi.testclient import TestClient

from airflow_edge_provider.plugin.routes import create_app
from airflow_edge_provider.records import Profile
from airflow_edge_provider.report.links import ServerLinks
from airflow_edge_provider.report.reader import DagStore, Reader
from airflow_edge_provider.report.run_state import RunState
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import index_night
from tests.support import models
from tests.support.cells import artifact_of
from tests.support.counting_store import counting
from tests.support.nights import EXTRA_LAYER, Nights, keys
from tests.support.pages import Page, client_of

HOSTILE = "\"'><script>alert(1)</script><b id=planted>{{7*7}}&amp;/../?a=b#c"
CELLS = keys(2, 2)
EVENTS = dict(
    zip(CELLS, ("slower", "rejected", "offline", "unverified", "failed", "device_changed"), strict=False)
)
LINKS = ServerLinks("")


def client_with(store, **runs):
    """The pages in an Airflow that has one run of each of these DAGs."""
    return TestClient(create_app(lambda: Reader(store, lambda _: True), lambda dag_id, _: runs.get(dag_id)))


def test_every_link_leads_somewhere_and_users_text_stays_text(tmp_path):
    store = Store(str(tmp_path / "store"), HOSTILE)
    cells = [(model + HOSTILE, device + HOSTILE, variant) for model, device, variant in CELLS[:6]]
    fleet = Nights(store, text=HOSTILE, tags={HOSTILE.replace("=", ""): HOSTILE})
    fleet.add(cells[:1], days_ago=1)
    fleet.add(cells, dict(zip(cells, EVENTS.values(), strict=True)))
    client, seen, pending = client_of(store.location), set(), ["/"]
    while pending:
        seen.add(address := pending.pop())
        response = client.get(address)
        assert response.status_code == 200, address
        if response.headers["content-type"].startswith("text/html"):
            page = Page(response)
            assert not [tag for tag, attrs in page.tags if tag == "script" or attrs.get("id") == "planted"]
            assert HOSTILE in page.text, address
            if not address.startswith("/runs?") or address.startswith("/runs?fleet="):  # filters never end
                pending += {re.sub("&fleet=.*", "", link) for link in page.links()} - seen - set(pending)
    assert sum("/cell?" in link and "json" not in link for link in seen) == 7
    assert any("role=log" in link for link in seen)


def test_the_first_page_is_a_failing_fleet_and_names_the_others(store, client):
    failed = Nights(store.for_project("vision")).add(CELLS, EVENTS, days_ago=0.5)
    Nights(store.for_project("speech")).add(CELLS[:1])
    Nights(store.for_project("retired")).add(CELLS[:1], {CELLS[0]: "slower"}, days_ago=30)
    view = client.get("/?format=json").json()
    assert view["night"]["id"] == failed.id
    assert {fleet["latest"]["project"]: fleet["overdue"] for fleet in view["fleets"]} == {
        "vision": False,
        "speech": False,
        "retired": True,
    }


@pytest.mark.parametrize(
    ("days", "overdue"), [((2.5, 1.6, 0.6), False), ((5, 4, 3), True), ((17, 10, 3), False)]
)
def test_a_fleet_that_stopped_does_not_look_fine(store, client, days, overdue):
    for days_ago in days:
        Nights(store).add(CELLS[:1], days_ago=days_ago)
    page = Page(client.get("/"))
    assert ("Overdue: the last night was" in page.text) == overdue
    assert ("header", {"class": "banner warning" if overdue else "banner fine"}) in page.tags


def test_a_runs_tab_shows_its_own_night_or_says_there_is_none(store, client):
    first = Nights(store).add(CELLS[:1], days_ago=1)
    Nights(store).add(CELLS[:1])
    query = {"dag_id": "fleet", "run_id": first.run_id}
    assert client.get("/", params=query | {"format": "json"}).json()["night"]["id"] == first.id
    assert "there is a later night" in Page(client.get("/", params=query)).text
    assert "This run has no night" in Page(client.get("/?dag_id=fleet&run_id=other")).text
    assert "There is no night yet" in Page(client.get("/?dag_id=other")).text


@pytest.mark.parametrize(
    ("state", "unfinished", "event", "heading"),
    [
        ("queued", {"report"}, None, "This run is queued"),
        ("running", set(), None, "This run is running"),
        ("failed", set(), None, "This run failed"),
        ("failed", {"report"}, "slower", "This run failed"),
        ("success", {"report"}, None, "This run has no night"),
        ("failed", {"gate"}, "slower", "1 of 1 cell failed"),
        ("success", set(), None, "Passed: 1 cell"),
    ],
)
def test_a_runs_tab_has_the_runs_state_and_only_its_records(store, state, unfinished, event, heading):
    other = Nights(store).add(CELLS[:1], days_ago=1)
    night = Nights(store).add(CELLS[:1], {CELLS[0]: event})
    client = client_with(store, fleet=RunState(run_id=night.run_id, state=state, unfinished_tasks=unfinished))
    query = {"dag_id": "fleet", "run_id": night.run_id}
    for address in ("/", "/?dag_id=fleet"):
        assert f"<h1>{heading}" in client.get(address).text
    page = Page(client.get("/", params=query)).html
    assert f"<h1>{heading}" in page
    assert (night.cells[0].profile_id in page) == heading.startswith("This run")
    assert other.cells[0].profile_id not in page
    view = client.get("/", params=query | {"format": "json"}).json()
    assert (view["night"]["id"], view["run"]) == (night.id, {"run_id": night.run_id, "state": state})


@pytest.mark.parametrize(("event", "run_id"), [(None, "later"), (None, "used"), ("slower", "used")])
@pytest.mark.parametrize(
    ("state", "heading"),
    [("failed", "This run failed"), ("running", "This run is running"), ("success", "This run has no night")],
)
def test_no_other_runs_night_stands_in_for_the_newest_runs(store, event, run_id, state, heading):
    old = Nights(store).add(CELLS[:1], {CELLS[0]: event}, days_ago=1, run_id="used")
    created_at = datetime.now(UTC) - timedelta(hours=1)
    client = client_with(store, fleet=RunState(run_id=run_id, state=state, created_at=created_at))
    for address in (f"/?dag_id=fleet&run_id={run_id}", "/?dag_id=fleet", "/"):
        page = Page(client.get(address))
        assert f"<h1>{heading}" in page.html and old.cells[0].profile_id not in page.html
    assert page.link("The last night") == f"/records/{old.id}"
    assert client.get("/?format=json").status_code == (200 if state == "running" else 404)


def test_a_run_with_a_deleted_runs_id_shows_its_own_night(store):
    red = Nights(store).add(CELLS[:1], {CELLS[0]: "slower"}, days_ago=0.5, run_id="used")
    store.put(red.model_copy(update={"run_after": red.created_at}))
    shutil.rmtree(Path(store.location, store.key, "index"), ignore_errors=True)
    Nights(store).add(CELLS[:1], run_id="used")
    created_at = datetime.now(UTC) - timedelta(hours=1)
    client = client_with(store, fleet=RunState(run_id="used", state="success", created_at=created_at))
    for address in ("/?dag_id=fleet&run_id=used", "/?dag_id=fleet", "/"):
        assert "<h1>Passed" in client.get(address).text


def test_a_fleet_whose_newest_run_failed_without_a_report_counts_as_failing(store):
    stale = Nights(store, "broken").add(CELLS[:1], days_ago=1)
    sound = Nights(store, "sound").add(CELLS[:1])
    client = client_with(store, broken=RunState(run_id="later", state="failed", unfinished_tasks={"report"}))
    first = Page(client.get("/"))
    assert "<h1>This run failed" in first.html and f"/records/{sound.id}" in first.links()
    assert f"/?fleet={stale.id}" in Page(client.get(f"/records/{sound.id}")).links()
    newest = Page(client.get(f"/records/{stale.id}")).link("The newest run")
    assert "<h1>This run failed" in client.get(newest).text


def test_a_green_fleet_keeps_its_night_when_another_in_its_dag_fails_the_run(store):
    green = Nights(store, report="a.report").add(CELLS[:1], run_id="both")
    Nights(store, report="b.report").add(CELLS[:1], {CELLS[0]: "slower"}, run_id="both")
    client = client_with(store, fleet=RunState(run_id="both", state="failed", unfinished_tasks={"b.gate"}))
    assert "<h1>1 of 1 cell failed" in client.get("/").text
    assert "<h1>Passed" in client.get(f"/?fleet={green.id}").text


def test_a_task_without_a_record_never_shows_another_tasks_failure(store, client):
    night = Nights(store).add(CELLS[:1], {CELLS[0]: "failed"})
    shutil.rmtree(Path(store.location, store.key, "records", "night"))
    query = {"dag_id": "fleet", "run_id": night.run_id}
    assert "the runtime crashed" in Page(client.get("/", params=query)).text
    text = Page(client.get("/", params=query | {"task_id": "other"})).text
    assert "The task other stored no record" in text and "crashed" not in text


def test_a_later_report_of_a_run_replaces_the_earlier_one(store, client):
    first = Nights(store).add(CELLS[:1], days_ago=1)
    newest = Nights(store).add(CELLS[:1], days_ago=0.5)
    again = Nights(store).add(CELLS[:1], {CELLS[0]: "slower"}, run_id=first.run_id)
    assert [head["id"] for head in client.get("/?format=json").json()["nights"]] == [again.id, newest.id]
    assert "<h1>Out of date: this report had passed" in client.get(f"/records/{first.id}").text
    assert Page(client.get(f"/records/{first.id}")).link("Its later report") == f"/records/{again.id}"
    view = client.get(LINKS.cell(newest.id, newest.cells[0]) + "&format=json").json()
    assert [point["night_id"] for point in view["history"]] == [again.id, newest.id]


def test_one_fleet_of_a_run_does_not_hide_another_that_failed(store, client):
    failed = Nights(store, report="a.report").add(CELLS[:1], {CELLS[0]: "slower"})
    passed = Nights(store, report="b.report").add(CELLS[1:2], run_id=failed.run_id)
    view = client.get("/", params={"dag_id": "fleet", "run_id": failed.run_id, "format": "json"}).json()
    assert view["night"]["id"] == failed.id
    assert [fleet["latest"]["id"] for fleet in view["fleets"]] == [failed.id, passed.id]


def test_the_link_to_the_latest_night_stays_with_its_fleet(store, client):
    Nights(store, "failing").add(CELLS[:1], {CELLS[0]: "slower"})
    old = Nights(store, "calm").add(CELLS[:1], days_ago=1)
    latest = Nights(store, "calm").add(CELLS[:1])
    night, cell = LINKS.record(old.id), old.cells[0]
    runs = Page(client.get(night)).link("Runs")
    for address in (night, LINKS.cell(old.id, cell), LINKS.record(cell.profile_id), runs):
        link = Page(client.get(address)).link("Latest night")
        assert client.get(f"{link}&format=json").json()["night"]["id"] == latest.id, address


def test_a_dags_own_store_shows_that_dag_alone_and_only_to_its_readers(store, tmp_path):
    usual, own, opened = Nights(store, "usual").add(CELLS[:1]), Store(str(tmp_path / "own")), []
    night = Nights(own, "own").add(CELLS[:1], {CELLS[0]: "slower"})
    foreign = Nights(own, "usual").add(CELLS[:1])
    (tmp_path / "file").touch()
    stores = [
        DagStore("own", lambda: opened.append(own) or own),
        DagStore("usual", lambda: Store(store.location)),
        DagStore("broken", lambda: Store(str(tmp_path / "file"))),
    ]

    def client(*dags):
        return TestClient(create_app(lambda: Reader(store, lambda dag_id: dag_id in dags, stores)))

    limited, everything = client("usual"), client("usual", "own", "broken")
    assert limited.get(f"/records/{night.id}").status_code == 404
    assert ("broken" in Page(limited.get("/")).text, opened) == (False, [])

    assert "The records of the DAG broken are not shown" in Page(everything.get("/")).text
    listed = everything.get("/runs?kind=night&format=json").json()["records"]
    assert [record["id"] for record in listed] == [night.id, usual.id]
    assert everything.get(f"/records/{foreign.id}").status_code == 404
    cell = Page(everything.get(LINKS.cell(night.id, night.cells[0])))
    assert "Latency over 1 night" in cell.text and "Slowest layers against the baseline" in cell.text
    assert (
        everything.get(cell.link(f"resnet50-fp32-{night.cells[0].sha256[:8]}.onnx")).text
        == "own resnet50 fp32 1"
    )


def test_an_unknown_project_names_only_projects_that_may_be_read(store):
    for project in ("vision", "visible"):
        Nights(store.for_project(project), project).add(CELLS[:1])
    client = TestClient(create_app(lambda: Reader(store, lambda dag_id: dag_id == "visible")))
    for name in ("vison", "vision"):
        problem = client.get(f"/?project={name}&format=json").json()
        assert problem["cause"] == f"there is no project {name!r} that you may read"
        assert "visible" in problem["remedy"] and "vision" not in problem["remedy"]


def test_the_nights_page_reads_no_cell_of_another_night(store, monkeypatch):
    for days_ago in (2, 1, 0):
        index_night(store, Nights(store).add(CELLS, days_ago=days_ago, detailed=False))
    read, contents = type(store.backend).read, []
    monkeypatch.setattr(
        type(store.backend), "read", lambda *given: contents.append(read(*given)) or contents[-1]
    )
    assert len(client_of(store.location).get("/?format=json").json()["nights"]) == 3
    assert sum(b"resnet50" in content for content in contents if content) == 1


def test_an_empty_store_says_how_to_get_a_night_and_stays_empty(store, client):
    assert "FleetReportOperator" in Page(client.get("/")).text
    assert not Path(store.location).exists()


def test_a_cell_has_its_history_its_cause_and_its_chain(store, client):
    fleet, key = Nights(store), CELLS[1]
    for days_ago, event in ((3, None), (2, "device_changed"), (1, "offline")):
        fleet.add([key], {key: event}, days_ago=days_ago)
    night = fleet.add([key], {key: "slower"})
    address = LINKS.cell(night.id, night.cells[0])
    view = client.get(f"{address}&format=json").json()
    assert [point["status"] for point in view["history"]] == ["ok", "ok", "offline", "ok"]
    assert [artifact["build"]["step"] for artifact in view["chain"]] == ["export", "quantize"]
    cause, *others = view["measurement"]["layers"]
    assert (cause["name"], cause["baseline_ms"], cause["cause"]) == (EXTRA_LAYER, None, True)
    assert not any(layer["cause"] for layer in others)
    total = sum(layer["change_ms"] for layer in [cause, *others])
    assert total == pytest.approx(night.cells[0].median_ms - night.cells[0].baseline_ms)
    text = Page(client.get(address)).text
    for mark in ("UTC: the model changed", "UTC: the device changed", "UTC: offline", "UTC: slower"):
        assert text.count(mark) == 1
    assert address in Page(client.get(f"/records/{night.cells[0].profile_id}")).links()


def test_a_cell_opens_when_its_records_or_files_are_gone(store, client):
    night = Nights(store).add(CELLS[:1], EVENTS)
    cell, address = night.cells[0], LINKS.cell(night.id, night.cells[0])
    shutil.rmtree(Path(store.location, "files"))
    assert "single runs are not in the store" in Page(client.get(address)).text
    assert client.get(f"/records/{cell.profile_id}/file?role=log").status_code == 404
    Path(store.backend.uri(store.index("profile").key(cell.profile_id))).write_text("{")
    shutil.rmtree(Path(store.location, store.key, "records", "artifact"))
    assert EXTRA_LAYER in Page(client.get(address)).text
    damaged = client.get(f"/records/{cell.profile_id}?format=json")
    assert (damaged.status_code, damaged.json()["remedy"]) == (503, "restore it from a backup, or delete it")


def test_runs_are_filtered_and_paged(store, client):
    night = Nights(store, tags={"branch": "main"}).add(keys(4, 4))
    store.tag(night.cells[0].profile_id, {"release": "a=b"})
    named = store.get(night.cells[1].profile_id, Profile).model_copy(update={"name": "golden"})
    store.put(named)

    def ids(**query):
        view = client.get("/runs", params=query | {"format": "json"}).json()
        return [record["id"] for record in view["records"]], view["next_before"]

    first, before = ids(model="", tag="")
    rest, end = ids(before=before)
    assert (len(first), end) == (50, None)
    assert first + rest == [row["id"] for row in store.rows()]
    assert ids(tag=["branch=main", "release=a=b"])[0] == [night.cells[0].profile_id]
    assert ids(name="golden")[0] == [named.id]
    wanted = {cell.profile_id for cell in night.cells if cell.key[:2] == ("minilm", "orin")}
    assert set(ids(kind="profile", model="minilm", device="orin")[0]) == wanted
    assert ids(project="other")[0] == []


def listed(client, **query):
    return [
        record["id"] for record in client.get("/runs", params=query | {"format": "json"}).json()["records"]
    ]


@pytest.mark.parametrize("connection", ["ssh_{}", "local"])
def test_runs_are_filtered_by_the_names_that_the_night_shows(store, client, connection):
    fleet, cells = Nights(store, connection=connection), keys(1, 2, ["fp32"])
    old = fleet.add(cells, {cells[0]: "slower"}, days_ago=40).cells[0]
    new = fleet.add(cells).cells[0]
    unlisted = store.get(new.profile_id, Profile)  # as when a task measures again to confirm a drift
    store.put(unlisted := unlisted.model_copy(update={"id": unlisted.id[:-6] + "000000"}))
    own = {old.profile_id, old.baseline_profile_id, old.invocation_id, new.profile_id, new.invocation_id}
    assert set(listed(client, device="pi5 ")) == own | {unlisted.id}
    assert set(listed(client, device=connection.format("pi5"))) >= own
    assert Page(client.get("/runs")).link("orin") == "/runs?device=orin"


def test_filters_forgive_spaces_and_take_any_value_of_a_repeated_tag(store, client):
    main, dev, _ = (Nights(store, tags={"branch": name}).add(CELLS[:1]) for name in ("main", "dev ", "old"))
    assert listed(client, kind="night", tag=["branch=main", "branch=dev"]) == [dev.id, main.id]
    assert listed(client, kind="night", tag=" branch = main ", project="default ") == [main.id]
    assert len(listed(client, kind="profile", model="resnet50 ", name=" ")) == 3


def test_runs_lead_back_to_newer_records(store, client):
    Nights(store).add(keys(5, 5), detailed=False)
    pages = [Page(client.get("/runs"))]
    for label in ("Older records →", "Older records →", "← Newer records", "← Newer records"):
        pages.append(Page(client.get(pages[-1].link(label))))
    assert "Newer records" not in pages[0].text
    assert [page.html for page in pages[3:]] == [pages[1].html, pages[0].html]


def test_a_model_with_weights_in_a_subfolder_downloads_as_files_that_load(store, client, tmp_path):
    (tmp_path / "weights").mkdir()
    model = onnx.load(models.cnn(tmp_path / "whole.onnx"))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="weights/all.bin")
    artifact = artifact_of(store, tmp_path / "net.onnx")
    name = f"net-fp32-{artifact.sha256[:8]}.zip"
    response = client.get(Page(client.get(LINKS.record(artifact.id))).link(name))
    assert response.headers["content-disposition"] == f'attachment; filename="{name}"'
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        assert archive.namelist() == ["model.onnx", "weights/all.bin"]
        archive.extractall(tmp_path / "download")
    assert onnxruntime.InferenceSession(tmp_path / "download" / "model.onnx").get_inputs()
    weights = client.get(f"/records/{artifact.id}/file?role=model&part=1")
    assert weights.content == (tmp_path / "weights" / "all.bin").read_bytes()


@pytest.mark.parametrize(
    ("address", "status", "says"),
    [
        ("/runs?tag=plain", 400, "KEY=VALUE"),
        ("/runs?kind=profil", 400, "profile"),
        ("/records/nonsense", 404, "no such record"),
        ("/records/night-20260101-000000000000-abcdef", 404, "pruned"),
        ("/records/{night}/cell?model=a&device=b&variant=c", 404, "has no cell a c on b"),
        ("/records/{night}/cell?model=a&dev", 400, "has no valid device and variant"),
        ("/records/{night}/ce", 404, "no page at this address"),
        ("/records/{night}/report.ht", 400, "all of it"),
        ("/records/", 404, "no page at this address"),
        ("/runs?before=profile-2026", 400, "all of it"),
        ("/records/{profile}/report.csv", 404, "no such record"),
        ("/records/{profile}/file?role=../../format.json", 404, "no such file"),
        ("/records/{profile}/file?role=log&part=1", 404, "no such file"),
    ],
)
def test_a_bad_address_gets_its_cause(store, client, address, status, says):
    night = Nights(store).add(CELLS[:1])
    response = client.get(address.format(night=night.id, profile=night.cells[0].profile_id))
    assert (response.status_code, says in response.text) == (status, True)
    assert response.headers["content-type"].startswith("text/html")


def test_a_download_from_an_object_store_never_runs_and_leaves_no_copy(store, tmp_path, monkeypatch):
    cell = Nights(store, text="<script>").add(CELLS[:1]).cells[0]
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    with counting(store.location) as (url, _):
        log = client_of(url).get(f"/records/{cell.profile_id}/file?role=log")
        model = client_of(url).get(f"/records/{cell.artifact_id}/file?role=model")
    assert (log.text, log.headers["content-type"]) == (
        "measured in fleet<script>",
        "text/plain; charset=utf-8",
    )
    assert (model.text, model.headers["content-disposition"]) == (
        "fleet resnet50 fp32 0",
        f'attachment; filename="resnet50-fp32-{cell.sha256[:8]}.onnx"',
    )
    assert log.headers["content-security-policy"].startswith("sandbox")
    assert log.headers["x-content-type-options"] == "nosniff"
    assert not list((tmp_path / "scratch").iterdir())


def test_requests_do_not_grow_with_the_records(tmp_path):
    def requests(cells):
        store = Store(str(tmp_path / str(len(cells))))
        fleet = Nights(store)
        for days_ago in (4, 3, 1, 0):
            night = fleet.add(cells, days_ago=days_ago, detailed=False)
            index_night(store, night)
        with counting(store.location) as (url, calls):
            for address in ("/", LINKS.cell(night.id, night.cells[0]), "/runs?kind=profile"):
                client_of(url).get(address).raise_for_status()
        return calls

    few = requests(keys(2, 5))  # more profiles than a page of runs holds
    assert requests(keys(5, 5)) == few
    assert "PUT" not in few
