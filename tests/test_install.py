"""The package as users get it: outside the checkout, in an environment of its own."""

import json
import os
import platform
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from tests.support.cells import QUICK

pytestmark = pytest.mark.system

REPO = Path(__file__).parents[1]
PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
UV = [sys.executable, "-m", "uv", "--quiet"]


def install(folder, *arguments):
    subprocess.run([*UV, "venv", "--python", sys.executable, folder / "venv"], check=True)
    subprocess.run([*UV, "pip", "install", "-p", folder / "venv", *arguments], check=True)


def json_of(folder, *arguments):
    unset = ("PYTHONPATH", "AIRFLOW_HOME")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    # The cache stays, since it holds the TFLite converter that other tests have installed.
    done = subprocess.run(
        [folder / "venv" / "bin" / "edgebench", *arguments, "--json"],
        cwd=folder,
        env={"XDG_CACHE_HOME": str(Path.home() / ".cache")} | environment | {"HOME": str(folder / "home")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_the_demo_runs_from_a_git_url_and_names_the_layer_that_was_added(tmp_path):
    install(tmp_path, "-c", REPO / "constraints.txt", f"airflow-edge-provider[demo] @ git+{REPO.as_uri()}")
    night = json_of(tmp_path, "demo")
    assert [cell["status"] for cell in night["cells"]] == ["ok"] * 4
    assert night["status"] == "failed" and "new extra_conv" in night["summary"]
    assert "convnet" in Path(night["report_uri"]).read_text()
    assert not (tmp_path / "home" / "airflow").exists()


@pytest.mark.parametrize("airflow", ["3.3.0", "3.3.1"])
def test_the_wheel_runs_a_night_and_tries_a_device_with_the_oldest_versions_that_it_allows(
    airflow, tmp_path, cnn, images, board, monkeypatch
):
    subprocess.run([*UV, "build", "--out-dir", tmp_path, REPO], check=True)  # by way of the sdist
    wheel = f"airflow-edge-provider[tflite] @ {next(tmp_path.glob('*.whl')).as_uri()}"
    floors = [line for line in PROJECT["dependencies"] if ">=" in line]
    install(tmp_path, "--resolution", "lowest-direct", f"apache-airflow=={airflow}", *floors, wheel)
    assert list(tmp_path.glob("venv/lib/*/site-packages/apache_airflow_providers_ssh-6.0.1.dist-info"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/airflow_edge_provider/operators/__init__.pyi"))

    for name, value in board.connection("pi").items():
        monkeypatch.setenv(name, value)
    model = {"source": str(cnn), "calibration": str(images), "recipe": "static", "min_agreement": 0.5}
    fleet = {"defaults": QUICK, "models": {"net": model}, "devices": {"pi": {"device": "pi"}}}
    (tmp_path / "fleet.yaml").write_text(json.dumps(fleet))
    assert [cell["status"] for cell in json_of(tmp_path, "run", "fleet.yaml")["cells"]] == ["ok", "ok"]

    if airflow == "3.3.1":  # once is enough, since it does not use Airflow
        tried = json_of(tmp_path, "doctor", board.url, "--try")
        passed = {row["runtime"] for row in tried["trials"] if row["ok"] and row["profile"]["ok"]}
        assert passed >= {"onnxruntime", "litert", "genai"}
        assert "===== litert job =====" in Path(tried["report"]).read_text()


def test_pip_can_install_every_extra_under_the_constraints():
    extras = ",".join(PROJECT["optional-dependencies"])
    command = ["install", "--dry-run", "--constraint", REPO / "constraints.txt", f"{REPO}[{extras}]"]
    done = subprocess.run([sys.executable, "-m", "pip", *command], capture_output=True, text=True)
    assert done.returncode == 0 and "tf2onnx" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
    # pip does not look at what is installed already, and uv installs past a package's newest Python.
    ranges = {
        package.name: package.metadata.get("Requires-Python", "") for package in metadata.distributions()
    }
    assert [name for name in ranges if platform.python_version() not in SpecifierSet(ranges[name])] == []
