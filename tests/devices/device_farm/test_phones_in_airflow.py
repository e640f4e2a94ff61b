import asyncio
import json

import pytest

from airflow_edge_provider.errors import DeviceOfflineError, InputError
from tests.standins.device_farm import Refusal


def connection(farm, **fields):
    extra = {
        "endpoint_url": farm.url,
        "region_name": "eu-west-1",
        "config_kwargs": {"retries": {"max_attempts": 9}},
    }
    return json.dumps(
        {"conn_type": "aws", "login": "from-connection", "password": "dummy", "extra": extra, **fields}
    )


def test_the_hook_takes_a_connections_keys_but_not_its_region_or_retries(farm, monkeypatch):
    from airflow_edge_provider.hooks import DeviceFarmHook

    monkeypatch.setenv("AIRFLOW_CONN_LAB", connection(farm))
    assert len(DeviceFarmHook("lab").list_phones()) == 6
    assert farm.keys == {"from-connection"}
    assert DeviceFarmHook("lab").get_conn().meta.config.retries["total_max_attempts"] == 1
    monkeypatch.setenv("AIRFLOW_CONN_BOARD", connection(farm, conn_type="ssh"))
    with pytest.raises(InputError, match="has the type ssh"):
        DeviceFarmHook("board").get_conn()


def test_killing_a_deferred_task_stops_its_run(farm, phone):
    from airflow_edge_provider.jobs import Job
    from airflow_edge_provider.triggers.job import JobTrigger

    farm.handset_free.clear()
    device, job = phone(), Job(items=[])
    asyncio.run(device.start(job, None))
    asyncio.run(JobTrigger(address=device.phone.model_dump(), job_id=job.id).on_kill())
    assert (farm.calls["stop_run"], farm.uploads) == (1, {})


@pytest.mark.system
def test_a_missing_connection_never_falls_back_to_other_credentials(farm, airflow, cli):
    done = cli("list-devices", "--phones", "--aws-conn-id", "nope", code=2, env=airflow.env)
    assert "no connection 'nope'" in done.stderr and not farm.calls


@pytest.mark.system
def test_the_example_dag_converts_defers_and_profiles(farm, airflow, cnn):
    airflow.env["AIRFLOW_CONN_LAB"] = connection(farm)
    airflow.add_examples("phones.py")
    params = {"model": str(cnn), "project_arn": farm.project_arn, "benchmark_model": farm.benchmark_model}
    run = airflow.test(
        "edgebench_phones", "--conf", json.dumps(params | {"aws_conn_id": "lab"})
    ).assert_green()
    profile = run.xcom("profile")
    assert profile["parents"] == [run.xcom("convert")["id"]]
    assert profile["layers_by_compute_unit"] == {"GPU": run.xcom("convert")["details"]["layers"]}
    assert "DEFERRED" in run.output.upper()
    assert (len(farm.runs), farm.uploads, farm.keys) == (1, {}, {"from-connection"})


def test_a_trigger_that_loses_aws_reports_the_phone_as_offline(farm, phone):
    from airflow_edge_provider import errors
    from airflow_edge_provider.triggers.job import JobTrigger

    async def first_event():
        return await anext(JobTrigger(address=phone().phone.model_dump(), job_id="job").run())

    farm.faults["list_runs"] = [Refusal("", "", None)] * 100
    problem = asyncio.run(first_event()).payload["problem"]
    assert getattr(errors, problem["kind"]).status == "offline"


def test_losing_aws_while_assuming_a_role_is_offline_too(farm, monkeypatch):
    from airflow_edge_provider.hooks import DeviceFarmHook

    extra = {
        "endpoint_url": farm.url,
        "role_arn": "arn:aws:iam::123456789012:role/lab",
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
        "service_config": {"sts": {"endpoint_url": farm.url}},
    }
    monkeypatch.setenv("AIRFLOW_CONN_LAB", connection(farm, extra=extra))
    farm.faults["POST"] = [Refusal("", "", None)] * 100
    with pytest.raises(DeviceOfflineError, match="cannot reach"):
        DeviceFarmHook("lab").list_phones()
