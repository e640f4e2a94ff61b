"""Kinds of device that the product does not know. Each device is a folder with an agent of its own."""

import asyncio
import sys
from pathlib import Path

from pydantic import BaseModel, Field

from airflow_edge_provider.devices.agent import AgentDevice, AgentSettings
from airflow_edge_provider.devices.base import DeviceKind
from airflow_edge_provider.devices.channel import PYTHON_ARGUMENTS, Channel


class Rented(BaseModel):
    rented: str = Field(description="The toy's name.")
    cupboard: str = Field(description="The folder that holds the toys.")


TOYS = {
    "toy": DeviceKind("toy", "Toy", f"{__name__}:open_toy", scheme="toy://"),
    "rented": DeviceKind(
        "rented", "Rented toy", f"{__name__}:open_rented", settings=Rented, billed=True, many_cells=True
    ),
}


class ToyDevice(AgentDevice):
    poll_interval_s = 0.1

    def __init__(self, folder):
        super().__init__(folder.name, AgentSettings(python=sys.executable, work_dir=str(folder)))

    async def _open(self):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            self.settings.python, *PYTHON_ARGUMENTS, stdin=pipe, stdout=pipe, stderr=pipe
        )

        async def close():
            process.stdin.close()
            await process.wait()

        return Channel(self.name, process, close)


def open_toy(url, connections):
    return ToyDevice(Path(url.removeprefix("toy://")))


def open_rented(settings, connections):
    return ToyDevice(Path(settings.cupboard, settings.rented))
