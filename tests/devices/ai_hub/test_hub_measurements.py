"""The real client against the stand-in: what AI Hub measures, as our records."""

import itertools

import numpy as np
import pytest

from airflow_edge_provider.errors import InputError, JobError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from airflow_edge_provider.steps.measure.sweep import SweepStep
from tests.standins.ai_hub.service import S24
from tests.standins.tflite_models import WEIGHTS, WIDTH, write_tflite


def test_a_profile_has_the_median_of_the_raw_times_and_names_what_fell_back(hub, cli, model):
    hub.cpu_only = {"TANH"}
    options = ("--runs", 50, "--threads", 2, "--target-options", "qnn_htp_performance_mode=kHtpBurst")
    profile = cli.json("profile", model, "--ai-hub", S24, *options)
    assert hub.kinds == ["profile"] * 3
    assert len({(job.message.model.model_id, job.message.dataset.dataset_id) for job in hub.jobs}) == 1
    assert vars(hub.jobs[0].options) == {
        "compute_unit": "npu",
        "max_profiler_iterations": 50,
        "tflite_options": {"number_of_threads": "2", "qnn_htp_performance_mode": "kHtpBurst"},
    }
    latency = profile["latency_ms"]
    assert (latency["median"], latency["min"], profile["runs"], profile["processes"]) == (0.2, 0.15, 150, 3)
    assert (profile["load_ms"], profile["peak_memory_mb"], profile["first_inference_ms"]) == (250, 48, None)
    assert profile["layers_by_compute_unit"] == {"NPU": 1, "CPU": 1}
    assert profile["cpu_fallback_layers"] == ["tanh1"]
    assert [layer["ms"] for layer in profile["slowest_layers"]] == [0.1, 0.1]
    device = profile["device"]
    assert (device["name"], device["os"], hub.jobs[0].message.device.os) == (
        f"{S24} (AI Hub)",
        "Android 14",
        "14",
    )
    assert device["runtimes"]["litert"]["version"] == "QAIRT 2.40.0"
    assert profile["details"]["ai_hub"]["job_urls"] == [f"{hub.url}/jobs/j{n}/" for n in range(3)]


def test_what_was_not_measured_is_null_and_never_the_hubs_estimate(hub, hosted, model, run_step):
    def unmeasured(detail):
        detail.cold_load_time = detail.after_execution_peak_memory = 0
        detail.layer_details[0].ClearField("execution_time")
        detail.layer_details[1].ClearField("compute_unit")

    hub.edit_profile = unmeasured
    profile = run_step(ProfileStep.of(model=model, processes=1, min_runs=1000), hosted(ai_hub_os="15"))
    assert (profile.runs, profile.latency_ms.p99) == (1000, 0.2)
    assert (profile.load_ms, profile.peak_memory_mb, profile.device.os) == (None, None, "Android 15")
    assert [layer.name for layer in profile.slowest_layers] == ["tanh1"]
    assert profile.layers_by_compute_unit == {"NPU": 1, "UNKNOWN": 1}
    assert "does not say where" in profile.warnings[0]

    hub.edit_profile = lambda detail: detail.ClearField("all_execution_times")
    with pytest.raises(JobError, match="its results are missing"):
        run_step(ProfileStep.of(model=model, processes=1), hosted())


def test_one_handset_that_ran_it_all_on_the_cpu_is_no_result_for_the_npu(hub, hosted, model, run_step):
    hub.edit_profile = lambda _: hub.cpu_only.update({"TANH", "FULLY_CONNECTED"})  # from the second job on
    with pytest.raises(InputError, match="the NPU took no layer, so the model ran on the CPU"):
        run_step(ProfileStep.of(model=model, processes=2), hosted())


@pytest.mark.parametrize(("layers", "verdict"), [(31, "inconclusive"), (36, "slower")])
def test_a_verdict_allows_for_two_handsets(hub, hosted, run_step, tmp_path, layers, verdict):
    """Every job of a model takes the same time here, so only the allowance widens the interval."""
    old, new = (write_tflite(tmp_path / f"{count}.tflite", ["TANH"] * count) for count in (30, layers))
    comparison = run_step(CompareStep.of(baseline=old, candidate=new), hosted())
    assert (comparison.verdict, comparison.interleaved) == (verdict, False)
    assert comparison.ci95 == pytest.approx((layers / 30 / 1.05, layers / 30 * 1.05))
    assert any("do not share a handset" in warning for warning in comparison.warnings)
    models = [job.message.model.model_id for job in hub.jobs]
    assert models == models[:2] * 3 and models[0] != models[1]


