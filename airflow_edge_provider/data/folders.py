"""A folder of images or audio, on disk or in an object store: which files it holds, and their bytes."""

from __future__ import annotations

import hashlib
import io
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from airflow_edge_provider.errors import InputError, StoreError, as_utf8
from airflow_edge_provider.urls import without_secrets

T = TypeVar("T")

_SYSTEM_FILES = {
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "lost+found",
}
_READ_AT_ONCE = 8
# What the stores' listings call the facts that change with a file.
_VERSION_KEYS = {"size", "etag", "md5hash", "generation", "lastmodified", "last_modified", "mtime", "created"}


@dataclass(frozen=True)
class Folder:
    name: str  # for messages
    files: list[str]  # sorted relative paths, without hidden and system files
    subfolders: list[str]  # those at the top, sorted
    open: Callable[[str], IO[bytes]]
    version: Callable[[str], str]  # changes when the file does

    def read(self, file: str) -> bytes:
        with self.open(file) as stream:
            return stream.read()

    def name_of(self, file: str) -> str:
        """For messages."""
        return f"{self.name}/{as_utf8(file)}"


def read_ahead(read: Callable[[str], T], files: Sequence[str]) -> Iterator[T]:
    """A few files are read at once, since an object store is slow to answer."""
    with ThreadPoolExecutor(_READ_AT_ONCE) as pool:
        for start in range(0, len(files), _READ_AT_ONCE):
            yield from pool.map(read, files[start : start + _READ_AT_ONCE])


def is_hidden(file: str) -> bool:
    return any(part.startswith(".") or part.lower() in _SYSTEM_FILES for part in file.split("/"))


def in_order(files: Sequence[str]) -> list[str]:
    return sorted((file for file in files if not is_hidden(file)), key=_parts)


def _parts(file: str) -> list[str]:
    return file.split("/")


def local_folder(root: Path, name: str) -> Folder:
    """A file's version is its SHA-256, as it was when first asked for."""

    @contextmanager
    def reading() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{as_utf8(str(error.filename))} cannot be read: {error.strerror}"
            raise InputError(cause, "check its permissions, or remove it") from error

    def walk(folder: Path, above: frozenset[Path]) -> Iterator[str]:
        """Class folders are often links. One that leads back up is not followed."""
        for entry in list(os.scandir(folder)):
            if not entry.is_dir():
                yield entry.name
            elif not is_hidden(entry.name) and (real := Path(entry).resolve()) not in above:
                yield from (f"{entry.name}/{file}" for file in walk(Path(entry), above | {real}))

    with reading():
        files = in_order(list(walk(root, frozenset([root.resolve()]))))
        subfolders = in_order([path.name for path in root.iterdir() if path.is_dir()])
    digests = np.zeros((len(files), 32), np.uint8)  # a dict of strings would take seven times as much

    def opened(file: str) -> io.BufferedReader:
        with reading():
            return open(os.path.join(root, file), "rb")  # a Path would intern each name

    def version(file: str) -> str:
        digest = digests[bisect_left(files, _parts(file), key=_parts)]
        if not digest.any():
            with reading(), opened(file) as stream:
                digest[:] = list(hashlib.file_digest(stream, "sha256").digest())
        return digest.tobytes().hex()

    return Folder(name, files, subfolders, opened, version)


def one_file(path: Path, name: str, version: Callable[[Path], str]) -> Folder:
    """A local file that ``name`` ends in, as a folder that holds only it."""
    place, _, file = name.rpartition("/")
    return Folder(place or ".", [file], [], lambda _: path.open("rb"), lambda _: version(path))


def remote_folder(url: str, filesystem: Any, root: str) -> Folder | None:
    """``root`` in an fsspec filesystem, listed without downloading it. ``None`` where it is no folder."""
    name, root = without_secrets(url).rstrip("/"), root.rstrip("/")

    @contextmanager
    def reading() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - each store has its own, and they may quote a signed URL
            reason = str(error) if "?" not in url else type(error).__name__
            raise StoreError(
                f"cannot download {name}: {reason}", "check the URL and the credentials"
            ) from None

    with reading():
        if not filesystem.isdir(root):
            return None
        versions = {
            path.removeprefix(root).lstrip("/"): repr(
                sorted((key, str(value)) for key, value in facts.items() if key.lower() in _VERSION_KEYS)
            )
            for path, facts in filesystem.find(root, detail=True).items()
            if not path.endswith("/")  # consoles store a folder as an empty object
        }
    files = in_order(list(versions))
    subfolders = sorted({file.partition("/")[0] for file in files if "/" in file})
    opener = reading()(lambda file: io.BytesIO(filesystem.cat_file(f"{root}/{file}")))
    return Folder(name, files, subfolders, opener, versions.__getitem__)
