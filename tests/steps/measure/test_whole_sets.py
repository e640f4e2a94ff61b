"""Data sets that travel in chunks, and outputs that are reduced. Chunks are made small here."""

import json
import logging
import os
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from PIL import Image

from airflow_edge_provider.accuracy.common_terms import ModelOutputs
from airflow_edge_provider.agent import chunked
from airflow_edge_provider.agent.task import WorkError
from airflow_edge_provider.data import chunks
from airflow_edge_provider.data.outputs import open_outputs, split_outputs
from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import Journal, Waiting, open_runner
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import DamagedError, JobError, RejectedError
from airflow_edge_provider.jobs import JobStatus
from airflow_edge_provider.night import evidence
from airflow_edge_provider.records import Artifact, Code
from airflow_edge_provider.steps import held_out
from airflow_edge_provider.steps.measure import invoke, reference
from airflow_edge_provider.steps.measure.check import AccuracyCheckStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.store.gc import prune
from tests.standins.tflite_models import write_converted
from tests.support import models
from tests.support.cells import QUICK, kinds, night

SIDE = 16
PHOTO_BYTES = 3 * SIDE * SIDE
RECIPE = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "color": "bgr", "scale": 1 / 255}
node = helper.make_node


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "USUAL_CHUNK_BYTES", 8 * PHOTO_BYTES)
    monkeypatch.setattr(invoke, "_ONE_FILE_BYTES", 0)
    monkeypatch.setattr(reference, "_PART_BATCHES", 3)
    monkeypatch.setattr(invoke, "_BATCH_BYTES", 5 * 4 * PHOTO_BYTES)


def add_photo(folder, number, name=None):
    pixels = np.random.default_rng(number).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    folder.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(folder / (name or f"{number:03}.png"))
    return pixels


@pytest.fixture
def photos(tmp_path):
    for number in range(61):
        add_photo(tmp_path / "photos", number)
    return tmp_path / "photos"


def outputs_of(store, record):
    return np.load(store.files.uri(record.files["outputs"]))


def stored_chunks(store):
    return set(Path(store.location).glob("files/*/*/samples.bin"))


def identity(path, shape, dtype="float32"):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ends = [[models.tensor(name, shape, kind)] for name in "xy"]
    return models.save(path, [node("Identity", ["x"], ["y"])], *ends)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(["N", 3, SIDE, SIDE], "float32"), ([7, SIDE, SIDE, 3], "float16"), ([1, 3, SIDE, SIDE], "uint8")],
)
def test_the_device_makes_the_very_values_of_the_recipe_from_bytes(
    run_step, store, photos, tmp_path, shape, dtype
):
    model = identity(tmp_path / "identity.onnx", shape, dtype)
    record = run_step(InvokeStep.of(model=model, inputs=photos, preprocess=RECIPE))
    expected = np.stack([np.asarray(Image.open(path)) for path in sorted(photos.iterdir())])[..., ::-1]
    if dtype != "uint8":
        mean, std = (np.float32(RECIPE[key]) for key in ("mean", "std"))
        expected = ((expected.astype(np.float32) * np.float32(1 / 255) - mean) / std).astype(dtype)
    expected = expected.transpose(0, 3, 1, 2) if shape[1] == 3 else expected
    assert outputs_of(store, record)["y"].tobytes() == expected.tobytes()
    assert len(stored_chunks(store)) > 3
    assert sum(path.stat().st_size for path in stored_chunks(store)) == 61 * PHOTO_BYTES


