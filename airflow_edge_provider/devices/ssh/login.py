"""Open an SSH connection, and say why not: a refused login is bad input, a silent host is not."""

from __future__ import annotations

import asyncio
import logging
from contextlib import AsyncExitStack

from airflow_edge_provider.devices.channel import LinkError
from airflow_edge_provider.devices.ssh.options import asyncssh, login_options
from airflow_edge_provider.devices.ssh.settings import SSHSettings
from airflow_edge_provider.errors import InputError

SSHError = asyncssh.Error

_MAX_JUMPS = 10

logging.getLogger("asyncssh").setLevel(logging.WARNING)  # else a dozen lines per connection


class _Client(asyncssh.SSHClient):
    """Notes the key of a host that is not trusted, and closes the jump host's connection after its own."""

    def __init__(self, tunnel: asyncssh.SSHClientConnection | None, password: str) -> None:
        self.offered: asyncssh.SSHKey | None = None
        self._tunnel = tunnel
        self._trimmed = password.strip() if password != password.strip() else None

    def password_auth_requested(self) -> str | None:
        """If the password is refused, try it without spaces around it, as the SSH provider sends it."""
        password, self._trimmed = self._trimmed, None
        return password

    def connection_lost(self, exc: Exception | None) -> None:
        if self._tunnel:
            self._tunnel.close()

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.offered = key
        return False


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
        "check the user name, and the password or key_file; the key must be in its authorized_keys, "
        "and an encrypted one needs private_key_passphrase or an agent that holds it",
    )


def _explained(error: Exception, settings: SSHSettings, client: _Client) -> Exception:
    """A failed login, as a ``LinkError`` where another try may succeed."""
    match error:
        case asyncssh.HostKeyNotVerifiable():
            return _untrusted(settings, client.offered)
        case asyncssh.PermissionDenied():
            return _refused(settings)
        case asyncssh.KeyExchangeFailed() if "host key" in error.reason:
            return _untrusted(settings, None)
        case asyncssh.KeyExchangeFailed():
            remedy = "check the extras ciphers and disabled_algorithms, or upgrade the device's SSH server"
            return InputError(f"{settings.name}: {error.reason}", remedy)
        case TimeoutError():
            return LinkError(f"no answer in {settings.conn_timeout:g} s")
        case asyncssh.DisconnectError() | ConnectionResetError() | BrokenPipeError():
            if "authentication failures" in str(error):
                return _refused(settings)
            return LinkError(f"it hung up ({error})", answered=True)
        case asyncssh.ChannelOpenError(code=asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED):
            cause = f"the jump host of {settings.name} does not forward connections"
            return InputError(cause, "set AllowTcpForwarding in its sshd_config")
        case asyncssh.ChannelOpenError():
            return LinkError(f"its jump host says: {error.reason}")
        case OSError() | asyncssh.Error():
            return LinkError(str(error))
    return InputError(f"{settings.name}: {error}", "correct the extra, SSH config or key that it names")


async def connect(
    settings: SSHSettings, stack: AsyncExitStack, leads_to: tuple[str, ...] = ()
) -> asyncssh.SSHClientConnection:
    """Connect, through any jump hosts. Closing the stack closes them all."""
    if len(leads_to) > _MAX_JUMPS:
        raise InputError(
            f"the jump hosts of {leads_to[0]} form a loop through {settings.name}",
            "in ~/.ssh/config, give the jump host itself `ProxyJump none`",
        )
    options, jump = await asyncio.to_thread(login_options, settings)  # decrypting a key takes a while
    # Never left to asyncssh, which would follow the config's ProxyJump without our checks of host keys.
    options["tunnel"] = jump and await connect(jump, stack, (*leads_to, settings.name))
    client = _Client(options["tunnel"], options.get("password", ""))
    try:
        connection = await asyncssh.connect(settings.host, client_factory=lambda: client, **options)
    except (OSError, ValueError, asyncssh.Error) as error:
        raise _explained(error, settings, client) from None
    stack.callback(connection.abort)
    return connection
