"""Samples for one model, served as valid batches without holding them all in memory."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.arrays import Array, size_of
from airflow_edge_provider.data.casting import numpy_type
from airflow_edge_provider.data.layout import Block, Column, arrange, fit_group
from airflow_edge_provider.data.shapes import check_shapes, resolve_shapes, show
from airflow_edge_provider.data.sources import Contents, read_source
from airflow_edge_provider.data.synthetic import RandomArray
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Shapes, TensorSpec

BATCH_BYTES = 64 * 2**20  # what batches(None) stays under, unless one sample is larger
MAX_RUN_BYTES = 2 * 2**30  # the inputs of one run
_CHUNK_VALUES = 1 << 20


class Dataset:
    """Made by ``open_dataset`` or ``random_dataset``."""

    def __init__(
        self,
        blocks: Sequence[Block],
        *,
        name: str,
        sha256: str,
        synthetic: bool,
        shapes: Shapes,
        labels: np.ndarray | None = None,
        indices: Sequence[int] | None = None,
    ) -> None:
        self.name = name
        self.sha256 = sha256
        self.synthetic = synthetic
        self.labels = labels
        self._blocks = blocks
        self._shapes = shapes
        self._starts = np.cumsum([0, *(block.count for block in blocks)])
        self._indices = np.arange(self._starts[-1]) if indices is None else np.asarray(indices)

    def __len__(self) -> int:
        return len(self._indices)

    def batches(self, size: int | None = 1) -> Sequence[Feed]:
        """Model inputs of up to ``size`` samples; ``None`` is as many as fit in ``BATCH_BYTES``.

        A model's fixed batch overrides ``size``, and a short batch is filled up with its own samples.
        """
        return _Batches(self, self._cut(size))

    def example(self) -> Feed:
        """The input of one run: batch 1, unless the model or ``shapes`` says otherwise."""
        block = self._blocks[self._locate(self._indices[:1])[0]]
        stated = [self._shapes.get(each.spec.name) for each in block.columns if each.kind == "rows"]
        size = block.fixed_batch or next((shape[0] for shape in stated if shape), 1) or 1
        for column in block.columns:
            shape = [size, *column.item_shape] if column.kind == "rows" else list(column.item_shape)
            if self._shapes.get(column.spec.name, shape) != shape:
                raise InputError(
                    f"shapes gives {show(self._shapes[column.spec.name])} for input {column.spec.name!r}, "
                    f"but in {self.name} it is {show(shape)}",
                    "make them agree, or leave one of them out",
                )
        _check_run(block, size, self.name)
        return self._feed(self._cut(size)[0], size)

    def trim(self, outputs: Iterable[Feed], size: int | None = 1) -> Iterator[Feed]:
        """The outputs of ``batches(size)``, without the rows that answer padding."""
        for indices, feed in zip(self._cut(size), outputs, strict=True):
            batch = self._blocks[self._locate(indices[:1])[0]].fixed_batch or len(indices)
            if batch == len(indices):
                yield feed
                continue
            for name, array in feed.items():
                if array.shape[:1] != (batch,):
                    raise InputError(
                        f"the model takes {batch} samples at a time, and {self.name} leaves {len(indices)} "
                        f"over; output {name!r} has no batch axis, so padding would change it",
                        f"give a multiple of {batch} samples",
                    )
            yield {name: array[: len(indices)] for name, array in feed.items()}

    def join(self, outputs: Iterable[Feed]) -> Feed:
        """Trimmed batches as one array an output. Where their shapes differ: ``<name>/<batch number>``."""
        feeds = list(outputs)
        if len(feeds) == 1:
            return feeds[0]
        joined = {}
        for name in dict.fromkeys(name for feed in feeds for name in feed):
            arrays = {number: feed[name] for number, feed in enumerate(feeds) if name in feed}
            if (
                len(arrays) == len(feeds)
                and len({np.atleast_1d(each).shape[1:] for each in arrays.values()}) == 1
            ):
                joined[name] = np.concatenate([np.atleast_1d(each) for each in arrays.values()])
            else:
                joined.update({f"{name}/{number}": array for number, array in arrays.items()})
        return joined

    def subset(self, indices: Iterable[int]) -> Dataset:
        chosen = np.fromiter(indices, np.int64)
        return Dataset(
            self._blocks,
            name=self.name,
            sha256=hashlib.sha256(self.sha256.encode() + chosen.tobytes()).hexdigest(),
            synthetic=self.synthetic,
            shapes=self._shapes,
            labels=None if self.labels is None else self.labels[chosen],
            indices=self._indices[chosen].tolist(),
        )

    def _locate(self, indices: np.ndarray) -> list[int]:
        return (np.searchsorted(self._starts, indices, side="right") - 1).tolist()

    def _cut(self, size: int | None) -> list[np.ndarray]:
        cuts, start = [], 0
        owners = (self._blocks[number] for number in self._locate(self._indices))
        for _, alike in groupby(owners, key=lambda block: block.batch_key):
            block, *others = alike
            end = start + 1 + len(others)
            most = size or max(1, BATCH_BYTES // max(1, _run_bytes(block, 1)))
            step = (block.fixed_batch or most) if block.batchable else 1
            cuts += [self._indices[at : min(at + step, end)] for at in range(start, end, step)]
            start = end
        return cuts

    def _feed(self, indices: np.ndarray, size: int | None = None) -> Feed:
        block = self._blocks[self._locate(indices[:1])[0]]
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
                    self._blocks[number].columns[position].read(at, count) for number, at, count in spans
                ]
                feed[column.spec.name] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            else:
                item = spans[0][1] if column.kind == "runs" else 0
                feed[column.spec.name] = column.read(item, 1).reshape(column.item_shape)
        return feed


class _Batches(Sequence[Feed]):
    def __init__(self, dataset: Dataset, cuts: list[np.ndarray]) -> None:
        self._dataset = dataset
        self._cuts = cuts

    def __len__(self) -> int:
        return len(self._cuts)

    def __iter__(self) -> Iterator[Feed]:
        return map(self._dataset._feed, self._cuts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Batches(self._dataset, self._cuts[index])
        return self._dataset._feed(self._cuts[index])


def open_dataset(
    source: Path | str,
    specs: Sequence[TensorSpec],
    scratch: Path,
    *,
    shapes: Shapes | None = None,
    name: str = "",
) -> Dataset:
    """Check a file, a folder or (a string) ``package.module:function`` against a model's inputs."""
    name = name or (source if isinstance(source, str) else source.name)
    check_shapes(specs, shapes or {})
    return fit_dataset(read_source(source, scratch, name, [spec.name for spec in specs]), specs, name, shapes)


