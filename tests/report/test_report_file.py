"""The night as files, through ``edgebench report``, and the HTML one in a browser."""

import csv
import io
import json
import re
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from airflow_edge_provider.records import Cell, Finding, Night, new_id
from airflow_edge_provider.report import attention, charts, formats
from airflow_edge_provider.report.links import Links
from airflow_edge_provider.report.measurement import distribution
from airflow_edge_provider.report.pages import DETAILED_CELLS, render_report
from airflow_edge_provider.report.record_views import CellView
from airflow_edge_provider.store.history import Point
from tests.support.browser import chromium
from tests.support.nights import EXTRA_LAYER, Nights, keys

CELLS = keys(2, 1)
TRICKY = st.lists(
    st.sampled_from([*"=+-@;,\"'|\\`*_[]()<>#&!~ \t\r\nab1", "http://a.b", "www.a.b", "<b>", "&amp;"]),
    max_size=12,
).map("".join)


def night_saying(text):
    found = [Finding(kind="failed", severity="error", detail=text)]
    cell = Cell(model=text, device=text, variant=text, status="failed", findings=found)
    stamp = {"id": new_id("night"), "created_at": "2026-01-01T00:00:00Z", "project": text}
    return Night(**stamp, status="failed", report_uri="", cells=[cell])


@given(TRICKY)
def test_no_csv_field_is_a_formula(text):
    written = formats.render(night_saying(text), "csv")
    header, row = csv.reader(io.StringIO(written))
    assert len(header) == len(row)
    as_semicolons = [field for line in written.splitlines() for field in line.split(";")[1:]]
    assert not [field for field in [*row, *as_semicolons] if re.match(r'[\s"]*[=+\-@]', field)]


@given(TRICKY)
def test_text_adds_no_markup_to_markdown(text):
    def tags(text):
        html = (
            MarkdownIt().enable(["table", "strikethrough"]).render(formats.render(night_saying(text), "md"))
        )
        return re.findall(r"<[^>]*>", html)

    assert tags(f"x{text}x") == tags(text + "x") == tags("x")


@given(st.lists(st.floats(1e-4, 1e5), min_size=1, max_size=300), st.lists(st.floats(1e-4, 1e5), max_size=9))
def test_a_distribution_accounts_for_every_run(samples, baseline):
    found = distribution(samples, baseline)
    assert sum(found.shares) + found.beyond / len(samples) == pytest.approx(1)
    assert found.beyond <= len(samples) / 4
    assert found.edges_ms == sorted(found.edges_ms)


LATENCY = st.sampled_from([1e-4, 0.5, 1.0, 1.0, 3e5]) | st.floats(1e-4, 1e6)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.none() | LATENCY, st.sampled_from([None, 1, 1e9])), min_size=1, max_size=5), LATENCY
)
def test_any_latencies_make_charts_since_a_report_that_fails_loses_its_night(nights, only_ms):
    points = [
        Point(
            run_at=datetime.now(UTC),
            night_id=new_id("night"),
            status="ok" if median_ms else "offline",
            median_ms=median_ms,
            median_ci95=median_ms and spread and (median_ms / spread, median_ms * spread),
        )
        for median_ms, spread in nights
    ]
    known = {"night_id": points[-1].night_id, "cell": night_saying("").cells[0], "history": points}
    view = CellView.model_construct(**known, check=None, promoted_at=[], undone_at=[])
    chart = charts.history(view, Links())
    assert (chart is None) == (not any(point.median_ms for point in points))
    if chart:
        dots = ElementTree.fromstring(chart).findall(".//{*}g[@class='median']//{*}circle")
        assert len(dots) == sum(bool(point.median_ms) for point in points)
        intervals = ElementTree.fromstring(chart).findall(".//{*}g[@class='interval']/{*}path")
        assert len(intervals) == sum(bool(point.median_ci95) for point in points)
        assert all(0 <= float(dot.get("cy")) <= 250 and 0 <= float(dot.get("cx")) <= 620 for dot in dots)
    assert 'class="runs"' in charts.distribution(distribution([only_ms]))


def test_one_cause_on_many_cells_does_not_hide_the_others(store):
    cells = keys(3, 10)
    events = {key: "slower" for key in cells if key[0] == "resnet50"}
    events |= {key: "offline" for key in cells if key[1] == "s24"} | {cells[-1]: "unverified"}
    night = Nights(store).add(cells, events, detailed=False)
    found = [(entry.subject, len(entry.cells)) for entry in attention.entries(night.cells, most=8)]
    assert found == [("resnet50", 18), ("s24", 6), ("yolo_nano", 1)]
    html = render_report(store, night)
    assert html.count("<article") == DETAILED_CELLS
    assert html.count('data-cell="') == 60
    assert "<h1>yolo_nano int8 on pixel8_2: unverified</h1>" in html


def test_the_file_holds_nothing_of_other_dags_or_later_nights(store):
    Nights(store, "theirs").add(CELLS, days_ago=3)
    Nights(store).add(CELLS, days_ago=2)
    night = Nights(store).add(CELLS, days_ago=1)
    Nights(store).add(CELLS)
    assert render_report(store, night).count("Latency over 2 nights</h2>") == len(CELLS)


def test_the_command_writes_each_format(store, cli, tmp_path):
    first = Nights(store).add(CELLS, days_ago=1)
    night = Nights(store).add(CELLS, {CELLS[0]: "slower"})
    assert cli("report").stdout.startswith("# default: failed\n\n1 of 4 cells failed")
    assert cli.json("report", first.id) == first.to_dict()
    assert json.loads(cli("report", "-o", "night.csv", "--json").stdout)["id"] == night.id
    rows = list(csv.DictReader((tmp_path / "night.csv").open()))
    assert [float(row["median_ms"]) for row in rows] == [cell.median_ms for cell in night.cells]


def test_the_command_explains_bad_input(store, cli):
    night = Nights(store.for_project("vision")).add(CELLS[:1])
    assert "--project, one of: vision" in cli("report", code=2).stderr
    assert "give --format" in cli("report", night.id, "-o", "night.pdf", code=2).stderr
    assert "cannot write" in cli("report", night.id, "-o", "absent/night.html", code=2).stderr
    assert "kind 'night'" in cli("report", night.cells[0].profile_id, code=2).stderr


@pytest.mark.system
def test_the_html_file_works_alone_in_a_browser(store, cli, tmp_path):
    Nights(store).add(CELLS, {CELLS[0]: "slower"})
    cli("report", "-o", "night.html")
    address = (tmp_path / "night.html").as_uri()
    with chromium(offline=True) as page:
        page.goto(address)
        expect(page.locator("h1:visible")).to_have_text("1 of 4 cells failed")
        page.locator(".tile.error").click()
        expect(page.locator("h1:visible")).to_have_text("resnet50 fp32 on pi5: slower")
        expect(page.locator(".layers tr.cause:visible")).to_contain_text(EXTRA_LAYER)
        expect(page.locator("svg:visible")).to_have_count(2)
        page.locator(".back a:visible").click()
        expect(page.locator("h1:visible")).to_have_text("1 of 4 cells failed")
        assert (page.problems, page.asked) == ([], [address])
