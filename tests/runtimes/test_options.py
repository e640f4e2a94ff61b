"""Every option is honoured or refused. A new option fails here until it has its value."""

import os

import numpy as np
import pytest
from PIL import Image

from airflow_edge_provider.accuracy import compare as accuracy
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.devices.blocking import BlockingDevice
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.options import applies_to
from airflow_edge_provider.steps.measure.profile import MeasureOptions, ProfileStep
from airflow_edge_provider.steps.quantize import trials
from airflow_edge_provider.steps.tensorrt.step import TensorrtStep
from airflow_edge_provider.steps.tflite.step import TfliteStep
from tests.standins import trtexec
from tests.standins import trtexec_models as models
from tests.standins.device_farm import device_farm  # noqa: F401
from tests.standins.tflite_models import WIDTH, write_tflite
from tests.steps.genai.conftest import tiny  # noqa: F401
from tests.steps.tensorrt.conftest import RANGE, jetson  # noqa: F401

LIMITS = {"min_agreement": 0.5, "min_cosine": 0.8, "max_relative_error": 0.7, "max_accuracy_drop": 0.3}
LIMITS |= {"metric": lambda outputs, labels: 1.0, "model_task": "classification", "decode": None}
FOR_IMAGES_AND_TEXT = {
    "max_samples",
    "preprocess",
    "labels",
    "classes",
    "text_column",
    "text_pair_column",
    "label_column",
}


@pytest.fixture
def board(jetson):  # noqa: F811
    return jetson


def job_of(step, store, device, folder):
    """All that the device would be sent."""
    plan = step.plan(Workspace(store, folder), device)
    return [item.args for item in plan.items], [blob.sha256 for blob in plan.files]


@pytest.mark.parametrize("place", ["onnxruntime", "tensorrt", "litert", "phone", "genai"])
def test_a_run_option_changes_the_job_or_is_refused_by_name(place, board, store, tmp_path, request):
    runtime, device = place, open_device("local")
    model, name, shape = board.model, "image", [3, *models.SAMPLE]
    if place == "tensorrt":
        model = board.compile()
    elif place == "genai":
        model = request.getfixturevalue("tiny").int4
    elif place != "onnxruntime":
        model, name, shape = write_tflite(tmp_path / "m.tflite", dynamic=True), "pixels:0", [3, WIDTH]
    if place == "phone":
        arn = request.getfixturevalue("device_farm").project_arn
        runtime, device = "litert", open_device({"phone": "Samsung Galaxy S24", "project_arn": arn})
    np.savez(tmp_path / "data.npz", **{name: np.full(shape, 0.5, np.float32)})
    (tmp_path / "ops.so").write_bytes(b"\x7fELF")
    values = {
        "runtime": "litert" if runtime == "onnxruntime" else "onnxruntime",
        "target": "npu",
        "target_options": {"use_xnnpack": False},
        "threads": 77,
        "cores": str(min(os.sched_getaffinity(0))),
        "shapes": {name: shape},
        "batch_axes": {name: None},
        "custom_ops": [tmp_path / "ops.so"],
        "streams": 2,
        "tensorrt_version": "8.6",
        "prompt_tokens": 7,
        "new_tokens": 7,
        "inputs": request.getfixturevalue("tiny").text if place == "genai" else tmp_path / "data.npz",
        "runs": 7,
        "min_runs": 7,
        "energy": False,
        "processes": 7,
        "layers": False,
        "threshold": 0.3,
        "compare_budget_s": 7,
        "settle_s": 7,
    }
    assert values.keys() == MeasureOptions.model_fields.keys() - FOR_IMAGES_AND_TEXT
    refused = set()
    with BlockingDevice(device) as view:
        for option, value in values.items():
            usual = {"model": model, "inputs": values["inputs"] if option == "batch_axes" else None}
            before = job_of(ProfileStep.of(**usual), store, view, tmp_path)
            try:
                after = job_of(ProfileStep.of(**usual | {option: value}), store, view, tmp_path)
            except InputError as error:
                assert option.removesuffix("_options") in str(error), option
                refused |= {option} if "does not apply" in error.cause else set()
            else:
                assert after != before, option
    assert refused == {name for name in values if not applies_to(MeasureOptions.model_fields[name], runtime)}


