"""Matching a group of arrays to a model's inputs: which is which, where its samples lie, and its type."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from airflow_edge_provider.data.arrays import Array, SamplesFirst, Transposed
from airflow_edge_provider.data.axes import Hints, input_axes
from airflow_edge_provider.data.labels import LABEL_NAMES, label_key
from airflow_edge_provider.data.quantized import QuantizedSpec
from airflow_edge_provider.data.shapes import fits, show
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import TensorSpec

MAX_RUN_BYTES = 2 * 2**30  # the inputs of one run
_FEEDABLE = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class Group:
    """Arrays that belong together: a file, an item from a function, or preprocessed samples of one shape."""

    where: str  # for messages
    arrays: dict[str, Array]
    ordered: bool = False  # unnamed, in the order of the model's inputs; one more is the labels


@dataclass(frozen=True)
class Column:
    """One input's values, as ``count`` consecutive items of one shape.

    An item is one sample of a batch (``rows``), the whole input of one run (``runs``), or the one
    value that every run gets (``shared``). Samples are always read first; the model has them along ``axis``.
    """

    spec: TensorSpec
    array: Array
    where: str
    kind: Literal["rows", "runs", "shared"]
    count: int
    item_shape: tuple[int, ...]
    axis: int = 0

    def read(self, start: int, count: int) -> np.ndarray:
        size = math.prod(self.item_shape)
        values = self.array.read(start * size, count * size)
        return cast(values, self.spec, self.where).reshape(count, *self.item_shape)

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
    unused: Mapping[str, Array] = field(default_factory=dict)  # the arrays that no input takes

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

    def run_bytes(self, batch: int) -> int:
        """The size of one run's inputs."""
        return sum(
            math.prod(column.item_shape)
            * (numpy_type(column.spec).itemsize or 32)
            * (batch if column.kind == "rows" else 1)
            for column in self.columns
        )

    def check_run(self, batch: int, where: str) -> None:
        if (size := self.run_bytes(batch)) > MAX_RUN_BYTES:
            raise InputError(
                f"one run on {where} would take {size / 2**30:.1f} GiB of input; "
                f"the limit is {MAX_RUN_BYTES / 2**30:g} GiB",
                "use smaller shapes",
            )


def required_inputs(specs: Sequence[TensorSpec], hints: Hints) -> list[TensorSpec]:
    optional = {spec.name for spec in hints.optional}
    return [spec for spec in specs if spec.name not in optional] or list(specs)


def fit_group(group: Group, specs: Sequence[TensorSpec], hints: Hints) -> Block:
    arrays = _by_input(group, required_inputs(specs, hints), hints.aliases)
    fed = {spec.name: spec for spec in specs if spec.name in arrays}
    fed |= {spec.name: spec for spec in hints.optional if spec.name in arrays and spec.name not in fed}
    for name in hints.orders.keys() & fed.keys():
        shape, sample = arrays[name].shape, (fed[name].shape or [])[1:]
        if len(shape) >= len(sample) and not fits(shape[-len(sample) :], sample):
            arrays[name] = Transposed(arrays[name], [axis - 1 for axis in hints.orders[name][1:]])
    for name in hints.stated & fed.keys():
        rank = len(arrays[name].shape)
        if fed[name].shape is None and (hints.axes[name] or 0) < rank:  # a model that states no rank
            fed[name] = fed[name].model_copy(update={"shape": [None] * rank})
    axes = input_axes(list(fed.values()), {name: arrays[name].shape for name in fed}, hints, group.where)
    columns = [_column_of(spec, arrays[name], group.where, axes[name]) for name, spec in fed.items()]
    block = arrange(columns, group.where, hints)
    if block.count == 0:
        raise InputError(f"{group.where} holds no samples", "give at least one")
    return replace(block, unused={name: array for name, array in arrays.items() if name not in fed})


def arrange(columns: list[Column], where: str, hints: Hints) -> Block:
    """Decide, over all inputs, which of them are cut into samples."""
    rows = [column for column in columns if column.kind == "rows"]
    runs = [column for column in columns if column.kind == "runs"]
    batch = _fixed_batch(rows)
    batched = _batched(rows, batch, where, hints)
    if len({column.count for column in runs}) > 1:
        raise _uneven(runs, where)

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
                raise _uneven([column, *runs], where)
        if _fixed(column) not in (None, column.count):
            raise _not_batched(column, rows, where)
        return replace(column, kind="shared", count=1, item_shape=(column.count, *column.item_shape))

    columns = [settled(column) for column in columns]
    if runs or not batched:
        return Block(columns, runs[0].count if runs else 1)
    return Block(columns, batched[0].count, batch)


def _fixed_batch(rows: Sequence[Column]) -> int | None:
    """Where no input has a dynamic batch: that of the input which most clearly holds samples."""
    if not rows or any(_fixed(column) is None for column in rows):
        return None
    return _fixed(max(rows, key=lambda column: (column.count != _fixed(column), len(column.item_shape))))