def fit_dataset(
    contents: Contents, specs: Sequence[TensorSpec], name: str, shapes: Shapes | None = None
) -> Dataset:
    blocks = [fit_group(group, specs) for group in contents.groups]
    for block in blocks:
        _check_run(block, block.fixed_batch or 1, name)
    if contents.labels is not None:
        labels: np.ndarray | None = _read_labels(contents.labels, sum(block.count for block in blocks), name)
    else:
        labels = _gather_labels(blocks, [group.label for group in contents.groups])
    sha256 = _checked_hash(blocks, labels)
    return Dataset(blocks, name=name, sha256=sha256, synthetic=False, shapes=shapes or {}, labels=labels)


def random_dataset(
    specs: Sequence[TensorSpec], *, shapes: Shapes | None = None, samples: int = 1, seed: int = 0
) -> Dataset:
    """At least ``samples`` random samples: whole batches, where the model or ``shapes`` fixes one."""
    name = "random data"
    types = [numpy_type(spec) for spec in specs]  # first, since no shape would make a sequence feedable
    resolved = resolve_shapes(specs, shapes or {})

    def column(index: int, spec: TensorSpec, kind: Any, count: int, item: Sequence[int]) -> Column:
        array = RandomArray(spec.name, (count, *item), types[index], (seed, index))
        return Column(spec, array, name, kind, count, tuple(item))

    # One run's inputs show which of them have a batch axis.
    run = [
        column(index, spec, "rows", shape[0], shape[1:])
        if (shape := resolved[spec.name]) and spec.shape
        else column(index, spec, "shared", 1, shape)
        for index, spec in enumerate(specs)
    ]
    one = arrange(run, name)
    _check_run(one, one.count, name)
    count = math.ceil(samples / one.count) * one.count
    columns = [
        column(index, each.spec, "shared", 1, each.item_shape)
        if one.batchable and each.kind != "rows"
        else column(index, each.spec, "rows" if one.batchable else "runs", count, each.item_shape)
        for index, each in enumerate(one.columns)
    ]
    block = Block(columns, count, one.count if one.count > 1 else one.fixed_batch)
    key = json.dumps(["random", 1, seed, count, resolved, [spec.dtype for spec in specs]])
    return Dataset(
        [block], name=name, sha256=hashlib.sha256(key.encode()).hexdigest(), synthetic=True, shapes={}
    )


def _run_bytes(block: Block, batch: int) -> int:
    return sum(
        math.prod(each.item_shape)
        * (numpy_type(each.spec).itemsize or 32)
        * (batch if each.kind == "rows" else 1)
        for each in block.columns
    )


def _check_run(block: Block, batch: int, name: str) -> None:
    if (size := _run_bytes(block, batch)) > MAX_RUN_BYTES:
        raise InputError(
            f"one run on {name} would take {size / 2**30:.1f} GiB of input; "
            f"the limit is {MAX_RUN_BYTES / 2**30:g} GiB",
            "use smaller shapes",
        )


def _read_labels(array: Array, count: int, label: str) -> np.ndarray:
    shape = array.shape if count > 1 or array.shape[:1] == (1,) else (1, *array.shape)
    if shape[:1] != (count,) or size_of(array) > MAX_RUN_BYTES:
        raise InputError(
            f"the labels in {label} are {show(array.shape)}, for {count} samples",
            "give one label for each sample, along the first axis, and at most 2 GiB of them",
        )
    return array.read(0, math.prod(shape)).reshape(shape)


def _gather_labels(blocks: Sequence[Block], names: Sequence[str]) -> np.ndarray | None:
    if all(block.labels is None for block in blocks):
        return None
    found: list[np.ndarray] = []
    for block, name in zip(blocks, names, strict=True):
        if block.labels is None:
            raise InputError(f"{name} has no labels, but other samples do", "label every sample, or none")
        found.append(_read_labels(block.labels, block.count, name))
        if found[-1].shape[1:] != found[0].shape[1:]:
            raise InputError(
                f"the labels in {name} and {names[0]} differ in shape", "give them all one shape"
            )
    return np.concatenate(found)


def _checked_hash(blocks: Sequence[Block], labels: np.ndarray | None) -> str:
    """Hash the values as the model gets them. Reading them all also finds any that cannot be cast."""
    digest = hashlib.sha256()
    for block in blocks:
        for column in block.columns:
            digest.update(repr((column.spec.name, column.kind, column.count, column.item_shape)).encode())
            step = max(1, _CHUNK_VALUES // max(1, math.prod(column.item_shape)))
            for start in range(0, column.count, step):
                digest.update(column.read(start, min(step, column.count - start)).tobytes())
    if labels is not None:
        digest.update(repr((labels.shape, labels.dtype.str)).encode() + labels.tobytes())
    return digest.hexdigest()
