"""One cell of a fleet in one job: its accuracy and its speed, each compared with its baseline's."""

from __future__ import annotations

from typing import Any, Literal

from airflow_edge_provider.accuracy.findings import of_warnings
from airflow_edge_provider.engine.failures import add_failure
from airflow_edge_provider.engine.step import DeviceView, JoinedNotes, Plan, SavedNotes
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import EdgebenchError, InputError, JobError, RejectedError
from airflow_edge_provider.jobs import JobResult
from airflow_edge_provider.night import evidence, kept_outputs, layer_pass, loss, speed
from airflow_edge_provider.night.baseline import Baseline
from airflow_edge_provider.night.budget import Budget, of_sustained, over_budget
from airflow_edge_provider.night.checks import Checks, Part, figures_of
from airflow_edge_provider.night.kept_outputs import Keeping
from airflow_edge_provider.night.layer_pass import LayerNotes
from airflow_edge_provider.records import Artifact, Cell, CellKey, Failure, Message, Pin, Profile, Record
from airflow_edge_provider.records.findings import adding, finding
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.steps.builds import source_of
from airflow_edge_provider.steps.measure.invoke import InvokeNotes, InvokeStep, rejection_of
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.measure.subjects import Subject
from airflow_edge_provider.steps.measure.timed import timed_subject
from airflow_edge_provider.store import Store

CELL_ERRORS = (InputError, JobError, RejectedError)  # the others concern the whole device or store
# Whether checks run all samples; run all and keep the outputs; or may also reuse those that were kept.
OutputsPolicy = Literal["compute", "keep", "reuse"]


class CellSpec(CellKey):
    optional: bool = False
    budget: Budget = Budget()
    options: dict[str, Any] = {}  # of profiling and of the accuracy gate, with calibration and validation

    def blank(self, status: str, **fields: Any) -> Cell:
        key = {"model": self.model, "device": self.device, "variant": self.variant}
        known = {"optional": self.optional, "status": status, "verified": False}
        return Cell.model_validate(key | known | fields)

    def failed(self, failure: Failure) -> Cell:
        return with_failure(self.blank(failure.status), failure)


def with_failure(cell: Cell, failure: Failure) -> Cell:
    """It keeps what the other parts of its job found."""
    detail = f"{failure.cause.rstrip('.')}. Remedy: {failure.remedy}" if failure.remedy else failure.cause
    found = [finding(failure.status, detail), *cell.findings]
    update = {"status": failure.status, "findings": found, "failure_id": failure.id, "verified": False}
    return cell.model_copy(update=update)


class _Notes(JoinedNotes):
    """Its parts are ``check``, ``profile`` and, where the baseline is another model, ``baseline_check``."""

    unchecked: str | None  # why the baseline has no check
    untimed: str | None  # why it is not timed
    less_work: str | None  # why its timing is no measure for the model
    keeping: dict[str, Keeping]  # by part, for the checks whose outputs may be kept
    layers: LayerNotes | None

    def check(self, result: JobResult, key: str) -> Part:
        return *self.part(result, key), self.keeping.get(key)


