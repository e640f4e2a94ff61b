import os
import time
from pathlib import Path

import pytest

from airflow_edge_provider.engine.runner import Journal
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import StoreError
from airflow_edge_provider.records import Pin, new_id
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.store.baselines import Baselines
from airflow_edge_provider.store.gc import prune
from tests.support.cells import QUICK, artifact_of, cell
from tests.support.old_records import add_old, days_ago


@pytest.fixture
def add(store, tmp_path):
    return lambda name, days, store=store, **fields: add_old(store, tmp_path, name, days, **fields)


def names(store):
    return sorted(row["name"] for row in store.rows())


def contents(store):
    return sorted(path.read_text() for path in Path(store.location).glob("files/*/*/*"))


def test_gc_spares_baselines_and_whatever_a_kept_record_needs(store, add, cli):
    source = add("source", 300)
    add("recent", 5, parents=[add("build", 200, parents=[source.id]).id])
    for name in ("earlier baseline", "baseline", "taken back"):
        Baselines(store).append(cell(), Pin(artifact_id=add(name, 300).id), "test")
    Baselines(store).append(cell(), Pin(artifact_id=None), "undo")
    add("elsewhere", 300, store.for_project("other"), content="shared")
    store.tag(add("old", 100, content="shared").id, {"a": "b"})
    store.tag(source.id, {"stays": "yes"})
    before = sorted(Path(store.location).rglob("*.json")), contents(store)

    planned = cli.json("gc", "--older-than-days", 30, "--dry-run")
    assert (sorted(Path(store.location).rglob("*.json")), contents(store)) == before
    assert cli.json("gc", "--older-than-days", 30) == planned | {"dry_run": False}

    kept = ["baseline", "build", "earlier baseline", "recent", "source"]
    assert (names(store), contents(store)) == (kept, sorted([*kept, "shared"]))
    assert (len(planned["records"]), planned["files"]) == (2, 1)
    assert [row["id"] for row in store.rows(tags={"stays": "yes"})] == [source.id]


def test_nothing_under_a_day_old_goes(store, add, tmp_path):
    add("today", 0.5)
    work = Workspace(store, tmp_path)
    fresh, stale, reused = blobs = [work.add_text(text, "f") for text in ("fresh", "stale", "reused")]
    work.commit(blobs)
    for blob in (stale, reused):
        os.utime(store.files.uri(blob), (time.time() - 2e5,) * 2)
    work.commit([work.add_text("reused", "f")])  # a running step needs it again
    prune(store, 0)
    assert (names(store), contents(store)) == (["today"], ["fresh", "reused", "today"])
    assert store.files.has(fresh)


def test_a_damaged_record_stops_gc_before_it_deletes(store, add):
    add("old", 100)
    next(Path(store.location).rglob(f"{add('new', 1).id}.json")).write_text("{")
    with pytest.raises(StoreError, match="what it needs is unknown"):
        prune(store, 30)
    assert contents(store) == ["new", "old"]


def test_old_records_leave_the_listing_of_any_store(any_store, add):
    add("old", 100, any_store)
    add("new", 10, any_store)
    assert names(any_store) == ["new", "old"]
    assert len(prune(any_store, 30).records) == 1 and names(any_store) == ["new"]


@pytest.fixture
def old_model(store, cnn):
    new, at = artifact_of(store, cnn), days_ago(200)
    store.backend.delete(store.index("artifact").key(new.id))
    store.put(old := new.model_copy(update={"id": new_id("artifact", at), "created_at": at}))
    os.utime(old.uri, (at.timestamp(),) * 2)
    return old


def prune_later(store, monkeypatch, days):
    later = time.time() + days * 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        return prune(store, 30)


def test_gc_spares_an_old_model_that_a_step_has_just_taken(store, old_model, tmp_path, monkeypatch):
    resolve(Workspace(store, tmp_path), old_model.id)
    assert prune(store, 30).records == [] and Path(old_model.uri).exists()
    assert prune_later(store, monkeypatch, 2).records == [old_model.id]
    assert store.backend.walk(f"{store.key}/holds") == []


def test_gc_spares_what_a_long_job_uses(store, old_model, board, leave_job, run_step, monkeypatch):
    step, journal = ProfileStep.of(model=old_model.id, **QUICK), Journal()
    with board.busy():
        leave_job(step, board, journal, timeout_s=3 * 86400)
    pruned = prune_later(store, monkeypatch, 2)
    assert (pruned.records, pruned.files) == ([], 0)
    assert run_step(step, board, journal=journal).parents == [old_model.id]
    assert not list(Path(store.location).rglob("holds/job-*"))
