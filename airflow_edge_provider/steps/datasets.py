"""From what a user gives as ``inputs``, ``calibration`` or ``validation`` to a data set."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.records import Shapes, TensorSpec

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset
    from airflow_edge_provider.steps.workspace import Workspace


def locate(work: Workspace, source: str) -> Path | str:
    """A local path for a path or URL; a function's name as it is."""
    return source if is_function(source) else work.localize(source)


def load_dataset(
    work: Workspace, source: str, specs: Sequence[TensorSpec], *, shapes: Shapes | None = None
) -> Dataset:
    """The samples at a path, a URL or ``package.module:function``, checked against a model's inputs."""
    from airflow_edge_provider.data.dataset import open_dataset

    # A URL's query can hold a signature, which must not reach errors and records.
    name = source.split("?")[0] if "://" in source else source
    return open_dataset(locate(work, source), specs, work.folder(), shapes=shapes, name=name)
