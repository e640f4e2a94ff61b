"""One night for each run, in the runs' order, however often its tasks were cleared."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from airflow_edge_provider.history import History
from airflow_edge_provider.records import parse_record
from airflow_edge_provider.store import history
from tests.support.cells import cell, night_record

START = datetime.now(UTC) - timedelta(days=100)


def report(store, run, on, ms=1.0, *, stored_as="today", task_id="report", **fields):
    """The night of the run that was due on one day, reported on another."""
    due = START + timedelta(days=run)
    names = {"run_id": f"scheduled__{due.isoformat()}" if stored_as == "older" else f"run {run}"}
    if stored_as == "today":
        names["run_after"] = due
    night = night_record(store, [cell(median_ms=ms)], START + timedelta(days=on, hours=1))
    night = night.model_copy(update={"dag_id": "nightly", "task_id": task_id, **names, **fields})
    stored = night.to_dict()
    if stored_as != "today":
        del stored["run_after"], stored["coded_warnings"]
    store.index("night").put(stored)
    night = parse_record(stored)
    store.index("night").forget_month(f"{night.created_at:%Y%m}")  # its index has closed that day
    if stored_as == "today":
        history.index_night(store, night)
    return night


def ids(rows):
    return [row["id"] for row in rows]


@pytest.mark.parametrize("stored_as", ["today", "older"])
def test_a_later_report_takes_the_place_of_its_runs_night(store, stored_as):
    discarded = report(store, 0, 0, 5, stored_as=stored_as)
    second = report(store, 1, 1, 2, stored_as=stored_as)
    again = report(store, 0, 70, 1, stored_as=stored_as)

    assert [row["median_ms"] for row in History().cells()] == [1, 2]
    assert [row["night_id"] for row in History().cells(nights=1)] == [second.id]
    assert [point.median_ms for row in history.nights(store) for _, point in history.points_of(row)] == [2, 1]
    assert [point.median_ms for point in history.recent(store, cell())] == [2, 1]
    assert [point.median_ms for point in history.recent(store, cell(), ("nightly", again.run_id))] == [2]
    assert ids(history.nights(store, including=discarded)) == [second.id, discarded.id]
    assert [history.superseded_by(store, night) for night in (discarded, second, again)] == [
        again.id,
        None,
        None,
    ]


def test_a_cells_index_that_cannot_be_read_is_rebuilt(store):
    nights = [report(store, run, on, ms, stored_as="older") for run, on, ms in [(0, 0, 5), (0, 1, 1)]]
    points = [{"night_id": night.id, "status": "ok", "median_ms": 7} for night in nights]
    key = f"{store.key}/index/cells/{history.cell_folder(cell())}.json"
    store.backend.write(key, json.dumps(points).encode())
    assert [point.median_ms for point in history.recent(store, cell())] == [1]


def test_other_fleets_of_a_run_and_other_runs_of_its_name_are_not_superseded(store):
    nights = [report(store, 0, 0), report(store, 0, 0.1, task_id="phones.report")]
    nights.append(report(store, 1, 1, run_id=nights[0].run_id))
    assert ids(history.nights(store)) == [night.id for night in nights[::-1]]


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_reports_reads_as_each_runs_last(store, seed):
    choose, last = random.Random(seed), {}
    for day in range(0, 90, 3):
        run = choose.choice([day, choose.randrange(day + 1), *list(last)[:2]])
        last[run] = report(store, run, day).id
    expected = [last[run] for run in sorted(last, reverse=True)]
    assert ids(history.nights(store)) == expected
    assert [point.night_id for point in history.recent(store, cell())] == expected[: history.RECENT_NIGHTS]


def test_history_goes_on_without_a_damaged_night_that_was_deleted(store):
    kept, damaged = report(store, 0, 0), report(store, 1, 1)
    store.backend.delete(store.index("night").key(damaged.id))
    assert [row["night_id"] for row in History().cells()] == [kept.id]


def test_report_shows_each_fleets_state_and_neither_a_clear_nor_another_dag_hides_a_failure(store):
    from typer.testing import CliRunner

    from airflow_edge_provider.cli.main import app

    discarded = report(store, 98, 98)
    red = report(store, 99, 99, status="failed")
    again = report(store, 98, 99.1)
    ad_hoc = report(store, 99.5, 99.5, dag_id="ad_hoc")

    text = CliRunner().invoke(app, ["report"]).stdout
    assert "nightly: failed" in text and "ad_hoc: passed" in text and "# default: failed" in text
    as_json = CliRunner().invoke(app, ["report", "--json"])
    assert json.loads(as_json.stdout)["id"] == red.id and ad_hoc.id in as_json.stderr
    assert again.id in CliRunner().invoke(app, ["report", discarded.id]).stderr
