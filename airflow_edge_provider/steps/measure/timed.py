"""The agent's ``measure`` item, as profiles, comparisons and sweeps plan it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from airflow_edge_provider.agent.protocol import MeasureArgs
from airflow_edge_provider.data.load import take_texts
from airflow_edge_provider.engine.step import DeviceView
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.runtimes.base import runtime_of
from airflow_edge_provider.steps.measure.options import TimingOptions
from airflow_edge_provider.steps.measure.subjects import Subject, input_data
from airflow_edge_provider.timing import latency

ITEM = "measure"
RUNNER = "measure.run:run"


def timed_subject(
    work: Workspace,
    artifact: Artifact,
    options: TimingOptions,
    device: DeviceView,
    aliases: Mapping[str, str] | None = None,
) -> Subject:
    if runtime_of(artifact, options.runtime).reads_text:
        texts = take_texts(work, options.inputs, options.text_column).file
        return Subject.prepare(work, artifact, options, device, None).model_copy(update={"inputs": texts})
    # A file that does not list its inputs runs on its runtime's own random values.
    data = (
        input_data(work, artifact, options.inputs, options, aliases=aliases)
        if artifact.input_specs or options.inputs
        else None
    )
    subject = Subject.prepare(work, artifact, options, device, data)
    return subject.with_inputs(work, [data.example() if data else {}])


def measure_args(subjects: Sequence[Subject], options: TimingOptions) -> MeasureArgs:
    return MeasureArgs(
        subjects=[subject.arguments() for subject in subjects],
        runs=options.runs,
        min_runs=options.min_runs or 0,
        processes=options.processes,
        layers=False,
        energy=options.energy,
        threshold=options.threshold,
        alpha=latency.ALPHA,
        budget_s=None,
        settle_s=options.settle_s,
        sweep=False,
        unlike=False,
        duration_s=0,
        rate_hz=None,
    )