def test_a_sweep_allows_for_its_handsets(hub, hosted, model, run_step):
    percents = itertools.cycle([100, 106, 130])

    def scale(detail):
        detail.all_execution_times[:] = [10 * next(percents)] * 100

    hub.edit_profile = scale
    sweep = run_step(SweepStep.of(model=model, vary={"threads": [4, 2, 1]}, processes=3), hosted())
    assert [point.latency_ms.median for point in sweep.points] == [1, 1.06, 1.3]
    assert [point.latency_ties for point in sweep.points] == [[1], [0], []]


def test_invoke_returns_every_sample_under_the_models_own_names(hub, hosted, model, run_step, tmp_path):
    pixels = np.random.default_rng(0).normal(size=(12, WIDTH)).astype(np.float32)
    np.save(tmp_path / "pixels.npy", pixels)
    invocation = run_step(InvokeStep.of(model=model, inputs=tmp_path / "pixels.npy", target="gpu"), hosted())
    assert (hub.kinds, hub.jobs[0].options.compute_unit) == (["inference"], "gpu")
    np.testing.assert_allclose(np.load(invocation.uri)["scores"], np.tanh(pixels @ WEIGHTS.T), atol=1e-5)


def test_outputs_from_the_cpu_are_not_taken_for_the_npus(hub, hosted, model, run_step):
    hub.cpu_only = {"TANH", "FULLY_CONNECTED"}
    with pytest.raises(InputError, match="the NPU took no layer, so the model ran on the CPU"):
        run_step(InvokeStep.of(model=model), hosted())


@pytest.mark.parametrize("lacking", ["layer_details", "compute_unit"])
def test_invoke_says_when_it_is_unknown_where_the_model_ran(hub, hosted, model, run_step, lacking):
    def drop(detail):
        for holder in [detail] if lacking == "layer_details" else detail.layer_details:
            holder.ClearField(lacking)

    hub.edit_profile = drop
    warnings = run_step(InvokeStep.of(model=model), hosted()).warnings
    assert any("AI Hub" in warning and "where" in warning for warning in warnings)


def test_bad_input_is_refused_before_anything_is_uploaded(hub, hosted, model, cnn, run_step, tmp_path):
    dynamic = write_tflite(tmp_path / "dynamic.tflite", dynamic=True)
    for options, message in [
        ({"model": cnn}, "only .tflite models"),
        ({"target": "nnapi"}, "AI Hub has no target 'nnapi'"),
        ({"target_options": {"a": "1 --compute_unit cpu"}}, "cannot take the option"),
        ({"cores": "0"}, "nothing can be pinned"),
        ({"duration_s": 60}, "for a set time"),
        ({"processes": 61}, "the limit is 60"),
        ({"model": dynamic, "shapes": {"pixels:0": [4, WIDTH]}}, "cannot be told to resize"),
    ]:
        with pytest.raises(InputError, match=message):
            run_step(ProfileStep.of(**{"model": model} | options), hosted())
    with pytest.raises(InputError, match=r"did you mean 'Samsung Galaxy S24 \(Family\)'"):
        run_step(ProfileStep.of(model=model), hosted(ai_hub="Samsung Galaxy S24"))
    assert not hub.files


def test_the_command_and_the_hook_list_the_devices_that_run_tflite(hub, cli, monkeypatch):
    from airflow_edge_provider.hooks import AiHubHook

    listed = cli.json("list-devices", "--ai-hub")
    assert [(one["name"], one["os_version"]) for one in listed] == [
        ("Google Pixel 8", "14"),
        (S24, "14"),
        (S24, "15"),
    ]
    monkeypatch.setenv("QAIHUB_CLIENT_INI", str(hub.folder / "missing.ini"))
    monkeypatch.setenv("AIRFLOW_CONN_HUB", hub.connection())
    assert [one.to_dict() for one in AiHubHook("hub").list_devices()] == listed
