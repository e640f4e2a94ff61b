"""What a run measures, through real boto3, the real package and the real spec."""

import hashlib
import io
import json
import logging
import zipfile
from pathlib import Path

import numpy as np
import pytest

from airflow_edge_provider.engine.step import JoinedNotes, Plan, Step
from airflow_edge_provider.errors import EdgebenchError, InputError, JobError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.standins import benchmark_model
from tests.standins.device_farm import PROJECT_ID, Refusal
from tests.standins.tflite_models import WEIGHTS, WIDTH, write_tflite


class Together(Step):
    """Several models in one job, as a fleet has them. Each result is its error, or None."""

    models: list[str]
    errors: list = []

    def _steps(self):
        return {
            str(n): ProfileStep.of(model=model, processes=1, layers=False)
            for n, model in enumerate(self.models)
        }

    def plan(self, work, device):
        return Plan.join({key: step.plan(work, device) for key, step in self._steps().items()}, JoinedNotes())

    def read(self, work, device, notes, result):
        for key, step in self._steps().items():
            try:
                step.read(work, device, *JoinedNotes.model_validate(notes).part(result, key))
                self.errors.append(None)
            except EdgebenchError as error:
                self.errors.append(error.cause)
        return device.describe("litert")


def test_a_profile_holds_the_phone_and_the_run(farm, phone, run_step, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    program = benchmark_model.install(tmp_path / "benchmark_model", ms_per_layer=1)
    model = write_tflite(tmp_path / "it's a $(model).tflite", ["FULLY_CONNECTED", "TANH", "FLOOR"])
    farm.thermal_status = 2
    profile = run_step(
        ProfileStep.of(model=model, target="gpu", runs=7, settle_s=0), phone(benchmark_model=program)
    )

    # The stand-in's profiled pass is three times as slow.
    assert profile.latency_ms.median == pytest.approx(3, abs=0.01)
    assert (profile.runs, profile.processes, profile.latency_ms.p90, profile.peak_memory_mb) == (
        21,
        3,
        None,
        12.25,
    )
    assert profile.layers_by_compute_unit == {"GPU": 2, "CPU": 1}
    assert profile.cpu_fallback_layers == ["scores"]
    assert [(layer.op_type, layer.compute_unit, layer.ms) for layer in profile.slowest_layers] == [
        ("fully_connected -> relu", "GPU", 1),
        ("tanh -> relu", "GPU", 1),
        ("FLOOR", "CPU", 0.5),
    ]
    assert profile.details["delegate_refusals"] == ["FLOOR: Operation is not supported."]
    assert profile.device.os == "Android 14"
    state = profile.device_state
    assert (state["thermal_status"], state["battery_temperature_c"], state["soc"]) == (2, 30.1, "SM8650")
    assert state["build"].startswith("standin/")
    assert state["benchmark_model_sha256"] == hashlib.sha256(program.read_bytes()).hexdigest()
    assert any("throttling" in warning for warning in profile.warnings)
    run = profile.details["device_farm"]
    assert run["device_minutes"]["metered"] == 0.6
    assert run["console_url"].endswith(f"/projects/{PROJECT_ID}/runs/{farm.runs[0]['arn'][-36:]}")

    assert (len(farm.runs), farm.uploads) == (1, {})
    assert farm.requests[0]["executionConfiguration"] == {"jobTimeoutMinutes": 10, "videoCapture": False}
    assert "standinsecret" not in caplog.text + json.dumps(profile.to_dict())


def test_a_baseline_is_measured_in_the_same_run_by_turns(farm, phone, model, run_step, tmp_path, store):
    program = benchmark_model.install(tmp_path / "benchmark_model", ms_per_layer=1)
    slower = write_tflite(tmp_path / "slower.tflite", ["FULLY_CONNECTED", "TANH", "TANH"])
    profile = run_step(
        ProfileStep.of(model=slower, baseline=model, layers=False), phone(benchmark_model=program)
    )
    contrast = profile.comparison
    assert (contrast.verdict, contrast.interleaved, len(farm.runs)) == ("slower", False, 1)
    assert contrast.ratio == pytest.approx(1.5, abs=0.01)
    log = Path(store.files.uri(profile.files["log"])).read_text()
    order = "".join(line.split("--graph=model")[1][0] for line in log.splitlines() if "--graph=" in line)
    assert order in ("01100110", "10011001")


def test_outputs_come_back_from_the_phone(phone, run_step, tmp_path):
    pixels = np.random.default_rng(1).normal(size=(40, WIDTH)).astype(np.float32)
    np.savez(tmp_path / "in.npz", **{"pixels:0": pixels})
    model = write_tflite(tmp_path / "m.tflite", dynamic=True)
    step = InvokeStep.of(model=model, inputs=tmp_path / "in.npz", shapes={"pixels:0": [20, WIDTH]})
    invocation = run_step(step, phone())
    np.testing.assert_allclose(np.load(invocation.uri)["scores"], np.tanh(pixels[:32] @ WEIGHTS.T), atol=1e-5)
    assert any("first 32 of 40" in warning for warning in invocation.warnings)


def test_a_check_on_the_phone_sees_the_classes_at_the_end_of_sorted_data(phone, run_step, tmp_path):
    pixels = np.random.default_rng(1).normal(size=(64, WIDTH)).astype(np.float32)
    answers = (pixels @ WEIGHTS.T).argmax(1)
    # The model is right on the first half, and knows nothing of the class that fills the second.
    first, other = np.flatnonzero(answers == answers[0]), np.flatnonzero(answers != answers[0])
    chosen = [*np.resize(first, 32), *np.resize(first, 32)]
    labels = np.repeat([answers[0], answers[other[0]]], 32)
    np.savez(tmp_path / "in.npz", **{"pixels:0": pixels[chosen], "labels": labels})
    model = write_tflite(tmp_path / "m.tflite", dynamic=True)
    step = InvokeStep.of(model=model, inputs=tmp_path / "in.npz", shapes={"pixels:0": [16, WIDTH]})
    invocation = run_step(step, phone())
    assert (invocation.accuracy.score, invocation.accuracy.samples) == (0.5, 32)
    assert any("a spread of 32 of 64" in warning for warning in invocation.warnings)


def test_an_old_build_is_counted_from_its_log_and_says_what_it_lacks(phone, run_step, tmp_path):
    lacks = ["export_model_runtime_info", "model_runtime_info_output_file"]
    program = benchmark_model.install(tmp_path / "benchmark_model", old=True, lacks=lacks, ms_per_layer=1)
    model = write_tflite(tmp_path / "m.tflite", ["FULLY_CONNECTED", "TANH", "FLOOR"])
    profile = run_step(ProfileStep.of(model=model, target="npu", processes=1), phone(benchmark_model=program))
    assert profile.layers_by_compute_unit == {"NNAPI": 2, "CPU": 1}
    assert "median of means" in str(profile.warnings) and "nnapi_accelerator_name" in str(profile.warnings)
    assert any(
        "Android 15 deprecates" in text and "libQnnTFLiteDelegate.so" in text for text in profile.warnings
    )


def test_an_external_delegate_travels_with_the_run(farm, phone, model, run_step, tmp_path):
    (library := tmp_path / "libQnn.so").write_bytes(b"synthetic")
    options = {"library": "libQnn.so", "backend_type": "it's `htp`"}
    step = ProfileStep.of(model=model, target="npu", target_options=options, processes=1)
    with pytest.raises(InputError, match="not among the phone's libraries"):
        run_step(step, phone())
    assert not farm.runs
    assert run_step(step, phone(libraries=[library])).layers_by_compute_unit == {"NPU": 2}


@pytest.mark.parametrize(
    ("operators", "options", "message"),
    [
        (["FLOOR"], {"target": "gpu"}, r"(?s)GPU delegate took no layer.*FLOOR: Operation is not supported"),
        (
            ["TANH"],
            {"target": "npu", "target_options": {"library": "/no/such.so"}},
            r"(?s)took no layer.*Unable to load",
        ),
        (["TANH"], {"target": "gpu", "target_options": {"gpu_bakend": "cl"}}, "does not know --gpu_bakend"),
    ],
)
def test_a_delegate_that_silently_did_nothing_is_an_error(
    operators, options, message, phone, run_step, tmp_path
):
    with pytest.raises(InputError, match=message):
        run_step(ProfileStep.of(model=write_tflite(tmp_path / "m.tflite", operators), **options), phone())


def test_a_crash_is_named_and_costs_only_its_own_model(farm, phone, model, run_step, tmp_path):
    bad = write_tflite(tmp_path / "bad.tflite", ["TANH"])
    program = benchmark_model.install(tmp_path / "benchmark_model", crash_size=Path(bad).stat().st_size)
    step = Together(models=[bad, model])
    run_step(step, phone(benchmark_model=program))
    assert "crashed with SIGSEGV" in step.errors[0] and "console.aws" in step.errors[0]
    assert (step.errors[1], len(farm.runs), farm.runs[0]["result"]) == (None, 1, "FAILED")


@pytest.mark.system
def test_a_hang_is_ended_on_the_phone_and_leaves_time_for_the_next_model(phone, model, run_step, tmp_path):
    bad = write_tflite(tmp_path / "bad.tflite", ["TANH"])
    program = benchmark_model.install(tmp_path / "benchmark_model", hang_size=Path(bad).stat().st_size)
    step = Together(models=[bad, model])
    run_step(step, phone(benchmark_model=program), timeout_s=30)
    assert "time limit" in step.errors[0] and step.errors[1] is None


def test_a_skipped_run_fails_each_of_its_models(farm, phone, model, run_step):
    farm.ending = {"result": "SKIPPED", "resultCode": "PARSING_FAILED"}
    step = Together(models=[model, model])
    run_step(step, phone())
    assert len(step.errors) == 2 and all(
        "SKIPPED" in error and "PARSING_FAILED" in error for error in step.errors
    )


def test_the_log_of_an_errored_run_is_fetched(farm, phone, model, run_step):
    farm.ending = {
        "result": "ERRORED",
        "message": "Device went offline",
        "files": {"TESTSPEC_OUTPUT": b"adb: gone"},
    }
    with pytest.raises(JobError, match=r"(?s)ERRORED.*Device went offline.*adb: gone"):
        run_step(ProfileStep.of(model=model), phone())
    assert farm.uploads == {}


def test_layers_state_and_log_that_cannot_be_read_do_not_cost_the_timings(
    farm, phone, model, run_step, tmp_path, monkeypatch
):
    program = benchmark_model.install(tmp_path / "benchmark_model", ms_per_layer=1, bad_layers=True)
    farm.thermal_status = "0 gone"
    served = farm.get

    def without_the_log(key):
        if key.endswith("TESTSPEC_OUTPUT"):
            raise Refusal("InternalError", "", 500)
        return served(key)

    monkeypatch.setattr(farm, "get", without_the_log)
    profile = run_step(ProfileStep.of(model=model, target="gpu", processes=1), phone(benchmark_model=program))
    assert profile.latency_ms.median == pytest.approx(2, abs=0.01)
    assert (profile.slowest_layers, profile.layers_by_compute_unit) == (None, {"GPU": 2})
    assert "no layer times" in str(profile.warnings) and "state could not be read" in str(profile.warnings)


def test_a_damaged_outcome_costs_only_its_own_model(farm, phone, model, run_step):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("edgebench/0/outcome.json", '{"value": {"subj')
        problem = {"kind": "failed", "cause": "its own cause", "remedy": ""}
        archive.writestr("edgebench/1/outcome.json", json.dumps({"name": "1/measure", "problem": problem}))
    farm.ending = {"result": "FAILED", "files": {"CUSTOMER_ARTIFACT": content.getvalue()}}
    step = Together(models=[model, model])
    run_step(step, phone())
    assert "without this result" in step.errors[0] and "its own cause" in step.errors[1]


@pytest.mark.parametrize(("settle_s", "status"), [(0, 2), (30, 0)])
def test_a_hot_phone_gets_settle_s_to_cool(settle_s, status, farm, phone, model, run_step):
    farm.thermal_status = "2 0"
    profile = run_step(ProfileStep.of(model=model, processes=1, layers=False, settle_s=settle_s), phone())
    assert profile.device_state["thermal_status"] == status


def test_of_several_signatures_the_first_subgraphs_runs_and_the_record_says_so(phone, run_step, tmp_path):
    model = write_tflite(tmp_path / "m.tflite", more=["encode"])
    for device in (phone(), "local"):
        invocation = run_step(InvokeStep.of(model=model), device)
        assert invocation.settings["signature"] == "serving_default"
        assert any("serving_default" in warning and "encode" in warning for warning in invocation.warnings)


def test_a_lone_scalar_input_is_refused_for_free_on_a_phone_and_runs_on_a_board(
    farm, phone, run_step, tmp_path, monkeypatch
):
    model = write_tflite(tmp_path / "m.tflite", ["TANH"], size=())
    with pytest.raises(InputError, match="only input is a scalar"):
        run_step(ProfileStep.of(model=model), phone())
    assert not farm.runs
    np.savez(tmp_path / "in.npz", **{"pixels:0": np.float32(0.5)})
    invocation = run_step(InvokeStep.of(model=model, inputs=tmp_path / "in.npz"))
    assert np.load(invocation.uri)["scores"].item() == pytest.approx(np.tanh(0.5), abs=1e-5)
    monkeypatch.setenv("PATH", str(Path(farm.benchmark_model).parent), prepend=":")
    assert run_step(ProfileStep.of(model=model, processes=1, runs=5, settle_s=0)).slowest_layers
