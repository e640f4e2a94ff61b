"""Writing the file to ship, with its manifest."""

import errno
import hashlib
import json
import re
import shutil
from contextlib import nullcontext
from itertools import count, product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.errors import GateError, InputError, StoreError
from airflow_edge_provider.night.get.step import GetStep
from airflow_edge_provider.night.promote import PromoteStep
from airflow_edge_provider.night.step import NightStep
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.backend import Backend
from tests.support import services
from tests.support.cells import QUICK, artifact_of, cell, night, run_step
from tests.support.nights import Nights, keys
from tests.support.pages import Page, client_of
from tests.support.versions import classifier, validation


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_manifest_says_where_the_best_file_came_from_and_how_it_ran(store, board, cli, tmp_path):
    data, model = validation(tmp_path / "data.npz"), classifier(tmp_path / "net.onnx", 3)
    source = run_step(ExportStep.of(model=model), store, labels=Labels(commit="c0ffee"))
    built = run_step(
        QuantizeStep.of(model=source, calibration=data, validation=data, recipe="dynamic"), store
    )
    (ran,) = night(store, built, device=board.url, variant="int8", validation=data, **QUICK).cells
    run_step(NightStep.of(cells=[cell(status="failed")]), store, labels=Labels(check=True))
    run_step(ProfileStep.of(model=built, shapes={"x": [64, 100]}, **QUICK), store, board.url)  # no night's

    assert cli.json("get", "--best", "net/board", "-o", "out")["id"] == built.id
    assert "score 0.97" in cli("get", built.id, "-o", "out").stdout
    found = manifest(tmp_path / "out")
    assert found["files"][0]["sha256"] == sha256(tmp_path / "out" / "model.onnx") == built.sha256
    assert (found["commit"], found["verified"]) == ("c0ffee", True)
    assert (found["source"]["name"], found["source"]["sha256"]) == (str(model), sha256(model))
    export, build = found["builds"]
    assert (export["step"], build["step"], build["options"]["recipe"]) == ("export", "quantize", "dynamic")
    assert len(build["data"]["validation"]["sha256"]) == 64
    assert export["tools"]["onnxruntime"] == build["tools"]["onnxruntime"] == onnxruntime.__version__
    (device,) = found["devices"]
    assert device["device"]["name"].startswith("ssh://") and device["cells"] == ["net/board/int8"]
    assert (device["latency_ms"]["median"], device["accuracy"]["score"]) == (ran.median_ms, 0.97)
    assert f"edgebench get {built.id} -o" in Page(client_of(store.location).get("/")).text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"verified": False}, "fp32 is unverified"),
        ({"status": "offline"}, "fp32 is offline"),
        ({"findings": [finding("slower", "by 9%")]}, "did not pass .* slower: by 9%"),
        ({"findings": [finding("unverified", "near chance")]}, "did not pass. unverified"),
    ],
)
def test_best_refuses_a_winner_that_is_unverified_or_failed_but_the_baseline_remains(
    store, tmp_path, fields, message
):
    good, new = (artifact_of(store, classifier(tmp_path / f"{wrong}.onnx", wrong)) for wrong in (0, 1))
    passed = {"model": "team/net", "median_ms": 1, "score": 1, "source_sha256": "a"}
    run_step(NightStep.of(cells=[cell(artifact_id=good.id, **passed)]), store)
    run_step(NightStep.of(cells=[cell(artifact_id=new.id, **passed, **fields)]), store)
    with pytest.raises(GateError, match=message):
        run_step(GetStep.of(best="team/net/board", output_dir=tmp_path / "out"), store)
    assert not (tmp_path / "out").exists()
    assert (
        run_step(GetStep.of(baseline="team/net/board/fp32", output_dir=tmp_path / "out"), store).id == good.id
    )
    with pytest.raises(InputError, match="did you mean 'team/net/board'"):
        run_step(GetStep.of(best="team/net/bord", output_dir=tmp_path / "out"), store)


def test_weights_come_along_and_only_an_earlier_gets_files_are_replaced(store, tmp_path):
    from airflow_edge_provider.operators import GetOperator

    split = artifact_of(store, classifier(tmp_path / "split.onnx", 0, external=True))
    whole, out = artifact_of(store, classifier(tmp_path / "whole.onnx", 1)), tmp_path / "out"
    written = GetOperator(task_id="get", model=split.to_dict(), output_dir=out).execute({})
    assert onnxruntime.InferenceSession(out / "model.onnx") and len(manifest(out)["files"]) == 2
    assert not manifest(out)["verified"] and "never checked on real data" in written["warnings"][0]

    (out / "notes.txt").write_text("mine")
    run_step(GetStep.of(model=whole.id, output_dir=out), store)
    assert sorted(path.name for path in out.iterdir()) == ["manifest.json", "model.onnx", "notes.txt"]
    for name in ("model.onnx", "manifest.json"):
        (out / name).write_text("{}")
        with pytest.raises(InputError, match=f"{name} exists"):
            run_step(GetStep.of(model=split.id, output_dir=out), store)
        assert (out / name).read_text() == "{}"


