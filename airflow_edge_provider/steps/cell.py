"""One cell of a fleet in one job: check its accuracy on the device, and time it against its baseline."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.analysis import findings
from airflow_edge_provider.analysis.findings import Budget, finding
from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.records import Accuracy, Artifact, Cell, CellKey, Failure, Finding, Profile
from airflow_edge_provider.steps.base import DeviceView, Plan, part
from airflow_edge_provider.steps.builds import source_of
from airflow_edge_provider.steps.failures import add_failure
from airflow_edge_provider.steps.invoke import InvokeStep, rejection_of
from airflow_edge_provider.steps.profile import ProfileStep
from airflow_edge_provider.steps.workspace import Workspace

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset


class CellSpec(CellKey):
    optional: bool = False
    budget: Budget = Budget()
    options: dict[str, Any] = {}  # of profiling and of the accuracy gate, with calibration and validation

    def blank(self, status: str, **fields: Any) -> Cell:
        key = {"model": self.model, "device": self.device, "variant": self.variant}
        return Cell.model_validate({**key, "optional": self.optional, "status": status, **fields})

    def failed(self, failure: Failure, **fields: Any) -> Cell:
        detail = f"{failure.cause.rstrip('.')}. Remedy: {failure.remedy}" if failure.remedy else failure.cause
        found = [finding(failure.status, detail)]
        return self.blank(failure.status, findings=found, failure_id=failure.id, **fields)


class _CheckStep(InvokeStep):
    """An accuracy check that can leave out the samples that calibrated the model."""

    held_out: list[int] = []

    def dataset(self, work: Workspace, artifact: Artifact) -> Dataset:
        data = super().dataset(work, artifact)
        return data.subset(index for index in self.held_out if index < len(data)) if self.held_out else data


def _only(kind: type[InvokeStep | ProfileStep], options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in kind.model_fields}


class CellWork:
    def __init__(self, spec: CellSpec, artifact: Artifact, work: Workspace, device: DeviceView) -> None:
        self.spec = spec
        self.artifact = artifact
        self._work = work
        self._device = device

    def profile_step(self, model: Artifact, baseline: Artifact | None = None, **more: Any) -> ProfileStep:
        options = self.spec.options
        # Real data settles dynamic dimensions, and suits models that random values would break.
        data = None if options.get("shapes") else options.get("validation") or options.get("calibration")
        chosen = _only(ProfileStep, {"inputs": data, **options, **more})
        return ProfileStep.of(model=model.id, baseline=baseline and baseline.id, **chosen)

    def _check_step(self, model: Artifact) -> _CheckStep:
        options = self.spec.options
        data = options.get("validation") or options.get("calibration") or options.get("inputs")
        held_out = [] if options.get("validation") else self.artifact.details.get("held_out", [])
        # The sizes to profile at say nothing about the sizes of the validation data.
        chosen = _only(InvokeStep, {**options, "inputs": data, **({"shapes": {}} if data else {})})
        reference = source_of(self._work, model)
        return _CheckStep.of(model=model.id, reference=reference.id, held_out=held_out, **chosen)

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
        return Plan.join(parts, baseline=baseline and baseline.id, unusable=unusable)

    def identity(self) -> dict[str, Any]:
        artifact = self.artifact
        return {
            "artifact_id": artifact.id,
            "sha256": artifact.sha256,
            "source_sha256": source_of(self._work, artifact).sha256,
            "size_bytes": artifact.size_bytes,
            "verified": artifact.verified,
        }

    def fail(self, error: EdgebenchError, result: JobResult | None, *related: Any, **fields: Any) -> Cell:
        failure = add_failure(self._work, error, self._device.name, result, [self.artifact, *related])
        return self.spec.failed(failure, **self.identity(), **fields)

    def read(self, notes: dict[str, Any], result: JobResult) -> Cell:
        work = self._work
        baseline = work.get(notes["baseline"], Artifact) if notes["baseline"] else None
        check = self._check_step(self.artifact)
        invocation = check.record(work, *part(notes, result, "check"))
        accuracy = invocation.accuracy
        assert accuracy
        fields = {"invocation_id": invocation.id, **(_figures(accuracy) if accuracy.verified else {})}
        if rejection := rejection_of(invocation):
            return self.fail(rejection, result, invocation, **fields)
        profile = self.profile_step(self.artifact, baseline).read(
            work, self._device, *part(notes, result, "profile")
        )
        cell = self.spec.blank("ok", **self.identity(), **fields, **timing_of(profile))
        found = list(findings.over_budget(cell, self.spec.budget))
        if baseline and "baseline_check" in notes["parts"]:
            before = self._check_step(baseline).record(work, *part(notes, result, "baseline_check")).accuracy
            assert before and profile.comparison
            earlier = work.get(profile.comparison.baseline_profile_id, Profile)
            found += findings.of_latency(profile.comparison)
            found += findings.of_accuracy(before, accuracy, check.max_accuracy_drop)
            found += findings.of_footprint(baseline, self.artifact, earlier, profile)
            found += findings.of_placement(earlier, profile)
        return cell.model_copy(update={"findings": [*found, *self._remarks(profile, accuracy, notes)]})

    def _remarks(self, profile: Profile, accuracy: Accuracy, notes: dict[str, Any]) -> list[Finding]:
        remarks = []
        if notes["unusable"]:
            remarks.append(no_verdict(notes["unusable"], self.artifact))
        if not self.artifact.verified:
            remarks.append(
                finding("unverified", "its accuracy was never checked on real data; give it calibration")
            )
        elif not accuracy.passed:
            remarks.append(
                finding("unverified", f"it differs from its source on random data: {accuracy.reasons[0]}")
            )
        return remarks + [
            finding("note", text) for text in profile.warnings if not text.startswith("unverified")
        ]


def no_verdict(reason: str, candidate: Artifact) -> Finding:
    remedy = f"edgebench promote {candidate.id} starts afresh"
    return finding("inconclusive", f"the baseline cannot be measured beside it: {reason}; {remedy}")


def _figures(accuracy: Accuracy) -> dict[str, float | None]:
    figures = {name: getattr(accuracy, name) for name in ("top1_agreement", "cosine", "score")}
    return {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}


def timing_of(profile: Profile) -> dict[str, Any]:
    fields = {
        "profile_id": profile.id,
        "median_ms": profile.latency_ms.median,
        "median_ci95": profile.latency_ms.ci95,
        "peak_memory_mb": profile.peak_memory_mb,
    }
    if contrast := profile.comparison:
        shared = ("verdict", "ratio", "p_slower", "baseline_ms", "baseline_id", "baseline_profile_id")
        fields |= {name: getattr(contrast, name) for name in shared} | {"ratio_ci95": contrast.ci95}
    return fields
