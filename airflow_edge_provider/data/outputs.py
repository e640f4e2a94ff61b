"""A model's outputs, batch by batch, as the arrays of one file; and back."""

from __future__ import annotations

import gzip
import math
import tempfile
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from airflow_edge_provider.agent.batches import Outputs, open_member, write_array
from airflow_edge_provider.data.arrays import Array, SamplesFirst, StoredArray, read_header
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import TensorSpec

_IN_MEMORY_BYTES = 1 << 20
_MOST_LISTED = 16  # batches of one output; a record travels through XCom


class _Form(NamedTuple):
    """Of one output in one batch."""

    shape: tuple[int, ...]  # with the samples first
    dtype: np.dtype
    axis: int  # where the model has them
    samples: int


class _Spool:
    """One output's batches, on disk: a segmenter's outputs for a folder do not fit in memory."""

    def __init__(self, file: IO[bytes], compress: bool) -> None:
        self._file, self.compress = file, compress
        self._stream = cast(IO[bytes], gzip.GzipFile("", "wb", 1, file)) if compress else file
        self.forms: dict[int, _Form] = {}  # by batch
        self._distinct: dict[_Form, _Form] = {}

    def add(self, number: int, array: np.ndarray, axis: int, samples: int) -> None:
        array = array.astype(str) if array.dtype == object else array
        form = _Form(array.shape, array.dtype, axis, samples)
        self.forms[number] = self._distinct.setdefault(form, form)
        self._stream.write(array.tobytes())

    def arrays(self) -> Iterator[np.ndarray]:
        """Each batch, in the model's layout. Nothing can be added afterwards."""
        if self.compress:
            self._stream.close()
        self._file.seek(0)
        stream = gzip.GzipFile("", "rb", fileobj=self._file) if self.compress else self._file
        for shape, dtype, axis, _ in self.forms.values():
            array = np.ndarray(shape, dtype, stream.read(math.prod(shape) * dtype.itemsize))
            yield np.moveaxis(array, 0, axis) if axis else array

    def is_regular(self) -> bool:
        """Whether every sample, or every batch, has equally many rows, so that joining hides no boundary."""
        forms = [form._replace(shape=form.shape or (1,)) for form in self._distinct]
        per_sample = {form.shape[0] / form.samples for form in forms}
        alike = len({(form.shape[1:], form.axis) for form in forms}) == 1
        return alike and 1 in (len(per_sample), len({form.shape for form in forms}))

    def write_joined(self, archive: zipfile.ZipFile, name: str) -> TensorSpec:
        first, dtype = self.forms[0], np.result_type(*{form.dtype for form in self._distinct})
        shape, axis = list(first.shape[1:]), first.axis
        shape.insert(axis, sum((form.shape or (1,))[0] for form in self.forms.values()))
        if axis and math.prod(shape):
            with tempfile.TemporaryFile() as file:
                joined, start = np.memmap(file, dtype, "w+", shape=tuple(shape)), 0
                for array in self.arrays():
                    joined[(slice(None),) * axis + (slice(start, start + array.shape[axis]),)] = array
                    start += array.shape[axis]
                write_array(archive, name, joined, self.compress)
        else:
            with open_member(archive, name, self.compress) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(shape)}
                np.lib.format.write_array_header_1_0(member, header)
                for array in self.arrays():
                    member.write(array.astype(dtype, copy=False).tobytes())
        return _spec(name, dtype, shape)


def write_outputs(
    path: Path, batches: Iterable[Outputs], compressed: Container[str] = ()
) -> list[TensorSpec]:
    """One array for each output, in the model's layout. Where its shape varies: ``<name>/<batch number>``."""
    spools: dict[str, _Spool] = {}
    specs, count = [], 0
    with ExitStack() as stack, zipfile.ZipFile(path, "w") as archive:
        for count, batch in enumerate(batches, 1):
            for name, array in batch.items():
                if name not in spools:
                    file = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES))
                    spools[name] = _Spool(file, name in compressed)
                spools[name].add(count - 1, array, batch.axes[name] or 0, batch.samples)
        for name, spool in spools.items():
            if 1 < count == len(spool.forms) and spool.is_regular():
                specs.append(spool.write_joined(archive, name))
                continue
            each = []
            for number, array in zip(spool.forms, spool.arrays(), strict=True):
                key = name if count == 1 else f"{name}/{number}"
                write_array(archive, key, array, spool.compress)
                each.append(_spec(key, array.dtype, array.shape))
            specs += each if len(each) <= _MOST_LISTED else [_summary(name, each)]
    return specs


