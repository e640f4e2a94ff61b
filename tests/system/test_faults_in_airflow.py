"""Faults on a real scheduler, triggerer, API server and Celery workers."""

import json
import secrets
import subprocess
import sys
import time

import boto3
from cryptography.fernet import Fernet

from tests.support import models
from tests.support.relay import Relay
from tests.support.sshd import Sshd, make_key
from tests.system.lab import MARKS, SLOTS, TASK, scenario

pytestmark = MARKS


def mark_failed(lab, dag_id):
    drill = lab.drill()
    run, job = lab.running(dag_id, drill, children=True)
    lab.cluster.mark(run, TASK, "failed")
    marked = time.monotonic()
    drill.await_quiet()
    print(f"{dag_id}: the job was gone {time.monotonic() - marked:.1f} s after the task was marked failed")
    lab.until(lambda: not drill.board.jobs(), "the job's folder to go")
    assert (lab.finish(run).state, drill.events()) == ("failed", [("start", job)])


@scenario
def test_marking_a_deferred_task_failed_ends_its_job(lab):
    mark_failed(lab, "deferred")


@scenario
def test_marking_a_running_task_failed_ends_its_job(lab):
    mark_failed(lab, "blocking")


def clear(lab, dag_id):
    drill = lab.drill()
    run, first = lab.running(dag_id, drill, children=True)
    processes = drill.processes()
    lab.cluster.clear(run, TASK)
    second = lab.until_started(drill, 2)  # the first is still held, so it was killed
    assert not [each for each in processes if each in drill.processes()]
    drill.release()
    lab.finish(run).assert_green()
    assert drill.events() == [("start", first), ("start", second), ("end", second)]
    assert first != second and drill.board.jobs() == []
    return run, drill


@scenario
def test_clearing_a_deferred_task_replaces_its_job_and_clearing_it_when_finished_measures_again(lab):
    run, drill = clear(lab, "deferred")
    lab.cluster.clear(run, TASK)
    lab.until_started(drill, 3)
    lab.finish(run).assert_green()
    assert len(set(drill.starts())) == 3


@scenario
def test_clearing_a_running_task_replaces_its_job(lab):
    clear(lab, "blocking")


def time_out(lab, kind):
    for seconds in (30, 120):  # on a loaded machine the first may be over before a job has started
        drill = lab.drill()
        run = lab.finish(lab.start(f"{kind}_for_{seconds}", drill, children=True))
        if drill.starts():
            break
    drill.await_quiet()
    assert (run.state, len(drill.events()), drill.board.jobs()) == ("failed", 1, [])
    assert "Timeout" in run.output or "outlived its task" in run.output


@scenario
def test_execution_timeout_ends_the_job_of_a_deferred_task(lab):
    time_out(lab, "deferred")


@scenario
def test_execution_timeout_ends_the_job_of_a_running_task(lab):
    time_out(lab, "blocking")


@scenario
def test_after_a_worker_is_killed_the_retry_picks_up_the_same_job(lab):
    drill = lab.drill()
    run, job = lab.running("doomed_worker", drill)
    worker = lab.cluster.services["doomed"]
    worker.stop()
    worker.start()
    lab.until(lambda: f"reattaching to job {job}" in lab.cluster.log(run, TASK), "the retry")
    drill.release()
    lab.finish(run).assert_green()
    assert (run.tries(TASK), drill.starts()) == (2, [job])


@scenario
def test_a_lost_connection_is_retried_and_the_job_runs_once(lab):
    with Sshd(lab.new_folder()) as server:
        drill = lab.drill(server, reconnect_s=1)
        run, job = lab.running("deferred", drill)
        server.stop(spare_jobs=True)
        lab.until(lambda: run.tries(TASK) > 1, "the retry")
        server.start()
        drill.release()
        lab.finish(run).assert_green()
    assert drill.starts() == [job]
    assert "cannot reach" in lab.cluster.log(run, TASK)


@scenario
def test_a_reboot_is_noticed_and_the_retry_starts_afresh(lab):
    with Sshd(lab.new_folder()) as server:
        drill = lab.drill(server)
        run, job = lab.running("deferred", drill)
        server.stop()
        drill.kill()
        drill.release()
        server.start()
        lab.finish(run).assert_green()
    assert (run.tries(TASK), len(set(drill.starts()))) == (2, 2)
    assert f"lost job {job}: it rebooted" in lab.cluster.log(run, TASK)


@scenario
def test_a_silent_device_stalls_no_other(lab):
    with Relay(lab.sshd.port) as relay:
        silent, other = lab.drill(port=relay.port, reconnect_s=900), lab.drill()
        waiting, job = lab.running("once", silent)
        relay.silent = True
        run, _ = lab.running("once", other)
        other.release()
        lab.finish(run).assert_green()
        assert waiting.states == {TASK: "deferred"}
        relay.silent = False
        silent.release()
        lab.finish(waiting).assert_green()
    assert silent.starts() == [job]


