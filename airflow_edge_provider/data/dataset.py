"""Samples for one model, served as valid batches without holding them all in memory."""

from __future__ import annotations

import copy
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from airflow_edge_provider.agent.batches import Feed, Outputs
from airflow_edge_provider.data.axes import Hints, input_axes, named_axes, output_axis, rows_may_vary
from airflow_edge_provider.data.casting import numpy_type
from airflow_edge_provider.data.classes import category_ids
from airflow_edge_provider.data.labels import holds_labels, label_key, read_labels, read_text_labels
from airflow_edge_provider.data.layout import Block, Column, arrange, fit_group
from airflow_edge_provider.data.samples import Description, LabelKind, Sample
from airflow_edge_provider.data.shapes import check_shapes, resolve_shapes, show
from airflow_edge_provider.data.sources import Contents, read_source
from airflow_edge_provider.data.synthetic import RandomArray
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Shapes, TensorSpec

BATCH_BYTES = 64 * 2**20  # what batches(None) stays under, unless one sample is larger
MAX_RUN_BYTES = 2 * 2**30  # the inputs of one run
_CHUNK_VALUES = 1 << 20
_MAX_NAMED = 8


@dataclass(eq=False, repr=False)
class Dataset:
    """Made by ``open_dataset`` or ``random_dataset``."""

    _blocks: Sequence[Block]
    _shapes: Shapes
    _hints: Hints
    name: str
    sha256: str
    synthetic: bool = False
    labels: np.ndarray | None = None
    warnings: list[str] = field(default_factory=list)
    # For images and text.
    samples: list[Sample] | None = None
    label_kind: LabelKind | None = None  # ``labels`` holds values; boxes and masks are in ``samples``
    classes: list[str] | None = None  # the model's, in order
    categories: dict[int, str] = field(default_factory=dict)  # a COCO file's, by id
    preprocess: str | dict[str, Any] | None = None
    description: Description | None = None

    def __post_init__(self) -> None:
        self.label_kind = self.label_kind if self.labels is None else "values"
        self._starts = np.cumsum([0, *(block.count for block in self._blocks)])
        self._indices = np.arange(self._starts[-1])

    def __len__(self) -> int:
        return len(self._indices)

    def batches(self, size: int | None = 1) -> Sequence[Feed]:
        """Model inputs of up to ``size`` samples; ``None`` is as many as fit in ``BATCH_BYTES``.

        A model's fixed batch overrides ``size``, and a short batch is filled up with its own samples.
        """
        return _Batches(self, self._cut(size))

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
        _check_run(block, size, self.name)
        return self._feed(self._cut(size)[0], size)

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

    def subset(self, indices: Iterable[int]) -> Dataset:
        chosen = np.fromiter(indices, np.int64)
        subset = copy.copy(self)
        subset._indices = self._indices[chosen]
        subset.sha256 = hashlib.sha256(self.sha256.encode() + chosen.tobytes()).hexdigest()
        subset.labels = None if self.labels is None else self.labels[chosen]
        subset.samples = self.samples and [self.samples[index] for index in chosen]
        return subset

    def changed(self, **fields: Any) -> Dataset:
        """The same inputs, described otherwise."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def fingerprint(self) -> str:
        """Equal for the same samples and labels, whatever the model that they were prepared for."""
        digest = hashlib.sha256(self._indices.tobytes())
        if found := self.description:
            digest.update(json.dumps([found.content, found.label_content]).encode())
        else:
            for block in self._blocks:
                digest.update(b"".join(sorted(map(_checksums, block.columns))))
        labels = self.labels
        if labels is not None and self.classes and labels.ndim == 1 and labels.dtype.kind in "iu":
            names = dict(enumerate(self.classes))
            labels = np.array([names.get(label, str(label)) for label in labels.tolist()])
        if labels is not None:
            digest.update(labels.tobytes())
        return digest.hexdigest()

    @property
    def stated_task(self) -> str | None:
        """What the model's file says that it does."""
        return self._hints.stated_task

    def category_ids(self, count: int | None, names: Sequence[str] | None = None) -> list[int] | None:
        """The category of each of a detector's classes; ``None`` where the labels use the model's numbers."""
        return category_ids(self.categories, count, self.classes or names) if self.categories else None

    def _block_of(self, indices: np.ndarray) -> Block:
        return self._blocks[self._locate(indices[:1])[0]]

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
                    self._blocks[number].columns[position].read(at, count) for number, at, count in spans
                ]
                values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            else:
                item = spans[0][1] if column.kind == "runs" else 0
                values = column.read(item, 1).reshape(column.item_shape)
            axis = column.axis
            feed[column.spec.name] = np.ascontiguousarray(np.moveaxis(values, 0, axis)) if axis else values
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
    hints: Hints | None = None,
    name: str = "",
) -> Dataset:
    """Check a file, a folder or (a string) ``package.module:function`` against a model's inputs."""
    name = name or (source if isinstance(source, str) else source.name)
    check_shapes(specs, shapes or {})
    optional = {spec.name for spec in hints.optional} if hints else set()
    required = [spec.name for spec in specs if spec.name not in optional]
    return fit_dataset(read_source(source, scratch, name, required), specs, name, shapes, hints=hints)


