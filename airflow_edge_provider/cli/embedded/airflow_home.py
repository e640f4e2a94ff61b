"""One night through real Airflow, in a home of its own, on SQLite. The user's Airflow is never touched."""

from __future__ import annotations

import json
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from airflow_edge_provider.agent.task import tail
from airflow_edge_provider.cli.embedded.database import create_database
from airflow_edge_provider.devices.local import local_work_dir
from airflow_edge_provider.errors import JobError
from airflow_edge_provider.records import Night, Value
from airflow_edge_provider.store import Store

log = logging.getLogger(__name__)

DAG_ID = "edgebench_run"
REQUEST_VARIABLE = "EDGEBENCH_RUN"
_DAG_FILE = Path(__file__).with_name("dag_file.py")


class Request(Value):
    """What the command asks of its DAG file, beyond the fleet file's own keys."""

    path: Path
    name: str | None = None
    tags: dict[str, str] = {}
    commit: str | None = None
    check: bool = False
    models: list[str] = []
    devices: list[str] = []


class EmbeddedAirflow:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._log = home / "airflow.log"
        self._dag_file = home / "dags" / "fleet.py"
        self._database = home / "airflow.db"
        # Connections and variables in the environment pass; settings, which may name a real database, do not.
        self._environment = {
            key: value for key, value in os.environ.items() if not key.startswith("AIRFLOW__")
        }
        self._environment.pop("AIRFLOW_CONFIG", None)
        self._environment |= {"AIRFLOW_HOME": str(home), "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}

    def night(self, request: Request, store: Store) -> Night:
        if not self._database.exists():
            self._dag_file.parent.mkdir(parents=True, exist_ok=True)
            self._dag_file.write_text(_DAG_FILE.read_text())
            create_database(self._database, self._migrate)
        asked = {
            **request.model_dump(),
            "path": str(request.path),
            "store": store.location,
            "project": store.project,
        }
        earlier = self._query("select run_id from dag_run")
        log.info("starting the night")
        self._python([str(self._dag_file)], {REQUEST_VARIABLE: json.dumps(asked)})
        pushed = {
            key: json.loads(value)
            for run_id, key, value in self._query(
                "select run_id, key, value from xcom where task_id = 'report'"
            )
            if (run_id,) not in earlier and key in ("return_value", "failure")
        }
        if "return_value" in pushed:
            return self._with_log(store.get(pushed["return_value"]["id"], Night))
        if "failure" in pushed:
            raise JobError(pushed["failure"]["cause"], pushed["failure"]["remedy"])
        raise JobError(
            f"the night ended without a report. Airflow's log ends:\n{tail(self._log)}", "see the log above"
        )

    def _migrate(self) -> None:
        log.info("setting up Airflow on SQLite")
        if self._python(["-m", "airflow", "db", "migrate"], {}) != 0:
            raise JobError(
                f"Airflow could not make its database. Its log ends:\n{tail(self._log)}", "see the log above"
            )

    def _with_log(self, night: Night) -> Night:
        """Keep the tasks' log where only it says why a cell has no result. This home is temporary."""
        if all(cell.status == "ok" or cell.failure_id for cell in night.cells):
            return night
        kept = local_work_dir() / "logs" / f"{night.id}.log"
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._log, kept)
        return night.warned(f"the tasks' log is {kept}")

    def _query(self, sql: str) -> list[tuple[str, ...]]:
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"{self._database.as_uri()}?mode=ro", uri=True)) as database,
        ):
            return database.execute(sql).fetchall()
        return []

    def _python(self, arguments: list[str], more: dict[str, str]) -> int:
        with (
            self._log.open("ab") as output,
            subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, *arguments],
                env=self._environment | more,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that Ctrl-C does not reach it, and it can end its own group
            ) as process,
        ):
            try:
                self._follow(process)
            except KeyboardInterrupt:
                process.communicate()  # closes its standard input, which stops it, and waits
                raise
        return process.returncode

    def _follow(self, process: subprocess.Popen[bytes]) -> None:
        shown = None
        while process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
            tasks = self._query(
                "select task_id, state from task_instance "
                "where run_id = (select run_id from dag_run order by id desc limit 1)"
            )
            running = [task for task, state in tasks if state == "running"]
            running += [task for task, state in tasks if state == "up_for_reschedule"]
            done = sum(state in ("success", "failed", "upstream_failed") for _, state in tasks)
            if running and done != shown:
                others = f" and {len(running) - 1} more" if running[1:] else ""
                log.info("[%d/%d] %s%s", done + 1, len(tasks), running[0], others)
                shown = done
