import json

import numpy as np
import onnxruntime
import pytest

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Profile
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from airflow_edge_provider.timing import latency
from tests.support import models
from tests.support.cells import QUICK
from tests.support.environments import environment


def raw(store, profile, role):
    return json.loads(store.files.read(profile.files[role]))


def test_a_profile_has_every_figure_and_keeps_its_raw_samples(run_step, store, board, cnn):
    profile = run_step(ProfileStep.of(model=cnn, runs=50, settle_s=0), board)

    processes = [process["blocks"][0] for process in raw(store, profile, "samples")["processes"]]
    assert list(map(len, processes)) == [50] * 3 and (profile.runs, profile.processes) == (150, 3)
    figures = profile.latency_ms
    assert figures.median == np.median(np.median(processes, axis=1)) == pytest.approx(1000 / profile.fps)
    assert figures.min == np.min(processes) and figures.p90 == pytest.approx(np.percentile(processes, 90))
    assert figures.p99 is None and figures.ci95[0] <= figures.median <= figures.ci95[1]
    assert profile.load_ms > 0 and profile.first_inference_ms > 0 and profile.peak_memory_mb > 10

    layers = raw(store, profile, "layers")
    assert profile.layers_by_compute_unit == {"CPU": len(layers)}
    assert profile.slowest_layers[0].ms == max(layer["ms"] for layer in layers)
    assert any("Conv" in layer.op_type for layer in profile.slowest_layers)
    assert profile.device.runtimes["onnxruntime"].version == onnxruntime.__version__
    assert profile.settings["shapes"] == {"image": [1, 3, 16, 16]} and "load" in profile.device_state
    assert store.get(profile.id, Profile) == profile


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "CUDAExecutionProvider"}, "CUDA"),
        ({"target": "gpu"}, "gpu"),
        ({"streams": 2}, "streams does not apply"),
        ({"runs": 0}, "runs"),
        ({"shapes": {"imag": [1, 3, 16, 16]}}, "imag"),
    ],
)
def test_what_cannot_be_measured_as_asked_is_refused(run_step, store, cnn, options, cause):
    with pytest.raises(InputError, match=cause):
        run_step(ProfileStep.of(model=cnn, **options))
    assert list(store.rows()) == []


def test_a_comparison_pairs_blocks_in_fresh_processes(run_step, store, board, cnn, tmp_path):
    other = models.cnn(tmp_path / "other.onnx", seed=1)
    options = QUICK | {"processes": 3, "runs": 2000}
    comparison = run_step(CompareStep.of(baseline=cnn, candidate=other, **options), board)

    ids = comparison.baseline_profile_id, comparison.candidate_profile_id
    ours, theirs = (raw(store, store.get(record_id, Profile), "samples")["processes"] for record_id in ids)
    for one, another in zip(ours, theirs, strict=True):
        sizes = list(map(len, one["blocks"]))
        assert sizes == list(map(len, another["blocks"])) and sum(sizes) == 2000 and len(sizes) >= 4
    assert (len(ours), comparison.interleaved, comparison.identical) == (3, True, False)
    assert (comparison.ratio, comparison.ci95, comparison.verdict) == latency.judge(ours, theirs, 0.02)[:3]


def test_processes_take_turns_where_both_models_do_not_fit(run_step, store, sshd, cnn, tmp_path):
    # The agent's processes read /proc/meminfo through this, so the device seems to have 1 MB free.
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import pathlib\nreal = pathlib.Path.read_bytes\npathlib.Path.read_bytes = lambda path: "
        "b'MemTotal: 9999 kB\\nMemAvailable: 1000 kB' if str(path) == '/proc/meminfo' else real(path)\n"
    )
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH={tmp_path}/site exec {sshd.device(".").extras["python"]} "$@"\n'
    )
    python.chmod(0o755)
    step = CompareStep.of(
        baseline=cnn, candidate=models.cnn(tmp_path / "b.onnx", seed=1), **QUICK | {"processes": 2}
    )
    comparison = run_step(step, sshd.device(tmp_path / "small", python=python))
    assert (comparison.interleaved, comparison.processes) == (False, 2) and comparison.ci95


def test_python_38_with_onnxruntime_116_and_no_onnx_profiles_and_invokes(
    run_step, sshd, tmp_path, cnn, images, cli
):
    board = sshd.device(tmp_path / "old", python=environment("3.8", "onnxruntime==1.16.3"))
    profile = run_step(ProfileStep.of(model=cnn, **QUICK | {"layers": True}), board)
    runtime = profile.device.runtimes["onnxruntime"]
    assert (profile.device.python[:4], runtime.version, runtime.details["onnx"]) == ("3.8.", "1.16.3", None)
    assert profile.slowest_layers

    invocation = run_step(InvokeStep.of(model=cnn, inputs=images), board)
    (direct,) = onnxruntime.InferenceSession(cnn).run(None, dict(np.load(images)))
    np.testing.assert_allclose(np.load(invocation.uri)["logits"], direct, atol=1e-4)
    assert "pip install onnx" in cli("quantize", cnn, "--device", board.url, code=2).stderr


def test_a_baseline_or_a_reference_does_not_become_the_latest_model(run_step, store, tmp_path):
    old, new, other = (models.cnn(tmp_path / f"{name}.onnx", seed=len(name)) for name in ("a", "bb", "ccc"))
    quick = {"runs": 3, "processes": 1, "layers": False, "settle_s": 0}
    run_step(CompareStep.of(baseline=old, candidate=new, **quick))
    run_step(InvokeStep.of(model="latest", reference=other))
    assert run_step(ProfileStep.of(model="latest", baseline=other, **quick)).model == "bb"
    run_step(InvokeStep.of(model=old))
    assert store.latest_artifact(["onnx"]).model == "a"
    store.tag(store.latest_artifact(["onnx"]).id, {"stage": "old"})
    assert store.latest_artifact(["onnx"]).tags == {"stage": "old"}
