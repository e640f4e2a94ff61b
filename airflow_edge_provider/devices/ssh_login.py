"""Open an SSH connection, and say why not: a refused login is bad input, a silent host is not."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import warnings
from contextlib import AsyncExitStack
from typing import Any

from airflow_edge_provider.devices.channel import LinkError
from airflow_edge_provider.devices.ssh_settings import SSHSettings
from airflow_edge_provider.errors import InputError

with warnings.catch_warnings():
    # It imports ciphers that cryptography has deprecated. We use none, and users can do nothing about it.
    warnings.simplefilter("ignore")
    import asyncssh

SSHError = asyncssh.Error

log = logging.getLogger(__name__)
logging.getLogger("asyncssh").setLevel(logging.WARNING)  # else a dozen lines per connection

# AES-GCM first: asyncssh's ChaCha20, the usual choice, is several times slower.
_CIPHERS = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com,aes128-ctr"


class _Client(asyncssh.SSHClient):
    """Notes the key of a host that is not trusted, and closes the jump host's connection after its own."""

    def __init__(self, tunnel: asyncssh.SSHClientConnection | None) -> None:
        self.offered: asyncssh.SSHKey | None = None
        self._tunnel = tunnel

    def connection_lost(self, exc: Exception | None) -> None:
        if self._tunnel:
            self._tunnel.close()

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.offered = key
        return False


def _host_key(text: str) -> asyncssh.SSHKey:
    # In a URL a space may have become "+". A key with no type is RSA, as in the SSH provider.
    fields = re.sub(r"^((?:ssh|ecdsa)-[\w-]+)\+", r"\1 ", text.strip()).split()
    return asyncssh.import_public_key(" ".join(fields[:2] if len(fields) > 1 else ["ssh-rsa", *fields]))


def _from_config(host: str, options: dict[str, Any]) -> dict[str, Any]:
    """The SSH config's files, as ssh takes them.

    Left to itself, asyncssh fails on a missing one, and trusts any host with ``UserKnownHostsFile none``.
    """
    login = {key: options[key] for key in ("port", "username") if key in options}
    config: Any = asyncssh.SSHClientConnectionOptions(config=(), host=host, client_keys=None, **login).config

    def existing(*keywords: str) -> list[str]:
        paths = [os.path.expanduser(path) for keyword in keywords for path in config.get(keyword, [])]
        return [path for path in paths if os.path.isfile(path)]

    found: dict[str, Any] = {}
    if config.get("UserKnownHostsFile") is not None:
        found["known_hosts"] = existing("UserKnownHostsFile", "GlobalKnownHostsFile") or ([], [], [])
    if config.get("IdentityFile"):
        found |= {"client_keys": existing("IdentityFile"), "ignore_encrypted": True}
    return found


