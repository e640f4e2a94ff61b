import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import open_session
from airflow_edge_provider.errors import InputError, RejectedError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from tests.support import models
from tests.support.arm import arm_python
from tests.support.environments import environment
from tests.support.mobile_blocks import mobile_block
from tests.support.quantize_models import chain, convolutions, matmul, normal, pointwise, rows, run

OVERFLOWING_KERNELS = """
import onnx, onnxruntime

class Session(onnxruntime.InferenceSession):
    def __init__(self, model, *more, **options):
        super().__init__(model, *more, **options)
        nodes = onnx.load(model).graph.node if isinstance(model, str) else []
        self.gain = 0.5 if any("Quantize" in node.op_type for node in nodes) else 1

    def run(self, *arguments):
        return [output * self.gain for output in super().run(*arguments)]

onnxruntime.InferenceSession = Session
"""


def held_files(board):
    return {path: path.stat().st_ino for path in (board.work_dir / "files").rglob("*") if path.is_file()}


def test_the_device_builds_it_once_and_keeps_it(run_step, board, images, tmp_path):
    model = models.cnn(tmp_path / "m.onnx", external=True)
    step = QuantizeStep.of(model=model, calibration=images, recipe="static")
    first = run_step(step, board)
    sample = np.load(images)["image"][:1]
    assert run(first.uri, image=sample) == pytest.approx(run(model, image=sample), abs=0.5)
    assert (first.precision, first.verified, first.details["int8_layers"]) == ("int8", True, 3)
    assert first.device.name != "local"
    held = held_files(board)
    assert any(first.sha256 in str(path) for path in held)

    (board.work_dir / "files").rename(tmp_path / "taken")
    second = run_step(step, board)
    assert (second.cached, second.sha256, held_files(board), board.jobs()) == (True, first.sha256, {}, [])


def test_the_device_applies_the_winner_of_the_workers_search(run_step, board, tmp_path):
    step = QuantizeStep.of(
        model=chain(tmp_path / "m.onnx", fragile=[2]), calibration=rows(tmp_path / "rows.npz")
    )
    remote, local = run_step(step, board), run_step(step)
    assert "layer2" in remote.details["recipe"]["float_layers"]
    assert (remote.details["recipe"], remote.cached, local.cached) == (local.details["recipe"], False, True)


def test_a_metric_is_asked_again_on_the_device(run_step, board, tmp_path):
    scores = iter([1, 1, 1, 0.99])
    options = {
        "calibration": rows(tmp_path / "rows.npz"),
        "recipe": "dynamic",
        "metric": lambda *_: next(scores),
    }
    step = QuantizeStep.of(model=chain(tmp_path / "m.onnx"), **options)
    first, second = run_step(step, board), run_step(step, board)
    assert (second.cached, second.sha256, second.accuracy.score) == (True, first.sha256, 0.99)


def test_a_model_that_is_wrong_only_on_the_device_is_rejected(run_step, sshd, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OVERFLOWING_KERNELS)
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    step = QuantizeStep.of(model=chain(tmp_path / "m.onnx"), calibration=rows(tmp_path / "rows.npz"))
    assert run_step(step).accuracy.passed
    with pytest.raises(RejectedError, match=r"on .*127\.0\.0\.1.*relative error 0\.(5|49)"):
        run_step(step, sshd.device(tmp_path / "board", python=python))


def haswell_python(tmp_path):
    """ONNX Runtime's real kernels for x86 without VNNI, under emulation."""
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\nPYTHONEXECUTABLE="{python}" PYTHONPATH="{Path(np.__file__).parents[1]}" '
        f'exec qemu-x86_64 -cpu Haswell "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    return python


RUN_EACH = """
import sys, numpy as np, onnxruntime
for model in sys.argv[2:]:
    np.save(model + ".npy", onnxruntime.InferenceSession(model).run(None, dict(np.load(sys.argv[1])))[0])
"""


