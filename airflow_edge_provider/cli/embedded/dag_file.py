"""The DAG file of ``edgebench run``, copied into its private Airflow home."""

import dataclasses
import json
import os
import sys
from pathlib import Path

from airflow_edge_provider.cli.embedded.airflow_home import DAG_ID, REQUEST_VARIABLE
from airflow_edge_provider.cli.embedded.process import on_stop, resume_collecting
from airflow_edge_provider.fleet.config import load_fleet
from airflow_edge_provider.fleet.dag import build_dag
from airflow_edge_provider.fleet.selection import select
from airflow_edge_provider.hooks.internals import build_newest_task_api
from airflow_edge_provider.operators.base import StepOperator
from airflow_edge_provider.operators.side_by_side import SideBySide

if REQUEST_VARIABLE in os.environ:
    request = json.loads(os.environ[REQUEST_VARIABLE])
    chosen = {key: request[key] for key in ("check", "models", "devices")}
    fleet = select(load_fleet(Path(request["path"])), **chosen)
    # A person is waiting, so there are no retries.
    changes = {key: request[key] for key in ("store", "project")}
    changes |= {"tags": fleet.file.tags | request["tags"], "retries": 0, "store_conn_id": None}
    changes["commit"] = request["commit"] or fleet.file.commit
    fleet = dataclasses.replace(fleet, file=fleet.file.model_copy(update=changes))
    arguments = {
        "dag_id": DAG_ID,
        "schedule": None,
        "default_args": {"on_execute_callback": resume_collecting},
    }
    dag = build_dag(fleet, False, arguments, check=request["check"], ascii_ids=True)
    sys.path.append(os.getcwd())  # as every command does, but after the fleet file's folder
    dag.get_task("report").name = request["name"]  # type: ignore[union-attr]
    if __name__ == "__main__":
        if len(fleet.devices) > 1:
            StepOperator.side_by_side = side_by_side = SideBySide()
            on_stop.append(side_by_side.stop)
        build_newest_task_api()
        dag.test()
