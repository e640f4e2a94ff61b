"""Files by content hash, shared by every project. A model's external weights lie beside it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from airflow_edge_provider.agent.blobs import file_hash
from airflow_edge_provider.errors import DamagedError, InputError, StoreError
from airflow_edge_provider.records import Blob, FilePart
from airflow_edge_provider.store.backend import Backend


def key_of(blob: Blob, part: FilePart) -> str:
    name = PurePosixPath(part.name)
    if name.is_absolute() or ".." in name.parts or not blob.sha256.isalnum():
        raise InputError(f"the file name {part.name!r} leaves the store", "use a record that a step made")
    return f"files/{blob.sha256[:2]}/{blob.sha256}/{name}"


class Files:
    def __init__(self, backend: Backend, before_write: Callable[[], None]) -> None:
        self._backend = backend
        self._before_write = before_write

    def uri(self, blob: Blob) -> str:
        return self._backend.uri(key_of(blob, blob.parts[0]))

    def has(self, blob: Blob) -> bool:
        """Whether every part is there, unchanged."""
        return all(self._backend.reuse(key_of(blob, part), part) for part in blob.parts)

    def put(self, blob: Blob, paths: Sequence[Path]) -> None:
        """Afterwards every part is there, even one that was damaged."""
        self._before_write()
        for part, path in zip(blob.parts, paths, strict=True):
            self._backend.put(key_of(blob, part), path, part)

    def localize(self, blob: Blob, folder: Path) -> Path:
        """The main file, downloaded into the folder unless the store is on this machine."""
        paths = []
        for part in blob.parts:
            key = key_of(blob, part)
            with self._backend.reporting("read"):
                try:
                    paths.append(self._backend.localize(key, folder / part.name))
                    self._check(key, part, file_hash(paths[-1]))
                except (FileNotFoundError, NotADirectoryError):
                    raise self._missing(key) from None
        return paths[0]

    def read(self, blob: Blob) -> bytes:
        key = key_of(blob, blob.parts[0])
        content = self._backend.read(key)
        if content is None:
            raise self._missing(key)
        self._check(key, blob.parts[0], hashlib.sha256(content).hexdigest())
        return content

    def _check(self, key: str, part: FilePart, sha256: str) -> None:
        if sha256 != part.sha256:
            raise DamagedError(
                f"{self._backend.uri(key)} is damaged: it has changed since it was stored",
                "restore it from a backup, or run the step that made it, which stores it again",
            )

    def _missing(self, key: str) -> StoreError:
        return StoreError(
            f"{self._backend.uri(key)} is missing from the store",
            "give every task and worker the same store; if gc removed the file, run the step that made it",
        )
