import shutil
from pathlib import Path

import pytest

KEPT = Path(__file__).with_name("release-1")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working folder of a user who has just upgraded: a store, a model and data."""
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
