"""One step's view of the store.

Files, records and cache entries wait here until ``commit``, which the runner calls when a job
starts and when the step ends. So a step that refuses its input leaves the store as it was.
"""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field

from airflow_edge_provider.agent.blobs import blob_hash, file_hash
from airflow_edge_provider.errors import EdgebenchError, check_utf8
from airflow_edge_provider.records import Blob, FilePart, Record, Value, new_id
from airflow_edge_provider.runtimes.catalog import marks
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.backend import open_filesystem
from airflow_edge_provider.store.registry import download_registered, is_registered
from airflow_edge_provider.store.sources import download
from airflow_edge_provider.urls import redact

R = TypeVar("R", bound=Record)
T = TypeVar("T")
Stamp = dict[str, Any]  # the fields that every new record has, as keyword arguments

_AT_ONCE = 8


class Labels(Value):
    """What every record of one step is stamped with."""

    name: str | None = None
    tags: dict[str, str] = {}
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    commit: str | None = None  # as the user gave it
    check: bool = False
    device_name: str | None = None
    # The commit of the model's repository, or else the version of the DAG's bundle.
    found_commit: str | None = Field(None, exclude=True)

    def model_post_init(self, context: Any) -> None:
        check_utf8("the name", self.name)
        check_utf8("the commit", self.commit)
        check_utf8("the tag", *self.tags, *self.tags.values())

    def stamp(self, kind: str, project: str) -> Stamp:
        now = datetime.now(UTC)
        labels = self.model_dump() | {"commit": self.commit or self.found_commit}
        return {"id": new_id(kind, now), "created_at": now, "project": project, **labels}


