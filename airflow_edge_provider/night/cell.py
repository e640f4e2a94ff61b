"""One cell of a fleet in one job: check its accuracy on the device, and time it against its baseline."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.analysis import findings, loss
from airflow_edge_provider.analysis.damage import AGAINST_BASELINE
from airflow_edge_provider.analysis.findings import Budget, adding, finding
from airflow_edge_provider.analysis.gate import AccuracyOptions, near_chance, on_real_data
from airflow_edge_provider.engine.failures import add_failure
from airflow_edge_provider.engine.step import DeviceView, JoinedNotes, Plan, SavedNotes
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.records import (
    Accuracy,
    Artifact,
    Cell,
    CellKey,
    Failure,
    Finding,
    Invocation,
    Loss,
    Profile,
    Record,
)
from airflow_edge_provider.runtimes.base import runtime_of
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.steps.builds import is_unchecked_quantized, source_of
from airflow_edge_provider.steps.measure.check import check_step, options_for
from airflow_edge_provider.steps.measure.invoke import InvokeNotes, InvokeStep, add_damage, rejection_of
from airflow_edge_provider.steps.measure.outputs import lined_up
from airflow_edge_provider.steps.measure.profile import ProfileStep, as_baseline
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines, Promotion

if TYPE_CHECKING:
    from airflow_edge_provider.analysis.accuracy import Check


class CellSpec(CellKey):
    optional: bool = False
    budget: Budget = Budget()
    options: dict[str, Any] = {}  # of profiling and of the accuracy gate, with calibration and validation

    def blank(self, status: str, **fields: Any) -> Cell:
        key = {"model": self.model, "device": self.device, "variant": self.variant}
        known = {"optional": self.optional, "status": status, "verified": False}
        return Cell.model_validate(key | known | fields)

    def failed(self, failure: Failure) -> Cell:
        detail = f"{failure.cause.rstrip('.')}. Remedy: {failure.remedy}" if failure.remedy else failure.cause
        found = [finding(failure.status, detail)]
        return self.blank(failure.status, findings=found, failure_id=failure.id)


class _CellNotes(JoinedNotes):
    """Its parts are ``check``, ``profile`` and, where the baseline is another file, ``baseline_check``."""

    baseline: str | None
    unusable: str | None  # why the baseline was left out


class CellWork:
    def __init__(self, spec: CellSpec, artifact: Artifact, work: Workspace, device: DeviceView) -> None:
        self.spec = spec
        self.artifact = artifact
        self._work = work
        self._device = device

    def promotion(self) -> Promotion | None:
        return Baselines(self._work.store).current(self.spec, self.artifact)

    def profile_step(self, model: Artifact, baseline: Artifact | None = None, **more: Any) -> ProfileStep:
        options = self.spec.budget.profile_options(self.spec.options)
        # Real data settles dynamic dimensions, and suits models that random values would break.
        data = None if options.get("shapes") else options.get("validation") or options.get("calibration")
        chosen = options_for(ProfileStep, {"inputs": data, **options, **more})
        return ProfileStep.of(model=model.id, baseline=baseline and baseline.id, **chosen)

    def _check_step(self, model: Artifact) -> InvokeStep:
        return check_step(self._work, model, self.spec.options, self.artifact.details.get("held_out", []))

    def plan(self, baseline: Artifact | None, alpha: float) -> Plan:
        work, device = self._work, self._device
        parts = {"check": self._check_step(self.artifact).plan(work, device)}
        unusable = None
        if baseline and baseline.sha256 != self.artifact.sha256:
            try:
                parts["baseline_check"] = self._check_step(baseline).plan(work, device)
                parts["profile"] = self.profile_step(self.artifact, baseline).plan(work, device)
            except InputError as error:
                parts.pop("baseline_check", None)
                baseline, unusable = None, error.cause
        if "profile" not in parts:
            parts["profile"] = self.profile_step(self.artifact, baseline).plan(work, device)
        parts["profile"].items[0].args["alpha"] = alpha
        return Plan.join(parts, _CellNotes(baseline=baseline.id if baseline else None, unusable=unusable))

    def _with_artifact(self, cell: Cell) -> Cell:
        artifact, source = self.artifact, source_of(self._work, self.artifact)
        fields = artifact.model_dump(include={"sha256", "size_bytes", "commit"})
        return cell.model_copy(update=fields | {"artifact_id": artifact.id, "source_sha256": source.sha256})

    def fail(self, error: EdgebenchError, result: JobResult | None, *related: Record) -> Cell:
        failure = add_failure(self._work, error, self._device.name, result, [self.artifact, *related])
        return self._with_artifact(self.spec.failed(failure))

    def read(self, saved: SavedNotes, result: JobResult, earlier_loss: Loss) -> Cell:
        work, notes = self._work, _CellNotes.model_validate(saved)
        baseline = work.get(notes.baseline, Artifact) if notes.baseline else None
        invocation = self._check_step(self.artifact).record(work, *notes.part(result, "check"))
        accuracy = invocation.accuracy
        assert accuracy
        checked = {"invocation_id": invocation.id, **_figures(accuracy)}
        if rejection := rejection_of(invocation):
            cell = self.fail(rejection, result, invocation).model_copy(update=checked)
            return adding(cell, findings.of_warnings(accuracy.warnings))
        step = self.profile_step(self.artifact, baseline)
        profile = step.read(work, self._device, *notes.part(result, "profile"))
        verified = accuracy.verified and not is_unchecked_quantized(self.artifact)
        cell = with_timing(self._with_artifact(self.spec.blank("ok", **checked, verified=verified)), profile)
        cell = adding(cell, findings.over_budget(cell, self.spec.budget, profile))
        cell = adding(cell, findings.of_sustained(profile, self.spec.budget))
        if baseline and "baseline_check" in notes.parts:
            cell = self._compared(cell, baseline, profile, accuracy, earlier_loss, notes, result)
        elif baseline:  # the same file
            cell = cell.model_copy(update={"baseline_score": cell.score, "loss": earlier_loss})
        return adding(cell, self._remarks(profile, invocation, notes))

    def _compared(
        self,
        cell: Cell,
        baseline: Artifact,
        profile: Profile,
        accuracy: Accuracy,
        earlier_loss: Loss,
        notes: _CellNotes,
        result: JobResult,
    ) -> Cell:
        """The cell, with its findings against a baseline that is another file."""
        work, check, contrast = self._work, self._check_step(baseline), profile.comparison
        invocation = work.keep(as_baseline(check.record(work, *notes.part(result, "baseline_check"))))
        before, max_drop = invocation.accuracy, check.max_accuracy_drop
        assert before and contrast
        total = loss.add(earlier_loss, contrast, before, accuracy)
        found = [*findings.of_latency(contrast), *loss.of_latency(earlier_loss, total, contrast.threshold)]
        found += list(findings.of_accuracy(before, accuracy, max_drop)) or loss.of_accuracy(
            earlier_loss, before, accuracy, max_drop
        )
        baseline_profile = work.get(contrast.baseline_profile_id, Profile)
        found += findings.of_footprint(baseline, self.artifact, baseline_profile, profile)
        found += findings.of_placement(baseline_profile, profile)
        baseline_score, agreement = _figures(before).get("score"), None
        scored = None not in (baseline_score, accuracy.score) and not near_chance(before)
        if on_real_data(accuracy) and not runtime_of(self.artifact, check.runtime).own_check:
            answers = self._answers(baseline, notes, result, scored=scored)
            found += [finding("less_accurate", lost) for lost in answers.lost_classes()]
            tonight = work.get(str(cell.invocation_id), Invocation)
            files = tonight.files | add_damage(work, answers.damage(), AGAINST_BASELINE)
            work.keep(tonight.model_copy(update={"files": files}))
            if not scored:
                found += findings.of_answers(answers.accuracy, max_drop, answers.unmatched_classes())
                agreement = answers.accuracy.agreement
        source = source_of(work, self.artifact)
        changed = self.artifact if source.sha256 == source_of(work, baseline).sha256 else source
        update = {"baseline_score": baseline_score, "baseline_agreement": agreement, "promote_id": changed.id}
        return adding(cell, found).model_copy(update={**update, "loss": total})

    def _answers(self, baseline: Artifact, notes: _CellNotes, result: JobResult, *, scored: bool) -> Check:
        """Tonight's outputs against the baseline's, both from the device."""
        from airflow_edge_provider.analysis.accuracy import check_outputs

        check = self._check_step(self.artifact)
        before = self._check_step(baseline).outputs(self._work, *notes.part(result, "baseline_check"))
        after = check.outputs(self._work, *notes.part(result, "check"))
        limits = AccuracyOptions(**check.model_dump(include=set(AccuracyOptions.model_fields)))
        runs = [InvokeNotes.model_validate(notes.parts[key]) for key in ("baseline_check", "check")]
        data = check.checked_data(self._work, *notes.part(result, "check"))
        sides = lined_up(before, after, runs)
        return check_outputs(*sides, limits, data=data, scored=scored and not check.metric)

    def no_verdict(self, reason: str) -> Finding:
        remedy = f"edgebench promote {self.artifact.id}{store_flag(self._work.store)} starts afresh"
        return finding("inconclusive", f"the baseline cannot be measured beside it: {reason}; {remedy}")

    def _remarks(self, profile: Profile, invocation: Invocation, notes: _CellNotes) -> Iterator[Finding]:
        accuracy = invocation.accuracy
        assert accuracy
        if notes.unusable:
            yield self.no_verdict(notes.unusable)
        if is_unchecked_quantized(self.artifact) and not near_chance(accuracy):
            yield finding(
                "unverified", "its accuracy was never checked on real data; give it calibration or validation"
            )
        elif findings.differs(accuracy):
            yield finding("unverified", f"it differs from its source on random data: {accuracy.reasons[0]}")
        checked = invocation.warnings if on_real_data(accuracy) else []
        yield from findings.of_warnings([*profile.warnings, *checked])


def cell_of_profile(store: Store, profile: Profile) -> Cell:
    """The cell of a task outside a fleet. Its accuracy is that of its artifact when it was built."""
    assert profile.device
    artifact = store.find(profile.parents[0])
    accuracy = artifact.accuracy if isinstance(artifact, Artifact) else None
    cell = CellSpec(model=profile.model, device=profile.device.name, variant=profile.precision).blank(
        "ok",
        findings=[
            *(findings.of_latency(profile.comparison) if profile.comparison else []),
            *findings.of_sustained(profile, Budget()),
        ],
        artifact_id=profile.parents[0],
        sha256=profile.sha256,
        commit=profile.commit,
        verified=bool(accuracy and accuracy.verified and accuracy.passed),
        **(_figures(accuracy) if accuracy else {}),
    )
    return adding(with_timing(cell, profile), findings.of_warnings(accuracy.warnings if accuracy else []))


def _figures(accuracy: Accuracy) -> dict[str, float | str]:
    if not on_real_data(accuracy):
        return {}
    figures = accuracy.model_dump(
        include={"top1_agreement", "agreement", "cosine", "score"}, exclude_none=True
    )
    finite = {name: value for name, value in figures.items() if math.isfinite(value)}
    return finite | accuracy.model_dump(include={"model_task", "metric"})


def with_timing(cell: Cell, profile: Profile) -> Cell:
    fields = {
        "profile_id": profile.id,
        "median_ms": profile.latency_ms.median,
        "median_ci95": profile.latency_ms.ci95,
        "samples_per_s": profile.samples_per_s,
        "generation": profile.generation,
        "shapes": profile.settings.get("shapes", {}),
        "threads": profile.settings.get("threads"),
        "peak_memory_mb": profile.peak_memory_mb,
    }
    if contrast := profile.comparison:
        shared = ("verdict", "ratio", "p_slower", "baseline_ms", "baseline_id", "baseline_profile_id")
        fields |= {name: getattr(contrast, name) for name in shared} | {"ratio_ci95": contrast.ci95}
        fields["p_slower_tail"] = contrast.tail.p_slower if contrast.tail else None
    return cell.model_copy(update=fields)
