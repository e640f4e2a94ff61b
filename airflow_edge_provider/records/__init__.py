"""The typed vocabulary: what steps return, XCom carries and the store keeps.

Stored records must open in every later release. A new field therefore needs a default, and no
field is ever renamed or given another meaning.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypedDict, get_args

from pydantic import BaseModel, ConfigDict, GetPydanticSchema, computed_field

from airflow_edge_provider.agent import protocol
from airflow_edge_provider.errors import FailureStatus, InputError
from airflow_edge_provider.validation import validated

SCHEMA_VERSION = 1

Verdict = Literal["slower", "faster", "same", "inconclusive"]
CellStatus = Literal["ok", "rejected", "failed", "offline", "missing"]
Severity = Literal["error", "warning", "info"]
Shapes = dict[str, list[int]]
# For a field whose type is a TypedDict. Its keys are checked by mypy, and pydantic keeps the mapping
# as it was written: the same order, the same numbers, and the keys of other releases and runtimes.
AS_WRITTEN = GetPydanticSchema(lambda _, handler: handler(dict[str, Any]))

ID_PATTERN = re.compile(r"(?P<kind>[a-z]+)-(?P<day>\d{8})-(?P<time>\d{12})-[0-9a-f]{6}")


def new_id(kind: str, at: datetime | None = None) -> str:
    """An id that names its kind and sorts by time, to the microsecond."""
    return f"{kind}-{(at or datetime.now(UTC)).astimezone(UTC):%Y%m%d-%H%M%S%f}-{secrets.token_hex(3)}"


def is_quantized(precision: str) -> bool:
    """INT8, or weights of fewer bits, such as ``int4``."""
    return precision.startswith("int")


class Value(BaseModel):
    """An immutable part of a record."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="null")

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, which is all that XCom takes: no NaN, no infinity, no dates."""
        return json.loads(self.model_dump_json())


class FilePart(Value):
    name: str
    sha256: str
    size_bytes: int


class Blob(Value):
    """A file, or a file and its companions (external weights), known by content.

    The first part is the main file. With one part, ``sha256`` is that file's own hash.
    """

    sha256: str
    parts: list[FilePart]

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    @property
    def ref(self) -> str:
        """How a job's arguments name the main file; the agent's ``Task.file`` resolves it."""
        return f"{self.sha256}/{self.parts[0].name}"


class TensorSpec(Value):
    """A model input or output. A dimension that is a name or ``None`` is dynamic."""

    name: str
    dtype: str  # numpy's name, "string", or for outputs that are not tensors "sequence" or "map"
    shape: list[int | str | None] | None  # None where even the rank is unknown


class Accuracy(Value):
    """Outputs against a reference. The top-level figures are those of the worst output."""

    max_diff: float | None
    mean_diff: float | None
    cosine: float | None
    relative_error: float | None = None
    top1_agreement: float | None = None
    model_task: str | None = None  # what the outputs were read as
    decode: str | None = None  # a detector's layout
    inferred: str | None = None  # from what the task and the layout were inferred; None where they were given
    agreement: float | None = None  # the task's own, which min_agreement gates
    task_error: float | None = None  # a smooth, squared measure of the same, to rank layers by
    metric: str | None = None  # what the scores are: top1, map, miou, r2, perplexity or the user's function
    reference_score: float | None = None  # real accuracy, from labels or the user's metric
    score: float | None = None
    passed: bool
    verified: bool  # false on random data, and where the reference meets the labels only by chance
    samples: int = 0
    reasons: list[str] = []  # why it did not pass
    warnings: list[str] = []  # how the labels were read, and what the check could not judge
    outputs: dict[str, dict[str, float | None]] = {}


class RuntimeInfo(Value):
    """One runtime on a device. Without a version, ``problem`` says why it cannot be used."""

    version: str | None = None
    problem: str | None = None
    details: dict[str, Any] = {}


class DeviceInfo(Value):
    name: str
    hardware: dict[str, Any] = {}  # machine, cpu, cores, memory_mb, board
    os: str = ""
    python: str | None = None
    runtimes: dict[str, RuntimeInfo] = {}


class Record(Value):
    schema_version: int = SCHEMA_VERSION
    kind: str
    id: str
    project: str
    name: str | None = None
    tags: dict[str, str] = {}
    created_at: datetime
    parents: list[str] = []
    warnings: list[str] = []
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    commit: str | None = None  # of the model that it is about
    check: bool = False  # made to judge a change, so that it is kept apart from the project's history
    device: DeviceInfo | None = None
    files: dict[str, Blob] = {}  # by role; every stored file that the record needs is named here


class Build(TypedDict, total=False):
    """How an artifact was made from ``parents[0]``. Empty for a file that was imported as it is."""

    step: str
    options: dict[str, Any]  # the step's own fields, as JSON


class DataUsed(TypedDict, total=False):
    name: str
    sha256: str  # of the samples as the model got them, and of their labels
    samples: int
    preprocess: str | Mapping[str, object]


class Details(TypedDict, total=False):
    """What is special to an artifact's format, or to the step that made it."""

    yardstick: bool  # imported only as a baseline or a reference, so it is never ``latest``
    batch_axes: dict[str, int | None]  # by tensor: the axis that counts samples
    held_out: list[int]  # calibration samples that were kept for the check
    data: dict[str, DataUsed]  # by option: inputs, calibration or validation
    tokenizer: str  # the Hugging Face model that it was exported from
    # ONNX files
    stated_task: str  # from the file's metadata, as are the class names
    class_names: list[str]
    opset: int | None
    ir_version: int
    nodes: int
    qdq: bool
    optional_inputs: list[dict[str, object]]  # each a TensorSpec
    random_operators: list[str]
    # export and optimize
    source: Mapping[str, str | int | None]
    tolerance: float
    second_sizes: list[Shapes]
    speed: dict[str, float | list[float]]
    tied_to: dict[str, str]  # the only CPU and ONNX Runtime version that the graph runs on
    # quantize
    recipe: Any  # the fields of a Recipe; for TFLite, a name
    gate_version: int  # of the accuracy gate that it passed
    int8_layers: int  # with INT8 or 4-bit weights
    float_layers: list[str]  # for TFLite: those that the search kept in float
    calibration_samples: int
    tried: list[dict[str, object]]
    worst_layers: list[dict[str, str | float]]  # name, and share of the error
    worker_speedup: float | None
    search_s: float
    out_of_time: bool
    # TensorRT engines
    built_for: dict[str, str | None]  # a Target; absent for an engine that was built elsewhere
    shapes: dict[str, Shapes]  # by input: min, opt and max
    flags: list[str]
    fp16_converter: str | None
    rewrites: list[str]  # of the graph, for an old parser
    checked_by: str  # the id of the invocation that compared it with its ONNX model
    # TFLite files
    layers: int
    weight_dequantizes: int
    quantization: dict[str, dict[str, float]]  # by tensor: scale and zero_point
    signatures: list[str]  # only where there are several; the first one runs
    mapping: TensorMapping
    tools: dict[str, str | None]
    # GenAI folders
    repository: str  # on Hugging Face
    revision: str  # its commit
    context_length: int
    vocab_size: int
    target: str  # cpu, or the execution provider that it was built for
    ai_hub: dict[str, str | list[str]]  # where it was compiled there: device, os and job_urls


