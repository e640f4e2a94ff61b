"""The outputs of a comparison's two sides against each other. Whatever fails here leaves the timings."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from airflow_edge_provider.accuracy.gate import NOTHING_COMPARED, AccuracyOptions
from airflow_edge_provider.engine.step import DeviceView, JoinedNotes, Plan
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, JobError
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.records import Accuracy, Artifact, Code
from airflow_edge_provider.records.damage import Damage
from airflow_edge_provider.runtimes.base import runtime_of
from airflow_edge_provider.steps.measure.invoke import InvokeNotes, InvokeStep
from airflow_edge_provider.steps.measure.options import TimingOptions
from airflow_edge_provider.steps.measure.subjects import Subject

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Outputs

_KEYS = ("baseline_outputs", "candidate_outputs")


class Side(NamedTuple):
    artifact: Artifact
    options: TimingOptions
    device: DeviceView
    python: object


class Compared(NamedTuple):
    accuracy: Accuracy | None = None
    damage: Damage | None = None
    problem: str | None = None  # why there is neither


class _WholeOutputsStep(InvokeStep):
    may_reduce: ClassVar[bool] = False  # the two sides are compared value by value


def _step(artifact_id: str, options: TimingOptions) -> InvokeStep:
    shared = InvokeStep.model_fields.keys() & TimingOptions.model_fields.keys()
    return _WholeOutputsStep.of(model=artifact_id, **{name: getattr(options, name) for name in shared})


def plan(work: Workspace, sides: Sequence[Side]) -> tuple[dict[str, Plan], str | None]:
    """A run of each side on the same data; or else why there can be none."""
    steps = [_step(side.artifact.id, side.options) for side in sides]
    try:
        if not _same_inputs(work, steps, sides):
            return {}, "the two sides take different inputs"
        plans = [step.plan(work, side.device, side.python) for step, side in zip(steps, sides, strict=True)]
    except InputError as error:
        return {}, error.cause
    return dict(zip(_KEYS, plans, strict=True)), None


def _same_inputs(work: Workspace, steps: Sequence[InvokeStep], sides: Sequence[Side]) -> bool:
    import numpy as np

    if any(takes_text := [runtime_of(side.artifact, side.options.runtime).reads_text for side in sides]):
        return all(takes_text)
    ours, theirs = (
        list(step.dataset(work, side.artifact).example().values())
        for step, side in zip(steps, sides, strict=True)
    )
    return len(ours) == len(theirs) and all(
        one.shape == other.shape and np.array_equal(one.astype(other.dtype), other)
        for one, other in zip(ours, theirs, strict=True)
    )


def compare(
    work: Workspace, sides: Sequence[TimingOptions], notes: JoinedNotes, result: JobResult
) -> Compared:
    """The candidate's outputs against the baseline's, by the gate's usual limits."""
    from airflow_edge_provider.accuracy.compare import check_outputs
    from airflow_edge_provider.data.outputs import lined_up

    noted = [InvokeNotes.model_validate(notes.parts[key]) for key in _KEYS]
    verified = sides[0].inputs is not None
    try:
        if own := Subject.from_note(work, noted[0].subject).runtime.own_check:
            return Compared(*own.compare(*(notes.part(result, key)[1] for key in _KEYS), verified))
        before, after = (
            _step(run.subject.artifact, side).model_outputs(work, *notes.part(result, key))
            for key, run, side in zip(_KEYS, noted, sides, strict=True)
        )
        expected, actual = lined_up(before.outputs(), after.outputs(), [run.size for run in noted])
        first = next(expected)
        renamed = (_named_like(feed, first) for feed in actual)
        check = check_outputs(
            chain([first], expected),
            renamed,
            AccuracyOptions(),
            data=before.data,
            verified=verified,
            scored=False,
        )
    except (InputError, JobError) as error:
        return Compared(problem=error.cause)
    if Code.NOTHING_COMPARED in check.accuracy.codes:
        return Compared(problem=NOTHING_COMPARED)
    return Compared(check.accuracy, check.damage())


def _named_like(feed: Outputs, other: Outputs) -> Outputs:
    """Converters rename outputs. With one on each side there is no doubt which is which."""
    if len(feed) == len(other) == 1:
        (name,), (own, array) = other, feed.popitem()
        feed[name], feed.axes = array, {name: feed.axes[own]}
    return feed
