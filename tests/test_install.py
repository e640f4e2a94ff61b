"""The package as users get it: outside the checkout, in an environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]


def wheel(folder):
    subprocess.run([*UV, "build", "--out-dir", folder, REPO], check=True)  # by way of the sdist
    return next(folder.glob("*.whl")).as_uri()


def git_url(folder):
    return f"git+{REPO.as_uri()}"


@pytest.mark.system
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_and_names_the_layer_that_was_added(source, tmp_path):
    venv, home = tmp_path / "venv", tmp_path / "home"
    subprocess.run([*UV, "venv", "--python", sys.executable, venv], check=True)
    requirement = f"airflow-edge-provider[demo] @ {source(tmp_path / 'dist')}"
    subprocess.run(
        [*UV, "pip", "install", "-p", venv, "-c", REPO / "constraints.txt", requirement], check=True
    )

    environment = {
        key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "AIRFLOW_HOME")
    }
    done = subprocess.run(
        [venv / "bin" / "edgebench", "demo", "--json"],
        cwd=tmp_path,
        env=environment | {"HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    night = json.loads(done.stdout)
    assert [each["status"] for each in night["cells"]] == ["ok"] * 4
    assert night["status"] == "failed" and "new extra_conv" in night["summary"]
    assert "convnet" in Path(night["report_uri"]).read_text() and not (home / "airflow").exists()
