"""Measure a model on a device, alone or side by side with a baseline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

from pydantic import BeforeValidator, Field, model_validator

from airflow_edge_provider.agent.protocol import MeasureArgs, Measurement
from airflow_edge_provider.engine.step import DeviceView, JoinedNotes, ModelRef, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import GateError, InputError
from airflow_edge_provider.jobs import Item, JobResult
from airflow_edge_provider.options import TEMPLATE, Flag
from airflow_edge_provider.records import Artifact, Comparison, Contrast, Measured, Profile, Value
from airflow_edge_provider.records.damage import AGAINST_BASELINE
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.measure import interpreters, outputs
from airflow_edge_provider.steps.measure.invoke import add_damage
from airflow_edge_provider.steps.measure.options import MeasureOptions
from airflow_edge_provider.steps.measure.readings import add_profile, read_extras, renumbered, sustained_of
from airflow_edge_provider.steps.measure.subjects import Subject, SubjectNote
from airflow_edge_provider.steps.measure.timed import ITEM, RUNNER, measure_args, timed_subject
from airflow_edge_provider.timing import drift, findings, latency
from airflow_edge_provider.timing import layers as layer_analysis

_DAY_S = 24 * 3600

M = TypeVar("M", bound=Measured)
_FailOn = Annotated[
    list[Literal["slower", "slower_tail", "inconclusive", "answers_changed"]],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class _Notes(JoinedNotes):
    """Its parts, if any, are the runs whose outputs are compared."""

    subjects: list[SubjectNote]
    baseline: str | None
    unlike: bool = False  # the two sides differ in format or settings
    outputs_problem: str | None = None


class _MeasureStep(MeasureOptions, Step):
    def _args(self, subjects: Sequence[Subject]) -> MeasureArgs:
        args = measure_args(subjects, self)
        args["layers"], args["budget_s"] = self.layers, self.compare_budget_s
        return args

    def _read(self, work: Workspace, noted: _Notes, result: JobResult) -> Profile:
        subjects = [Subject.from_note(work, note) for note in noted.subjects]
        outcome = result.require(ITEM)
        measurement = cast(Measurement, outcome.value)
        measured = measurement["subjects"]
        readings = [
            read_extras(work, subject, raw, outcome) for subject, raw in zip(subjects, measured, strict=True)
        ]
        paired = len(subjects) == 2
        if paired:
            readings[0] = renumbered(*readings)
            base = add_profile(work, subjects[0], measured[0], readings[0], measurement, result)
            base = work.keep(as_baseline(base))
        profile = add_profile(work, subjects[-1], measured[-1], readings[-1], measurement, result)
        if noted.baseline is None:
            return profile
        judged, phases, tail, changes = latency.Judgement(1.0, (1.0, 1.0), "same", None), {}, None, []
        if paired:
            before, after = (side["processes"] for side in measured)
            spread, share = measurement.get("between_devices", 0), measurement.get("error_share", 1)
            judged = latency.judge(before, after, self.threshold, spread, share)
            phases = latency.judge_phases(before, after, self.threshold, share)
            tail = None if spread else latency.judge_tail(before, after, measurement["alpha"])
        else:
            base = profile
        # Two runtimes share no names, of layers or of operators.
        if judged.verdict in ("slower", "faster") and subjects[0].runtime.name == subjects[-1].runtime.name:
            was, now = (reading.layers or [] for reading in readings)
            changes = layer_analysis.attribute(was, now, base.latency_ms.median, judged.ratio)
        contrast = Contrast(
            **latency.with_phases(judged, phases.values())._asdict(),
            threshold=self.threshold,
            processes=profile.processes,
            identical=not paired,
            interleaved=measurement["interleaved"],
            baseline_id=noted.baseline,
            baseline_profile_id=base.id,
            baseline_ms=base.latency_ms.median,
            candidate_ms=profile.latency_ms.median,
            layer_changes=changes,
            phases=phases,
            tail=tail,
            differences=drift.between_sides(base, profile) if noted.unlike else [],
        )
        parents = [*profile.parents, noted.baseline, *([base.id] if paired else [])]
        return work.keep(profile.model_copy(update={"comparison": contrast, "parents": parents}))


class ProfileStep(_MeasureStep):
    """Measure latency, load time, memory, energy and the slowest layers on a device."""

    model: ModelRef = Field(description="A task's output, a path or URL, a record id, or latest.")
    baseline: ModelRef | None = Field(
        None, description="A model to measure beside it. The record's comparison then holds the verdict."
    )
    duration_s: float | None = Field(
        None,
        gt=0,
        le=_DAY_S,
        description="Then keep it running for this many seconds, as a sustained run.",
    )
    rate_hz: float | None = Field(
        None,
        gt=0,
        le=10_000,
        description="Frames a second during duration_s; late ones are counted. Default: flat out.",
    )

    @model_validator(mode="after")
    def _rate_has_duration(self) -> Self:
        if self.rate_hz and self.rate_hz * (self.duration_s or 0) < 1:
            raise ValueError("rate_hz needs a duration_s that is long enough for a frame")
        return self

    def plan(self, work: Workspace, device: DeviceView) -> Plan:
        candidate = resolve(work, self.model)
        baseline = resolve(work, self.baseline, for_comparison=True) if self.baseline else None
        artifacts = [baseline, candidate] if baseline and baseline.sha256 != candidate.sha256 else [candidate]
        if artifacts[0].format != candidate.format:
            raise InputError(
                f"the two models have different formats, {artifacts[0].format} and {candidate.format}",
                "use compare, which also checks their outputs against each other",
            )
        subjects = [timed_subject(work, artifact, self, device) for artifact in artifacts]
        return self.plan_subjects(subjects, baseline.id if baseline else None, device)

    def plan_subjects(
        self,
        subjects: Sequence[Subject],
        baseline_id: str | None,
        device: DeviceView,
        alpha: float = latency.ALPHA,
        *,
        usual_ms: tuple[float, float] | None = None,
        brief: bool = False,
    ) -> Plan:
        """The model's subject is the last. A baseline has none of its own where it is the same file.

        ``alpha`` is the chance of a false ``slower`` that the comparison may have. With a median within
        ``usual_ms``, the layers are not timed; and with ``brief``, fewer runs are.
        """
        args, runtime = self._args(subjects), subjects[-1].runtime
        if self.rate_hz and not interpreters.runs_in_python(subjects[-1].device, runtime.name):
            raise InputError(
                f"rate_hz does not apply to {runtime.title} on {device.name}, whose tool sets its own pace",
                "leave rate_hz out; duration_s alone runs the model flat out",
            )
        args["alpha"] = alpha
        if usual_ms:
            args["usual_ms"], args["brief"] = usual_ms, brief
        if self.duration_s:
            args["duration_s"], args["rate_hz"] = self.duration_s, self.rate_hz
        notes = _Notes(subjects=[subject.note() for subject in subjects], baseline=baseline_id)
        return _plan(subjects, args, notes)

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Profile:
        profile = self._read(work, _Notes.model_validate(notes), result)
        measurement = cast(Measurement, result.require(ITEM).value)
        if run := measurement.get("sustained"):
            summary = sustained_of(measurement, self.duration_s or run["windows"][-1]["end_s"], self.rate_hz)
            return work.keep(profile.model_copy(update={"sustained": summary}))
        return profile


class CompareStep(_MeasureStep):
    """Measure two models, or one under two settings, interleaved in one job, and say which is slower."""

    only_speed: ClassVar[bool] = False  # then ``inputs`` alone do not ask for the outputs to be compared

    baseline: ModelRef = Field(
        description="The model to compare against: a task's output, a path or URL, or a record id."
    )
    candidate: ModelRef = Field(
        description="The model in question. It may have another format, or be the same file."
    )
    baseline_options: Annotated[dict[str, Any], TEMPLATE, Flag("settings")] = Field(
        {},
        description="Settings of the baseline alone: python, threads, target and so on.",
    )
    candidate_options: Annotated[dict[str, Any], TEMPLATE, Flag("settings")] = Field(
        {}, description="Settings of the candidate alone."
    )
    fail_on: _FailOn = Field(
        [],
        description="Store the result, then fail on slower, slower_tail, inconclusive or answers_changed.",
    )

    @property
    def _changes(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        return self.baseline_options, self.candidate_options

    def plan(self, work: Workspace, device: DeviceView) -> Plan:
        sides = [self.varied(changes) for changes in self._changes]
        candidate = resolve(work, self.candidate)
        artifacts = [resolve(work, self.baseline, for_comparison=True), candidate]
        if pythons := [str(changes["python"]) for changes in self._changes if changes.get("python")]:
            runtimes = [
                catalog.reader_of(artifact.format, side.runtime).name
                for artifact, side, changes in zip(artifacts, sides, self._changes, strict=True)
                if changes.get("python")
            ]
            return interpreters.plan_probe(device, pythons, runtimes, [artifact.id for artifact in artifacts])
        return self._plan_sides(work, device, artifacts, None)

    def _plan_sides(
        self, work: Workspace, device: DeviceView, artifacts: Sequence[Artifact], probe: JobResult | None
    ) -> Plan:
        baseline, candidate = artifacts
        unlike = any(self._changes) or baseline.format != candidate.format
        sides = [
            outputs.Side(
                artifact,
                self.varied(changes),
                interpreters.seen_by(device, changes, probe),
                changes.get("python"),
            )
            for artifact, changes in zip(artifacts, self._changes, strict=True)
        ]
        subjects = [
            timed_subject(work, side.artifact, side.options, side.device).in_python(side.python)
            for side in (sides if unlike or baseline.sha256 != candidate.sha256 else sides[1:])
        ]
        args = self._args(subjects)
        args["unlike"] = unlike
        asked = (self.inputs and not self.only_speed) or "answers_changed" in self.fail_on
        wants_outputs = unlike or (len(subjects) == 2 and asked)
        runs, problem = outputs.plan(work, sides) if wants_outputs else ({}, None)
        notes = _Notes(
            subjects=[subject.note() for subject in subjects],
            baseline=baseline.id,
            unlike=unlike,
            outputs_problem=problem,
        )
        return _plan(subjects, args, notes, runs)

    def read(
        self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult
    ) -> Plan | Comparison:
        if models := interpreters.probed_models(notes):
            return self._plan_sides(work, device, [work.get(model, Artifact) for model in models], result)
        noted = _Notes.model_validate(notes)
        profile = self._read(work, noted, result)
        if noted.parts or noted.outputs_problem:
            profile = work.keep(self._with_outputs(work, profile, noted, result))
        assert profile.comparison
        shared = Comparison.model_fields.keys() & Profile.model_fields.keys() - {"kind", "id", "created_at"}
        fields = {name: getattr(profile, name) for name in shared} | dict(profile.comparison)
        files = {role: blob for role, blob in profile.files.items() if role in ("log", AGAINST_BASELINE)}
        fields |= {"parents": [*profile.parents, profile.id], "files": files}
        return work.add(Comparison, **fields, candidate_profile_id=profile.id)

    def enforce(self, record: Value) -> None:
        assert isinstance(record, Comparison)
        causes = [found.detail for found in findings.of_latency(record) if found.kind in self.fail_on]
        if "answers_changed" in self.fail_on and not (record.accuracy or record.identical):
            causes.append("its outputs could not be compared with the baseline's")
        if "slower_tail" in self.fail_on and not (record.tail or record.identical):
            causes.append("its tail could not be judged, which needs three processes and each run's time")
        if causes:
            raise GateError(f"{record.model}: {'; '.join(causes)}", f"see edgebench show {record.id}")

    def _with_outputs(self, work: Workspace, profile: Profile, noted: _Notes, result: JobResult) -> Profile:
        """The profile, with what the two sides' outputs show, and with the baseline's own warnings."""
        assert profile.comparison
        accuracy, damage, problem = (
            outputs.Compared(problem=noted.outputs_problem)
            if noted.outputs_problem
            else outputs.compare(work, list(map(self.varied, self._changes)), noted, result)
        )
        base = work.get(profile.comparison.baseline_profile_id, Profile)
        warnings = [f"the baseline: {text}" for text in base.warnings if text not in profile.warnings]
        if problem:
            warnings.append(f"the outputs were not compared: {problem}")
        elif accuracy and accuracy.differs:
            warnings.append(f"the outputs differ from the baseline's: {accuracy.reasons[0]}")
        contrast = profile.comparison.model_copy(update={"accuracy": accuracy})
        files = profile.files | add_damage(work, damage, AGAINST_BASELINE)
        return profile.model_copy(update={"comparison": contrast, "files": files}).warned(*warnings)


def _plan(
    subjects: Sequence[Subject], args: MeasureArgs, notes: _Notes, runs: Mapping[str, Plan] | None = None
) -> Plan:
    joined = Plan.join(runs or {}, notes)
    files = {
        blob.ref: blob for blob in [*(blob for subject in subjects for blob in subject.files), *joined.files]
    }
    items = [Item(name=ITEM, runner=RUNNER, args=dict(args)), *joined.items]
    return joined.model_copy(update={"items": items, "files": list(files.values())})


def as_baseline(record: M) -> M:
    """A task's name and tags describe its own model, so a run of the baseline goes without them."""
    return record.model_copy(update={"is_baseline": True, "name": None, "tags": {}})
