"""An unchanged night runs a few samples and no layer pass. Any change, and any doubt, runs everything."""

import json
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from airflow_edge_provider.cli.describe import print_record
from airflow_edge_provider.devices.local import LocalDevice
from airflow_edge_provider.night import kept_outputs, layer_pass
from airflow_edge_provider.night.cells import CellsStep
from airflow_edge_provider.records import Invocation, Profile
from airflow_edge_provider.steps.measure import invoke
from airflow_edge_provider.timing import drift
from tests.support import models, versions
from tests.support.cells import QUICK, kinds, night, run_step
from tests.support.patched_python import patched_python

PHOTOS, FEW = 40, kept_outputs.PROBE_BATCHES
# It stands before the real package, notes each input, and spoils the outputs while a file says so.
RUNTIME = """
import pathlib, sys, time, zlib
folder = pathlib.Path(__file__).parent
sys.path.remove(str(folder))
del sys.modules["onnxruntime"]
import onnxruntime
onnxruntime.__version__ += "{suffix}"
real = onnxruntime.InferenceSession.run

def run(self, names, feed):
    outputs = real(self, names, feed)
    if sys._getframe(1).f_code.co_name != "_run":
        return outputs
    with open(folder / "inputs", "a") as inputs:
        print(zlib.crc32(next(iter(feed.values())).tobytes()), file=inputs)
    fault = folder / "fault"
    return [eval(fault.read_text()) for y in outputs] if fault.exists() else outputs

onnxruntime.InferenceSession.run = run
"""


def save_model(path, bias=0.0):
    """Its classes are red and green."""
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=[2, 3], keepdims=0),
        helper.make_node("Gemm", ["mean", "w", "b"], ["logits"]),
    ]
    weights = {"w": np.eye(3, 2, dtype="f"), "b": np.full(2, bias, "f")}
    ends = [models.tensor("x", ["N", 3, 8, 8])], [models.tensor("logits", ["N", 2])]
    return models.save(path, nodes, *ends, weights)


class Rig:
    """One cell, on a device whose runtime shows which samples it ran."""

    def __init__(self, folder, store):
        self.folder, self.store = folder, store
        self.python = patched_python(folder)
        self.install("")
        self.model = save_model(folder / "net.onnx")
        for number in range(PHOTOS):
            self.save_photo(number, 100 + number)
        self.options = QUICK | {"validation": str(folder / "val"), "preprocess": {"scale": 1 / 255}}

    def install(self, suffix):
        (self.folder / "onnxruntime.py").write_text(RUNTIME.format(suffix=suffix))

    def save_photo(self, number, brightness):
        label = int(number >= PHOTOS / 2)
        colour = (20, brightness, 20) if label else (brightness, 20, 20)
        (self.folder / "val" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), colour).save(self.folder / "val" / str(label) / f"{number:02}.png")

    def relabel(self):
        """The last photo of one class becomes the first of the next, so the device gets the same inputs."""
        (self.folder / "val/0/19.png").rename(self.folder / "val/1/19.png")

    def device(self):
        return LocalDevice(python=str(self.python))

    def night(self, **options):
        (self.folder / "inputs").write_text("")
        self.record = night(self.store, self.model, device=self.device(), **self.options | options)
        (self.cell,) = self.record.cells
        self.ran = (self.folder / "inputs").read_text().split()
        self.check = self.store.get(self.cell.invocation_id, Invocation)
        return self

    def computed_everything(self):
        return self.check.reused is None and len(set(self.ran)) == PHOTOS

    def reused(self):
        """Before its samples, a run in chunks tries the first batch."""
        return self.check.reused is not None and len(self.ran) == FEW + 1


@pytest.fixture
def rig(tmp_path, store):
    (tmp_path / "rig").mkdir()
    return Rig(tmp_path / "rig", store)


@pytest.mark.parametrize("one_file_bytes", [2**20, 0], ids=["one file", "chunks"])
def test_an_unchanged_night_runs_a_few_samples_and_other_ones_each_time(
    rig, monkeypatch, capsys, one_file_bytes
):
    monkeypatch.setattr(invoke, "_ONE_FILE_BYTES", one_file_bytes)
    assert rig.night().computed_everything()
    first, samples = rig.check, []
    for _ in range(2):
        assert rig.night().reused()
        assert (rig.record.status, rig.cell.accuracy_evidence.kind, rig.cell.score) == (
            "passed",
            "same_file",
            1,
        )
        assert (rig.check.reused.invocation_id, rig.check.reused.samples_run) == (first.id, FEW)
        assert (rig.check.files["outputs"], rig.check.accuracy) == (first.files["outputs"], first.accuracy)
        assert rig.store.get(rig.cell.profile_id, Profile).runs == QUICK["runs"]
        samples.append(rig.ran)
    assert samples[0] != samples[1]
    print_record(rig.check, as_json=False)
    assert first.id in capsys.readouterr().out


def test_each_change_makes_the_night_compute_again(rig):
    changes = {
        "the runtime": lambda: rig.install(".post1"),
        "the runtime, installed anew in the same version": lambda: rig.install(".post1"),
        "the device": lambda: patched_python(rig.folder, "import platform; platform.release = lambda: '9'"),
        "one photo": lambda: rig.save_photo(17, 250),
        "one label": rig.relabel,
        "a setting": lambda: rig.options.update(threads=2),
    }
    rig.night()
    for name, change in changes.items():
        change()
        assert rig.night().computed_everything(), name
    assert rig.night().reused()
    assert rig.cell.score == 1 - 1 / PHOTOS


