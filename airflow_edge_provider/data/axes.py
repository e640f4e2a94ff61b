"""Which axis of each input and output counts samples: as stated, by its name, or by the data's sizes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from airflow_edge_provider.data.shapes import Axes, Dimension, fits, is_time, named_batch_axis, show
from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.records import Artifact, ModelFacts, TensorSpec

# Names that exporters make up. They say nothing about what a dimension counts.
_GENERATED = re.compile(r"unk__\d+|[su]\d+|.*_dim_\d+|.*dynamic.*|none", re.IGNORECASE)


@dataclass(frozen=True)
class Hints:
    """What a model and its user say about its tensors, before any data is seen."""

    axes: Axes = field(default_factory=dict)  # the data decides for a tensor that is not listed
    stated: frozenset[str] = frozenset()  # the tensors whose axis the user gave
    outputs: Sequence[TensorSpec] = ()
    optional: Sequence[TensorSpec] = ()  # inputs that are fed only where the data has them
    quantization: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # of integer tensors
    class_names: Sequence[str] = ()  # from the file's metadata
    tokenizer: str | None = None  # the Hugging Face model that it was exported from
    stated_task: str | None = None  # also from the metadata
    aliases: Mapping[str, str] = field(default_factory=dict)  # by input: another name that the data may use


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
    said = details.get("quantization", {}), details.get("class_names", []), details.get("tokenizer")
    return Hints(
        axes, frozenset(stated), model.output_specs, optional, *said, stated_task=details.get("stated_task")
    )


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


def input_axes(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]], hints: Hints, label: str | None
) -> Axes:
    """Every input's axis, given its data's shape. ``label`` names real data, which is refused if unclear."""
    axes = {spec.name: hints.axes.get(spec.name, 0) for spec in specs}
    ranked = {
        spec.name: spec.shape for spec in specs if spec.shape and len(spec.shape) == len(shapes[spec.name])
    }
    # An input whose axis is dynamic, or longer than the model's, shows how many samples there are.
    count, batch = max(
        (
            (shapes[name][axis], wanted[axis])
            for name, wanted in ranked.items()
            if (axis := axes[name]) is not None and wanted[axis] != shapes[name][axis]
        ),
        key=lambda found: found[0],
        default=(0, None),
    )
    recurrent = any(axes[name] or is_time(wanted[0]) for name, wanted in ranked.items())
    # The other dynamic dimensions of the inputs that are cut, such as the length of a sentence.
    lengths = {
        (dimension, shapes[name][axis])
        for name, wanted in ranked.items()
        if (first := axes[name]) is not None and wanted[first] != shapes[name][first]
        for axis, dimension in enumerate(wanted)
        if axis != first and not _is_fixed(dimension)
    }
    for name, wanted in ranked.items():
        shape = shapes[name]
        if name in hints.axes or wanted[0] != shape[0]:
            continue
        inner = range(1, len(shape))
        stretched = [axis for axis in inner if _is_fixed(batch) and wanted[axis] == batch != shape[axis]]
        dynamic = [axis for axis in inner if not _is_fixed(wanted[axis]) and not is_time(wanted[axis])]
        # As in position ids of [1, length], which are broadcast to every sample.
        borrowed = [axis for axis in dynamic if shape[0] == 1 and (wanted[axis], shape[axis]) in lengths]
        dynamic = [axis for axis in dynamic if axis not in borrowed or is_unnamed(wanted[axis])]
        unnamed = [axis for axis in dynamic if is_unnamed(wanted[axis]) and axis not in borrowed]
        matches = [axis for axis in (*dynamic, *stretched) if shape[axis] == count]
        if len(matches) == 1 and matches[0] in (*unnamed, *stretched):
            axes[name] = matches[0]
        elif label and count > 1 and (matches or any(shape[axis] > 1 for axis in unnamed)):
            raise InputError(
                f"it is unclear which axis of input {name!r} counts samples: {label} has {count} samples "
                f"and gives it {show(shape)}; the model takes {show(wanted)}",
                _state_it(name, (matches or unnamed)[0]),
            )
        elif recurrent and shape[0] > 1:  # the layers of a state
            axes[name] = None
    return axes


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
    sized = [axis for axis, size in enumerate(shape) if size == batch and not is_time(wanted[axis])]
    dynamic = [axis for axis in sized if not _is_fixed(wanted[axis])]
    found = (
        [axis for axis in dynamic if axis in inputs]
        or [axis for axis in sized if axis in inputs or axis == 0]
        or [axis for axis in dynamic if _is_fixed(wanted[0]) and is_unnamed(wanted[axis])]
    )
    if len(found) > 1 and batch > 1:
        raise InputError(
            f"it is unclear which axis of output {name!r} counts samples: "
            f"it is {show(shape)} for a batch of {batch}",
            _state_it(name, found[-1]),
        )
    return next(iter(found), None)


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
