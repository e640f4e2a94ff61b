"""The records of running models: profiles, invocations, comparisons, sweeps, bisections and failures."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, TypedDict

from airflow_edge_provider.agent import protocol
from airflow_edge_provider.errors import FailureStatus
from airflow_edge_provider.records.base import (
    AS_WRITTEN,
    Accuracy,
    Finding,
    Record,
    Shapes,
    TensorSpec,
    Value,
    Verdict,
)


class Latency(Value):
    median: float
    mean: float
    min: float
    p90: float | None  # needs 100 runs
    p99: float | None  # needs 1,000 runs
    ci95: tuple[float, float] | None  # of the median, across processes; needs two


class Generation(Value):
    """A language model's speed, as medians. Prefill ends with the first new token; decode makes the rest."""

    prompt_tokens: int
    new_tokens: int
    time_to_first_token_ms: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


class Layer(Value):
    name: str
    op_type: str | None
    compute_unit: str | None
    ms: float | None


class LayerChange(Value):
    """A layer, or an operator type where names do not match, and what it adds to the latency."""

    name: str
    op_type: str | None
    baseline_ms: float | None  # None for a new layer
    candidate_ms: float | None  # None for a removed one
    change_ms: float


class PhaseContrast(Value):
    """One phase of a run, such as a language model's decoding, against the baseline's."""

    ratio: float
    ci95: tuple[float, float] | None
    verdict: Verdict
    p_slower: float | None
    baseline_ms: float
    candidate_ms: float


class TailContrast(Value):
    """How often each model's runs took over ``factor`` times the usual, side by side."""

    factor: float
    baseline_share: float
    candidate_share: float
    p_slower: float
    verdict: Literal["slower", "inconclusive"] | None  # None where nothing points to a slower tail


class Contrast(Value):
    """A candidate against a baseline, measured side by side."""

    ratio: float
    ci95: tuple[float, float] | None
    verdict: Verdict
    threshold: float
    processes: int
    p_slower: float | None = None  # one-sided, against "no slower"
    identical: bool = False  # the same file, so it was measured once
    interleaved: bool = True  # false where whole processes took turns
    baseline_id: str
    baseline_profile_id: str
    baseline_ms: float
    candidate_ms: float
    layer_changes: list[LayerChange] = []
    phases: dict[str, PhaseContrast] = {}  # ``verdict`` and ``p_slower`` cover these too
    tail: TailContrast | None = None
    # Where the two sides have other formats or settings: which, and their outputs against each other.
    differences: list[str] = []
    accuracy: Accuracy | None = None


class RunSettings(TypedDict, total=False):
    """All that shaped a run, as it was really chosen. A runtime may add keys of its own."""

    runtime: str  # only where it is not the first that reads the format
    target: str
    target_options: Mapping[str, object]
    threads: int
    cores: str  # the CPUs that it was pinned to, such as 4-7
    python: str  # only where it is not the device's own
    shapes: Shapes
    custom_ops: dict[str, str]  # by library: its hash
    preprocess: str | Mapping[str, object]  # only for images and text
    scoring: str  # state_reset (LiteRT) or bos (GenAI); scores compare only where it is the same
    # ONNX Runtime
    provider: str
    provider_options: Mapping[str, object]
    float32_as: str | None
    plugin: str  # the package of a provider that is not built in
    plugin_device: str
    # LiteRT
    delegate: str
    signature: str
    # TensorRT
    tensorrt_version: str
    streams: int
    data_transfers: bool
    spin_wait: bool
    cuda_graph: bool
    # GenAI
    prompt_tokens: int
    new_tokens: int
    onnxruntime_version: str


class DeviceState(protocol.DeviceState, total=False):
    """What the device showed of itself when measuring began."""

    after: DeviceState  # when measuring ended
    # Phones
    build: str | None  # Android's fingerprint
    benchmark_model_sha256: str
    # NVIDIA GPUs, during the timed runs
    power_mode: str
    gpu_driver: str | None
    gpu_clock_pinned: bool
    gpu_clock_mhz: float
    gpu_max_clock_mhz: float | None
    gpu_temperature_c: float


class Measured(Record):
    """A record of running an artifact, which is ``parents[0]``."""

    model: str
    format: str
    precision: str
    sha256: str
    verified: bool = True
    is_baseline: bool = False  # run only to compare another model with it
    settings: Annotated[RunSettings, AS_WRITTEN] = {}


class Window(Value):
    """A stretch of a sustained run."""

    end_s: float
    runs: int
    median_ms: float
    deadline_misses: int | None = None  # of the frames that fell due in it
    memory_mb: float | None = None
    temperature_c: float | None = None
    frequency_mhz: float | None = None
    gpu_temperature_c: float | None = None
    gpu_clock_mhz: float | None = None
    throttling: list[str] = []


