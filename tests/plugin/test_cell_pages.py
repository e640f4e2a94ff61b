"""What the night's page and a cell's page say of a cell."""

import re

import pytest

from airflow_edge_provider.night.promote import PromoteStep
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.report.links import ServerLinks
from tests.support.nights import Nights, keys
from tests.support.pages import Page

FP32, INT8 = CELLS = keys(1, 1)
LINKS = ServerLinks("")
OVER_BUDGET = finding("budget", "latency_ms is 9, over its budget of 5")


def pages_of(client, night, index=0):
    addresses = LINKS.record(night.id), LINKS.cell(night.id, night.cells[index])
    return [Page(client.get(address)) for address in addresses]


def tile_of(page):
    markup = re.search(r'<a class="tile[^>]*>(.*?)</a>', page.html, re.S)[1]
    return " ".join(re.sub("<[^>]*>", " ", markup).split())


def test_the_offered_command_accepts_every_variant_and_the_red_night_then_says_so(store, client, run_step):
    fleet = Nights(store)
    fleet.add(CELLS, days_ago=2)
    red = fleet.add(CELLS, dict.fromkeys(CELLS, "slower"), days_ago=1)
    night, int8 = pages_of(client, red, 1)
    [offered] = re.findall(r"edgebench promote (\S+)", int8.text)
    assert re.findall(r"edgebench promote (\S+)", night.text) == [offered]
    assert "accepted" not in night.text + int8.text

    run_step(PromoteStep.of(model=offered))
    after = fleet.add(CELLS, days_ago=-0.1)
    for page in [*pages_of(client, red, 0), *pages_of(client, red, 1)]:
        assert "this file was promoted" in page.text and "edgebench promote" not in page.text
    assert "accepted" in tile_of(pages_of(client, red)[0])
    history = pages_of(client, after)[1]
    assert history.text.count("UTC: a new baseline was promoted") == 1
    rows = re.findall(r"<tr.*?</tr>", history.html.partition("as a table")[2], re.S)[1:5]
    assert ["promoted" in row for row in rows] == [False, True, False, False]


def test_a_cell_that_is_slower_and_over_budget_is_both_and_offers_no_command(store, client):
    night, cell = pages_of(
        client, Nights(store).add([FP32], {FP32: {"event": "slower", "findings": [OVER_BUDGET]}})
    )
    assert "1 slower" in night.text and "1 over budget" not in night.text  # a cell counts once
    assert 'data-cell="resnet50 fp32 on pi5 slower over budget"' in night.html
    assert "<h1>resnet50 fp32 on pi5: slower, over budget</h1>" in cell.html
    assert "edgebench promote" not in night.text + cell.text
    assert "A promotion does not lift a budget" in cell.text


def test_a_tile_leads_with_the_outcome_and_has_both_scores_and_what_was_run(store, client):
    fell = {"score": 0.82, "baseline_score": 0.97, "findings": [finding("less_accurate", "it fell")]}
    night = Nights(store).add([FP32], {FP32: fell | {"samples_per_s": 1460}})
    overview, cell = pages_of(client, night)
    assert re.fullmatch(
        r"fp32 (★ )?✕ less accurate .* score 0.82, baseline 0.97 "
        "image 8x3x224x224, 4 threads · 1,460 samples/s",
        tile_of(overview),
    )
    assert "score 0.82, baseline 0.97" in cell.text
    for page in (cell, Page(client.get("/runs")), Page(client.get(LINKS.record(night.cells[0].profile_id)))):
        assert "image 8x3x224x224, 4 threads" in page.text and "samples/s" in page.text


def test_a_stored_night_does_not_star_a_model_that_had_no_data(store, client):
    night = Nights(store).add([FP32], {FP32: {"top1_agreement": None, "agreement": None}})
    assert (night.cells[0].best, night.cells[0].verified) == (True, True)  # as the first release wrote it
    tile = tile_of(pages_of(client, night)[0])
    assert "★" not in tile and "unverified" in tile


@pytest.mark.parametrize(
    ("kind", "mark"),
    [
        ("settings_changed", "the settings changed"),
        ("runtime_changed", "the device changed"),
        ("answers_changed", ""),
    ],
)
def test_a_change_that_only_warns_needs_attention_and_stays_in_the_history(store, client, kind, mark):
    night = Nights(store).add([FP32], {FP32: {"findings": [finding(kind, "from this to that")]}}, days_ago=1)
    overview, label = pages_of(client, night)[0], kind.replace("_", " ")
    assert "1 of 1 cell to check" in overview.text and f"{label}from this to that" in overview.text
    history = pages_of(client, Nights(store).add([FP32]))[1]
    assert f'<td class="name">{label}<' in history.html and f"UTC: {mark}" in history.text


def test_the_history_has_the_text_of_an_earlier_nights_note(store, client):
    Nights(store).add([FP32], {FP32: {"findings": [finding("note", "the board was hot")]}}, days_ago=1)
    history = pages_of(client, Nights(store).add([FP32]))[1]
    assert "the board was hot" in history.text and "note" not in history.text


def test_a_limit_just_under_one_is_not_rounded_to_it(store, client):
    artifact = store.get(Nights(store).add([INT8]).cells[0].artifact_id, Artifact)
    store.put(
        artifact.model_copy(update={"build": {"step": "quantize", "options": {"min_cosine": 0.99999999}}})
    )
    assert "min cosine0.99999999" in Page(client.get(LINKS.record(artifact.id))).text


def test_runs_tell_a_baselines_profile_from_the_candidates(store, client):
    cell = Nights(store).add([FP32], {FP32: "slower"}).cells[0]
    rows = client.get("/runs?kind=profile").text.split("<tr>")[2:]
    assert {cell.baseline_profile_id in row: "baseline<" in row for row in rows} == {True: True, False: False}


def test_a_download_is_named_for_the_cells_variant(store, client):
    night = Nights(store).add([INT8], {INT8: {"variant": "small/fast"}})
    cell = pages_of(client, night)[1]
    hashes = {"small_fast": night.cells[0].sha256, "fp32": night.cells[0].source_sha256}
    for variant, content in {"small_fast": "int8 0", "fp32": "fp32 0"}.items():
        name = f"resnet50-{variant}-{hashes[variant][:8]}.onnx"
        response = client.get(cell.link(name))
        assert name in response.headers["content-disposition"] and response.text.endswith(content)
