"""A model's input shapes: which axis is the batch, and what size the dynamic dimensions have."""

from __future__ import annotations

import re
from collections.abc import Sequence

from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.records import Shapes, TensorSpec

Dimension = int | str | None
Axes = dict[str, int | None]  # by tensor: the axis that counts samples, or None where it has none

_TIME = re.compile(r"seq|time|token|frame|step|len(gth)?(?![a-z])|^t$", re.IGNORECASE)


def show(shape: Sequence[Dimension] | None) -> str:
    if shape is None:
        return "any shape"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def fits(shape: Sequence[int], wanted: Sequence[Dimension]) -> bool:
    return len(shape) == len(wanted) and all(
        size == want for size, want in zip(shape, wanted, strict=True) if isinstance(want, int)
    )


def named_batch_axis(shape: Sequence[Dimension]) -> int | None:
    """The axis that is named as the batch. A product such as ``batch*heads`` is not."""
    names = (str(dimension).lower() for dimension in shape)
    return next((axis for axis, name in enumerate(names) if "batch" in name and "*" not in name), None)


def is_time(dimension: Dimension) -> bool:
    return isinstance(dimension, str) and "batch" not in dimension.lower() and bool(_TIME.search(dimension))


def is_batch(spec: TensorSpec, axis: int) -> bool:
    """By names alone: the axis named so, as in [sequence, batch, features]; else the first, if not time."""
    shape = spec.shape or [None]
    named = named_batch_axis(shape)
    return axis == named if named is not None else axis == 0 and not is_time(shape[0])


def check_shapes(specs: Sequence[TensorSpec], shapes: Shapes) -> None:
    by_name = {spec.name: spec for spec in specs}
    for name, shape in shapes.items():
        if name not in by_name:
            raise InputError(
                f"shapes names {name!r}, which is not an input of the model", nearest(name, by_name)
            )
        wanted = by_name[name].shape
        if min(shape, default=0) < 0 or (wanted is not None and not fits(shape, wanted)):
            raise InputError(
                f"shapes gives {show(shape)} for input {name!r}; the model takes {show(wanted)}",
                "give every dimension a size, and change only the dynamic ones",
            )


def usual_shapes(specs: Sequence[TensorSpec], image_size: Sequence[int] | None) -> Shapes:
    """For a model that takes one image of any size, and states its usual height and width."""
    shape = specs[0].shape if len(specs) == 1 else None
    if not (image_size and shape and len(shape) == 4 and isinstance(shape[1], int)):
        return {}
    if any(isinstance(side, int) for side in shape[2:]):
        return {}
    return {specs[0].name: [shape[0] if isinstance(shape[0], int) else 1, shape[1], *image_size]}


def resolve_shapes(specs: Sequence[TensorSpec], shapes: Shapes, axes: Axes) -> Shapes:
    """A full shape for every input. A named dimension has one size everywhere; an unstated batch is 1."""
    check_shapes(specs, shapes)

    def counts_samples(spec: TensorSpec, axis: int) -> bool:
        known = axes.get(spec.name)
        return is_batch(spec, axis) if known is None else axis == known

    sizes: dict[Dimension, int] = {}
    batch = 1
    for spec in specs:
        for axis, (dimension, size) in enumerate(
            zip(spec.shape or (), shapes.get(spec.name, ()), strict=False)
        ):
            if isinstance(dimension, str):
                sizes.setdefault(dimension, size)
            if not isinstance(dimension, int) and counts_samples(spec, axis):
                batch = size
    for spec in specs:
        for axis, dimension in enumerate(spec.shape or ()):
            if isinstance(dimension, str) and counts_samples(spec, axis):
                sizes.setdefault(dimension, batch)

    def resolved(spec: TensorSpec) -> list[int]:
        if spec.name in shapes:
            return list(shapes[spec.name])
        remedy = f"give its size in shapes, keyed by {spec.name!r}, or real data as inputs"
        if spec.shape is None:
            raise InputError(f"the model does not state the shape of input {spec.name!r}", remedy)
        shape = []
        for axis, dimension in enumerate(spec.shape):
            size = dimension if isinstance(dimension, int) else sizes.get(dimension)
            if size is None and not counts_samples(spec, axis):
                raise InputError(
                    f"input {spec.name!r} is {show(spec.shape)}; dimension {dimension or axis!r} has no size",
                    remedy,
                )
            shape.append(batch if size is None else size)
        return shape

    return {spec.name: resolved(spec) for spec in specs}
