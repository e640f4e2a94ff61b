import os
import subprocess
import sys
import tempfile
from pathlib import Path

from airflow_edge_provider.scratch import scratch_folder

HOLD = """
from airflow_edge_provider.scratch import scratch_folder
with scratch_folder() as folder:
    print(folder, flush=True)
    input()
"""


def test_only_the_folder_of_a_killed_process_is_removed(tmp_path, monkeypatch):
    temporary = tmp_path / "tmp"
    (temporary / "edgebench-of-the-user").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", HOLD], env=env, **pipes) as client:
        theirs = Path(client.stdout.readline().strip())
        with scratch_folder() as ours, scratch_folder():
            assert theirs.is_dir() and list(ours.iterdir()) == []
        client.kill()
    assert theirs.is_dir()
    with scratch_folder():
        assert not theirs.exists()
    assert os.listdir(temporary) == ["edgebench-of-the-user"]
