"""The TensorRT installs of a device, and whether an engine fits one."""

from __future__ import annotations

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact, DeviceInfo, Value

Version = tuple[int, ...]
OLDEST: Version = (8, 2)
CURRENT_PARSER: Version = (10,)  # earlier ones misread some of what opsets 15 and 18 added


class Target(Value):
    """All that an engine is tied to. Every Orin's GPU is named "Orin", so the board counts too."""

    version: str
    gpu: str | None = None
    compute_capability: str | None = None
    machine: str | None = None
    board: str | None = None

    @property
    def release(self) -> Version:
        return tuple(map(int, self.version.split(".")))

    def __str__(self) -> str:
        capability = self.compute_capability and f"compute capability {self.compute_capability}"
        about = ", ".join(filter(None, [capability, self.board, self.machine]))
        return f"TensorRT {self.version} on {self.gpu or 'an unknown GPU'}" + (f" ({about})" if about else "")


class Install(Value):
    path: str
    target: Target

    @property
    def version(self) -> Version:
        return self.target.release


def installs_of(device: DeviceInfo) -> list[Install]:
    """The device's installs, the default first."""
    info = device.runtimes.get("tensorrt")
    return [
        Install(
            path=found["path"],
            target=Target(
                version=found["version"],
                gpu=found["gpu"].get("name"),
                compute_capability=found["gpu"].get("compute_capability"),
                machine=device.hardware.get("machine"),
                board=device.hardware.get("board"),
            ),
        )
        for found in (info.details.get("installs", []) if info else [])
    ]


def target_of(artifact: Artifact) -> Target | None:
    """What the engine was built for; None for a file that was built elsewhere."""
    known = artifact.details.get("built_for")
    return Target.model_validate(known) if known else None


def choose(device: DeviceInfo, wanted: str | None, engine: Artifact | None = None) -> Install:
    """The first install whose version starts with ``wanted``, and that the engine fits."""
    installs = installs_of(device)
    # A package's version has a fourth number, the build, which older banners do not show.
    parts = wanted.split(".")[:3] if wanted else []
    matching = [install for install in installs if install.target.version.split(".")[: len(parts)] == parts]
    if not matching:
        there = ", ".join(f"{install.target.version} at {install.path}" for install in installs)
        raise InputError(
            f"{device.name} has no TensorRT {wanted}; it has {there}",
            "set tensorrt_version to one of these, or add the install to the connection's trtexec_path",
        )
    if engine and (built := target_of(engine)):
        fitting = [install for install in matching if install.target == built]
        if not fitting:
            raise InputError(
                f"the engine of {engine.model} was built for {built}, and does not fit {device.name}: "
                + " or ".join(str(install.target) for install in matching),
                f"build it there: edgebench compile tensorrt {engine.parents[0]} --device {device.name}",
            )
        matching = fitting
    if matching[0].version < OLDEST:
        raise InputError(
            f"{device.name} has TensorRT {matching[0].target.version}; the oldest that works is 8.2",
            "upgrade TensorRT; on a Jetson, to JetPack 4.6.1 or later",
        )
    return matching[0]
