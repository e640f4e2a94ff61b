"""Whatever goes wrong, each job is submitted once, the record is true, and the token stays private."""

import logging
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import Journal, Saved, open_runner
from airflow_edge_provider.errors import DeviceOfflineError, InputError, JobError
from airflow_edge_provider.records import Failure
from airflow_edge_provider.steps.measure.profile import ProfileStep
from tests.standins.ai_hub.service import S24, TOKEN, Refused, fail_after_creating


class FileJournal(Journal):
    """As Airflow's task state: it outlives its process."""

    durable = True

    def __init__(self, path, attempt):
        self.path, self.attempt = Path(path), attempt

    def load(self):
        return Saved.model_validate_json(self.path.read_text()) if self.path.exists() else None

    def save(self, saved):
        self.path.write_text(saved.model_dump_json()) if saved else self.path.unlink()


def refuse(status):
    def fault(create):
        raise Refused(status, "Not now.")

    return fault


@pytest.fixture
def attempt(hosted, model, run_step, tmp_path):
    def run(number=1, processes=1, **limits):
        step, journal = (
            ProfileStep.of(model=model, processes=processes),
            FileJournal(tmp_path / "job", number),
        )
        return run_step(step, hosted(), journal=journal, **limits)

    return run


def test_a_500_after_the_job_was_created_ends_with_that_job(hub, attempt):
    """The client itself would send it again. The job is listed late, behind pages of others' jobs."""

    def fault(create):
        create()
        hub.add_other_jobs(60)
        raise Refused(500, "Internal error.")

    hub.faults, hub.listings_to_appear = [fault], 2
    profile = attempt()
    assert (hub.posts, hub.kinds, profile.latency_ms.median) == (1, ["profile"], 0.2)


def test_a_job_that_is_listed_only_after_the_task_gave_up_is_taken_over_by_its_retry(hub, attempt):
    hub.faults, hub.listings_to_appear = [fail_after_creating], 1000
    with pytest.raises(DeviceOfflineError, match="reported errors"):
        attempt(1)
    hub.listings_to_appear = 0
    assert (attempt(2).latency_ms.median, hub.posts) == (0.2, 1)


def test_a_500_that_created_nothing_is_sent_again_by_the_retry_alone(hub, attempt):
    hub.faults = [refuse(500)]
    with pytest.raises(DeviceOfflineError, match="does not list a job"):
        attempt(1)
    assert (hub.posts, hub.kinds) == (1, [])
    assert (attempt(2).latency_ms.median, hub.kinds) == (0.2, ["profile"])


def test_rate_limiting_is_waited_out_until_our_deadline_and_the_retry_submits_only_the_rest(hub, attempt):
    hub.faults = [None, *[refuse(429)] * 1000]
    with pytest.raises(DeviceOfflineError, match="limits this account's rate: Not now"):
        attempt(1, processes=2, lock_timeout_s=1)
    assert hub.kinds == ["profile"]
    hub.faults, hub.posts = [], 0
    assert (attempt(2, processes=2).processes, hub.posts, hub.kinds) == (2, 1, ["profile"] * 2)

    hub.faults, hub.posts = [refuse(429)] * 3, 0
    assert (attempt().processes, hub.posts, len(hub.kinds)) == (1, 4, 3)


def test_a_limit_on_uploads_and_an_outage_while_jobs_run_cost_no_retry(hub, attempt, monkeypatch):
    """The client would itself retry an HTTP 500 for most of a minute, and then report it as it does a 520."""
    outage = [None, None, 520, 520]  # once the job is submitted and listed
    hub.refusals = {"POST datasets": [429], "GET job_summaries": [*outage], "GET jobs": [520]}
    assert (attempt().latency_ms.median, hub.posts) == (0.2, 1)
    assert not any(hub.refusals.values())

    monkeypatch.setattr("airflow_edge_provider.devices.ai_hub.device._PATIENCE_S", 0)
    hub.refusals = {"GET job_summaries": outage[:3]}
    with pytest.raises(DeviceOfflineError, match="did not answer"):
        attempt(1)
    assert (attempt(2).latency_ms.median, hub.posts) == (0.2, 2)


def test_a_client_that_is_too_old_for_the_service_gets_its_remedy(hub, attempt):
    hub.refusals = {"GET devices": [426]}
    with pytest.raises(InputError, match=r"(?s)no longer serves this version.*EDGEBENCH_AI_HUB_PYTHON"):
        attempt()


