"""An Airflow connection as a device, for the hook and for the trigger."""

import asyncio
import time

import pytest

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.hooks import SSHDeviceHook
from airflow_edge_provider.triggers.job import JobTrigger
from tests.support.relay import Relay
from tests.support.sshd import free_port


@pytest.fixture
def connect(sshd, tmp_path, monkeypatch):
    def add(conn_id, **extras):
        for name, value in sshd.device(tmp_path / conn_id, **extras).connection(conn_id).items():
            monkeypatch.setenv(name, value)

    return add


def test_the_hook_describes_tests_and_runs_commands_through_a_jump_host(connect, sshd):
    connect("gate")
    connect("pi", jump_conn_id="gate")
    hook, before = SSHDeviceHook("pi"), sshd.logins()
    assert hook.describe()["runtimes"]["onnxruntime"]["version"]
    assert sshd.logins() == before + 2
    assert hook.test_connection()[0]
    assert asyncio.run(hook.run_command("echo hello"))[:2] == (0, "hello\n")


def test_testing_a_connection_says_what_is_wrong(connect):
    connect("off", port=free_port())
    reached, message = SSHDeviceHook("off").test_connection()
    assert not reached and "cannot reach off" in message


def test_a_connection_that_is_no_device_is_bad_input(connect, monkeypatch):
    connect("loop", jump_conn_id="loop")
    connect("odd", cache_gb="lots")
    monkeypatch.setenv("AIRFLOW_CONN_DB", "postgres://127.0.0.1")
    for conn_id, said in {"loop": "form a loop", "odd": "cache_gb", "db": "of the type 'postgres'"}.items():
        with pytest.raises(InputError, match=said):
            open_device(conn_id)


def test_a_command_names_an_unknown_connection(cli, cnn, tmp_path):
    done = cli("invoke", cnn, "--device", "nowhere", code=2)
    assert "no connection 'nowhere'" in done.stderr and "airflow connections add" in done.stderr
    assert not (tmp_path / "store").exists()


def test_a_trigger_does_not_fire_before_the_worker_can_have_reported_the_deferral(connect, monkeypatch):
    async def fire():
        return await anext(JobTrigger(address="pi", job_id="long-gone").run())

    connect("pi")
    monkeypatch.setenv("AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL", "1")
    started = time.monotonic()
    assert asyncio.run(fire()).payload["problem"] is None
    assert time.monotonic() - started > 1.9


def test_the_triggers_of_one_device_share_one_connection(connect, sshd):
    async def first_event(number):
        trigger = JobTrigger(**JobTrigger(address="pi", job_id=f"job-{number}").serialize()[1])
        return [event.payload async for event in trigger.run()]

    async def watch():
        return await asyncio.gather(*map(first_event, range(10)))

    with Relay(sshd.port, delay_s=0.05) as relay:
        connect("pi", port=relay.port)
        assert asyncio.run(watch()) == [[{"log_offset": 0, "problem": None}]] * 10
        assert relay.connections == 1