def _batched(rows: Sequence[Column], batch: int | None, where: str, hints: Hints) -> list[Column]:
    """The inputs that are cut into batches. They all have the same number of samples."""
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
        raise _uneven(batched, where)
    return [] if uneven or batch == 0 else batched  # axes of different names and sizes are no batch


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
        extra = next((key for key in LABEL_NAMES if key not in names), "")
        return dict(zip([*names, extra], arrays.values(), strict=False))
    for name in names:
        if name not in arrays:
            raise InputError(
                f"input {name!r} is missing from {group.where} (found: {', '.join(group.arrays)}); "
                f"the model takes {', '.join(names)}",
                f"key each array by its input's name: numpy.savez(path, **{{{name!r}: array}})",
            )
    return arrays


def _column_of(spec: TensorSpec, array: Array, where: str, axis: int | None) -> Column:
    numpy_type(spec)
    shape, wanted = array.shape, spec.shape
    if wanted is None:
        return Column(spec, array, where, "shared", 1, shape)
    if axis is None or not wanted:
        if fits(shape, wanted) or (shape == (1,) and not wanted):
            return Column(spec, array, where, "shared", 1, shape[: len(wanted)])
    else:
        sample = [*wanted[:axis], *wanted[axis + 1 :]]
        if len(shape) == len(wanted) and fits(item := shape[:axis] + shape[axis + 1 :], sample):
            return Column(
                spec, SamplesFirst(array, axis) if axis else array, where, "rows", shape[axis], item, axis
            )
        if fits(shape, sample):
            return Column(spec, array, where, "rows", 1, shape, axis)
    if shape and fits(shape[1:], wanted):
        return Column(spec, array, where, "runs", shape[0], shape[1:])
    raise _wrong_shape(spec, shape, where)


def _wrong_shape(spec: TensorSpec, shape: tuple[int, ...], where: str) -> InputError:
    cause = f"input {spec.name!r} in {where} is {show(shape)}; the model takes {show(spec.shape)}"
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


def _not_batched(column: Column, rows: Sequence[Column], where: str) -> InputError:
    """For an input with more or fewer rows than its fixed size, where another input set the batch."""
    # Beside an image of a fixed batch, a dynamic vector more likely holds settings, such as sizes.
    for other in rows:
        if _fixed(other) is None and len(other.item_shape) < len(column.item_shape):
            name = other.spec.name
            return InputError(
                f"input {name!r} is {show(other.spec.shape)}, and its {other.count} values in {where} were "
                f"taken for samples; but {column.spec.name!r} takes {_fixed(column)} at a time",
                f"if {name!r} has no sample axis, give batch_axes {name}=none; for one value in each run, "
                "also save it with one more leading axis",
            )
    return _wrong_shape(column.spec, tuple(column.run_shape(column.count)), where)


def _uneven(columns: Sequence[Column], where: str) -> InputError:
    counts = ", ".join(f"{column.spec.name!r} has {column.count}" for column in columns)
    return InputError(
        f"the inputs in {where} have different numbers of samples: {counts}",
        "give every input the same samples; if they are not on the first axis, give batch_axes",
    )


def numpy_type(spec: TensorSpec) -> np.dtype:
    if spec.dtype == "string":
        return np.dtype(str)
    if spec.dtype not in _FEEDABLE:
        raise InputError(
            f"input {spec.name!r} has the type {spec.dtype}, which cannot be fed from arrays",
            "export the model with plain tensors as inputs, such as float32 or int64",
        )
    return np.dtype(spec.dtype)


def cast(values: np.ndarray, spec: TensorSpec, where: str) -> np.ndarray:
    """Floats may be rounded to a narrower float. Any other change of a value is refused."""
    target = numpy_type(spec)
    if isinstance(spec, QuantizedSpec) and values.dtype.kind in "iu":  # they are quantized already
        stored = cast(values, TensorSpec(name=spec.name, dtype=spec.stored_as, shape=None), where)
        return ((stored - float(spec.zero_point)) * spec.scale).astype(target)
    if values.dtype == target:
        return values

    def refusal(why: str) -> InputError:
        return InputError(
            f"input {spec.name!r} in {where} is {values.dtype.name}; the model takes {spec.dtype}{why}",
            f"convert it to {spec.dtype} in the way that the model expects, and save it again",
        )

    source = values.dtype.kind
    if (source in "SU") != (target.kind == "U") or (source == "c" and target.kind != "c"):
        raise refusal("")
    if source in "SU":
        try:
            return np.char.decode(values, "utf-8") if source == "S" else values.astype(str)
        except UnicodeDecodeError as error:
            raise refusal(", and these bytes are not UTF-8") from error
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(target)
        if source in "fc" and target.kind in "fc":
            changed = np.isfinite(values) != np.isfinite(result)
        else:
            changed = (result.real.astype(values.dtype) != values) | ((result.real < 0) != (values < 0))
    if changed.any():
        raise refusal(f", which cannot hold the value {values[changed].flat[0]}")
    return result