def test_the_samples_catch_a_runtime_that_gives_other_outputs_under_the_same_version(rig):
    rig.night()
    (rig.folder / "fault").write_text("y[:, ::-1]")
    assert rig.night().computed_everything()
    assert (rig.record.status, rig.cell.status) == ("failed", "rejected")


def test_outputs_that_differ_in_one_bit_are_reused_only_once_two_whole_runs_agree(rig):
    rig.night()
    (rig.folder / "fault").write_text("(y.view('i4') + 1).view('f4')")
    assert rig.night().computed_everything()
    assert rig.night().computed_everything()
    assert rig.night().reused()


def test_a_crash_among_the_few_samples_fails_the_cell_and_ends_the_reuse(rig):
    rig.night()
    (rig.folder / "fault").write_text("1 / 0")
    assert night(rig.store, rig.model, device=rig.device(), **rig.options).cells[0].status == "failed"
    (rig.folder / "fault").unlink()
    assert rig.night().computed_everything()


def test_kept_outputs_that_are_gone_damaged_or_old_are_computed_again(rig, store, monkeypatch):
    kept = Path(store.files.uri(rig.night().check.files["device_outputs"]))
    shutil.rmtree(kept.parent)
    assert rig.night().computed_everything()
    kept.chmod(0o644)
    kept.write_bytes(b"damaged")
    assert rig.night().computed_everything()
    (entry,) = (path for path in kept.parents[3].rglob("cache/*.json") if "reusable" in path.read_text())
    entry.write_text(json.dumps({"reusable": True}))
    assert rig.night().computed_everything()
    assert rig.night().reused()
    monkeypatch.setattr(kept_outputs, "MAX_AGE", timedelta(0))
    assert rig.night().computed_everything()


def test_a_baseline_is_compared_by_its_kept_outputs(store, tmp_path):
    options = QUICK | {"validation": versions.validation(tmp_path / "val.npz")}
    first = night(store, versions.classifier(tmp_path / "net.onnx", 0), **options).cells[0]
    worse = versions.classifier(tmp_path / "net.onnx", 20)
    for model_is_reused in (False, True):
        (cell,) = night(store, worse, **options).cells
        assert (cell.score, cell.baseline_score, cell.accuracy_evidence.kind) == (0.8, 1, "compared")
        assert "less_accurate" in kinds(cell, "error")
        assert bool(store.get(cell.invocation_id, Invocation).reused) == model_is_reused
    controls = [check for check in store.open_rows(store.rows(kind="invocation"), None) if check.is_baseline]
    assert [check.reused.invocation_id for check in controls] == [first.invocation_id] * 2


def test_a_billed_device_runs_everything_in_its_one_job(rig, store):
    rig.night()
    spec = {"model": "net", "device": "board", "variant": "fp32", "options": rig.options}
    step = CellsStep.of(cells=[spec], models=[rig.model], billed=True)
    (cell,) = run_step(step, store, rig.device()).cells
    assert store.get(cell.invocation_id, Invocation).reused is None


def test_a_model_with_random_operators_keeps_nothing(store, tmp_path):
    nodes = [
        helper.make_node("RandomUniformLike", ["x"], ["noise"], low=0.0, high=1e-12),
        helper.make_node("Add", ["x", "noise"], ["y"]),
    ]
    ends = ([models.tensor(name, ["N", versions.SAMPLES])] for name in "xy")
    data = versions.validation(tmp_path / "val.npz", labelled=False)
    (cell,) = night(
        store, models.save(tmp_path / "net.onnx", nodes, *ends, {}), validation=data, **QUICK
    ).cells
    assert "device_outputs" not in store.get(cell.invocation_id, Invocation).files


def test_layers_are_timed_again_only_when_the_latency_or_a_setting_moved(store, cnn, monkeypatch):
    def profile(**options):
        (cell,) = night(store, cnn, **QUICK | {"layers": True} | options).cells
        return store.get(cell.profile_id, Profile)

    monkeypatch.setattr(drift, "MIN_MOVE_MS", 1000)  # beyond any noise
    first, unchanged = profile(), profile()
    assert first.slowest_layers
    assert (unchanged.slowest_layers, unchanged.layers_profile_id) == (None, first.id)
    assert profile(threads=2).slowest_layers
    monkeypatch.setattr(layer_pass.LayerPass, "usual_ms", (1000, 2000))
    moved = profile()
    assert moved.slowest_layers
    assert moved.layers_profile_id is None


def test_an_unchanged_model_is_timed_briefly_unless_it_moved_or_a_limit_needs_more(rig, monkeypatch):
    runtime = rig.folder / "onnxruntime.py"
    runtime.write_text(
        runtime.read_text().replace("    outputs = real", "    time.sleep(0.003)\n    outputs = real")
    )

    def runs(**options):
        rig.night(runs=None, layers=True, **options)
        return rig.store.get(rig.cell.profile_id, Profile).runs

    monkeypatch.setattr(drift, "MIN_MOVE_MS", 1000)  # beyond any noise
    assert runs() > 150
    assert 34 <= runs() <= 100
    assert runs(budget={"size_mb": 1, "accuracy": 0.5}) <= 100
    assert runs(budget={"latency_ms": 1000}) > 150
    assert runs(min_runs=120) == 120
    monkeypatch.setattr(layer_pass.LayerPass, "usual_ms", (1000, 2000))
    assert runs() > 150
