import sys
import venv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from airflow_edge_provider.agent.measure import state
from airflow_edge_provider.errors import InputError, JobError, RejectedError
from tests.steps.export import torch_models
from tests.steps.export.torch_models import Encoder, Function, classifier

MODELS = "tests.steps.export.torch_models"


def run_file(artifact, **feed):
    return onnxruntime.InferenceSession(artifact.uri).run(None, feed)


def shapes_of(specs):
    return {spec.name: spec.shape for spec in specs}


def test_the_file_has_opset_17_and_ir_8_and_equals_the_module(export):
    module = classifier()
    artifact = export(model_factory=lambda: module, shapes={"pixels": [1, 3, 8, 8]})

    model = onnx.load(artifact.uri)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 17)]
    assert (model.ir_version, artifact.details["ir_version"], artifact.details["opset"]) == (8, 8, 17)
    assert shapes_of(artifact.input_specs) == {"pixels": ["batch", 3, 8, 8]}
    assert artifact.details["second_sizes"] == [{"pixels": [2, 3, 8, 8]}]
    assert artifact.accuracy.passed and not artifact.accuracy.verified
    assert model.graph.node[0].name == "/0/Conv"
    pixels = torch.randn(5, 3, 8, 8)
    np.testing.assert_allclose(
        run_file(artifact, pixels=pixels.numpy())[0], module(pixels).detach(), atol=1e-5
    )


def test_a_function_gives_the_same_bytes_every_time_under_any_interpreter(export, tmp_path, capfd):
    # This environment's packages, without its .pth files: PyTorch is there, and this package is not.
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    for entry in Path(torch.__file__).parents[1].iterdir():
        if "airflow" not in entry.name and "pydantic" not in entry.name and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)

    first = export(model=f"{MODELS}:with_example")
    second = export(model=f"{MODELS}:with_example", python=tmp_path / "env/bin/python")

    assert first.sha256 == second.sha256
    assert first.model == "with_example"
    assert capfd.readouterr().out == ""


def test_named_inputs_and_outputs_with_dynamic_axes_are_checked_on_real_samples(export, tmp_path):
    ids = np.random.default_rng(0).integers(0, 50, (5, 6))
    np.savez(tmp_path / "data.npz", attention_mask=np.ones_like(ids), input_ids=ids, labels=np.zeros(5))
    axes = {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "attention_mask")}

    artifact = export(model_factory=Encoder, inputs=tmp_path / "data.npz", dynamic_axes=axes)

    assert shapes_of(artifact.input_specs) == {name: ["batch", "tokens"] for name in axes}
    assert (
        list(artifact.accuracy.outputs)
        == [spec.name for spec in artifact.output_specs]
        == ["logits", "hidden"]
    )
    assert [each["input_ids"] for each in artifact.details["second_sizes"]] == [[2, 6], [1, 7]]
    assert artifact.accuracy.verified and artifact.accuracy.samples == 5 + 2 + 1
    assert artifact.model == "Encoder"


def test_samples_of_different_lengths_make_that_axis_dynamic(export, tmp_path):
    (tmp_path / "data").mkdir()
    for length in (4, 9):
        ones = np.ones((1, length), np.int64)
        np.savez(tmp_path / f"data/{length}.npz", input_ids=ones, attention_mask=ones)
    artifact = export(model_factory=Encoder, inputs=tmp_path / "data")
    ones = np.ones((2, 12), np.int64)
    assert run_file(artifact, input_ids=ones, attention_mask=ones)[1].shape == (2, 12, 8)


def test_an_example_may_hold_constants_and_everything_can_be_renamed(export):
    example = (torch.ones(1, 4, dtype=torch.int64), 2.0, torch.ones(1, 4))
    artifact = export(
        model_factory=lambda: (Encoder(), example),
        input_names=["input:0", "a/b"],
        output_names=["scores", "states"],
        shapes={"input:0": [1, 9], "a/b": [1, 9]},
        dynamic_axes={},
    )
    assert shapes_of(artifact.input_specs) == {"input:0": [1, 9], "a/b": [1, 9]}
    assert shapes_of(artifact.output_specs) == {"scores": [1, 3], "states": [1, 9, 8]}


