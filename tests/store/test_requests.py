"""How many requests a step makes of an object store."""

import pytest

from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact, Night
from airflow_edge_provider.store import Store
from tests.support.cells import artifact_of
from tests.support.counting_store import counting


@pytest.fixture
def counted(tmp_path):
    with counting(tmp_path / "counted") as (url, calls):
        store = Store(url)
        store.prepare()
        yield store, calls


def test_a_step_reads_a_record_once(counted, cnn, tmp_path):
    store, calls = counted
    artifact, work = artifact_of(store, cnn), Workspace(store, tmp_path)
    calls.clear()
    for _ in range(2):
        assert work.find(artifact.id) == work.get(artifact.id, Artifact) == artifact
    assert calls == {"GET": 1}
    with pytest.raises(InputError, match="of the kind 'artifact'"):
        work.get(artifact.id, Night)


def test_find_stays_in_its_project_after_get_has_left_it(store, cnn, tmp_path):
    artifact, work = artifact_of(store, cnn), Workspace(store.for_project("other"), tmp_path)
    assert (work.get(artifact.id, Artifact), work.find(artifact.id)) == (artifact, None)


@pytest.mark.parametrize(
    ("size_bytes", "requests"), [(1000, {"PUT": 1}), (10**6, {"HEAD": 1, "GET": 1, "PUT": 1})]
)
def test_storing_a_file_again(counted, tmp_path, size_bytes, requests):
    """The large file's GET and PUT are those of its marker."""
    store, calls = counted
    for _ in range(3):
        calls.clear()
        work = Workspace(store, tmp_path)
        work.commit([work.add_text("x" * size_bytes, "file")])
    assert calls == requests
