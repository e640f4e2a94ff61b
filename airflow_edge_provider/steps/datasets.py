"""From what a user gives as ``inputs``, ``calibration`` or ``validation`` to a data set."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.records import Blob, Shapes, TensorSpec
from airflow_edge_provider.store.backend import is_url
from airflow_edge_provider.urls import without_secrets

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed
    from airflow_edge_provider.data.axes import Hints
    from airflow_edge_provider.data.dataset import Dataset
    from airflow_edge_provider.engine.workspace import Workspace


def locate(work: Workspace, source: str) -> Path | str:
    """A local path for a path or URL; a function's name as it is."""
    return source if is_function(source) else work.localize(source)


def data_name(source: str) -> str:
    """Its name for messages and records, without a URL's password or signature."""
    return without_secrets(source) if is_url(source) else source


def load_dataset(
    work: Workspace,
    source: str,
    specs: Sequence[TensorSpec],
    *,
    shapes: Shapes | None = None,
    hints: Hints | None = None,
) -> Dataset:
    """The samples at a path, a URL or ``package.module:function``, checked against a model's inputs."""
    from airflow_edge_provider.data.dataset import open_dataset

    return open_dataset(
        locate(work, source), specs, work.folder(), shapes=shapes, hints=hints, name=data_name(source)
    )


def add_batches(work: Workspace, batches: Iterable[Feed]) -> Blob:
    """As a file for a job."""
    from airflow_edge_provider.agent.batches import write_batches

    path = work.folder() / "inputs.npz"
    write_batches(path, batches)
    return work.add_file(path, path.name)