class CellWork:
    def __init__(
        self,
        spec: CellSpec,
        artifact: Artifact,
        baseline: Baseline | None,
        work: Workspace,
        device: DeviceView,
    ) -> None:
        self._spec, self._artifact, self._baseline = spec, artifact, baseline
        self._work, self._device = work, device
        self._checks = Checks(work, artifact, spec.options, baseline)
        self.may_retry = False  # whether it failed in a way that another try could mend

    def _profile_step(self, **more: Any) -> ProfileStep:
        return speed.profile_step(self._artifact, self._spec.options, self._spec.budget, **more)

    def _baseline_subject(self) -> tuple[Subject, bool]:
        assert self._baseline
        step = speed.profile_step(self._artifact, self._checks.baseline_options, self._spec.budget)
        return speed.baseline_subject(self._work, self._device, self._baseline, step, self._checks.aliases)

    def plan(self, alpha: float, outputs: OutputsPolicy) -> Plan:
        work, device, baseline, step = self._work, self._device, self._baseline, self._profile_step()
        parts: dict[str, Plan] = {}
        keeping: dict[str, Keeping] = {}

        def add_check(key: str, check: InvokeStep) -> None:
            plan, notes = check.plan(work, device), None
            if outputs != "compute":
                # A baseline's check reads no labels, so the hash of the model's data stands for both.
                scope = self._spec.device, InvokeNotes.model_validate(parts.get("check", plan).notes).data
                plan, notes = kept_outputs.plan(work, check, plan, scope, reuse=outputs == "reuse")
            parts[key] = plan
            if notes:
                keeping[key] = notes

        add_check("check", self._checks.step)
        subjects = [timed_subject(work, self._artifact, step, device)]
        unchecked = untimed = baseline.problem if baseline else None
        less_work = None
        if baseline and baseline.usable and not self._checks.same_as_baseline:
            try:
                chosen = InvokeNotes.model_validate(parts["check"].notes).chosen
                add_check("baseline_check", self._checks.baseline_step(chosen=chosen))
            except InputError as error:
                unchecked = error.cause
            try:
                other, own_sizes = self._baseline_subject()
            except InputError as error:
                untimed = error.cause
            else:
                own = subjects[0]
                less_work = speed.less_work(other, own, own_sizes=own_sizes and bool(step.shapes))
                if (other.artifact.sha256, other.shapes) != (own.artifact.sha256, own.shapes):
                    subjects.insert(0, other)
        baseline_id = baseline.usable if baseline and not untimed else None
        may_skip_layers = step.layers and len(subjects) == 1
        layers = layer_pass.look_up(work, subjects[0], self._spec.device) if may_skip_layers else None
        usual_ms = layers.last.usual_ms if layers and layers.last else None
        parts["profile"] = step.plan_subjects(
            subjects, baseline_id, device, alpha, usual_ms=usual_ms, brief=not self._spec.budget.needs_timing
        )
        notes = _Notes(
            unchecked=unchecked, untimed=untimed, less_work=less_work, keeping=keeping, layers=layers
        )
        return Plan.join(parts, notes)

    def needs_whole_run(self, saved: SavedNotes, result: JobResult) -> bool:
        """Whether the job ran only a few samples of a model, which did not confirm its kept outputs."""
        notes = _Notes.model_validate(saved)
        doubts = [  # a list, since each check notes its own doubt for later nights
            kept_outputs.needs_whole_run(self._work, keeping, notes.part(result, key)[1])
            for key, keeping in notes.keeping.items()
        ]
        return any(doubts)

    def baseline_failure(self, saved: SavedNotes, result: JobResult) -> str | None:
        """Why the baseline cannot run: the model ran, and every part that the baseline is in failed."""
        notes = _Notes.model_validate(saved)
        problems = {
            key: next(
                filter(None, (item.problem for item in notes.part(result, key)[1].outcomes.values())), None
            )
            for key in notes.parts
        }
        timed = problems["profile"]
        if problems["check"] or not timed or notes.untimed or timed.kind == "offline":
            return None
        problem = timed if notes.unchecked else problems.get("baseline_check")
        return problem.cause if problem else None

    def _blank(self) -> Cell:
        artifact, source = self._artifact, source_of(self._work, self._artifact)
        fields = artifact.model_dump(include={"sha256", "size_bytes", "commit", "precision"})
        return self._spec.blank("ok", **fields, artifact_id=artifact.id, source_sha256=source.sha256)

    def _with_baseline(self, cell: Cell) -> Cell:
        if not (baseline := self._baseline):
            return cell.model_copy(update={"speed_evidence": evidence.NO_BASELINE})
        work = self._work
        pinned, source = work.get(baseline.pinned, Artifact), source_of(work, self._artifact)
        changed = self._artifact if source.sha256 == source_of(work, pinned).sha256 else source
        update = {
            "baseline_id": baseline.usable or pinned.id,
            # A rebuild stands for the pinned file, so that its history goes on across an upgrade.
            "baseline_sha256": pinned.sha256,
            "promote_id": changed.id,
            "loss": baseline.loss,
        }
        return cell.model_copy(update=update)

    def fail(
        self, error: EdgebenchError, result: JobResult | None, cell: Cell | None = None, *related: Record
    ) -> Cell:
        self.may_retry = error.retry
        failure = add_failure(self._work, error, self._device.name, result, [self._artifact, *related])
        return with_failure(cell or self._blank(), failure)

    def read(self, saved: SavedNotes, result: JobResult) -> Cell:
        """Accuracy and speed are read apart, so that a failure of one does not lose the other."""
        notes, cell = _Notes.model_validate(saved), self._with_baseline(self._blank())
        remedy = f"edgebench promote {self._artifact.id}{store_flag(self._work.store)} starts afresh"
        errors: list[EdgebenchError] = []
        warnings: list[Message] = []
        try:
            run = self._checks.read_model(notes.check(result, "check"))
            if rejection := rejection_of(run.invocation):
                rejected = self._checks.with_figures(self._blank(), run.invocation)
                rejected = adding(rejected, of_warnings(run.accuracy.coded_warnings))
                return self.fail(rejection, result, rejected, run.invocation)
            part = notes.check(result, "baseline_check") if "baseline_check" in notes.parts else None
            cell = self._checks.with_figures(cell, run.invocation)
            cell = self._checks.judge(cell, run, part, notes.unchecked, remedy)
            warnings += run.invocation.coded_warnings if run.accuracy.on_real_data else []
        except CELL_ERRORS as error:
            errors.append(error)
        profile_notes, timed = notes.part(result, "profile")
        try:
            profile = self._profile_step().read(self._work, self._device, profile_notes, timed)
        except CELL_ERRORS as error:
            return self.fail([*errors, error][0], result, cell)
        profile = layer_pass.recorded(self._work, notes.layers, profile, timed)
        cell = self._with_speed(cell, profile, notes, remedy)
        if errors:
            return self.fail(errors[0], result, cell)
        budget = self._spec.budget
        found = [*over_budget(cell, budget, profile), *of_sustained(profile, budget)]
        return self._confirming(adding(cell, [*found, *of_warnings([*profile.coded_warnings, *warnings])]))

    def _with_speed(self, cell: Cell, profile: Profile, notes: _Notes, remedy: str) -> Cell:
        cell = speed.with_timing(cell, profile)
        if not (baseline := self._baseline):
            return cell
        if notes.untimed:
            return speed.against_record(
                self._work, cell, baseline.unable_to_run(notes.untimed), profile, remedy
            )
        cell = speed.side_by_side(self._work, cell, baseline, profile)
        if notes.less_work:
            return cell.model_copy(
                update={"speed_evidence": evidence.missing(f"{notes.less_work}; {remedy}")}
            )
        return cell

    def _confirming(self, cell: Cell) -> Cell:
        """A file that was promoted unmeasured is the baseline for good, once it was compared."""
        if not (self._baseline and self._baseline.replaced):
            return cell
        undo = f"edgebench promote {self._artifact.id} --undo{store_flag(self._work.store)}"
        detail = (
            f"it was promoted unmeasured, so it is compared with the baseline before it; {undo} goes back"
        )
        cell = adding(cell, [finding("note", detail)])
        if evidence.judge(cell.speed_evidence, cell.accuracy_evidence):
            return cell
        return cell.model_copy(update={"confirmed_promotion": pin_of(cell)})

    def _baseline_alone(self) -> ProfileStep:
        return self._profile_step(layers=False, energy=False, min_runs=None, duration_s=None, rate_hz=None)

    def plan_second_timing(self, cell: Cell) -> Plan:
        """Of the file that shows whether the device changed: the baseline, where it was timed."""
        step = self._baseline_alone()
        if cell.baseline_profile_id in (None, cell.profile_id):
            return step.plan(self._work, self._device)
        return step.plan_subjects([self._baseline_subject()[0]], None, self._device)

    def read_second_timing(self, saved: SavedNotes, result: JobResult) -> Profile:
        return self._baseline_alone().read(self._work, self._device, saved, result)


