"""Files that other tools quantized or converted, judged against their float source."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

from airflow_edge_provider.errors import InputError, RejectedError
from airflow_edge_provider.night.get.step import GetStep
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.ready import ReadyStep
from tests.standins.tflite_models import write_converted
from tests.support import models
from tests.support.cells import QUICK, kinds, night, run_step

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(5, 3, 4, 4)).astype("f")
WEIGHTS -= WEIGHTS.mean((1, 2, 3), keepdims=True)
IMAGES = RANDOM.random((200, 3, 4, 4), "f")
LOGITS = IMAGES.reshape(200, -1) @ WEIGHTS.reshape(5, -1).T
STEP = 1 / 255
CLOCK_ONLY_WARNS = dict.fromkeys(("slower", "slower_tail", "not_compared", "more_memory"), "warning")


@pytest.fixture
def source(store, tmp_path):
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["logits"])],
        "net",
        [helper.make_tensor_value_info("x", 1, ["batch", 3, 4, 4])],
        [helper.make_tensor_value_info("logits", 1, ["batch", 5])],
        [numpy_helper.from_array(WEIGHTS.reshape(5, -1).T.copy(), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"task": "classification"})
    onnx.save(model, tmp_path / "net.onnx")
    return run_step(ExportStep.of(model=tmp_path / "net.onnx"), store)


@pytest.fixture
def ready_night(store, source, tmp_path):
    """The data has the source's name and layout."""
    np.savez(tmp_path / "val.npz", x=IMAGES)

    def run(weights=WEIGHTS, step=STEP, model=source, validation=tmp_path / "val.npz", **options):
        file = write_converted(tmp_path / "theirs.tflite", weights, step)
        ready = run_step(ReadyStep.of(model=model, source=file), store)
        options |= {"validation": validation} if validation else {}
        return night(store, ready, variant="theirs", **QUICK, **options)

    return run


def test_a_sound_file_is_best_and_is_shipped_and_a_ruined_one_then_fails(store, ready_night, tmp_path):
    (cell,) = ready_night(shapes={"x": [1, 3, 4, 4]}).cells
    assert (cell.precision, cell.verified, cell.best, cell.pinned, kinds(cell)) == (
        "int8",
        True,
        True,
        True,
        [],
    )
    run_step(GetStep.of(best="net/board", output_dir=str(tmp_path / "out")), store)
    assert (tmp_path / "out/model.tflite").read_bytes() == (tmp_path / "theirs.tflite").read_bytes()
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["verified"], manifest["input_specs"][0]["dtype"]) == (True, "int8")

    second = ready_night(np.roll(WEIGHTS, 1, 0))
    assert (second.status, kinds(second.cells[0], "error")) == ("failed", ["rejected"])


def test_what_a_narrow_input_range_clips_counts_against_the_file(ready_night):
    assert ready_night(step=STEP / 4).cells[0].status == "rejected"


def test_without_data_or_a_float_source_it_is_unverified(store, ready_night, tmp_path):
    quantized = run_step(ExportStep.of(model=write_converted(tmp_path / "q.tflite", WEIGHTS, STEP)), store)
    np.save(tmp_path / "nhwc.npy", IMAGES.transpose(0, 2, 3, 1))
    for options in ({"validation": None}, {"model": quantized, "validation": tmp_path / "nhwc.npy"}):
        (cell,) = ready_night(name=str(len(options)), **options).cells
        assert (cell.verified, cell.best, kinds(cell)) == (False, False, ["unverified"])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_arrays_and_outputs_are_the_numbers_that_they_stand_for(store, tmp_path, dtype):
    images = IMAGES.transpose(0, 2, 3, 1)
    np.save(tmp_path / "x.npy", images if dtype == "float32" else np.rint(images * 255 - 128).astype(dtype))
    model = write_converted(tmp_path / "q.tflite", WEIGHTS, STEP)
    reference = write_converted(tmp_path / "f.tflite", WEIGHTS)
    result = run_step(
        InvokeStep.of(model=model, reference=reference, inputs=tmp_path / "x.npy", model_task="values"), store
    )
    assert result.accuracy.verified
    np.testing.assert_allclose(np.load(result.uri)["Identity"], LOGITS, atol=0.15)


def test_each_side_gets_photos_in_its_own_layout(store, source, tmp_path):
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(IMAGES[:20]):
        Image.fromarray(np.uint8(image.transpose(1, 2, 0) * 255)).save(tmp_path / f"photos/{number}.png")
    options = {"model": source, "inputs": tmp_path / "photos", "preprocess": {"scale": STEP}}
    same = write_converted(tmp_path / "same.tflite", WEIGHTS)
    assert run_step(InvokeStep.of(reference=same, **options), store).accuracy.max_diff < 1e-5
    with pytest.raises(RejectedError):
        run_step(InvokeStep.of(reference=write_converted(tmp_path / "b.tflite", -WEIGHTS), **options), store)