class Sustained(Value):
    """One process that ran for minutes. A frame's deadline is when the next one is due."""

    duration_s: float
    rate_hz: float | None
    windows: list[Window]
    slowdown: float | None  # the median of the last fifth of the windows over that of the start
    frames: int | None = None  # that fell due
    deadline_misses: int | None = None  # with the frames that were still waiting at the end
    worst_response_ms: float | None = None  # from when a frame was due until it was done
    memory_growth_mb: float | None = None  # after the first fifth
    findings: list[Finding] = []


class Profile(Measured):
    """``files`` holds the raw ``samples``, the full ``layers`` table and the job's ``log``."""

    kind: Literal["profile"] = "profile"
    latency_ms: Latency
    fps: float | None
    samples_per_s: float | None = None  # fps times the samples in the timed batch
    real_time_factor: float | None = None  # the median run's time, over that of the audio in its input
    load_ms: float | None
    first_inference_ms: float | None = None
    generation: Generation | None = None
    peak_memory_mb: float | None
    slowest_layers: list[Layer] | None
    layers_by_compute_unit: dict[str, int] | None
    cpu_fallback_layers: list[str] = []
    runs: int = 0
    processes: int = 0
    device_state: Annotated[DeviceState, AS_WRITTEN] = {}
    comparison: Contrast | None = None
    details: dict[str, Any] = {}  # what only its runtime or device measures
    model_memory_mb: float | None = None  # what loading and running the model added to its process
    energy_mj: float | None = None  # for one inference, of all that the sensor covers
    energy_sensor: str | None = None
    sustained: Sustained | None = None
    layers_profile_id: str | None = None  # where a night needed no layer pass: the profile of the last one


class Interface(Value):
    """What it takes to use a model, beside its file: how inputs are prepared, and what outputs mean."""

    preprocess: str | dict[str, Any] | None = None
    batch_axes: dict[str, int | None] = {}
    model_task: str | None = None
    decode: str | dict[str, Any] | None = None
    classes: list[str] | None = None


class Conditions(Value):
    """How a night ran and scored a model. Later nights run a baseline in the same way."""

    interface: Interface
    data: str | None  # a hash of the samples and labels, however they were prepared; None for random data
    output_axes: dict[str, int | None] = {}  # the axis that counts samples, in the file of outputs


class AgainstBaseline(Value):
    """What an accuracy check showed beside that of another model, on the same data."""

    artifact_id: str  # the baseline's
    score: float | None = None  # the baseline's
    findings: list[Finding] = []


class Reused(Value):
    """The earlier check whose outputs stood for tonight's, since the device repeated a few of them."""

    invocation_id: str
    computed_at: datetime
    samples_run: int  # tonight


class Invocation(Measured):
    kind: Literal["invocation"] = "invocation"
    uri: str
    output_specs: list[TensorSpec]
    accuracy: Accuracy | None = None
    against_baseline: AgainstBaseline | None = None  # in a night or a bisection
    # Only a night's checks have these.
    conditions: Conditions | None = None
    nan_outputs: dict[str, float] = {}  # the share of NaN, in the outputs that have any
    reused: Reused | None = None


class Comparison(Measured, Contrast):
    kind: Literal["comparison"] = "comparison"
    candidate_profile_id: str


class SweepPoint(Value):
    """One combination of settings. It has figures, or else an ``error``."""

    settings: dict[str, Any]  # the run's settings, with the varied ones as they were given
    latency_ms: Latency | None = None
    samples_per_s: float | None = None
    peak_memory_mb: float | None = None
    model_memory_mb: float | None = None
    energy_mj: float | None = None
    energy_sensor: str | None = None
    generation: Generation | None = None
    # Indexes of the points that it cannot be told apart from.
    latency_ties: list[int] = []
    throughput_ties: list[int] = []
    error: str | None = None


class Sweep(Measured):
    """One model under several settings, measured side by side. ``files`` has ``samples`` and ``log``."""

    kind: Literal["sweep"] = "sweep"
    varied: list[str]
    points: list[SweepPoint]
    fastest: int
    highest_throughput: int | None
    processes: int
    interleaved: bool


class Failure(Record):
    kind: Literal["failure"] = "failure"
    status: FailureStatus
    cause: str
    remedy: str
    model: str | None = None


class Version(Value):
    """One of the models that a bisection searched."""

    artifact_id: str
    label: str  # its path, or the date of its night
    sha256: str
    commit: str | None = None


class VersionComparison(Value):
    """A version against the first."""

    index: int  # in ``versions``
    verdict: Literal["good", "bad", "unclear"]
    detail: str
    record_id: str | None = None  # its comparison or invocation
    ratio: float | None = None  # of the latency


class Bisection(Record):
    kind: Literal["bisection"] = "bisection"
    model: str
    find: Literal["slower", "less_accurate"]
    status: Literal["found", "unclear", "not_found"]
    summary: str
    first_bad: str | None  # an artifact's id
    first_bad_sha256: str | None
    last_good: str
    versions: list[Version]  # oldest first
    comparisons: list[VersionComparison]  # in the order that they ran
