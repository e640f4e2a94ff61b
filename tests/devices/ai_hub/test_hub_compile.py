"""Compiling through the real client. The stand-in's compiler renames and reorders, as the real one does."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper

from airflow_edge_provider.agent.drivers.litert.convert import stage
from airflow_edge_provider.errors import InputError, JobError, RejectedError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.tflite.ai_hub import AiHubCompileStep
from tests.standins.ai_hub.compiler import compile_tflite
from tests.standins.ai_hub.service import S24, fail_after_creating
from tests.support import models


def test_the_command_gives_a_checked_artifact_and_builds_again_only_when_something_changed(
    hub, hosted, cli, run_step, images, tmp_path
):
    cnn = models.cnn(tmp_path / "cnn.onnx", external=True)
    made = cli.json("compile", "tflite", cnn, "--ai-hub", S24, "--validation", images)
    assert (hub.kinds, hub.jobs[0].options.quantize_weight_type) == (["compile"], "float16")
    assert (made["format"], made["precision"], made["cached"]) == ("tflite", "fp16", False)
    assert made["accuracy"]["verified"] and made["accuracy"]["samples"] == 32
    assert [(spec["name"], spec["shape"]) for spec in made["input_specs"]] == [("image", [1, 3, 16, 16])]
    assert made["details"]["ai_hub"]["job_urls"] == [f"{hub.url}/jobs/j0/"]

    step = AiHubCompileStep.of(model=cnn, validation=images)
    assert run_step(step, hosted()).cached and len(hub.jobs) == 1
    assert not run_step(step, hosted(ai_hub="Google Pixel 8")).cached
    hub.tools_version = "2.41.0"
    assert not run_step(step, hosted()).cached


def test_int8_is_calibrated_without_the_samples_that_check_it_and_keeps_float_edges_for_its_users(
    hub, hosted, run_step, cnn, images
):
    hub.faults = [fail_after_creating] * 2
    options = {"ai_hub_options": "--quantize_io", "ai_hub_quantize_options": "--range_scheme min_max"}
    made = run_step(AiHubCompileStep.of(model=cnn, precision="int8", calibration=images, **options), hosted())
    quantize, compiling = hub.jobs
    assert (hub.posts, quantize.options.range_scheme) == (2, "min_max")
    assert compiling.message.model.model_id == quantize.message.target_model.model_id
    uploaded = np.concatenate(
        [feed["edgebench_in0"] for feed in hub.feeds(quantize.message.calibration_dataset)]
    )
    np.testing.assert_array_equal(uploaded, np.delete(np.load(images)["image"], made.details["held_out"], 0))
    assert (made.precision, made.verified, made.accuracy.samples) == ("int8", True, 16)
    assert made.details["mapping"]["dtypes"] == {"image": "int8", "logits": "int8"}
    # AI Hub returns such outputs as floats, and LiteRT as integers.
    for device in (hosted(), "local"):
        checked = run_step(InvokeStep.of(model=made.id, inputs=images, reference=cnn), device)
        assert checked.accuracy.passed and checked.accuracy.cosine > 0.999


@pytest.mark.parametrize(
    ("rows", "checked", "verified"), [([0, 1, 2, 3] * 2, 4, True), ([0] * 40, 40, False)]
)
def test_a_sample_that_calibrated_verifies_nothing(
    rows, checked, verified, hub, hosted, run_step, cnn, images, tmp_path
):
    samples = np.load(images)["image"][rows]
    np.savez(tmp_path / "few.npz", image=samples)
    step = AiHubCompileStep.of(model=cnn, precision="int8", calibration=tmp_path / "few.npz")
    made = run_step(step, hosted())
    assert (made.verified, made.accuracy.samples) == (verified, checked)
    calibrated = {
        feed["edgebench_in0"].tobytes() for feed in hub.feeds(hub.jobs[0].message.calibration_dataset)
    }
    held_out = {samples[index].tobytes() for index in made.details.get("held_out", [])}
    assert bool(held_out) == verified and not held_out & calibrated
    assert ("only 4 samples" if verified else "one distinct sample") in " ".join(made.warnings)


def test_the_file_has_the_names_and_order_of_the_onnx_model(hub, hosted, run_step, tmp_path):
    nodes = [
        helper.make_node("Cast", ["token ids"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["floats", "input:0"], ["z, last"]),
        helper.make_node("Tanh", ["input:0"], ["a"]),
    ]
    inputs = [models.tensor("token ids", [1, 4], TensorProto.INT64), models.tensor("input:0", [1, 4])]
    path = models.save(
        tmp_path / "two.onnx", nodes, inputs, [models.tensor(name, [1, 4]) for name in ("z, last", "a")]
    )
    made = run_step(AiHubCompileStep.of(model=path, precision="fp32"), hosted())
    file = Interpreter(made.uri)
    assert [tensor["name"] for tensor in file.get_input_details()] == ["token ids", "input:0"]
    got = file.get_signature_runner()(
        **{"token ids": np.full((1, 4), 3, np.int32), "input:0": np.ones((1, 4), "f")}
    )
    assert (got["z, last"][0, 0], got["a"][0, 0]) == (2, pytest.approx(np.tanh(1)))
    assert [spec.dtype for spec in made.input_specs] == ["int64", "float32"]
    data = {"input:0": np.ones((2, 4), "f"), "token ids": np.arange(8).reshape(2, 4)}
    np.savez(tmp_path / "two.npz", **data)
    outputs = np.load(run_step(InvokeStep.of(model=made.id, inputs=tmp_path / "two.npz"), hosted()).uri)
    np.testing.assert_array_equal(outputs["z, last"], data["token ids"] - 1)


@pytest.mark.parametrize("habit", ["edges in value_info", "new IR version", "new opset"])
def test_what_exporters_write_and_ai_hub_refuses_is_not_uploaded(hub, hosted, run_step, cnn, images, habit):
    model = onnx.load(cnn)
    if habit == "edges in value_info":  # as onnxslim leaves them in Ultralytics' exports
        model.graph.value_info.extend([*model.graph.input, *model.graph.output])
    else:
        model.ir_version, model.opset_import[0].version = 12, 24 if habit == "new opset" else 17
    onnx.save(model, cnn)
    made = run_step(AiHubCompileStep.of(model=cnn, precision="int8", calibration=images), hosted())
    assert made.accuracy.passed and not hub.jobs[1].options.truncate_64bit_tensors


def test_int64_inside_a_float_model_is_truncated(hub, hosted, run_step, tmp_path):
    nodes = [
        helper.make_node("Cast", ["x"], ["whole"], to=TensorProto.INT64),
        helper.make_node("Cast", ["whole"], ["y"], to=TensorProto.FLOAT),
    ]
    path = models.save(tmp_path / "whole.onnx", nodes, *([models.tensor(name, [1, 64])] for name in "xy"))
    assert run_step(AiHubCompileStep.of(model=path, precision="fp32"), hosted()).accuracy.passed
    assert not hub.jobs[0].options.truncate_64bit_io


def test_a_build_that_is_wrong_or_not_of_its_precision_is_not_kept(hub, hosted, run_step, cnn, images, store):
    def instead(seed, **changes):
        def edit(_):
            stage(
                models.cnn(hub.folder / "other.onnx", seed=seed),
                {"image": [1, 3, 16, 16]},
                hub.folder / "staged",
            )
            options = SimpleNamespace(**vars(hub.jobs[-1].options) | changes)
            return compile_tflite((hub.folder / "staged").read_bytes(), options, None, hub.folder / "other")

        return edit

    step = AiHubCompileStep.of(model=cnn, validation=images)
    hub.edit_model = instead(seed=1)
    with pytest.raises(RejectedError, match="fails the accuracy gate"):
        run_step(step, hosted())
    hub.edit_model = instead(seed=0, quantize_weight_type=None)
    with pytest.raises(JobError, match="has no fp16 tensor"):
        run_step(step, hosted())
    assert "tflite" not in {row.get("format") for row in store.rows()}


def test_a_failed_compile_job_gives_its_reason(hub, hosted, run_step, tmp_path):
    node, edges = helper.make_node("Erf", ["x"], ["y"]), ([models.tensor(name, [1, 4])] for name in "xy")
    with pytest.raises(JobError, match="the compile job failed: Layer 'Erf' is not supported"):
        run_step(AiHubCompileStep.of(model=models.save(tmp_path / "erf.onnx", [node], *edges)), hosted())
    assert hub.kinds == ["compile"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ai_hub_options": "--force_channel_last_input image"}, "keeps the names and the layout"),
        ({"ai_hub_options": "--target_runtime=qnn_dlc"}, "--target_runtime"),
        ({"ai_hub_options": "--quantize_full_type int8"}, "precision"),
        ({"precision": "int8"}, "needs calibration"),
    ],
)
def test_options_that_cannot_hold_are_refused_at_once(hub, hosted, run_step, cnn, options, message):
    with pytest.raises(InputError, match=message):
        run_step(AiHubCompileStep.of(model=cnn, **options), hosted())
    assert not hub.files


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ai-hub-options", "--quantize_io"], "--ai-hub-options needs --ai-hub"),
        (["--ai-hub-os", "14"], "--ai-hub-os is for AI Hub"),
        (["--ai-hub", S24, "--python", "python3"], "--python does not go with --ai-hub"),
    ],
)
def test_a_flag_of_the_other_compiler_is_refused(hub, cnn, flags, message):
    from typer.testing import CliRunner

    from airflow_edge_provider.cli.main import app

    assert message in str(CliRunner().invoke(app, ["compile", "tflite", str(cnn), *flags]).exception)
