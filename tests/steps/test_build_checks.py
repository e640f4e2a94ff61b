"""What export, optimize and quantize do with unusual models, and what they say when a check fails."""

import os
import sys
import time

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from airflow_edge_provider.accuracy import parts
from airflow_edge_provider.agent.drivers.onnxruntime import optimize as ort_optimize
from airflow_edge_provider.errors import InputError, JobError, RejectedError
from airflow_edge_provider.steps.export.step import ExportStep
from airflow_edge_provider.steps.optimize import OptimizeStep
from airflow_edge_provider.steps.quantize import step as quantize
from airflow_edge_provider.steps.quantize import trials
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support.environments import environment
from tests.support.models import cnn, save, tensor
from tests.support.quantize_models import chain, matmul, normal, rows

node = helper.make_node


@pytest.fixture
def data(tmp_path):
    return rows(tmp_path / "rows.npz")


def with_domain(path, domain, *functions):
    model = onnx.load(path)
    model.opset_import.add(domain=domain, version=1)
    model.functions.extend(functions)
    onnx.save(model, path)
    return path


def joined_head(path):
    """Large boxes and small scores in one output. The scores' layer meets one huge channel."""
    gain, fragile = np.float32([1000] + [1] * 31), normal(1, 32, 3, scale=0.2)
    fragile[0] /= 1000
    nodes = [
        node("MatMul", ["x", "w"], ["boxes"], "box_layer"),
        node("Mul", ["x", "gain"], ["loud"]),
        node("MatMul", ["loud", "v"], ["scores"], "score_layer"),
        node("Concat", ["boxes", "scores"], ["features"], axis=1),
    ]
    weights = {"w": normal(0, 32, 4, scale=50), "v": fragile, "gain": gain}
    return save(path, nodes, [tensor("x", ["N", 32])], [tensor("features", ["N", 7])], weights)


def test_the_search_keeps_in_float_the_layer_that_ruins_a_small_part(run_step, data, tmp_path):
    model = joined_head(tmp_path / "m.onnx")
    with pytest.raises(RejectedError, match=r"its part \[:, 4:7\]"):
        run_step(QuantizeStep.of(model=model, calibration=data, recipe="static"))
    artifact = run_step(QuantizeStep.of(model=model, calibration=data, tune_dense=False))
    assert artifact.details["recipe"]["float_layers"] == ["score_layer"]


@pytest.mark.parametrize("remote", [False, True])
def test_what_another_gate_passed_does_not_come_from_the_cache(
    run_step, request, data, tmp_path, monkeypatch, remote
):
    device = request.getfixturevalue("board") if remote else "local"
    sound, ruined = (
        QuantizeStep.of(model=build(tmp_path / f"{build.__name__}.onnx"), calibration=data, recipe="static")
        for build in (chain, joined_head)
    )
    with monkeypatch.context() as older:
        older.setattr(quantize, "GATE_VERSION", None)
        older.setattr(parts.Parts, "worst", lambda *_, **__: None)
        first, _ = run_step(sound, device), run_step(ruined, device)
    with pytest.raises(RejectedError, match="its part"):
        run_step(ruined, device)
    again = run_step(sound, device)
    assert (again.cached, again.sha256) == (False, first.sha256)
    assert "part_error" in again.accuracy.outputs["embedding"]
    monkeypatch.setattr(trials.Validator, "check", None)
    assert run_step(sound, device).cached


def test_a_detector_with_one_box_more_is_quantized(run_step, tmp_path):
    boxes = np.float32([[10 * index, 0, 10 * index + 8, 8] for index in range(64)])
    nodes = [
        node("MatMul", ["x", "w"], ["flat"]),
        node("Reshape", ["flat", "shape"], ["scores"]),
        node("NonMaxSuppression", ["all", "scores", "most", "iou", "least"], ["kept"]),
        node("Gather", ["kept", "two"], ["index"], axis=1),
        node("Gather", ["table", "index"], ["boxes"]),
    ]
    weights = {"w": normal(5, 32, 64), "all": boxes[None], "table": boxes, "two": np.array(2)}
    weights |= {"shape": np.array([1, 1, 64]), "most": np.array([64]), "iou": np.float32([0.5])}

    def build(least):
        ends = [tensor("x", [1, 32])], [tensor("boxes", ["found", 4])]
        model = save(tmp_path / "m.onnx", nodes, *ends, weights | {"least": np.float32([least])})
        return run_step(QuantizeStep.of(model=model, calibration=rows(tmp_path / "rows.npz")))

    accuracy = build(5).accuracy
    assert (accuracy.samples, 0.95 < accuracy.top1_agreement < 1) == (32, True)
    with pytest.raises(RejectedError, match=r"(?s)nothing to compare.*in which the model finds something"):
        build(500)


