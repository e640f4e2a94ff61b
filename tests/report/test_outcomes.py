"""Every table leads with a cell's outcome, and claims no more than was checked."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.accuracy.findings import of_answers
from airflow_edge_provider.night import judging
from airflow_edge_provider.night.budget import Budget, over_budget
from airflow_edge_provider.night.cell import CellSpec, cell_of_profile
from airflow_edge_provider.night.step import judged
from airflow_edge_provider.records import Accuracy, Code, Night, Profile, message, words
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.report import formats
from airflow_edge_provider.report.summary import cell_accuracy, cell_row, cell_table
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.support.cells import QUICK, cell, night_record, run_step

OWN_SOURCE = {"sha256": "a", "source_sha256": "a", "agreement": 1.0, "cosine": 1.0}


def test_a_cell_that_lost_accuracy_says_so_first_in_every_table(store, cli):
    found = [finding("inconclusive", "noisy"), finding("less_accurate", "fell")]
    timing = {"median_ms": 21.9, "samples_per_s": 1460.0, "shapes": {"x": [32, 3]}, "threads": 2}
    worse = cell(score=0.82, baseline_score=0.97, findings=found, **OWN_SOURCE, **timing)
    night = judged(night_record(store, [worse]), {}, store)
    store.put(night)
    assert night.summary.startswith("default: night failed. 1 cell: 1 less accurate.")
    terminal, markdown = cli("show", night.id, env={"COLUMNS": "200"}).stdout, formats.render(night, "md")
    rows = terminal.splitlines()[1], cell_table(night.cells)[1], markdown.splitlines()[-1].strip("| ")
    for row in rows:
        assert row.startswith("less accurate") and "agree" not in row
        assert all(text in row for text in ("score 0.82, baseline 0.97", "1,460", "x 32x3, 2 threads"))
    narrow = cli("show", night.id, env={"COLUMNS": "80"}).stdout
    assert narrow.splitlines()[1].startswith("less accurate  net fp32 on board  21.9 ms")
    assert all(
        text in narrow for text in ("score 0.82, baseline 0.97", "1,460 samples/s", "x 32x3, 2 threads")
    )
    (row,) = csv.DictReader(io.StringIO(formats.render(night, "csv")))
    assert next(iter(row.items())) == ("outcome", "less_accurate")
    assert (row["status"], row["baseline_score"], row["shapes"]) == ("ok", "0.97", "x 32x3")
    assert cli.json("show", night.id)["cells"][0]["outcome"] == "less_accurate"


def test_a_model_compared_with_itself_shows_only_a_difference():
    assert cell_accuracy(cell(**OWN_SOURCE)) == "no labels"
    assert cell_accuracy(cell(**OWN_SOURCE | {"agreement": 0.95})) == "95.0% agree with the worker"
    assert cell_accuracy(cell(**OWN_SOURCE | {"sha256": "b"})) == "100.0% agree with source"


@pytest.mark.parametrize("status", ["rejected", "offline", "failed", "missing"])
def test_a_cell_without_a_result_is_not_verified(status):
    assert not CellSpec(model="net", device="board", variant="fp32").blank(status).verified


def test_the_releases_nights_claim_nothing_that_was_not_checked():
    paths = sorted((Path(__file__).parents[1] / "store" / "format-1").rglob("night-*.json"))
    rejected = Night.model_validate(json.loads(paths[-1].read_text())).cells[-1]
    assert (rejected.status, rejected.verified) == ("rejected", True)
    assert not formats.flat_cell(rejected)["verified"]
    without_data = cell(verified=True, best=True, median_ms=1)
    assert [formats.flat_cell(without_data)[key] for key in ("verified", "best")] == [False, False]
    assert cell_row(without_data)[-2:] == ["unverified", ""]


def test_a_plain_profile_is_not_claimed_as_checked_nor_beaten_by_a_slower_variant(store, cnn, cli):
    profile = run_step(ProfileStep.of(model=cnn, **QUICK), store)
    fp32 = cell_of_profile(store, store.get(profile.id, Profile))
    int8 = cell(model=fp32.model, device=fp32.device, variant="int8", median_ms=2 * fp32.median_ms)
    assert not fp32.verified and not any(ran.best for ran in judging.mark_best([fp32, int8]))
    shown = cli("show", profile.id).stdout
    assert "samples/s" in shown and "image 1x3x16x16, 1 thread" in shown
    assert "image 1x3x16x16, 1 thread" in cli("log").stdout


def test_a_limit_is_never_rounded():
    (found,) = over_budget(cell(cosine=0.9999997), Budget(cosine=0.99999999))
    assert found.detail == "cosine is 0.9999997, under its budget of 0.99999999"


@given(*[st.floats(allow_nan=False, allow_infinity=False, width=32)] * 2)
def test_a_figure_is_printed_on_its_own_side_of_the_limit(value, limit):
    shown = float(words.beside(value, limit))
    assert float(words.limit(limit)) == limit and (shown > limit, shown < limit) == (
        value > limit,
        value < limit,
    )


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({"agreement": 0.98}, None),
        ({"passed": False, "coded_reasons": [message(Code.NOTHING_COMPARED, "nothing")]}, None),
        ({"agreement": 0.97}, "3.0% of its answers differ"),
        ({"passed": False, "coded_reasons": ["output 'depth': cosine 0.5"]}, "(output 'depth': cosine 0.5)"),
    ],
)
def test_answers_have_changed_once_they_could_hide_too_large_a_fall(figures, expected):
    blank = {"max_diff": 0, "mean_diff": 0, "cosine": None, "passed": True, "verified": True, "samples": 100}
    found = of_answers(Accuracy(**blank | figures), 0.9, 0.02, sure=True)
    assert [expected in item.detail for item in found] == [True] * bool(expected)