@pytest.fixture
def gates(monkeypatch):
    """The limits of each accuracy check so far."""
    seen, compare = [], accuracy.check_outputs

    def watched(reference, candidate, gate, **options):
        seen.append({name: getattr(gate, name) for name in AccuracyOptions.model_fields})
        return compare(reference, candidate, gate, **options)

    for module in (accuracy, trials):
        monkeypatch.setattr(module, "check_outputs", watched)
    return seen


def test_every_option_of_compile_tensorrt_has_its_effect(board, gates, monkeypatch):
    old = trtexec.install(board.folder / "old", "8.6.2")
    monkeypatch.setenv("PATH", str(old.path.parent), prepend=":")
    (plugin := board.folder / "fancy.so").write_text("Fancy")
    options = {
        "model": board.model,
        "precision": "int8",
        "calibration_cache": models.calibration_cache(board.folder / "scales.cache", board.model),
        "validation": models.images(board.folder / "five.npz", 5),
        "shapes": RANGE,
        "batch_axes": {"scores": None},
        "workspace_mb": 77,
        "dla_core": 1,
        "plugins": [plugin],
        "tensorrt_version": "10.3",
        "trtexec_args": ["--noTF32"],
        **LIMITS,
    }
    assert {*options, *FOR_IMAGES_AND_TEXT, "calibration", "gpu_fallback"} == TensorrtStep.model_fields.keys()
    engine = board.compile(**options)
    (build,) = board.builds
    wanted = ["--int8", "--calib=", "--maxShapes=image:8x", "--memPoolSize=workspace:77", "--useDLACore=1"]
    for start in (*wanted, "--staticPlugins=", "--noTF32"):
        assert any(flag.startswith(start) for flag in build), start
    assert (old.calls("--onnx"), gates, engine.accuracy.samples) == ([], [LIMITS], 5)
    assert engine.details["batch_axes"]["scores"] is None

    with BlockingDevice(open_device("local")) as view:
        step = TensorrtStep.of(**options | {"gpu_fallback": False})
        (args,), _ = job_of(step, board.store, view, board.folder)
    assert "--allowGPUFallback" in build and "--allowGPUFallback" not in args["flags"]
    others = {"calibration": board.data, "validation": None}
    assert board.compile(**options | others).accuracy.samples == 16


def test_every_option_of_compile_tflite_has_its_effect(board, gates):
    options = {
        "model": board.model,
        "precision": "int8",
        "calibration": board.data,
        "validation": models.images(board.folder / "six.npz", 6),
        "shapes": {"image": [2, *models.SAMPLE]},
        "batch_axes": {"image": 0, "scores": 0},
        **LIMITS,
    }
    assert {
        *options,
        *FOR_IMAGES_AND_TEXT,
        "python",
        "target",
        "time_budget_s",
    } == TfliteStep.model_fields.keys()
    artifact = board.run(TfliteStep.of(**options))
    assert (artifact.precision, artifact.input_specs[0].shape[0], artifact.accuracy.samples) == ("int8", 2, 6)
    assert gates and all(gate == LIMITS for gate in gates)  # one check for each recipe that was tried
    for option, value in {"python": "/no/python", "calibration": "/no/data", "batch_axes": {"no": 0}}.items():
        with pytest.raises(InputError, match=r"/no/|names 'no'"):
            board.run(TfliteStep.of(**options | {option: value}))


@pytest.mark.parametrize("step", [TensorrtStep, TfliteStep])
def test_a_compile_step_reads_pictures_as_its_options_say(step, board):
    for index in range(8):
        path = board.folder / "photos" / ("cat", "dog")[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 9), (30 * index, 200, 250 - 30 * index)).save(path)
    usual = {"model": board.model, "precision": "fp32", "validation": board.folder / "photos"}
    usual |= {"shapes": {"image": [1, *models.SAMPLE]}, "preprocess": "imagenet"}
    usual |= {"classes": ["ant", "bee", "cat", "dog"]}
    assert board.run(step.of(**usual)).accuracy.score is not None
    assert board.run(step.of(**usual | {"labels": "none"})).accuracy.score is None
    for option, value in {"preprocess": None, "classes": None, "decode": "yolo"}.items():
        with pytest.raises(InputError, match=option):
            board.run(step.of(**usual | {option: value}))
