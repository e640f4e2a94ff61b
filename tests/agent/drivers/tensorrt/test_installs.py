import os

import pytest

from airflow_edge_provider.agent.drivers.tensorrt import installs
from airflow_edge_provider.records import DeviceInfo, RuntimeInfo
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.runtimes.tensorrt.installs import choose
from tests.standins import trtexec


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(installs, "FOLDERS", (str(tmp_path / "TensorRT-*" / "bin"),))


def test_installs_are_found_once_each_and_picked_by_version(tmp_path):
    usual = trtexec.install(tmp_path / "TensorRT-8" / "bin", "8.6.2")
    on_path = trtexec.install(tmp_path / "path", "10.3.0")
    named = trtexec.install(tmp_path / "my tools", "10.16.1")
    info = RuntimeInfo(**installs.probe({"trtexec_path": f"{named.path.parent}:{on_path.path}"}))
    assert load_runtime("tensorrt").summarize(info) == (
        f"10.16.1 at {named.path}, 10.3.0 at {on_path.path}, 8.6.2 at {usual.path} on Orin"
    )
    device = DeviceInfo(name="orin", runtimes={"tensorrt": info})
    picked = [choose(device, wanted).target.version for wanted in (None, "10", "10.3", "8.6.2.3")]
    assert picked == ["10.16.1", "10.16.1", "10.3.0", "8.6.2"]


def test_no_install_says_where_it_looked():
    assert "no trtexec on PATH or in" in installs.probe({})["problem"]


def test_a_wrong_trtexec_path_is_not_replaced_by_another_install(tmp_path):
    trtexec.install(tmp_path / "path")
    assert "No such file" in installs.probe({"trtexec_path": str(tmp_path / "absent")})["problem"]


def test_the_fingerprint_follows_the_version_behind_a_wrapper(tmp_path):
    standin = trtexec.install(tmp_path / "path")
    before = installs.fingerprint({})
    assert installs.fingerprint({}) == before
    standin.configure(version="10.7.0")
    assert installs.fingerprint({}) != before


def test_an_unpacked_archive_finds_its_own_libraries(tmp_path):
    standin = trtexec.install(tmp_path / "TensorRT-10" / "bin")
    libraries = tmp_path / "TensorRT-10" / "lib"
    libraries.mkdir()
    (libraries / "libnvinfer.so.10").touch()
    assert installs.environment(str(standin.path))["LD_LIBRARY_PATH"].split(os.pathsep)[0] == str(libraries)
