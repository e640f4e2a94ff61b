"""An artifact with its inputs, made ready for one device: what profiling and invoking share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from airflow_edge_provider.agent import protocol
from airflow_edge_provider.agent.measure import cpus
from airflow_edge_provider.data.axes import hints_for, own_shapes
from airflow_edge_provider.data.load import audio_seconds, load_dataset
from airflow_edge_provider.data.options import Use
from airflow_edge_provider.data.quantized import real_specs
from airflow_edge_provider.engine.step import DeviceView
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, agent_errors
from airflow_edge_provider.records import Artifact, Blob, Code, DeviceInfo, Message, Shapes, Value, message
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import CORE_SIZES, RunOptions, Runtime, Setup, runtime_of
from airflow_edge_provider.steps.artifacts import take_libraries

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed
    from airflow_edge_provider.data.dataset import Dataset

UNVERIFIED = message(Code.UNVERIFIED, "unverified: this model was built without a check on real data")


def why_unverified(artifact: Artifact) -> Message:
    doubt = artifact.accuracy and artifact.accuracy.doubt
    return message(Code.UNVERIFIED, f"unverified: when it was built, {doubt}") if doubt else UNVERIFIED


def input_data(
    work: Workspace,
    artifact: Artifact,
    source: str | None,
    options: RunOptions,
    samples: int = 1,
    use: Use = "inputs",
    aliases: Mapping[str, str] | None = None,
    device: DeviceView | None = None,
) -> Dataset:
    """The user's data, or else seeded random data. ``aliases`` are the data's own names for inputs.

    With a ``device``, a set that is too large for it is refused before it is preprocessed.
    """
    from airflow_edge_provider.data.synthetic import random_dataset

    if not artifact.input_specs:
        raise InputError(
            f"{artifact.model} does not list any inputs, so it cannot be given data",
            "pass the record of the step that built it, not its file",
        )
    runtime = runtime_of(artifact, options.runtime)
    tuned = runtime.default_shapes(artifact)
    hints = hints_for(artifact, options.batch_axes, override_defaults=True)
    specs = real_specs(artifact.input_specs, artifact.details)
    shapes = own_shapes(options.shapes, specs, hints)
    hints = replace(hints, aliases={**(aliases or {}), **hints.aliases})
    if source is None:
        return random_dataset(specs, shapes=tuned | shapes, hints=hints, samples=samples)

    def any_size() -> bool:
        return device is None or runtime.takes_chunks(device.describe(runtime.name))

    load = partial(
        load_dataset, work, source, specs, options=options, use=use, hints=hints, any_size=any_size
    )
    if tuned and not shapes:
        with suppress(InputError):  # samples of another size run as they are
            data = load(shapes=tuned)
            data.example()
            return data
    return load(shapes=shapes)


class _Prepared(Value):
    runtime_name: str | None = None  # None is the first that reads the format
    device: DeviceInfo
    setup: Setup
    shapes: Shapes
    inputs: Blob | None = None
    libraries: list[Blob] = []  # of custom operators
    samples: int | None = None  # in one run of these shapes
    audio_s: float | None = None  # the same
    data_warnings: list[str] = []
    preprocess: str | dict[str, Any] | None = None


class SubjectNote(_Prepared):
    """A subject in a plan's notes, which hold only the id of its artifact."""

    artifact: str


