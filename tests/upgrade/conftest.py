"""Each folder here is what a user of a release had: a store, models and data. Never write one again.

``release-1/`` is from version 0.1.0. ``release-2/`` is from commit 59fd479, and its store holds:

- a first night, which pinned ``net`` (FP32 and INT8), the detector ``finder``, and ``first`` (TensorRT);
- a second night, on which ``net`` was slower and ``draft`` failed, and then the promotion of that ``net``;
- a check, a comparison, a bisection and a sweep.

Its folder's path and its dates were replaced, in the text and in the hashes of that text.
"""

import os
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def upgraded(tmp_path, monkeypatch):
    """``upgraded(release)`` enters a copy of that folder, whose store is the ``store`` fixture."""

    def enter(release):
        shutil.copytree(HERE / release, tmp_path, dirs_exist_ok=True)
        for path in (tmp_path / "store").rglob("*"):
            os.utime(path, (0, 0))  # a checkout makes them new, and gc spares new files
        monkeypatch.chdir(tmp_path)

    return enter
