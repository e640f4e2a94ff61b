"""Samples for one model, served as valid batches without holding them all in memory."""

from __future__ import annotations

import copy
import hashlib
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from airflow_edge_provider.agent.batches import Feed, Outputs
from airflow_edge_provider.agent.chunks import Chunk
from airflow_edge_provider.data.axes import Hints, output_axis, rows_may_vary
from airflow_edge_provider.data.chunks import Packed
from airflow_edge_provider.data.classes import category_ids
from airflow_edge_provider.data.layout import Block, Column, Group, fit_group
from airflow_edge_provider.data.samples import LabelKind, Sample, even_sample, queries_of, whole_queries
from airflow_edge_provider.data.shapes import show
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Shapes, TensorSpec

BATCH_BYTES = 64 * 2**20  # what batches(None) stays under, unless one sample is larger
_CHUNK_VALUES = 1 << 20


@dataclass(eq=False, repr=False)
class Dataset:
    """Every reader returns one, and so does ``random_dataset``."""

    blocks: Sequence[Block]
    inputs: Sequence[TensorSpec]  # of the model
    _shapes: Shapes
    _hints: Hints
    name: str
    groups: Sequence[Group] = ()  # as they were read, one for each block
    sha256: str = ""  # of the samples as the model gets them, and of their labels
    synthetic: bool = False
    labels: np.ndarray | None = None
    label_kind: LabelKind | None = None  # ``labels`` holds values; the other kinds are in ``samples``
    classes: list[str] | None = None  # the model's, in order
    warnings: list[str] = field(default_factory=list)
    # For images, audio and text.
    samples: list[Sample] | None = None
    packed: Packed | None = None
    contents: bytes | None = None  # compressed JSON that tells the files or sentences, and label files, apart
    categories: dict[int, str] = field(default_factory=dict)  # a COCO file's or a data.yaml's, by id
    unused_zero: bool = False  # whether category 0 is listed, and has no box
    preprocess: str | dict[str, Any] | None = None  # as it was given
    recipe: dict[str, Any] | None = None  # what a preprocessor's configuration said

    def __post_init__(self) -> None:
        self._starts = np.cumsum([0, *(block.count for block in self.blocks)])
        self._indices = np.arange(self._starts[-1])

    @classmethod
    def fit(
        cls, groups: Sequence[Group], inputs: Sequence[TensorSpec], shapes: Shapes, hints: Hints, name: str
    ) -> Dataset:
        """Check the arrays against a model's inputs. The reader then adds all else that it knows."""
        return cls(_fitted(groups, inputs, hints, name), inputs, shapes, hints, name, groups)

    def refitted(self, inputs: Sequence[TensorSpec], shapes: Shapes) -> Dataset:
        """All the samples that were read, for inputs of the same names and other shapes."""
        blocks = _fitted(self.groups, inputs, self._hints, self.name)
        return replace(self, blocks=blocks, inputs=inputs, _shapes=shapes)

    def __len__(self) -> int:
        return len(self._indices)

    def batches(self, size: int | None = 1) -> Sequence[Feed]:
        """Model inputs of up to ``size`` samples; ``None`` is as many as fit in ``BATCH_BYTES``.

        A model's fixed batch overrides ``size``, and a short batch is filled up with its own samples.
        """
        return _Batches(self, self._bounds(size))

    def batch_sizes(self, size: int | None = 1) -> Iterator[tuple[int, int]]:
        """For each of ``batches(size)``: its samples, and their number once it is filled up."""
        for indices in self._cut(size):
            yield len(indices), self._block_of(indices).fixed_batch or len(indices)

    def batch_samples(self, size: int | None = 1) -> list[range]:
        """For each of ``batches(size)``: the positions of its samples."""
        return [range(start, end) for start, end in self._bounds(size).tolist()]

    @property
    def size_bytes(self) -> int:
        """Of the samples as the model gets them."""
        counts = np.bincount(self._locate(self._indices), minlength=len(self.blocks)).tolist()
        return sum(count * block.run_bytes(1) for count, block in zip(counts, self.blocks, strict=True))

    def pixel_chunks(self) -> list[Chunk] | None:
        """The chunks of its images, where stacking them in order and looking them up gives the batches."""
        packed = self.packed
        if not (packed and packed.tables and (np.diff(self._indices) > 0).all()):
            return None
        stacked = (
            column.kind == "rows" and column.array.shape[1:] == column.item_shape and not column.axis
            for block in self.blocks
            for column in block.columns
        )
        return packed.chunks_of(self._indices) if all(stacked) else None

    def hash_batches(self, size: int | None = 1) -> str:
        """Equal for the same ``batches(size)``, whatever the labels."""
        digest = hashlib.sha256()
        if self.packed:  # their values need not be read
            shapes = [
                [column.run_shape(block.fixed_batch or 0) for column in block.columns]
                for block in self.blocks
            ]
            digest.update(repr((self.packed.sha256, shapes, size)).encode() + self._indices.tobytes())
            return digest.hexdigest()
        for number, feed in enumerate(self.batches(size)):
            for name, array in feed.items():
                digest.update(repr((number, name, array.dtype.str, array.shape)).encode() + array.tobytes())
        return digest.hexdigest()

    @property
    def example_size(self) -> int:
        """The samples in ``example``: 1, unless the model or ``shapes`` says otherwise."""
        block = self._block_of(self._indices)
        stated = (
            shape[column.axis]
            for column in block.columns
            if column.kind == "rows" and (shape := self._shapes.get(column.spec.name))
        )
        return block.fixed_batch or next(stated, 1) or 1

    @property
    def may_hold_images(self) -> bool:
        """False for clips and sentences. Arrays may hold anything."""
        return not self.samples or self.samples[0].geometry is not None

    @property
    def rows_may_vary(self) -> bool:
        """Whether only a run for each sample would tell whose rows an output holds."""
        return rows_may_vary(self._hints)

    def example(self) -> Feed:
        """The input of one run."""
        block, size = self._block_of(self._indices), self.example_size
        for column in block.columns:
            shape = column.run_shape(size)
            if self._shapes.get(column.spec.name, shape) != shape:
                raise InputError(
                    f"shapes gives {show(self._shapes[column.spec.name])} for input {column.spec.name!r}, "
                    f"but in {self.name} it is {show(shape)}",
                    "make them agree, or leave one of them out",
                )
        block.check_run(size, self.name)
        return self._feed(next(self._cut(size)), size)

    def trim(self, outputs: Iterable[Feed], size: int | None = 1) -> Iterator[Outputs]:
        """The outputs of ``batches(size)``, samples first, without the rows that answer padding."""
        for indices, feed in zip(self._cut(size), outputs, strict=True):
            block, count = self._block_of(indices), len(indices)
            batch = block.fixed_batch or count
            inputs = {column.axis for column in block.columns if column.kind == "rows"}
            hints = self._hints if inputs else replace(self._hints, stated=frozenset())
            axes = {
                name: output_axis(name, array.shape, batch, inputs, hints) for name, array in feed.items()
            }
            arrays = dict(feed)
            for name, axis in axes.items():
                if axis is not None:
                    arrays[name] = np.moveaxis(feed[name], axis, 0)[:count]
                elif count < batch:
                    raise InputError(
                        f"the model takes {batch} samples at a time, and {self.name} leaves {count} "
                        f"over; output {name!r} has no batch axis, so padding would change it",
                        f"give a multiple of {batch} samples, or the output's axis in batch_axes",
                    )
            yield Outputs(arrays, axes, count)

    def values_of(self, name: str, sample: int) -> np.ndarray | None:
        """One input of one sample, without reading the others. ``None`` where the input is not fed."""
        indices = self._indices[sample : sample + 1]
        number = self._locate(indices)[0]
        for column in self.blocks[number].columns:
            if column.spec.name == name:
                item = 0 if column.kind == "shared" else int(indices[0] - self._starts[number])
                return column.read(item, 1)[0]
        return None

    def subset(self, indices: Iterable[int]) -> Dataset:
        chosen = np.fromiter(indices, np.int64)
        subset = copy.copy(self)
        subset._indices = self._indices[chosen]
        subset.sha256 = hashlib.sha256(self.sha256.encode() + chosen.tobytes()).hexdigest()
        subset.labels = None if self.labels is None else self.labels[chosen]
        subset.samples = self.samples and [self.samples[index] for index in chosen]
        return subset

    def sample(self, count: int, labels: np.ndarray | None = None) -> Dataset:
        """At most this many, even across the classes of ``labels``, which by default are its own."""
        return self if len(self) <= count else self.subset(self.spread(count, labels))

    def spread(self, count: int, labels: np.ndarray | None = None) -> list[int]:
        """The positions of ``sample``."""
        if queries := queries_of(self.samples):
            return whole_queries(queries, count)
        labels = self.labels if labels is None else labels
        classes = [None] * len(self)
        if labels is not None and labels.size == len(self) and labels.dtype.kind != "f":
            classes = labels.ravel().tolist()
        return even_sample(range(len(self)), classes, count)

    def has_samples_of(self, other: Dataset) -> bool:
        """Whether two readings of one source, perhaps for different models, chose the same samples."""
        ours, theirs = ([sample.name for sample in side.samples or ()] for side in (self, other))
        return ours == theirs and np.array_equal(self._indices, other._indices)

    def changed(self, **fields: Any) -> Dataset:
        """The same inputs, described otherwise."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def with_labels(self, labels: np.ndarray | None) -> Dataset:
        return self.changed(labels=labels, label_kind=None if labels is None else "values")

    def fingerprint(self) -> str:
        """Equal for the same samples and labels, whatever the model that they were prepared for."""
        digest = hashlib.sha256(self._indices.tobytes())
        if self.contents is not None:
            digest.update(zlib.decompress(self.contents))
        else:
            for block in self.blocks:
                digest.update(b"".join(sorted(map(_checksums, block.columns))))
        labels = self.labels
        if labels is not None and self.classes and labels.ndim == 1 and labels.dtype.kind in "iu":
            names = dict(enumerate(self.classes))
            labels = np.array([names.get(label, str(label)) for label in labels.tolist()])
        if labels is not None:
            digest.update(labels.tobytes())
        return digest.hexdigest()

    def hash_values(self) -> str:
        """Hash the labels, and the values as the model gets them. This finds any that cannot be cast."""
        digest = hashlib.sha256()
        for block in self.blocks:
            for column in block.columns:
                facts = column.spec.name, column.kind, column.count, column.item_shape, column.axis
                digest.update(repr(facts).encode())
                for chunk in _chunks(column):
                    digest.update(chunk.tobytes())
        if (labels := self.labels) is not None:
            digest.update(repr((labels.shape, labels.dtype.str)).encode() + labels.tobytes())
        return digest.hexdigest()

    @property
    def outputs(self) -> Sequence[TensorSpec]:
        """Of the model."""
        return self._hints.outputs

    @property
    def hints(self) -> Hints:
        """With what the model's file says of itself."""
        return self._hints

    def category_ids(self, count: int | None, names: Sequence[str] | None = None) -> list[int] | None:
        """The category of each of a detector's classes; ``None`` where the labels use the model's numbers."""
        if not self.categories:
            return None
        return category_ids(self.categories, count, self.classes or names, self.unused_zero)

    def _block_of(self, indices: np.ndarray) -> Block:
        return self.blocks[self._locate(indices[:1])[0]]

    def _locate(self, indices: np.ndarray) -> list[int]:
        return (np.searchsorted(self._starts, indices, side="right") - 1).tolist()

    def _bounds(self, size: int | None) -> np.ndarray:
        """Where each batch starts and ends, among the samples."""
        edges = [0]
        owners = (self.blocks[number] for number in self._locate(self._indices))
        for _, alike in groupby(owners, key=lambda block: block.batch_key):
            block, *others = alike
            end = edges[-1] + 1 + len(others)
            most = size or max(1, BATCH_BYTES // max(1, block.run_bytes(1)))
            step = (block.fixed_batch or most) if block.batchable else 1
            edges += [*range(edges[-1] + step, end, step), end]
        return np.array([edges[:-1], edges[1:]], np.int64).T

    def _cut(self, size: int | None) -> Iterator[np.ndarray]:
        return (self._indices[start:end] for start, end in self._bounds(size))

    def _feed(self, indices: np.ndarray, size: int | None = None) -> Feed:
        block = self._block_of(indices)
        indices = np.resize(indices, block.fixed_batch or (size if block.batchable else 1) or len(indices))
        spans: list[list[int]] = []  # block, first item, items: neighbours are read at once
        for number, index in zip(self._locate(indices), indices.tolist(), strict=True):
            item = index - int(self._starts[number])
            if spans and spans[-1][0] == number and sum(spans[-1][1:]) == item:
                spans[-1][2] += 1
            else:
                spans.append([number, item, 1])
        feed = {}
        for position, column in enumerate(block.columns):
            if column.kind == "rows":
                pieces = [
                    self.blocks[number].columns[position].read(at, count) for number, at, count in spans
                ]
                values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            else:
                item = spans[0][1] if column.kind == "runs" else 0
                values = column.read(item, 1).reshape(column.item_shape)
            axis = column.axis
            feed[column.spec.name] = np.ascontiguousarray(np.moveaxis(values, 0, axis)) if axis else values
        return feed


class _Batches(Sequence[Feed]):
    def __init__(self, dataset: Dataset, bounds: np.ndarray) -> None:
        self._dataset = dataset
        self._bounds = bounds

    def __len__(self) -> int:
        return len(self._bounds)

    def __iter__(self) -> Iterator[Feed]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Batches(self._dataset, self._bounds[index])
        start, end = self._bounds[index]
        return self._dataset._feed(self._dataset._indices[start:end])


def _fitted(groups: Sequence[Group], inputs: Sequence[TensorSpec], hints: Hints, name: str) -> list[Block]:
    blocks = [fit_group(group, inputs, hints) for group in groups]
    for block in blocks:
        block.check_run(block.fixed_batch or 1, name)
    return blocks


def _chunks(column: Column) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK_VALUES // max(1, math.prod(column.item_shape)))
    for start in range(0, column.count, step):
        yield column.read(start, min(step, column.count - start))


def _checksums(column: Column) -> bytes:
    """The sum of each sample's bits, which does not depend on the order of its axes."""
    sums = []
    for chunk in _chunks(column):
        if chunk.dtype.kind in "biuf":
            bits = np.ascontiguousarray(chunk).view(f"u{chunk.itemsize}")
            sums.append(bits.reshape(len(chunk), -1).sum(1, dtype=np.uint64).tobytes())
        else:
            sums.append(repr(chunk.tolist()).encode())
    return b"".join(sums)