def _options(settings: SSHSettings) -> dict[str, Any]:
    """Whatever is left out comes from the user's SSH config, agent and known hosts."""
    options: dict[str, Any] = {
        "encryption_algs": _CIPHERS,
        "compression_algs": ["none"],
        "connect_timeout": settings.conn_timeout,
        "keepalive_interval": 10,
        "keepalive_count_max": 3,
        "gss_host": None,
        "x509_trusted_certs": None,
        "agent_forwarding": False,
    }
    options |= {key: getattr(settings, key) for key in ("port", "username") if getattr(settings, key)}
    # As in the SSH provider, the password also opens a key that has no passphrase of its own.
    secret = settings.passphrase or settings.password
    passphrase = secret.get_secret_value() if secret else None
    if settings.password:
        options["password"] = settings.password.get_secret_value()
        if not (settings.key_file or settings.private_key):  # else an agent's keys could use up the tries
            options["preferred_auth"] = "password,keyboard-interactive,publickey"
    extra = "private_key"
    try:
        if settings.private_key:
            text = settings.private_key.get_secret_value()
            options["client_keys"] = [asyncssh.import_private_key(text, passphrase)]
        elif settings.key_file:
            extra = f"key_file {settings.key_file}"
            options["client_keys"] = asyncssh.load_keypairs(os.path.expanduser(settings.key_file), passphrase)
        elif not settings.look_for_keys:
            options["client_keys"] = None
        if settings.host_key:
            extra = "host_key"
            options["known_hosts"] = ([_host_key(settings.host_key)], [], [])
        elif settings.no_host_key_check:
            log.warning("%s: no_host_key_check is set, so the host is not verified", settings.name)
            options["known_hosts"] = None
        elif settings.known_hosts:
            extra = f"known_hosts {settings.known_hosts}"
            options["known_hosts"] = asyncssh.read_known_hosts(os.path.expanduser(settings.known_hosts))
        if not options.keys() >= {"known_hosts", "client_keys"}:
            extra = "~/.ssh/config"
            options = _from_config(settings.host, options) | options
    except (OSError, ValueError) as error:
        raise InputError(
            f"{settings.name}: cannot read {extra}: {getattr(error, 'strerror', None) or error}",
            "correct it; a file must exist on every worker and triggerer, and an encrypted "
            "key needs private_key_passphrase",
        ) from None
    if settings.key_file or settings.private_key:
        options["agent_path"] = None  # an agent's many keys could use up the server's tries first
    return options


def _untrusted(settings: SSHSettings, key: asyncssh.SSHKey | None) -> InputError:
    shown = f" ({key.get_fingerprint()})" if key else ""
    text = " ".join(key.export_public_key().decode().split()[:2]) if key else "its public key"
    return InputError(
        f"the host key of {settings.name}{shown} is unknown or has changed",
        "compare it with `ssh-keygen -lf /etc/ssh/ssh_host_*_key.pub` on the device. If it matches, log in "
        f"once with ssh to add it to known_hosts, or set the host_key extra to: {text}",
    )


def _refused(settings: SSHSettings) -> InputError:
    return InputError(
        f"{settings.name} refused the login of {settings.username or 'the current user'}",
        "check the user name, and the password or key_file; the key must be in its authorized_keys",
    )


async def connect(settings: SSHSettings, stack: AsyncExitStack) -> asyncssh.SSHClientConnection:
    """Connect, through any jump hosts. Closing the stack closes them all."""
    options = await asyncio.to_thread(_options, settings)  # decrypting a key takes a while
    if jump := settings.jump_host():
        options["tunnel"] = await connect(jump, stack)
    client = _Client(options.get("tunnel"))
    try:
        connection = await asyncssh.connect(settings.host, client_factory=lambda: client, **options)
    except asyncssh.HostKeyNotVerifiable:
        raise _untrusted(settings, client.offered) from None
    except asyncssh.PermissionDenied:
        raise _refused(settings) from None
    except asyncssh.KeyExchangeFailed as error:
        if "host key" in error.reason:
            raise _untrusted(settings, None) from None
        raise InputError(f"{settings.name}: {error.reason}", "upgrade the device's SSH server") from None
    except TimeoutError as error:
        raise LinkError(f"no answer in {settings.conn_timeout:g} s") from error
    except (asyncssh.DisconnectError, ConnectionResetError, BrokenPipeError) as error:
        if "authentication failures" in str(error):
            raise _refused(settings) from None
        raise LinkError(f"it hung up ({error})", answered=True) from error
    except asyncssh.ChannelOpenError as error:
        if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
            cause = f"the jump host of {settings.name} does not forward connections"
            raise InputError(cause, "set AllowTcpForwarding in its sshd_config") from None
        raise LinkError(f"its jump host says: {error.reason}") from error
    except (OSError, asyncssh.Error) as error:
        raise LinkError(str(error)) from error
    except ValueError as error:
        raise InputError(f"{settings.name}: {error}", "correct the SSH config or key that it names") from None
    stack.callback(connection.abort)
    return connection
