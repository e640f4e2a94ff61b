"""Who is asking, and which DAGs' records they may read."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models.dag import DagModel
from airflow.utils.session import create_session
from sqlalchemy import select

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
