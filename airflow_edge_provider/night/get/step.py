"""Choose an artifact, and write its files and its manifest to a folder."""

from __future__ import annotations

import logging
from itertools import chain
from typing import Annotated, Self

from pydantic import Field, model_validator

from airflow_edge_provider.engine.step import DeviceView, ModelRef, Source, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import GateError, InputError
from airflow_edge_provider.night.get.folder import write_model
from airflow_edge_provider.night.get.manifest import Manifest, manifest_of
from airflow_edge_provider.night.judging import contenders
from airflow_edge_provider.options import TEMPLATE, Flag
from airflow_edge_provider.records import ID_PATTERN, Artifact, CellKey, Night, words
from airflow_edge_provider.report.attention import ship_objection
from airflow_edge_provider.settings import store_flag
from airflow_edge_provider.steps.artifacts import resolve
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.backend import open_backend
from airflow_edge_provider.store.baselines import Baselines
from airflow_edge_provider.store.history import find_cell, nights, points_of

log = logging.getLogger(__name__)


class GetStep(Step):
    """Write a model with its weights, and a manifest of where it came from and how it ran."""

    uses_device = False

    model: Annotated[ModelRef | None, Flag(metavar="ID", form="optional argument")] = Field(
        None, description="A task's output, an artifact's id, or latest."
    )
    best: Annotated[str | None, TEMPLATE, Flag(metavar="MODEL/DEVICE")] = Field(
        None, description="Instead: the last night's best variant of MODEL/DEVICE, if it passed."
    )
    baseline: Annotated[str | None, TEMPLATE, Flag(metavar="MODEL/DEVICE/VARIANT")] = Field(
        None, description="Instead: the pinned model of MODEL/DEVICE/VARIANT."
    )
    output_dir: Annotated[Source, Flag(metavar="FOLDER", aliases=("--output", "-o"), form="flag")] = Field(
        min_length=1, description="The folder to write, or an object-store URL."
    )
    force: bool = Field(False, description="Write a file that failed its night or its check.")

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if sum(map(bool, (self.model, self.best, self.baseline))) != 1:
            raise ValueError("give one of an artifact, best and baseline")
        if isinstance(self.model, str) and self.model != "latest" and not ID_PATTERN.fullmatch(self.model):
            raise ValueError(f"{self.model!r} is not an artifact's id; `edgebench log` lists them")
        return self

    def plan(self, work: Workspace, device: DeviceView) -> Artifact:
        return self.write(work)[0]

    def write(self, work: Workspace) -> tuple[Artifact, Manifest]:
        store, warnings = work.store, list[str]()
        model = self.model or ""
        if self.best:
            model, warnings = _best(store, self.best, self.force)
        elif self.baseline:
            model = _pinned(store, self.baseline)
        artifact = resolve(work, model)
        manifest = manifest_of(work, artifact, warnings)
        if not self.force:
            _refuse_failed(store.for_project(artifact.project), manifest)
        folder = open_backend(self.output_dir, store.options_for(self.output_dir), "the output")
        write_model(work, artifact, manifest, folder)
        return artifact.with_warnings(manifest.warnings), manifest


def _refuse_failed(store: Store, manifest: Manifest) -> None:
    if errors := [found for found in manifest.findings if found.blocks]:
        more = f" (and {len(errors) - 1} more)" if errors[1:] else ""
        raise GateError(
            f"{manifest.artifact_id} did not pass {errors[0].night_id}. {errors[0]}{more}",
            f"see `edgebench show {errors[0].night_id}{store_flag(store)}`; "
            "accept the change with `edgebench promote`, or write the file anyway with --force",
        )


def _best(store: Store, name: str, force: bool) -> tuple[str, list[str]]:
    """The winner's id, and warnings. An earlier night never stands in for a last one that failed."""
    row, key = find_cell(store, name, 2)
    night = store.get(row["id"], Night)
    cells = [cell for cell in night.cells if cell.key[:2] == key[:2]]
    where = f"on the night of {words.utc(row['run_at'])} ({night.id})"
    remedy = "take the pinned model with --baseline MODEL/DEVICE/VARIANT, or any artifact by its id"
    # Without a best one, the fastest may have been promoted since, or be written by force.
    fastest = [cell for cell in contenders(cells)[:1] if cell.verified]
    winner = next(chain((cell for cell in cells if cell.best), fastest), None)
    if winner is None:
        states = ", ".join(f"{cell.variant} is {words.label_of(cell.outcome)}" for cell in cells)
        remedy = f"give the model validation data if it has none, and run a night; or {remedy}"
        raise GateError(f"{name} has no best variant that passed on real data {where}: {states}", remedy)
    # Errors are left to _refuse_failed, which knows of promotions and of the file's other cells.
    doubts = [found for found in winner.findings if found.kind == "unverified"]
    if not force and (objection := ship_objection(winner.model_copy(update={"findings": doubts}))):
        raise GateError(
            f"the best variant of {name} {where}, {winner.variant}, did not pass. {objection}", remedy
        )
    warnings = [
        f"{cell.variant} was not a candidate: it is {words.label_of(cell.outcome)}"
        for cell in cells
        if cell is not winner and (cell.status != "ok" or cell.has_error)
    ]
    log.info("%s was the best variant %s", winner.variant, where)
    return str(winner.artifact_id), warnings


def _pinned(store: Store, name: str) -> str:
    baselines = Baselines(store)
    # Baselines outlive the nights that gc prunes.
    keys = (history[0].cell.key for history in baselines.histories())
    key = next((key for key in keys if "/".join(key) == name), None) or find_cell(store, name, 3)[1]
    cell = CellKey(model=key[0], device=key[1], variant=key[2])
    ran = (point.artifact_id for night in nights(store) for _, point in points_of(night, [key]))
    last = next(filter(None, ran), None)
    promotion = baselines.current(cell, store.get(last, Artifact)) if last else baselines.of(cell)
    if promotion is None:
        raise InputError(f"{name} has no baseline", "see `edgebench promote --history`")
    return str(promotion.artifact_id)
