"""An Airflow ``ssh`` connection as a device."""

from __future__ import annotations

from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from airflow.providers.ssh.hooks.ssh import SSHHookAsync

from airflow_edge_provider.devices.blocking import BlockingDevice
from airflow_edge_provider.devices.ssh.device import SSHDevice
from airflow_edge_provider.devices.ssh.login import connect
from airflow_edge_provider.devices.ssh.settings import SSHSettings
from airflow_edge_provider.errors import EdgebenchError
from airflow_edge_provider.hooks.connections import get_connection, with_connections
from airflow_edge_provider.runtimes import catalog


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
            return device.describe(*catalog.RUNTIMES).to_dict()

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
        return SSHDevice(SSHSettings.from_connection(self.ssh_conn_id, get_connection))

    async def _async_settings(self) -> SSHSettings:
        return await with_connections(partial(SSHSettings.from_connection, self.ssh_conn_id))

    async def _get_conn(self) -> Any:
        return await connect(await self._async_settings(), AsyncExitStack())