@pytest.mark.parametrize("opset", [12, 17])
def test_layers_in_local_functions_are_quantized(run_step, data, tmp_path, opset):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("mine", 1)]
    dense = helper.make_function(
        "mine", "Dense", ["a", "b"], ["c"], [node("MatMul", ["a", "b"], ["c"])], opsets
    )
    twice = [node("Dense", ["a", "b"], ["h"], domain="mine"), node("Dense", ["h", "b"], ["c"], domain="mine")]
    block = helper.make_function("mine", "Block", ["a", "b"], ["c"], twice, opsets)
    ends = [tensor("x", ["N", 32])], [tensor("embedding", ["N", 32])]
    call = node("Block", ["x", "w"], ["embedding"], domain="mine")
    model = save(tmp_path / "m.onnx", [call], *ends, {"w": normal(1, 32, 32)}, opset=opset)
    artifact = run_step(QuantizeStep.of(model=with_domain(model, "mine", dense, block), calibration=data))
    assert (artifact.details["int8_layers"], artifact.verified) == (2, True)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_linked_weights_are_quantized(run_step, images, tmp_path, link):
    cnn(tmp_path / "m.onnx", external=True)
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.onnx.data"):
        link((tmp_path / name).rename(tmp_path / f"blob-{len(name)}"), tmp_path / "snapshot" / name)
    assert run_step(QuantizeStep.of(model=tmp_path / "snapshot/m.onnx", calibration=images)).verified


@pytest.mark.parametrize(("shape", "axes"), [(["time", "batch", 4], {}), ([None, None, 4], {"x": 1, "y": 2})])
def test_calibration_takes_whole_sequences(run_step, tmp_path, shape, axes):
    weights = {"w": normal(0, 1, 32, 4), "r": normal(1, 1, 32, 8, scale=0.3)}
    ends = [tensor("x", shape)], [tensor("y", [shape[0], 1, shape[1], 8])]
    model = save(tmp_path / "m.onnx", [node("LSTM", ["x", "w", "r"], ["y"], hidden_size=8)], *ends, weights)
    np.savez(tmp_path / "x.npz", x=normal(2, 50, 12, 4), stray=np.zeros(3))
    artifact = run_step(QuantizeStep.of(model=model, calibration=tmp_path / "x.npz", batch_axes=axes))
    assert (artifact.accuracy.samples, len(artifact.details["held_out"])) == (6, 6)
    assert "stray" in artifact.warnings[0]
    for step in (OptimizeStep, ExportStep):
        checked = run_step(step.of(model=model, inputs=tmp_path / "x.npz", batch_axes=axes))
        assert "stray" in " ".join(checked.warnings)
        with pytest.raises(InputError, match="batch_axes names 'z'"):
            run_step(step.of(model=model, inputs=tmp_path / "x.npz", batch_axes={"z": 1}))


def test_int8_that_is_larger_than_its_source_is_said(run_step, tmp_path):
    def warnings(width):
        model = matmul(tmp_path / "m.onnx", normal(1, width, width), "embedding")
        data = rows(tmp_path / "rows.npz", width=width)
        return " ".join(run_step(QuantizeStep.of(model=model, calibration=data, recipe="static")).warnings)

    assert "larger than its source" in warnings(4)
    assert "larger than its source" not in warnings(64)


def test_labels_are_refused_before_a_job_starts(run_step, board, tmp_path):
    data = rows(tmp_path / "rows.npz", labels=np.full(64, 99))
    step = QuantizeStep.of(
        model=matmul(tmp_path / "m.onnx", normal(1, 32, 4)), validation=data, recipe="static"
    )
    with pytest.raises(InputError, match="has 4 classes"):
        run_step(step, board)
    assert not list(board.work_dir.rglob("*.npz"))


