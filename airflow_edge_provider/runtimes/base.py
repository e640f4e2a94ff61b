"""The interface of a runtime, on the controller. Its driver, in ``agent/``, runs on the device."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field, PositiveInt

from airflow_edge_provider.agent.measure import cpus
from airflow_edge_provider.agent.protocol import MeasuredSubject
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.jobs import Outcome
from airflow_edge_provider.options import NOT_FOR_GENAI, TEMPLATE, InputShapes, Location, OnlyFor, applies_to
from airflow_edge_provider.records import (
    AS_WRITTEN,
    Artifact,
    DeviceInfo,
    DeviceState,
    Generation,
    Layer,
    ModelFacts,
    RunSettings,
    RuntimeInfo,
    Shapes,
    Value,
)
from airflow_edge_provider.runtimes import catalog

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed


CORE_SIZES = ("big", "little")


def _cores_as_text(value: object) -> str:
    """One spelling for each choice, so that [4, 5] and "4-5" are the same setting."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value).lower()
    return text if text in CORE_SIZES else cpus.format_list(cpus.parse_list(text))


Cores = Annotated[str, BeforeValidator(_cores_as_text)]  # big, little, or CPU numbers


class RunOptions(DataOptions):
    """How to run a model. A runtime refuses the options that it cannot honour."""

    runtime: str | None = Field(None, description="Which runtime runs the model. Default: its format's own.")
    target: Annotated[str | None, TEMPLATE] = Field(
        None, description="cpu, gpu, igpu or npu; or an execution provider or delegate by name."
    )
    target_options: Annotated[dict[str, Any], OnlyFor(("onnxruntime", "litert"))] = Field(
        {}, description="Options of that provider or delegate."
    )
    threads: Annotated[PositiveInt | None, OnlyFor(("onnxruntime", "litert", "genai"))] = Field(
        None, description="CPU threads. Default: one per physical core, or 4 on a phone."
    )
    cores: Cores | None = Field(
        None, description="Pin it to these CPUs: big, little, or numbers such as 4-7."
    )
    shapes: Annotated[InputShapes, NOT_FOR_GENAI] = Field(
        {}, description="Sizes for inputs with dynamic dimensions. Default: a batch of 1."
    )
    custom_ops: Annotated[
        list[Annotated[str, BeforeValidator(str)]], Location(), OnlyFor(("onnxruntime",))
    ] = Field([], description="Libraries of custom operators, as paths or URLs.")
    streams: Annotated[PositiveInt | None, OnlyFor(("tensorrt",))] = Field(
        None, description="Also measure throughput on this many streams."
    )
    tensorrt_version: Annotated[str | None, OnlyFor(("tensorrt",))] = Field(
        None, description="Which install to use, such as 10.3."
    )
    prompt_tokens: Annotated[PositiveInt | None, OnlyFor(("genai",))] = Field(
        None, description="The length of the timed prompt. Default: 128."
    )
    new_tokens: Annotated[int | None, OnlyFor(("genai",))] = Field(
        None, ge=2, description="How many tokens one run generates. Default: 64."
    )


class Setup(Value):
    """One artifact made ready for one device."""

    args: dict[str, Any]  # the driver's own keys of the agent's Subject
    settings: Annotated[RunSettings, AS_WRITTEN]  # for the record: what was really chosen
    warnings: list[str] = []
    max_batch: int | None = None  # the most samples that one run takes, where the specs do not say
    max_samples: int | None = None  # the most that one job should invoke, where each costs money


@dataclass(frozen=True)
class Reading:
    """What a runtime makes of its driver's raw measurements, beyond the timed runs."""

    layers: list[Layer] | None = None
    layers_by_compute_unit: dict[str, int] | None = None  # by default, counted from the layers
    cpu_fallback_layers: list[str] = field(default_factory=list)
    # By layer name, in the model's order: digests of its structure and of its weights.
    layer_digests: dict[str, tuple[str, str]] = field(default_factory=dict)
    load_ms: float | None = None  # where the driver leaves these two to a parser
    peak_memory_mb: float | None = None
    device_state: DeviceState = field(default_factory=DeviceState)
    generation: Generation | None = None
    details: dict[str, object] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    fallback_warnings: list[str] = field(default_factory=list)  # they name layers, so they follow a renaming

    @property
    def all_warnings(self) -> list[str]:
        return [*self.warnings, *self.fallback_warnings]


class Diagnostic(NamedTuple):
    """A row of ``edgebench doctor``."""

    name: str
    ok: bool
    detail: str
    remedy: str | None = None


