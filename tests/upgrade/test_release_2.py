"""The store of ``release-2/`` opens whole, and goes on to a next night."""

import csv
import json
import os
from pathlib import Path
from urllib.parse import urlencode

import onnx
import pytest
from onnx import numpy_helper
from typer.testing import CliRunner

from airflow_edge_provider.agent.blobs import file_hash
from airflow_edge_provider.cli.main import app
from airflow_edge_provider.night.cells import CellsStep
from airflow_edge_provider.records import KINDS, Artifact, Record
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from tests.standins import trtexec
from tests.support.cells import QUICK, NightStep, kinds
from tests.support.pages import Page, client_of
from tests.support.steady import SteadyDevice

KEPT = Path(__file__).with_name("release-2") / "store" / "projects" / "default"
STORED = sorted(
    (json.loads(path.read_text()) for path in (KEPT / "records").rglob("*.json")),
    key=lambda raw: raw["created_at"],
)
FIRST, SECOND, CHECK = (raw for raw in STORED if raw["kind"] == "night")
# By model, device and variant: the cell whose artifact is the baseline. The second night's net was promoted.
PINNED = {
    (cell["model"], cell["device"], cell["variant"]): cell
    for cell in [*FIRST["cells"], *(cell for cell in SECOND["cells"] if cell["model"] == "net")]
}

NET = {"calibration": "calibration.npz", "validation": "validation.npz"}
FINDER = {
    "validation": "photos",
    "labels": "photos.json",
    "classes": ["red", "green", "blue"],
    "preprocess": {"mean": 0.5, "std": 0.5, "resize": "letterbox"},
}


@pytest.fixture(autouse=True)
def _in_the_users_folder(upgraded):
    upgraded("release-2")


@pytest.fixture
def tonight(run_step):
    """``tonight(key, artifact, **options)``: that cell of the next night."""

    def run(key, artifact, **options):
        spec = dict(zip(("model", "device", "variant"), key, strict=True), options=options)
        device = "local" if artifact.format == "tensorrt" else SteadyDevice()
        cells = run_step(CellsStep.of(cells=[spec], models=[artifact]), device).cells
        return run_step(NightStep.of(cells=cells)).cells[0]

    return run


