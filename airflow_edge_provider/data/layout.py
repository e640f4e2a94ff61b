"""Matching a group of arrays to a model's inputs: which array is which, and where its samples lie."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from airflow_edge_provider.data.arrays import Array
from airflow_edge_provider.data.casting import cast, numpy_type
from airflow_edge_provider.data.shapes import fits, is_batch, show
from airflow_edge_provider.data.sources import LABELS, Group
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import TensorSpec


@dataclass(frozen=True)
class Column:
    """One input's values, as ``count`` consecutive items of one shape.

    An item is one sample of a batch (``rows``), the whole input of one run (``runs``), or the one
    value that every run gets (``shared``).
    """

    spec: TensorSpec
    array: Array
    label: str
    kind: Literal["rows", "runs", "shared"]
    count: int
    item_shape: tuple[int, ...]

    def read(self, start: int, count: int) -> np.ndarray:
        size = math.prod(self.item_shape)
        values = self.array.read(start * size, count * size)
        return cast(values, self.spec, self.label).reshape(count, *self.item_shape)

    def whole(self) -> Column:
        return replace(self, kind="shared", count=1, item_shape=(self.count, *self.item_shape))


@dataclass(frozen=True)
class Block:
    """The samples of one group."""

    columns: list[Column]
    count: int
    fixed_batch: int | None = None
    labels: Array | None = None

    @cached_property
    def batchable(self) -> bool:
        """False where a sample is a whole run."""
        return any(column.kind == "rows" for column in self.columns)

    @cached_property
    def batch_key(self) -> Hashable:
        """Samples of blocks with equal keys can be in one batch."""
        return tuple(each.item_shape if each.kind == "rows" else id(self) for each in self.columns)


def fit_group(group: Group, specs: Sequence[TensorSpec]) -> Block:
    arrays, labels = _by_input(group, specs)
    block = arrange([_column(spec, arrays[spec.name], group.label) for spec in specs], group.label)
    if block.count == 0:
        raise InputError(f"{group.label} holds no samples", "give at least one")
    return replace(block, labels=labels)


def arrange(columns: list[Column], label: str) -> Block:
    """Decide, over all inputs, which first axes count samples."""
    rows = [each for each in columns if each.kind == "rows"]
    runs = [each for each in columns if each.kind == "runs"]
    batch = None
    if rows and all(_fixed(each) is not None for each in rows):
        batch = _fixed(max(rows, key=lambda each: (each.count != _fixed(each), len(each.item_shape))))
    batched = [each for each in rows if _fixed(each) == batch and is_batch(each.spec, 0)]
    count = max((each.count for each in batched), default=1)
    # A lone number such as a threshold, stored as [1], goes with every sample.
    batched = [
        each for each in batched if each.count == count or each.item_shape or _fixed(each) != each.count
    ]

    names = [_first(each) for each in batched]
    uneven = any(each.count != count for each in batched)
    if uneven and (batch is not None or len(set(names)) == 1):
        raise _uneven(batched, label)
    # Where the batch also shows on an inner axis, as in an LSTM's state, the inputs cannot be cut apart.
    inner = {each for column in columns for each in (column.spec.shape or ())[1:] if isinstance(each, str)}
    if uneven or inner.intersection(names) or batch == 0:
        batched = []

    def settled(column: Column) -> Column:
        if column.kind != "rows":
            return column
        if any(column is each for each in batched):
            if not runs:
                return column
            size = batch or 1
            if column.count == runs[0].count * size:
                return replace(
                    column, kind="runs", count=runs[0].count, item_shape=(size, *column.item_shape)
                )
            if column.count != size:
                raise _uneven([column, *runs], label)
        if _fixed(column) not in (None, column.count):
            raise _wrong_shape(column.spec, column.array.shape, label)
        return column.whole()

    if len({each.count for each in runs}) > 1:
        raise _uneven(runs, label)
    columns = [settled(each) for each in columns]
    if runs or not batched:
        return Block(columns, runs[0].count if runs else 1)
    return Block(columns, count, batch)


def _first(column: Column) -> int | str | None:
    return column.spec.shape[0] if column.spec.shape else None


def _fixed(column: Column) -> int | None:
    first = _first(column)
    return first if isinstance(first, int) else None


def _by_input(group: Group, specs: Sequence[TensorSpec]) -> tuple[dict[str, Array], Array | None]:
    names = [spec.name for spec in specs]
    arrays = dict(group.arrays)
    labels = None if LABELS in names else arrays.pop(LABELS, None)
    if len(names) == 1 and list(arrays) == ["arr_0"]:
        return {names[0]: arrays["arr_0"]}, labels
    # Several unnamed arrays in a file could be in any order, but a function's tuple has one.
    if group.ordered and len(arrays) - len(names) in (0, 1):
        return dict(zip(names, arrays.values(), strict=False)), arrays.get(f"arr_{len(names)}")
    for name in names:
        if name not in arrays:
            raise InputError(
                f"input {name!r} is missing from {group.label} (found: {', '.join(group.arrays)}); "
                f"the model takes {', '.join(names)}",
                f"key each array by its input's name: numpy.savez(path, **{{{name!r}: array}})",
            )
    return arrays, labels


def _column(spec: TensorSpec, array: Array, label: str) -> Column:
    numpy_type(spec)
    shape, wanted = array.shape, spec.shape
    if wanted is None or not wanted:
        if wanted is None or not shape:
            return Column(spec, array, label, "shared", 1, shape)
        if shape == (1,):
            return Column(spec, array, label, "shared", 1, ())
    elif len(shape) == len(wanted) and fits(shape[1:], wanted[1:]):
        return Column(spec, array, label, "rows", shape[0], shape[1:])
    elif fits(shape, wanted[1:]):
        return Column(spec, array, label, "rows", 1, shape)
    if shape and fits(shape[1:], wanted):
        return Column(spec, array, label, "runs", shape[0], shape[1:])
    raise _wrong_shape(spec, shape, label)


def _wrong_shape(spec: TensorSpec, shape: tuple[int, ...], label: str) -> InputError:
    cause = f"input {spec.name!r} in {label} is {show(shape)}; the model takes {show(spec.shape)}"
    if spec.shape and len(spec.shape) == 4 and len(shape) in (3, 4):
        for order, given, wanted in (((2, 0, 1), "NHWC", "NCHW"), ((1, 2, 0), "NCHW", "NHWC")):
            moved = [shape[-3:][axis] for axis in order]
            if fits(moved, spec.shape[1:]) and moved[wanted.index("C") - 1] <= 4:
                axes = (0, *(axis + 1 for axis in order)) if len(shape) == 4 else order
                return InputError(
                    f"{cause}: the data is {given} and the model is {wanted}", f"save array.transpose{axes}"
                )
    return InputError(cause, "save it in the model's shape, with samples along the first axis")


def _uneven(columns: Sequence[Column], label: str) -> InputError:
    counts = ", ".join(f"{each.spec.name!r} has {each.count}" for each in columns)
    return InputError(
        f"the inputs in {label} have different numbers of samples: {counts}",
        "give every input the same samples, along the first axis",
    )
