"""The run options that only some runtimes take."""

from airflow_edge_provider.runtimes.catalog import RUNTIMES


def refused_options(runtime: str) -> list[str]:
    return RUNTIMES[runtime].refused_options
