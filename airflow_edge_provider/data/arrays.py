"""Arrays in ``.npy`` and ``.npz`` files, read a slice at a time. Nothing is ever unpickled."""

from __future__ import annotations

import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from airflow_edge_provider.errors import InputError

MAX_DATA_BYTES = 8 * 2**30  # of one data set, on disk and unpacked
_SAVE = "save plain arrays with numpy.savez(path, input_name=array)"
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, tokenize.TokenError, struct.error,
    EOFError, ValueError, TypeError, SyntaxError, RuntimeError,
)  # fmt: skip


class Array(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, start: int, count: int) -> np.ndarray:
        """``count`` values from ``start``, flat and in C order."""


@dataclass(frozen=True)
class StoredArray:
    """Plain reads, not a memory map: mapped pages would count towards the process's memory."""

    path: Path
    member: zipfile.ZipInfo | None
    header_bytes: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    scratch: Path
    where: str

    def read(self, start: int, count: int) -> np.ndarray:
        path, offset = self._place
        return np.fromfile(path, self.dtype, count, offset=offset + start * self.dtype.itemsize)

    @cached_property
    def _place(self) -> tuple[Path, int]:
        """Found on first use, so that data with a wrong name or shape is refused before it is unpacked."""
        with _reading(self.where):
            path, offset = self._unpack(self.member) if self.member else (self.path, 0)
            offset += self.header_bytes
            if not self.fortran_order:
                return path, offset
            with tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as copy:
                np.memmap(path, self.dtype, "r", offset, self.shape, order="F").tofile(copy.file)
            return Path(copy.name), 0

    def _unpack(self, member: zipfile.ZipInfo) -> tuple[Path, int]:
        with zipfile.ZipFile(self.path) as archive, archive.open(member) as stream:
            if member.compress_type != zipfile.ZIP_STORED:
                with tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as copy:
                    shutil.copyfileobj(stream, copy)
                if Path(copy.name).stat().st_size != member.file_size:
                    raise EOFError("an array ends early")
                return Path(copy.name), 0
            while stream.read(1 << 20):  # zipfile checks the CRC at the end
                pass
        with self.path.open("rb") as file:
            file.seek(member.header_offset + 26)
            return self.path, member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


@dataclass(frozen=True)
class Transposed:
    """An array with its last axes in another order. Reads are whole samples."""

    array: Array
    order: Sequence[int]  # of a sample's axes

    @property
    def shape(self) -> tuple[int, ...]:
        shape, rank = self.array.shape, len(self.order)
        return *shape[:-rank], *(shape[-rank:][axis] for axis in self.order)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def read(self, start: int, count: int) -> np.ndarray:
        samples = self.array.read(start, count).reshape(-1, *self.array.shape[-len(self.order) :])
        return samples.transpose(0, *(axis + 1 for axis in self.order)).ravel()


@dataclass(frozen=True)
class SamplesFirst:
    """An array whose samples lie along an inner axis, seen with that axis first. Reads are whole samples."""

    array: Array
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.array.shape
        return shape[self.axis], *shape[: self.axis], *shape[self.axis + 1 :]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def read(self, start: int, count: int) -> np.ndarray:
        if count == 0:
            return np.empty(0, self.dtype)
        outer, inner = math.prod(self.array.shape[: self.axis]), math.prod(self.array.shape[self.axis + 1 :])
        stride = self.shape[0] * inner
        if count == outer * stride:
            values = self.array.read(0, count)
        else:
            values = np.stack(
                [self.array.read(row * stride + start // outer, count // outer) for row in range(outer)]
            )
        return values.reshape(outer, -1, inner).swapaxes(0, 1).ravel()


def check_size(size_bytes: int, where: str) -> None:
    if size_bytes > MAX_DATA_BYTES:
        raise InputError(
            f"{where} holds {size_bytes / 2**30:.1f} GiB; the limit is {MAX_DATA_BYTES / 2**30:g} GiB",
            "use fewer samples, as max_samples does for images and text; a few hundred are often enough",
        )


def size_of(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def plain_array(value: Any, where: str) -> np.ndarray:
    """What a user's function gave, such as a PyTorch tensor, as an array that needs no pickle."""
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype != object:
        return array
    if all(isinstance(element, str) for element in array.flat):
        return array.astype(str)
    raise InputError(
        f"{where} is a {type(value).__name__}, not an array of numbers or strings",
        "return or yield arrays, or dicts of arrays keyed by input name",
    )


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """A ``.npy`` file's shape, whether it is in Fortran's order, and its type."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def open_arrays(path: Path, scratch: Path, where: str) -> dict[str, Array]:
    """A file's arrays by name, from their headers alone. A ``.npy`` file's is called ``arr_0``."""

    def described(stream: IO[bytes], size: int, member: zipfile.ZipInfo | None, what: str) -> StoredArray:
        shape, fortran_order, dtype = read_header(stream)
        if dtype.hasobject:
            raise InputError(
                f"{what} holds pickled Python objects, which are never loaded",
                "save numbers or fixed-width strings (array.astype(str)); "
                "put samples of different shapes in a folder, one file each",
            )
        if dtype.kind not in "biufcSU" or not dtype.itemsize:
            raise InputError(f"{what} has the type {dtype}, which no model takes", _SAVE)
        array = StoredArray(path, member, stream.tell(), shape, dtype, fortran_order, scratch, where)
        check_size(size_of(array), what)
        if min(shape, default=0) < 0 or array.header_bytes + size_of(array) > size:
            raise EOFError("an array ends early")
        return array

    with _reading(where), path.open("rb") as file:
        size = path.stat().st_size
        check_size(size, where)
        start = file.read(6)
        file.seek(0)
        if start == np.lib.format.MAGIC_PREFIX:
            array = described(file, size, None, where)
            if array.header_bytes + size_of(array) < size:
                raise InputError(
                    f"{where} holds more after its first array, as when numpy.save appends to an open file",
                    "join the arrays and save them once, or save each in a file of its own in one folder",
                )
            return {"arr_0": array}
        if start.startswith(b"\x80"):
            raise InputError(f"{where} is a pickle, and pickles are never loaded", _SAVE)
        if not start.startswith(b"PK"):
            raise InputError(f"{where} is {'not a .npz or .npy file' if start else 'empty'}", _SAVE)
        arrays: dict[str, Array] = {}
        with zipfile.ZipFile(file) as archive:
            if any(name.endswith(".pkl") for name in archive.namelist()):
                raise InputError(
                    f"{where} holds a pickle, as from torch.save; pickles are never loaded", _SAVE
                )
            check_size(sum(member.file_size for member in archive.infolist()), f"{where}, unpacked,")
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    name = member.filename.removesuffix(".npy")
                    if name in arrays:
                        raise InputError(f"{where} holds several arrays named {name!r}", _SAVE)
                    with archive.open(member) as stream:
                        arrays[name] = described(stream, member.file_size, member, f"{name!r} in {where}")
        if not arrays:
            raise InputError(f"{where} holds no arrays", _SAVE)
        return arrays


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"{where} is truncated or damaged: {error}", "copy or save it again") from error
    except OSError as error:
        raise InputError(
            f"{where} cannot be read: {error.strerror or error}",
            "check the path, its permissions and the free space in the temporary folder",
        ) from error
