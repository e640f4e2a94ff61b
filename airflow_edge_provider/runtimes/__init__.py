"""What is special to each runtime. ``catalog`` lists them, and ``base`` has their interface."""

from __future__ import annotations

from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import Runtime, load_runtime

FORMATS = tuple(catalog.formats())


def runtime_for(model_format: str) -> Runtime:
    return load_runtime(catalog.reader_of(model_format).name)
