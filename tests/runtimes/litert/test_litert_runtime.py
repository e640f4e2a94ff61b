import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from airflow_edge_provider.agent.drivers.litert import rewrite as litert_rewrite
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Profile
from airflow_edge_provider.runtimes.litert.layers import read_rows
from airflow_edge_provider.runtimes.litert.model import read_facts
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import CompareStep, ProfileStep
from tests.standins import benchmark_model
from tests.standins.desk_phone import SERIAL, DeskPhone
from tests.standins.tflite_models import WEIGHTS, WIDTH, fresh_outputs, write_stateful, write_tflite

QUICK = {"runs": 5, "processes": 1, "settle_s": 0}
# A real external delegate that claims no node.
IDLE_DELEGATE = """
static int prepare(void *context, void *delegate) { return 0; }
static void *delegate[8] = {0, prepare};
void *tflite_plugin_create_delegate(char **keys, char **values, long count, void *report) { return delegate; }
void tflite_plugin_destroy_delegate(void *which) {}
"""


@pytest.fixture
def model(tmp_path):
    return write_tflite(tmp_path / "dense.tflite")


def test_a_file_describes_itself(tmp_path):
    facts = read_facts(Path(write_tflite(tmp_path / "m.tflite", dynamic=True)))
    assert [(spec.name, spec.dtype, spec.shape) for spec in (*facts.input_specs, *facts.output_specs)] == [
        ("pixels:0", "float32", [None, WIDTH]),
        ("scores", "float32", [None, WIDTH]),
    ]
    assert (facts.precision, facts.details["layers"]) == ("fp32", 2)


@pytest.mark.parametrize(
    ("name", "write"),
    [("metadata.json", json.dumps), ("TFLITE_ULTRALYTICS_METADATA.json", json.dumps), ("temp_meta.txt", str)],
)
def test_the_metadata_that_ultralytics_appends_is_read(model, name, write):
    with zipfile.ZipFile(model, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, write({"task": "pose", "names": {0: "person"}, "kpt_shape": [17, 3]}))
    details = read_facts(Path(model)).details
    said = [details[key] for key in ("stated_task", "class_names", "keypoint_shape")]
    assert said == ["pose", ["person"], [17, 3]]


def test_every_cut_of_a_file_is_refused(model, tmp_path):
    content = Path(model).read_bytes()
    for length in range(0, len(content) - 32, 61):
        (tmp_path / "cut.tflite").write_bytes(content[:length])
        with pytest.raises(InputError, match=r"not a TFLite model|cut short"):
            read_facts(tmp_path / "cut.tflite")


def test_halved_weights_keep_float32_edges_and_are_no_layers(model, tmp_path):
    halved = litert_rewrite.load(Path(model))
    litert_rewrite.halve_weights(halved)
    litert_rewrite.save(halved, path := tmp_path / "half.tflite")
    facts = read_facts(path)
    assert (facts.precision, facts.input_specs[0].dtype, facts.details["layers"]) == ("fp16", "float32", 2)
    assert Path(model).stat().st_size - path.stat().st_size > WEIGHTS.nbytes * 0.4
    assert path.read_bytes().index(WEIGHTS.astype(np.float16).tobytes()) % 16 == 0
    pixels = np.ones((1, WIDTH), np.float32)
    scores = Interpreter(str(path)).get_signature_runner()(**{"pixels:0": pixels})["scores"]
    np.testing.assert_allclose(scores, np.tanh(pixels @ WEIGHTS.T), atol=5e-3)


def test_a_weight_beyond_float16_stays_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.standins.tflite_models.WEIGHTS", WEIGHTS * 1e6)
    halved = litert_rewrite.load(Path(write_tflite(tmp_path / "m.tflite")))
    litert_rewrite.halve_weights(halved)
    assert len(halved.subgraphs[0].operators) == 2


def test_without_benchmark_model_latency_is_measured_and_layer_times_are_absent(model, run_step):
    profile = run_step(ProfileStep.of(model=model, **QUICK))
    assert (profile.format, profile.runs, profile.slowest_layers) == ("tflite", 5, None)
    assert profile.latency_ms.median > 0 and profile.peak_memory_mb > 0
    assert profile.layers_by_compute_unit == {"CPU": 2}
    assert any("benchmark_model_path" in warning for warning in profile.warnings)


def test_a_board_with_benchmark_model_gives_layer_times(sshd, tmp_path, run_step):
    program = benchmark_model.install(tmp_path / "bench mark")
    board = sshd.device(tmp_path / "board", benchmark_model_path=str(program))
    model = write_tflite(tmp_path / "m.tflite", ["FULLY_CONNECTED", "TANH", "FLOOR"])
    profile = run_step(ProfileStep.of(model=model, **QUICK), board)
    assert [(layer.op_type, layer.compute_unit) for layer in profile.slowest_layers] == [
        ("TfLiteXNNPackDelegate", "CPU"),
        ("FLOOR", "CPU"),
    ]
    assert profile.layers_by_compute_unit == {"CPU": 3}