@pytest.mark.parametrize("array", [np.zeros((3, 8, 8)), np.zeros((7, 3, 8, 8)), np.zeros((7, 1, 3, 8, 8))])
def test_unnamed_float64_data_fits_the_factorys_example(export, tmp_path, array):
    np.save(tmp_path / "data.npy", array)
    artifact = export(model_factory=torch_models.with_example, inputs=tmp_path / "data.npy")
    assert [(each.name, each.dtype, each.shape) for each in artifact.input_specs] == [
        ("input", "float32", ["batch", 3, 8, 8])
    ]


def test_a_wrong_second_output_is_rejected_and_nothing_is_stored(export, tmp_path):
    module = Function(lambda x: (x * 2, x + 0.01 * torch.onnx.is_in_onnx_export()))
    with pytest.raises(RejectedError, match=r"output 'output_1' is .* off by 0\.01") as caught:
        export(model_factory=lambda: module, shapes={"x": [1, 4]})
    assert "output_0" not in caught.value.cause
    assert not list((tmp_path / "store").rglob("*.onnx"))

    assert (
        export(model_factory=lambda: module, shapes={"x": [1, 4]}, tolerance=0.05).accuracy.max_diff > 0.009
    )


def test_a_branch_that_the_example_does_not_take_is_caught(export):
    module = Function(lambda x: x + 1 if x.abs().sum() > 0 else x - 1)
    with pytest.raises(RejectedError, match="differs from its source"):
        export(model_factory=lambda: (module, torch.zeros(1, 4)))


def test_a_size_baked_into_a_dynamic_axis_is_caught_at_the_second_size(export):
    module = Function(lambda x: x / float(x.numel()))
    with pytest.raises(RejectedError, match=r"at a second size, x \[1, 5\]"):
        export(model_factory=lambda: module, shapes={"x": [1, 4]}, dynamic_axes={"x": [1]})


def test_a_batch_that_cannot_be_dynamic_is_fixed_with_a_warning(export):
    module = Function(lambda x: x / float(x.numel()))
    artifact = export(model_factory=lambda: module, shapes={"x": [1, 4]})
    assert shapes_of(artifact.input_specs) == {"x": [1, 4]}
    assert "the batch size is fixed" in artifact.warnings[0]


def test_what_only_the_newer_exporter_can_do_still_comes_out_at_opset_17(export):
    module = Function(lambda x: torch.fft.rfft(x).abs().mean(1))
    artifact = export(model_factory=lambda: module, shapes={"x": [2, 8]})
    assert artifact.details["source"]["exporter"] == "dynamo"
    assert onnx.load(artifact.uri).opset_import[0].version == 17


def test_the_newer_exporter_leaves_no_paths_and_its_weights_are_part_of_the_hash(export):
    module = classifier()
    options = {"model_factory": lambda: module, "shapes": {"x": [1, 3, 8, 8]}, "opset": 18}
    before = export(**options, external_weights=True)
    with torch.no_grad():
        module[0].weight += 1
    after = export(**options, external_weights=True)

    assert (before.details["opset"], before.details["ir_version"]) == (18, 8)
    assert shapes_of(before.input_specs) == {"x": ["batch", 3, 8, 8]}
    assert b".py" not in Path(before.uri).read_bytes()
    (graph, weights), (same_graph, other_weights) = (each.files["model"].parts for each in (before, after))
    assert graph == same_graph and weights != other_weights and before.sha256 != after.sha256
    assert before.size_bytes == graph.size_bytes + weights.size_bytes