def test_an_int8_tflite_file_gets_the_same_values_from_bytes(run_step, store, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(invoke, "_BATCH_BYTES", 1)
    weights = np.random.default_rng(0).standard_normal((5, 3, 4, 4)).astype(np.float32)
    model = write_converted(tmp_path / "net.tflite", weights, input_step=1 / 255)
    step = InvokeStep.of(model=model, inputs=photos, preprocess={"scale": 1 / 255, "std": [1, 2, 3]})
    in_chunks = run_step(step)
    assert sum(path.stat().st_size for path in stored_chunks(store)) == 61 * 4 * 4 * 3
    monkeypatch.setattr(invoke, "_ONE_FILE_BYTES", 2**30)
    assert in_chunks.files["outputs"] == run_step(step).files["outputs"]
    assert len(np.unique(next(iter(outputs_of(store, in_chunks).values())), axis=0)) > 30


def test_arrays_go_in_chunks_too(run_step, store, cnn, images):
    record = run_step(InvokeStep.of(model=cnn, inputs=images, reference=cnn))
    expected = onnxruntime.InferenceSession(cnn).run(None, dict(np.load(images)))[0]
    np.testing.assert_allclose(outputs_of(store, record)["logits"], expected, atol=1e-5)
    assert len(stored_chunks(store)) > 3


def test_a_check_on_some_of_the_photos_runs_those_alone(run_step, store, cnn, photos):
    given = {"model": cnn, "reference": cnn, "inputs": photos, "preprocess": RECIPE}
    whole, some = (run_step(AccuracyCheckStep.of(**given, held_out=chosen)) for chosen in ([], [0, 5, 6, 60]))
    assert np.array_equal(
        outputs_of(store, some)["logits"], outputs_of(store, whole)["logits"][[0, 5, 6, 60]]
    )


def test_one_more_photo_adds_one_chunk_to_the_store_and_the_wire(run_step, store, board, cnn, photos, caplog):
    step = InvokeStep.of(model=cnn, inputs=photos, preprocess=RECIPE)
    run_step(step, board)
    before = stored_chunks(store)
    add_photo(photos, 100, "030b.png")
    caplog.clear()  # Airflow, once imported, logs the first run too
    with caplog.at_level(logging.INFO):
        run_step(step, board)
    assert len(stored_chunks(store) - before) == caplog.text.count("sending samples.bin") == 1


def test_so_does_a_photo_whose_values_would_end_a_chunk(run_step, store, cnn, photos, monkeypatch):
    step = InvokeStep.of(model=cnn, inputs=photos, preprocess=RECIPE)
    run_step(step)
    monkeypatch.setattr(chunks, "_is_end", lambda content: True)
    for number, name in enumerate(["0.png", "030b.png", "030c.png", "last.png"], 100):
        before = stored_chunks(store)
        add_photo(photos, number, name)
        run_step(step)
        assert len(stored_chunks(store) - before) == 1


def busy_after_a_delivery(device):
    """A tiny model can ask for its next chunk before the worker has looked. A real one is still running."""
    send = device.send

    async def still_running(job_id, log_offset, wait_s):
        return JobStatus(state="running", log_offset=log_offset)

    async def deliver(*arguments):
        await send(*arguments)
        device.poll = still_running

    device.send = deliver
    return device


def test_a_deferred_job_gets_its_chunks_in_turns_within_a_small_cache(
    run_step, store, sshd, cnn, photos, tmp_path
):
    step, journal = InvokeStep.of(model=cnn, inputs=photos, preprocess=RECIPE), Journal()
    board, turns, most = sshd.device(tmp_path / "small", cache_gb=1e-6), 0, 0
    while True:  # each turn is another worker, which has only the store and the journal
        device = busy_after_a_delivery(open_device(board.url))
        with open_runner(step, store, device, journal=journal) as runner:
            record = runner.run(defer=True)
        if not isinstance(record, Waiting):
            break
        turns += 1
        most = max(most, len(list(board.work_dir.glob("files/*/samples.bin"))))
    assert turns >= len(stored_chunks(store)) > 3 and most == 1
    assert record.files["outputs"] == run_step(step).files["outputs"]


def test_gc_keeps_the_chunks_of_kept_records_only(run_step, store, cnn, photos):
    step = InvokeStep.of(model=cnn, inputs=photos, preprocess=RECIPE)
    first = run_step(step)
    add_photo(photos, 100, "030b.png")
    index = Path(store.files.uri(run_step(step).files["inputs"]))
    needed = {chunk["sha256"] for chunk in json.loads(index.read_text())["chunks"]}
    next(Path(store.location).rglob(f"{first.id}.json")).unlink()
    for path in Path(store.location).glob("files/*/*/*"):
        os.utime(path, (time.time() - 10 * 86400,) * 2)
    assert len(stored_chunks(store)) == len(needed) + 1

    whole = index.read_bytes()
    index.write_bytes(whole[:100])
    with pytest.raises(DamagedError, match=r"chunks\.json is damaged"):
        prune(store, 90)
    index.write_bytes(whole)
    os.utime(index, (time.time() - 10 * 86400,) * 2)
    prune(store, 90)
    assert {path.parent.name for path in stored_chunks(store)} == needed


def test_a_record_with_one_file_of_inputs_is_known_to_be_on_the_same_data(
    run_step, store, cnn, images, monkeypatch, tmp_path
):
    step = InvokeStep.of(model=cnn, inputs=images, reference=cnn)
    now = run_step(step)
    monkeypatch.setattr(invoke, "_ONE_FILE_BYTES", 2**30)
    same = run_step(step)
    other = run_step(
        InvokeStep.of(model=cnn, inputs=models.images(tmp_path / "b.npz", seed=2), reference=cnn)
    )
    work = Workspace(store, tmp_path)
    run = ModelOutputs(None, 1, step.dataset(work, work.get(now.parents[0], Artifact)), step)
    assert same.files["inputs"] != now.files["inputs"]
    assert [invoke.fed_the_same(work, each, now, lambda: run) for each in (same, other)] == [True, False]


@pytest.mark.parametrize(
    ("room", "reduce_from_bytes", "expected"),
    [(2e9, None, (False, 1e9)), (5e8, None, (True, 1e6)), (2e9, 1e8, (True, 1e6))],
)
def test_outputs_are_reduced_only_past_the_limit_or_the_disk(room, reduce_from_bytes, expected):
    subject = {"batches": 1000, "reduction": {"whole_batches": 0}, "reduce_from_bytes": reduce_from_bytes}
    assert chunked._choose_outputs(subject, 1e6, 1e3, room) == expected
    with pytest.raises(WorkError, match="about 1,000 MB, and the device's disk has room for 500 MB"):
        chunked._choose_outputs(subject | {"reduction": None}, 1e6, 1e3, 5e8)


def test_a_build_checks_a_sample_of_a_large_set_and_says_so(run_step, cnn, photos, images, monkeypatch):
    monkeypatch.setattr(held_out, "BUILD_CHECK_BYTES", 40 * (4 * PHOTO_BYTES + 40))
    given = {"calibration": images, "validation": photos, "preprocess": RECIPE, "min_agreement": 0.5}
    built = run_step(QuantizeStep.of(model=cnn, recipe="static", **given))
    assert built.accuracy.samples == 40
    assert any("checked on 40 of 61 samples" in warning for warning in built.warnings)


@pytest.mark.parametrize("option", ["validation", "inputs"])
def test_a_night_checks_max_samples(store, cnn, images, option):
    (cell,) = night(store, cnn, max_samples=5, **{option: images}, **QUICK).cells
    assert store.find(cell.invocation_id).accuracy.samples == 5


@pytest.fixture
def reducing(monkeypatch):
    monkeypatch.setattr(invoke, "_FEW_OUTPUT_BYTES", 0)
    monkeypatch.setattr(AccuracyCheckStep, "reduce_from_bytes", 1)


def segmenter(path, order=(0, 1, 2), factor=1.0):
    weights = {
        "w": np.eye(3, dtype=np.float32)[list(order), :, None, None] * np.float32(factor),
        "s": np.float32([1, 1, 4, 4]),
    }
    nodes = [node("Conv", ["x", "w"], ["c"]), node("Resize", ["c", "", "s"], ["logits"])]
    ends = models.tensor("x", [1, 3, SIDE, SIDE]), models.tensor("logits", [1, 3, 4 * SIDE, 4 * SIDE])
    return models.save(path, nodes, [ends[0]], [ends[1]], weights)


def test_a_segmenter_keeps_its_classes_and_says_so(reducing, run_step, store, photos, tmp_path):
    model = segmenter(tmp_path / "sound.onnx")
    given = {"reference": model, "inputs": photos, "preprocess": RECIPE, "model_task": "segmentation"}
    whole, reduced = (run_step(kind.of(model=model, **given)) for kind in (InvokeStep, AccuracyCheckStep))
    assert np.array_equal(outputs_of(store, reduced)["logits"], outputs_of(store, whole)["logits"].argmax(1))
    assert reduced.files["outputs"].size_bytes < whole.files["outputs"].size_bytes / 20
    assert reduced.accuracy.agreement == 1
    said = [[w.text for w in each.coded_warnings if w.code == Code.UNPROVEN] for each in (whole, reduced)]
    assert not said[0] and "only each pixel's class was kept" in said[1][0]
    with pytest.raises(RejectedError):
        run_step(AccuracyCheckStep.of(model=segmenter(tmp_path / "swapped.onnx", (1, 0, 2)), **given))
    with pytest.raises(JobError, match="NaN or infinity"):
        run_step(AccuracyCheckStep.of(model=segmenter(tmp_path / "nan.onnx", factor=np.nan), **given))


def test_a_night_compares_with_reduced_outputs_that_it_stored(reducing, store, photos, tmp_path, monkeypatch):
    options = {"validation": photos, "preprocess": RECIPE, "model_task": "segmentation", **QUICK}
    sound, swapped = segmenter(tmp_path / "net.onnx"), segmenter(tmp_path / "swapped.onnx", (1, 0, 2))
    night(store, sound, **options)
    (cell,) = night(store, swapped, **options).cells
    assert "answers_changed" in kinds(cell, "error") and cell.accuracy_evidence == evidence.COMPARED
    assert any("too large to keep whole" in each.detail for each in cell.findings)
    monkeypatch.setattr(AccuracyCheckStep, "reduce_from_bytes", 2**30)
    (cell,) = night(store, sound, **options).cells  # whole outputs, against the reduced ones of its record
    assert cell.accuracy_evidence not in (None, evidence.NO_DATA) and not kinds(cell, "error")


def detector(path, objectness):
    """160,000 anchors on a grid. Twelve hold an object, with a score that depends on the photo."""
    rng, count = np.random.default_rng(0), 400 * 400
    centres = np.stack(np.meshgrid(*[np.linspace(0, SIDE, 400)] * 2)).reshape(2, -1)
    idle = [rng.uniform(0, 5e-4, (1, count)), rng.uniform(0.2, 0.9, (3, count))]
    scores = idle if objectness else [rng.uniform(0, 5e-4, (3, count))]
    base = np.vstack([centres, rng.uniform(1, 3, (2, count)), *scores])
    places = np.zeros((3, *base.shape))
    for colour in range(3):
        places[colour, 4 if objectness else 4 + colour, rng.choice(count, 4)] = rng.uniform(0.01, 0.9, 4)
    weights = {"base": np.float32(base[None]), "places": np.float32(places.reshape(3, -1))}
    nodes = [
        node("ReduceMean", ["x"], ["m"], axes=[2, 3], keepdims=0),
        node("Sigmoid", ["m"], ["level"]),
        node("MatMul", ["level", "places"], ["flat"]),
        node("Reshape", ["flat", "shape"], ["found"]),
        node("Add", ["found", "base"], ["out"]),
    ]
    ends = models.tensor("x", [1, 3, SIDE, SIDE]), models.tensor("out", [1, *base.shape])
    return models.save(path, nodes, [ends[0]], [ends[1]], weights | {"shape": np.int64([1, *base.shape])})


@pytest.mark.parametrize("objectness", [False, True])
def test_a_detector_keeps_every_anchor_that_can_count(reducing, run_step, store, tmp_path, objectness):
    pixels = [add_photo(tmp_path / "photos", number) for number in range(10)]
    model = detector(tmp_path / "yolo.onnx", objectness)
    given = {"inputs": tmp_path / "photos", "preprocess": {"scale": 1 / 256}}
    record = run_step(AccuracyCheckStep.of(model=model, reference=model, **given))
    assert ("with objectness" in record.accuracy.inferred, record.accuracy.agreement) == (objectness, 1)
    *_, last = split_outputs(open_outputs(Path(store.files.uri(record.files["outputs"]))), {"out": 0}, 10)
    feed = {"x": np.float32(pixels[-1].transpose(2, 0, 1)[None] / 256)}
    before, after = onnxruntime.InferenceSession(model).run(None, feed)[0][0], last["out"][0]
    counts = (before[4] * before[5:] if objectness else before[4:]).max(0) > 0.001
    assert counts.sum() == after.any(0).sum() == 12
    np.testing.assert_allclose(after[:, counts], before[:, counts], rtol=1e-5)
