"""Run a model on a device with the user's inputs, and check its outputs against a reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

from pydantic import Field, NonNegativeFloat

from airflow_edge_provider.accuracy.gate import (
    NOTHING_COMPARED_REMEDY,
    AccuracyOptions,
    describe_accuracy,
    randomness_remedy,
)
from airflow_edge_provider.agent.blobs import INDEX_NAME
from airflow_edge_provider.data.options import Use
from airflow_edge_provider.data.pairing import pair_inputs
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.step import Data, DeviceView, ModelRef, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, JobError, RejectedError
from airflow_edge_provider.jobs import Item, JobResult, Outcome
from airflow_edge_provider.options import OnlyFor
from airflow_edge_provider.records import (
    Accuracy,
    AgainstBaseline,
    Artifact,
    Blob,
    Code,
    Invocation,
    Meaning,
    Message,
    Value,
    is_quantized,
    message,
)
from airflow_edge_provider.records.damage import AGAINST_BASELINE, AGAINST_REFERENCE, Damage
from airflow_edge_provider.runtimes.base import RunOptions, runtime_of
from airflow_edge_provider.runtimes.catalog import READY_FORMATS
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.measure.reference import Reference
from airflow_edge_provider.steps.measure.subjects import Subject, SubjectNote, input_data, why_unverified

if TYPE_CHECKING:
    from airflow_edge_provider.accuracy.common_terms import ModelOutputs
    from airflow_edge_provider.agent.batches import Outputs
    from airflow_edge_provider.agent.reduce import Reduction
    from airflow_edge_provider.data.dataset import Dataset

ITEM = "invoke"
RANDOM_CHECK_SAMPLES = 4
# A few MB of inputs can need gigabytes of activations, which a small board does not have.
_BATCH_BYTES = 2 << 20
_ONE_FILE_BYTES = 16 << 20  # larger inputs go in chunks
_FEW_OUTPUT_BYTES = 64 << 20  # larger outputs are checked against the device's disk, and may be reduced
_AGAINST_ITSELF = message(
    Code.UNVERIFIED, "unverified: a quantized file was compared with itself, which does not show what it lost"
)


class InvokeNotes(Value):
    subject: SubjectNote
    reference: str | None
    size: int  # of a batch
    data: str  # its hash
    total: int  # samples in the data
    chosen: list[int] | None = None  # their positions, where the device runs fewer
    index: Blob | None = None  # of its chunks
    reduction: dict[str, Any] | None = None  # that the device may apply


class InvokeStep(RunOptions, AccuracyOptions, Step):
    """Run a model on a device and fetch its outputs; check them against a reference or labels."""

    may_reduce: ClassVar[bool] = True
    # Smaller outputs, or with None any, are reduced only where the device's disk has no room for them.
    reduce_from_bytes: ClassVar[int | None] = None

    model: ModelRef = Field(description="A task's output, a path or URL, a record id, or latest.")
    inputs: Data | None = Field(None, description="The data to run, such as an .npz file. Default: random.")
    reference: ModelRef | None = Field(
        None,
        description="An ONNX, TFLite or GenAI model, run on the worker, whose outputs these must match. "
        "Without one, labelled data gives the model's own score.",
    )
    max_perplexity_rise: Annotated[NonNegativeFloat | None, OnlyFor(("genai",))] = Field(
        None,
        description="Largest rise in perplexity over the reference's, as a fraction.",
    )

    def plan(self, work: Workspace, device: DeviceView, python: object = None) -> Plan:
        """``python`` is another interpreter on the device."""
        from airflow_edge_provider.data.arrays import check_size

        artifact = resolve(work, self.model)
        if own := runtime_of(artifact, self.runtime).own_check:
            return own.plan(self, work, device, artifact, python)
        reference = (
            resolve(work, self.reference, READY_FORMATS, for_comparison=True) if self.reference else None
        )
        if reference:
            pair_inputs(artifact, reference)
        data = self.dataset(work, artifact, device)
        subject = Subject.prepare(work, artifact, self, device, data).in_python(python)
        total, chosen = len(data), self._affordable(data, subject)
        data = data.subset(chosen) if chosen else data
        size = self._batch_size(subject, data)
        if reference and data.label_kind:
            from airflow_edge_provider.accuracy.compare import check_labels

            expected = Reference(work, reference, data, size, subject.libraries)
            check_labels(expected.described(), expected.first_batch(), self, self.settled(artifact))
        notes: dict[str, Any] = {
            "reference": reference and reference.id,
            "size": size,
            "data": data.sha256,
            "total": total,
            "chosen": chosen,
        }
        batches, runtime = data.batches(size), subject.runtime
        is_large = data.size_bytes > _ONE_FILE_BYTES or _has_large_outputs(artifact, data, len(batches))
        if not (is_large and len(batches) > 1 and runtime.takes_chunks(subject.device)):
            check_size(data.size_bytes, data.name)
            subject = subject.with_inputs(work, batches)
            runner, args, files = f"drivers.{runtime.name}.driver:invoke", {}, []
        else:
            from airflow_edge_provider.steps.measure.chunked import in_chunks

            subject = subject.with_inputs(work, batches[:1])
            index, chunks = in_chunks(work, subject, data, size)
            reduction = self._reduction(work, subject, reference, data, size)
            notes |= {"index": index, "reduction": reduction}
            runner, files = "chunked:invoke", [index, *chunks]
            args = {
                "index": index.ref,
                "batches": len(batches),
                "reduction": reduction,
                "reduce_from_bytes": self.reduce_from_bytes,
            }
        return Plan(
            items=[Item(name=ITEM, runner=runner, args={**subject.arguments(), **args})],
            files=[*subject.files, *files],
            notes=InvokeNotes(subject=subject.note(), **notes),
        )

    def _judges(self, data: Dataset) -> bool:
        return bool(self.reference or data.label_kind)

    def _affordable(self, data: Dataset, subject: Subject) -> list[int] | None:
        """The samples to run, unless all. Data is often sorted by class, so a check spreads them."""
        most = subject.setup.max_samples
        if not most or len(data) <= most:
            return None
        return data.spread(most) if self._judges(data) else list(range(most))

    def _reduction(
        self, work: Workspace, subject: Subject, reference: Artifact | None, data: Dataset, size: int
    ) -> Reduction | None:
        """Only for a check or a score; otherwise the outputs themselves are what was asked for."""
        artifact = subject.artifact
        if not (self.may_reduce and (reference or data.label_kind) and artifact.format == "onnx"):
            return None  # other formats' outputs have their own layouts and types on the device
        if not data.may_hold_images:
            return None  # only detectors' and segmenters' outputs can be reduced
        if not _has_large_outputs(artifact, data, len(data.batches(size)), unknown=True):
            return None
        from airflow_edge_provider.steps.measure.reduction import choose_reduction

        # Where the worker cannot run the model, the outputs stay whole.
        with worker_lock(), suppress(InputError, JobError):
            outputs = Reference(work, reference or artifact, data, size, subject.libraries).run()
            return choose_reduction(outputs, self, data, self.settled(artifact))
        return None

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Invocation:
        invocation = self.record(work, notes, result)
        if rejection := rejection_of(invocation):
            raise rejection
        return invocation

    def record(self, work: Workspace, notes: SavedNotes, result: JobResult) -> Invocation:
        """The invocation, whether or not it passed its check."""
        from airflow_edge_provider.accuracy.compare import check_outputs
        from airflow_edge_provider.accuracy.ready_files import check_ready_file
        from airflow_edge_provider.data.outputs import write_outputs

        noted = InvokeNotes.model_validate(notes)
        if own := Subject.from_note(work, noted.subject).runtime.own_check:
            return own.record(self, work, noted, result)
        subject, outcome, data = self._finished(work, noted, result)
        reduction = cast("Reduction", noted.reduction) if outcome.value.get("reduced") else None
        path = work.folder() / "outputs.npz"
        compressed = [reduction["output"]] if reduction else []
        specs = write_outputs(path, _outputs(subject, outcome, data, noted.size), compressed)
        blob = work.add_file(path, path.name)
        warnings = list(outcome.value.get("warnings", []))
        if reduction:
            from airflow_edge_provider.steps.measure.reduction import warning_of

            warnings.append(warning_of(reduction))
        if data.synthetic:
            warnings.append(
                "the inputs were random" + (", so the check is unverified" if self.reference else "")
            )
        if len(data) < noted.total:
            which = "a spread of" if self._judges(data) else "the first"
            warnings.append(f"only {which} {len(data)} of {noted.total} samples were run on this device")
        fields = subject.record_fields(warnings)
        files = {
            "outputs": blob,
            "inputs": noted.index or subject.inputs,
            "log": work.add_file(result.log, "job.log"),
        }
        actual = _outputs(subject, outcome, data, noted.size)
        if noted.reference:
            fields["parents"].append(noted.reference)
            reference = work.get(noted.reference, Artifact)
            expected = Reference(work, reference, data, noted.size, subject.libraries, reduction)
            if is_quantized(reference.precision) and reference.sha256 == subject.artifact.sha256:
                fields["verified"] = False
                fields["warnings"].append(_AGAINST_ITSELF)
            files["reference"] = expected.file()
            with worker_lock():
                described, settled = expected.described(), self.settled(subject.artifact)
                if _is_from_other_tools(subject.artifact, reference):
                    runs = partial(_outputs, subject, outcome, data, noted.size)
                    check = check_ready_file(expected.outputs, runs, self, data=described, settled=settled)
                else:
                    check = check_outputs(expected.outputs(), actual, self, data=described, settled=settled)
                files |= add_damage(work, check.damage())
            fields["accuracy"] = accuracy = check.accuracy
            fields["warnings"] += accuracy.coded_warnings
            if accuracy.verified and accuracy.passed and not is_quantized(reference.precision):
                # This is the check that its build lacked.
                lacking = why_unverified(subject.artifact)
                fields["verified"] = True
                fields["warnings"] = [warning for warning in fields["warnings"] if warning != lacking]
            random_operators = (
                model.details.get("random_operators", []) for model in (subject.artifact, reference)
            )
            if not accuracy.passed and (names := sorted(set().union(*random_operators))):
                fields["warnings"].append(message(Code.RANDOM_OPERATORS, randomness_remedy(names)))
        elif data.label_kind or (self.metric and not data.synthetic):
            fields["accuracy"], remarks = self._own_score(subject.artifact, actual, data)
            fields["warnings"] += remarks
        return work.add(
            Invocation,
            **fields,
            uri=work.uri(blob),
            output_specs=specs,
            files=files,
        )

    def settled(self, artifact: Artifact) -> Meaning | None:
        """A build's outputs mean what its own check found its source's to mean."""
        return artifact.accuracy.meaning if artifact.accuracy else None

    def _own_score(
        self, artifact: Artifact, outputs: Iterator[Outputs], data: Dataset
    ) -> tuple[Accuracy | None, list[Message]]:
        from airflow_edge_provider.accuracy.compare import score_outputs

        try:
            with worker_lock():
                accuracy = score_outputs(outputs, self, data, self.settled(artifact))
        except InputError as error:
            # Subfolders count as labels without being given as such.
            if data.label_kind != "values" or not (data.samples and data.samples[0].is_file):
                raise
            return None, [message(Code.LABELS, f"there is no score: {error.cause}; {error.remedy}")]
        return accuracy, accuracy.coded_warnings

    def model_outputs(self, work: Workspace, notes: SavedNotes, result: JobResult) -> ModelOutputs:
        """The device's outputs, with the samples that it ran, to compare with another model's."""
        from airflow_edge_provider.accuracy.common_terms import ModelOutputs

        noted = InvokeNotes.model_validate(notes)
        subject, outcome, data = self._finished(work, noted, result)
        return ModelOutputs(
            partial(_outputs, subject, outcome, data, noted.size),
            noted.size,
            data,
            self,
            self.settled(subject.artifact),
        )

    @property
    def data_use(self) -> Use:
        return "validation"

    def dataset(self, work: Workspace, artifact: Artifact, device: DeviceView | None = None) -> Dataset:
        samples = RANDOM_CHECK_SAMPLES if self.reference else 1
        return input_data(work, artifact, self.inputs, self, samples, self.data_use, device=device)

    def _finished(
        self, work: Workspace, noted: InvokeNotes, result: JobResult
    ) -> tuple[Subject, Outcome, Dataset]:
        subject = Subject.from_note(work, noted.subject)
        outcome = result.require(ITEM)
        data = self.dataset(work, subject.artifact)
        if noted.chosen and len(data) == noted.total:
            data = data.subset(noted.chosen)
        if data.sha256 != noted.data:
            raise InputError(
                f"the data in {data.name} changed while the job ran",
                "run the step again; a function must give the same data each time",
            )
        return subject, outcome, data

    def _batch_size(self, subject: Subject, data: Dataset) -> int:
        """A check runs the batch that is profiled, since dynamic quantization depends on the batch."""
        if subject.setup.max_batch and not self.shapes:
            return subject.setup.max_batch  # an engine, which is loaded anew for each batch
        size = data.example_size
        if not (self.reference or self.shapes or data.rows_may_vary):
            example_bytes = sum(array.nbytes for array in data.example().values())
            size = max(1, _BATCH_BYTES * size // max(1, example_bytes))
        return min(size, subject.setup.max_batch or size)


def add_damage(work: Workspace, damage: Damage | None, role: str = AGAINST_REFERENCE) -> dict[str, Blob]:
    """For a record's ``files``."""
    return {role: work.add_text(damage.model_dump_json(), f"{role}.json")} if damage else {}


