"""A model's outputs, batch by batch, as the arrays of one file; and back."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from airflow_edge_provider.agent.batches import Feed, Outputs
from airflow_edge_provider.data.arrays import Array, SamplesFirst
from airflow_edge_provider.errors import InputError

_SMALL_BYTES = 1024


def join_outputs(batches: Iterable[Outputs]) -> Feed:
    """One array for each output, in the model's layout. Where its shape varies: ``<name>/<batch number>``."""
    batches = _on_disk(batches)
    joined = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        axes = {number: batch.axes[name] or 0 for number, batch in enumerate(batches) if name in batch}
        arrays = {number: batches[number][name] for number in axes}
        arrays |= {number: np.moveaxis(arrays[number], 0, axis) for number, axis in axes.items() if axis}
        if len(batches) == 1:
            joined[name] = arrays[0]
        elif len(axes) == len(batches) and len(set(axes.values())) == 1 and _regular(batches, name):
            joined[name] = _concatenate([np.atleast_1d(array) for array in arrays.values()], axes[0])
        else:
            joined.update({f"{name}/{number}": array for number, array in arrays.items()})
    return joined


def _is_large(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and array.nbytes > _SMALL_BYTES


def _on_disk(batches: Iterable[Outputs]) -> list[Outputs]:
    """With large arrays mapped from a file, since a segmenter's outputs for a folder do not fit in memory."""
    kept, stored = [], []
    with tempfile.TemporaryFile() as file:
        for batch in batches:
            kept.append(own := Outputs(batch, batch.axes, batch.samples))
            for name, array in batch.items():
                if _is_large(array):
                    stored.append((own, name, array.shape, array.dtype, file.tell()))
                    file.write(array.tobytes())
                    own[name] = np.empty(0)
        file.flush()
        content = np.memmap(file, mode="r") if stored else None
    for own, name, shape, dtype, offset in stored:
        own[name] = np.ndarray(shape, dtype, content, offset)
    return kept


def _concatenate(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    if not _is_large(arrays[0]):
        return np.concatenate(arrays, axis)
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    with tempfile.TemporaryFile() as file:
        return np.concatenate(arrays, axis, out=np.memmap(file, arrays[0].dtype, "w+", shape=tuple(shape)))


def _regular(batches: list[Outputs], name: str) -> bool:
    """Whether every sample, or every batch, has equally many rows, so that joining hides no boundary."""
    shapes = [batch[name].shape or (1,) for batch in batches]
    per_sample = {shape[0] / batch.samples for shape, batch in zip(shapes, batches, strict=True)}
    return len({shape[1:] for shape in shapes}) == 1 and 1 in (len(per_sample), len(set(shapes)))


def split_outputs(
    arrays: Mapping[str, Array], axes: Mapping[str, int | None], samples: int
) -> Iterator[Outputs]:
    """The file of ``join_outputs``, a sample at a time. ``axes`` are those of ``Outputs``."""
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