def test_a_failed_job_is_stored_with_its_reason_and_log_and_is_not_retried(hub, hosted, model, store):
    hub.failure = "The device ran out of memory."
    with open_runner(ProfileStep.of(model=model, processes=1), store, hosted()) as runner:
        with pytest.raises(JobError) as raised:
            runner.run()
        failure = store.get(runner.record_failure(raised.value).id, Failure)
        assert not runner.may_retry(raised.value)
    assert f"the profile job failed: {hub.failure}\nThe job: {hub.url}/jobs/j0/" in failure.cause
    assert Path(store.files.uri(failure.files["hub.log"])).read_text() == "the log of j0"
    assert (hub.kinds, list(store.rows(kind="profile"))) == (["profile"], [])


def test_a_job_that_never_gets_a_device_ends_at_our_deadline(hub, attempt):
    hub.free.clear()
    with pytest.raises(JobError, match="did not end within 1 s; it is CREATED"):
        attempt(timeout_s=0.5, lock_timeout_s=0.5)
    assert hub.kinds == ["profile"]


def test_a_cancelled_task_submits_nothing_more(hub, hosted, model, store):
    def cancel(create):
        with suppress(CancelledError):  # unlike a signal handler, this runs beside the step
            runner.stop()
        return create()

    hub.faults = [cancel]
    with open_runner(ProfileStep.of(model=model), store, hosted()) as runner, pytest.raises(JobError):
        runner.run()
    assert hub.posts == 1


_WORKER = """
import sys
from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import open_runner
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.store import Store
from tests.devices.ai_hub.test_hub_faults import FileJournal

model, store, name, journal = sys.argv[1:]
step, device = ProfileStep.of(model=model, processes=3), open_device({"ai_hub": name})
with open_runner(step, Store(store), device, journal=FileJournal(journal, 1)) as runner:
    runner.run()
"""


def test_a_worker_that_is_killed_while_it_submits_is_carried_on_by_the_next(
    hub, attempt, model, store, tmp_path
):
    children, killed = [], threading.Event()

    def kill(create):
        """The second job exists, and its answer never arrives."""
        answer = create()
        children.extend(psutil.Process(worker.pid).children())
        worker.kill()
        killed.set()
        return answer

    hub.faults = [None, kill]
    arguments = [model, store.location, S24, tmp_path / "job"]
    worker = subprocess.Popen([sys.executable, "-c", _WORKER, *arguments], cwd=Path(__file__).parents[3])
    assert worker.wait() == -9 and killed.is_set() and len(children) == 1
    profile = attempt(2, processes=3)
    assert (hub.posts, hub.kinds, profile.processes, profile.latency_ms.median) == (
        3,
        ["profile"] * 3,
        3,
        0.2,
    )
    assert not children[0].is_running() or children[0].status() == psutil.STATUS_ZOMBIE


def test_the_token_is_in_no_argument_list_environment_log_or_file(
    hub, hosted, model, run_step, tmp_path, monkeypatch, caplog
):
    seen = []

    def look(create):
        for child in psutil.Process().children(recursive=True):
            if "bridge.py" in str(child.cmdline()):
                seen.append(str([child.cmdline(), child.environ()]))
        return create()

    def quote_it(create):
        raise Refused(403, f"The token {TOKEN} may not use this project.")

    class Connection:
        conn_id, password, host, schema, port = (
            "hub",
            f" {TOKEN}\n",
            "127.0.0.1",
            "http",
            hub.url.rpartition(":")[2],
        )

    def device():
        return open_device({"ai_hub": S24, "ai_hub_conn_id": "hub"}, lambda *_: Connection)

    monkeypatch.setenv("QAIHUB_CLIENT_INI", str(tmp_path / "missing.ini"))
    caplog.set_level(logging.DEBUG)
    hub.faults = [look, quote_it]
    run_step(ProfileStep.of(model=model, processes=1), device())
    with pytest.raises(InputError, match=r"The token \*\*\* may not"):
        run_step(ProfileStep.of(model=model, processes=1), device())
    stored = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert len(seen) == 1 and "submitted the profile job" in caplog.text
    assert not [text for text in (*seen, *stored, caplog.text) if TOKEN in text]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("api_token = {token}", "no usable configuration"),  # whose parser quotes the line
        ("[api]\napi_token = {token}x\napi_url = {url}\nweb_url = {url}", "bad or expired API token"),
    ],
)
def test_a_bad_configuration_gets_its_remedy(hub, attempt, settings, message):
    (hub.folder / "client.ini").write_text(settings.format(token=TOKEN, url=hub.url))
    with pytest.raises(InputError, match=message) as raised:
        attempt()
    assert TOKEN not in str(raised.value)


def test_an_interpreter_without_the_client_gets_its_remedy(attempt, monkeypatch):
    monkeypatch.setenv("EDGEBENCH_AI_HUB_PYTHON", sys.executable)
    with pytest.raises(InputError, match=r"(?s)No module named 'qai_hub'.*pip install qai-hub=="):
        attempt()
