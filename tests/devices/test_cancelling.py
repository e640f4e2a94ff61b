"""A job and all that it started end when they should, and nothing else does."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from airflow_edge_provider import IN_COMMAND_VARIABLE
from airflow_edge_provider.agent import interpreter
from airflow_edge_provider.agent.job.jobdir import JobDir, write_json
from airflow_edge_provider.agent.task import agent_command
from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.devices.blocking import BlockingDevice
from airflow_edge_provider.engine.runner import Limits, open_runner
from airflow_edge_provider.errors import DeviceOfflineError, JobError
from airflow_edge_provider.jobs import Job
from airflow_edge_provider.store import Store
from tests.support.drill import retrying_journal
from tests.support.sshd import wait_for


def test_cancelling_ends_a_daemon_and_a_child_without_the_marker(drill, leave_job, store):
    step, journal = drill.hold().step(children=True), retrying_journal()
    leave_job(step, drill, journal)
    drill.await_start()
    assert len(drill.processes()) >= 3
    with open_runner(step, store, open_device(drill.url), journal=journal) as runner:
        runner.abandon()
    drill.await_quiet()
    assert (drill.board.jobs(), journal.load()) == ([], None)


def test_a_job_that_ends_well_leaves_nothing_running(drill, run_step):
    run_step(drill.step(children=True), drill)
    drill.await_quiet()
    assert drill.board.jobs() == []


def test_a_timeout_ends_the_job_and_keeps_its_log(drill, store):
    step = drill.hold().step(children=True)
    with open_runner(step, store, open_device(drill.url), limits=Limits(timeout_s=1)) as runner:
        with pytest.raises(JobError, match="past its deadline of 1 s") as caught:
            runner.run()
        failure = runner.record_failure(caught.value)
    drill.await_quiet()
    assert b"running" in store.files.read(failure.files["log"])


@pytest.mark.parametrize(
    ("limit", "cause"), [("timeout_s", "past its deadline"), ("expires_at", "outlived its task")]
)
def test_without_a_controller_the_job_ends_at_its_own_deadline(limit, cause, drill, leave_job, run_step):
    step, journal = drill.hold().step(children=True), retrying_journal()
    value = 3 + (time.time() if limit == "expires_at" else 0)
    job = leave_job(step, drill, journal, **{limit: value})
    wait_for((drill.board.work_dir / "jobs" / job / "result.json").exists, "the deadline")
    drill.await_quiet()
    with pytest.raises(JobError, match=cause):
        run_step(step, drill, journal=journal)


def test_waiting_for_the_lock_has_its_own_deadline(drill, leave_job, run_step):
    first = leave_job(drill.hold().step(), drill)
    drill.await_start()
    with pytest.raises(JobError, match=r"waited 0\.5 s for the device's lock"):
        run_step(drill.step(), drill, lock_timeout_s=0.5)
    assert drill.board.jobs() == drill.starts() == [first]


@pytest.mark.parametrize(("number", "where"), [(signal.SIGINT, "ssh"), (signal.SIGTERM, "local")])
def test_interrupting_a_command_ends_its_job(number, where, drill, cli, cnn):
    device = ["--device", drill.url] if where == "ssh" else []
    env = {"EDGEBENCH_WORK_DIR": str(drill.board.work_dir)}
    # A test run in the background inherits an ignored SIGINT, and would pass that on.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    command = cli.start("profile", cnn, *device, "--runs", 10**9, "--settle-s", 0, env=env)
    signal.signal(signal.SIGINT, handler)
    try:
        wait_for(lambda: len(drill.processes()) > 1, "the runtime's process", 200)
        command.send_signal(number)
        assert "Traceback" not in command.communicate(timeout=60)[1]
    finally:
        command.kill()
    drill.await_quiet()
    assert (command.returncode, drill.board.jobs()) == (130, [])


@pytest.mark.parametrize("where", ["ssh", "local"])
def test_the_job_of_a_killed_command_ends(where, make_drill, cli, cnn):
    drill = make_drill(reconnect_s=0)
    device = ["--device", drill.url] if where == "ssh" else []
    env = {"EDGEBENCH_WORK_DIR": str(drill.board.work_dir)}
    with cli.start("profile", cnn, *device, "--runs", 10**9, "--settle-s", 0, env=env) as command:
        try:
            wait_for(lambda: len(drill.processes()) > 1, "the runtime's process", 200)
        finally:
            command.kill()
    drill.await_quiet()


def test_a_commands_job_outlasts_a_reconnection_but_not_the_command(make_drill, store, monkeypatch):
    monkeypatch.setenv(IN_COMMAND_VARIABLE, "1")
    monkeypatch.setattr("airflow_edge_provider.devices.agent._BACKOFF_S", 0)
    drill, journal = make_drill(reconnect_s=4).hold(), retrying_journal()
    step, device = drill.step(children=True), open_device(drill.url)
    with open_runner(step, store, device, journal=journal) as runner:
        job_id = runner.run(defer=True).job_id
    with BlockingDevice(open_device(drill.url)) as again:
        again.call(again.device.poll, job_id)
        time.sleep(5)
        assert again.call(again.device.poll, job_id).state == "running"
    drill.await_quiet()
    with (
        open_runner(step, store, open_device(drill.url), journal=journal) as runner,
        pytest.raises(DeviceOfflineError, match="its command was no longer connected"),
    ):
        runner.run()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_night_ends_with_its_command_and_pins_nothing(number, drill, cli, cnn, tmp_path):
    models = {"net": {"source": str(cnn), "runs": 10**9, "settle_s": 0}}
    devices = {"board": {"device": "local", "variants": ["fp32"]}}
    (tmp_path / "fleet.yaml").write_text(json.dumps({"models": models, "devices": devices}))
    env = {"EDGEBENCH_WORK_DIR": str(drill.board.work_dir)}
    with cli.start("run", "fleet.yaml", "--store", "nights", env=env) as command:
        try:
            wait_for(lambda: len(drill.processes()) > 1, "the runtime's process", 400)
            (airflow,) = psutil.Process(command.pid).children()
        finally:
            command.send_signal(number)
    wait_for(lambda: not airflow.is_running() or airflow.status() == "zombie", "Airflow to end")
    drill.await_quiet()
    assert drill.board.jobs() == []
    assert {row["id"].partition("-")[0] for row in Store(str(tmp_path / "nights")).rows()} == {"artifact"}


def test_a_converter_in_its_own_session_ends_with_a_killed_parent():
    child = f"from {interpreter.__name__} import *; serve(lambda: (print(flush=True), signal.pause()))"
    start = f"Interpreter([sys.executable, '-c', {child!r}], start_new_session=True).request()"
    command = [sys.executable, "-c", f"from {interpreter.__name__} import *; {start}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"\n"
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""  # the child holds this pipe for as long as it lives


def test_a_task_told_to_stop_while_planning_starts_no_job(drill, store):
    with open_runner(drill.step(), store, open_device(drill.url)) as runner:
        runner.stop()
        with pytest.raises(JobError, match="told to stop"):
            runner.run()
    assert drill.starts() == drill.board.jobs() == []


@pytest.fixture
def folder(tmp_path):
    folder = JobDir.of(tmp_path, f"job-{os.getpid()}")
    folder.path.mkdir(parents=True)
    return folder


@pytest.mark.parametrize("text", ["", "0", "1", "-1", "x", "9" * 30, "a stranger", "our own group"])
def test_a_wrong_pid_in_the_jobs_folder_reaches_no_other_group(text, folder, monkeypatch):
    signalled = []
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        monkeypatch.setattr(os, "killpg", lambda *arguments: signalled.append(arguments))
        monkeypatch.setattr(os, "kill", lambda *arguments: signalled.append(arguments))
        folder.alive.write_text(
            str({"a stranger": stranger.pid, "our own group": os.getpgrp()}.get(text, text))
        )
        with folder.alive.open() as alive:
            fcntl.flock(alive, fcntl.LOCK_EX)
            folder.kill()
    assert signalled == []


def test_a_supervisor_started_by_hand_spares_its_callers_group(folder):
    write_json(folder.spec, Job(items=[]).to_dict() | {"settings": {"cache_gb": 1, "lease_s": 1}})
    caller = "import subprocess, sys; print(subprocess.call(sys.argv[1:]))"
    command = [sys.executable, "-c", caller, *agent_command("supervise", str(folder.path))]
    done = subprocess.run(command, start_new_session=True, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["running", "0"]), done.stderr