def edgebench(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def lost(now, stored, where=""):
    """The places of stored values that are now missing or different."""
    if isinstance(stored, dict) and isinstance(now, dict):
        pairs = [(key, now.get(key, ...), value) for key, value in stored.items()]
    elif isinstance(stored, list) and isinstance(now, list) and len(now) == len(stored):
        pairs = list(zip(range(len(now)), now, stored, strict=True))
    else:
        return [] if now == stored else [where]
    return [place for key, ours, theirs in pairs for place in lost(ours, theirs, f"{where}/{key}")]


def test_every_record_and_file_opens_whole(store, tmp_path):
    assert {raw["kind"] for raw in STORED} == set(KINDS)
    for raw in STORED:
        record = store.get(raw["id"], Record)
        assert lost(record.to_dict(), raw) == [], record.id
        for blob in record.files.values():
            folder = store.files.localize(blob, tmp_path).parent
            assert all(file_hash(folder / part.name) == part.sha256 for part in blob.parts)


def test_every_record_and_cell_has_its_page(store):
    client = client_of(store.location)
    assert "slower" in Page(client.get("/")).text
    assert "retrained" in Page(client.get("/runs")).text
    for raw in STORED:
        assert (raw.get("model") or "net") in Page(client.get(f"/records/{raw['id']}")).text
        for cell in raw.get("cells", []):
            query = urlencode({key: cell[key] for key in ("model", "device", "variant")})
            text = Page(client.get(f"/records/{raw['id']}/cell?{query}")).text
            assert all(found["detail"][:60] in text for found in cell["findings"]), query


def test_log_and_show_know_every_record():
    listed = json.loads(edgebench("log", "--limit", "1000", "--json", "--checks"))
    assert {row["id"] for row in listed} == {raw["id"] for raw in STORED}
    assert SECOND["id"] in edgebench("log", "--limit", "1000")
    for raw in STORED:
        assert raw.get("summary", raw["id"])[:40] in edgebench("show", raw["id"])


def test_the_report_of_the_last_night_has_its_outcomes():
    for suffix in ("html", "md", "xml", "json"):
        edgebench("report", "-o", f"night.{suffix}")
        assert "first bad 8c41d0e5aa" in Path(f"night.{suffix}").read_text()
    edgebench("report", "-o", "night.csv")
    rows = csv.DictReader(Path("night.csv").read_text("utf-8-sig").splitlines())
    assert sorted(row["outcome"] for row in rows) == sorted(cell["outcome"] for cell in SECOND["cells"])


def test_get_gives_each_baseline_and_the_best_variant():
    choices = [("--baseline", "/".join(key), cell) for key, cell in PINNED.items()]
    for flag, name, cell in [*choices, ("--best", "finder/board", PINNED["finder", "board", "fp32"])]:
        folder = Path("out", flag, name)
        edgebench("get", flag, name, "-o", str(folder))
        assert [file_hash(path) for path in folder.glob("model.*")] == [cell["sha256"]]
        assert json.loads((folder / "manifest.json").read_text())["verified"]


@pytest.mark.parametrize("pruned", [False, True], ids=["as stored", "after gc"])
def test_unchanged_models_pass_against_their_baselines(store, run_step, tonight, pruned):
    if pruned:
        removed = json.loads(edgebench("gc", "--older-than-days", "0", "--json"))
        assert CHECK["id"] in removed["records"] and removed["files"]
    net = run_step(ExportStep.of(model="net.onnx"))
    models = {
        ("net", "board", "fp32"): (net, NET),
        ("net", "board", "int8"): (run_step(QuantizeStep.of(model=net, recipe="static", **NET)), NET),
        ("finder", "board", "fp32"): (run_step(ExportStep.of(model="finder.onnx")), FINDER),
    }
    for key, (artifact, data) in models.items():
        cell = tonight(key, artifact, **data, **QUICK)
        assert (cell.outcome, kinds(cell), cell.verdict, cell.pinned) == ("ok", [], "same", False)
        assert (cell.baseline_id, cell.score) == (PINNED[key]["artifact_id"], PINNED[key]["score"])


@pytest.mark.parametrize("version", ["10.3.0", "11.0.0"], ids=["as it was", "after an upgrade"])
def test_the_tensorrt_baseline_runs_or_is_built_again(
    store, run_step, tonight, tmp_path, monkeypatch, version
):
    standin = trtexec.install(tmp_path / "bin", version)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    key, data = ("first", "orin", "fp16"), {"validation": "validation.npz"}
    pinned = store.get(PINNED[key]["artifact_id"], Artifact)
    engine = run_step(TensorrtStep.of(model="first.onnx", shapes={"image": [1, 3, 2, 2]}, **data))
    cell = tonight(key, engine, **data, runs=12, processes=2, settle_s=0, layers=False)
    assert (kinds(cell, "error"), cell.verdict, cell.baseline_sha256) == ([], "same", pinned.sha256)
    baseline = store.get(cell.baseline_id, Artifact)
    assert baseline.parents == pinned.parents
    if version == "10.3.0":
        assert baseline.id == pinned.id
    else:
        assert baseline.id != pinned.id and "--memPoolSize=workspace:64" in standin.calls("--onnx")[-1]


@pytest.mark.parametrize("worse", [False, True])
def test_a_detector_with_other_preprocessing_meets_a_baseline_that_keeps_its_own(run_step, tonight, worse):
    """The new model takes BGR pixels from 0 to 255, on which the baseline would find nothing right."""
    model = onnx.load("finder.onnx")
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    weights, bias, box = (numpy_helper.to_array(stored[name]) for name in ("score.w", "score.b", "box.w"))
    bias = bias - weights.sum((1, 2, 3))
    bias[2] -= 30 * worse  # it no longer finds blue objects
    changed = {"score.w": weights[:, ::-1] / 127.5, "score.b": bias, "box.w": box * 0}
    for name, values in changed.items():
        stored[name].CopyFrom(numpy_helper.from_array(values, name))
    onnx.save(model, "finder.onnx")

    key = "finder", "board", "fp32"
    data = FINDER | {"preprocess": {"scale": 1, "color": "bgr", "resize": "letterbox"}}
    cell = tonight(key, run_step(ExportStep.of(model="finder.onnx")), **data, **QUICK | {"processes": 3})
    assert (cell.baseline_id, cell.baseline_score) == (PINNED[key]["artifact_id"], PINNED[key]["score"])
    assert set(kinds(cell, "error")) == ({"less_accurate"} if worse else set())


def test_after_one_night_a_baseline_also_keeps_its_classes(run_step, tonight):
    """The release did not record them."""
    key = "finder", "board", "fp32"
    tonight(key, run_step(ExportStep.of(model="finder.onnx")), **FINDER, **QUICK)
    model = onnx.load("finder.onnx")
    for tensor in model.graph.initializer:
        if tensor.name in ("score.w", "score.b"):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[::-1], tensor.name))
    onnx.save(model, "finder.onnx")
    data = FINDER | {"classes": FINDER["classes"][::-1]}
    cell = tonight(key, run_step(ExportStep.of(model="finder.onnx")), **data, **QUICK)
    assert (kinds(cell, "error"), cell.baseline_score) == ([], PINNED[key]["score"])
