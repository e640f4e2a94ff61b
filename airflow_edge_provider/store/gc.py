"""Prune a project by age. Nothing that a kept record, a baseline or a running job needs is removed.

Whatever says what is needed must be read whole first: anything unreadable stops gc before it deletes.
"""

from __future__ import annotations

import hashlib
import json
import logging
import re
import time
from collections.abc import Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar

from airflow_edge_provider.agent.blobs import INDEX_NAME
from airflow_edge_provider.errors import DamagedError, StoreError
from airflow_edge_provider.records import ID_PATTERN, Value, new_id
from airflow_edge_provider.store.backend import Backend, Entry
from airflow_edge_provider.store.baselines import Promotion, in_force
from airflow_edge_provider.store.holds import GRACE_S, Hold
from airflow_edge_provider.store.store import CHECKS, Store, age_key

log = logging.getLogger(__name__)

V = TypeVar("V", bound=Value)

_HASH = re.compile(r"\b[0-9a-f]{64}\b")
_FILE_KEY = re.compile(r"files/[0-9a-f]{2}/(?P<blob>[0-9a-f]{64})/.+")


class Pruned(Value):
    dry_run: bool
    records: list[str]
    files: int
    freed_bytes: int
    kept_records: int


class _Node(NamedTuple):
    entry: Entry
    parents: list[str]
    mentions: set[str]  # the ids of other records, wherever they stand in it
    blobs: set[str]


class _Contents(NamedTuple):
    entries: list[Entry]  # of all projects
    nodes: dict[str, _Node]  # records and changes of tags, by id
    holds: dict[Entry, Hold]
    files: dict[Entry, str]  # with the hash of each one's blob


def prune(store: Store, older_than_days: float, *, dry_run: bool = False) -> Pruned:
    cutoff = datetime.now(UTC) - timedelta(days=max(older_than_days, GRACE_S / 86400))
    contents = _read_contents(store)
    active = {entry: hold for entry, hold in contents.holds.items() if hold.until > time.time()}
    kept = _kept_records(store, contents, active.values(), cutoff)
    # A record goes before those that it needs.
    doomed = sorted(contents.nodes.keys() - kept, key=age_key, reverse=True)
    unused = _unused_files(store.backend, contents, kept, active.values())
    garbage = [
        *(contents.nodes[name].entry for name in doomed),
        *_expired(store, contents, active, cutoff),
        *unused,
    ]
    if not dry_run:
        _delete(store, garbage, doomed)
    return Pruned(
        dry_run=dry_run,
        records=[name for name in doomed if not _is_tag(name)],
        files=sum(not entry.key.endswith(".checked") for entry in unused),
        freed_bytes=sum(entry.size_bytes for entry in garbage),
        kept_records=sum(_is_own(store, contents.nodes[name].entry) and not _is_tag(name) for name in kept),
    )


def _read_contents(store: Store) -> _Contents:
    backend = store.backend
    entries = backend.walk("projects", follow_links=True)
    nodes = _read_records(store, entries, {})
    holds = _read(backend, _documents(entries, "holds"), Hold)
    files = {entry: match["blob"] for entry in backend.walk("files") if (match := _FILE_KEY.match(entry.key))}
    # Listed again, since what was written meanwhile may use an old file.
    entries = backend.walk("projects", follow_links=True)
    nodes = _read_records(store, entries, nodes)
    if files and not entries:
        raise StoreError(f"{backend.uri('projects')} is missing or empty", "restore it, then run gc again")
    return _Contents(entries, nodes, holds | _read(backend, _documents(entries, "holds"), Hold), files)


def _is_tag(name: str) -> bool:
    return name.startswith("tag-")


def _kept_records(store: Store, contents: _Contents, holds: Iterable[Hold], cutoff: datetime) -> set[str]:
    """Recent ones, other projects', baselines and held ones, with all that they need and their tags."""
    nodes, oldest = contents.nodes, age_key(new_id("cutoff", cutoff))
    tags = set(filter(_is_tag, nodes))
    own = {name for name, node in nodes.items() if _is_own(store, node.entry)}
    roots = [name for name in nodes.keys() - tags if name not in own or age_key(name) >= oldest]
    roots += _baselines(store.backend, contents.entries, nodes)
    roots += [name for hold in holds for name in hold.records]
    kept = _needed(nodes, roots)
    return kept | {name for name in tags if name not in own or nodes[name].mentions & kept}


def _unused_files(
    backend: Backend, contents: _Contents, kept: set[str], holds: Iterable[Hold]
) -> list[Entry]:
    live = {blob for name in kept for blob in contents.nodes[name].blobs}
    live |= {blob for hold in holds for blob in hold.blobs}
    live |= {blob for entry, blob in contents.files.items() if time.time() - entry.modified < GRACE_S}
    for entry, blob in contents.files.items():
        if blob in live and PurePosixPath(entry.key).name == INDEX_NAME:
            live |= _chunks_of(backend, entry, blob)
    return [entry for entry, blob in contents.files.items() if blob not in live or _is_abandoned(entry)]


def _chunks_of(backend: Backend, index: Entry, sha256: str) -> set[str]:
    """Records name only the index of a data set's chunks."""
    content = backend.read(index.key)
    if content is not None and hashlib.sha256(content).hexdigest() != sha256:
        raise _damaged(backend, index)
    return set(_HASH.findall((content or b"").decode()))


