"""The database of ``edgebench run`` is migrated once, and copied."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from airflow_edge_provider.cli.embedded import database
from airflow_edge_provider.cli.embedded.airflow_home import EmbeddedAirflow, Request
from airflow_edge_provider.errors import JobError


@pytest.fixture
def work_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEBENCH_WORK_DIR", str(tmp_path / "work"))
    return tmp_path / "work"


@pytest.fixture
def migrates(tmp_path, work_dir):
    """One run, which must find its database empty and then fills it. Tells whether it had to migrate."""

    def run(name, meanwhile=lambda: None):
        path, connections = tmp_path / name, []

        def migrate():
            connections.append(sqlite3.connect(path))  # left open, so the table is only in the log
            connections[0].executescript("pragma journal_mode=wal; create table dag_run (id)")
            meanwhile()

        database.create_database(path, migrate)
        with closing(connections[0] if connections else sqlite3.connect(path)) as own, own:
            assert own.execute("select * from dag_run").fetchall() == []
            own.execute("insert into dag_run values (1)")
        return bool(connections)

    return run


def test_only_the_first_run_migrates(migrates, work_dir):
    assert [migrates(name) for name in "abc"] == [True, False, False]
    assert work_dir.stat().st_mode & 0o777 == 0o700


def test_each_build_of_airflow_has_its_own(migrates, monkeypatch):
    def with_airflow(name, version, files):
        core = SimpleNamespace(version=version, read_text=lambda _: files)
        monkeypatch.setattr(database, "distribution", lambda _: core)
        return migrates(name)

    assert with_airflow("a", "3.3.0", "one") and with_airflow("b", "3.4.0", "one")
    assert with_airflow("c", "3.4.0", "two") and not with_airflow("d", "3.3.0", "one")


def test_a_damaged_copy_is_made_again(migrates, work_dir):
    migrates("first")
    (kept,) = work_dir.glob("airflow/*")
    whole = kept.read_bytes()
    for index, damaged in enumerate([b"", whole[:-1], whole[:50] + bytes([whole[50] ^ 255]) + whole[51:]]):
        kept.write_bytes(damaged)
        assert (migrates(f"a{index}"), migrates(f"b{index}")) == (True, False)


def test_two_first_runs_at_once(migrates):
    both = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(migrates, "ab", [both.wait] * 2)) == [True, True]
    assert not migrates("c")


def test_a_work_folder_that_cannot_be_written_costs_only_time(migrates, work_dir):
    work_dir.write_text("a file")
    assert migrates("a") and migrates("b")


def test_a_migration_that_is_cut_short_is_reported_and_not_kept(work_dir, tmp_path, store, monkeypatch):
    (tmp_path / "airflow.py").write_text(
        "import os\nopen(os.environ['AIRFLOW_HOME'] + '/airflow.db', 'w').close()\nexit('half way')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(JobError, match=r"(?s)could not make its database.*half way"):
        EmbeddedAirflow(tmp_path / "home").night(Request(path=tmp_path / "fleet.yaml"), store)
    assert not work_dir.exists()