class Subject(_Prepared):
    artifact: Artifact

    @classmethod
    def prepare(
        cls,
        work: Workspace,
        artifact: Artifact,
        options: RunOptions,
        device: DeviceView,
        data: Dataset | None,
    ) -> Subject:
        runtime = runtime_of(artifact, options.runtime)
        shapes = options.shapes
        if data:
            shapes = {name: list(array.shape) for name, array in data.example().items()}
        runtime.refuse(options)
        info = device.describe(runtime.name)
        return cls(
            artifact=artifact,
            runtime_name=options.runtime,
            device=info,
            setup=_set_up_pinned(runtime, artifact, options, info, shapes),
            shapes=shapes,
            libraries=take_libraries(work, options.custom_ops),
            samples=data.example_size if data else None,
            audio_s=audio_seconds(work, data, options) if data else None,
            data_warnings=data.warnings if data else [],
            preprocess=data.preprocess if data else None,
        )

    def in_python(self, python: object) -> Subject:
        """With another interpreter than the device's own, if one is given."""
        if not python:
            return self
        update = {"args": self.setup.args, "settings": self.setup.settings}
        setup = self.setup.model_copy(
            update={key: {**old, "python": str(python)} for key, old in update.items()}
        )
        return self.model_copy(update={"setup": setup})

    def with_inputs(self, work: Workspace, batches: Iterable[Feed]) -> Subject:
        path = work.folder() / "inputs.npz"
        self.runtime.write_inputs(self.artifact, self.setup, batches, path)
        return self.model_copy(update={"inputs": work.add_file(path, path.name)})

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self.artifact, self.runtime_name)

    @property
    def files(self) -> list[Blob]:
        assert self.inputs
        return [self.artifact.files["model"], self.inputs, *self.libraries]

    def arguments(self) -> protocol.Subject:
        model, inputs, *libraries = (blob.ref for blob in self.files)
        files = {"model": model, "inputs": inputs} | ({"custom_ops": libraries} if libraries else {})
        return cast(protocol.Subject, {**self.setup.args, "runtime": self.runtime.name, **files})

    def note(self) -> SubjectNote:
        return SubjectNote(**dict(self) | {"artifact": self.artifact.id})

    @classmethod
    def from_note(cls, work: Workspace, note: SubjectNote) -> Subject:
        return cls(**dict(note) | {"artifact": work.get(note.artifact, Artifact)})

    def record_fields(self, warnings: Sequence[Message | str]) -> dict[str, Any]:
        """What every record of running this subject holds."""
        artifact = self.artifact
        settings = self.setup.settings | {"shapes": self.shapes}
        if self.runtime.name != catalog.reader_of(artifact.format).name:
            settings["runtime"] = self.runtime.name
        if self.preprocess:
            settings["preprocess"] = self.preprocess
        if self.libraries:
            settings["custom_ops"] = {blob.parts[0].name: blob.sha256 for blob in self.libraries}
        return {
            "model": artifact.model,
            "format": artifact.format,
            "precision": artifact.precision,
            "sha256": artifact.sha256,
            "verified": artifact.verified,
            "parents": [artifact.id],
            "device": self.device,
            "settings": settings,
            "warnings": [
                *([] if artifact.verified else [why_unverified(artifact)]),
                *self.setup.warnings,
                *self.data_warnings,
                *warnings,
            ],
        }


def _set_up_pinned(
    runtime: Runtime, artifact: Artifact, options: RunOptions, device: DeviceInfo, shapes: Shapes
) -> Setup:
    """The runtime's setup, on the CPUs that ``cores`` names, and by default with one thread for each."""
    if not options.cores:
        return runtime.set_up(artifact, options, device, shapes)
    details = runtime.installed(device).details
    if "cpus" not in device.hardware and details.get("phone"):
        # Only the job sees a rented phone's CPUs, and it makes the same checks.
        chosen = [] if options.cores in CORE_SIZES else cpus.parse_list(options.cores)
    else:
        with agent_errors(device.name):
            chosen = cpus.choose(options.cores, cast(cpus.Layout, device.hardware))
    threads = options.threads or min(len(chosen), device.hardware.get("cores") or len(chosen)) or None
    setup = runtime.set_up(artifact, options.model_copy(update={"threads": threads}), device, shapes)
    cores = cpus.format_list(chosen) or options.cores
    crowded = chosen and threads and threads > len(chosen)
    return setup.model_copy(
        update={
            "args": setup.args | {"cores": cores, "cpus": chosen},
            "settings": setup.settings | {"cores": cores},
            "warnings": setup.warnings + [f"{threads} threads share the CPUs {cores}"] * bool(crowded),
        }
    )
