"""The pages as Airflow's API server runs them: who may read what, and what its database knows of the DAGs.

Airflow has no public API for either. This module loads only when a page is asked for, so if a release of
Airflow moves what it uses, the pages are closed and all else goes on.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.taskinstancehistory import TaskInstanceHistory
from airflow.utils.session import create_session
from fastapi import Depends
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from airflow_edge_provider.hooks.store import get_store
from airflow_edge_provider.operators.links import ResultLink
from airflow_edge_provider.plugin.routes import create_app
from airflow_edge_provider.report.reader import DagStore, Reader
from airflow_edge_provider.report.run_state import RepeatedTask, RunState

# Asked about no DAG at all, FAB's auth manager answers whether the user may read *some* DAG. No DAG can
# have this id, so only a right to every DAG covers it.
_ANY_OTHER_DAG = "edgebench:any"


class Access:
    """One request's rights. Records are tasks' results, so they take the right to read a DAG's XComs."""

    def __init__(self, user: GetUserDep) -> None:
        self._user: Any = user
        self._answers: dict[str | None, bool] = {}

    def may_read(self, dag_id: str | None) -> bool:
        """A DAG that this Airflow does not know has no team or grants to go by, so it counts as none."""
        if dag_id not in self._answers:
            known = dag_id is not None and dag_id in self._known
            self._answers[dag_id] = self._asks(str(dag_id)) if known else self._reads_all
        return self._answers[dag_id]

    @cached_property
    def _known(self) -> set[str]:
        with create_session(scoped=False) as session:
            return set(session.scalars(select(DagModel.dag_id)))

    @cached_property
    def _reads_all(self) -> bool:
        # A right to every DAG may still end at the user's own teams.
        return self._asks(_ANY_OTHER_DAG) and self._known <= get_auth_manager().get_authorized_dag_ids(
            user=self._user
        )

    def _asks(self, dag_id: str) -> bool:
        details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))
        return get_auth_manager().is_authorized_dag(
            method="GET", access_entity=DagAccessEntity.XCOM, details=details, user=self._user
        )


def named_stores() -> list[DagStore]:
    """As the DAGs' authors wrote them. Nothing that a request or a run can set names a store."""
    with create_session(scoped=False) as session:
        versions = session.execute(
            select(SerializedDagModel.dag_id, SerializedDagModel.dag_hash)
            .join(DagModel, DagModel.dag_id == SerializedDagModel.dag_id)
            .order_by(SerializedDagModel.created_at)
        )
        latest = dict(versions.tuples().all())
    return [store for dag_id in sorted(latest) for store in _stores_of(dag_id, latest[dag_id])]


@lru_cache(maxsize=65536)
def _stores_of(dag_id: str, dag_hash: str) -> tuple[DagStore, ...]:
    """The hash is only the cache's key, so that each version of a DAG is loaded once."""
    with create_session(scoped=False) as session:
        serialized = SerializedDagModel.get(dag_id, session=session)
        if serialized is None or ResultLink.name not in json.dumps(serialized.data):
            return ()
        tasks = [task for task in serialized.dag.tasks if ResultLink.name in task.extra_links]
    found = []
    for task in tasks:
        arguments = getattr(task, "partial_kwargs", None) or vars(task)
        location, conn_id = arguments.get("store"), arguments.get("store_conn_id")
        if location and _is_literal(location) and (conn_id is None or _is_literal(conn_id)):
            found.append((location, conn_id))
    return tuple(
        DagStore(dag_id, partial(get_store, location, conn_id=conn_id))
        for location, conn_id in dict.fromkeys(found)
    )


def _is_literal(argument: object) -> bool:
    return isinstance(argument, str) and "{{" not in argument and "{%" not in argument


def run_state(dag_id: str, run_id: str | None) -> RunState | None:
    """Without an id, the newest run that is due."""
    query = select(DagRun.run_id, DagRun.state, DagRun.created_at).filter_by(dag_id=dag_id)
    if run_id:
        query = query.filter_by(run_id=run_id)
    else:
        due = query.where(DagRun.run_after <= datetime.now(UTC))
        query = due.order_by(DagRun.run_after.desc(), DagRun.id.desc()).limit(1)
    with create_session(scoped=False) as session:
        run = session.execute(query).first()
        if run is None:
            return None
        own = {"dag_id": dag_id, "run_id": run.run_id}
        columns = TaskInstance.task_id, TaskInstance.map_index, TaskInstance.state, TaskInstance.updated_at
        tasks = session.execute(select(*columns).filter_by(**own)).all()
        repeated = _repeated(session, own, tasks)
    return RunState(
        run_id=run.run_id,
        state=run.state,
        created_at=run.created_at,
        unfinished_tasks={task.task_id for task in tasks if task.state != "success"},
        repeated_tasks=repeated,
    )


def _repeated(session: Session, run: dict[str, str], tasks: Sequence[Any]) -> dict[str, RepeatedTask]:
    """A record does not name its map index, so a mapped task counts only as far as all its instances do."""
    keys = TaskInstanceHistory.task_id, TaskInstanceHistory.map_index
    query = select(*keys, func.max(TaskInstanceHistory.end_date)).filter_by(**run).group_by(*keys)
    ended = {(task_id, index): at for task_id, index, at in session.execute(query) if at}
    first_tries = {task.task_id for task in tasks if (task.task_id, task.map_index) not in ended}
    repeated = [task for task in tasks if task.task_id not in first_tries]
    repeated.sort(key=lambda task: ended[task.task_id, task.map_index], reverse=True)  # the earliest stays
    return {
        task.task_id: RepeatedTask(
            state=task.state,
            changed_at=task.updated_at,
            earlier_tries_until=ended[task.task_id, task.map_index],
        )
        for task in repeated
    }


def _reader(access: Annotated[Access, Depends()]) -> Reader:
    return Reader(get_store(), access.may_read, named_stores())


app = create_app(_reader, run_state)
