"""Which axis of each input and output counts samples: as stated, by its name, or by the data's sizes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_edge_provider.data.quantized import real_specs
from airflow_edge_provider.data.shapes import Axes, Dimension, fits, is_time, named_batch_axis, show
from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.records import Artifact, ModelFacts, Shapes, TensorSpec

# Names that exporters make up. They say nothing about what a dimension counts.
_GENERATED = re.compile(r"unk__\d+|[su]\d+|.*_dim_\d+|.*dynamic.*|none", re.IGNORECASE)


@dataclass(frozen=True)
class Hints:
    """What a model and its user say about its tensors, before any data is seen."""

    axes: Axes = field(default_factory=dict)  # the data decides for a tensor that is not listed
    stated: frozenset[str] = frozenset()  # the tensors whose axis the user gave
    outputs: Sequence[TensorSpec] = ()
    optional: Sequence[TensorSpec] = ()  # inputs that are fed only where the data has them
    class_names: Sequence[str] = ()  # from the file's metadata
    tokenizer: str | None = None  # the Hugging Face model that it was exported from
    stated_task: str | None = None  # also from the metadata
    aliases: Mapping[str, str] = field(default_factory=dict)  # by input: another name that the data may use
    # By input: the order of axes that turns data in its source's layout into its own.
    orders: Mapping[str, Sequence[int]] = field(default_factory=dict)
    stated_head: str | None = None
    image_size: Sequence[int] | None = None  # the usual height and width, from the metadata
    keypoint_shape: Sequence[int] | None = None
    source_names: Mapping[str, str] = field(default_factory=dict)  # by output: its name in the reference


def hints_for(
    model: Artifact | ModelFacts, batch_axes: Axes | None = None, *, override_defaults: bool = False
) -> Hints:
    """``override_defaults`` is for steps that run the model as it is; a build may freeze its defaults."""
    stated = batch_axes or {}
    optional = [TensorSpec.model_validate(spec) for spec in model.details.get("optional_inputs", [])]
    specs = {spec.name: spec for spec in (*model.output_specs, *optional, *model.input_specs)}
    for name, axis in stated.items():
        if name not in specs:
            raise InputError(
                f"batch_axes names {name!r}, which is not an input or output of the model",
                nearest(name, specs),
            )
        shape = specs[name].shape
        if axis is not None and shape is not None and axis >= len(shape):
            raise InputError(
                f"batch_axes gives axis {axis} for {name!r}, which is {show(shape)}",
                "count axes from 0, or give none for a tensor without samples",
            )
    # A value that has a default is a setting, unless its first axis is dynamic.
    settings = [spec.name for spec in optional if spec.shape and _is_fixed(spec.shape[0])]
    axes = dict.fromkeys(settings) | named_axes(model.input_specs, model.output_specs)
    axes |= model.details.get("batch_axes", {}) | stated
    if not override_defaults:
        optional = [spec for spec in optional if spec in model.input_specs]
    details = model.details
    partners = details["ready"]["inputs"] if "ready" in details else {}
    return Hints(
        axes,
        frozenset(stated),
        real_specs(model.output_specs, details),
        optional,
        class_names=details.get("class_names", []),
        tokenizer=details.get("tokenizer"),
        aliases={name: partner["name"] for name, partner in partners.items()},
        orders={name: partner["order"] for name, partner in partners.items() if partner["order"]},
        stated_task=details.get("stated_task"),
        stated_head=details.get("stated_head"),
        image_size=details.get("image_size"),
        keypoint_shape=details.get("keypoint_shape"),
    )


def own_shapes(shapes: Shapes, specs: Sequence[TensorSpec], hints: Hints) -> Shapes:
    """For a ready file: those that were given for its source's inputs, in its own names and layout."""
    own = dict(shapes)
    for spec in specs:
        shape = own.pop(hints.aliases.get(spec.name, spec.name), own.get(spec.name))
        if shape is not None:
            order = hints.orders.get(spec.name, ())
            moves = len(order) == len(shape) and not fits(shape, spec.shape or ())
            own[spec.name] = [shape[axis] for axis in order] if moves else shape
    return own


def named_axes(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec] = ()) -> Axes:
    """The axes that the names of dimensions settle."""
    axes: Axes = {}
    symbols: dict[str, str] = {}  # by input: the name of the dimension that seems to count its samples
    for spec in inputs:
        if not (shape := spec.shape):
            continue
        axis = named_batch_axis(shape)
        if axis is not None:
            axes[spec.name] = axis
        elif is_time(shape[0]):  # recurrent layers take [time, batch, features]
            axes[spec.name] = axis = 1 if len(shape) == 3 and shape[1] in (1, "N", "B") else None
        else:
            axis = 0
        if axis is not None and isinstance(symbol := shape[axis], str):
            symbols[spec.name] = symbol

    def places(spec: TensorSpec) -> dict[int, Dimension]:
        return {axis: size for axis, size in enumerate(spec.shape or ()) if size in symbols.values()}

    # In an [N, N] adjacency matrix or an [images, texts] similarity, rows depend on each other.
    if any(len(places(spec)) > 1 and spec.name not in axes for spec in inputs) or any(
        len(set(places(spec).values())) > 1 for spec in outputs
    ):
        return axes | dict.fromkeys(symbols)
    for spec in (*inputs, *outputs):
        if (axis := next(iter(places(spec)), named_batch_axis(spec.shape or ()))) is not None:
            axes.setdefault(spec.name, axis)
    return axes


class _Evidence(NamedTuple):
    """What the inputs that are cut into samples show about the others."""

    samples: int
    batch: Dimension  # the model's size for that axis
    lengths: set[tuple[Dimension, int]]  # their other dynamic dimensions with sizes, as a sentence's length


