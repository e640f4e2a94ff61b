"""Whole-file reads and writes under one root. A write is there entirely or not at all."""

from __future__ import annotations

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from airflow_edge_provider.agent.blobs import file_hash
from airflow_edge_provider.errors import EdgebenchError, InputError, StoreError, install_command
from airflow_edge_provider.records import FilePart
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.urls import is_url, local_path, without_secrets

_CHUNK_BYTES = 1 << 20
_SMALL_BYTES = 256 << 10  # moving an object of this size costs less than the requests that would avoid it


class Entry(NamedTuple):
    key: str
    size_bytes: int
    modified: float


def open_filesystem(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    import fsspec

    try:
        # Other workers write too, so a remembered listing would be stale.
        return fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **options})
    except ImportError as error:
        remedy = install_command("aws") if url.startswith("s3") else str(error)
        raise InputError(f"the library for {url.split(':')[0]}:// URLs is not installed", remedy) from error
    except ValueError as error:
        raise InputError(f"{without_secrets(url)}: {error}", "use a path, or a URL such as s3://") from error


def _changed(source: Path) -> StoreError:
    return StoreError(f"{source} changed while it was being stored", "run the step again")


class Backend:
    """A folder. Keys are relative POSIX paths."""

    lists_cheaply = True

    def __init__(self, location: str, role: str) -> None:
        self.location = location
        self._role = role  # what messages call it

    @contextmanager
    def reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except EdgebenchError:
            raise
        except Exception as error:  # each object store has exceptions of its own
            raise StoreError(
                f"cannot {verb} {self._role} {without_secrets(self.location)}: {error}",
                "check that it exists, has free space, and that this user may read and write it",
            ) from error

    def uri(self, key: str) -> str:
        return f"{self.location}/{key}"

    def read(self, key: str) -> bytes | None:
        with self.reporting("read"), suppress(FileNotFoundError, NotADirectoryError):
            return self._read(key)
        return None

    def write(self, key: str, content: bytes) -> None:
        with self.reporting("write to"), self._writing(key) as stream:
            stream.write(content)

    def upload(self, key: str, source: Path, sha256: str) -> None:
        """Copy a file in, unless it no longer has this hash."""
        with self.reporting("write to"), source.open("rb") as stream, self._writing(key) as target:
            digest = hashlib.sha256()
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
                target.write(chunk)
            if digest.hexdigest() != sha256:
                raise _changed(source)

    def put(self, key: str, source: Path, part: FilePart) -> None:
        """See that the key holds this file, marked as just used."""
        if not self.reuse(key, part):
            self.upload(key, source, part.sha256)

    def names(self, key: str) -> list[str]:
        """What is directly under a key, sorted."""
        with self.reporting("read"), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(name for name in self._names(key) if not name.startswith("."))
        return []

    def walk(self, key: str, *, follow_links: bool = False) -> list[Entry]:
        """Every file under a key. A folder that cannot be read is an error, never an empty one."""
        with self.reporting("read"):
            return list(self._walk(key, follow_links))

    def delete(self, key: str) -> None:
        with self.reporting("write to"), suppress(FileNotFoundError):
            self._delete(key)

    def delete_folder(self, key: str) -> None:
        with self.reporting("write to"), suppress(FileNotFoundError):
            self._delete_folder(key)

    def move(self, key: str, target: str) -> None:
        """Whatever is at ``target`` is replaced in one step."""
        with self.reporting("write to"):
            self._move(key, target)

    def localize(self, key: str, target: Path) -> Path:
        """A local file with the key's content: ``target``, where it has to be downloaded."""
        return Path(self.uri(key))

    def reuse(self, key: str, part: FilePart) -> bool:
        """Whether a file is there with this hash. If so it is marked as just used, and ``gc`` spares it."""
        with self.reporting("read"), suppress(FileNotFoundError, NotADirectoryError):
            return self._reuse(key, part)
        return False

    def _reuse(self, key: str, part: FilePart) -> bool:
        with suppress(OSError):  # a reader may have no right to write
            os.utime(self.uri(key))
        return file_hash(Path(self.uri(key))) == part.sha256

    def _read(self, key: str) -> bytes:
        return Path(self.uri(key)).read_bytes()

    @contextmanager
    def _writing(self, key: str) -> Iterator[IO[bytes]]:
        target = Path(self.uri(key))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _names(self, key: str) -> list[str]:
        return os.listdir(self.uri(key))

    def _walk(self, key: str, follow_links: bool) -> Iterator[Entry]:
        path = self.uri(key)
        try:
            if not os.path.isdir(path):
                stat = os.stat(path)
                yield Entry(key, stat.st_size, stat.st_mtime)
                return
            names = os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(path):  # it leads to a disk that is not mounted, say
                raise
            return
        for name in names:
            if follow_links or not os.path.islink(f"{path}/{name}"):
                yield from self._walk(f"{key}/{name}", follow_links)

    def _delete(self, key: str) -> None:
        os.unlink(self.uri(key))
        if key.startswith("files/"):
            with suppress(OSError):
                os.rmdir(os.path.dirname(self.uri(key)))

    def _delete_folder(self, key: str) -> None:
        shutil.rmtree(self.uri(key))

    def _move(self, key: str, target: str) -> None:
        Path(self.uri(target)).parent.mkdir(parents=True, exist_ok=True)
        os.replace(self.uri(key), self.uri(target))