def _summary(name: str, specs: Sequence[TensorSpec]) -> TensorSpec:
    """One entry for all batches, without the sizes that vary."""
    by_axis = zip_longest(*{tuple(spec.shape or ()) for spec in specs})
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in by_axis]
    return TensorSpec(name=f"{name}/*", dtype=specs[0].dtype, shape=shape)


def _spec(name: str, dtype: np.dtype, shape: Iterable[int]) -> TensorSpec:
    return TensorSpec(name=name, dtype="string" if dtype.kind == "U" else dtype.name, shape=list(shape))


@dataclass(frozen=True)
class _Member:
    """A compressed array in a file of outputs. It is never unpacked whole, so it is best read in order."""

    stream: IO[bytes]
    header_bytes: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, start: int, count: int) -> np.ndarray:
        self.stream.seek(self.header_bytes + start * self.dtype.itemsize)
        return np.frombuffer(self.stream.read(count * self.dtype.itemsize), self.dtype)


def open_outputs(path: Path) -> dict[str, Array]:
    """The arrays of a file from ``write_outputs``, whatever their size."""
    arrays: dict[str, Array] = {}
    with zipfile.ZipFile(path) as archive:  # its open members keep the file open
        for member in archive.infolist():
            stream = archive.open(member)
            shape, _, dtype = read_header(stream)
            name = member.filename.removesuffix(".npy")
            if member.compress_type == zipfile.ZIP_STORED:
                where = "the stored outputs"
                arrays[name] = StoredArray(
                    path, member, stream.tell(), shape, dtype, False, path.parent, where
                )
                stream.close()
            else:
                arrays[name] = _Member(stream, stream.tell(), shape, dtype)
    return arrays


def split_outputs(
    arrays: Mapping[str, Array], axes: Mapping[str, int | None], samples: int
) -> Iterator[Outputs]:
    """The file of ``write_outputs``, a sample at a time. ``axes`` are those of ``Outputs``."""
    for index in range(samples):
        yield Outputs(
            {name: _sample(arrays, name, axis, index, samples) for name, axis in axes.items()}, dict(axes), 1
        )


def _sample(arrays: Mapping[str, Array], name: str, axis: int | None, index: int, samples: int) -> np.ndarray:
    if f"{name}/{samples - 1}" in arrays:  # each batch held one sample
        array, index, samples = arrays[f"{name}/{index}"], 0, 1
    elif name in arrays:
        array = arrays[name]
    else:
        raise InputError(f"the stored output {name!r} cannot be split into samples")
    array = SamplesFirst(array, axis) if axis else array
    rows, *rest = array.shape or (1,)
    if rows % samples:
        raise InputError(f"the stored output {name!r} cannot be split into samples")
    size = rows // samples * math.prod(rest)
    return array.read(index * size, size).reshape(rows // samples, *rest)


def lined_up(
    before: Iterator[Outputs], after: Iterator[Outputs], sizes: Iterable[int]
) -> tuple[Iterator[Outputs], Iterator[Outputs]]:
    """Two runs' outputs in equal batches: a sample at a time, where the sizes of their batches differ."""
    if len(set(sizes)) == 1:
        return before, after
    return _one_by_one(before), _one_by_one(after)


def _one_by_one(batches: Iterator[Outputs]) -> Iterator[Outputs]:
    for batch in batches:
        split = [np.array_split(np.atleast_1d(array), batch.samples) for array in batch.values()]
        for sample in zip(*split, strict=True):
            yield Outputs(dict(zip(batch, sample, strict=True)), batch.axes, 1)