def _expired(store: Store, contents: _Contents, active: Container[Entry], cutoff: datetime) -> list[Entry]:
    """The project's old cache entries, and its holds that have run out."""
    cache = [entry for entry in _documents(contents.entries, "cache") if entry.modified < cutoff.timestamp()]
    holds = [entry for entry in contents.entries if entry in contents.holds and entry not in active]
    return [entry for entry in (*cache, *holds) if _is_own(store, entry)]


def _delete(store: Store, garbage: list[Entry], records: list[str]) -> None:
    for entry in garbage:
        store.backend.delete(entry.key)
    for kind, month in {(name.partition("-")[0], age_key(name)[:6]) for name in records}:
        store.index(kind).forget_month(month)
        store.index(CHECKS).forget_month(month)
        store.night_heads().forget_month(month)


def _documents(entries: list[Entry], folder: str) -> list[Entry]:
    """The JSON files under this folder of any project."""
    pattern = re.compile(rf"projects/[^/]+/{folder}/(.+/)?[^./][^/]*\.json")
    return [entry for entry in entries if pattern.fullmatch(entry.key)]


def _is_own(store: Store, entry: Entry) -> bool:
    return entry.key.startswith(f"{store.key}/")


def _damaged(backend: Backend, entry: Entry) -> DamagedError:
    cause = f"{backend.uri(entry.key)} is damaged, so what it needs is unknown"
    return DamagedError(cause, "restore or delete it, then run gc again")


def _read(backend: Backend, entries: list[Entry], kind: type[V]) -> dict[Entry, V]:
    """All but those that were deleted since the listing."""
    found = {}
    for entry in entries:
        try:
            if (content := backend.read(entry.key)) is not None:
                found[entry] = kind.model_validate_json(content)
        except ValueError as error:
            raise _damaged(backend, entry) from error
    return found


def _read_records(store: Store, entries: list[Entry], known: dict[str, _Node]) -> dict[str, _Node]:
    """The records of every project, as raw JSON, so that fields from a later release count too."""

    def node(name: str, entry: Entry) -> _Node:
        if name in known:
            return known[name]._replace(entry=entry)
        try:
            text = (store.backend.read(entry.key) or b"").decode()
            record = json.loads(text)
            if record["id"] != name:
                raise ValueError(name)
            parents, files = ([], {}) if _is_tag(name) else (record["parents"], record["files"])
            # Every hash counts, so one that has changed in a single place loses nothing.
            blobs = {blob["sha256"] for blob in files.values()} | set(_HASH.findall(text))
            return _Node(entry, list(parents), {match.group() for match in ID_PATTERN.finditer(text)}, blobs)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(store.backend, entry) from error

    # A record that two projects reach, through a link, counts as the other's and so stays.
    own_first = sorted(_documents(entries, "records"), key=lambda entry: not _is_own(store, entry))
    named = {
        name: entry for entry in own_first if ID_PATTERN.fullmatch(name := PurePosixPath(entry.key).stem)
    }
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(named, pool.map(node, named, named.values()), strict=True))


def _backup_key(key: str) -> str:
    return re.sub(r"^(projects/[^/]+)/baselines/", r"\1/baselines-backup/", key)


def _baselines(backend: Backend, entries: list[Entry], nodes: dict[str, _Node]) -> list[str]:
    """The ids of every project's baselines, and of the earlier ones that an undo would return to."""
    read = _read(backend, _documents(entries, "baselines"), Promotion)
    promotions = {entry.key: promotion for entry, promotion in read.items()}
    current = _in_force_by_key(promotions)
    for key, promotion in current.items():
        pending = [str(promotion.artifact_id)]
        for name in pending:
            if name not in nodes:
                raise DamagedError(
                    f"the record {name} is missing, and the baseline of {promotion.cell.label} needs it",
                    f"restore it; or give that baseline up by deleting {backend.uri(key)} "
                    "and its copy in baselines-backup/",
                )
            pending += [parent for parent in nodes[name].parents if parent not in pending]
    backed_up = {_backup_key(key): promotion for key, promotion in promotions.items()}
    lost = [entry for entry in _documents(entries, "baselines-backup") if entry.key not in backed_up]
    for entry, promotion in _read(backend, lost, Promotion).items():
        log.warning("a promotion is missing, but for its backup %s", backend.uri(entry.key))
        backed_up[entry.key] = promotion
    kept = " ".join(
        promotion.model_dump_json() for promotion in (current | _in_force_by_key(backed_up)).values()
    )
    return [match.group() for match in ID_PATTERN.finditer(kept)]


def _in_force_by_key(promotions: dict[str, Promotion]) -> dict[str, Promotion]:
    """Of the promotions at these keys, those that were not taken back."""
    histories: dict[str, list[Promotion]] = {}
    for key in sorted(promotions):
        histories.setdefault(key.rpartition("/")[0], []).append(promotions[key])
    return {
        f"{folder}/{promotion.id}.json": promotion
        for folder, history in histories.items()
        for promotion in in_force(history)
    }


def _needed(nodes: dict[str, _Node], roots: Iterable[str]) -> set[str]:
    kept, pending = set(), list(roots)
    while pending:
        if (name := pending.pop()) in nodes and name not in kept:
            kept.add(name)
            pending += nodes[name].mentions
    return kept


def _is_abandoned(entry: Entry) -> bool:
    name = PurePosixPath(entry.key).name
    return name.startswith(".") and name.endswith(".partial") and time.time() - entry.modified > GRACE_S
