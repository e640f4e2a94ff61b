"""One file of a store is damaged: nothing else is lost, and nothing wrong is believed."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from airflow_edge_provider.agent.blobs import file_hash
from airflow_edge_provider.engine.workspace import Labels, Workspace
from airflow_edge_provider.errors import InputError, StoreError
from airflow_edge_provider.history import History
from airflow_edge_provider.records import Pin, Record, new_id
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines
from airflow_edge_provider.store.gc import prune
from tests.support.cells import artifact_of, cell, night_record, run_step
from tests.support.old_records import add_old, days_ago


def file_named(store, name):
    return next(path for path in Path(store.location).rglob(name) if "backup" not in str(path))


@pytest.fixture(scope="module")
def old_store(tmp_path_factory):
    """A store of two projects in which all is old, and the files that its baselines need."""
    folder = tmp_path_factory.mktemp("old")
    ours = Store(str(folder / "store"))
    needed = []
    for store in (ours, ours.for_project("Other Team")):
        for variant, count in ({"fp32": 2, "int8": 1} if store is ours else {"fp32": 1}).items():
            for number in range(count):
                name = f"{store.project} {variant} {number}"
                source = add_old(store, folder, f"{name} source", 300)
                needed += [source, add_old(store, folder, name, 300, parents=[source.id])]
                Baselines(store).append(cell(variant=variant), Pin(artifact_id=needed[-1].id), "test")
        Baselines(store).append(cell(), Pin(artifact_id=add_old(store, folder, "taken back", 300).id), "test")
        Baselines(store).append(cell(), Pin(artifact_id=None), "undo")
        store.tag(needed[-1].id, {"stage": "prod"})
        store.remember("key", {"artifact": needed[-1].id})
        list(store.rows())
    root = Path(ours.location)
    return root, [Path(ours.files.uri(record.files["log"])).relative_to(root) for record in needed]


def prune_damaged(old_store, victim, content):
    """Whether gc ran to its end. ``content``: the victim's new bytes, or ``None`` to delete it."""
    root, needed = old_store
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        copy = shutil.copytree(root, Path(folder, "store"), copy_function=os.link)
        (copy / victim).unlink()
        if content is not None:
            (copy / victim).write_bytes(content)
        finished = False
        with suppress(StoreError):
            prune(Store(str(copy)), 30)
            finished = True
        assert finished or {*files_of(copy), victim} == set(files_of(root))
        assert [path for path in needed if path != victim and not (copy / path).exists()] == [], victim
    return finished


def files_of(root):
    return sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file())


def test_gc_keeps_every_baseline_whichever_file_is_missing_or_empty(old_store):
    finished = [
        prune_damaged(old_store, victim, content)
        for victim in files_of(old_store[0])
        for content in (None, b"")
    ]
    assert any(finished) and not all(finished)


@settings(phases=[Phase.generate])
@given(data=st.data())
def test_gc_keeps_every_baseline_whichever_file_is_cut_short_or_garbage(old_store, data):
    victims = [path for path in files_of(old_store[0]) if path.suffix == ".json"]
    victim = victims[data.draw(st.integers(0, len(victims) - 1))]
    whole = (old_store[0] / victim).read_bytes()
    cut = st.integers(0, len(whole) - 1).map(lambda size: whole[:size])
    wrong_json = st.sampled_from([b"{}", b"[]", b"null", b"1", b'{"name": "x", "files": {}}'])
    prune_damaged(old_store, victim, data.draw(cut | st.binary() | wrong_json))


@pytest.mark.parametrize("project", ["default", "other"])
def test_gc_follows_a_linked_project_and_stops_at_a_broken_link(store, tmp_path, project):
    owner = store.for_project(project)
    baseline = add_old(owner, tmp_path, "baseline", 300)
    Baselines(owner).append(cell(), Pin(artifact_id=baseline.id), "test")
    add_old(store, tmp_path, "unused", 300)
    link = Path(store.location, owner.key)
    link.symlink_to(shutil.move(link, tmp_path / "disk"))
    assert prune(store, 30).files == 1
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    with pytest.raises(StoreError, match="cannot read"):
        prune(store, 30)
    shutil.rmtree(link.parent)
    with pytest.raises(StoreError, match="projects is missing"):
        prune(store, 30)
    assert Path(store.files.uri(baseline.files["log"])).exists()


def test_gc_stops_at_a_folder_that_it_may_not_list(store, tmp_path, monkeypatch):
    add_old(store.for_project("other"), tmp_path, "theirs", 300)

    def refusing(real):  # permissions do not bind root, which CI runs as
        def call(path):
            if str(path).endswith("other/records"):
                raise PermissionError(path)
            return real(path)

        return call

    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    with pytest.raises(StoreError, match="cannot read"):
        prune(store, 30)