@scenario
def test_waiting_tasks_hold_no_slot_and_two_dags_and_a_command_take_turns(lab):
    with Sshd(lab.new_folder(), "MaxStartups 1") as server:
        drill = lab.drill(server, reconnect_s=300)
        path, sha256 = drill.payload(1000)
        runs = [lab.start(dag_id, drill, files=[str(path)], seconds=0.1) for dag_id in ("crowd_a", "crowd_b")]

        def deferred():
            return sum(state == "deferred" for run in runs for state in run.states.values())

        lab.until(lambda: deferred() == 10 > 2 * SLOTS, "more tasks to wait than there are slots")
        command = [sys.executable, "-m", "airflow_edge_provider", "invoke", lab.cluster.dags / "cnn.onnx"]
        command += ["--device", drill.url, "--store", drill.folder / "store"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as invoke:
            try:
                logs = drill.board.work_dir.glob
                lab.until(
                    lambda: (
                        sum("waiting for" in log.read_text() for log in logs("jobs/*/log")) >= 10
                        and len(drill.board.jobs()) == 11
                    ),
                    "the command to wait for the lock too",
                )
                assert len(drill.starts()) == 1 and not list(logs("files/*/model*"))
            finally:
                drill.release()
        assert invoke.returncode == 0
        for run in runs:
            results = [lab.finish(run).assert_green().xcom(TASK, map_index=index) for index in range(5)]
            assert [(each["text"], each["hashes"]) for each in results] == [
                (text, [sha256]) for text in "abcde"
            ]
    assert len(drill.starts()) == 10
    drill.assert_no_overlap()


@scenario
def test_a_crash_reaches_xcom_with_its_signal_and_log(lab):
    run = lab.finish(lab.start("once", lab.drill(), signal=11))
    failure = run.xcom(TASK, "failure")
    assert failure["status"] == "failed"
    assert "SIGSEGV" in failure["cause"] and "its last words" in failure["cause"]


@scenario
def test_bad_input_fails_at_once(lab):
    stranger = lab.new_folder() / "key"
    public = make_key(stranger)
    runs = {
        "is unknown or has changed": lab.start("deferred", lab.drill(host_key=public)),
        "refused the login": lab.start("deferred", lab.drill(key_file=stranger)),
        "does not exist": lab.start("deferred", lab.drill(), files=["/no/such/model.onnx"]),
        "no connection 'nowhere'": lab.cluster.trigger(
            "deferred", device="nowhere", options={"control": "x"}
        ),
    }
    for cause, run in runs.items():
        assert (lab.finish(run).state, run.tries(TASK)) == ("failed", 1)
        failure = run.xcom(TASK, "failure")
        assert cause in failure["cause"] and failure["remedy"]


@scenario
def test_no_secret_is_in_a_log_xcom_trigger_or_record(lab):
    password, passphrase, folder = secrets.token_hex(12), secrets.token_hex(12), lab.new_folder()
    client = boto3.client("s3", **lab.s3, config=boto3.session.Config(signature_version="s3v4"))
    client.upload_file(models.cnn(folder / "private.onnx", seed=7), "edgebench", "private.onnx")
    url = client.generate_presigned_url("get_object", {"Bucket": "edgebench", "Key": "private.onnx"})
    note = "a 'b' $(touch pwned) ../ü"
    server = Sshd(folder / "board", "PasswordAuthentication yes\nPermitRootLogin yes")
    with server.with_account(password=password), Sshd(folder / "gateway") as gateway:
        (gateway.folder / "authorized_keys").write_text(make_key(folder / "key", passphrase))
        key = (folder / "key").read_text()
        jump = gateway.device(folder, key_file=None, private_key=key, private_key_passphrase=passphrase)
        lab.connect("gateway", jump, conn_timeout=60)
        drill = lab.drill(server, key_file=None, password=password, jump_conn_id="gateway")
        holder, held = lab.running("once", drill)
        run = lab.cluster.trigger("profile", device=drill.folder.name, model=url, note=note)
        job = lab.until(lambda: [each for each in drill.board.jobs() if each != held], "the second job")[0]
        lab.until_watched(run, drill, job)
        fernet = Fernet(lab.cluster.env["AIRFLOW__CORE__FERNET_KEY"])
        rows = [row for (row,) in lab.cluster.query("select kwargs from trigger")]
        texts = [row if row.startswith("{") else fernet.decrypt(row).decode() for row in rows]
        texts += [str(lab.cluster.query("select * from task_state_store"))]
        assert job in texts[-1] and job in "".join(texts[:-1])
        drill.release()
        lab.finish(holder).assert_green()
        assert lab.finish(run).assert_green().xcom(TASK)["tags"] == {"note": note}
        assert gateway.logins() == server.logins()
    texts.append(json.dumps(lab.cluster.query("select value from xcom")))
    files = [*lab.cluster.home.rglob("*.log"), *(lab.folder / "store").rglob("*.json*")]
    files += [*(lab.folder / "store").rglob("*.log"), *drill.board.work_dir.glob("probes/*")]
    everything = "".join(texts + [path.read_text(errors="replace") for path in files])
    assert f"starting job {job}" in everything
    for secret in (password, passphrase, key.splitlines()[3], url.rpartition("Signature=")[2]):
        assert everything.count(secret) == 0


def test_after_the_triggerer_is_killed_the_same_job_is_picked_up(quiet_lab):
    lab, drill = quiet_lab, quiet_lab.drill()
    run, job = lab.running("once", drill)
    triggerer = lab.cluster.services["triggerer"]
    triggerer.process.terminate()  # first an orderly stop, which cancels its triggers
    triggerer.process.wait()
    triggerer.start()
    lab.until_watched(run, drill, job)
    triggerer.stop()
    triggerer.start()
    lab.until_watched(run, drill, job)
    drill.release()
    lab.finish(run).assert_green()
    assert drill.starts() == [job]
