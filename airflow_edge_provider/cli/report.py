"""``report``."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from airflow_edge_provider.cli.output import print_line, working
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Night, words
from airflow_edge_provider.report import night_view
from airflow_edge_provider.report.mlflow_runs import log_night
from airflow_edge_provider.report.night_view import Fleet
from airflow_edge_provider.report.pages import Format, render_as
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.settings import open_store
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import reports, superseded_by

_SUFFIXES: dict[str, Format] = {
    ".html": "html",
    ".htm": "html",
    ".md": "md",
    ".csv": "csv",
    ".json": "json",
    ".xml": "junit",
}


def _latest(store: Store, fleets: Sequence[Fleet]) -> Night:
    """A fleet's current failure comes before another's newer pass."""
    for fleet in fleets:
        return store.get(fleet.latest.id, Night)
    others = [name for name in store.projects() if name != store.project]
    raise InputError(
        f"project {store.project!r} has no night yet",
        "make one with `edgebench run FLEET.yaml`"
        + (f", or give --project, one of: {', '.join(others)}" if others else ""),
    )


def _state(fleet: Fleet) -> str:
    night = fleet.latest
    group = (night.task_id or "").rpartition(".")[0]
    name = " ".join(filter(None, [night.dag_id, group])) or "outside Airflow"
    overdue = ", and none since" if fleet.overdue else ""
    return f"{name}: {night.status} on {words.utc(night.run_at)}{overdue} ({night.id})"


def _latest_with_states(store: Store) -> tuple[Night, list[str]]:
    """The night to show, and each fleet's state where there are several."""
    fleets = night_view.fleets(Reader(store, lambda _: True), store.project)
    night = _latest(store, fleets)
    check = next(reports(store, checks=True), None)
    if check and check["id"] > night.id:
        print_line(f"This is the last night. For the check since, give its id: {check['id']}.", stderr=True)
    return night, list(map(_state, fleets)) if len(fleets) > 1 else []


def format_of(output: Path) -> Format:
    if output.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{output} names no format", f"end it in {', '.join(_SUFFIXES)}, or give --format")
    return _SUFFIXES[output.suffix.lower()]


def write_report(output: Path, text: str, night: Night) -> None:
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}", "choose another --output") from error
    print_line(f"Wrote {output}: {night.id}, {night.status}.", stderr=True)


def report(
    night_id: Annotated[str, typer.Argument(metavar="[NIGHT]", help="A night's id, or latest.")] = "latest",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write. Default: standard output.")
    ] = None,
    format: Annotated[
        Format | None, typer.Option(help="Default: what the file's name ends in, or else md.")
    ] = None,
    samples: Annotated[
        bool, typer.Option("--samples", help="Put the pictures and text that changed most into the HTML.")
    ] = False,
    mlflow_experiment: Annotated[
        str | None, typer.Option(help="Also log the night to this MLflow experiment, unless it is there.")
    ] = None,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a night as one self-contained HTML file, or as Markdown, CSV, JSON or JUnit XML.

    By default it lists each fleet's state, and shows a fleet's current failure or else the newest night.
    It exits with 0 for a failed night too.
    """
    if as_json and not output and format not in (None, "json"):
        raise InputError(f"--json and --format {format} both want standard output", "add --output FILE")
    opened = open_store(store, project)
    night, states = _latest_with_states(opened) if night_id == "latest" else (opened.get(night_id, Night), [])
    opened = opened.for_project(night.project)
    night = opened.with_current_tags(night)
    if later := superseded_by(opened, night):
        print_line(f"This run was cleared and reported again: see {later}.", stderr=True)

    def render(chosen: Format) -> str:
        text = render_as(opened, night, chosen, samples=samples)
        if chosen == "md" and states:
            # Airflow's ids hold no backticks, so a code span keeps them text.
            return "\n".join(["# Fleets", "", *(f"- `{state}`" for state in states), "", text])
        return text

    if output or as_json or format not in (None, "md"):
        for state in states:
            print_line(state, stderr=True)
    if output:
        write_report(output, render(format or format_of(output)), night)
    if as_json or not output:
        sys.stdout.buffer.write(render("json" if as_json else format or "md").encode())
    if mlflow_experiment:
        with working():
            log_night(opened, night, mlflow_experiment, samples=samples)
