"""Make an artifact the baseline of its cells."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from pydantic import Field

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact, Cell, CellKey, Night
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.steps.base import DeviceView, ModelRef, Step
from airflow_edge_provider.steps.workspace import Workspace
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines, any_cell, standing
from airflow_edge_provider.store.history import points_of

log = logging.getLogger(__name__)

_FORCE = "check it on real data first, or promote it by force"


class PromoteStep(Step):
    uses_device = False

    model: ModelRef = Field(
        description="The artifact. An exported model also promotes the variants built from it."
    )
    devices: list[str] = Field([], description="Only on these devices of the fleet file.")
    variants: list[str] = Field([], description="Only in these variants.")
    force: bool = Field(False, description="Promote it even where it is unverified or was rejected.")

    def _covers(self, cell: CellKey) -> bool:
        return cell.device in (self.devices or [cell.device]) and cell.variant in (
            self.variants or [cell.variant]
        )

    def plan(self, work: Workspace, device: DeviceView) -> Artifact:
        return self.promote(work)

    def promote(self, work: Workspace) -> Artifact:
        artifact = resolve(work, self.model)
        if not self.force and not artifact.verified:
            raise InputError(f"{artifact.id} is unverified", _FORCE)
        if (
            not self.force
            and artifact.accuracy
            and artifact.accuracy.verified
            and not artifact.accuracy.passed
        ):
            raise InputError(f"{artifact.id} failed its accuracy check", _FORCE)
        seen = list(_cells_of(work.store, artifact))
        cells = [cell for cell in seen if self._covers(cell)]
        if not cells and (seen or self.devices or self.variants):
            where = ", ".join(cell.label for cell in seen[:5]) or "no cell yet"
            raise InputError(
                f"none of the chosen cells has measured {artifact.id}", f"it was measured in {where}"
            )
        held = [cell for cell in cells if not self.force and not (cell.status == "ok" and cell.verified)]
        reasons = [f"{cell.label} is {'unverified' if cell.status == 'ok' else cell.status}" for cell in held]
        if cells and len(held) == len(cells):
            raise InputError("; ".join(reasons), _FORCE)
        work.commit()
        chosen: list[tuple[CellKey, str | None]] = [
            (cell, cell.artifact_id) for cell in cells if cell not in held
        ]
        by = f"{work.labels.dag_id} {work.labels.run_id}" if work.labels.dag_id else "a command"
        for cell, artifact_id in chosen or [(any_cell(artifact), artifact.id)]:
            Baselines(work.store).append(
                cell, artifact_id, f"{'forced' if self.force else 'promoted'} by {by}"
            )
            log.info("the baseline of %s is now %s", cell.label, artifact_id)
        skipped = [f"not promoted: {reason}" for reason in reasons]
        return artifact.model_copy(update={"warnings": [*artifact.warnings, *skipped]})

    def undo(self, work: Workspace) -> Artifact:
        """Where this artifact is the baseline, go back to the one before."""
        artifact = resolve(work, self.model)
        baselines = Baselines(work.store)
        family = {artifact.sha256, *(cell.sha256 for cell in _cells_of(work.store, artifact))}
        tops = [stack[-1] for stack in map(standing, baselines.histories()) if stack]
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
            baselines.append(top.cell, None, f"took back {top.artifact_id}")
            log.info("%s is back at its earlier baseline", top.cell.label)
        return artifact


def _cells_of(store: Store, artifact: Artifact) -> Iterator[Cell]:
    """Each cell that ran this file, or a build of it, as of the last night that it did."""
    seen: set[tuple[str, str, str]] = set()
    for row in store.shelf("night").rows():
        keys = {
            key for key, point in points_of(row) if artifact.sha256 in (point.sha256, point.source_sha256)
        }
        night = store.find(row["id"]) if keys - seen else None
        if isinstance(night, Night):
            yield from (cell for cell in night.cells if cell.key in keys - seen)
            seen |= keys
