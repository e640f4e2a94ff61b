import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from airflow_edge_provider.agent.drivers.onnxruntime import optimize as ort_optimize
from airflow_edge_provider.errors import InputError, RejectedError
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.optimize import OptimizeStep
from tests.support import models
from tests.support.models import save, tensor


def operators(artifact):
    return [node.op_type for node in onnx.load(artifact.uri, load_external_data=False).graph.node]


@pytest.fixture
def wasteful(tmp_path):
    nodes = [
        helper.make_node("Add", ["half", "half"], ["w"]),
        helper.make_node("Conv", ["x", "w"], ["conv"]),
        helper.make_node("BatchNormalization", ["conv", "one", "one", "one", "one"], ["normal"]),
        helper.make_node("Identity", ["normal"], ["same"]),
        helper.make_node("Relu", ["same"], ["y"]),
        helper.make_node("Neg", ["conv"], ["dead"]),
    ]
    half = np.random.default_rng(0).normal(size=(16, 16, 1, 1)).astype(np.float32)
    shape, weights = ["N", 16, 4, 4], {"half": half, "one": np.ones(16, np.float32)}
    return save(tmp_path / "m.onnx", nodes, [tensor("x", shape)], [tensor("y", shape)], weights)


def test_basic_folds_fuses_and_prunes_into_standard_onnx(run_step, wasteful):
    artifact = run_step(OptimizeStep.of(model=wasteful))
    assert operators(artifact) == ["Conv", "Relu"]
    assert (artifact.details["nodes_before"], artifact.details["nodes_after"]) == (6, 2)
    model = onnx.load(artifact.uri)
    assert [each.domain for each in model.opset_import] == [""] and model.ir_version == 8
    assert artifact.accuracy.passed and not artifact.accuracy.verified
    # Only an unoptimized reference can differ from the folded graph at all.
    assert 0 < artifact.accuracy.max_diff < 1e-4
    again = run_step(OptimizeStep.of(model=artifact.parents[0], **artifact.build["options"]))
    assert again.cached and again.sha256 == artifact.sha256


def test_extended_holds_nothing_tied_to_a_cpu_and_needs_no_device(run_step, wasteful, sshd, tmp_path):
    board = sshd.device(tmp_path / "board")
    artifact = run_step(OptimizeStep.of(model=wasteful, level="extended"), board)
    assert not board.work_dir.exists()
    assert operators(artifact) == ["FusedConv"]
    assert artifact.device is None and "tied_to" not in artifact.details


@pytest.mark.parametrize("level", ["basic", "all"])
def test_dead_nodes_go_but_what_only_a_branch_reads_stays(run_step, tmp_path, level):
    make = helper.make_node
    branches = {
        f"{side}_branch": helper.make_graph(
            [make("Cos", ["dead"], [f"{side}_unused"]), make(operator, ["outer"], [side])],
            side,
            [],
            [tensor(side, [4])],
        )
        for side, operator in (("then", "Relu"), ("else", "Abs"))
    }
    nodes = [
        make("Sin", ["x"], ["outer"]),
        make("Mul", ["x", "w"], ["dead"]),
        make("If", ["flag"], ["y"], **branches),
    ]
    inputs = [tensor("x", [4]), tensor("flag", [], TensorProto.BOOL)]
    model = save(tmp_path / "m.onnx", nodes, inputs, [tensor("y", [4])], {"w": np.ones(4, np.float32)})
    artifact = run_step(OptimizeStep.of(model=model, level=level))
    assert (artifact.details["nodes_before"], artifact.details["nodes_after"]) == (7, 4)
    assert operators(artifact) == ["Sin", "If"]
    assert not onnx.load(artifact.uri).graph.initializer


def test_the_full_level_runs_on_the_device_and_is_refused_elsewhere(run_step, cnn, images, board):
    artifact = run_step(OptimizeStep.of(model=cnn, level="all", inputs=images), board)
    assert (
        artifact.accuracy.verified and artifact.details["tied_to"]["cpu"] == artifact.device.hardware["cpu"]
    )
    assert run_step(OptimizeStep.of(model=cnn, level="all", inputs=images), board).cached
    outputs = np.load(run_step(InvokeStep.of(model=artifact, inputs=images), board).uri)
    expected = onnxruntime.InferenceSession(cnn).run(None, dict(np.load(images)))[0]
    np.testing.assert_allclose(outputs["logits"], expected, atol=1e-4)

    tied_to = artifact.details["tied_to"] | {"cpu": "Cortex-A76"}
    foreign = artifact.model_copy(update={"details": artifact.details | {"tied_to": tied_to}})
    assert not load_runtime("onnxruntime").fits(foreign, artifact.device)
    with pytest.raises(InputError, match="level all for Cortex-A76"):
        run_step(InvokeStep.of(model=foreign, inputs=images), board)
    with pytest.raises(InputError, match="optimized already"):
        run_step(OptimizeStep.of(model=artifact))


@pytest.mark.parametrize("level", ["basic", "all"])
def test_external_weights_follow_the_graph(run_step, tmp_path, level):
    path = models.cnn(tmp_path / "m.onnx", external=True, channels=16)
    artifact = run_step(OptimizeStep.of(model=path, level=level))
    (tmp_path / "m.onnx.data").unlink()
    assert len(artifact.files["model"].parts) == 2
    assert onnxruntime.InferenceSession(artifact.uri).get_outputs()[0].name == "logits"


def test_an_optimizer_that_changes_the_outputs_is_rejected(run_step, cnn, tmp_path, monkeypatch):
    real, other = ort_optimize.save_optimized, models.cnn(tmp_path / "other.onnx", seed=1)
    monkeypatch.setattr(ort_optimize, "save_optimized", lambda _, *rest: real(str(other), *rest))
    with pytest.raises(RejectedError, match="output 'logits'"):
        run_step(OptimizeStep.of(model=cnn))


def test_float16_is_not_silently_turned_into_float32(run_step, tmp_path):
    x, y = (tensor(name, [1, 4], TensorProto.FLOAT16) for name in "xy")
    path = save(tmp_path / "m.onnx", [helper.make_node("Relu", ["x"], ["y"])], [x], [y])
    with pytest.raises(InputError, match="float16"):
        run_step(OptimizeStep.of(model=path))
