"""Every extra that the SSH provider's hooks read has its effect here too."""

import asyncio
import inspect
import json
import re
from contextlib import suppress

import asyncssh
import pytest
from airflow.providers.ssh.hooks import ssh as stock

from airflow_edge_provider.devices.address import open_device
from airflow_edge_provider.devices.channel import LinkError
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.hooks import SSHDeviceHook
from tests.support.sshd import Sshd, make_key


@pytest.fixture
def hook(sshd, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)

    def make(server=sshd, **extras):
        board = server.device(tmp_path)
        board.extras |= extras  # as they are: a connection's JSON holds lists and dicts
        monkeypatch.setenv(*board.connection("pi").popitem())
        return SSHDeviceHook("pi")

    return make


def agreed(hook, *names):
    async def log_in():
        async with await hook.get_conn() as connection:
            return [connection.get_extra_info(name) for name in names]

    return asyncio.run(log_in())


def test_no_extra_of_the_stock_hooks_is_dropped(hook):
    """The tests below and in test_logins.py show what each then does."""
    pattern = r'extra_options(?:\.get\(\s*|\[)"(\w+)"|"(\w+)" in extra_options'
    extras = {"".join(found) for found in re.findall(pattern, inspect.getsource(stock))}
    assert extras >= {"key_file", "ciphers", "cmd_timeout", "known_hosts"}
    for extra in extras:
        hook(**{extra: [{"not": "valid"}]})
        with pytest.raises(InputError, match="device pi: "):
            open_device("pi")


@pytest.mark.parametrize("ciphers", [["aes256-ctr", "aes128-ctr"], "aes256-ctr,aes128-ctr", '["aes256-ctr"]'])
def test_ciphers_are_offered_in_their_order(hook, ciphers):
    assert agreed(hook(ciphers=ciphers), "send_cipher") == ["aes256-ctr"]


def test_compress_is_off_unless_asked_for(hook):
    assert agreed(hook(), "send_compression") == ["none"]
    assert agreed(hook(compress="True"), "send_compression") == ["zlib@openssh.com"]


def test_disabled_algorithms_are_not_offered(hook):
    names = "send_cipher", "send_mac", "send_compression"
    extras = {"ciphers": ["aes128-ctr", "aes256-ctr"], "compress": True}
    usual = agreed(hook(**extras), *names)
    disabled = {
        kind: [name, "unheard-of"]
        for kind, name in zip(("ciphers", "macs", "compression"), usual, strict=True)
    }
    for form in (disabled, json.dumps(disabled)):
        assert not set(agreed(hook(**extras, disabled_algorithms=form), *names)) & set(usual)


def test_a_login_fails_where_what_it_needs_is_disabled(hook, tmp_path):
    with Sshd(tmp_path / "sshd", "KexAlgorithms curve25519-sha256") as server:
        for kind, name, said in [
            ("kex", "curve25519-sha256", "key exchange"),
            ("keys", "ssh-ed25519", "disabled_algorithms"),
            ("pubkeys", "ssh-ed25519", "refused the login"),
        ]:
            assert agreed(hook(server, disabled_algorithms={kind: ["rsa-sha2-512"]}), "username")
            with pytest.raises(InputError, match=said):
                for _ in range(5):
                    with suppress(LinkError):  # sshd may hang up before the client has read its offer
                        agreed(hook(server, disabled_algorithms={kind: [name]}))
                        break


@pytest.mark.parametrize(
    ("extras", "said"),
    [
        ({"ciphers": ["rot13"]}, "rot13 is not a valid encryption algorithm"),
        ({"disabled_algorithms": {"cipher": []}}, "disabled_algorithms.cipher: .*'ciphers'"),
        ({"ciphers": "aes128-ctr", "disabled_algorithms": {"ciphers": ["aes128-ctr"]}}, "leaves no ciphers"),
        ({"host_key": "ssh-ed25519"}, "cannot read host_key"),
    ],
)
def test_an_extra_that_cannot_be_honoured_is_refused(hook, extras, said):
    with pytest.raises(InputError, match=said):
        agreed(hook(**extras))


@pytest.mark.parametrize(
    "extras",
    [{"known_hosts": "None"}, {"allow_host_key_change": "true"}, {"ignore_hostkey_verification": True}],
)
def test_each_way_to_trust_any_host_warns_and_yields_to_a_host_key(hook, extras, tmp_path, caplog):
    assert agreed(hook(host_key=None, **extras), "username")
    assert "the host is not verified" in caplog.text
    with pytest.raises(InputError, match="is unknown or has changed"):
        agreed(hook(host_key=make_key(tmp_path / "other"), **extras))


def test_an_ecdsa_host_key_may_have_the_stock_hooks_type(hook, tmp_path):
    key = asyncssh.generate_private_key("ecdsa-sha2-nistp384")
    key.write_private_key(tmp_path / "ecdsa")
    (tmp_path / "ecdsa").chmod(0o600)
    with Sshd(tmp_path / "sshd", f"HostKey {tmp_path}/ecdsa") as server:
        assert agreed(
            hook(server, host_key=f"ssh-ecdsa {key.export_public_key().split()[1].decode()}"), "username"
        )


def test_cmd_timeout_limits_the_hooks_commands(hook):
    with pytest.raises(TimeoutError):
        asyncio.run(hook(cmd_timeout="0.1").run_command("sleep 3"))
