"""A device's settings and the user's SSH config, as asyncssh's options."""

from __future__ import annotations

import base64
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow_edge_provider.devices.ssh.settings import AlgorithmKind, SSHSettings
from airflow_edge_provider.errors import InputError

with warnings.catch_warnings():
    # It imports ciphers that cryptography has deprecated. We use none, and users can do nothing about it.
    warnings.simplefilter("ignore")
    import asyncssh
    from asyncssh.config import SSHConfig
    from asyncssh.public_key import get_certificate_algs, get_public_key_algs

log = logging.getLogger(__name__)

Options = dict[str, Any]  # keyword arguments of asyncssh.connect

# AES-GCM first: asyncssh's ChaCha20, the usual choice, is several times slower.
_CIPHERS = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com,aes128-ctr"
_ALGORITHM_OPTIONS: dict[AlgorithmKind, str] = {
    "ciphers": "encryption_algs",
    "macs": "mac_algs",
    "kex": "kex_algs",
    "pubkeys": "signature_algs",
    "compression": "compression_algs",
}


def login_options(settings: SSHSettings) -> tuple[Options, SSHSettings | None]:
    """The options, and the jump host. What the settings leave out comes from the user's SSH config."""
    options: Options = {
        "encryption_algs": settings.ciphers or _CIPHERS,
        "compression_algs": ["zlib@openssh.com", "zlib", "none"] if settings.compress else ["none"],
        "connect_timeout": settings.conn_timeout,
        "keepalive_interval": 10,
        "keepalive_count_max": 3,
        "gss_host": None,
        "x509_trusted_certs": None,
        "agent_forwarding": False,
    }
    options |= {key: getattr(settings, key) for key in ("port", "username") if getattr(settings, key)}
    with _reading(settings, "the ciphers extra or ~/.ssh/config", "correct it"):
        resolved = asyncssh.SSHClientConnectionOptions(
            config=(), host=settings.host, client_keys=None, **options
        )
        if resolved.config.has_match_final():
            resolved.update(host=settings.host, reload=True, final=True)
    config = resolved.config
    options |= _without_disabled(settings, resolved) | _login(settings, config) | _trust(settings, config)
    hops = config.get("ProxyJump")
    return options, settings.jump_host() or (settings.last_hop(str(hops)) if hops else None)


@contextmanager
def _reading(settings: SSHSettings, what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(
            f"{settings.name}: cannot read {what}: {getattr(error, 'strerror', None) or error}",
            remedy
            or "correct it; a file must exist on every worker and triggerer, and an encrypted "
            "key needs private_key_passphrase",
        ) from None


def _existing(config: SSHConfig, *keywords: str) -> list[str]:
    """The config's files, as ssh takes them. Left to itself, asyncssh fails on a missing one."""
    lists: list[Any] = [config.get(keyword, []) for keyword in keywords]
    return list(filter(os.path.isfile, (os.path.expanduser(path) for paths in lists for path in paths)))


def _without_disabled(settings: SSHSettings, resolved: asyncssh.SSHClientConnectionOptions) -> Options:
    options: Options = {}
    for kind, disabled in settings.disabled_algorithms.items():
        if kind == "keys":
            # Subtracted by asyncssh, whose own list depends on the keys that are known for the host.
            known = {name.decode() for name in [*get_public_key_algs(), *get_certificate_algs()]}
            if names := sorted(known.intersection(disabled)):
                options["server_host_key_algs"] = f"-{','.join(names)}"
        else:
            option = _ALGORITHM_OPTIONS[kind]
            options[option] = [
                name for name in map(bytes.decode, getattr(resolved, option)) if name not in disabled
            ]
            if not options[option]:
                cause = f"{settings.name}: disabled_algorithms leaves no {kind} to offer"
                raise InputError(cause, "disable fewer of them")
    return options


def _login(settings: SSHSettings, config: SSHConfig) -> Options:
    options: Options = {}
    # One that was read from a file often ends in a newline, which nobody can have typed.
    password = settings.password.get_secret_value().strip("\r\n") if settings.password else None
    if password:
        options["password"] = password
        if not (settings.key_file or settings.private_key):  # else an agent's keys could use up the tries
            options["preferred_auth"] = "password,keyboard-interactive,publickey"
    # As in the SSH provider, the password also opens a key that has no passphrase of its own.
    passphrase = settings.passphrase.get_secret_value() if settings.passphrase else password
    # With a key there is no agent, whose many keys could use up the server's tries first.
    if settings.private_key:
        with _reading(settings, "private_key"):
            key = asyncssh.import_private_key(settings.private_key.get_secret_value(), passphrase)
        return options | {"client_keys": [key], "agent_path": None}
    if settings.key_file:
        path = os.path.expanduser(settings.key_file)
        with _reading(settings, f"key_file {settings.key_file}"):
            has_agent = config.get("IdentityAgent", os.environ.get("SSH_AUTH_SOCK"))
            try:
                return options | {"client_keys": asyncssh.load_keypairs(path, passphrase), "agent_path": None}
            except ValueError:
                encrypted = not asyncssh.load_keypairs(path, ignore_encrypted=True)
                if settings.passphrase or not encrypted or not (has_agent or password):
                    raise
        # The agent may hold the key that we cannot open. Its public half picks it out from the others.
        public = [f"{path}.pub"] if os.path.isfile(f"{path}.pub") else None
        return options | {"client_keys": [path], "ignore_encrypted": True, "agent_identities": public}
    if not settings.look_for_keys:
        return options | {"client_keys": None}
    if config.get("IdentityFile"):
        options |= {"client_keys": _existing(config, "IdentityFile"), "ignore_encrypted": True}
    return options


def _trust(settings: SSHSettings, config: SSHConfig) -> Options:
    if settings.host_key:
        with _reading(settings, "host_key", "give the device's public key, such as ssh-ed25519 AAAA..."):
            return {"known_hosts": ([_host_key(settings.host_key)], [], [])}
    # In the SSH provider, each of these accepts any key.
    unchecked = {
        "no_host_key_check is set": settings.no_host_key_check,
        "allow_host_key_change is set": settings.allow_host_key_change,
        "known_hosts is none": (settings.known_hosts or "").lower() == "none",
    }
    if reason := next(filter(unchecked.get, unchecked), None):
        log.warning("%s: %s, so the host is not verified", settings.name, reason)
        return {"known_hosts": None}
    if settings.known_hosts:
        with _reading(settings, f"known_hosts {settings.known_hosts}"):
            return {"known_hosts": asyncssh.read_known_hosts(os.path.expanduser(settings.known_hosts))}
    if config.get("UserKnownHostsFile") is not None:  # asyncssh would trust any host where this is "none"
        return {
            "known_hosts": _existing(config, "UserKnownHostsFile", "GlobalKnownHostsFile") or ([], [], [])
        }
    return {}


def _host_key(text: str) -> asyncssh.SSHKey:
    """The type is read from the key itself: the SSH provider also takes none, or ``ssh-ecdsa``."""
    # In a URL a space may have become "+".
    fields = re.sub(r"^((?:ssh|ecdsa)-[\w-]+)\+", r"\1 ", text.strip()).split()
    encoded = "".join(fields[1:2] or fields)
    key = base64.b64decode(encoded)
    key_type = key[4 : 4 + int.from_bytes(key[:4])]
    return asyncssh.import_public_key(b"%s %s" % (key_type, encoded.encode()))
