"""docker/, as far as it can be checked without a Docker engine."""

import getpass
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from airflow_edge_provider.fleet.config import load_fleet
from tests.support.airflow_home import REPO
from tests.support.services import Service
from tests.support.sshd import free_port, listening, privilege_separation_folder, program

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("compose")]


def copy(tmp_path):
    return shutil.copytree(REPO / "docker", tmp_path / "docker", ignore=shutil.ignore_patterns(".env"))


def config(folder):
    command = [program("docker-compose"), "-f", "compose.yaml", "config"]
    return subprocess.run(
        command, cwd=folder, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True
    )


def set_up(folder):
    subprocess.run([folder / "make-secrets"], check=True, capture_output=True)
    done = config(folder)
    assert done.returncode == 0 and "not set" not in done.stderr, done.stderr
    return yaml.safe_load(done.stdout)["services"]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    return set_up(copy(tmp_path_factory.mktemp("compose")))


def test_it_refuses_to_start_without_secrets_and_no_two_installs_share_one(services, tmp_path):
    folder = copy(tmp_path)
    done = config(folder)
    assert done.returncode and "run ./make-secrets" in done.stderr
    others = set_up(folder)
    secrets = [
        (service, key)
        for service, each in services.items()
        for key in each.get("environment", {})
        if re.search("PASSWORD|SECRET|KEY|CONN|BROKER|BACKEND", key)
    ]
    assert len(secrets) > 20
    assert all(
        services[name]["environment"][key] != others[name]["environment"][key] for name, key in secrets
    )
    assert services["redis"]["command"] != others["redis"]["command"]
    assert (folder / ".env").stat().st_mode & 0o077 == 0
    assert set_up(folder) == others


def test_ports_are_on_localhost_and_workers_share_nothing_writable(services):
    ports = [str(port) for each in services.values() for port in each.get("ports", [])]
    assert len(ports) == 2 and all("127.0.0.1" in port for port in ports)
    for name in ("worker-a", "worker-b"):
        (dags,) = services[name]["volumes"]
        assert dags.endswith(":ro") if isinstance(dags, str) else dags["read_only"]
        assert "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN" not in services[name]["environment"]


def test_airflow_knows_every_setting(services, tmp_path):
    listing = [sys.executable, "-m", "airflow", "config", "list", "--defaults"]
    known = set()
    for line in subprocess.check_output(listing, text=True).splitlines():
        known.update(re.findall(r"^# Variable: (\w+)", line))
    used = {key for key in services["scheduler"]["environment"] if key.startswith("AIRFLOW__")}
    assert "AIRFLOW__EDGEBENCH__STORE" in used and used - known == set()


def test_the_images_models_run_on_a_simulated_board_through_its_connection(services, cli, tmp_path):
    folder = copy(tmp_path)
    (tmp_path / "airflow").mkdir()
    shutil.copytree(folder / "dags", tmp_path / "airflow" / "dags")
    training = re.search(r"RUN (mkdir models(?:.*\\\n)*.*)", (folder / "Dockerfile").read_text())[1]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    subprocess.run(
        training, shell=True, check=True, cwd=tmp_path / "airflow", env=os.environ | {"PATH": path}
    )
    fleet = load_fleet(tmp_path / "airflow" / "dags" / "fleet.yaml")
    assert [device.address.target for device in fleet.devices.values()] == ["board_a", "board_b"]

    port = free_port()
    privilege_separation_folder()
    env = services["board-b"]["environment"] | {"HOME": str(tmp_path), "LISTEN": f"127.0.0.1:{port}"}
    connection = json.loads(services["worker-a"]["environment"]["AIRFLOW_CONN_BOARD_B"])
    connection |= {"host": "127.0.0.1", "port": port, "login": getpass.getuser()}
    connection["extra"] |= {"python": sys.executable, "work_dir": str(tmp_path / "work")}
    with Service([folder / "device" / "serve"], tmp_path / "board.log", env=env | {"PATH": path}) as board:
        board.wait_until(lambda: listening(port))
        for export in fleet.exports.values():
            arguments = ["invoke", export["model"], "--device", "board_b"]
            record = cli.json(*arguments, env={"AIRFLOW_CONN_BOARD_B": json.dumps(connection)})
            assert record["output_specs"][0]["shape"] == [1, 10]