def test_a_checks_artifact_says_so(store, tmp_path):
    step = ExportStep.of(model=classifier(tmp_path / "net.onnx", 0))
    made = run_step(step, store, labels=Labels(check=True))
    run_step(GetStep.of(model=made.id, output_dir=tmp_path / "out"), store)
    assert any("a check made it" in text for text in manifest(tmp_path / "out")["warnings"])


def test_stores_of_the_first_release_give_their_best_only_if_it_ran_on_real_data(tmp_path):
    real, random = (
        Store(str(shutil.copytree(Path(__file__).parents[1] / kept, tmp_path / kept)))
        for kept in ("upgrade/release-1/store", "store/format-1")
    )
    step = GetStep.of(best="net/board", output_dir=tmp_path / "out")
    with pytest.raises(GateError, match="not checked on real data"):
        run_step(step, random)
    assert run_step(step, real).sha256 == sha256(tmp_path / "out" / "model.onnx")
    found = manifest(tmp_path / "out")
    assert (found["precision"], found["verified"], found["commit"]) == ("int8", True, None)
    assert [build["step"] for build in found["builds"]] == ["export", "quantize"]
    assert found["devices"][0]["latency_ms"] and found["devices"][0]["accuracy"]["passed"]


WORSE = {"findings": [finding("less_accurate", "0.5 for 1.0")]}


def report(store, artifact, *cells, check=False):
    """A night in which each of these cells ran the artifact."""
    ran = {"artifact_id": artifact.id, "sha256": artifact.sha256, "median_ms": 1, "score": 1}
    step = NightStep.of(cells=[cell(**ran | fields) for fields in cells])
    return run_step(step, store, labels=Labels(check=check))


def get(store, folder, **choice):
    run_step(GetStep.of(output_dir=folder, **choice), store)
    return manifest(folder)


def test_a_file_that_failed_its_night_needs_force_or_a_promotion(store, cli, tmp_path):
    path, out = classifier(tmp_path / "net.onnx", 0), tmp_path / "out"
    artifact = artifact_of(store, path)
    red = report(store, artifact, WORSE, {"device": "other"})
    same_file = run_step(ExportStep.of(model=path), store)
    assert same_file.id != artifact.id and "edgebench get" not in client_of(store.location).get("/").text
    for choice in ({"model": same_file.id}, {"best": "net/board"}, {"best": "net/other"}):
        with pytest.raises(GateError, match=r"net/board/fp32, less_accurate: 0\.5 for 1\.0"):
            get(store, out, **choice)
    assert "--force" in cli("get", artifact.id, "-o", out, code=1).stderr and not out.exists()

    assert "less_accurate" in cli("get", artifact.id, "-o", out, "--force").stderr
    (found,) = manifest(out)["findings"]
    assert (found["kind"], found["night_id"], found["accepted"]) == ("less_accurate", red.id, False)

    promotion = PromoteStep.of(model=artifact.id, devices=["board"])
    run_step(promotion, store)
    for choice in ({"model": artifact.id}, {"best": "net/board"}):
        assert [found["accepted"] for found in get(store, out, **choice)["findings"]] == [True]


@pytest.mark.parametrize(
    ("history", "refused"),
    [
        ([WORSE, {}], False),
        ([{}, WORSE], True),
        ([{}, {"status": "offline", "findings": [finding("offline", "away")]}], False),
        ([WORSE, {"status": "offline"}], True),
        ([{"status": "rejected", "findings": [finding("rejected", "agreement is 60%")]}], True),
        ([WORSE, {"status": "failed"}], True),
        ([{}, {"status": "failed", "sha256": None, "findings": [finding("failed", "crashed")]}], True),
        ([WORSE, {"sha256": "another file", "artifact_id": None}], True),
        ([WORSE, {"device": "other"}], True),
        ([WORSE | {"check": True}], True),
        ([{}, WORSE | {"check": True}], False),
        ([WORSE, {"check": True}], True),
    ],
)
def test_each_cells_last_result_for_the_file_decides(store, tmp_path, history, refused):
    artifact = artifact_of(store, classifier(tmp_path / "net.onnx", 0))
    for fields in history:
        report(store, artifact, fields, check=fields.get("check", False))
    found = get(store, tmp_path / "forced", model=artifact.id, force=True)["findings"]
    assert any(each["severity"] != "info" for each in found) == refused
    with pytest.raises(GateError, match="did not pass") if refused else nullcontext():
        get(store, tmp_path / "out", model=artifact.id)


def test_a_failed_check_counts_against_its_own_artifact_until_the_file_is_promoted(store, tmp_path):
    path = classifier(tmp_path / "net.onnx", 0)
    made = run_step(ExportStep.of(model=path), store, labels=Labels(check=True))
    report(store, made, WORSE, check=True)
    with pytest.raises(GateError, match="less_accurate"):
        get(store, tmp_path / "out", model=made.id)
    run_step(PromoteStep.of(model=path), store)
    assert get(store, tmp_path / "out", model=made.id)["findings"][0]["accepted"]


