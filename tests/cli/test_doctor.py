"""``doctor --try``. test_install.py runs it from a wheel, on every real runtime."""

import json
import subprocess
import sys

import pytest

from airflow_edge_provider.cli.doctor.bug_report import write_report
from airflow_edge_provider.runtimes.onnxruntime.targets import SUFFIX, offered
from tests.standins import trtexec
from tests.standins.ai_hub.service import S24, TOKEN, hub  # noqa: F401
from tests.standins.device_farm import device_farm  # noqa: F401
from tests.support.patched_python import patched_python

# ONNX Runtime, as a bad driver would leave it.
WRONG_OUTPUTS = """
import onnxruntime
run = onnxruntime.InferenceSession.run
def reversed_run(*arguments):
    return [output[:, ::-1].copy() for output in run(*arguments)]
onnxruntime.InferenceSession.run = reversed_run
"""


def states(printed):
    """By runtime and target: whether build, invoke and profile passed."""
    return {
        (row["runtime"], row["target"]): [
            row[step] and row[step]["ok"] for step in ("build", "invoke", "profile")
        ]
        for row in json.loads(printed.stdout)["trials"]
    }


def report_in(folder):
    (path,) = folder.glob("edgebench-doctor-*")
    return path.read_text()


def test_a_runtime_that_computes_wrongly_fails_at_invoke(cli, sshd, tmp_path):
    board = sshd.device(tmp_path / "board", python=patched_python(tmp_path, WRONG_OUTPUTS))
    board.password = "hunter2-of-the-board"
    said = cli("doctor", board.url, "--try", "--runtime", "onnxruntime", code=1)
    assert ["onnxruntime", "cpu", "ok", "FAILED", "ok"] in map(str.split, said.stdout.splitlines())
    assert "onnxruntime cpu invoke: the outputs are wrong" in said.stdout
    assert "Error: invoke failed for onnxruntime on cpu" in said.stderr
    report = report_in(tmp_path)
    assert (
        "the outputs are wrong" in report and "process 1: median" in report and '"onnxruntime": "1.' in report
    )
    assert "hunter2" not in report + said.stdout + said.stderr
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(("fault", "expected"), [(None, [True] * 3), ("no_engine", [False, None, None])])
def test_an_engine_is_built_on_the_device_and_trtexecs_words_are_kept(cli, sshd, tmp_path, fault, expected):
    board = sshd.device(tmp_path / "board", trtexec_path=trtexec.install(tmp_path / "bin", fault=fault).path)
    said = cli("doctor", board.url, "--try", "--runtime", "tensorrt", "--json", code=int(bool(fault)))
    assert states(said) == {("tensorrt", "gpu"): expected}
    assert "TensorRT.trtexec" in report_in(tmp_path).partition("===== tensorrt build")[2]


def test_on_ai_hub_the_one_target_that_takes_nothing_fails(hub, cli, tmp_path):  # noqa: F811
    def no_gpu(detail):
        for layer in detail.layer_details:
            if layer.compute_unit == hub.pb.COMPUTE_UNIT_GPU:
                layer.compute_unit = hub.pb.COMPUTE_UNIT_CPU

    hub.edit_profile = no_gpu
    assert states(cli("doctor", "--ai-hub", S24, "--try", "--json", code=1)) == {
        ("litert", "npu"): [True, True, True],
        ("litert", "gpu"): [True, False, False],
        ("litert", "cpu"): [True, True, True],
    }
    assert "the GPU took no layer" in report_in(tmp_path) and TOKEN not in report_in(tmp_path)


def try_phone(farm, folder, answer):
    command = [sys.executable, "-m", "airflow_edge_provider", "doctor", "--try", "--json"]
    command += ["--phone", "Samsung Galaxy S24", "--project-arn", farm.project_arn]
    command += ["--benchmark-model", farm.benchmark_model]
    return subprocess.run(command, cwd=folder, input=answer, capture_output=True, text=True)


@pytest.mark.parametrize("answer", ["n\n", ""])
def test_a_billed_phone_states_its_cost_and_is_not_used_without_a_yes(device_farm, tmp_path, answer):  # noqa: F811
    said = try_phone(device_farm, tmp_path, answer)
    assert said.returncode == 2 and "at most 5 device minutes" in said.stderr and "USD 0.85" in said.stderr
    assert not device_farm.runs and not list(tmp_path.glob("edgebench-doctor-*"))


@pytest.mark.system
def test_all_targets_of_a_billed_phone_share_the_one_run_that_was_announced(device_farm, tmp_path):  # noqa: F811
    said = try_phone(device_farm, tmp_path, "y\n")
    assert said.returncode == 0, said.stderr
    assert states(said) == {("litert", target): [True] * 3 for target in ("cpu", "gpu", "nnapi")}
    (request,) = device_farm.requests
    assert request["executionConfiguration"]["jobTimeoutMinutes"] == 5
    report = report_in(tmp_path)
    assert "Inference timings in us" in report and device_farm.project_arn.split(":")[4] not in report


def test_a_phone_that_cannot_be_reached_still_leaves_a_report(cli, tmp_path):
    said = cli("doctor", "adb://?adb_path=/nowhere/adb", "--try", code=2)
    assert "For a bug report" in said.stderr and "/nowhere/adb does not start" in report_in(tmp_path)


def test_the_report_hides_secrets_that_a_tool_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", 'own"hidden-1')
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "harmless")
    lines = [
        "GET https://me:hidden-2@example.com/model?X-Amz-Signature=hidden-3 failed",
        "AWS_SECRET_ACCESS_KEY=hidden-4",
        'AIRFLOW_CONN_PI={"login": "pi", "extra": "hidden-5"}',
        '{"password": "two hidden-6"}',
        "Authorization: Bearer hidden-7",
        'denied for own"hidden-1',
        "-----BEGIN OPENSSH PRIVATE KEY-----\nhidden8\n-----END OPENSSH PRIVATE KEY-----",
        "arn:aws:devicefarm:us-west-2:123456789012:run:a",
        "prompt_tokens: 128, harmless",
    ]
    write_report(path := tmp_path / "report", {"error": lines}, {"job": "\n".join(lines)})
    text = path.read_text()
    assert "hidden" not in text and "123456789012" not in text
    assert text.count(lines[-1]) == text.count("https://example.com/model failed") == 2


@pytest.mark.parametrize(
    ("built_in", "units", "targets"),
    [
        ("Azure CPU", "", "cpu"),
        ("Tensorrt CUDA CPU", "", "cpu gpu tensorrt"),
        ("Xnnpack CPU", "CPU NPU", "cpu npu xnnpack openvino"),
    ],
)
def test_every_provider_of_a_device_is_tried(built_in, units, targets):
    plugged = [{"provider": f"OpenVINO{SUFFIX}", "unit": unit, "id": unit} for unit in units.split()]
    assert offered([name + SUFFIX for name in built_in.split()], plugged) == targets.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "gpu"], "--target is for --try"),
        (["--try", "--runtime", "lightrt"], "did you mean 'litert'"),
        (["local", "--device", "other"], "two devices"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(cli, arguments, message):
    assert message in cli("doctor", *arguments, code=2).stderr
