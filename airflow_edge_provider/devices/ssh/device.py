"""A device behind an SSH server. One connection, one command, no SFTP."""

from __future__ import annotations

import asyncio
import re
from contextlib import AsyncExitStack

from airflow_edge_provider.devices.address import KINDS
from airflow_edge_provider.devices.agent import AgentDevice
from airflow_edge_provider.devices.base import SCHEME, Connections
from airflow_edge_provider.devices.channel import PYTHON_ARGUMENTS, Channel, LinkError
from airflow_edge_provider.devices.ssh.login import SSHError, connect
from airflow_edge_provider.devices.ssh.settings import SSHSettings
from airflow_edge_provider.errors import InputError

_LOGIN_S = 60


def shell_word(text: str) -> str:
    """Quote for sh, csh and fish alike. A leading ``~/`` still means the home folder."""
    if re.search(r"[\x00-\x1f]", text):
        raise InputError(f"the python extra {text!r} holds a control character", "give a plain path")
    home, rest = ("~/", text[2:]) if text.startswith("~/") else ("", text)
    # The three disagree about these characters inside quotes, and agree about a backslash outside.
    return home + "'" + re.sub(r"(['\\!])", r"'\\\1'", rest) + "'"


class SSHDevice(AgentDevice):
    kind = KINDS["ssh"]  # also for the hook, which does not go through open_device

    def __init__(self, settings: SSHSettings) -> None:
        super().__init__(settings.name, settings.agent)
        self._login = settings

    async def _open(self) -> Channel:
        command = " ".join(map(shell_word, (self.settings.python, *PYTHON_ARGUMENTS)))
        async with AsyncExitStack() as stack:
            connection = await connect(self._login, stack)
            try:
                async with asyncio.timeout(_LOGIN_S):
                    process = await connection.create_process(command, encoding=None, request_pty=False)
            except (SSHError, OSError) as error:
                raise LinkError(f"it opened no session ({error})", answered=True) from error
            return Channel(self.name, process, stack.pop_all().aclose, (SSHError,))


def open_ssh(address: str, connections: Connections) -> SSHDevice:
    if not address.startswith(SCHEME):
        return SSHDevice(SSHSettings.from_connection(address, connections))
    settings = SSHSettings.from_url(address)
    device = SSHDevice(settings)
    device.secret_in_address = settings.has_secret
    return device