def input_axes(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]], hints: Hints, where: str | None
) -> Axes:
    """Every input's axis, given its data's shape. ``where`` names real data, which is refused if unclear."""
    axes = {spec.name: hints.axes.get(spec.name, 0) for spec in specs}
    ranked = {
        spec.name: spec.shape for spec in specs if spec.shape and len(spec.shape) == len(shapes[spec.name])
    }
    evidence = _evidence(ranked, shapes, axes)
    recurrent = any(axes[name] or is_time(wanted[0]) for name, wanted in ranked.items())
    for name, wanted in ranked.items():
        shape = shapes[name]
        if name in hints.axes or wanted[0] != shape[0]:
            continue
        axis, candidates = _inner_axis(wanted, shape, evidence)
        if axis is not None:
            axes[name] = axis
        elif where and evidence.samples > 1 and candidates:
            raise InputError(
                f"it is unclear which axis of input {name!r} counts samples: {where} has {evidence.samples} "
                f"samples and gives it {show(shape)}; the model takes {show(wanted)}",
                _state_it(name, candidates[0]),
            )
        elif recurrent and shape[0] > 1:  # the layers of a state
            axes[name] = None
    return axes


def _evidence(
    wanted: Mapping[str, Sequence[Dimension]], shapes: Mapping[str, Sequence[int]], axes: Axes
) -> _Evidence:
    """An input is cut into samples where its axis is dynamic, or longer than the model's."""
    cut = {
        name: axis
        for name in wanted
        if (axis := axes[name]) is not None and wanted[name][axis] != shapes[name][axis]
    }
    count, batch = max(
        ((shapes[name][axis], wanted[name][axis]) for name, axis in cut.items()),
        key=lambda found: found[0],
        default=(0, None),
    )
    lengths = {
        (dimension, shapes[name][axis])
        for name in cut
        for axis, dimension in enumerate(wanted[name])
        if axis != cut[name] and not _is_fixed(dimension)
    }
    return _Evidence(count, batch, lengths)


def _inner_axis(
    wanted: Sequence[Dimension], shape: Sequence[int], evidence: _Evidence
) -> tuple[int | None, list[int]]:
    """The axis after the first that clearly counts samples; or else those that might."""
    dynamic, unnamed, stretched = [], [], []
    for axis in range(1, len(shape)):
        dimension = wanted[axis]
        if _is_fixed(dimension):
            if dimension == evidence.batch != shape[axis]:
                stretched.append(axis)
        elif not is_time(dimension):
            # As in position ids of [1, length], which are broadcast to every sample.
            is_length = shape[0] == 1 and (dimension, shape[axis]) in evidence.lengths
            if is_unnamed(dimension) or not is_length:
                dynamic.append(axis)
            if is_unnamed(dimension) and not is_length:
                unnamed.append(axis)
    matches = [axis for axis in (*dynamic, *stretched) if shape[axis] == evidence.samples]
    if len(matches) == 1 and matches[0] in (*unnamed, *stretched):
        return matches[0], []
    return None, matches or (unnamed if any(shape[axis] > 1 for axis in unnamed) else [])


def output_axis(name: str, shape: Sequence[int], batch: int, inputs: set[int], hints: Hints) -> int | None:
    """The axis of one run's output, where the run had ``batch`` samples along these axes of its inputs."""
    if name in hints.axes:
        axis = hints.axes[name]
        if axis is None or tuple(shape[axis : axis + 1]) == (batch,):
            return axis
        if name in hints.stated:
            raise InputError(
                f"batch_axes gives axis {axis} for output {name!r}, "
                f"but it is {show(shape)} for a batch of {batch}",
                "give the axis that has one entry for each sample, or none",
            )
        return None
    wanted = next((spec.shape for spec in hints.outputs if spec.name == name), None)
    if not wanted or not fits(shape, wanted):  # ONNX Runtime does not hold a model to its output shapes
        wanted = [None] * len(shape)
    found = _output_candidates(wanted, shape, batch, inputs)
    if len(found) > 1 and batch > 1:
        raise InputError(
            f"it is unclear which axis of output {name!r} counts samples: "
            f"it is {show(shape)} for a batch of {batch}",
            _state_it(name, found[-1]),
        )
    return next(iter(found), None)


def _output_candidates(
    wanted: Sequence[Dimension], shape: Sequence[int], batch: int, inputs: set[int]
) -> list[int]:
    """The likeliest of the axes that are as long as the batch."""
    sized = [axis for axis, size in enumerate(shape) if size == batch and not is_time(wanted[axis])]
    dynamic = [axis for axis in sized if not _is_fixed(wanted[axis])]
    return (
        [axis for axis in dynamic if axis in inputs]
        or [axis for axis in sized if axis in inputs or axis == 0]
        or [axis for axis in dynamic if _is_fixed(wanted[0]) and is_unnamed(wanted[axis])]
    )


def rows_may_vary(hints: Hints) -> bool:
    """Whether an output's rows may not be samples, so that a batch would mix those of several."""
    return any(
        spec.shape and not _is_fixed(spec.shape[0]) and hints.axes.get(spec.name) is None
        for spec in hints.outputs
        if spec.name in hints.axes or (spec.shape and not is_unnamed(spec.shape[0]))
    )


def _is_fixed(dimension: Dimension) -> bool:
    return isinstance(dimension, int)


def is_unnamed(dimension: Dimension) -> bool:
    return dimension is None or bool(_GENERATED.fullmatch(str(dimension)))


def _state_it(name: str, axis: int) -> str:
    return f"state it in batch_axes, such as {name}={axis}, or {name}=none if it has no such axis"