def with_baseline(
    work: Workspace, invocation: Invocation, against: AgainstBaseline, damage: Damage | None
) -> Invocation:
    files = invocation.files | add_damage(work, damage, AGAINST_BASELINE)
    return invocation.model_copy(update={"against_baseline": against, "files": files})


def rejection_of(invocation: Invocation) -> RejectedError | None:
    accuracy = invocation.accuracy
    if accuracy is None or accuracy.passed or not accuracy.verified:
        return None
    return RejectedError(
        f"{invocation.model} ({invocation.precision}) does not match its reference on "
        f"{invocation.where}: {'; '.join(accuracy.reasons)} ({describe_accuracy(accuracy)})",
        _remedy(invocation),
    )


def _remedy(invocation: Invocation) -> str:
    if invocation.accuracy and Code.NOTHING_COMPARED in invocation.accuracy.codes:
        return NOTHING_COMPARED_REMEDY
    if found := [
        warning.text for warning in invocation.coded_warnings if warning.code == Code.RANDOM_OPERATORS
    ]:
        return found[0]
    if invocation.precision == "fp32":
        return (
            "check that the reference is the model that this one was built from; if it is, try the "
            "device's CPU or another version of its runtime; or ease the limit that it missed"
        )
    return (
        "use a higher precision on this device, keep more layers in float, or lower the limit that it missed"
    )


