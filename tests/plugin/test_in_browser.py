"""What the pages say and how they look, in Chromium inside Airflow's frame at 1024 pixels."""

import base64
import io
import json
import re
import shlex
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from onnx import helper
from PIL import Image
from playwright.sync_api import expect
from typer.testing import CliRunner

from airflow_edge_provider.agent.measure import timing
from airflow_edge_provider.cli.main import app
from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records import Invocation, Profile
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.report.links import ServerLinks
from airflow_edge_provider.runtimes.genai.gate import answers
from airflow_edge_provider.steps.bisect.step import BisectStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep
from airflow_edge_provider.steps.measure.sweep import SweepStep
from airflow_edge_provider.timing.sustained import summarize
from tests.plugin.site import visit
from tests.support import models
from tests.support.cells import QUICK, cell, failure_of, run_step
from tests.support.nights import Nights, keys
from tests.support.versions import classifier, validation

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("pages")]

LINKS = ServerLinks("")
(ONE,) = keys(1, 1, ["fp32"])
EARLIER = 0.5  # days ago, so that the site's own failing fleet stays on its first page
CLASSES = ["背景", "красный", "青"]
BROKEN_WORDS = """body => {
  const broken = [], walker = document.createTreeWalker(body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    if (!walker.currentNode.parentElement.closest("td, th, dt, dd")) continue;
    for (const word of walker.currentNode.data.matchAll(/\\b\\w{2,24}\\b/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""

NEW_PAGE_LOADED = """() => {
  const frame = frames[0];
  if (!frame || frame.isOldPage || frame.document.readyState !== "complete") return false;
  return location.href.endsWith(frame.location.pathname + frame.location.search);
}"""


class Browser:
    def __init__(self, site, page, frame):
        self.site, self.page, self.frame, self.find = site, page, frame, frame.locator

    def open(self, address):
        """As Airflow does, without loading all of its UI again."""
        self.arrive(
            lambda: self.find("html").evaluate(
                "(_, to) => location.replace(to)", f"/airflow/edgebench{address}"
            )
        )

    def click(self, link):
        self.arrive(link.click)

    def back(self):
        self.arrive(lambda: self.page.evaluate("history.back()"))

    def arrive(self, action):
        """Wait for a new document. Playwright also reports a navigation when a page rewrites its address."""
        self.page.evaluate("frames[0].isOldPage = true")
        action()
        self.page.wait_for_function(NEW_PAGE_LOADED)

    def text(self, selector):
        return " ".join(" ".join(self.find(selector).all_inner_texts()).split())

    def download(self, link):
        with self.page.expect_download() as download:
            link.click()
        return download.value.suggested_filename, download.value.path().read_text()


@pytest.fixture(scope="module")
def browser(site):
    with visit(site, "/plugin/edgebench", width=1024) as (page, frame):
        frame.locator("h1").wait_for()
        yield Browser(site, page, frame)


@pytest.fixture
def project(site, request):
    return site.store.for_project(re.sub(r"\W", "", request.node.name)[5:40])


def cell_page(night, index=0):
    return LINKS.cell(night.id, night.cells[index])


def test_a_check_says_so_and_stands_apart_from_the_nights(browser, project):
    fleet = Nights(project, None, report=None)
    for days_ago in (2, 1):
        fleet.add([ONE], {ONE: "slower"}, days_ago=days_ago)
    passing = Nights(project.for_project("scrap"), None).add([ONE], days_ago=40).cells
    check = run_step(NightStep.of(cells=passing), project, labels=Labels(check=True))
    browser.open(LINKS.record(check.id))
    assert browser.find(".strip").count() == 0
    browser.click(browser.find(".tile"))
    assert browser.text("h1").startswith("Check of resnet50") and ", check of 20" in browser.text(".back")
    assert browser.text(".history h2") == "Latency over 2 nights, and this check"
    assert [browser.find(f".history {marks} circle").count() for marks in (".median", ".check")] == [2, 1]


def test_the_first_bad_row_of_a_bisection_opens_its_comparison(browser, project, tmp_path):
    paths = [classifier(tmp_path / f"v{at}.onnx", wrong) for at, wrong in enumerate((0, 0, 40, 40))]
    data = validation(tmp_path / "data.npz")
    found = run_step(BisectStep.of(models=paths, find="less_accurate", validation=data, threads=1), project)
    browser.open(LINKS.record(found.id))
    rows = browser.find(".versions tbody tr")
    assert [text[1:] for text in rows.locator(".badge").all_inner_texts()] == ["good", "good", "bad", "bad"]
    assert f"the same file as {paths[0]}" in rows.nth(1).inner_text()
    browser.click(rows.filter(has_text="first bad").get_by_role("link").first)
    assert "less accurate" in browser.text("header") and "passed" not in browser.text("header")
    assert re.search("This model v2 .* Baseline v0 ", browser.text(".models"))
    assert re.search("against its baseline.*class 0 25 60.0% 1.000 0.600", browser.text(".damage"))


@pytest.fixture
def segmenters(tmp_path):
    """One that finds red and blue, one that is blind to blue, and the options that give them pictures."""

    def segmenter(name, blue):
        weights = np.float32([[0, 1, -1], [1, 0, -1], [-1, 0, blue]])[..., None, None] * 99
        tensors = [models.tensor("x", ["N", 3, 16, 16])], [models.tensor("masks", ["N", 3, 16, 16])]
        return str(
            models.save(
                tmp_path / name, [helper.make_node("Conv", ["x", "w"], ["masks"])], *tensors, {"w": weights}
            )
        )

    (tmp_path / "photos").mkdir()
    for index in range(4):
        pixels = np.full((16, 16, 3), (0, 9, 0), np.uint8)
        pixels[:8, : 4 + index], pixels[8:, 8:] = (60, 0, 0), (0, 0, 60)
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{index}.png")
    options = {"inputs": str(tmp_path / "photos"), "preprocess": "yolo", "classes": CLASSES, "threads": 1}
    return segmenter("sound.onnx", 1), segmenter("blind.onnx", -2), options


def test_a_comparison_names_both_models_and_shows_the_damage_with_a_colour_key(browser, project, segmenters):
    sound, blind, options = segmenters
    found = run_step(CompareStep.of(baseline=sound, candidate=blind, **QUICK | options), project)
    browser.open(LINKS.record(found.id))
    assert browser.text("h1") == "Comparison of blind against sound on local"
    assert re.search("This model blind .* Baseline sound ", browser.text(".models"))
    assert browser.text(".damage tbody tr:first-child").startswith("青")
    shown = browser.find(".samples figure > div").first
    assert set(shown.locator(".legend span").all_inner_texts()) == set(CLASSES)
    swatch = shown.locator(".legend span", has_text="青").locator("i").evaluate("key => key.style.background")
    picture = Image.open(
        io.BytesIO(base64.b64decode(shown.locator("img").get_attribute("src").split(",")[1]))
    )
    blended = 0.55 * np.array(re.findall(r"\d+", swatch), int) + 0.45 * np.array([0, 0, 60])
    assert picture.getpixel((200, 200)) == pytest.approx(blended, abs=6)


def test_an_invocation_and_its_failure_name_the_reference_and_call_nothing_a_source(
    browser, project, segmenters
):
    sound, blind, options = segmenters
    assert failure_of(InvokeStep.of(model=blind, reference=sound, **options), project).status == "rejected"
    for kind in ("invocation", "failure"):
        browser.open(LINKS.record(next(project.rows(kind=kind))["id"]))
        assert re.search("This model blind .* Reference sound ", browser.text(".models"))
        assert (
            "against its reference" in browser.text(".damage")
            and "source" not in browser.text("main").lower()
        )


def with_file(fleet, record_id, kind, role, content):
    record = fleet.store.get(record_id, kind)
    fleet.store.put(
        record.model_copy(update={"files": record.files | {role: fleet.blob(f"{role}.json", content)}})
    )


def test_an_empty_answer_of_a_language_model_is_said_to_be_empty(browser, project):
    fleet = Nights(project, None)
    night = fleet.add([ONE], days_ago=EARLIER)
    damage = answers({"answers": [["The cat", " \n"]]}, {"answers": [["The cat", " sees a bird"]]})
    with_file(fleet, night.cells[0].invocation_id, Invocation, "baseline_damage", damage.model_dump_json())
    browser.open(cell_page(night))
    assert browser.text(".samples").endswith("The baseline: sees a bird This model: an empty answer")


def test_a_paced_run_shows_its_misses_in_each_second(browser, project, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    with monkeypatch.context() as patch:
        patch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
        patch.setattr(timing, "_run", lambda: setattr(clock, "now", clock.now + 0.04), raising=False)
        patch.setattr(timing, "_run_s", 0.04, raising=False)
        run = summarize(timing.sustain(12, 30, 1), 12, 30)
    profile = project.get(Nights(project, None).add([ONE], days_ago=EARLIER).cells[0].profile_id, Profile)
    project.put(profile.model_copy(update={"sustained": run}))
    browser.open(LINKS.record(profile.id))
    assert "30 frames" in browser.find(".chart[aria-label^=Missed] .axis.y text").all_text_contents()
    browser.find(".sustained summary").click()
    misses = browser.find(".windows td:last-child").all_inner_texts()
    assert list(map(int, misses)) == pytest.approx([30] * 12, abs=2)


def test_a_fleets_records_bear_its_name_for_the_device_and_a_clear_marks_them_as_replaced(browser, site):
    run = site.home.test("cleared").assert_green()
    path, task_id = f"dags/cleared/dagRuns/{quote(run.run_id)}", "fleet.net.fp32_on_worker"
    button = site.api("GET", f"{path}/taskInstances/{task_id}/links")["extra_links"]["Edgebench result"]
    profile, night = button.partition("/edgebench/airflow/edgebench")[2], run.xcom("fleet.report")

    def clear(task_id, then):
        site.api(
            "POST",
            "dags/cleared/clearTaskInstances",
            dag_run_id=run.run_id,
            task_ids=[task_id],
            dry_run=False,
            only_failed=False,
        )
        with (
            closing(sqlite3.connect(site.home.database, timeout=60)) as database,
            database,
        ):  # as a scheduler would
            database.execute(
                "update task_instance set state = ? where dag_id = 'cleared' and task_id = ?", (then, task_id)
            )

    browser.open(profile)
    assert browser.text("h1") == "Profile of net on worker" and "replaced" not in browser.text("main")
    clear(task_id, then="success")
    browser.open(LINKS.record(night["id"]))
    assert "Replaced since this report: net fp32 on worker" in browser.text(".banner.warning")
    browser.click(browser.find(".tile", has_text="replaced"))
    assert "an earlier try's result" in browser.text(".banner.warning")
    clear(task_id, then="upstream_failed")
    browser.open(profile)
    assert "its state is now upstream failed" in browser.text("header")

    site.store.backend.delete_folder("projects/cleared/records/night")
    browser.open("/runs?project=cleared&device=worker")
    assert (
        browser.find(".runs tbody tr").count()
        == browser.find(".runs .badge", has_text="replaced").count()
        == 2
    )


def test_runs_do_not_list_a_replaced_report_as_passed(browser, project):
    first = Nights(project).add([ONE], days_ago=1)
    Nights(project).add([ONE], {ONE: "slower"}, days_ago=EARLIER, run_id=first.run_id)
    browser.open(f"/runs?kind=night&project={project.project}")
    outcomes = [row.locator(".badge").first.inner_text() for row in browser.find(".runs tbody tr").all()]
    assert [text[1:] for text in outcomes] == ["failed", "replaced"]


def paste(command, *more):
    """In a shell whose own store is another."""
    done = CliRunner().invoke(app, [*shlex.split(command)[1:], *more])
    assert done.exit_code == 0, done.output


def test_the_offered_promotion_works_and_it_and_its_undoing_stand_in_the_history(browser, project):
    fleet = Nights(project, None)
    fleet.add([ONE], days_ago=1)
    red = fleet.add([ONE], {ONE: "slower"}, days_ago=EARLIER)
    browser.open(LINKS.record(red.id))
    paste(command := browser.text(".attention .command"))
    _, markdown = browser.download(browser.frame.get_by_role("link", name="Markdown", exact=True))
    assert "edgebench promote" not in markdown and "**accepted**, resnet50 fp32 on pi5" in markdown
    paste(command, "--undo")
    browser.open(cell_page(red))
    browser.find(".history summary").click()
    assert re.search(
        "a promotion was taken back.*a new baseline was promoted", browser.text(".history table")
    )
    assert [browser.find(f".chart .mark.{what} circle").count() for what in ("promoted", "undone")] == [1, 1]


def test_a_file_to_ship_has_a_command_that_works_and_a_download(browser, project, tmp_path, monkeypatch):
    night = Nights(project, None).add([ONE], days_ago=EARLIER)
    browser.open(LINKS.record(night.id))
    browser.frame.get_by_text("Files to ship").click()
    monkeypatch.chdir(tmp_path)
    paste(browser.text(".command"))
    _, content = browser.download(browser.frame.get_by_role("link", name="Download", exact=True))
    assert content == (tmp_path / "release/resnet50/pi5/model.onnx").read_text()


def test_a_model_and_its_baseline_download_under_two_names(browser, project):
    browser.open(cell_page(Nights(project, None).add([ONE], {ONE: "slower"}, days_ago=EARLIER)))
    for name in (".onnx", "samples.json"):
        links = browser.frame.get_by_role("link", name=name).all()
        assert len({browser.download(link)[0] for link in links}) == 2


@pytest.fixture
def large(project):
    cells = keys(10, 2)
    return Nights(project, None).add(
        cells, dict.fromkeys(cells[::4], "offline"), days_ago=EARLIER, detailed=False
    )


def test_back_returns_to_the_same_place(browser, large):
    browser.open(LINKS.record(large.id))
    place = "matrix => [scrollY, matrix.scrollTop]"
    browser.find(".tile").last.scroll_into_view_if_needed()
    before = browser.find(".matrix").evaluate(place)
    browser.click(browser.find(".tile").last)
    assert browser.find("html").evaluate("() => scrollY") == 0
    browser.back()
    assert browser.find(".matrix").evaluate(place) == before and min(before) > 0


def test_the_link_to_the_night_keeps_its_filter(browser, large):
    browser.open(LINKS.record(large.id))
    browser.frame.get_by_label("Filter the cells").fill("minilm_2 int8 orin")
    browser.click(browser.find(".tile:visible"))
    browser.click(browser.frame.get_by_role("link", name="profile-"))
    browser.click(browser.frame.get_by_role("link", name="←"))
    assert browser.find(".tile:visible").count() == 1


def test_the_sidebar_leads_to_the_latest_night_and_back_returns(browser, site):
    browser.open("/")  # other tests on this site may have run a fleet since its own nights
    heading, (night_id,) = browser.text("h1"), set(re.findall(r"night-[\w-]+", browser.page.url))
    assert heading.endswith("cells failed")
    for address in (cell_page(site.nights["speech"]), LINKS.record(night_id), "/runs"):
        browser.open(address)
        before = browser.text("main")
        browser.click(browser.page.get_by_role("link", name="Edgebench"))
        assert browser.text("h1") == heading and night_id in browser.page.url
    browser.back()
    assert browser.text("main") == before


def test_a_long_variant_over_budget_stays_in_its_tile(browser, project):
    cells = keys(1, 4, ["fp32"])
    long = {"variant": "int8_percentile_per_channel_keep_head_v2", "findings": [finding("budget", "9 ms")]}
    night = Nights(project, None).add(cells, {cells[0]: long | {"event": "slower"}}, days_ago=EARLIER)
    browser.open(LINKS.record(night.id))
    assert browser.find(".tile.error").evaluate("tile => tile.scrollWidth <= tile.clientWidth")


def test_a_long_finding_shows_its_remedy(browser, project):
    detail = f"{'the runtime reported a fault in a kernel; ' * 25}Remedy: upgrade it"
    night = Nights(project, None).add(
        [ONE], {ONE: {"findings": [finding("failed", detail)]}}, days_ago=EARLIER
    )
    browser.open(LINKS.record(night.id))
    assert browser.find(".attention .detail").evaluate("text => text.scrollHeight <= text.clientHeight")


def test_tables_break_no_word(browser, project):
    key = "efficientnet_lite_b0_v2", "raspberry_pi_5_cooled", "fp32"
    note = {
        "event": "slower",
        "commit": "3f2a91c07b",
        "findings": [finding("note", "the board was unusually hot")],
    }
    night = Nights(project, None, tags={"branch": "quantization_experiments"}).add(
        [key], {key: note}, days_ago=EARLIER
    )
    for address in (
        cell_page(night),
        f"/runs?project={project.project}",
        LINKS.record(night.cells[0].profile_id),
    ):
        browser.open(address)
        browser.find("details").evaluate_all("all => all.forEach(details => details.open = true)")
        assert browser.find("body").evaluate(BROKEN_WORDS) == []
        assert browser.find(".scroll").evaluate_all(
            "all => all.every(box => box.scrollWidth <= box.clientWidth)"
        )


def test_a_failed_task_outside_a_fleet_has_no_question_marks(browser, project):
    lost = cell("profile_task", "?", "?", "failed", findings=[finding("failed", "its log says why")])
    night = run_step(NightStep.of(cells=[lost], run_after=datetime.now(UTC) - timedelta(EARLIER)), project)
    for address in (LINKS.record(night.id), cell_page(night)):
        browser.open(address)
        assert "profile_task" in browser.text("main") and "?" not in browser.text("main")


def test_a_sweeps_ties_have_a_reason_and_a_remedy(browser, project, cnn):
    options = {"runs": 10, "processes": 3, "settle_s": 0, "energy": False, "threshold": 0.999}
    sweep = run_step(SweepStep.of(model=cnn, vary={"threads": [1, 1]}, **options), project)
    browser.open(LINKS.record(sweep.id))
    assert re.search(
        "cannot be told apart.*the noise of 3 processes.*raise processes", browser.text(".sweep")
    )


def test_one_stalled_run_leaves_the_two_models_their_own_bars(browser, project):
    fleet = Nights(project, None)
    night = fleet.add([ONE], {ONE: "slower"}, days_ago=EARLIER)
    for profile_id, ms in ((night.cells[0].baseline_profile_id, 10), (night.cells[0].profile_id, 12)):
        runs = [*np.linspace(ms, ms + 0.5, 39), 900]
        with_file(fleet, profile_id, Profile, "samples", json.dumps({"processes": [{"blocks": [runs]}]}))
    browser.open(cell_page(night))
    assert browser.find(".chart[aria-label^=Share]").get_attribute("aria-label").endswith("10 ms to 12.5 ms")
    assert "slower than the axis: 1 run, and 1 of the baseline" in browser.text("main")


def test_markdown_and_junit_date_a_night_by_its_run(browser, project):
    first = Nights(project).add([ONE], days_ago=3)
    browser.open(LINKS.record(Nights(project).add([ONE], run_id=first.run_id).id))
    for name in ("Markdown", "JUnit"):
        _, text = browser.download(browser.frame.get_by_role("link", name=name, exact=True))
        assert f"{first.run_after:%Y-%m-%d}" in text


def test_unverified_cells_are_counted_once_and_have_a_remedy(browser, project):
    cells = keys(1, 1)
    no_data = {"verified": False, "top1_agreement": None, "agreement": None}
    night = Nights(project, None).add(cells, {cells[0]: no_data, cells[1]: "unverified"}, days_ago=EARLIER)
    browser.open(LINKS.record(night.id))
    assert browser.text(".tally") == "?2 unverified"
    browser.click(browser.find(".tile").first)
    assert "give its model validation" in browser.text(".banner")


def test_an_unknown_project_is_said_to_be_unknown(browser):
    browser.open("/?project=edeg")
    expect(browser.find(".banner")).to_have_text(re.compile("no project 'edeg'.*Did you mean 'edge'", re.S))