def test_a_file_of_another_precision_than_stated_is_refused(store, source, tmp_path):
    file = write_converted(tmp_path / "f.tflite", WEIGHTS)
    with pytest.raises(InputError, match="is fp32, not int8"):
        run_step(ReadyStep.of(model=source, source=file, precision="int8"), store)


def test_an_edge_tpu_file_is_told_its_delegate(store, tmp_path):
    file = write_converted(tmp_path / "coral.tflite", WEIGHTS, STEP, b"edgetpu-custom-op")
    with pytest.raises(InputError, match="Edge TPU") as caught:
        run_step(InvokeStep.of(model=file), store)
    assert "libedgetpu" in caught.value.remedy
    with pytest.raises(InputError, match="runs only on an Edge TPU"):
        run_step(ExportStep.of(model=file), store)


def detector(path, scale=1, shift=0, corners=False, nan=False):
    """A box and two class scores for each cell of an 8 by 8 grid, on images of 64 by 32 pixels."""
    x, y = (side.ravel() for side in np.meshgrid(np.arange(4, 64, 8), np.arange(2, 32, 4)))
    boxes = np.float32([x + shift, y, [8] * 64, [4] * 64]) / np.float32(scale).reshape(-1, 1)
    scores = np.full((2, 64), 0.01, "f")
    scores[0, [3, 20, 41]], scores[1, [9, 30, 60]], scores[1, 0] = 0.9, 0.8, np.nan if nan else 0.01
    table = np.vstack([boxes, scores])
    if corners:  # after NMS
        edges = [boxes[:2] - boxes[2:] / 2, boxes[:2] + boxes[2:] / 2]
        table = np.vstack([*edges, scores.max(0), scores.argmax(0)]).T[np.argsort(-scores.max(0))[:8]]
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], keepdims=0),
        helper.make_node("Mul", ["mean", "zero"], ["nothing"]),
        helper.make_node("Add", ["table", "nothing"], [path.stem]),
    ]
    ends = [models.tensor("x", [1, 3, 32, 64])], [models.tensor(path.stem, [1, *table.shape])]
    weights = {"table": np.float32(table[None]), "zero": np.zeros((), "f")}
    return models.save(path, nodes, *ends, weights, task="detect")


FRACTIONS = {"scale": [64, 32, 64, 32]}


@pytest.fixture
def ready_detector(store, tmp_path):
    source = run_step(ExportStep.of(model=detector(tmp_path / "net.onnx")), store)
    np.savez(tmp_path / "val.npz", x=RANDOM.random((2, 3, 32, 64), "f"))
    return lambda **head: run_step(
        ReadyStep.of(model=source, source=detector(tmp_path / "theirs.onnx", **head)), store
    )


def test_a_detector_keeps_its_own_head_and_so_does_its_baseline(store, ready_detector, tmp_path):
    options = {"validation": tmp_path / "val.npz", "severity": CLOCK_ONLY_WARNS, **QUICK}
    (first,) = night(store, ready_detector(**FRACTIONS), variant="theirs", **options).cells
    assert (first.verified, first.best, first.agreement, first.cosine) == (True, True, 1, None)
    assert any("units fractions for pixels" in found.detail for found in first.findings)
    (second,) = night(store, ready_detector(corners=True), variant="theirs", **options).cells
    assert (second.verified, second.agreement, second.baseline_agreement) == (True, 1, 1)
    assert second.accuracy_evidence.kind == "compared"


@pytest.mark.parametrize(
    ("head", "options", "error", "message"),
    [
        ({"shift": 4, **FRACTIONS}, {}, RejectedError, "F1"),
        ({"shift": 4, "corners": True}, {}, RejectedError, "F1"),
        ({"scale": 2}, {}, RejectedError, "F1"),
        ({"nan": True, **FRACTIONS}, {}, RejectedError, "NaN"),
        (FRACTIONS, {"min_cosine": 0.9}, InputError, "cannot compare them"),
    ],
)
def test_its_own_head_excuses_no_damage(store, ready_detector, tmp_path, head, options, error, message):
    ready = ready_detector(**head)
    step = InvokeStep.of(model=ready, reference=ready.parents[0], inputs=tmp_path / "val.npz", **options)
    with pytest.raises(error, match=message):
        run_step(step, store)