def fit_dataset(
    contents: Contents,
    specs: Sequence[TensorSpec],
    name: str,
    shapes: Shapes | None = None,
    *,
    hints: Hints | None = None,
) -> Dataset:
    hints = hints or Hints(named_axes(specs))
    blocks = [fit_group(group, specs, hints) for group in contents.groups]
    for block in blocks:
        _check_run(block, block.fixed_batch or 1, name)
    if found := contents.description:
        values = None if found.labels is None else found.labels.tolist()
        key = json.dumps([found.sha256, values, found.classes, found.label_content])
        known = {
            field: getattr(found, field)
            for field in ("labels", "warnings", "samples", "label_kind", "categories")
        }
        sha256, classes = (
            hashlib.sha256(key.encode()).hexdigest(),
            found.classes or list(hints.class_names) or None,
        )
        return Dataset(blocks, shapes or {}, hints, name, sha256, classes=classes, description=found, **known)
    labels, unused = _find_labels(contents, blocks, name)
    left_out = [
        *dict.fromkeys([*(key for block in blocks for key in block.left_out), *unused, *contents.left_out])
    ]
    listed = ", ".join(map(repr, left_out[:_MAX_NAMED])) + (", ..." if len(left_out) > _MAX_NAMED else "")
    warning = f"left out of {name}, as neither an input that this step feeds nor its labels: {listed}"
    warnings = ([warning] if left_out else []) + _byte_warnings(blocks, name)
    sha256 = _checked_hash(blocks, labels)
    return Dataset(blocks, shapes or {}, hints, name, sha256, labels=labels, warnings=warnings)


def random_dataset(
    specs: Sequence[TensorSpec],
    *,
    shapes: Shapes | None = None,
    hints: Hints | None = None,
    samples: int = 1,
    seed: int = 0,
) -> Dataset:
    """At least ``samples`` random samples: whole batches, where the model or ``shapes`` fixes one."""
    name = "random data"
    hints = hints or Hints(named_axes(specs))
    types = [numpy_type(spec) for spec in specs]  # first, since no shape would make a sequence feedable
    resolved = resolve_shapes(specs, shapes or {}, hints.axes)
    axes = input_axes(specs, resolved, hints, None)

    def column(index: int, spec: TensorSpec, kind: Any, count: int, item: Sequence[int], axis: int) -> Column:
        array = RandomArray(spec.name, (count, *item), types[index], (seed, index))
        return Column(spec, array, name, kind, count, tuple(item), axis)

    # One run's inputs show which of them have a batch axis.
    run = []
    for index, spec in enumerate(specs):
        shape, axis = resolved[spec.name], axes[spec.name]
        if spec.shape and axis is not None:
            run.append(column(index, spec, "rows", shape[axis], shape[:axis] + shape[axis + 1 :], axis))
        else:
            run.append(column(index, spec, "shared", 1, shape, 0))
    one = arrange(run, name, hints)
    _check_run(one, one.count, name)
    count = math.ceil(samples / one.count) * one.count
    columns = []
    for index, single in enumerate(one.columns):
        kind = "runs" if not one.batchable else "rows" if single.kind == "rows" else "shared"
        items = 1 if kind == "shared" else count
        columns.append(column(index, single.spec, kind, items, single.item_shape, single.axis))
    block = Block(columns, count, one.count if one.count > 1 else one.fixed_batch)
    key = json.dumps(["random", 1, seed, count, resolved, [spec.dtype for spec in specs]])
    sha256 = hashlib.sha256(key.encode()).hexdigest()
    return Dataset([block], {}, hints, name, sha256, synthetic=True)


