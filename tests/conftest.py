"""Fixtures for every test: a private store and work folder, a real sshd, the command, and Airflow."""

import atexit
import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from hypothesis import settings

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.engine.runner import Limits, Waiting, open_runner
from airflow_edge_provider.engine.workspace import Labels
from airflow_edge_provider.store import Store
from tests.support import models
from tests.support.airflow_home import AirflowHome
from tests.support.sshd import Sshd

for _name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[_name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    ORT_DISABLE_TELEMETRY="1",
    OPENBLAS_NUM_THREADS="1",  # its idle threads take a fifth of each short process's CPU time
    AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL="0",  # so triggers fire at once. A Cluster has the default.
    AIRFLOW_HOME=tempfile.mkdtemp(prefix="airflow-home-"),  # for tests that import Airflow themselves
)
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def warm_work_dir(tmp_path_factory):
    """``warm_work_dir(folder)``: a work folder that shares the agent and what it found out with other tests.

    Sending the agent, compiling it and probing the runtimes would take longer than most tests' jobs.
    """
    shared = tmp_path_factory.mktemp("shared-work")

    def make(folder):
        folder.mkdir(mode=0o700)
        for name in ("agent", "probes", "airflow"):
            (shared / name).mkdir(exist_ok=True)
            (folder / name).symlink_to(shared / name)
        return folder

    return make


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, monkeypatch, warm_work_dir):
    monkeypatch.setenv("EDGEBENCH_WORK_DIR", str(warm_work_dir(tmp_path / "local-work")))
    monkeypatch.setenv("AIRFLOW__EDGEBENCH__STORE", str(tmp_path / "store"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("QAIHUB_CLIENT_INI", str(tmp_path / "no-account.ini"))  # never the developer's own


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with Sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def board(sshd, tmp_path, warm_work_dir):
    """An SSH device. ``sshd.device(folder, python=..., trtexec_path=...)`` makes others."""
    return sshd.device(warm_work_dir(tmp_path / "board"))


@pytest.fixture
def cnn(tmp_path):
    return models.cnn(tmp_path / "cnn.onnx")


@pytest.fixture
def images(tmp_path):
    return models.images(tmp_path / "images.npz")


@pytest.fixture
def run_step(store):
    """``run_step(step, device)``: its record. The device is an address, a Board or a Device."""

    def run(step, device="local", *, name=None, tags=None, store=store, journal=None, **limits):
        device = getattr(device, "url", device)
        device = open_device(device, allow_secrets=True) if isinstance(device, str) else device
        labels = Labels(name=name, tags=tags or {})
        with open_runner(step, store, device, labels, Limits(**limits), journal) as runner:
            return runner.run()

    return run


@pytest.fixture
def leave_job(store):
    """Start a step's job and walk away from it, as a task that defers or dies does."""

    def leave(step, board, journal=None, **limits):
        with open_runner(step, store, open_device(board.url), None, Limits(**limits), journal) as runner:
            waiting = runner.run(defer=True)
        assert isinstance(waiting, Waiting)
        return waiting.job_id

    return leave


class Cli:
    def __init__(self, cwd):
        self.cwd = cwd

    def start(self, *arguments, env=None):
        command = [sys.executable, "-m", "airflow_edge_provider", *map(str, arguments)]
        pipe = subprocess.PIPE
        environment = {**os.environ, **(env or {})}
        return subprocess.Popen(command, cwd=self.cwd, env=environment, stdout=pipe, stderr=pipe, text=True)

    def __call__(self, *arguments, code=0, env=None):
        """Run ``edgebench``, and check its exit code and that it printed no traceback."""
        process = self.start(*arguments, env=env)
        stdout, stderr = process.communicate()
        assert process.returncode == code, stdout + stderr
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(process.args, code, stdout, stderr)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture(scope="session")
def migrated_database(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with open(root / "migrate.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "migrated.db").exists():
            home = AirflowHome(tmp_path_factory.mktemp("migrate"), "unused")
            home.command("db", "migrate")
            home.query(f"vacuum into '{root / 'migrated.db'}'")
    return root / "migrated.db"


@pytest.fixture
def airflow(tmp_path, migrated_database):
    """A fresh Airflow home on the test's store. Add connections to ``airflow.env``."""
    return AirflowHome(tmp_path / "airflow", tmp_path / "store", migrated_database)
