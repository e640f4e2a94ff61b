"""An Airflow ``ssh`` connection as a device."""

from __future__ import annotations

from contextlib import AsyncExitStack
from typing import Any

from airflow.providers.ssh.hooks.ssh import SSHHookAsync

from airflow_edge_provider.devices.blocking import BlockingDevice
from airflow_edge_provider.devices.ssh.device import SSHDevice
from airflow_edge_provider.devices.ssh.login import connect
from airflow_edge_provider.devices.ssh.settings import SSHSettings
from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.hooks.connections import aget_connection, get_connection
from airflow_edge_provider.runtimes import FORMATS, runtime_for

_CONN_TYPE = "ssh"


def _next_hop(chain: list[Any]) -> str | None:
    """The id of the last connection's jump host, if it has one."""
    conn_id = chain[-1].extra_dejson.get("jump_conn_id")
    if conn_id in [connection.conn_id for connection in chain]:
        raise InputError(f"the jump_conn_id extras of {chain[0].conn_id!r} form a loop", "remove one of them")
    return conn_id


def _settings(chain: list[Any]) -> SSHSettings:
    connection, *jumps = chain
    if connection.conn_type not in (_CONN_TYPE, "sftp", None, ""):
        cause = f"connection {connection.conn_id!r} is of the type {connection.conn_type!r}"
        raise InputError(cause, "a device is a connection of the type ssh")
    return SSHSettings.of(
        connection.conn_id,
        connection.extra_dejson,
        host=connection.host,
        port=connection.port,
        username=connection.login,
        password=connection.password,
        jump=_settings(jumps) if jumps else None,
    )


class SSHDeviceHook(SSHHookAsync):
    """A device behind an ordinary ``ssh`` connection.

    The SSH provider's ``run_command`` and ``get_conn`` work too, and log in the same way as the operators.

    :param ssh_conn_id: The connection. ``docs/devices.md`` lists its extras.
    """

    def __init__(self, ssh_conn_id: str) -> None:
        super().__init__(ssh_conn_id=ssh_conn_id)

    def describe(self) -> dict[str, Any]:
        """The device's hardware, OS and runtimes, as in a record's ``device``."""
        with BlockingDevice(self._device()) as device:
            return device.describe(*(runtime_for(each).name for each in FORMATS)).to_dict()

    def test_connection(self) -> tuple[bool, str]:
        try:
            with BlockingDevice(self._device()) as device:
                return True, f"Reached {device.describe().os}"
        except EdgebenchError as error:
            return False, str(error)

    async def run_command(self, command: str, timeout: float | None = None) -> tuple[int, str, str]:
        """The exit code, standard output and standard error. ``timeout`` defaults to ``cmd_timeout``."""
        if timeout is None:
            timeout = (await self._async_settings()).cmd_timeout or None
        return await super().run_command(command, timeout)

    def _device(self) -> SSHDevice:
        chain = [get_connection(self.ssh_conn_id, _CONN_TYPE)]
        while conn_id := _next_hop(chain):
            chain.append(get_connection(conn_id, _CONN_TYPE))
        return SSHDevice(_settings(chain))

    async def _async_settings(self) -> SSHSettings:
        chain = [await aget_connection(self.ssh_conn_id, _CONN_TYPE)]
        while conn_id := _next_hop(chain):
            chain.append(await aget_connection(conn_id, _CONN_TYPE))
        return _settings(chain)

    async def _get_conn(self) -> Any:
        return await connect(await self._async_settings(), AsyncExitStack())


def ssh_device(conn_id: str) -> SSHDevice:
    return SSHDeviceHook(conn_id)._device()


async def open_ssh_device(conn_id: str) -> SSHDevice:
    return SSHDevice(await SSHDeviceHook(conn_id)._async_settings())