@pytest.mark.system
@pytest.mark.parametrize("device", ["arm", "haswell", "old runtime"])
def test_gates_and_padded_channels_give_the_same_on_other_kernels(run_step, tmp_path, device):
    feed, built = {"image": normal(0, 16, 3, 12, 12)}, []
    np.savez(data := tmp_path / "images.npz", **feed)
    for activation in ("hard_swish", "silu", "gelu_halved_last"):
        model = mobile_block(tmp_path / f"{activation}.onnx", activation, "hard_sigmoid", width=24, loud=3)
        artifact = run_step(
            QuantizeStep.of(model=model, calibration=data, recipe="static", model_task="values")
        )
        built.append(shutil.copy(artifact.uri, tmp_path / f"{activation}-int8.onnx"))
    python = {
        "arm": arm_python,
        "haswell": lambda: haswell_python(tmp_path),
        "old runtime": lambda: environment("3.8", "onnxruntime==1.16.3", "onnx"),
    }[device]()
    subprocess.run([python, "-c", RUN_EACH, data, *built], check=True)
    for model in built:
        [here], there = open_session(model).run(None, feed), np.load(f"{model}.npy")
        assert np.linalg.norm(there - here) < 0.005 * np.linalg.norm(here)


@pytest.mark.system
def test_8_bit_weights_overflow_without_vnni_and_are_rejected_there(run_step, sshd, tmp_path):
    board = sshd.device(tmp_path / "board", python=haswell_python(tmp_path))
    model = matmul(tmp_path / "m.onnx", np.ones((64, 32), np.float32))
    np.savez(tmp_path / "ones.npz", x=np.ones((1, 64), np.float32))
    options = {"model": model, "validation": tmp_path / "ones.npz", "recipe": "dynamic"}

    def invoke(**more):
        built = run_step(QuantizeStep.of(**options, **more, max_relative_error=9))
        return run_step(InvokeStep.of(model=built, inputs=options["validation"], reference=model), board)

    assert np.load(invoke().uri)["y"] == pytest.approx(64)
    with pytest.raises(RejectedError, match=r"relative error 0\.494"):  # 32.38 for 64
        invoke(reduce_range=False)


@pytest.mark.system
class TestOldDevice:
    @pytest.mark.parametrize("recipe", ["static", "dynamic", "tensorrt"])
    def test_python_38_with_onnxruntime_116_quantizes(self, run_step, sshd, cnn, images, tmp_path, recipe):
        board = sshd.device(tmp_path / "board", python=environment("3.8", "onnxruntime==1.16.3", "onnx"))
        options = {"calibration": images, "recipe": recipe, "calibration_method": "mse", "min_agreement": 0.8}
        artifact = run_step(QuantizeStep.of(model=cnn, **options), board)
        assert artifact.device.runtimes["onnxruntime"].version == "1.16.3"
        assert (artifact.precision, artifact.verified) == ("int8", True)

    @pytest.mark.parametrize("version", ["1.16.3", "1.17.3", "1.18.1"])
    def test_an_old_runtime_quantizes_beside_a_current_onnx(
        self, run_step, sshd, cnn, images, tmp_path, version
    ):
        python = environment("3.11", f"onnxruntime=={version}", "onnx", "numpy<2")
        board = sshd.device(tmp_path / "board", python=python)
        for recipe in ("static", "dynamic"):
            artifact = run_step(QuantizeStep.of(model=cnn, calibration=images, recipe=recipe), board)
            assert (artifact.precision, artifact.verified) == ("int8", True)
        assert artifact.device.runtimes["onnxruntime"].version == version

    def test_it_folds_and_keeps_a_dead_channels_bias(self, run_step, sshd, tmp_path):
        board = sshd.device(tmp_path / "board", python=environment("3.8", "onnxruntime==1.16.3", "onnx"))
        weight, bias = pointwise(0, 8, 4)
        weight[3], bias[3] = 1e-12, 3
        model = convolutions(
            tmp_path / "m.onnx", (weight, bias), pointwise(2, 8, 8), batch_norm=True, opset=11
        )
        np.savez(tmp_path / "images.npz", image=normal(0, 16, 4, 8, 8))
        step = QuantizeStep.of(model=model, calibration=tmp_path / "images.npz", recipe="static")
        assert run_step(step, board).accuracy.relative_error < 0.05

    def test_without_onnx_it_cannot_quantize_but_runs_the_workers_model(
        self, run_step, sshd, cnn, images, tmp_path
    ):
        board = sshd.device(tmp_path / "board", python=environment("3.8", "onnxruntime==1.16.3"))
        step = QuantizeStep.of(model=cnn, calibration=images, recipe="static", exclude_nodes=["conv1"])
        with pytest.raises(InputError, match="pip install onnx"):
            run_step(step, board)
        assert run_step(
            InvokeStep.of(model=run_step(step), inputs=images, reference=cnn), board
        ).accuracy.passed
