"""``gc``."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.filesize import decimal

from airflow_edge_provider.cli.output import print_json, print_line, working
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.settings import open_store
from airflow_edge_provider.store.gc import prune


def gc(
    older_than_days: Annotated[
        float, typer.Option(min=0, max=36500, help="Remove the project's records older than this.")
    ] = 90,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    store: StoreOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove old records, and the files that no record needs.

    Baselines, whatever a kept record needs, and anything under a day old always stay.
    """
    with working():
        pruned = prune(open_store(store, project), older_than_days, dry_run=dry_run)
    if as_json:
        print_json(pruned.to_dict())
    else:
        print_line(
            f"{'Would remove' if dry_run else 'Removed'} {len(pruned.records)} records "
            f"and {pruned.files} files ({decimal(pruned.freed_bytes)}); {pruned.kept_records} records stay."
        )
