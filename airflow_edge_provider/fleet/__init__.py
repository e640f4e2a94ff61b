"""A fleet file as an Airflow DAG."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_edge_provider.fleet.dag import FleetTaskGroup, fleet_dag

__all__ = ["FleetTaskGroup", "fleet_dag"]


def __getattr__(name: str) -> Any:
    # On first use, so that the command can check a fleet file without importing Airflow.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from airflow_edge_provider.fleet import dag

    return getattr(dag, name)
