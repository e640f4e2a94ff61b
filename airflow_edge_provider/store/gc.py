"""Prune a project by age. Nothing that a kept record or a baseline needs is removed."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import PurePosixPath
from typing import NamedTuple

from airflow_edge_provider.errors import StoreError
from airflow_edge_provider.records import ID_PATTERN, Value, new_id
from airflow_edge_provider.store.backend import Entry
from airflow_edge_provider.store.baselines import Baselines, standing
from airflow_edge_provider.store.store import Store, age_key

# A running step has written its files but not yet its record.
GRACE_S = 86400


class Pruned(Value):
    dry_run: bool
    records: list[str]
    files: int
    freed_bytes: int
    kept_records: int


class _Node(NamedTuple):
    entry: Entry
    mentions: set[str]  # the ids of other records, wherever they stand in it
    blobs: set[str]


def _read_records(store: Store, known: Iterable[str] = ()) -> dict[str, _Node]:
    """The records of every project, as raw JSON, so that fields from a later release count too."""

    def node(entry: Entry) -> _Node:
        text = (store.backend.read(entry.key) or b"{}").decode(errors="replace")
        try:
            blobs = {blob["sha256"] for blob in json.loads(text).get("files", {}).values()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"{store.backend.uri(entry.key)} is damaged, so what it needs is unknown"
            raise StoreError(cause, "restore or delete it, then run gc again") from error
        return _Node(entry, {match.group() for match in ID_PATTERN.finditer(text)}, blobs)

    skipped = set(known)
    entries = {
        name: entry
        for entry in store.backend.walk("projects")
        if entry.key.split("/")[2] == "records"
        and ID_PATTERN.fullmatch(name := PurePosixPath(entry.key).stem)
        and name not in skipped
    }
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(entries, pool.map(node, entries.values()), strict=True))


def _needed(nodes: dict[str, _Node], roots: Iterable[str]) -> set[str]:
    kept, pending = set(), list(roots)
    while pending:
        if (name := pending.pop()) in nodes and name not in kept:
            kept.add(name)
            pending += nodes[name].mentions
    return kept


def prune(store: Store, older_than_days: float, *, dry_run: bool = False) -> Pruned:
    cutoff = datetime.now(UTC) - timedelta(days=max(older_than_days, GRACE_S / 86400))
    oldest = age_key(new_id("cutoff", cutoff))
    nodes = _read_records(store)
    files = store.backend.walk("files")
    nodes |= _read_records(store, known=nodes)  # what was written meanwhile may use an old file
    tags = {name for name in nodes if name.startswith("tag-")}
    own = {name for name, node in nodes.items() if node.entry.key.startswith(f"{store.key}/")}
    roots = [name for name in nodes.keys() - tags if name not in own or age_key(name) >= oldest]
    for project in store.projects():
        for history in Baselines(store.for_project(project)).histories():
            roots += [str(promotion.artifact_id) for promotion in standing(history)]
    kept = _needed(nodes, roots)
    kept |= {name for name in tags if name not in own or nodes[name].mentions & kept}
    doomed = sorted(nodes.keys() - kept, key=age_key, reverse=True)  # a record goes before those it needs

    live = {blob for name in kept for blob in nodes[name].blobs}
    live |= {_blob_of(entry) for entry in files if time.time() - entry.modified < GRACE_S}
    dead = [entry for entry in files if _blob_of(entry) not in live or _is_abandoned(entry)]
    stale = [
        entry for entry in store.backend.walk(f"{store.key}/cache") if entry.modified < cutoff.timestamp()
    ]
    garbage = [*(nodes[name].entry for name in doomed), *stale, *dead]
    if not dry_run:
        for entry in garbage:
            store.backend.delete(entry.key)
        for kind, month in {(name.partition("-")[0], age_key(name)[:6]) for name in doomed}:
            store.shelf(kind).forget_month(month)
    return Pruned(
        dry_run=dry_run,
        records=[name for name in doomed if name not in tags],
        files=len(dead),
        freed_bytes=sum(entry.size_bytes for entry in garbage),
        kept_records=len(kept & own - tags),
    )


def _blob_of(entry: Entry) -> str:
    return (entry.key.split("/") + [""] * 2)[2]


def _is_abandoned(entry: Entry) -> bool:
    name = PurePosixPath(entry.key).name
    return name.startswith(".") and name.endswith(".partial") and time.time() - entry.modified > GRACE_S
