"""A private Airflow home, driven through the real ``airflow`` command."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

REPO = Path(__file__).parents[2]
# The airflow command, started as edgebench run starts it. A Cluster's processes start in the usual way.
_QUICK_AIRFLOW = """
import gc
gc.disable()
from airflow.__main__ import main
from airflow_edge_provider.hooks.internals import build_newest_task_api
build_newest_task_api()
gc.freeze()
gc.enable()
main()
"""


class AirflowHome:
    def __init__(self, home, store, template=None):
        self.home = Path(home)
        self.dags = self.home / "dags"
        self.dags.mkdir(parents=True)
        self.database = self.home / "airflow.db"
        self.env = {
            "AIRFLOW_HOME": str(self.home),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__EDGEBENCH__STORE": str(store),
        }
        if template:
            shutil.copy(template, self.database)

    def command(self, *arguments, check=True, start=("-m", "airflow")):
        done = subprocess.run(
            [sys.executable, *start, *map(str, arguments)],
            env={**os.environ, **self.env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert not (check and done.returncode), done.stdout[-6000:]
        return done

    def add_dag(self, source, name="dag.py"):
        (self.dags / name).write_text(textwrap.dedent(source))

    def add_examples(self, *names):
        """Copy files from the repository's dags/ folder."""
        for name in names:
            shutil.copy(REPO / "dags" / name, self.dags / name)

    def test(self, dag_id, *arguments):
        """One run through ``airflow dags test``, which also runs triggers. A red run does not raise."""
        earlier = self.runs(dag_id)
        done = self.command("dags", "test", dag_id, *arguments, check=False, start=("-c", _QUICK_AIRFLOW))
        runs = self.runs(dag_id)
        assert runs != earlier, done.stdout[-6000:]
        return Run(self, dag_id, runs[-1], done.stdout)

    def runs(self, dag_id):
        return [
            row[0] for row in self.query("select run_id from dag_run where dag_id = ? order by id", dag_id)
        ]

    def query(self, sql, *values):
        with closing(sqlite3.connect(self.database, timeout=60)) as connection:
            return connection.execute(sql, values).fetchall()


class Run:
    def __init__(self, airflow, dag_id, run_id, output=""):
        self.airflow, self.dag_id, self.run_id, self.output = airflow, dag_id, run_id, output

    def _rows(self, columns, table, more="", *values):
        sql = f"select {columns} from {table} where dag_id = ? and run_id = ? {more}"
        return self.airflow.query(sql, self.dag_id, self.run_id, *values)

    @property
    def state(self):
        return self._rows("state", "dag_run")[0][0]

    @property
    def states(self):
        """Task id to state; a mapped task is ``id[index]``."""
        rows = self._rows("task_id, map_index, state", "task_instance")
        return {task if index < 0 else f"{task}[{index}]": state for task, index, state in rows}

    def tries(self, task_id):
        return self._rows("try_number", "task_instance", "and task_id = ?", task_id)[0][0]

    def xcom(self, task_id, key="return_value", map_index=-1):
        rows = self._rows(
            "value", "xcom", "and task_id = ? and key = ? and map_index = ?", task_id, key, map_index
        )
        value = rows[0][0] if rows else None
        return json.loads(value) if isinstance(value, str) else value

    def assert_green(self):
        assert self.state == "success", f"{self.states}\n{self.output[-8000:]}"
        return self
