"""The JSON that passes between the controller and the agent.

Python 3.8 has no ``NotRequired``, so a type with optional keys inherits its required ones.
"""

from __future__ import annotations

from typing import Any, Dict, Literal, TypedDict

ProblemKind = Literal["input", "failed", "crashed", "timeout", "disk", "offline"]


class Settings(TypedDict, total=False):
    """From the device's connection. A Device Farm phone has none."""

    work_dir: str
    cache_gb: float
    lease_s: float
    unattended_s: float  # for a command's job: it ends once no controller has been connected for this long
    trtexec_path: str | None
    benchmark_model_path: str | None
    adb_serial: str | None
    adb_path: str
    adb_libraries: list[str]


class Probe(TypedDict, total=False):
    """The fields of a ``RuntimeInfo``."""

    version: str
    problem: str
    details: dict[str, Any]


class PartSpec(TypedDict):
    name: str
    sha256: str
    size_bytes: int


class BlobSpec(TypedDict):
    sha256: str
    parts: list[PartSpec]


class ItemSpec(TypedDict):
    name: str
    runner: str
    args: object  # of the type that its runner takes


class JobSpec(TypedDict):
    """A ``jobs.Job``, to which the server adds the settings."""

    id: str
    items: list[ItemSpec]
    files: list[BlobSpec]
    timeout_s: float
    lock_timeout_s: float
    expires_s: float | None
    settings: Settings


class PhonePlan(TypedDict):
    """A job as it travels in a Device Farm test package."""

    items: list[ItemSpec]
    libraries: list[str]
    time_limit_s: float


class ProblemSpec(TypedDict):
    kind: ProblemKind
    cause: str
    remedy: str


class ItemResult(TypedDict, total=False):
    """Either what the runner returned, or why it failed."""

    value: object
    problem: ProblemSpec


class _Subject(TypedDict):
    runtime: str
    model: str  # files are named by ``Blob.ref``, until ``Task.resolve`` makes paths of them
    inputs: str


class Subject(_Subject, total=False):
    """A model with its inputs. Each driver extends this type with the keys of its ``Setup.args``."""

    custom_ops: list[str]
    accelerated: bool  # the layers must then show that the accelerator took some of the model
    watch: bool  # false: record no GPU telemetry
    python: str  # another interpreter than the agent's
    cpus: list[int]  # to pin its processes to
    min_runs: int  # in a process, and to warm up, for a model whose runs take seconds
    warm_up_runs: int


class PhaseTimes(Dict[str, float]):
    """What a driver's run may return: the milliseconds of each of its phases, by name."""


class Invoked(TypedDict, total=False):
    """The value of a driver's ``invoke``."""

    warnings: list[str]
    raw_outputs: list[str]  # from a phone: one file for each batch
    parts: list[str]  # for data in chunks: one file of batches for each
    reduced: bool
    install: str  # changes when the runtime is installed anew, even in the same version


class _MeasureArgs(TypedDict):
    subjects: list[Subject]  # one; or the baseline and then the candidate; or the points of a sweep
    runs: int | None
    processes: int | None
    layers: bool
    threshold: float
    alpha: float
    budget_s: float | None
    settle_s: float
    sweep: bool  # a subject that fails is left out, and the others go on
    unlike: bool  # the subjects differ in their runtime or its settings
    min_runs: int  # over all the processes of a subject
    energy: bool
    duration_s: float  # of a sustained run of the last subject; 0 is none
    rate_hz: float | None


class MeasureArgs(_MeasureArgs, total=False):
    usual_ms: tuple[float, float]  # with a median in this range, the layers are known already
    brief: bool  # whether a process may also end early, once its median is in that range


class Pace(TypedDict, total=False):
    """How long a process is timed: for exactly ``runs``, or else for about ``seconds``."""

    runs: int
    seconds: float


class Summary(TypedDict):
    """In milliseconds, from a program that prints no single timings."""

    count: int
    median: float | None
    mean: float
    min: float


class _Process(TypedDict):
    blocks: list[list[float]]  # of timed runs, in milliseconds
    load_ms: float | None
    first_ms: float | None
    peak_memory_mb: float | None


class Process(_Process, total=False):
    """What one fresh process measured. A driver may extend this type."""

    summary: Summary  # in place of blocks
    phases: dict[str, list[list[float]]]  # by name, in the shape of blocks
    model_memory_mb: float


class Energy(TypedDict, total=False):
    """A model that ran flat out beside a sensor. NVIDIA's tools leave ``telemetry`` in place of ``watts``."""

    sensor: str
    run_ms: float
    watts: float
    package_only: bool  # the sensor covers the CPU's package, and not the whole board
    telemetry: Telemetry


class _MeasuredSubject(TypedDict):
    processes: list[Process]
    layers: Any  # what the driver's ``layers`` returned, or None


class MeasuredSubject(_MeasuredSubject, total=False):
    warnings: list[str]
    energy: Energy
    layers_skipped: bool  # its median was within ``usual_ms``
    problem: ProblemSpec  # of a sweep's point, which then has no processes


class DeviceState(TypedDict, total=False):
    load: float
    governor: str | None
    frequency_mhz: float | None
    temperature_c: float | None
    throttling: list[str] | None
    busy_percent: float | None
    thermal_status: int | None  # of a phone, from 0 (none) to 6 (shutdown). Android throttles from 1.
    battery_temperature_c: float | None
    battery_percent: int | None
    plugged_in: bool | None


class States(TypedDict):
    before: DeviceState
    after: DeviceState


# Raw text by the name of the tool that printed it, and a Jetson's range of clocks.
Telemetry = TypedDict(
    "Telemetry",
    {
        "tegrastats": str,
        "nvidia-smi": str,
        "nvpmodel": "str | None",
        "gpu_clock_range_hz": "list[int] | None",
    },
    total=False,
)


class Window(TypedDict, total=False):
    end_s: float
    runs: int
    median_ms: float
    deadline_misses: int
    memory_mb: float | None
    state: DeviceState


class SustainedRun(TypedDict, total=False):
    windows: list[Window]
    frames: int  # these three need a rate
    deadline_misses: int
    worst_response_ms: float
    telemetry: Telemetry  # of a GPU, sampled evenly from start to end


class _Measurement(TypedDict):
    subjects: list[MeasuredSubject]
    interleaved: bool
    alpha: float  # as it was asked for
    state: States
    telemetry: Telemetry
    warnings: list[str]


class Measurement(_Measurement, total=False):
    """Process ``i`` of each subject was measured beside that of the others, and so was block ``j``."""

    sustained: SustainedRun
    error_share: float  # see pairing.error_share
    # Where each subject had a device of its own: how far two may differ, as a fraction.
    between_devices: float
