import asyncio
import json
import struct
import subprocess
from pathlib import Path

import pytest
from botocore import xform_name

from airflow_edge_provider.cli.devices import list_phones
from airflow_edge_provider.devices.device_farm import api
from airflow_edge_provider.devices.device_farm.apk import PACKAGE, write_apk
from airflow_edge_provider.errors import DeviceOfflineError, EdgebenchError, InputError, JobError
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.standins.device_farm import ACCOUNT, Refusal, catalogue_entry
from tests.standins.tflite_models import write_tflite

THROTTLED = Refusal("ThrottlingException", "Rate exceeded")


@pytest.fixture
def step(model):
    return ProfileStep.of(model=model, processes=1, layers=False)


def android(device):
    return asyncio.run(device.describe(["litert"])).os


def test_the_catalogue_is_read_from_every_page_without_iphones(farm):
    names = [(each.name, each.os_version) for each in list_phones()]
    assert len(names) == 6 and names[2:4] == [("Samsung Galaxy S24", "14"), ("Samsung Galaxy S24", "15")]


def test_the_choice_survives_a_reordered_and_grown_catalogue(farm, phone):
    assert android(phone()) == "Android 14"
    farm.devices = [catalogue_entry("Samsung Galaxy S24", "16"), *reversed(farm.devices)]
    assert (android(phone()), android(phone(os_version=15))) == ("Android 14", "Android 15")


@pytest.mark.parametrize(
    ("address", "kind", "message"),
    [
        ({"phone": "galaxy s24"}, InputError, "did you mean 'Samsung Galaxy S24' or"),
        ({"os_version": "1"}, InputError, "one of: 14, 15"),
        ({"phone": "Google Pixel 9"}, DeviceOfflineError, "not available"),
        ({"project_arn": f"{ACCOUNT}:project:other"}, InputError, "check project_arn"),
        ({"project_arn": f"{ACCOUNT}:testgrid-project:x"}, InputError, "must look like"),
        ({"benchmark_model": "/no/such/file"}, InputError, "benchmark_model: .* does not exist"),
        ({"benchmark_model": __file__}, InputError, "is not a program"),
    ],
)
def test_a_wrong_address_costs_nothing(address, kind, message, farm, phone, step, run_step):
    with pytest.raises(kind, match=message):
        run_step(step, phone(**address))
    assert not farm.calls["create_upload"]


def test_an_onnx_model_is_sent_to_the_converter(phone, cnn, run_step):
    with pytest.raises(InputError, match="compile tflite"):
        run_step(ProfileStep.of(model=cnn), phone())


def test_the_default_program_is_the_build_for_the_phones_architecture(farm, phone, step, run_step):
    arm64 = b"\x7fELF" + bytes(14) + struct.pack("<H", 183)
    farm.served["official/android_arm_benchmark_model"] = arm64
    with pytest.raises(InputError, match="android_arm_benchmark_model is for another architecture"):
        run_step(step, phone(phone="Samsung Galaxy A13 5G", benchmark_model=None))
    with open(farm.benchmark_model, "rb") as program:
        farm.served["official/android_aarch64_benchmark_model"] = program.read()
    assert run_step(step, phone(benchmark_model=None)).runs


def test_missing_credentials_name_the_ways_to_give_them(farm, phone, step, run_step, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match=r"(?s)no AWS credentials.*aws_conn_id"):
        run_step(step, phone())


@pytest.mark.parametrize(
    ("operation", "code", "message"),
    [
        ("list_devices", "UnrecognizedClientException", "wrong or have expired"),
        ("schedule_run", "AccessDeniedException", "allow devicefarm:ScheduleRun"),
        ("schedule_run", "LimitExceededException", "higher quota"),
    ],
)
def test_a_refusal_has_its_remedy_and_leaves_nothing(operation, code, message, farm, phone, step, run_step):
    farm.faults[operation] = [Refusal(code, "no")]
    with pytest.raises(EdgebenchError, match=message):
        run_step(step, phone())
    assert (farm.calls[operation], farm.uploads) == (1, {})