def pin_of(cell: Cell) -> Pin:
    """The cell's artifact as a baseline."""
    ids = cell.model_dump(include={"artifact_id", "invocation_id", "profile_id"})
    return Pin(**ids, loss=loss.carried_on(cell))


def cell_of_profile(store: Store, profile: Profile) -> Cell:
    """The cell of a task outside a fleet. Its accuracy is that of its artifact when it was built."""
    assert profile.device
    artifact = store.find(profile.parents[0])
    accuracy = artifact.accuracy if isinstance(artifact, Artifact) else None
    outputs = profile.comparison.accuracy if profile.comparison else None
    cell = CellSpec(model=profile.model, device=profile.device.name, variant=profile.precision).blank(
        "ok",
        artifact_id=profile.parents[0],
        sha256=profile.sha256,
        commit=profile.commit,
        verified=bool(accuracy and accuracy.verified and accuracy.passed),
        speed_evidence=evidence.NO_BASELINE,
        accuracy_evidence=evidence.COMPARED if outputs and outputs.on_real_data else evidence.NO_DATA,
        **(figures_of(accuracy) if accuracy else {}),
    )
    found = [
        *of_sustained(profile, Budget()),
        *of_warnings(accuracy.coded_warnings if accuracy else []),
    ]
    return adding(speed.with_timing(cell, profile), found)
