"""Invoke and profile one model on several targets. It is one job, so a rented phone is paid for once."""

from __future__ import annotations

import traceback
from typing import Any

from airflow_edge_provider.accuracy.gate import describe_accuracy
from airflow_edge_provider.engine.step import DeviceView, JoinedNotes, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import EdgebenchError, RejectedError
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.records import Value, words
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep

STEPS = ("invoke", "profile")
_QUICK = {"runs": 20, "processes": 1, "settle_s": 0}


class StepResult(Value):
    ok: bool
    detail: str  # its figures, or why it failed
    remedy: str = ""
    warnings: list[str] = []
    traceback: str = ""  # of an error that we did not foresee

    @classmethod
    def of_error(cls, error: Exception) -> StepResult:
        if isinstance(error, EdgebenchError):
            return cls(ok=False, detail=error.cause, remedy=error.remedy)
        return cls(
            ok=False,
            detail=f"{type(error).__name__}: {error}",
            remedy="this is a bug in airflow-edge-provider; please report it",
            traceback="".join(traceback.format_exception(error)),
        )


class Trial(Value):
    results: dict[str, dict[str, StepResult]]  # by target, then by step
    logs: dict[str, str] = {}  # by title


class _Notes(JoinedNotes):
    refused: dict[str, StepResult]  # the parts that could not be planned


class TrialStep(Step):
    """A part that fails is a result, and the other parts go on."""

    model: str
    runtime: str
    targets: list[str]
    target_options: dict[str, Any] = {}
    inputs: str | None = None
    reference: str | None = None  # a classifier

    def _parts(self) -> dict[str, InvokeStep | ProfileStep]:
        shared = self.model_dump(include={"model", "runtime", "target_options", "inputs"})
        checked = {"reference": self.reference, "model_task": "classification"} if self.reference else {}
        parts: dict[str, InvokeStep | ProfileStep] = {}
        for target in self.targets:
            parts[f"{target} invoke"] = InvokeStep.of(**shared, target=target, **checked)
            parts[f"{target} profile"] = ProfileStep.of(**shared, target=target, **_QUICK)
        return parts

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Trial:
        plans, refused = {}, {}
        for key, step in self._parts().items():
            try:
                plans[key] = step.plan(work, device)
            except EdgebenchError as error:
                refused[key] = StepResult.of_error(error)
        return Plan.join(plans, _Notes(refused=refused)) if plans else self._trial(refused, {})

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Trial:
        noted, parts = _Notes.model_validate(notes), self._parts()
        results, logs = dict(noted.refused), {"job": result.log.read_text(errors="replace")}
        for key in noted.parts:
            own_notes, own_result = noted.part(result, key)
            try:
                results[key] = _read(parts[key], work, device, own_notes, own_result)
            except Exception as error:  # noqa: BLE001 - output that we cannot read is what a trial looks for
                results[key] = StepResult.of_error(error)
            for outcome in own_result.outcomes.values():
                for path in sorted(outcome.folder.glob("*.log")):
                    logs[f"{key}: {path.name}"] = path.read_text(errors="replace")
                if outcome.value and not results[key].ok:
                    logs[f"{key}: the device's answer"] = repr(outcome.value)
        return self._trial(results, logs)

    def _trial(self, results: dict[str, StepResult], logs: dict[str, str]) -> Trial:
        by_target = {target: {name: results[f"{target} {name}"] for name in STEPS} for target in self.targets}
        return Trial(results=by_target, logs=logs)


def _read(
    step: InvokeStep | ProfileStep, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult
) -> StepResult:
    if isinstance(step, ProfileStep):
        profile = step.read(work, device, notes, result)
        counts = profile.layers_by_compute_unit or {}
        units = [f"{words.count(count, 'layer')} on {unit}" for unit, count in counts.items()]
        detail = ", ".join([f"median {words.ms(profile.latency_ms.median)}", *units])
        return StepResult(ok=True, detail=detail, warnings=profile.warnings)
    invocation = step.record(work, notes, result)
    accuracy = invocation.accuracy
    assert accuracy
    if not accuracy.passed:
        raise RejectedError(
            f"the outputs are wrong: {'; '.join(accuracy.reasons)}",
            "try another version of the runtime, or of its driver, on the device",
        )
    return StepResult(ok=True, detail=describe_accuracy(accuracy), warnings=invocation.warnings)
