"""The accuracy checks in a cell's job: tonight's model and its baseline, each with its own interface."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.engine.step import SavedNotes
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, JobError
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.night import evidence, kept_outputs
from airflow_edge_provider.night.accuracy import AccuracyComparison, AccuracyResult, ScoredRun, of_nan
from airflow_edge_provider.night.baseline import (
    Baseline,
    input_aliases,
    interface_changes,
    interface_of,
    is_of_unknown_head,
    own_interface,
    own_options,
)
from airflow_edge_provider.night.kept_outputs import Keeping
from airflow_edge_provider.records import (
    Accuracy,
    AgainstBaseline,
    Artifact,
    Cell,
    Conditions,
    Finding,
    Interface,
    Invocation,
    is_quantized,
)
from airflow_edge_provider.records.findings import adding, finding
from airflow_edge_provider.runtimes.base import runtime_of
from airflow_edge_provider.steps.builds import is_unchecked_quantized, source_of
from airflow_edge_provider.steps.measure.check import AccuracyCheckStep, accuracy_check_step
from airflow_edge_provider.steps.measure.invoke import InvokeNotes, fed_the_same, with_baseline
from airflow_edge_provider.steps.measure.profile import as_baseline

if TYPE_CHECKING:
    from airflow_edge_provider.accuracy.common_terms import ModelOutputs
    from airflow_edge_provider.data.dataset import Dataset

Part = tuple[SavedNotes, JobResult, Keeping | None]


def figures_of(accuracy: Accuracy) -> dict[str, float | str]:
    """For a cell."""
    if not accuracy.on_real_data:
        return {}
    figures = accuracy.model_dump(
        include={"top1_agreement", "agreement", "cosine", "score"}, exclude_none=True
    )
    finite = {name: value for name, value in figures.items() if math.isfinite(value)}
    return finite | accuracy.model_dump(include={"model_task", "metric"})


class Checks:
    def __init__(
        self, work: Workspace, model: Artifact, options: Mapping[str, Any], baseline: Baseline | None
    ) -> None:
        self._work, self._model, self._options, self._baseline = work, model, options, baseline
        self._held_out = model.details.get("held_out", [])
        self.step = accuracy_check_step(work, model, options, self._held_out)
        self._reads_text = bool(runtime_of(model, self.step.runtime).own_check)
        self._data: Dataset | None = None
        self._chosen: list[int] | None = None  # where the device ran only some samples

    @cached_property
    def _pinned(self) -> Artifact:
        assert self._baseline
        return self._work.get(self._baseline.usable or self._baseline.pinned, Artifact)

    @cached_property
    def _earlier(self) -> list[Invocation]:
        found = map(self._work.find, self._baseline.invocations if self._baseline else [])
        return [record for record in found if isinstance(record, Invocation) and record.accuracy]

    @cached_property
    def _interface(self) -> Interface:
        if self._data is None and not self._reads_text:
            self._data = self.step.dataset(self._work, self._model)
        return interface_of(self.step, self._data)

    @cached_property
    def _own_interface(self) -> Interface:
        return own_interface(self._pinned, self._earlier, self._model, self.step, self._interface)

    @property
    def same_as_baseline(self) -> bool:
        return self._pinned.sha256 == self._model.sha256 and self._own_interface == self._interface

    @property
    def aliases(self) -> dict[str, str]:
        return input_aliases(self._pinned, self._model)

    @property
    def baseline_options(self) -> Mapping[str, Any]:
        if self._reads_text:
            return self._options
        return own_options(self._options, self._own_interface, self._interface, self.aliases)

    def baseline_step(self, **changes: object) -> AccuracyCheckStep:
        options = {**self.baseline_options, "for_baseline": True, "aliases": self.aliases, **changes}
        if self._earlier and (pinned := self._earlier[0].accuracy) and not self._reads_text:
            options["meaning"] = pinned.meaning
        return accuracy_check_step(self._work, self._pinned, options, self._held_out)

    def read_model(self, part: Part) -> ScoredRun:
        invocation, outputs = self._read(self.step, part)
        self._data = outputs.data if outputs else None
        self._chosen = InvokeNotes.model_validate(part[0]).chosen
        data = None
        if invocation.accuracy and invocation.accuracy.on_real_data:
            data = outputs.data.fingerprint() if outputs else invocation.files["inputs"].sha256
        return self._run(invocation, outputs, self._interface, data)

    def _read(self, step: AccuracyCheckStep, part: Part) -> tuple[Invocation, ModelOutputs | None]:
        notes, result, keeping = part
        result = kept_outputs.completed(self._work, keeping, result)
        invocation = kept_outputs.recorded(
            self._work, keeping, step.record(self._work, notes, result), result
        )
        if self._reads_text:
            return invocation, None
        outputs = step.model_outputs(self._work, notes, result)
        # What its source's outputs showed holds for its own, however damaged they are.
        settled = step.meaning or (invocation.accuracy.meaning if invocation.accuracy else None)
        return invocation, replace(outputs, settled=settled)

    def _run(
        self, invocation: Invocation, outputs: ModelOutputs | None, interface: Interface, data: str | None
    ) -> ScoredRun:
        conditions = Conditions(
            interface=interface, data=data, output_axes=outputs.example.axes if outputs else {}
        )
        update = {"conditions": conditions, "nan_outputs": outputs.nan_shares() if outputs else {}}
        return ScoredRun(
            self._work.keep(invocation.model_copy(update=update)), (lambda: outputs) if outputs else None
        )

    def with_figures(self, cell: Cell, invocation: Invocation) -> Cell:
        accuracy = invocation.accuracy
        assert accuracy
        figures = figures_of(accuracy)
        if self._is_ready_quantized:
            figures = {key: figures[key] for key in figures.keys() & {"score", "metric", "model_task"}}
        return cell.model_copy(update={"invocation_id": invocation.id, **figures})

    @property
    def _is_ready_quantized(self) -> bool:
        """Its check compares it with itself, or with another quantized file."""
        return is_quantized(source_of(self._work, self._model).precision)

    def judge(
        self, cell: Cell, model: ScoredRun, baseline_part: Part | None, problem: str | None, remedy: str
    ) -> Cell:
        """``problem`` says why a baseline that is another model has no part in the job."""
        baseline, failure = None, None
        if baseline_part:
            try:
                invocation, outputs = self._read(self.baseline_step(), baseline_part)
                assert model.invocation.conditions
                baseline = self._run(
                    as_baseline(invocation), outputs, self._own_interface, model.invocation.conditions.data
                )
            except (InputError, JobError) as error:
                failure = f"the baseline's check failed ({error.cause})"
        result = self._naming_changed_options(self._compare(model, baseline, failure, problem, remedy))
        if baseline and result.baseline and result.evidence == evidence.COMPARED:
            self._work.keep(baseline.invocation.model_copy(update={"accuracy": result.baseline}))
        before = baseline.invocation if baseline else self._earlier[0] if self._earlier else None
        if before and result.baseline and result.evidence != evidence.SAME_FILE:
            self._keep_comparison(model.invocation, before, result)
        unverified = is_unchecked_quantized(self._model) or self._is_ready_quantized
        unverified = unverified or any(found.kind == "unverified" for found in result.findings)
        update = {
            "verified": model.accuracy.verified and not unverified,
            "accuracy_evidence": result.evidence,
            "baseline_score": figures_of(result.baseline).get("score") if result.baseline else None,
            "baseline_agreement": result.agreement,
            "loss": result.loss or cell.loss,
            "control_id": result.control_id,
        }
        found = [*of_nan(model.invocation, before), *result.findings, *self._remarks(model)]
        return adding(cell.model_copy(update=update), found)

    def _naming_changed_options(self, result: AccuracyResult) -> AccuracyResult:
        """A loss may come from how the model is used, and not from its file."""
        found = list(result.findings)
        losses = [at for at, each in enumerate(found) if each.kind in ("less_accurate", "answers_changed")]
        if losses and (changes := interface_changes(self._own_interface, self._interface)):
            first = found[losses[0]]
            detail = f"{first.detail}; it differs from the baseline in {', '.join(changes)}"
            found[losses[0]] = first.model_copy(update={"detail": detail})
        return replace(result, findings=found)

    def _keep_comparison(self, invocation: Invocation, before: Invocation, result: AccuracyResult) -> None:
        """In the model's invocation, for the pages."""
        assert result.baseline
        own = runtime_of(self._model, self.step.runtime).own_check
        damage = own.changed_answers(self._work, before, invocation) if own else result.damage
        against = AgainstBaseline(
            artifact_id=self._pinned.id, score=result.baseline.score, findings=result.findings
        )
        self._work.keep(with_baseline(self._work, invocation, against, damage))

    def _compare(
        self,
        model: ScoredRun,
        baseline: ScoredRun | None,
        failure: str | None,
        problem: str | None,
        remedy: str,
    ) -> AccuracyResult:
        if not self._baseline:
            return AccuracyResult(evidence.NO_BASELINE)
        if not model.accuracy.on_real_data:
            control = self._earlier[0] if self._earlier else (baseline or model).invocation
            kind = evidence.missing(f"{failure}; {remedy}") if failure else evidence.NO_DATA
            return AccuracyResult(kind, control_id=control.id)
        same_data = (earlier for earlier in self._earlier if self._on_same_data(earlier, model, baseline))
        record = None
        if stored := next(same_data, None):
            stored = self._without_doubtful_score(stored)
            record = ScoredRun(
                stored, None if self._reads_text else cache(partial(self._stored_outputs, stored))
            )
        comparison = AccuracyComparison(
            model,
            limits=self.step,
            record=record,
            # The first is the one that was pinned, and the newest follows it.
            earlier=self._earlier[:2][-1] if self._earlier else None,
            earlier_loss=self._baseline.loss,
            arrays=self._data is not None and self._data.samples is None,
            remedy=remedy,
        )
        if failure:
            return comparison.not_compared(failure)
        if baseline:
            return comparison.side_by_side(baseline)
        if problem:
            return comparison.against_record(f"the baseline cannot run ({problem})")
        return comparison.of_same_file()

    def _without_doubtful_score(self, record: Invocation) -> Invocation:
        """An mAP that names no head may rest on a wrong one. Its stored outputs are then scored anew."""
        accuracy = record.accuracy
        if not (accuracy and is_of_unknown_head(accuracy) and self._work.has(record.files["outputs"])):
            return record
        return record.model_copy(update={"accuracy": accuracy.model_copy(update={"score": None})})

    def _on_same_data(self, earlier: Invocation, model: ScoredRun, baseline: ScoredRun | None) -> bool:
        tonight = model.invocation
        if earlier.format == tonight.format and earlier.settings.get("scoring") != tonight.settings.get(
            "scoring"
        ):
            return False  # its score was made by another method
        if earlier.conditions and tonight.conditions:
            return earlier.conditions.data == tonight.conditions.data
        run = baseline or model
        return fed_the_same(self._work, earlier, run.invocation, run.outputs)

    def _stored_outputs(self, record: Invocation) -> ModelOutputs:
        from airflow_edge_provider.accuracy.common_terms import ModelOutputs
        from airflow_edge_provider.data.outputs import open_outputs, split_outputs

        work, tonight = self._work, self._data
        assert tonight is not None
        if not work.has(record.files["outputs"]):
            raise InputError("the store no longer has the outputs that it recorded")
        step = self.baseline_step(runtime=None)
        data = tonight.changed(classes=self._own_interface.classes)
        if any(one.is_file or one.tokens for one in tonight.samples or ()):  # it saw them in its own way
            data = step.dataset(work, self._pinned).subset(self._chosen or range(len(tonight)))
        arrays = open_outputs(work.path(record.files["outputs"]))
        axes: Mapping[str, int | None] = {spec.name: 0 for spec in self._pinned.output_specs}
        axes = record.conditions.output_axes if record.conditions else axes
        return ModelOutputs(partial(split_outputs, arrays, axes, len(tonight)), 1, data, step, step.meaning)

    def _remarks(self, model: ScoredRun) -> Iterator[Finding]:
        accuracy = model.accuracy
        explained = accuracy.on_real_data and not accuracy.verified  # by a warning of tonight's check
        if self._is_ready_quantized:
            detail = f"it came as {self._model.precision}, so no FP32 model shows what quantizing cost it"
            yield finding("unverified", f"{detail}; make that the model's source, and this a variant's")
        elif (is_unchecked_quantized(self._model) and not explained) or (
            is_quantized(self._model.precision) and not accuracy.on_real_data
        ):
            yield finding(
                "unverified", "it was built without a check on real data; give it calibration or validation"
            )
        elif accuracy.differs and not model.invocation.nan_outputs:
            detail = f"it differs from its source on random data: {accuracy.reasons[0]}"
            yield finding("unverified", f"{detail}; give it validation, to see whether that matters")