class TensorMapping(TypedDict, total=False):
    """Where a converted file's tensors differ from its ONNX model's."""

    dtypes: dict[str, str]  # by tensor: its type in the file
    transposed_outputs: dict[str, list[int]]  # by output: the order of axes that restores it


class ModelFacts(Value):
    """What a model file says about itself."""

    precision: str
    input_specs: list[TensorSpec]
    output_specs: list[TensorSpec]
    companions: list[str] = []  # files that it needs beside it, as relative paths
    details: Annotated[Details, AS_WRITTEN] = {}


class Artifact(Record):
    """A model file. ``files["model"]`` holds it."""

    kind: Literal["artifact"] = "artifact"
    model: str
    format: str  # one of the runtime catalog's, such as onnx, tensorrt or tflite
    precision: str
    uri: str
    sha256: str
    size_bytes: int
    input_specs: list[TensorSpec]
    output_specs: list[TensorSpec]
    cached: bool = False
    accuracy: Accuracy | None = None
    build: Annotated[Build, AS_WRITTEN] = {}
    details: Annotated[Details, AS_WRITTEN] = {}

    @property
    def verified(self) -> bool:
        """False for a build that is quantized, or compiled for one device, and never checked on real data."""
        if self.build and (is_quantized(self.precision) or "built_for" in self.details):
            return self.accuracy is not None and self.accuracy.verified
        return True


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


class Finding(Value):
    kind: str
    severity: Severity
    detail: str
    about: str | None = None  # the class or the limit, where a cell can have several findings of one kind
    # For a regression: the commits of the last night without it, and of the first with it.
    last_good: str | None = None
    first_bad: str | None = None

    @property
    def key(self) -> str:
        """Equal for the same finding on two nights, whatever its figures."""
        return f"{self.kind} {self.about}" if self.about else self.kind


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
    deadline_misses: int | None = None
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


class Interface(Value):
    """What it takes to use a model, beside its file: how inputs are prepared, and what outputs mean."""

    preprocess: str | dict[str, Any] | None = None
    batch_axes: dict[str, int | None] = {}
    model_task: str | None = None
    decode: str | None = None
    classes: list[str] | None = None


class Conditions(Value):
    """How a night ran and scored a model. Later nights run a baseline in the same way."""

    interface: Interface
    data: str | None  # a hash of the samples and labels, however they were prepared; None for random data
    output_axes: dict[str, int | None] = {}  # the axis that counts samples, in the file of outputs


class Invocation(Measured):
    kind: Literal["invocation"] = "invocation"
    uri: str
    output_specs: list[TensorSpec]
    accuracy: Accuracy | None = None
    # Only a night's checks have these.
    conditions: Conditions | None = None
    nan_outputs: dict[str, float] = {}  # the share of NaN, in the outputs that have any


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


