import pytest

from tests.plugin.site import s3, site  # noqa: F401
from tests.standins.device_farm import device_farm  # noqa: F401
from tests.support.pages import client_of


@pytest.fixture
def client(store):
    return client_of(store.location)