def test_a_ready_quantized_file_is_not_verified_against_itself(store, tmp_path):
    data, source = validation(tmp_path / "data.npz"), classifier(tmp_path / "net.onnx", 3)
    np.savez(unlabelled := tmp_path / "unlabelled.npz", x=np.load(data)["x"])
    built = run_step(QuantizeStep.of(model=source, validation=data, recipe="dynamic"), store)
    for number, (inputs, against_source, verified) in enumerate(
        [(unlabelled, False, False), (unlabelled, True, True), (data, False, True)]
    ):
        project = store.for_project(f"ready-{number}")
        ready = artifact_of(project, shutil.copy(built.uri, tmp_path / "ready.onnx"))
        reference = source if against_source else ready
        run_step(InvokeStep.of(model=ready, inputs=inputs, reference=reference), project)
        assert get(project, tmp_path / "out", model=ready.id)["verified"] == verified


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(("method", "good_calls"), list(product(["_writing", "_move"], range(3))))
def test_a_write_that_fails_keeps_the_release_and_can_be_repeated(
    store, tmp_path, monkeypatch, method, good_calls
):
    old = artifact_of(store, classifier(tmp_path / "old.onnx", 1))
    new = artifact_of(store, classifier(tmp_path / "new.onnx", 0, external=True))
    out, real, calls = tmp_path / "out", getattr(Backend, method), count()
    get(store, out, model=old.id)
    before = contents(out)

    def fill_up(backend, *keys):
        if backend.location == str(out) and next(calls) == good_calls:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(backend, *keys)

    monkeypatch.setattr(Backend, method, fill_up)
    with pytest.raises(StoreError, match="No space left"):
        get(store, out, model=new.id)
    assert manifest(out)["artifact_id"] == old.id
    if method == "_writing":
        assert contents(out) == before
    for artifact in (old, new):
        get(store, out, model=artifact.id)
        get(store, tmp_path / artifact.id, model=artifact.id)
        assert contents(out) == contents(tmp_path / artifact.id)


def test_a_model_is_replaced_in_an_object_store(tmp_path):
    with services.s3(tmp_path, "bucket") as client:
        store = Store("s3://bucket/store", options={"client_kwargs": client})
        for name, external in (("split", True), ("whole", False)):
            artifact = artifact_of(store, classifier(tmp_path / f"{name}.onnx", 0, external=external))
            run_step(GetStep.of(model=artifact.id, output_dir="s3://bucket/out"), store)
        bucket = Store("s3://bucket", options=store.options).backend
        assert [entry.key for entry in bucket.walk("out")] == ["out/manifest.json", "out/model.onnx"]
        assert bucket.read("out/model.onnx") == (tmp_path / "whole.onnx").read_bytes()


def test_the_pages_commands_keep_every_model_and_one_never_replaces_another(store, tmp_path):
    cells = Nights(store).add(keys(2, 2)).cells
    commands = re.findall(r"edgebench get (\S+) -o (\S+)", Page(client_of(store.location).get("/")).text)
    assert len({folder for _, folder in commands}) == sum(cell.best for cell in cells) == 4
    (first, folder), (last, _) = commands[0], commands[-1]
    get(store, tmp_path / folder, model=first)
    before = contents(tmp_path / folder)
    with pytest.raises(InputError, match="is of another model: 'resnet50'"):
        get(store, tmp_path / folder, model=last, force=True)
    assert contents(tmp_path / folder) == before


def test_outside_nights_a_file_of_another_name_is_a_new_version_only_with_the_same_inputs(
    store, tmp_path, cnn
):
    first, second = (
        artifact_of(store, classifier(tmp_path / f"v{number}.onnx", number)) for number in (1, 2)
    )
    report(store, first, {"profile_id": run_step(ProfileStep.of(model=first, **QUICK), store).id})
    assert get(store, tmp_path / "out", model=first.id)["devices"][0]["cells"] == ["net/board/fp32"]
    assert get(store, tmp_path / "out", model=second.id)["model"] == "v2"
    with pytest.raises(InputError, match="is of another model"):
        get(store, tmp_path / "out", model=artifact_of(store, cnn).id)


@pytest.mark.parametrize(
    ("device", "severity"), [("board", "error"), ("other", "error"), ("board", "warning")]
)
def test_the_star_goes_to_the_fastest_variant_that_get_would_write(store, tmp_path, device, severity):
    slow, fast = (artifact_of(store, classifier(tmp_path / f"{wrong}.onnx", wrong)) for wrong in (0, 1))
    cells = [
        cell(device=name, variant=variant, artifact_id=one.id, sha256=one.sha256, median_ms=ms, score=1)
        for name in ("board", "other")
        for variant, one, ms in (("fp32", slow, 2), ("int8", fast, 1))
    ]
    cells = [one.model_copy(update=WORSE) if one.key[1:] == (device, "int8") else one for one in cells]
    judged = run_step(NightStep.of(cells=cells, severity={"less_accurate": severity}), store)
    winner = slow if severity == "error" else fast
    assert [one.artifact_id for one in judged.cells if one.best] == [winner.id] * 2
    assert get(store, tmp_path / "out", best="net/board")["artifact_id"] == winner.id
