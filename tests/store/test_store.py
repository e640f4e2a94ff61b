import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, StoreError
from airflow_edge_provider.records import Accuracy, Artifact, Failure, Profile, Record, new_id, parse_record
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.store import folder_name
from tests.support import models
from tests.support.cells import artifact_of, run_step


def failure(store, days_ago=0, **fields):
    at = datetime.now(UTC) - timedelta(days=days_ago)
    stamp = {"id": new_id("failure", at), "created_at": at, "project": store.project}
    record = Failure(**stamp, status="failed", cause="why", remedy="how", **fields)
    store.put(record)
    return record


def ids(store, **filters):
    return [row["id"] for row in store.rows(**filters)]


def test_a_model_with_external_weights_goes_through_the_store_and_runs(any_store, tmp_path, images):
    (tmp_path / "source").mkdir()
    path = models.cnn(tmp_path / "source" / "net.onnx", external=True)
    direct = run_step(InvokeStep.of(model=path, inputs=images), any_store)
    artifact = any_store.get(direct.parents[0], Artifact)
    assert [part.name for part in artifact.files["model"].parts] == ["model.onnx", "net.onnx.data"]

    shutil.rmtree(tmp_path / "source")
    shutil.rmtree(tmp_path / "local-work")
    for model in (artifact.id, artifact.to_dict(), artifact.uri, "latest"):
        again = run_step(InvokeStep.of(model=model, inputs=images), any_store)
        assert (again.sha256, again.files["outputs"]) == (artifact.sha256, direct.files["outputs"])
    assert np.load(any_store.files.localize(direct.files["outputs"], tmp_path))["logits"].shape == (32, 10)


def test_records_are_listed_newest_first_and_filtered(any_store):
    old = failure(any_store, 400, model="a", device={"name": "pi"}, tags={"team": "x"})
    middle = failure(any_store, 40, model="b", device={"name": "pi"})
    new = failure(any_store, model="a", name="try")
    failure(any_store.for_project("other"), model="a")
    for _ in range(2):  # the second time, from the index
        assert ids(any_store) == [new.id, middle.id, old.id]
        assert ids(any_store, model="a") == [new.id, old.id]
        assert ids(any_store, device="pi", tags={"team": "x"}) == [old.id]
        assert ids(any_store, kind="profile") == []
    assert any_store.get(old.id, Failure) == old
    assert sorted(any_store.projects()) == ["default", "other"]


def test_a_tag_is_an_event_and_the_record_is_never_rewritten(any_store):
    record = failure(any_store, tags={"keep": "1", "drop": "1"})
    any_store.tag(record.id, {"stage": "test", "drop": None})
    assert any_store.tag(record.id, {"stage": "prod"}).tags == {"keep": "1", "stage": "prod"}
    assert ids(any_store, tags={"stage": "prod"}) == [record.id] and not ids(any_store, tags={"drop": "1"})
    assert any_store.find(record.id) == record


def test_writers_need_no_lock(any_store):
    def write(_):
        own = Store(any_store.location, options=any_store.options)
        return failure(own).id, len(ids(own))

    with ThreadPoolExecutor(6) as pool:
        written = [record_id for record_id, _ in pool.map(write, range(24))]
    assert sorted(ids(any_store)) == sorted(written)


@pytest.mark.parametrize("repeats", [1, 100_000], ids=["small", "large"])
def test_a_file_that_changes_while_it_is_stored_leaves_nothing(any_store, tmp_path, repeats):
    work = Workspace(any_store, tmp_path)
    (tmp_path / "file").write_text("before" * repeats)
    blob = work.add_file(tmp_path / "file", "file")
    (tmp_path / "file").write_text("after!" * repeats)
    with pytest.raises(StoreError, match="changed while"):
        work.commit([blob])
    assert any_store.backend.walk("files") == []


def test_a_lost_or_damaged_index_loses_nothing(store):
    written = [failure(store, days).id for days in (10, 50, 90)]
    assert ids(store) == written
    indexes = list(Path(store.location).glob("projects/*/index/failure/*"))
    indexes[0].write_text("{")
    indexes[1].unlink()
    assert ids(store) == written


def test_a_damaged_record_is_named_and_hides_no_other(store):
    whole, damaged = failure(store), failure(store)
    next(Path(store.location).rglob(f"{damaged.id}.json")).write_text('{"kind": ')
    assert ids(store) == [whole.id]
    with pytest.raises(StoreError, match=f"{damaged.id}.json is damaged"):
        store.get(damaged.id, Record)


def test_an_unknown_id_or_one_of_another_kind_is_bad_input(store, cnn):
    with pytest.raises(InputError, match="there is no record"):
        store.get("../../etc/passwd", Record)
    with pytest.raises(InputError, match="of the kind 'artifact'"):
        store.get(artifact_of(store, cnn).id, Profile)


def test_what_a_later_release_wrote_asks_for_an_upgrade(store):
    record = failure(store)
    with pytest.raises(InputError, match="upgrade"):
        parse_record(record.to_dict() | {"schema_version": 2})
    Path(store.location, "format.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="upgrade"):
        Store(store.location)


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_name_gets_a_safe_folder_of_its_own(one, other):
    assert Path("projects", folder_name(one)).resolve().parent == Path("projects").resolve()
    assert (folder_name(one).lower() == folder_name(other).lower()) == (one == other)


def test_a_record_is_plain_json_even_where_a_figure_is_not_finite():
    accuracy = Accuracy(max_diff=math.inf, mean_diff=math.nan, cosine=1, passed=False, verified=True)
    assert json.loads(json.dumps(accuracy.to_dict(), allow_nan=False))["max_diff"] is None