class Runtime(ABC):
    """Builds arguments and reads results. It never talks to a device or the store."""

    install_remedy: ClassVar[str]
    package: ClassVar[str]  # the one that ``run_on_worker`` uses
    reads_text: ClassVar[bool] = False  # its driver's inputs are a JSON list of texts, not arrays

    def __init__(self, entry: catalog.RuntimeEntry) -> None:
        self.name, self.title, self._check = entry.name, entry.title, entry.check

    @property
    def own_check(self) -> Any:
        """The module that its catalog entry names as ``check``, if any."""
        return pkgutil.resolve_name(self._check) if self._check else None

    @abstractmethod
    def read_model(self, path: Path) -> ModelFacts:
        """Check a model file and describe it, or raise ``InputError``."""

    @abstractmethod
    def set_up(self, artifact: Artifact, options: RunOptions, device: DeviceInfo, shapes: Shapes) -> Setup:
        """Choose how to run the artifact on inputs of these shapes, or raise ``InputError``."""

    @abstractmethod
    def read_measurement(
        self, artifact: Artifact, setup: Setup, subject: MeasuredSubject, outcome: Outcome
    ) -> Reading:
        """Read one subject of the agent's ``measure`` item."""

    def name_layers(self, reading: Reading, source: Callable[[], Path]) -> Reading:
        """Give the layers the names that they have in the model that the artifact was built from."""
        return reading

    def default_shapes(self, artifact: Artifact) -> Shapes:
        """Input shapes to use where the user gives neither shapes nor data."""
        return {}

    def takes_chunks(self, device: DeviceInfo) -> bool:
        """Whether its driver has ``open_runner`` there. Otherwise all inputs go up in one file."""
        return False

    def device_feeds(self, artifact: Artifact, batches: Iterable[Feed]) -> Iterable[Feed]:
        """The batches as the model's file takes them."""
        return batches

    def write_inputs(self, artifact: Artifact, setup: Setup, batches: Iterable[Feed], path: Path) -> None:
        """Write the file that the driver reads its inputs from."""
        from airflow_edge_provider.agent.batches import write_batches

        write_batches(path, self.device_feeds(artifact, batches))

    def read_outputs(self, artifact: Artifact, setup: Setup, outcome: Outcome) -> Iterator[Feed]:
        """The outputs of the driver's ``invoke``, a batch at a time."""
        from airflow_edge_provider.agent.batches import Batches

        for name in outcome.value.get("parts", ["outputs.npz"]):
            yield from Batches(outcome.folder / name)

    def run_on_worker(
        self, artifact: Artifact, path: Path, batches: Iterable[Feed], libraries: Sequence[Path]
    ) -> Iterator[Feed]:
        """A reference's outputs, from the worker's CPU. Only the catalog's ``READY_FORMATS`` need it."""
        raise NotImplementedError

    def fits(self, artifact: Artifact, device: DeviceInfo) -> bool:
        """False where the artifact is tied to other software or hardware, and needs a rebuild."""
        return True

    def summarize(self, info: RuntimeInfo) -> str:
        """One line for ``edgebench doctor`` about a usable install."""
        return str(info.version)

    def targets(self, device: DeviceInfo) -> list[str]:
        """Those that ``edgebench doctor --try`` tries: all that the device offers without further options."""
        return ["cpu"]

    def optional_parts(self, info: RuntimeInfo) -> list[Diagnostic]:
        """More rows for ``edgebench doctor``, about what a usable install may still lack."""
        return []

    def installed(self, device: DeviceInfo) -> RuntimeInfo:
        info = device.runtimes.get(self.name, RuntimeInfo())
        if info.version is None:
            why = f": {info.problem}" if info.problem else ""
            raise InputError(f"{device.name} has no usable {self.title}{why}", self.remedy(info))
        return info

    def remedy(self, info: RuntimeInfo) -> str:
        """For an install that cannot be used. The device may know better, as where there are no wheels."""
        return info.details.get("remedy") or self.install_remedy

    def refuse(self, options: RunOptions) -> None:
        """Fail on an option that this runtime lacks, since ignoring it would measure something else."""
        for name, declared in type(options).model_fields.items():
            value = getattr(options, name)
            if value and value != declared.default and not applies_to(declared, self.name):
                raise InputError(f"{name} does not apply to {self.title}", f"leave {name} out")


def load_runtime(name: str) -> Runtime:
    entry = catalog.RUNTIMES[name]
    return pkgutil.resolve_name(entry.runtime_class)(entry)


def runtime_of(artifact: Artifact, name: str | None = None) -> Runtime:
    """The runtime of this name, which must read the artifact; or else its format's first."""
    return load_runtime(catalog.reader_of(artifact.format, name).name)
