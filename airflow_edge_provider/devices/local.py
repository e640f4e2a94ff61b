"""The worker itself as a device: the same agent and protocol, over pipes."""

from __future__ import annotations

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

from airflow_edge_provider.devices.address import KINDS
from airflow_edge_provider.devices.agent import DEFAULT_WORK_DIR, AgentDevice, AgentSettings
from airflow_edge_provider.devices.base import LOCAL, Connections
from airflow_edge_provider.devices.channel import PYTHON_ARGUMENTS, Channel
from airflow_edge_provider.validation import validated


def local_work_dir() -> Path:
    """An environment variable, not an Airflow option: commands and tasks must agree on the one lock."""
    return Path(os.environ.get("EDGEBENCH_WORK_DIR") or DEFAULT_WORK_DIR).expanduser().absolute()


class LocalDevice(AgentDevice):
    kind = KINDS[LOCAL]

    def __init__(self, name: str = LOCAL, **extras: object) -> None:
        usual = {"python": sys.executable, "work_dir": str(local_work_dir()), "reconnect_s": 2}
        super().__init__(name, validated(AgentSettings, usual | extras, f"device {name}", "correct its URL"))

    async def _open(self) -> Channel:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(self.settings.python, *PYTHON_ARGUMENTS),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,  # Ctrl-C must leave it alive, to cancel the job
        )

        async def close() -> None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

        return Channel(self.name, process, close)


def open_local(address: str, connections: Connections) -> LocalDevice:
    return LocalDevice()