@pytest.mark.parametrize("repeats", [1, 100_000], ids=["small", "large"])
def test_a_changed_file_is_never_used_and_the_next_write_mends_it(any_store, tmp_path, repeats):
    def write():
        work = Workspace(any_store, tmp_path)
        work.commit([blob := work.add_text("right" * repeats, "file")])
        return blob

    blob = write()
    assert any_store.files.has(blob)
    any_store.backend.write(f"files/{blob.sha256[:2]}/{blob.ref}", b"wrong" * repeats)
    assert not any_store.files.has(blob)
    for use in (any_store.files.read, Workspace(any_store, tmp_path).path):
        with pytest.raises(StoreError, match="file is damaged"):
            use(blob)
    assert any_store.files.read(write()) == b"right" * repeats


def test_a_changed_model_is_not_quantized_and_does_not_come_from_the_cache(store, cnn, images):
    def change(artifact):
        content = bytearray(Path(artifact.uri).read_bytes())
        content[len(content) // 2] ^= 1
        Path(artifact.uri).write_bytes(content)

    source = artifact_of(store, cnn)
    change(source)
    with pytest.raises(StoreError, match=r"model\.onnx is damaged"):
        run_step(QuantizeStep.of(model=source.id, calibration=images), store)
    step = QuantizeStep.of(model=cnn, calibration=images)
    change(run_step(step, store))
    again = run_step(step, store)
    assert not again.cached
    assert [file_hash(Path(artifact.uri)) for artifact in (source, again)] == [source.sha256, again.sha256]


@pytest.mark.parametrize("victim", ["record", "cache entry"])
def test_a_damaged_import_is_made_again(store, cnn, victim):
    first = artifact_of(store, cnn)
    for path in Path(store.location).rglob(f"{first.id}.json" if victim == "record" else "cache/*.json"):
        path.write_text("[1]")
    assert artifact_of(store, cnn).sha256 == first.sha256


@pytest.mark.parametrize("content", ["", '{"vers', "{}", '{"version": "1"}'])
def test_a_damaged_format_file_is_refused_and_its_remedy_works(store, content):
    store.prepare()
    file_named(store, "format.json").write_text(content)
    with pytest.raises(StoreError, match=r"(?s)format\.json is damaged.*delete it"):
        Store(store.location)
    file_named(store, "format.json").unlink()
    assert Store(store.location).projects() == ["default"]


@pytest.mark.parametrize("content", [None, '{"na', "{}"])
def test_a_project_outlives_its_project_file(store, tmp_path, content):
    record = add_old(store.for_project("Other Team"), tmp_path, "theirs", 1)
    Path(store.location, "projects", "README").touch()
    path = file_named(store, "project.json")
    path.unlink() if content is None else path.write_text(content)
    assert store.projects() == ["Other Team"] and store.get(record.id, Record) == record
    store.for_project("Other Team").prepare()
    assert json.loads(path.read_text()) == {"name": "Other Team"}


def test_a_damaged_record_is_listed_again_once_it_is_restored(any_store, tmp_path):
    damaged, whole = (add_old(any_store, tmp_path, name, 50) for name in "ab")
    any_store.backend.write(any_store.index("failure").key(damaged.id), b"{}")
    assert [row["id"] for row in any_store.rows()] == [whole.id]
    any_store.put(damaged)
    assert [row["id"] for row in any_store.rows()] == [whole.id, damaged.id]


def test_history_follows_a_night_that_is_damaged_then_deleted_then_restored(store):
    def listed():
        history = History(store.location)
        nights = [record["id"] for record in history.records()]
        assert [row["night_id"] for row in history.cells()] == nights[::-1]
        return nights

    newer, older = (night_record(store, [cell()], days_ago(days)) for days in (40, 80))
    for night in (newer, older):
        store.put(night)
    assert listed() == [newer.id, older.id]
    path = file_named(store, f"{older.id}.json")
    path.write_text(json.dumps(older.to_dict() | {"cells": 1}))
    with pytest.raises(StoreError, match=r"(?s)is damaged: cells.*delete it"):
        store.get(older.id, Record)
    assert listed() == [newer.id]
    path.unlink()
    assert listed() == [row["id"] for row in store.rows()] == [newer.id]
    shutil.rmtree(Path(store.location, store.key, "index"))
    assert listed() == [newer.id]
    store.put(older)
    assert listed() == [newer.id, older.id]


def test_text_that_is_not_utf8_is_refused_and_an_old_tag_still_prints(store, tmp_path, cli):
    record, text = add_old(store, tmp_path, "a", 0), os.fsdecode(b"caf\xe9")
    for attempt in (
        lambda: store.tag(record.id, {"place": text}),
        lambda: Labels(tags={text: "x"}),
        lambda: Labels(name=text),
        lambda: store.for_project(text),
    ):
        with pytest.raises(InputError, match=r"'caf\?' is not UTF-8"):
            attempt()
    store.index("tag").put({"id": new_id("tag"), "record": record.id, "tags": {"place": text}})
    store.index("tag").put({"id": new_id("tag")})
    assert cli.json("log")[0]["tags"] == {"place": "caf?"}


def test_refused_labels_leave_the_store_as_it_was(store, cnn, images, tmp_path):
    np.savez(tmp_path / "odd.npz", **np.load(images), labels=np.full((32, 3), 0.5))
    with pytest.raises(InputError, match="labels"):
        run_step(InvokeStep.of(model=cnn, reference=cnn, inputs=tmp_path / "odd.npz"), store)
    assert not Path(store.location).exists()