def test_two_files_are_compared_in_interleaved_blocks_on_a_board(model, board, tmp_path, run_step, store):
    deeper = write_tflite(tmp_path / "deeper.tflite", ["FULLY_CONNECTED", "TANH"] * 3)
    step = CompareStep.of(baseline=model, candidate=deeper, runs=1200, processes=3, settle_s=0)
    result = run_step(step, board)
    assert result.interleaved and result.ci95[0] <= result.ratio <= result.ci95[1]
    profiles = [
        store.get(record_id, Profile)
        for record_id in (result.baseline_profile_id, result.candidate_profile_id)
    ]
    assert [profile.layers_by_compute_unit for profile in profiles] == [{"CPU": 2}, {"CPU": 6}]
    samples = [
        json.loads(Path(store.files.uri(profile.files["samples"])).read_text()) for profile in profiles
    ]
    ours, theirs = ([list(map(len, process["blocks"])) for process in side["processes"]] for side in samples)
    assert ours == theirs and [(sum(sizes), len(sizes) > 2) for sizes in ours] == [(1200, True)] * 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_invoking_on_a_board_gives_the_outputs_by_name(dynamic, board, tmp_path, run_step):
    pixels = np.random.default_rng(1).normal(size=(5, WIDTH)).astype(np.float32)
    np.savez(tmp_path / "in.npz", **{"pixels:0": pixels})
    model = write_tflite(tmp_path / "m.tflite", dynamic=dynamic)
    invocation = run_step(InvokeStep.of(model=model, inputs=tmp_path / "in.npz"), board)
    np.testing.assert_allclose(np.load(invocation.uri)["scores"], np.tanh(pixels @ WEIGHTS.T), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "needs an external delegate"),
        ({"target": "cpuu"}, "did you mean 'cpu'"),
        ({"target_options": {"num_runs": 1}}, "no option 'num_runs'"),
        ({"streams": 2}, "streams does not apply"),
        ({"target": "npu", "target_options": {"library": "/no/such.so"}}, "does not load"),
    ],
)
def test_what_litert_cannot_honour_is_refused(options, message, model, run_step):
    with pytest.raises(InputError, match=message):
        run_step(ProfileStep.of(model=model, **QUICK, **options))


def test_a_real_delegate_that_takes_nothing_is_an_error(model, tmp_path, run_step):
    library = str(tmp_path / "libidle.so")
    compiler = [shutil.which("cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=IDLE_DELEGATE, text=True, check=True)
    with pytest.raises(InputError, match="took no layer"):
        run_step(ProfileStep.of(model=model, target="npu", target_options={"library": library}, **QUICK))


def test_the_delegate_prefix_does_not_mean_gpu():
    rows = [
        ("convolution_2d 0 -> relu 1", "Delegate/convolution_2d 0 -> relu 1"),
        ("Convolution (NHWC, F32) IGEMM", "Delegate/Convolution (NHWC, F32) IGEMM"),
        ("TfLiteGpuDelegateV2", "scores"),
        ("FLOOR", "my_delegate/floor"),
    ]
    layers = read_rows([{"op_type": t, "name": n, "node": 0, "ms": 1.0, "calls": 1} for t, n in rows], "GPU")
    assert [layer.compute_unit for layer in layers] == ["GPU", "CPU", "GPU", "CPU"]


@pytest.mark.parametrize("state", ["variable tensors", "resource variables"])
@pytest.mark.parametrize("on_phone", [False, True])
def test_every_sample_starts_from_the_initial_state(state, on_phone, run_step, sshd, tmp_path):
    model = write_stateful(tmp_path / "stateful.tflite", state)
    samples = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("f")
    np.savez(tmp_path / "samples.npz", x=samples)
    expected, run = fresh_outputs(model, samples), Interpreter(model).get_signature_runner()
    assert not np.allclose([run(x=x[None])["y"] for x in samples][-1], expected[-1], atol=1e-3)

    device = "local"
    if on_phone:
        device = sshd.device(tmp_path / "lab", adb_serial=SERIAL, **DeskPhone(tmp_path).extras)
    invocation = run_step(InvokeStep.of(model=model, inputs=tmp_path / "samples.npz"), device)
    np.testing.assert_allclose(np.load(invocation.uri)["y"], expected, atol=1e-6)
    assert invocation.settings["scoring"] == "state_reset"
