"""Measure one model under every combination of some settings, side by side in one job."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, cast

from pydantic import Field, PositiveInt

from airflow_edge_provider.agent.protocol import Measurement, Process
from airflow_edge_provider.engine.step import DeviceView, ModelRef, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import EdgebenchError, InputError, JobError, from_agent
from airflow_edge_provider.jobs import Item, JobResult
from airflow_edge_provider.options import TEMPLATE, Flag
from airflow_edge_provider.records import Artifact, Message, Sweep, SweepPoint, Value, words
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.measure import interpreters
from airflow_edge_provider.steps.measure.options import TimingOptions, Variation
from airflow_edge_provider.steps.measure.readings import figures_of, raw_samples, read_extras
from airflow_edge_provider.steps.measure.subjects import Subject, SubjectNote
from airflow_edge_provider.steps.measure.timed import ITEM, RUNNER, measure_args, timed_subject
from airflow_edge_provider.timing import latency
from airflow_edge_provider.validation import validated

MAX_POINTS = 64


class _Notes(Value):
    varied: list[str]
    points: list[SweepPoint]  # with the varied settings, and the error of one that could not be planned
    subjects: list[SubjectNote]  # of the others, in order


class _Ran(NamedTuple):
    subject: Subject
    processes: list[Process]
    warnings: list[Message | str]


class SweepStep(TimingOptions, Step):
    """Measure a model under several settings, interleaved in one job, and say which are best."""

    model: ModelRef = Field(description="A task's output, a path or URL, a record id, or latest.")
    vary: Annotated[dict[str, list[Any]], TEMPLATE, Flag("grid", form="flag")] = Field(
        description='The values to try, by option: {"threads": [1, 2, 4]}, or as a flag threads=1,2,4. '
        "Every combination is a point.",
    )
    processes: PositiveInt | None = Field(5, description="Fresh processes for each point.")

    def _points(self) -> list[dict[str, Any]]:
        count = math.prod(map(len, self.vary.values()))
        if not 2 <= count <= MAX_POINTS:
            raise InputError(
                f"vary gives {count if self.vary else 0} combinations, and a sweep takes 2 to {MAX_POINTS}",
                "give fewer values"
                if count > 1
                else "give an option several values, as in --vary threads=1,2",
            )
        combinations = (
            dict(zip(self.vary, values, strict=True)) for values in itertools.product(*self.vary.values())
        )
        parsed = [validated(Variation, changes, "vary") for changes in combinations]
        return [{name: getattr(variation, name) for name in self.vary} for variation in parsed]

    def plan(self, work: Workspace, device: DeviceView) -> Plan:
        points, artifact = self._points(), resolve(work, self.model)
        if pythons := [changes["python"] for changes in points if changes.get("python")]:
            runtimes = (
                catalog.reader_of(artifact.format, self.varied(changes).runtime) for changes in points
            )
            return interpreters.plan_probe(device, pythons, (entry.name for entry in runtimes), [artifact.id])
        return self._plan_points(work, device, artifact, None)

    def _plan_points(
        self, work: Workspace, device: DeviceView, artifact: Artifact, probe: JobResult | None
    ) -> Plan:
        points, subjects, errors = [], [], []
        for changes in self._points():
            try:
                view = interpreters.seen_by(device, changes, probe)
                subject = timed_subject(work, artifact, self.varied(changes), view)
            except InputError as error:
                errors.append(error)
                points.append(SweepPoint(settings=changes, error=_in_words(error)))
            else:
                subjects.append(subject.in_python(changes.get("python")))
                points.append(SweepPoint(settings=changes))
        if not subjects:
            raise errors[0]
        args = measure_args(subjects, self)
        args["sweep"] = args["unlike"] = True
        args["processes"] = self.processes or type(self).model_fields["processes"].default
        files = {blob.ref: blob for subject in subjects for blob in subject.files}
        return Plan(
            items=[Item(name=ITEM, runner=RUNNER, args=dict(args))],
            files=list(files.values()),
            notes=_Notes(
                varied=list(self.vary), points=points, subjects=[subject.note() for subject in subjects]
            ),
        )

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Plan | Sweep:
        if models := interpreters.probed_models(notes):
            return self._plan_points(work, device, work.get(models[0], Artifact), result)
        noted, outcome = _Notes.model_validate(notes), result.require(ITEM)
        measurement, points = cast(Measurement, outcome.value), list(noted.points)
        planned = [index for index, point in enumerate(points) if not point.error]
        ran: dict[int, _Ran] = {}
        errors = []
        for index, note, measured in zip(planned, noted.subjects, measurement["subjects"], strict=True):
            subject = Subject.from_note(work, note)
            settings = subject.record_fields([])["settings"] | points[index].settings
            try:
                if problem := measured.get("problem"):
                    raise from_agent(problem["kind"], problem["cause"], problem["remedy"], result.device)
                reading = read_extras(work, subject, measured, outcome)
            except (InputError, JobError) as error:
                errors.append(error)
                points[index] = SweepPoint(settings=settings, error=_in_words(error))
            else:
                points[index] = SweepPoint(settings=settings, **figures_of(subject, measured, reading))
                fields = subject.record_fields([*measured.get("warnings", []), *reading.all_warnings])
                ran[index] = _Ran(subject, measured["processes"], fields["warnings"])
        if not ran:
            raise errors[0]
        median_ms = {index: point.latency_ms.median for index, point in enumerate(points) if point.latency_ms}
        throughput = {index: rate for index, point in enumerate(points) if (rate := point.samples_per_s)}
        fastest = min(median_ms, key=median_ms.__getitem__)
        fields = ran[fastest].subject.record_fields([])
        fields["warnings"] = [*measurement["warnings"], *_warnings(ran, len(points))]
        fields["settings"] = {  # those that all points share
            key: value
            for key, value in fields["settings"].items()
            if all(points[index].settings.get(key) == value for index in ran)
        }
        raw = [raw_samples(ran[index].processes if index in ran else []) for index in range(len(points))]
        return work.add(
            Sweep,
            **fields,
            files={
                "samples": work.add_text(json.dumps({"points": raw}), "samples.json"),
                "log": work.add_file(result.log, "job.log"),
            },
            varied=noted.varied,
            points=_with_ties(points, ran, self.threshold, measurement.get("between_devices", 0)),
            fastest=fastest,
            highest_throughput=max(throughput, key=throughput.__getitem__, default=None),
            processes=len(ran[fastest].processes),
            interleaved=measurement["interleaved"],
        )


def _with_ties(
    points: Sequence[SweepPoint], ran: Mapping[int, _Ran], threshold: float, between_devices: float
) -> list[SweepPoint]:
    processes = {index: run.processes for index, run in ran.items()}
    by_latency = latency.ties(processes, dict.fromkeys(ran, 1), threshold, between_devices)
    by_throughput = latency.ties(
        processes, {index: run.subject.samples or 1 for index, run in ran.items()}, threshold, between_devices
    )
    return [
        point.model_copy(update={"latency_ties": by_latency[index], "throughput_ties": by_throughput[index]})
        if index in ran
        else point
        for index, point in enumerate(points)
    ]


def _warnings(ran: Mapping[int, _Ran], count: int) -> Iterator[Message | str]:
    for text in dict.fromkeys(text for run in ran.values() for text in run.warnings):
        indexes = [index for index, run in ran.items() if text in run.warnings]
        yield text if len(indexes) == len(ran) else f"{words.point_numbers(indexes)}: {text}"
    if failed := [index for index in range(count) if index not in ran]:
        yield f"{len(failed)} of {count} points failed: {words.point_numbers(failed)}"


def _in_words(error: EdgebenchError) -> str:
    return f"{error.cause.rstrip('.')}. Remedy: {error.remedy}" if error.remedy else error.cause