def _run_bytes(block: Block, batch: int) -> int:
    return sum(
        math.prod(column.item_shape)
        * (numpy_type(column.spec).itemsize or 32)
        * (batch if column.kind == "rows" else 1)
        for column in block.columns
    )


def _check_run(block: Block, batch: int, name: str) -> None:
    if (size := _run_bytes(block, batch)) > MAX_RUN_BYTES:
        raise InputError(
            f"one run on {name} would take {size / 2**30:.1f} GiB of input; "
            f"the limit is {MAX_RUN_BYTES / 2**30:g} GiB",
            "use smaller shapes",
        )


def _find_labels(
    contents: Contents, blocks: Sequence[Block], name: str
) -> tuple[np.ndarray | None, list[str]]:
    """The labels, and those of a folder's label files that were not used."""
    count, text = sum(block.count for block in blocks), contents.labels_file
    unused = [f"{key}.npy" for key in contents.labels]
    if (key := label_key(contents.labels)) and holds_labels(key, contents.labels[key], count):
        unused.remove(f"{key}.npy")
        labels: np.ndarray | None = read_labels(contents.labels[key], count, name)
    else:
        labels = _gather_labels(blocks, [group.label for group in contents.groups])
    if text and labels is None:
        files = [group.label.rpartition("/")[2] for group in contents.groups]
        if (labels := read_text_labels(text, f"{name.rstrip('/')}/{text.name}", count, files)) is None:
            unused.append(f"{text.name} (it does not hold one label for each of the {count} samples)")
    elif text:
        unused.append(text.name)
    return labels, unused


def _gather_labels(blocks: Sequence[Block], names: Sequence[str]) -> np.ndarray | None:
    if all(block.labels is None for block in blocks):
        return None
    found: list[np.ndarray] = []
    for block, name in zip(blocks, names, strict=True):
        if block.labels is None:
            raise InputError(f"{name} has no labels, but other samples do", "label every sample, or none")
        found.append(read_labels(block.labels, block.count, name))
        if found[-1].shape[1:] != found[0].shape[1:]:
            raise InputError(
                f"the labels in {name} and {names[0]} differ in shape", "give them all one shape"
            )
    return np.concatenate(found)


def _byte_warnings(blocks: Sequence[Block], label: str) -> list[str]:
    names = dict.fromkeys(
        column.spec.name
        for block in blocks
        for column in block.columns
        if column.array.dtype == np.uint8 and column.spec.dtype.startswith("float")
    )
    return [
        f"input {name!r} in {label} holds bytes (0 to 255), which reach the model unscaled; "
        "apply the model's preprocessing, or save them as float32 if it takes this range"
        for name in names
    ]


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


def _checked_hash(blocks: Sequence[Block], labels: np.ndarray | None) -> str:
    """Hash the values as the model gets them. Reading them all also finds any that cannot be cast."""
    digest = hashlib.sha256()
    for block in blocks:
        for column in block.columns:
            facts = column.spec.name, column.kind, column.count, column.item_shape, column.axis
            digest.update(repr(facts).encode())
            for chunk in _chunks(column):
                digest.update(chunk.tobytes())
    if labels is not None:
        digest.update(repr((labels.shape, labels.dtype.str)).encode() + labels.tobytes())
    return digest.hexdigest()
