"""A running Airflow: API server, scheduler, triggerer and workers, as plain processes on loopback.

cluster = Cluster(folder, store, executor="CeleryExecutor", slots=4, env=board.connection("pi"))
cluster.add_dag(source)
with cluster:
    run = cluster.finish(cluster.trigger("my_dag"))
"""

import os
import secrets
import shutil
import sys
from contextlib import ExitStack
from urllib.parse import quote

import httpx
import psycopg
from cryptography.fernet import Fernet

from tests.support import services
from tests.support.airflow_home import REPO, AirflowHome, Run
from tests.support.sshd import free_port, listening, wait_for


class Cluster(AirflowHome):
    """``slots`` is per Celery worker, or in all for LocalExecutor. ``env`` reaches every component.

    ``workers`` maps each Celery worker's name to its queues. A worker has its own home, temporary folder
    and copy of the DAGs, and no way to the database. DAGs are read once, at the start.
    """

    def __init__(
        self, folder, store, *, executor="LocalExecutor", database="postgres", slots=4, workers=None, env=None
    ):
        super().__init__(folder, store)
        self.executor, self.slots, self._postgres = executor, slots, database == "postgres"
        self.workers = (workers or {"a": "default", "b": "default"}) if executor == "CeleryExecutor" else {}
        self.services = {}
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        settings = {
            "CORE__EXECUTOR": executor,
            "CORE__PARALLELISM": slots * max(1, len(self.workers)),
            "CORE__MAX_ACTIVE_TASKS_PER_DAG": 1024,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__DAGBAG_IMPORT_TIMEOUT": 300,
            "CORE__FERNET_KEY": Fernet.generate_key().decode(),
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": True,
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "API__BASE_URL": self.url,
            "API__SECRET_KEY": secrets.token_hex(16),
            "API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "SCHEDULER__USE_JOB_SCHEDULE": False,  # only the runs that are asked for
            # A loaded machine must not look like a broken one.
            "WORKERS__EXECUTION_API_TIMEOUT": 60,
            "CELERY__OPERATION_TIMEOUT": 60,
            "CELERY__SYNC_PARALLELISM": 1,
            "TRIGGERER__BLOCKED_MAIN_THREAD_WARNING_THRESHOLD": 5,
        }
        self.env |= {f"AIRFLOW__{key}": str(value) for key, value in settings.items()}
        self.env |= {"PYTHONPATH": str(REPO), "EDGEBENCH_WORK_DIR": str(self.home / "work"), **(env or {})}

    def __enter__(self):
        with ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        if self.workers:
            broker = self._stack.enter_context(services.redis(self.home))
            self.env |= {"AIRFLOW__CELERY__BROKER_URL": broker, "AIRFLOW__CELERY__RESULT_BACKEND": broker}
        for name, queues in self.workers.items():
            self._worker(name, queues)
        if self._postgres:
            url = self._stack.enter_context(services.postgres(self.home))
            self.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = url.replace("://", "+psycopg2://", 1)
            self._connection = self._stack.enter_context(psycopg.connect(url, autocommit=True))
        self.command("db", "migrate")
        api = self._run("api-server", ["api-server", "--host", "127.0.0.1", "--port", self.port], self.env)
        for name in ("scheduler", "triggerer"):
            self._run(name, [name, "--skip-serve-logs"], self.env)
        output = self.command("dags", "reserialize").stdout
        assert not self.query("select stacktrace from import_error"), output
        api.wait_until(lambda: listening(self.port))
        self._client = self._stack.enter_context(
            httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        )
        self._client.headers["Authorization"] = (
            f"Bearer {self._client.get('/auth/token').json()['access_token']}"
        )
        self._client.headers["Connection"] = "close"
        for name, kind in (("scheduler", "SchedulerJob"), ("triggerer", "TriggererJob")):
            self.services[name].wait_until(
                lambda kind=kind: self.query("select 1 from job where job_type = ?", kind)
            )
        for name in self.workers:
            self.services[name].wait_until(lambda name=name: " ready." in self.services[name].log.read_text())

    def _worker(self, name, queues):
        home = self.home / "workers" / name
        shutil.copytree(self.dags, home / "airflow" / "dags")
        (home / "tmp").mkdir()
        own = {"HOME": home, "AIRFLOW_HOME": home / "airflow", "TMPDIR": home / "tmp"}
        own |= {"EDGEBENCH_WORK_DIR": home / "work", "CLUSTER_WORKER": name}
        command = ["celery", "worker", "--skip-serve-logs", "--without-mingle", "--without-gossip"]
        command += ["--concurrency", self.slots, "--queues", queues, "--celery-hostname", f"{name}@localhost"]
        env = {key: str(each) for key, each in (self.env | own).items()}
        del env["AIRFLOW__CORE__FERNET_KEY"], env["AIRFLOW__API_AUTH__JWT_SECRET"]
        self._run(name, [*command, "--pid", home / "pid"], env)

    def _run(self, name, arguments, env):
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(("AIRFLOW", "XDG_"))
        }
        command = [sys.executable, "-m", "airflow", *arguments]
        service = services.Service(
            command, self.home / f"{name}.log", env=inherited | env, cwd=env["AIRFLOW_HOME"]
        )
        self.services[name] = self._stack.enter_context(service)
        return service

    def query(self, sql, *values):
        if not self._postgres:
            return super().query(sql, *values)
        return self._connection.execute(sql.replace("?", "%s"), values or None).fetchall()

    def api(self, method, path, **body):
        response = self._client.request(method, f"/api/v2/{path}", json=body or None)
        assert response.is_success, response.text
        return response.json()

    def trigger(self, dag_id, **conf):
        run_id = self.api("POST", f"dags/{dag_id}/dagRuns", logical_date=None, conf=conf)["dag_run_id"]
        return Run(self, dag_id, run_id)

    def finish(self, run, seconds=400):
        """Wait for the run's end. Its ``output`` then holds the logs of the tasks that failed."""
        wait_for(lambda: run.state in ("success", "failed"), f"the end of {run.dag_id}", seconds, every=0.3)
        run.output = "\n".join(self.log(run, task) for task, state in run.states.items() if state == "failed")
        return run

    def mark(self, run, task_id, state):
        path = f"dags/{run.dag_id}/dagRuns/{quote(run.run_id)}/taskInstances/{task_id}"
        self.api("PATCH", path, new_state=state)

    def clear(self, run, task_id):
        only = {"dag_run_id": run.run_id, "task_ids": [task_id], "only_failed": False}
        self.api("POST", f"dags/{run.dag_id}/clearTaskInstances", dry_run=False, **only)

    def log_files(self, run, task_id):
        """Of every try, on every worker and the triggerer."""
        homes = [
            self.home,
            *self.home.glob("workers/*/airflow"),
        ]  # not **, which trips over vanishing folders
        pattern = f"logs/dag_id={run.dag_id}/run_id={run.run_id}/task_id={task_id}/**/*.log"
        return sorted(path for home in homes for path in home.glob(pattern))

    def log(self, run, task_id):
        return "".join(path.read_text() for path in self.log_files(run, task_id))
