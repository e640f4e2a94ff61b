"""One project's records, tags and build cache. ``docs/store.md`` has the layout."""

from __future__ import annotations

import hashlib
import heapq
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from airflow_edge_provider.errors import DamagedError, InputError, check_utf8, nearest
from airflow_edge_provider.records import (
    ID_PATTERN,
    KINDS,
    SCHEMA_VERSION,
    Artifact,
    Record,
    new_id,
    parse_record,
)
from airflow_edge_provider.records.migrate import migrated_tags
from airflow_edge_provider.store.backend import open_backend
from airflow_edge_provider.store.files import Files
from airflow_edge_provider.store.holds import Holds
from airflow_edge_provider.store.index import Document, RecordIndex, age_key
from airflow_edge_provider.store.rows import IndexRow, summarize, summarize_head
from airflow_edge_provider.urls import without_secrets

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Record)

DEFAULT_PROJECT = "default"
FORMAT_VERSION = 1
# A check's records of every kind are filed under this one, and its cache entries in a folder of this name.
# So nothing that reads the project's nights, artifacts or cache meets them, in any release.
CHECKS = "check"


def default_location() -> str:
    return str(Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "edgebench")


def folder_name(text: str) -> str:
    """A safe name for any text, distinct even where the file system ignores case."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", text.lower()).strip("-")[:60]
    return safe if safe and safe == text else f"{safe}~{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def time_of(record_id: str) -> datetime:
    return datetime.strptime(age_key(record_id)[:21], "%Y%m%d-%H%M%S%f").replace(tzinfo=UTC)


class Store:
    def __init__(
        self, location: str, project: str = DEFAULT_PROJECT, options: Mapping[str, Any] | None = None
    ) -> None:
        if not project.strip():
            raise InputError("the project's name is empty", "give a name, or leave project out")
        check_utf8("the project's name", project)
        self.project = project
        self.options = dict(options or {})
        self.backend = open_backend(location, self.options)
        self.location = self.backend.location
        self.files = Files(self.backend, self.prepare)
        self.key = f"projects/{folder_name(project)}"
        self.holds = Holds(self.backend, self.key)
        self._prepared = False
        marker = self.backend.read("format.json")
        self._marked = marker is not None
        if marker is not None:
            self._check_format(marker)

    def _check_format(self, content: bytes) -> None:
        version = _json_object(content).get("version")
        if type(version) is not int or version < 1:
            raise DamagedError(
                f"{self.backend.uri('format.json')} is damaged, so the store's format is unknown",
                "restore it from a backup; or delete it, if no later release has written to this store",
            )
        if version > FORMAT_VERSION:
            raise InputError(
                f"the store has format {version}, and this release reads {FORMAT_VERSION}",
                "upgrade airflow-edge-provider",
            )

    def prepare(self) -> None:
        """Mark the store and the project as existing, before the first write."""
        if not self._prepared:
            if not self._marked:
                self.backend.write("format.json", json.dumps({"version": FORMAT_VERSION}).encode())
            if _json_object(self.backend.read(f"{self.key}/project.json")).get("name") != self.project:
                self.backend.write(f"{self.key}/project.json", json.dumps({"name": self.project}).encode())
            self._prepared = True

    def projects(self) -> list[str]:
        return list(filter(None, map(self._project_in, self.backend.names("projects"))))

    def _project_in(self, folder: str) -> str | None:
        """The project's name, from ``project.json``. Where that is lost, its records have the name too."""

        def names() -> Iterator[Any]:
            yield _json_object(self.backend.read(f"projects/{folder}/project.json")).get("name")
            for entry in self.backend.walk(f"projects/{folder}/records"):
                yield _json_object(self.backend.read(entry.key)).get("project")

        return next((name for name in names() if isinstance(name, str) and folder_name(name) == folder), None)

    def for_project(self, project: str) -> Store:
        return self if project == self.project else Store(self.location, project, self.options)

    def options_for(self, url: str) -> Mapping[str, Any]:
        """The store's credentials also serve the user's URLs of the same kind."""
        return self.options if url.partition("://")[0] == self.location.partition("://")[0] else {}

    def with_login(self, url: str) -> str:
        """A stored file's ``uri`` lacks any login that the store's own URL holds. This puts it back."""
        root = self.backend.uri("")
        return f"{self.location}/{url.removeprefix(root)}" if url.startswith(root) else url

    def index(self, kind: str) -> RecordIndex[IndexRow]:
        return RecordIndex(self.backend, self.key, kind, summarize)

    def night_heads(self) -> RecordIndex[IndexRow]:
        """The nights without their cells."""
        return RecordIndex(self.backend, self.key, "night", summarize_head, "night-heads")

    def put(self, record: Record) -> None:
        self.prepare()
        self.index(CHECKS if record.check else record.kind).put(record.to_dict())

    def find(self, record_id: str) -> Record | None:
        match = ID_PATTERN.fullmatch(record_id)
        if not match or match["kind"] not in KINDS:
            return None
        index = self.index(match["kind"])
        if (data := index.get(record_id)) is None:
            index = self.index(CHECKS)
            data = index.get(record_id)
        try:
            return parse_record(data) if data else None
        except InputError as error:
            if data and data.get("schema_version", SCHEMA_VERSION) != SCHEMA_VERSION:
                raise
            raise index.damaged(record_id, error.cause.rpartition(" is damaged: ")[2]) from error

    def get(self, record_id: str, kind: type[R]) -> R:
        """A record of this project, or failing that of another. Its tags are those it was made with."""
        record = self.find(record_id)
        if record is None:
            record = next(filter(None, (self.for_project(p).find(record_id) for p in self.projects())), None)
        if record is None:
            raise InputError(
                f"there is no record {record_id!r} in {without_secrets(self.location)}",
                "list the ids with `edgebench log`, and check the store",
            )
        if not isinstance(record, kind):
            wanted = kind.model_fields["kind"].default
            raise InputError(
                f"{record_id} is of the kind {record.kind!r}", f"give a record of the kind {wanted!r}"
            )
        return record

    def rows(
        self,
        *,
        kind: str | None = None,
        tags: Mapping[str, str] | None = None,
        checks: bool = False,
        device: str | None = None,
        **equal: str | None,
    ) -> Iterator[IndexRow]:
        """Index rows, newest first, with their current tags. ``equal``: model, name or dag_id.

        ``checks``: whether the records of checks are among them. ``device``: by either of its names.
        """
        if kind is not None and kind not in KINDS:
            raise InputError(f"unknown kind {kind!r}", nearest(kind, KINDS))
        wanted = {key: value for key, value in equal.items() if value is not None}
        changes = self._tag_changes()
        indexes = [self.index(name).rows() for name in ([kind] if kind else KINDS)]
        if checks:
            indexes.append(self.check_rows(kind))
        for row in heapq.merge(*indexes, key=lambda row: age_key(row["id"]), reverse=True):
            on_device = device is None or device in (row.get("device"), row.get("device_name"))
            if on_device and all(row.get(key) == value for key, value in wanted.items()):
                current = _retag(row.get("tags", {}), changes.get(row["id"], {}))
                if all(current.get(key) == value for key, value in (tags or {}).items()):
                    yield {**row, "tags": current}

    def check_rows(self, kind: str | None) -> Iterator[IndexRow]:
        return (row for row in self.index(CHECKS).rows() if kind in (None, row["id"].partition("-")[0]))

    def open_rows(self, rows: Iterator[IndexRow], limit: int | None) -> list[Record]:
        """The rows' records, but for those that are gone or damaged."""

        def records() -> Iterator[Record]:
            for row in rows:
                try:
                    if record := self.find(row["id"]):
                        yield record.model_copy(update={"tags": row.get("tags", {})})
                except DamagedError as error:
                    log.warning("skipping a record: %s", error.cause)

        return list(islice(records(), limit))

    def latest_artifact(self, formats: Sequence[str]) -> Artifact:
        rows = (row for row in self.rows(kind="artifact") if row["format"] in formats)
        for row in rows:
            record = self.find(row["id"])  # not open_rows: an older model must not stand in for a damaged one
            if isinstance(record, Artifact) and not record.details.get("only_for_comparison"):
                return record.model_copy(update={"tags": row["tags"]})
        raise InputError(
            f"project {self.project!r} has no {' or '.join(formats)} artifact yet",
            "export a model first, or give its path",
        )

    def tag(self, record_id: str, changes: Mapping[str, str | None]) -> Record:
        """Set tags, or with ``None`` remove them. The record itself is never rewritten."""
        check_utf8("the tag", *changes, *changes.values())
        record = self.get(record_id, Record)
        owner = self.for_project(record.project)
        owner.index("tag").put({"id": new_id("tag"), "record": record_id, "tags": dict(changes)})
        return owner.with_current_tags(record)

    def with_current_tags(self, record: R) -> R:
        changes = self.for_project(record.project)._tag_changes().get(record.id, {})
        return record.model_copy(update={"tags": _retag(record.tags, changes)})

    def _tag_changes(self) -> dict[str, dict[str, str | None]]:
        changes: dict[str, dict[str, str | None]] = {}
        for record_id, stored in RecordIndex(self.backend, self.key, "tag", _tag_change).rows():
            changes[record_id] = migrated_tags(stored) | changes.get(record_id, {})
        return changes

    def recall(self, key: str, *, check: bool = False) -> Any:
        """A check takes what a night would, or failing that what an earlier check remembered."""
        found = _json_object(self.backend.read(f"{self.key}/cache/{key}.json"))
        return found or (self.recall(f"{CHECKS}/{key}") if check else None)

    def remember(self, key: str, value: Mapping[str, Any], *, check: bool = False) -> None:
        self.prepare()
        key = f"{CHECKS}/{key}" if check else key
        self.backend.write(f"{self.key}/cache/{key}.json", json.dumps(value).encode())


def _json_object(content: bytes | None) -> dict[str, Any]:
    """Empty for anything else."""
    with suppress(ValueError):
        if isinstance(value := json.loads(content or b""), dict):
            return value
    return {}


def _tag_change(event: Document) -> tuple[str, dict[str, str | None]]:
    return event["record"], dict(event["tags"])


def _retag(tags: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {key: value for key, value in {**tags, **changes}.items() if value is not None}
