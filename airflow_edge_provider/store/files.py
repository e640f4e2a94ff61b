"""Files by content hash, shared by every project. A model's external weights lie beside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from airflow_edge_provider.errors import InputError, StoreError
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
        return all(self._backend.size(key_of(blob, part)) == part.size_bytes for part in blob.parts)

    def put(self, blob: Blob, paths: Sequence[Path]) -> None:
        self._before_write()
        for part, path in zip(blob.parts, paths, strict=True):
            key = key_of(blob, part)
            if self._backend.size(key) == part.size_bytes:
                self._backend.refresh(key)
            else:
                self._backend.upload(key, path, part.sha256)

    def localize(self, blob: Blob, folder: Path) -> Path:
        """The main file, downloaded into the folder unless the store is on this machine."""
        if not self.has(blob):
            raise self._missing(blob)
        paths = [self._backend.localize(key_of(blob, part), folder / part.name) for part in blob.parts]
        return paths[0]

    def read(self, blob: Blob) -> bytes:
        content = self._backend.read(key_of(blob, blob.parts[0]))
        if content is None:
            raise self._missing(blob)
        return content

    def _missing(self, blob: Blob) -> StoreError:
        return StoreError(
            f"{self.uri(blob)} is missing from the store",
            "give every task and worker the same store; if gc removed the file, run the step that made it",
        )
