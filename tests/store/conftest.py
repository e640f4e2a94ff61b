import secrets

import pytest

from airflow_edge_provider.store import Store
from tests.support import services


@pytest.fixture(scope="session")
def s3_options(tmp_path_factory):
    with services.s3(tmp_path_factory.mktemp("s3"), "bucket") as client:
        yield {"client_kwargs": client}


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.xdist_group("s3"))])
def any_store(request, tmp_path):
    if request.param == "folder":
        return Store(str(tmp_path / "store"))
    return Store(f"s3://bucket/{secrets.token_hex(4)}", options=request.getfixturevalue("s3_options"))