def _is_from_other_tools(model: Artifact, reference: Artifact) -> bool:
    return "ready" in model.details or (not model.build and model.format != reference.format)


def _outputs(subject: Subject, outcome: Outcome, data: Dataset, size: int) -> Iterator[Outputs]:
    return data.trim(subject.runtime.read_outputs(subject.artifact, subject.setup, outcome), size)


def _has_large_outputs(artifact: Artifact, data: Dataset, batches: int, unknown: bool = False) -> bool:
    """By the model's own word. ``unknown`` is the answer where it leaves sizes open."""
    shapes = [spec.shape or [] for spec in artifact.output_specs]
    if unknown and any(not isinstance(size, int) for shape in shapes for size in shape[1:]):
        return True
    values = sum(
        math.prod(size for size in shape if isinstance(size, int))
        * (batches if all(isinstance(size, int) for size in shape) else len(data))
        for shape in shapes
    )
    return values * 4 > _FEW_OUTPUT_BYTES


def fed_the_same(
    work: Workspace, earlier: Invocation, now: Invocation, outputs: Callable[[], ModelOutputs] | None
) -> bool:
    """For an earlier record that has only its file of inputs to tell its data by."""
    before, inputs = earlier.files["inputs"], now.files["inputs"]
    if outputs and inputs.parts[0].name == INDEX_NAME != before.parts[0].name:
        from airflow_edge_provider.agent.batches import write_batches
        from airflow_edge_provider.data.arrays import MAX_DATA_BYTES

        run, artifact = outputs(), work.get(now.parents[0], Artifact)
        if run.data.size_bytes > MAX_DATA_BYTES:
            return False
        path = work.folder() / "inputs.npz"
        write_batches(path, runtime_of(artifact).device_feeds(artifact, run.data.batches(run.batch_size)))
        same = work.hash(path) == before.sha256
        path.unlink()
        return same
    return before == inputs
