"""The pages over a real store, without Airflow's login."""

import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from airflow_edge_provider.plugin.routes import create_app
from airflow_edge_provider.records import Profile
from airflow_edge_provider.report.links import ServerLinks
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import index_night
from tests.support.counting_store import counting
from tests.support.nights import EXTRA_LAYER, Nights, keys

HOSTILE = "\"'><script>alert(1)</script><b id=planted>{{7*7}}&amp;/../?a=b#c"
CELLS = keys(2, 2)
EVENTS = dict(
    zip(CELLS, ("slower", "rejected", "offline", "unverified", "failed", "device_changed"), strict=False)
)
LINKS = ServerLinks("")


def client_of(location):
    return TestClient(create_app(lambda: Reader(Store(location), lambda dag_id: True)))


@pytest.fixture
def client(store):
    return client_of(store.location)


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        assert response.status_code == 200, response.text
        self.tags, self.text = [], ""
        self.feed(response.text.partition("</head>")[2])

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def links(self):
        return {attrs["href"] for tag, attrs in self.tags if tag == "a" and "href" in attrs}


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
            if not address.startswith("/runs?"):  # its filters combine without end
                pending += page.links() - seen - set(pending)
    assert sum("/cell?" in each and "json" not in each for each in seen) == 7
    assert any("role=log" in each for each in seen)


def test_the_first_page_is_a_failing_fleet_and_names_the_others(store, client):
    failed = Nights(store.for_project("vision")).add(CELLS, EVENTS, days_ago=0.5)
    Nights(store.for_project("speech")).add(CELLS[:1])
    Nights(store.for_project("retired")).add(CELLS[:1], {CELLS[0]: "slower"}, days_ago=30)
    view = client.get("/?format=json").json()
    assert view["night"]["id"] == failed.id
    assert {each["latest"]["project"]: each["overdue"] for each in view["fleets"]} == {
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
    assert [each["status"] for each in view["history"]] == ["ok", "ok", "offline", "ok"]
    assert [each["build"]["step"] for each in view["chain"]] == ["export", "quantize"]
    cause, *others = view["measurement"]["layers"]
    assert (cause["name"], cause["baseline_ms"], cause["cause"]) == (EXTRA_LAYER, None, True)
    assert not any(each["cause"] for each in others)
    total = sum(each["change_ms"] for each in [cause, *others])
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
    Path(store.backend.uri(store.shelf("profile").key(cell.profile_id))).write_text("{")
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
        return [each["id"] for each in view["records"]], view["next_before"]

    first, before = ids(model="", tag="")
    rest, end = ids(before=before)
    assert (len(first), end) == (50, None)
    assert first + rest == [row["id"] for row in store.rows()]
    assert ids(tag=["branch=main", "release=a=b"])[0] == [night.cells[0].profile_id]
    assert ids(name="golden")[0] == [named.id]
    wanted = {cell.profile_id for cell in night.cells if cell.key[:2] == ("minilm", "orin")}
    assert set(ids(kind="profile", model="minilm", device="orin")[0]) == wanted
    assert ids(project="other")[0] == []


@pytest.mark.parametrize(
    ("address", "status", "says"),
    [
        ("/runs?tag=plain", 400, "KEY=VALUE"),
        ("/runs?kind=profil", 400, "profile"),
        ("/records/nonsense", 404, "no such record"),
        ("/records/night-20260101-000000000000-abcdef", 404, "pruned"),
        ("/records/{night}/cell?model=a&device=b&variant=c", 404, "has no cell a c on b"),
        ("/records/{profile}/report.csv", 404, "no such record"),
        ("/records/{profile}/file?role=../../format.json", 404, "no such file"),
        ("/records/{profile}/file?role=log&part=1", 404, "no such file"),
    ],
)
def test_a_bad_address_gets_its_cause(store, client, address, status, says):
    night = Nights(store).add(CELLS[:1])
    response = client.get(address.format(night=night.id, profile=night.cells[0].profile_id))
    assert (response.status_code, says in response.text) == (status, True)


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
        'attachment; filename="model.onnx"',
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