def test_an_exported_program_keeps_its_dynamic_axes_and_is_converted_once(export, tmp_path):
    module, pixels = classifier().eval(), torch.randn(2, 3, 8, 8)
    program = torch.export.export(module, (pixels,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, tmp_path / "tiny.pt2")

    artifact, again = export(model=tmp_path / "tiny.pt2"), export(model=tmp_path / "tiny.pt2")

    assert (artifact.model, artifact.details["opset"], artifact.cached, again.cached) == (
        "tiny",
        17,
        False,
        True,
    )
    pixels = torch.randn(3, 3, 8, 8)
    np.testing.assert_allclose(
        run_file(artifact, input=pixels.numpy())[0], module(pixels).detach(), atol=1e-5
    )


def test_a_scripted_module_exports(export):
    assert export(
        model_factory=lambda: torch.jit.script(classifier()), shapes={"x": [1, 3, 8, 8]}
    ).accuracy.passed


def test_inputs_without_a_common_batch_and_unused_ones_export(export, tmp_path):
    class Product(nn.Module):
        def forward(self, x, weight, scale, spare):
            return x @ weight * scale

    np.savez(tmp_path / "data.npz", x=np.ones((3, 4)), weight=np.ones((4, 5)), scale=2.0, spare=np.ones(7))
    artifact = export(model_factory=Product, inputs=tmp_path / "data.npz")
    assert shapes_of(artifact.input_specs) == {"x": ["batch", 4], "weight": [4, 5], "scale": []}
    assert artifact.warnings == ["no output depends on spare, so the ONNX model does not take it"]


def test_the_speed_comparison_times_both_sides_and_warns_of_a_busy_worker(export, monkeypatch):
    monkeypatch.setattr(state, "busy_percent", lambda: 90)
    calls = []
    module = Function(lambda x: calls.append(1) or x.relu())
    artifact = export(model_factory=lambda: module, shapes={"x": [1, 4]}, compare_speed=True)
    speed = artifact.details["speed"]
    assert "unreliable: the device was busy (90% CPU)" in artifact.warnings[0]
    assert len(calls) > 25
    assert speed["speedup"] == pytest.approx(speed["onnxruntime_fps"] / speed["source_fps"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either model or model_factory"),
        ({"model": classifier}, "pass code as model_factory"),
        ({"model_factory": classifier}, "without example inputs"),
        ({"model_factory": classifier, "python": sys.executable}, "cannot be sent to another python"),
        (
            {"model_factory": classifier, "shapes": {"x": [1, 8, 8, 3]}},
            r"example input \(x float32 \[1, 8, 8, 3",
        ),
        ({"model_factory": torch_models.no_model}, "returned a dict, not a model"),
        ({"model_factory": torch_models.raising}, "FileNotFoundError: weights.safetensors"),
        ({"model_factory": torch_models.with_example, "opset": 99}, "opset 99 is unknown"),
        ({"model_factory": torch_models.with_example, "dynamic_axes": {"inpt": [0]}}, "did you mean 'input'"),
        ({"model_factory": torch_models.with_example, "output_names": ["a", "b"]}, "has 1 outputs"),
        ({"model": f"{MODELS}:classifier", "python": "/no/such/python"}, "is not a program"),
        ({"model": f"{MODELS}:classifier", "python": "false"}, "cannot run the exporter"),
    ],
)
def test_bad_input_is_named(export, options, message):
    with pytest.raises(InputError, match=message):
        export(**options)


def test_an_interpreter_without_pytorch_gets_the_install_command(export, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    for entry in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / entry.name).symlink_to(entry)
    with pytest.raises(InputError, match="env/bin/python -m pip install torch"):
        export(model=f"{MODELS}:classifier", python=tmp_path / "env/bin/python")


def test_a_crash_in_the_users_code_does_not_take_the_task_with_it(export):
    with pytest.raises(JobError, match="killed by signal 6"):
        export(model=f"{MODELS}:crashing")


def test_a_checkpoint_is_never_unpickled(export, tmp_path):
    torch.save(classifier(), tmp_path / "model.pt")
    with pytest.raises(InputError, match="pickles are never loaded"):
        export(model=tmp_path / "model.pt")