def test_custom_operators_serve_every_check(run_step, board, data, tmp_path):
    python = environment("{}.{}".format(*sys.version_info), "onnxruntime-extensions==0.15.2")
    libraries = list(
        python.parents[1].glob("lib/*/site-packages/onnxruntime_extensions/_extensions_pydll*.so")
    )
    model = onnx.load(chain(tmp_path / "m.onnx", fragile=[1], layers=3))
    model.graph.node[-1].output[0] = "last"
    model.graph.node.append(node("NegPos", ["last"], ["unused", "embedding"], domain="ai.onnx.contrib"))
    onnx.save(model, tmp_path / "m.onnx")
    options = {"model": with_domain(tmp_path / "m.onnx", "ai.onnx.contrib"), "custom_ops": libraries}

    assert "not checked" in run_step(ExportStep.of(model=options["model"])).warnings[0]
    assert run_step(ExportStep.of(**options)).accuracy.passed
    for level in ("basic", "all"):
        assert run_step(OptimizeStep.of(**options, level=level), board).accuracy.passed
    built = run_step(QuantizeStep.of(**options, calibration=data), board)
    assert "layer1" in built.details["recipe"]["float_layers"]


def test_an_ort_file_passes_through_export_and_is_refused_where_it_would_be_changed(run_step, data, tmp_path):
    options = onnxruntime.SessionOptions()
    model = options.optimized_model_filepath = str(tmp_path / "m.ort")
    onnxruntime.InferenceSession(str(chain(tmp_path / "m.onnx")), options)
    exported = run_step(ExportStep.of(model=model))
    assert (exported.accuracy.passed, exported.size_bytes) == (True, os.path.getsize(model))
    assert run_step(ExportStep.of(model=exported)).sha256 == exported.sha256
    for step in (
        ExportStep.of(model=model, opset=18),
        OptimizeStep.of(model=model),
        QuantizeStep.of(model=model, calibration=data),
    ):
        with pytest.raises(InputError, match=r"\.ort format"):
            run_step(step)


def test_a_source_that_gives_only_nan_is_not_blamed_on_the_optimizer(run_step, tmp_path):
    nodes = [node("Where", ["hide", "low", "x"], ["masked"]), node("Softmax", ["masked"], ["y"])]
    inputs = [tensor("x", ["N", 8]), tensor("hide", ["N", 8], TensorProto.BOOL)]
    model = save(tmp_path / "m.onnx", nodes, inputs, [tensor("y", ["N", 8])], {"low": np.float32(-np.inf)})
    np.savez(tmp_path / "x.npz", x=normal(0, 2, 8), hide=np.ones((2, 8), bool))
    with pytest.raises(RejectedError, match=r"(?s)cannot be checked.*a mask must not hide every value"):
        run_step(OptimizeStep.of(model=model, inputs=tmp_path / "x.npz"))


def test_a_random_operator_is_named(run_step, data, tmp_path):
    nodes = [
        node("MatMul", ["x", "w"], ["mean"]),
        node("RandomNormalLike", ["mean"], ["noise"]),
        node("Add", ["mean", "noise"], ["latent"]),
    ]
    ends = [tensor("x", ["N", 32])], [tensor("latent", ["N", 8])]
    model = save(tmp_path / "m.onnx", nodes, *ends, {"w": normal(1, 32, 8, scale=0.1)})
    with pytest.raises(RejectedError, match="RandomNormalLike draws random values"):
        run_step(QuantizeStep.of(model=model, calibration=data, recipe="static"))


@pytest.mark.timeout(600, method="thread")  # the default method takes the deadline's signal
def test_optimizing_on_the_worker_keeps_its_deadline(run_step, tmp_path, monkeypatch):
    monkeypatch.setattr(ort_optimize, "save_optimized", lambda *_: time.sleep(30))
    with pytest.raises(JobError, match=r"deadline of 0\.5 s"):
        run_step(OptimizeStep.of(model=chain(tmp_path / "m.onnx")), timeout_s=0.5)
