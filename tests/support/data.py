"""Data as a step would load it, for tests that state the model's inputs themselves."""

from airflow_edge_provider.data.load import load_dataset
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.store import Store


def loaded(source, specs, scratch, **options):
    return load_dataset(Workspace(Store(str(scratch / "store")), scratch), str(source), specs, **options)
