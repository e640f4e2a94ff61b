"""Matching a group of arrays to a model's inputs: which array is which, and where its samples lie."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from airflow_edge_provider.data.arrays import Array, SamplesFirst
from airflow_edge_provider.data.axes import Hints, input_axes
from airflow_edge_provider.data.casting import cast, numpy_type
from airflow_edge_provider.data.labels import LABEL_NAMES, holds_labels, label_key
from airflow_edge_provider.data.shapes import fits, show
from airflow_edge_provider.data.sources import Group
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import TensorSpec


@dataclass(frozen=True)
class Column:
    """One input's values, as ``count`` consecutive items of one shape.

    An item is one sample of a batch (``rows``), the whole input of one run (``runs``), or the one
    value that every run gets (``shared``). Samples are always read first; the model has them along ``axis``.
    """

    spec: TensorSpec
    array: Array
    label: str
    kind: Literal["rows", "runs", "shared"]
    count: int
    item_shape: tuple[int, ...]
    axis: int = 0

    def read(self, start: int, count: int) -> np.ndarray:
        size = math.prod(self.item_shape)
        values = self.array.read(start * size, count * size)
        return cast(values, self.spec, self.label).reshape(count, *self.item_shape)

    def run_shape(self, batch: int) -> list[int]:
        """The shape that the model gets."""
        shape = [batch, *self.item_shape] if self.kind == "rows" else list(self.item_shape)
        return [*shape[1 : self.axis + 1], *shape[:1], *shape[self.axis + 1 :]]


@dataclass(frozen=True)
class Block:
    """The samples of one group."""

    columns: list[Column]
    count: int
    fixed_batch: int | None = None
    labels: Array | None = None
    left_out: Sequence[str] = ()  # arrays that are neither an input nor the labels

    @cached_property
    def batchable(self) -> bool:
        """False where a sample is a whole run."""
        return any(column.kind == "rows" for column in self.columns)

    @cached_property
    def batch_key(self) -> Hashable:
        """Samples of blocks with equal keys can be in one batch."""
        return tuple(
            (column.spec.name, column.axis, column.item_shape) if column.kind == "rows" else id(self)
            for column in self.columns
        )


def fit_group(group: Group, specs: Sequence[TensorSpec], hints: Hints) -> Block:
    optional = {spec.name: spec for spec in hints.optional}
    required = [spec for spec in specs if spec.name not in optional] or list(specs)
    arrays = _by_input(group, required, hints.aliases)
    fed = {spec.name: spec for spec in specs if spec.name in arrays}
    fed |= {name: spec for name, spec in optional.items() if name in arrays and name not in fed}
    for name in hints.stated & fed.keys():
        rank = len(arrays[name].shape)
        if fed[name].shape is None and (hints.axes[name] or 0) < rank:  # a model that states no rank
            fed[name] = fed[name].model_copy(update={"shape": [None] * rank})
    axes = input_axes(list(fed.values()), {name: arrays[name].shape for name in fed}, hints, group.label)
    columns = [column_of(spec, arrays[name], group.label, axes[name]) for name, spec in fed.items()]
    block = arrange(columns, group.label, hints)
    if block.count == 0:
        raise InputError(f"{group.label} holds no samples", "give at least one")
    others = [name for name in arrays if name not in fed]
    if (key := label_key(others)) and holds_labels(key, arrays[key], block.count):
        others.remove(key)
        block = replace(block, labels=arrays[key])
    return replace(block, left_out=others)


def arrange(columns: list[Column], label: str, hints: Hints) -> Block:
    """Decide, over all inputs, which of them are cut into samples."""
    rows = [column for column in columns if column.kind == "rows"]
    runs = [column for column in columns if column.kind == "runs"]
    batch = None
    if rows and all(_fixed(column) is not None for column in rows):
        batch = _fixed(max(rows, key=lambda column: (column.count != _fixed(column), len(column.item_shape))))
    batched = [column for column in rows if _fixed(column) == batch]
    count = max((column.count for column in batched), default=1)
    # A lone number such as a threshold, stored as [1], goes with every sample.
    batched = [
        column
        for column in batched
        if column.count == count or column.item_shape or _fixed(column) != column.count
    ]

    uneven = any(column.count != count for column in batched)
    names = {_dimension(column) for column in batched}
    stated = any(column.spec.name in hints.stated for column in batched)
    if uneven and (batch is not None or len(names) == 1 or stated):
        raise _uneven(batched, label)
    if uneven or batch == 0:  # axes of different names and sizes are no batch
        batched = []

    def settled(column: Column) -> Column:
        if column.kind != "rows":
            return column
        if any(column is other for other in batched):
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
            raise _wrong_shape(column.spec, tuple(column.run_shape(column.count)), label)
        return replace(column, kind="shared", count=1, item_shape=(column.count, *column.item_shape))

    if len({column.count for column in runs}) > 1:
        raise _uneven(runs, label)
    columns = [settled(column) for column in columns]
    if runs or not batched:
        return Block(columns, runs[0].count if runs else 1)
    return Block(columns, count, batch)


def _dimension(column: Column) -> int | str | None:
    return column.spec.shape[column.axis] if column.spec.shape else None


def _fixed(column: Column) -> int | None:
    size = _dimension(column)
    return size if isinstance(size, int) else None


def _by_input(group: Group, specs: Sequence[TensorSpec], aliases: Mapping[str, str]) -> dict[str, Array]:
    """The group's arrays, with names for those that have none."""
    names = [spec.name for spec in specs]
    own_names = {alias: name for name, alias in aliases.items() if name not in group.arrays}
    arrays = {own_names.get(key, key): array for key, array in group.arrays.items()}
    if len(names) == 1 and [key for key in arrays if not label_key([key]) or key in names] == ["arr_0"]:
        return {names[0]: arrays.pop("arr_0"), **arrays}
    # Several unnamed arrays in a file could be in any order, but a function's tuple has one.
    if group.ordered and len(arrays) - len(names) in (0, 1):
        spare = next((key for key in LABEL_NAMES if key not in names), "")
        return dict(zip([*names, spare], arrays.values(), strict=False))
    for name in names:
        if name not in arrays:
            raise InputError(
                f"input {name!r} is missing from {group.label} (found: {', '.join(group.arrays)}); "
                f"the model takes {', '.join(names)}",
                f"key each array by its input's name: numpy.savez(path, **{{{name!r}: array}})",
            )
    return arrays


def column_of(spec: TensorSpec, array: Array, label: str, axis: int | None) -> Column:
    numpy_type(spec)
    shape, wanted = array.shape, spec.shape
    if wanted is None:
        return Column(spec, array, label, "shared", 1, shape)
    if axis is None or not wanted:
        if fits(shape, wanted) or (shape == (1,) and not wanted):
            return Column(spec, array, label, "shared", 1, shape[: len(wanted)])
    else:
        sample = [*wanted[:axis], *wanted[axis + 1 :]]
        if len(shape) == len(wanted) and fits(item := shape[:axis] + shape[axis + 1 :], sample):
            return Column(
                spec, SamplesFirst(array, axis) if axis else array, label, "rows", shape[axis], item, axis
            )
        if fits(shape, sample):
            return Column(spec, array, label, "rows", 1, shape, axis)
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
    return InputError(
        cause, "save it in the model's shape; if the samples are not on the first axis, give batch_axes"
    )


def _uneven(columns: Sequence[Column], label: str) -> InputError:
    counts = ", ".join(f"{column.spec.name!r} has {column.count}" for column in columns)
    return InputError(
        f"the inputs in {label} have different numbers of samples: {counts}",
        "give every input the same samples; if they are not on the first axis, give batch_axes",
    )
