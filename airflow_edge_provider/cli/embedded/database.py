"""Airflow's empty database. Migrating takes seconds, so it is done once and each run gets a copy."""

from __future__ import annotations

import hashlib
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.metadata import distribution
from pathlib import Path

from airflow_edge_provider.devices.local import local_work_dir
from airflow_edge_provider.errors import StoreError
from airflow_edge_provider.store.backend import Backend


def _key() -> str:
    """``RECORD`` has the hash of each of Airflow's files, so two builds of one version differ too."""
    core = distribution("apache-airflow-core")
    files = hashlib.sha256((core.read_text("RECORD") or "").encode()).hexdigest()[:16]
    return f"airflow/{core.version}-{files}.db.zlib"


def create_database(path: Path, migrate: Callable[[], None]) -> None:
    """Copy the kept database to ``path``. Without one, ``migrate`` must make it there, or raise.

    The kept file is written in one rename, and zlib's checksum tells whether it is still whole.
    """
    work_dir, key = local_work_dir(), _key()
    kept = Backend(str(work_dir), "the work folder")
    with suppress(StoreError, zlib.error):
        path.write_bytes(zlib.decompress(kept.read(key) or b""))
        return
    migrate()
    with closing(sqlite3.connect(path)) as database:
        database.execute("pragma wal_checkpoint(truncate)")  # so that the one file holds everything
    with suppress(StoreError, OSError):  # the next run migrates again
        work_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        kept.write(key, zlib.compress(path.read_bytes()))