class CellKey(Value):
    model: str
    device: str
    variant: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.device, self.variant

    @property
    def label(self) -> str:
        return f"{self.model} {self.variant} on {self.device}"


class Loss(Value):
    """What a cell has lost over promotions that no finding stood against."""

    log_ratio: float = 0.0  # of its latency
    log_ratio_error: float = 0.0  # the standard error
    accuracy: dict[str, float] = {}  # the fall in score, agreement and cosine


class Evidence(Value):
    """What a cell knows of its speed, or of its accuracy, against its baseline."""

    kind: Literal[
        "compared",  # with the baseline, tonight
        "recorded",  # with what the baseline recorded, since it cannot run
        "same_file",  # as the baseline, under the same settings
        "no_baseline",  # it has none yet
        "no_data",  # none was given to check its accuracy on
        "missing",
    ]
    reason: str | None = None  # why it is missing


class Pin(Value):
    """An artifact as a cell's baseline, with the records of the night that measured it."""

    artifact_id: str | None
    invocation_id: str | None = None
    profile_id: str | None = None
    loss: Loss = Loss()  # what it and the baselines before it lost without a finding


class Cell(CellKey):
    status: CellStatus
    median_ms: float | None = None
    verdict: Verdict | None = None
    findings: list[Finding] = []
    median_ci95: tuple[float, float] | None = None
    ratio: float | None = None
    ratio_ci95: tuple[float, float] | None = None
    p_slower: float | None = None
    p_slower_tail: float | None = None
    optional: bool = False
    baseline_ms: float | None = None  # the baseline's own median tonight
    peak_memory_mb: float | None = None
    size_bytes: int | None = None
    top1_agreement: float | None = None
    model_task: str | None = None
    agreement: float | None = None  # the task's own, with its source
    cosine: float | None = None
    metric: str | None = None  # what the scores are
    score: float | None = None
    verified: bool = True
    best: bool = False  # the fastest variant of this model on this device that passed
    sha256: str | None = None
    source_sha256: str | None = None  # of the ONNX model that it was built from
    baseline_sha256: str | None = None
    commit: str | None = None
    artifact_id: str | None = None
    baseline_id: str | None = None
    profile_id: str | None = None
    baseline_profile_id: str | None = None
    invocation_id: str | None = None
    failure_id: str | None = None
    samples_per_s: float | None = None
    shapes: Shapes = {}
    threads: int | None = None
    generation: Generation | None = None
    baseline_score: float | None = None  # on the same data, tonight
    baseline_agreement: float | None = None  # the share of answers that equal the baseline's
    loss: Loss | None = None  # with tonight's change
    pinned: bool = False  # tonight's artifact became the cell's first baseline
    promote_id: str | None = None  # what accepts the whole change: the source, where that changed too
    precision: str | None = None  # of the file, whatever its variant is called
    speed_evidence: Evidence | None = None
    accuracy_evidence: Evidence | None = None
    control_id: str | None = None  # the invocation whose score the baseline must repeat on this data
    # A file that was promoted unmeasured, and that tonight compared with the baseline that it replaced.
    confirmed_promotion: Pin | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> str:
        """One word: the status of a cell without a result, else its gravest finding, else ``ok``."""
        if self.status != "ok":
            return self.status
        found = [item for item in self.findings if (item.kind, item.severity) != ("note", "info")]
        if found:
            return min(found, key=lambda item: get_args(Severity).index(item.severity)).kind
        if not self.verified:
            return "unverified"
        return self.verdict if self.verdict and self.verdict != "same" else "ok"

    @property
    def has_error(self) -> bool:
        return any(found.severity == "error" for found in self.findings)

    @property
    def passed_on_real_data(self) -> bool:
        """Verified, with a figure to show for it."""
        figures = (self.top1_agreement, self.agreement, self.cosine, self.score)
        return self.status == "ok" and self.verified and any(figure is not None for figure in figures)


class Night(Record):
    """``files["report"]`` holds the HTML page."""

    kind: Literal["night"] = "night"
    status: Literal["passed", "failed"]
    report_uri: str
    cells: list[Cell]
    run_after: datetime | None = None  # when its Airflow run was due, which orders the nights
    summary: str = ""  # plain text, for a notifier
    findings: list[Finding] = []  # those that belong to no cell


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


KINDS: dict[str, type[Record]] = {
    "artifact": Artifact,
    "profile": Profile,
    "invocation": Invocation,
    "comparison": Comparison,
    "sweep": Sweep,
    "failure": Failure,
    "night": Night,
    "bisection": Bisection,
}


def parse_record(data: Mapping[str, Any]) -> Record:
    """The typed form of a record from XCom or the store."""
    version = data.get("schema_version")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise InputError(
            f"record {data.get('id')} has schema version {version}; this release reads {SCHEMA_VERSION}",
            "upgrade airflow-edge-provider",
        )
    remedy = "pass the whole output of an edgebench task, a record id or a path"
    kind = KINDS.get(str(data.get("kind")))
    if kind is None:
        raise InputError(f"a dict with the keys {', '.join(map(str, data))} is not a record", remedy)
    return validated(kind, data, f"record {data.get('id')} is damaged", remedy)
