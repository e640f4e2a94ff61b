"""Keys, passwords, host keys, jump hosts and the user's SSH config."""

import secrets
import subprocess
import sys
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.devices.blocking import BlockingDevice
from airflow_edge_provider.devices.ssh.settings import SSHSettings
from airflow_edge_provider.errors import DeviceOfflineError, InputError
from tests.support.sshd import Dropbear, Sshd, free_port, make_key

PASSWORD = f"p@ss/wörd?#{secrets.token_hex(8)}"
PASSWORDS = "PasswordAuthentication yes\nPermitRootLogin yes"


@pytest.fixture(autouse=True)
def dot_ssh(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh"


def reach(board):
    with BlockingDevice(open_device(getattr(board, "url", board), allow_secrets=True)) as device:
        return device.describe()


def trust(path, *servers):
    path.write_text("".join(f"[127.0.0.1]:{server.port} {server.host_key}\n" for server in servers))
    return path


def test_a_step_logs_in_once(drill, sshd, run_step):
    before = sshd.logins()
    run_step(drill.step(files=[drill.payload(1000)[0]], output_bytes=1000), drill)
    assert sshd.logins() == before + 1


@pytest.mark.parametrize("kind", ["OpenSSH", "Dropbear"])
def test_a_password_logs_in_and_a_wrong_one_is_refused(kind, tmp_path):
    folder = tmp_path / "server"
    server = Dropbear(folder, PASSWORD) if kind == "Dropbear" else Sshd(folder, PASSWORDS)
    with server.with_account(password=PASSWORD):
        assert reach(server.device(folder, key_file=None, password=PASSWORD)).name == (
            f"ssh://board@127.0.0.1:{server.port}"
        )
        with pytest.raises(InputError, match="refused the login of board") as caught:
            reach(server.device(folder, key_file=None, password="not-this-one"))
    assert "not-this-one" not in str(caught.value)


def test_an_encrypted_key_needs_its_passphrase(tmp_path):
    with Sshd(tmp_path / "sshd") as server:
        key = tmp_path / "key"
        (server.folder / "authorized_keys").write_text(make_key(key, "open sesame"))
        assert reach(server.device(tmp_path, key_file=key, private_key_passphrase="open sesame"))
        assert reach(
            server.device(tmp_path, key_file=None, private_key=key.read_text(), password="open sesame")
        )
        with pytest.raises(InputError, match=r"(?s)cannot read key_file.*private_key_passphrase"):
            reach(server.device(tmp_path, key_file=key))


def test_a_refused_key_is_not_tried_again(sshd, relay, tmp_path):
    make_key(tmp_path / "stranger")
    with pytest.raises(InputError, match="refused the login"):
        reach(sshd.device(tmp_path, port=relay.port, key_file=tmp_path / "stranger"))
    assert relay.connections == 1


def test_a_server_that_tires_of_wrong_keys_has_refused_the_login(tmp_path, dot_ssh):
    for name in "abc":
        make_key(dot_ssh / name)
    (dot_ssh / "config").write_text("".join(f"IdentityFile ~/.ssh/{name}\n" for name in "abc"))
    with Sshd(tmp_path / "sshd", "MaxAuthTries 1") as server, pytest.raises(InputError, match="refused the"):
        reach(server.device(tmp_path, key_file=None))


def test_an_unknown_host_key_is_refused_and_both_remedies_work(sshd, tmp_path, dot_ssh):
    with pytest.raises(InputError, match="is unknown or has changed") as caught:
        reach(sshd.device(tmp_path, host_key=None))
    shown = subprocess.check_output(["ssh-keygen", "-lf", sshd.folder / "host_key.pub"], text=True)
    assert shown.split()[1] in caught.value.cause
    assert reach(sshd.device(tmp_path, host_key=caught.value.remedy.rpartition(": ")[2]))
    trust(dot_ssh / "known_hosts", sshd)
    assert reach(sshd.device(tmp_path, host_key=None))


@pytest.mark.parametrize("where", ["host_key", "known_hosts"])
def test_a_changed_host_key_is_refused_and_not_retried(where, sshd, relay, tmp_path, dot_ssh):
    old = make_key(tmp_path / "old")
    (dot_ssh / "known_hosts").write_text(f"[127.0.0.1]:{relay.port} {old}\n")
    logins = sshd.logins()
    with pytest.raises(InputError, match="is unknown or has changed"):
        reach(sshd.device(tmp_path, port=relay.port, host_key=old if where == "host_key" else None))
    assert (relay.connections, sshd.logins()) == (1, logins)


@pytest.mark.parametrize("file", ["none", "/dev/null", "~/.ssh/missing"])
def test_a_config_without_known_hosts_trusts_nobody(file, sshd, tmp_path, dot_ssh):
    (dot_ssh / "config").write_text(f"UserKnownHostsFile {file}\n")
    with pytest.raises(InputError, match="is unknown or has changed"):
        reach(sshd.device(tmp_path, host_key=None))


def test_no_host_key_check_works_and_warns(sshd, tmp_path, caplog):
    assert reach(sshd.device(tmp_path, host_key=None, no_host_key_check="true"))
    assert "the host is not verified" in caplog.text


def test_a_url_honours_the_users_config_with_its_jump_host(sshd, tmp_path, dot_ssh):
    with Sshd(tmp_path / "gateway") as gateway:
        trust(dot_ssh / "known_hosts", sshd, gateway)
        (dot_ssh / "config").write_text(
            f"Host pi\n Port {sshd.port}\n IdentityFile ~/.ssh/missing\n IdentityFile {sshd.key_file}\n"
            f" ProxyJump gate\nHost gate\n Port {gateway.port}\n IdentityFile {gateway.key_file}\n"
            f"Host *\n HostName 127.0.0.1\n User {sshd.user}\n"
        )
        assert reach(f"ssh://pi?python={sys.executable}&work_dir={tmp_path}/work").name == "ssh://pi"
        assert gateway.logins() == 1


@pytest.mark.parametrize("known_hosts", ["none", "~/.ssh/empty"])
def test_a_jump_host_from_the_config_is_verified_like_any_host(known_hosts, sshd, tmp_path, dot_ssh):
    (dot_ssh / "empty").touch()
    with Sshd(tmp_path / "gateway") as gateway:
        (dot_ssh / "config").write_text(
            f"Host 127.0.0.1\n ProxyJump {gateway.user}@gate:{gateway.port}\nHost gate\n HostName 127.0.0.1\n"
            f" IdentityFile {gateway.key_file}\n UserKnownHostsFile {known_hosts}\n"
        )
        with pytest.raises(InputError, match=f"host key of ssh://.*gate:{gateway.port} .SHA256"):
            reach(sshd.device(tmp_path))
        assert gateway.logins() == 0


def test_a_jump_host_that_jumps_through_itself_is_refused(sshd, tmp_path, dot_ssh):
    (dot_ssh / "config").write_text(f"ProxyJump 127.0.0.1:{sshd.port}\n")
    with pytest.raises(InputError, match="form a loop"):
        reach(sshd.device(tmp_path))


@pytest.fixture
def agent(monkeypatch, tmp_path_factory):
    """``agent(key_file)`` adds a key to an agent of the test's own."""
    socket = tmp_path_factory.mktemp("a") / "s"  # a socket's path must be short
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
        yield lambda key_file: subprocess.run(["ssh-add", "-q", key_file], check=True)
        process.kill()


def test_a_url_uses_the_users_agent(sshd, tmp_path, agent):
    agent(sshd.key_file)
    assert reach(sshd.device(tmp_path, key_file=None))


def test_an_encrypted_key_file_is_taken_from_the_agent_before_its_other_keys(tmp_path, agent):
    with Sshd(tmp_path / "sshd", "MaxAuthTries 1") as server:
        make_key(tmp_path / "other")
        agent(tmp_path / "other")
        agent(server.key_file)
        subprocess.run(["ssh-keygen", "-q", "-p", "-N", "open sesame", "-f", server.key_file], check=True)
        assert reach(server.device(tmp_path))


def test_a_password_may_have_white_space_around_it_and_an_unopened_key_beside_it(tmp_path):
    make_key(tmp_path / "locked", "open sesame")
    with Sshd(tmp_path / "sshd", PASSWORDS).with_account(password=PASSWORD) as server:
        assert reach(server.device(tmp_path, key_file=None, password=f"{PASSWORD}\n"))
        assert "Failed password" not in server.log.read_text()
        assert reach(server.device(tmp_path, key_file=None, password=f" {PASSWORD} "))
        assert reach(server.device(tmp_path, key_file=tmp_path / "locked", password=PASSWORD))


def test_a_jump_host_is_verified_too_and_its_troubles_are_named(sshd, tmp_path):
    def through(gateway, *trusted, **extras):
        (gateway.folder / "authorized_keys").write_text((sshd.folder / "authorized_keys").read_text())
        extras |= {"proxy_jump": f"{gateway.user}@127.0.0.1:{gateway.port}"}
        return reach(sshd.device(tmp_path, known_hosts=trust(tmp_path / "known", *trusted), **extras))

    with Sshd(tmp_path / "open") as gateway, Sshd(tmp_path / "shut", "AllowTcpForwarding no") as shut:
        assert through(gateway, gateway) and gateway.logins() == 1
        with pytest.raises(InputError, match=f"host key of ssh://.*:{gateway.port} "):
            through(gateway, sshd)
        with pytest.raises(DeviceOfflineError, match="its jump host says"):
            through(gateway, gateway, port=free_port())
        with pytest.raises(InputError, match="does not forward"):
            through(shut, shut)


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("ssh://", "names no host"),
        ("ssh://pi:abc", "bad host or port"),
        ("ssh://me:1/hunter2@pi", "text after its host"),
        ("ssh://me:1?hunter2@pi", "text after its host"),
        ("ssh://me:hunter2@pi", "holds a secret"),
        ("ssh://pi?proxy_jump=me:hunter2@gate", "holds a secret"),
        ("ssh://pi?keyfile=x", "did you mean 'key_file'"),
        ("ssh://pi?cache_gb=-1", "cache_gb"),
        ("me:hunter2@pi", "does not name a device"),
        ("me@pi?private_key_passphrase=hunter2", "does not name a device"),
    ],
)
def test_a_bad_address_is_explained_without_its_secret(url, said):
    with pytest.raises(InputError, match=said) as caught:
        open_device(url)
    assert "hunter2" not in str(caught.value)


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_text_survives_a_url(password, work_dir):
    settings = SSHSettings.from_url(f"ssh://me:{quote(password, safe='')}@pi?work_dir={quote(work_dir)}")
    assert (settings.password.get_secret_value(), settings.agent.work_dir) == (password, work_dir)
    assert settings.name == "ssh://me@pi"
