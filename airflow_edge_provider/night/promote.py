"""Make an artifact the baseline of its cells."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field

from airflow_edge_provider.engine.step import DeviceView, ModelRef, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, StoreError
from airflow_edge_provider.night.cell import pin_of
from airflow_edge_provider.options import TEMPLATE, Flag
from airflow_edge_provider.records import Artifact, Cell, CellKey, Code, Invocation, Night, Pin
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.builds import is_unchecked_quantized, source_of
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines, Promotion, any_cell, in_force
from airflow_edge_provider.store.history import points_of

log = logging.getLogger(__name__)

_FORCE = "check it on real data first, or promote it by force"


def _objection(artifact: Artifact) -> str | None:
    """Why the artifact becomes a baseline only by force."""
    accuracy = artifact.accuracy
    # Close values on real data do not verify a model, but without a baseline no night would see it change.
    only_task_unknown = accuracy is not None and accuracy.passed and Code.UNKNOWN_TASK in accuracy.codes
    if is_unchecked_quantized(artifact) and not only_task_unknown:
        return "is unverified"
    if accuracy and accuracy.verified and not accuracy.passed:
        return "failed its accuracy check"
    return None


def _cell_objection(store: Store, cell: Cell) -> str | None:
    if cell.status != "ok":
        return f"is {cell.status}"
    return None if cell.verified else _objection(store.get(str(cell.artifact_id), Artifact))


def mark_first_baselines(store: Store, cells: Sequence[Cell]) -> list[Cell]:
    """Set ``pinned`` on each good cell without a baseline. Only a fleet's cells look one up, or get one.

    A baseline of an unknown task may be ruined, and would then hide every later loss. So the first
    verified artifact replaces it.
    """

    def is_first(cell: Cell) -> bool:
        if not cell.source_sha256 or cell.has_error or _cell_objection(store, cell):
            return False
        if cell.baseline_id and not cell.passed_on_real_data:
            return False
        current = Baselines(store).current(cell, store.get(str(cell.artifact_id), Artifact))
        return _is_of_unknown_task(store, current) if current else not cell.baseline_id

    return [cell.model_copy(update={"pinned": is_first(cell)}) for cell in cells]


def _is_of_unknown_task(store: Store, promotion: Promotion) -> bool:
    check = store.find(promotion.invocation_id) if promotion.invocation_id else None
    accuracy = check.accuracy if isinstance(check, Invocation) else None
    return accuracy is not None and Code.UNKNOWN_TASK in accuracy.codes


def pin_baselines(store: Store, night: Night) -> None:
    """The first baselines of a stored night, and the promoted files that it was the first to measure."""
    baselines = Baselines(store)
    for cell in night.cells:
        if cell.pinned:
            baselines.append(cell, pin_of(cell), f"first good artifact, in {night.id}", by_night=True)
        elif pin := cell.confirmed_promotion:
            # Unless it was taken back, or another file was promoted, while the night ran.
            current = baselines.current(cell, promoted := store.get(str(pin.artifact_id), Artifact))
            if (
                current
                and store.get(str(current.artifact_id), Artifact).sha256 == promoted.sha256
                and current.unconfirmed
            ):
                baselines.append(
                    cell, pin, f"{current.reason}, and first measured in {night.id}", by_night=True
                )


class PromoteStep(Step):
    uses_device = False

    model: Annotated[ModelRef, Flag(metavar="ID", form="optional argument")] = Field(
        description="A task's output, an artifact's id, or latest. An exported model also promotes the "
        "variants built from it."
    )
    devices: Annotated[list[str], TEMPLATE, Flag(aliases=("--device",))] = Field(
        [], description="Only on these devices of the fleet file."
    )
    variants: Annotated[list[str], TEMPLATE, Flag(aliases=("--variant",))] = Field(
        [], description="Only in these variants."
    )
    force: bool = Field(
        False, description="Promote it even where it is unverified, was rejected, or has not been measured."
    )

    def _covers(self, cell: CellKey) -> bool:
        devices, variants = self.devices or [cell.device], self.variants or [cell.variant]
        return cell.device in devices and cell.variant in variants

    def plan(self, work: Workspace, device: DeviceView) -> Artifact:
        return self.promote(work)

    def promote(self, work: Workspace) -> Artifact:
        artifact = resolve(work, self.model)
        if work.labels.check:
            return artifact.warned("a check promotes nothing")
        if artifact.check:
            raise InputError(
                f"{artifact.id} was made by a check, which pins nothing",
                "merge the change, and promote the artifact that the next night makes",
            )
        if not self.force and (objection := _objection(artifact)):
            raise InputError(f"{artifact.id} {objection}", _FORCE)
        chosen, refusals = self._choose_cells(work, artifact)
        measured = {str(cell.artifact_id) for cell in chosen if cell.sha256}
        _check_files(work, [artifact, *(work.get(record_id, Artifact) for record_id in sorted(measured))])
        work.commit()
        for promotion in self._pin(work, artifact, chosen):
            log.info("the baseline of %s is now %s", promotion.cell.label, promotion.artifact_id)
        return artifact.warned(
            *(f"not promoted: {text}" for text in refusals), *self._left_behind(work, artifact)
        )

    def _choose_cells(self, work: Workspace, artifact: Artifact) -> tuple[list[Cell], list[str]]:
        """The cells to promote it in, and why others are left out. None where no night has measured it."""
        seen = list(_cells_of(work.store, artifact))
        cells = list(filter(self._covers, seen))
        if not cells and (seen or self.devices or self.variants):
            where = ", ".join(cell.label for cell in seen[:5]) or "no cell yet"
            raise InputError(
                f"none of the chosen cells has measured {artifact.id}", f"it was measured in {where}"
            )
        objections = {cell.key: None if self.force else _cell_objection(work.store, cell) for cell in cells}
        chosen = [cell for cell in cells if not objections[cell.key]]
        refusals = [f"{cell.label} {objections[cell.key]}" for cell in cells if objections[cell.key]]
        if cells and not chosen:
            raise InputError("; ".join(refusals), _FORCE)
        return chosen, refusals

    def _pin(self, work: Workspace, artifact: Artifact, cells: Sequence[Cell]) -> list[Promotion]:
        baselines = Baselines(work.store)
        by = f"{work.labels.dag_id} {work.labels.run_id}" if work.labels.dag_id else "a command"
        reason = f"{'forced' if self.force else 'promoted'} by {by}"
        if cells:
            return [baselines.append(cell, pin_of(cell), reason) for cell in cells]
        pin = Pin(artifact_id=artifact.id)
        return [baselines.append(any_cell(artifact), pin, reason, unconfirmed=not self.force)]

    def _left_behind(self, work: Workspace, artifact: Artifact) -> list[str]:
        """Promoting a build leaves the other cells of its source on their old baselines."""
        source = source_of(work, artifact)
        if source.id == artifact.id:
            return []
        baselines = Baselines(work.store)
        labels = [
            cell.label
            for cell in _cells_of(work.store, source)
            if self._covers(cell)
            and cell.baseline_sha256 not in (None, cell.sha256)
            and (current := baselines.of(cell))
            and work.get(str(current.artifact_id), Artifact).sha256 != cell.sha256
        ]
        if not labels:
            return []
        remedy = f"`edgebench promote {source.id}{store_flag(work.store)}` accepts the whole change"
        return [f"still on the old baseline: {', '.join(labels)}; {remedy}"]

    def undo(self, work: Workspace) -> Artifact:
        """Where this artifact is the baseline, go back to the one before."""
        artifact = resolve(work, self.model)
        baselines = Baselines(work.store)
        family = {artifact.sha256, *(cell.sha256 for cell in _cells_of(work.store, artifact))}
        tops = [stack[-1] for stack in map(in_force, baselines.histories()) if stack]
        mine = [
            top
            for top in tops
            if self._covers(top.cell) and work.get(str(top.artifact_id), Artifact).sha256 in family
        ]
        if not mine:
            raise InputError(
                f"{artifact.id} is the baseline of no such cell", "see `edgebench promote --history`"
            )
        for top in mine:
            baselines.append(top.cell, Pin(artifact_id=None), f"took back {top.artifact_id}")
            log.info("%s is back at its earlier baseline", top.cell.label)
        return artifact


def _check_files(work: Workspace, artifacts: Sequence[Artifact]) -> None:
    """Every night runs a baseline and checks it against its source, so both must be whole."""
    for artifact in artifacts:
        try:
            for needed in (artifact, source_of(work, artifact)):
                work.path(needed.files["model"])
        except StoreError as error:
            raise StoreError(f"{artifact.id} cannot be a baseline: {error.cause}", error.remedy) from error


def _cells_of(store: Store, artifact: Artifact) -> Iterator[Cell]:
    """Each cell that ran this file, or a build of it, as of the last night that it did."""
    seen: set[tuple[str, str, str]] = set()
    for row in store.index("night").rows():
        keys = {
            key for key, point in points_of(row) if artifact.sha256 in (point.sha256, point.source_sha256)
        }
        night = store.find(row["id"]) if keys - seen else None
        if isinstance(night, Night):
            yield from (cell for cell in night.cells if cell.key in keys - seen)
            seen |= keys
