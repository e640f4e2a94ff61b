"""``show``, ``log`` and ``tag``. They import neither Airflow nor any runtime."""

from __future__ import annotations

from typing import Annotated

import typer

from airflow_edge_provider.cli.describe import headline, print_record, tags_of
from airflow_edge_provider.cli.flags import parse_pairs
from airflow_edge_provider.cli.output import print_json, print_line, print_table
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption, show_settings
from airflow_edge_provider.devices.base import device_name
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import KINDS, Record
from airflow_edge_provider.settings import open_store
from airflow_edge_provider.store import Store

_ID_HELP = "A record's id, or latest for the project's newest record."


def _record_id(store: Store, text: str) -> str:
    if text != "latest":
        return text
    for row in store.rows():
        return row["id"]
    raise InputError(f"project {store.project!r} has no records yet", "check --store and --project")


def show(
    record_id: Annotated[str | None, typer.Argument(metavar="[ID]", help=_ID_HELP)] = None,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the store and project in force, and where each setting comes from; or, with an id, that record."""
    if record_id is None:
        show_settings(store, project, as_json)
        return
    opened = open_store(store, project)
    print_record(opened.with_current_tags(opened.get(_record_id(opened, record_id), Record)), as_json)


def log(
    model: Annotated[str | None, typer.Option(help="Only records of this model.")] = None,
    device: Annotated[str | None, typer.Option(help="Only records from this device.")] = None,
    kind: Annotated[str | None, typer.Option(help="Only this kind.", metavar="|".join(KINDS))] = None,
    name: Annotated[str | None, typer.Option(help="Only records with this name.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option(help="Only records with this tag.", metavar="KEY=VALUE")
    ] = None,
    checks: Annotated[bool, typer.Option("--checks", help="Also the records of checks.")] = False,
    limit: Annotated[int, typer.Option(min=0, help="The most records to list; 0 lists all.")] = 100,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the project's records, newest first."""
    opened = open_store(store, project)
    rows = opened.rows(
        kind=kind,
        tags=parse_pairs(tag),
        checks=checks,
        model=model,
        name=name,
        device=device and device_name(device),
    )
    records = opened.open_rows(rows, limit or None)
    if as_json:
        print_json([record.to_dict() for record in records])
    elif records:
        print_table(("id", "model", "device", "result", "name", "tags"), map(_row, records))
    else:
        print_line(f"No such records in project {opened.project!r}.")
    if next(rows, None):
        print_line(f"These are the newest {limit}; --limit 0 lists all.", stderr=True)


def _row(record: Record) -> list[str | None]:
    device = record.where
    model = getattr(record, "model", None)
    result = f"{'check: ' if record.check else ''}{headline(record)}"
    return [record.id, model, device, result, record.name or "", tags_of(record)]


def tag(
    record_id: Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP)],
    pairs: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Tags to set.")] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="KEY", help="A tag to remove.")] = None,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set or remove a record's tags."""
    changes: dict[str, str | None] = {**dict.fromkeys(remove or ()), **parse_pairs(pairs, "the tag")}
    if not changes:
        raise InputError("there is no tag to set or remove", "give KEY=VALUE, or --remove KEY")
    opened = open_store(store, project)
    print_record(opened.tag(_record_id(opened, record_id), changes), as_json)
