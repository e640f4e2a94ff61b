"""Records and files, in a folder or an object store."""

from airflow_edge_provider.store.store import DEFAULT_PROJECT, Store, default_location

__all__ = ["DEFAULT_PROJECT", "Store", "default_location"]
