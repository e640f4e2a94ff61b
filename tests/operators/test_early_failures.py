"""Tasks that fail before their job, and connections that cannot be read for a while."""

import asyncio
from types import SimpleNamespace

import pytest
from airflow.sdk import exceptions
from airflow.sdk.execution_time import supervisor

from airflow_edge_provider import operators
from airflow_edge_provider.hooks import connections
from airflow_edge_provider.records import Failure
from airflow_edge_provider.triggers import job
from tests.operators.test_failed_triggers import TaskState
from tests.support.cells import QUICK, artifact_of
from tests.support.sshd import free_port


def context():
    instance = SimpleNamespace(try_number=1, max_tries=1, xcom_push=lambda **_: None)
    return {"ti": instance, "run_id": "run", "task_state_store": TaskState()}


def failure_of(store, operator, raised=exceptions.AirflowException):
    with pytest.raises(Exception) as caught:
        operator.execute(context())
    assert type(caught.value) is raised
    return store.get(operator.outcome.id, Failure)


@pytest.fixture(autouse=True)
def _configure(monkeypatch, store):
    monkeypatch.setenv("AIRFLOW__EDGEBENCH__STORE", store.location)
    monkeypatch.setattr(connections.internals, "in_task", lambda: True)
    monkeypatch.setattr(connections, "_FIRST_PAUSE_S", 0)


@pytest.fixture
def vault(monkeypatch):
    """A secrets backend that fails as often as it is told, and then gives the environment's connections."""
    real = supervisor.ensure_secrets_backend_loaded()[0]

    class Vault:
        failures, error = 0, TimeoutError("token=secret")

        def get_connection(self, conn_id):
            self.failures -= 1
            if self.failures < 0:
                return real.get_connection(conn_id)
            if self.error:
                raise self.error
            return None

    backend = Vault()
    monkeypatch.setattr(supervisor, "ensure_secrets_backend_loaded", lambda: [backend])
    return backend


def test_a_failure_before_the_job_is_stored_with_its_model(store, cnn, sshd, tmp_path):
    dead = sshd.device(tmp_path / "dead", port=free_port()).url
    artifact, final = artifact_of(store, cnn), exceptions.AirflowFailException
    offline = failure_of(store, operators.ProfileOperator(task_id="a", model=artifact.id, device=dead))
    assert (offline.status, offline.model, offline.task_id) == ("offline", artifact.model, "a")

    missing = operators.CompareOperator(task_id="b", baseline=str(cnn), candidate="/no/resnet.onnx")
    assert failure_of(store, missing, final).model == "resnet"

    unknown = operators.ProfileOperator(task_id="c", model=artifact.to_dict(), device="pi", tags={"a": 1})
    failure = failure_of(store, unknown, final)
    assert (failure.model, failure.device.name, failure.tags) == (artifact.model, "pi", {"a": "1"})
    assert "no connection 'pi'" in failure.cause and failure.project == store.project


def test_a_login_that_lacks_its_scheme_stays_out_of_the_failure(store, cnn):
    operator = operators.ProfileOperator(task_id="task", model=str(cnn), device="pi:hunter2@board")
    failure = failure_of(store, operator, exceptions.AirflowFailException)
    assert "'board' does not name a device" in failure.cause
    assert "hunter2" not in failure.model_dump_json()


def test_a_lasting_outage_of_the_secrets_backend_is_for_the_tasks_retries(store, cnn, vault):
    vault.failures = 100
    failure = failure_of(store, operators.ProfileOperator(task_id="task", model=str(cnn), device="pi"))
    assert "Vault raised TimeoutError" in failure.cause and "token" not in failure.cause


def test_a_running_job_outlives_an_outage(store, cnn, board, vault, monkeypatch):
    for name, value in board.connection("pi").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(job, "_OUTAGE_PAUSE_S", 0)
    monkeypatch.setattr(job, "_least_deferral_s", lambda: 0)
    operator = operators.ProfileOperator(
        task_id="task", model=str(cnn), device="pi", deferrable=True, **QUICK
    )
    task = context()
    vault.failures = 2
    with board.busy(), pytest.raises(exceptions.TaskDeferred) as deferred:
        operator.execute(task)

    async def fire():
        return [event.payload async for event in deferred.value.trigger.run()]

    vault.failures, vault.error = 3, None  # as the API server reports its own backend's outage
    (event,) = asyncio.run(fire())
    assert event["problem"] is None

    vault.failures = 100
    with pytest.raises(exceptions.AirflowException, match="though it had when the job started") as caught:
        operator.execute_complete(task, event)
    assert type(caught.value) is exceptions.AirflowException
    assert board.jobs() == [deferred.value.trigger.job_id]

    vault.failures, task["ti"].try_number, operator.deferrable = 0, 2, False
    assert operator.execute(task)["kind"] == "profile" and board.jobs() == []
