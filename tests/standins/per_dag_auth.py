"""Airflow's simple auth manager, with rights per DAG as FAB's has them."""

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager

# "each" has a grant for every DAG there is, which is not the right to all DAGs.
GRANTS = {"alice": {"vision"}, "each": {"vision", "speech"}, "nobody": set()}


class PerDagAuthManager(SimpleAuthManager):
    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if user.username == "no_xcoms":
            return access_entity != DagAccessEntity.XCOM
        if user.username == "one_team":  # may read any DAG but another team's
            return not details or details.id != "speech"
        if user.username not in GRANTS:
            return super().is_authorized_dag(
                method=method, user=user, access_entity=access_entity, details=details
            )
        granted = GRANTS[user.username]
        return details.id in granted if details and details.id else bool(granted)
