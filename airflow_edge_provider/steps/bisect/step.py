"""A binary search over versions of a model, with one job for each comparison."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from airflow_edge_provider.accuracy.findings import of_losses
from airflow_edge_provider.accuracy.gate import AccuracyOptions, describe_accuracy
from airflow_edge_provider.engine.step import (
    Data,
    DeviceView,
    JoinedNotes,
    ModelRef,
    Plan,
    SavedNotes,
    Step,
)
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, JobError
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.options import TEMPLATE, Flag
from airflow_edge_provider.records import (
    AgainstBaseline,
    Artifact,
    Bisection,
    Comparison,
    Invocation,
    Version,
    VersionComparison,
    words,
)
from airflow_edge_provider.records.damage import Damage
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.records.words import short_commit
from airflow_edge_provider.runtimes.base import runtime_of
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.bisect.search import Search, is_under_half, latency_verdict
from airflow_edge_provider.steps.bisect.stored import StoredCell
from airflow_edge_provider.steps.builds import source_of
from airflow_edge_provider.steps.measure.check import accuracy_check_step
from airflow_edge_provider.steps.measure.invoke import InvokeStep, with_baseline
from airflow_edge_provider.steps.measure.profile import CompareStep, MeasureOptions, as_baseline
from airflow_edge_provider.urls import without_secrets

if TYPE_CHECKING:
    from airflow_edge_provider.accuracy.common_terms import Meeting

log = logging.getLogger(__name__)

_Part = tuple[SavedNotes, JobResult]


class _TimingStep(CompareStep):
    only_speed: ClassVar[bool] = True


class _Notes(JoinedNotes):
    versions: list[Version]
    settings: dict[str, Any] = {}  # a cell's own, for the options that were not given
    reference: str | None = None
    warnings: list[str] = []
    comparisons: list[VersionComparison] = []
    index: int = 0  # the version in the job


class BisectStep(MeasureOptions, AccuracyOptions, Step):
    """Find the first model that is slower, or less accurate, than the first of a series."""

    models: Annotated[list[ModelRef], Flag(metavar="GOOD ... BAD", form="optional argument")] = Field(
        [], description="Tasks' outputs, paths, URLs or record ids in order, from good to bad."
    )
    cell: Annotated[str | None, TEMPLATE] = Field(
        None,
        description="Instead: the models that MODEL/DEVICE/VARIANT ran each night. An operator needs its "
        "device too.",
    )
    find: Literal["slower", "less_accurate"] = Field("slower", description="What to look for.")
    validation: Data | None = Field(None, description="For less_accurate: the data, with its labels.")
    reference: ModelRef | None = Field(
        None, description="For less_accurate: an ONNX model to check all against. Default: each one's source."
    )

    @model_validator(mode="after")
    def _has_a_series(self) -> Self:
        if bool(self.models) == bool(self.cell) or len(self.models) == 1:
            raise ValueError("give either two or more models, from good to bad, or a cell")
        if self.find == "less_accurate" and not (self.validation or self.inputs):
            raise ValueError("less_accurate needs real data: give validation")
        return self

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Bisection:
        notes = self._of_cell(work, device, self.cell) if self.cell else self._of_models(work)
        if self.reference:
            reference = resolve(work, self.reference, ["onnx"], for_comparison=True)
            notes = notes.model_copy(update={"reference": reference.id})
        return self._plan_next(work, device, notes)

    def _of_models(self, work: Workspace) -> _Notes:
        versions = []
        for model in self.models:
            artifact = resolve(work, model, for_comparison=True)
            label = without_secrets(model) if isinstance(model, str) else artifact.id
            versions.append(
                Version(artifact_id=artifact.id, label=label, sha256=artifact.sha256, commit=artifact.commit)
            )
        return _Notes(versions=versions)

    def _of_cell(self, work: Workspace, device: DeviceView, name: str) -> _Notes:
        cell = StoredCell(work.store, name)
        usual = profile.device.name if (profile := cell.profile) and profile.device else device.name
        if usual != device.name:  # its settings may not fit this one
            return _Notes(
                versions=cell.versions(), warnings=[f"this ran on {device.name}; the cell runs on {usual}"]
            )
        given = {key for key, value in self if value}
        given |= {"shapes"} if self.inputs or self.validation else set()
        given |= {"target_options"} if self.target else set()
        settings = {key: value for key, value in cell.settings().items() if key not in given}
        return _Notes(versions=cell.versions(), settings=settings)

    def _plan_next(self, work: Workspace, device: DeviceView, notes: _Notes) -> Plan | Bisection:
        search = Search(notes.versions, notes.comparisons)
        index = search.next_index()
        if index is None:
            return self._record(work, device, notes, search)
        notes = notes.model_copy(update={"index": index})
        log.info("comparing %s with %s", notes.versions[index].label, notes.versions[0].label)
        try:
            steps = (
                {"compare": self._compare_step(notes)} if self.find == "slower" else self._checks(work, notes)
            )
            return Plan.join({key: step.plan(work, device) for key, step in steps.items()}, notes)
        except InputError as error:
            return self._add_comparison(work, device, notes, _skipped(notes, error))

    def read(
        self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult
    ) -> Plan | Bisection:
        noted = _Notes.model_validate(notes)
        try:
            if self.find == "slower":
                done = self._read_latency(work, device, noted, result)
            else:
                done = self._read_accuracy(work, noted, result)
        except (InputError, JobError) as error:
            done = _skipped(noted, error)
        return self._add_comparison(work, device, noted, done)

    def _add_comparison(
        self, work: Workspace, device: DeviceView, notes: _Notes, done: VersionComparison
    ) -> Plan | Bisection:
        log.info("%s is %s: %s", notes.versions[done.index].label, done.verdict, done.detail)
        return self._plan_next(
            work, device, notes.model_copy(update={"comparisons": [*notes.comparisons, done]})
        )

    def _compare_step(self, notes: _Notes) -> CompareStep:
        options = {key: getattr(self, key) for key in MeasureOptions.model_fields} | notes.settings
        first, version = notes.versions[0], notes.versions[notes.index]
        options |= {"inputs": self.inputs or self.validation}
        return _TimingStep.of(baseline=first.artifact_id, candidate=version.artifact_id, **options)

    def _read_latency(
        self, work: Workspace, device: DeviceView, notes: _Notes, result: JobResult
    ) -> VersionComparison:
        found = self._compare_step(notes).read(work, device, *notes.part(result, "compare"))
        assert isinstance(found, Comparison)  # only another interpreter takes a second job
        layers = ", ".join(map(words.layer_change, found.layer_changes[:3]))
        return VersionComparison(
            index=notes.index,
            verdict=latency_verdict(found, notes.comparisons[0].ratio if notes.comparisons else None),
            detail=f"latency {words.change(found.ratio, found.ci95)}" + (f": {layers}" if layers else ""),
            record_id=found.id,
            ratio=found.ratio,
        )

    def _checks(self, work: Workspace, notes: _Notes) -> dict[str, InvokeStep]:
        options = {key: value for key, value in self if key != "reference"} | notes.settings
        checks: dict[str, InvokeStep] = {}
        for key, index in (("first", 0), ("version", notes.index)):
            step = accuracy_check_step(work, work.get(notes.versions[index].artifact_id, Artifact), options)
            checks[key] = step.model_copy(update={"reference": notes.reference or step.reference})
        return checks

    def _read_accuracy(self, work: Workspace, notes: _Notes, result: JobResult) -> VersionComparison:
        runs = [(step, notes.part(result, key)) for key, step in self._checks(work, notes).items()]
        first, version = (step.record(work, *part) for step, part in runs)
        before, after = work.keep(as_baseline(first)).accuracy, version.accuracy
        assert before and after
        scored = None not in (before.score, after.score) and not before.near_chance
        artifact = work.get(version.parents[0], Artifact)
        if not (scored or notes.reference or source_of(work, artifact).id != artifact.id):
            raise InputError(
                "no labels that the first model meets say which model is more accurate",
                "give data with labels, or a metric; or a reference, to find where the answers changed",
            )
        meeting, damage = _side_by_side(work, runs, first, version)
        falls = of_losses(before, after, meeting, self.max_accuracy_drop)
        # A retrained model may answer differently from a shared reference, and be no worse.
        if before.passed and not (scored and notes.reference):
            falls += [finding("less_accurate", reason) for reason in after.reasons]
        against = AgainstBaseline(artifact_id=first.parents[0], score=before.score, findings=falls)
        work.keep(with_baseline(work, version, against, damage))
        figures = f"score {after.score:.4g}" if scored else describe_accuracy(after)
        return VersionComparison(
            index=notes.index,
            verdict="bad" if falls else "good",
            detail=falls[0].detail if falls else figures,
            record_id=version.id,
        )

    def _record(self, work: Workspace, device: DeviceView, notes: _Notes, search: Search) -> Bisection:
        good, bad = notes.versions[search.good], notes.versions[search.bad or -1]
        found, warnings = search.status == "found", notes.warnings
        step = search.comparison_of(search.bad or -1)
        if found and step and step.ratio and is_under_half(step.ratio, whole := notes.comparisons[0].ratio):
            rest = (
                f"that is under half of the last model's {words.change(whole)}; bisect again from {bad.label}"
            )
            warnings = [*warnings, rest]
        return work.add(
            Bisection,
            model=work.get(bad.artifact_id, Artifact).model,
            device=device.describe() if notes.comparisons else None,
            parents=[bad.artifact_id],
            warnings=warnings,
            find=self.find,
            status=search.status,
            summary=_summary(words.label_of(self.find), notes.versions, search),
            first_bad=bad.artifact_id if found else None,
            first_bad_sha256=bad.sha256 if found else None,
            last_good=good.artifact_id,
            versions=notes.versions,
            comparisons=notes.comparisons,
        )


def _side_by_side(
    work: Workspace, runs: Sequence[tuple[InvokeStep, _Part]], first: Invocation, version: Invocation
) -> tuple[Meeting | None, Damage | None]:
    """The two models' answers, as a night compares them. Where they do not fit, the scores alone decide."""
    from airflow_edge_provider.accuracy.common_terms import meet

    if own := runtime_of(work.get(version.parents[0], Artifact), runs[-1][0].runtime).own_check:
        return None, own.changed_answers(work, first, version)
    with suppress(InputError):
        meeting = meet(*(step.model_outputs(work, *part) for step, part in runs))
        return meeting, meeting.check.damage()
    return None, None


def _skipped(notes: _Notes, error: InputError | JobError) -> VersionComparison:
    """A version in the middle that cannot run costs only itself. Without both ends there is no search."""
    if not notes.comparisons:
        raise error
    return VersionComparison(index=notes.index, verdict="unclear", detail=f"it cannot run: {error.cause}")


def _summary(worse: str, versions: list[Version], search: Search) -> str:
    def name(index: int) -> str:
        version = versions[index]
        # Files that lie side by side in one checkout all have its commit, which tells nothing.
        if version.commit and len({other.commit for other in versions}) > 1:
            return f"{version.label} (commit {short_commit(version.commit)})"
        return version.label

    comparison = search.comparison_of(search.bad or -1)
    detail = comparison.detail if comparison else "they are the same file"
    first, last, good = name(0), name(-1), name(search.good)
    if search.status == "not_found":
        return f"Nothing to find: {last} is not {worse} than {first}; {detail}."
    if search.bad is None:
        return f"Unclear whether {last} is {worse} than {first}: {detail}. Raise compare_budget_s."
    bad = name(search.bad)
    if search.status == "found":
        return f"The first {worse} model is {bad}: {detail}. The last good one is {good}."
    return f"Unclear: the first {worse} model comes after {good}, and no later than {bad}."