class ObjectBackend(Backend):
    """Anything that fsspec opens. An object appears only once its upload is complete."""

    lists_cheaply = False

    def __init__(self, location: str, role: str, options: Mapping[str, Any]) -> None:
        super().__init__(location, role)
        self._fs, root = open_filesystem(location, options)
        self._root = root.rstrip("/")

    def uri(self, key: str) -> str:
        return f"{without_secrets(self.location)}/{key}"

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def localize(self, key: str, target: Path) -> Path:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._fs.get_file(self._path(key), str(target))
        return target

    def _reuse(self, key: str, part: FilePart) -> bool:
        """A marker beside the object names the version that was hashed, so a large one is downloaded once.

        An object's time cannot be set, so the marker's time also tells ``gc`` of the last use.
        """
        path = PurePosixPath(key)
        marker = str(path.with_name(f".{path.name}.checked"))
        small = part.size_bytes <= _SMALL_BYTES
        version = (part.sha256 if small else f"{part.sha256} {self._fs.ukey(self._path(key))}").encode()
        if small or self.read(marker) != version:
            with scratch_folder() as folder:
                if file_hash(self.localize(key, folder / "file")) != part.sha256:
                    return False
        with suppress(StoreError):
            self.write(marker, version)
        return True

    def put(self, key: str, source: Path, part: FilePart) -> None:
        if part.size_bytes > _SMALL_BYTES:
            super().put(key, source, part)
            return
        with self.reporting("write to"):
            content = source.read_bytes()
        if hashlib.sha256(content).hexdigest() != part.sha256:
            raise _changed(source)
        self.write(key, content)

    def _read(self, key: str) -> bytes:
        return self._fs.cat_file(self._path(key))

    def write(self, key: str, content: bytes) -> None:
        with self.reporting("write to"):
            self._fs.pipe_file(self._path(key), content)

    @contextmanager
    def _writing(self, key: str) -> Iterator[IO[bytes]]:
        stream = self._fs.open(self._path(key), "wb", block_size=16 << 20, autocommit=False)
        try:
            with stream:
                yield stream
        except BaseException:
            stream.discard()
            raise
        stream.commit()

    def _names(self, key: str) -> list[str]:
        return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._path(key), detail=False)]

    def _walk(self, key: str, follow_links: bool) -> Iterator[Entry]:
        for path, info in self._fs.find(self._path(key), detail=True).items():
            when = info.get("LastModified") or self._fs.modified(path)
            seconds = when.timestamp() if isinstance(when, datetime) else float(when)
            yield Entry(path.removeprefix(f"{self._root}/"), info["size"], seconds)

    def _delete(self, key: str) -> None:
        self._fs.rm_file(self._path(key))

    def _delete_folder(self, key: str) -> None:
        for entry in self.walk(key):
            self._delete(entry.key)

    def _move(self, key: str, target: str) -> None:
        self._fs.cp_file(self._path(key), self._path(target))
        self._delete(key)


def full_location(location: str) -> str:
    return location.rstrip("/") if is_url(location) else str(local_path(location))


def open_backend(location: str, options: Mapping[str, Any], role: str = "the store") -> Backend:
    location = full_location(location)
    if is_url(location):
        return ObjectBackend(location, role, options)
    if os.path.isfile(location):
        raise InputError(f"{role} {location} is a file", "name a folder, or an object-store URL")
    return Backend(location, role)