@pytest.mark.parametrize(
    "failure",
    [
        {"metadata": json.dumps({"errorCode": "X", "errorMessage": "AWS's reason"})},
        {"message": "AWS's reason"},
    ],
)
def test_a_rejected_upload_shows_the_reason(failure, farm, phone, step, run_step):
    farm.reject_uploads = failure
    with pytest.raises(JobError, match=r"rejected the upload .*AWS's reason"):
        run_step(step, phone())
    assert (farm.runs, farm.uploads) == ([], {})


def test_throttling_server_errors_and_expired_urls_are_ridden_out(farm, phone, step, run_step):
    for operation in (
        "list_devices",
        "create_upload",
        "get_upload",
        "schedule_run",
        "get_run",
        "list_artifacts",
    ):
        farm.faults[operation] = [THROTTLED, THROTTLED]
    farm.faults["list_jobs"] = [Refusal("InternalFailure", "", 503)]
    for method in ("PUT", "GET"):
        farm.faults[method] = [Refusal("AccessDenied", "Request has expired", 403), Refusal("", "", None)]
    assert run_step(step, phone()).runs
    assert (len(farm.runs), farm.uploads) == (1, {}) and not any(farm.faults.values())


def test_endless_throttling_ends(farm):
    farm.faults["list_devices"] = [THROTTLED] * 100
    with pytest.raises(JobError, match="Rate exceeded"):
        list_phones()
    assert farm.calls["list_devices"] == api.ATTEMPTS


def test_a_url_that_always_fails_is_never_shown(farm, phone, step, run_step):
    farm.faults["PUT"] = [Refusal("AccessDenied", "", 403)] * 100
    with pytest.raises(JobError, match="HTTP 403") as caught:
        run_step(step, phone())
    assert farm.url not in str(caught.value) and farm.uploads == {}


@pytest.mark.system
def test_the_command_lists_phones_and_measures_on_one(farm, cli, model, tmp_path):
    assert "Samsung Galaxy S24 Ultra" in cli("list-devices", "--phones").stdout
    address = ["--project-arn", farm.project_arn, "--benchmark-model", farm.benchmark_model]
    profile = cli.json("profile", model, "--phone", "Samsung Galaxy S24", *address, "--processes", 1)
    assert profile["details"]["device_farm"]["run_arn"] == farm.runs[0]["arn"]
    other = write_tflite(tmp_path / "other.tflite", ["TANH"])
    result = cli.json("compare", model, other, "--phone", "Samsung Galaxy S24", *address, "--processes", 2)
    assert (result["kind"], result["processes"], len(farm.runs)) == ("comparison", 2, 2)
    assert "did you mean" in cli("profile", model, "--phone", "Galaxy S24", *address, code=2).stderr


def test_the_documented_policy_allows_exactly_the_calls_that_are_made(farm, phone, step, run_step):
    farm.handset_free.clear()
    with pytest.raises(JobError, match="so it was stopped"):
        run_step(step, phone(), lock_timeout_s=1)
    page = (Path(__file__).parents[3] / "docs/device-farm.md").read_text()
    policy = json.loads(page.partition("```json")[2].partition("```")[0])
    allowed = [action for statement in policy["Statement"] for action in statement["Action"]]
    assert {xform_name(action.removeprefix("devicefarm:")) for action in allowed} == set(farm.calls)


def test_androids_own_tools_accept_the_placeholder_app(tmp_path):
    write_apk(apk := tmp_path / "placeholder.apk")
    badging = subprocess.run(
        ["aapt", "dump", "badging", apk], capture_output=True, text=True, check=True
    ).stdout
    assert f"package: name='{PACKAGE}'" in badging and "sdkVersion:'21'" in badging
    subprocess.run(["apksigner", "verify", apk], check=True)
