"""``promote``."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from airflow_edge_provider.cli import flags
from airflow_edge_provider.cli.output import print_json, print_line, print_table, working
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.night.promote import PromoteStep
from airflow_edge_provider.records import ID_PATTERN, Artifact
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.settings import open_store
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.baselines import Baselines, in_force


def _print_history(store: Store, as_json: bool) -> None:
    histories = sorted(Baselines(store).histories(), key=lambda history: history[0].cell.key)
    promotions = [promotion for history in histories for promotion in history]
    if as_json:
        print_json([promotion.to_dict() for promotion in promotions])
        return
    states = {current.id: "baseline" for history in histories for current in in_force(history)[-1:]}
    rows = [
        (*entry.cell.key, entry.artifact_id, states.get(entry.id, ""), entry.reason) for entry in promotions
    ]
    print_table(("model", "device", "variant", "id", "state", "why"), rows)


@flags.with_options_of(PromoteStep)
def promote(
    *,
    undo: Annotated[bool, typer.Option("--undo", help="Go back to the baseline before this one.")] = False,
    history: Annotated[bool, typer.Option("--history", help="List every cell's promotions.")] = False,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Make an artifact the baseline of the cells that measured it.

    An exported model also promotes the variants that were built from it.
    """
    opened, model = open_store(store, project), options["model"]
    if history == (model is not None):
        raise InputError(
            "give either an artifact or --history", "`edgebench log --kind artifact` lists the ids"
        )
    if history:
        _print_history(opened, as_json)
        return
    if project is None and ID_PATTERN.fullmatch(str(model)):  # as a night's summary prints it
        opened = opened.for_project(opened.get(str(model), Artifact).project)
    step = flags.step_from(PromoteStep, options)
    with scratch_folder() as scratch, working():
        work = Workspace(opened, scratch)
        artifact = step.undo(work) if undo else step.promote(work)
    if as_json:
        print_json(artifact.to_dict())
    else:
        print_line(
            f"{'Took back' if undo else 'Promoted'} {artifact.id} ({artifact.model}, {artifact.precision})."
        )
    for warning in artifact.warnings:
        print_line(f"Warning: {warning}", "yellow", stderr=True)