def cache_key(*parts: Any) -> str:
    """A key for ``Workspace.recall``. The parts must be JSON, and cover all that shapes the result."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _is_link(path: Path, home: Path) -> bool:
    """Whether a file under ``home`` is a link, or lies in a linked subfolder."""
    return path.resolve() != home.resolve() / path.relative_to(home) or path.stat().st_nlink > 1


def _in_threads(function: Callable[[Blob], T], blobs: Sequence[Blob]) -> list[T]:
    """A data set has many chunks, and an object store is slow to answer."""
    if len(blobs) <= _AT_ONCE:
        return list(map(function, blobs))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, blobs))


class Workspace:
    def __init__(self, store: Store, scratch: Path, labels: Labels | None = None) -> None:
        self.store = store
        self.labels = labels or Labels()
        self._scratch = scratch
        self._paths: dict[str, Path] = {}  # "<blob hash>/<part name>" -> a copy on this machine
        self._blobs: dict[str, Blob] = {}
        self._intact: set[str] = set()  # the refs of stored blobs whose hashes were checked
        self._records: dict[str, Record] = {}
        self._stored: dict[str, Record] = {}  # records never change, so a step reads each once
        self._cache: dict[str, Mapping[str, object]] = {}
        self._registered: dict[str, Path] = {}
        self._made: dict[str, Any] = {}
        self._hashes: dict[str, str] = {}

    def folder(self) -> Path:
        """A new empty folder that lasts as long as the step."""
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def localize(self, source: str) -> Path:
        """A local path for the user's file or folder, downloading a URL. ``InputError`` if it is missing."""
        if is_registered(source):
            if source not in self._registered:  # once, since an alias may move
                self._registered[source], version = download_registered(source, self.folder(), marks())
                self.add_tags({source: version} if version else {})
            return self._registered[source]
        return download(self.store.with_login(source), self.folder(), self.store.options_for(source))

    def filesystem(self, url: str) -> tuple[Any, str] | None:
        """An object store's fsspec filesystem, and the URL's path there. ``None`` if it cannot be listed."""
        if url.startswith("http") or is_registered(url):
            return None
        return open_filesystem(self.store.with_login(url), self.store.options_for(url))

    @property
    def run(self) -> tuple[str | None, str | None]:
        """The ids of the DAG and of its run."""
        return self.labels.dag_id, self.labels.run_id

    def shared_files(self, key: Sequence[object], make: Callable[[], list[Blob]]) -> list[Blob]:
        """What ``make`` gave for this key in any task. The key must be JSON, and cover all that shapes it."""
        from airflow_edge_provider.engine.locks import worker_lock

        name = cache_key(*key)

        def recall() -> list[Blob]:
            blobs = [Blob.model_validate(blob) for blob in (self.store.recall(name) or {}).get("files", [])]
            return blobs if all(_in_threads(self.has, blobs)) else []

        def share() -> list[Blob]:
            if blobs := recall():
                return blobs
            with worker_lock():  # cells start together, and only the first should do the work
                if not (blobs := recall()):
                    self._put(blobs := make())
                    self.store.remember(name, {"files": [blob.to_dict() for blob in blobs]})
                return blobs

        # A command writes to the store only once its input is known to be good.
        return self.once(name, share if self.labels.run_id else make)

    def once(self, key: str, make: Callable[[], T]) -> T:
        """What ``make`` gave the first time that this step asked for this key."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def add_tags(self, tags: Mapping[str, str]) -> None:
        self.labels = self.labels.model_copy(update={"tags": {**self.labels.tags, **tags}})

    def hash(self, path: Path) -> str:
        """Read once in a step, unless the file changes. Storing and sending check it again."""
        stat = path.stat()
        key = f"{stat.st_size} {stat.st_ctime_ns} {path}"  # small, since a folder may have 100,000 files
        if key not in self._hashes:
            self._hashes[key] = file_hash(path)
        return self._hashes[key]

    def add_file(self, path: Path, name: str, companions: Sequence[str] = ()) -> Blob:
        """Take a file, under ``name``, with the files beside it that belong to it. None is changed."""
        paths = {name: path} | {other: path.parent / other for other in sorted(companions)}
        parts = [
            FilePart(name=part_name, sha256=self.hash(source), size_bytes=source.stat().st_size)
            for part_name, source in paths.items()
        ]
        blob = Blob(sha256=blob_hash([(part.name, part.sha256) for part in parts]), parts=parts)
        self._paths.update({f"{blob.sha256}/{part.name}": paths[part.name] for part in parts})
        self._blobs[blob.ref] = blob
        return blob

    def add_text(self, text: str, name: str) -> Blob:
        path = self.folder() / name
        path.write_text(text, encoding="utf-8")
        return self.add_file(path, name)

    def path(self, blob: Blob) -> Path:
        """The blob's main file on this machine, with its companions beside it. Do not write to it."""
        self._fetch(blob)
        keys = {part.name: f"{blob.sha256}/{part.name}" for part in blob.parts}
        home = self._paths[blob.ref].parent
        if len(keys) > 1 and any(_is_link(self._paths[key], home) for key in keys.values()):
            # onnx refuses external weights that are links, as they are in the Hugging Face cache.
            folder = self.folder()
            for name, key in keys.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                self._paths[key] = shutil.copyfile(self._paths[key], folder / name)
        return self._paths[blob.ref]

    def _fetch(self, blob: Blob) -> None:
        if blob.ref not in self._paths:
            home = self.store.files.localize(blob, self.folder()).parent
            self._paths.update({f"{blob.sha256}/{part.name}": home / part.name for part in blob.parts})

    def part_path(self, blobs: Sequence[Blob], ref: str) -> Path:
        """The local path of one part of one of these blobs."""
        for blob in blobs:
            if any(ref == f"{blob.sha256}/{part.name}" for part in blob.parts):
                self._fetch(blob)
                return self._paths[ref]
        raise KeyError(ref)

    def uri(self, blob: Blob) -> str:
        return self.store.files.uri(blob)

    def stamp(self, kind: str) -> Stamp:
        return self.labels.stamp(kind, self.store.project)

    def add(self, kind: type[R], **fields: Any) -> R:
        """Make a record, with a new id and this step's labels."""
        return self.keep(kind(**{**self.stamp(kind.model_fields["kind"].default), **fields}))

    def keep(self, record: R) -> R:
        """Every record of a step passes through here, so this is where its URLs lose their secrets."""
        text = {name: value for name, value in record if name not in Labels.model_fields}
        update = redact(text) | {"commit": self._commit_of(record)}
        self._records[record.id] = record = record.model_copy(update=update)
        return record

    def _commit_of(self, record: Record) -> str | None:
        """A build or a measurement has its model's. A commit that is given never describes a baseline."""
        if record.parents and (not self.labels.commit or getattr(record, "is_baseline", False)):
            with suppress(EdgebenchError):  # the model may be in another store
                return self.get(record.parents[0], Record).commit
        return record.commit

    def get(self, record_id: str, kind: type[R]) -> R:
        record = self._records.get(record_id) or self._stored.get(record_id)
        if not isinstance(record, kind):
            record = self._stored[record_id] = self.store.get(record_id, kind)
        return record

    def pending(self) -> list[Record]:
        return list(self._records.values())

    def find(self, record_id: str) -> Record | None:
        """Unlike ``get``, this looks only in the step's own project."""
        record = self._records.get(record_id) or self._stored.get(record_id)
        if record and record.project == self.store.project:
            return record
        if record := self.store.find(record_id):
            self._stored[record_id] = record
        return record

    def has(self, blob: Blob) -> bool:
        """Whether the store has the blob, unchanged."""
        if blob.ref not in self._intact and self.store.files.has(blob):
            self._intact.add(blob.ref)
        return blob.ref in self._intact

    def recall(self, key: str) -> Any:
        """What ``remember`` kept under this key, or ``None``."""
        return self._cache[key] if key in self._cache else self.store.recall(key, check=self.labels.check)

    def remember(self, key: str, value: Mapping[str, Any]) -> None:
        self._cache[key] = redact(dict(value))

    def _put(self, blobs: Sequence[Blob]) -> None:
        """Store those that this step made."""

        def put(blob: Blob) -> None:
            self.store.files.put(blob, [self._paths[f"{blob.sha256}/{part.name}"] for part in blob.parts])
            del self._blobs[blob.ref]

        new = {blob.ref: blob for blob in blobs if blob.ref in self._blobs and blob.ref not in self._intact}
        _in_threads(put, list(new.values()))

    def commit(self, files: Sequence[Blob] = ()) -> None:
        """Write the records, the files that they name, and these further files.

        Files go first and cache entries last, so nothing in the store ever points at a gap.
        """
        named = [blob for record in self._records.values() for blob in record.files.values()]
        self._put([*named, *files])
        for record in list(self._records.values()):
            self.store.put(record)
            del self._records[record.id]
        while self._cache:
            self.store.remember(*self._cache.popitem(), check=self.labels.check)
