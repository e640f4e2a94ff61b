"""Data as a step would load it, for tests that state the model's inputs themselves."""

import io

import numpy as np

from airflow_edge_provider.data.load import load_dataset
from airflow_edge_provider.data.outputs import write_outputs
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.store import Store


def join_outputs(batches):
    """The arrays of the file that invoke would write."""
    write_outputs(file := io.BytesIO(), batches)
    file.seek(0)
    return dict(np.load(file))


def loaded(source, specs, scratch, **options):
    return load_dataset(Workspace(Store(str(scratch / "store")), scratch), str(source), specs, **options)
