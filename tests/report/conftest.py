import pytest

from tests.support.mlflow_server import mlflow_server


@pytest.fixture(scope="session")
def _shared_mlflow(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def mlflow(_shared_mlflow, monkeypatch, tmp_path):
    """Put its tests in the xdist group ``mlflow``, so that only one server starts."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", _shared_mlflow.uri)
    monkeypatch.chdir(tmp_path)
    return _shared_mlflow
