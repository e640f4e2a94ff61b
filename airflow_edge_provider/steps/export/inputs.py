"""The example that a framework's model is exported with, and which of its axes stay dynamic."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.axes import Hints, named_axes
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.files import locate
from airflow_edge_provider.data.hub import model_config
from airflow_edge_provider.data.images.recipe import Recipe, recipe_of
from airflow_edge_provider.data.labels import LABELS
from airflow_edge_provider.data.layout import Group, cast
from airflow_edge_provider.data.readers import Request, kind_of, read
from airflow_edge_provider.data.shapes import Dimension, check_shapes, show
from airflow_edge_provider.data.synthetic import random_dataset
from airflow_edge_provider.data.tokens import TOKEN_INPUTS
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.records import Shapes, TensorSpec
from airflow_edge_provider.steps.export.check import MAX_CHECK_RUNS, resize
from airflow_edge_provider.steps.export.options import ExportOptions

_INTEGER_NAMES = re.compile(r"(^|_)(ids?|idx|tokens?|indices|lengths?)$|attention_mask")

_NamedShapes = dict[str, list[Dimension]]  # by input; a dynamic axis has a name


@dataclass(frozen=True)
class Signature:
    """What a model tells about its inputs. A plain PyTorch module knows only its arguments' names."""

    specs: list[TensorSpec] | None
    example: Feed | None
    parameters: list[str]
    frozen: bool
    tokenizer: str | None = None  # a Hugging Face model's own

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self.specs] if self.specs is not None else list(self.example or ())


@dataclass(frozen=True)
class Examples:
    feeds: list[Feed]  # the first is exported with, and all are checked
    layouts: list[list[TensorSpec]]  # the inputs' shapes in the file: as wished, then as a fallback
    data: Dataset | None = None  # the user's own

    @property
    def sha256(self) -> str | None:
        return self.data.sha256 if self.data else None


def choose_examples(work: Workspace, step: ExportOptions, signature: Signature) -> Examples:
    if not step.inputs:
        feed = _example_without_data(step, signature)
        return Examples([feed], _layouts(step, signature, feed, signature.specs))
    data = read(_request(work, step, step.inputs, signature))
    specs = data.inputs
    check_shapes(specs, step.shapes)
    hints = _hints(step, specs)
    # A model may depend on its example's batch size.
    stated = {
        spec.name: shape
        for spec in specs
        if signature.specs is None and signature.example and spec.name in signature.example and spec.shape
        if None not in (shape := _at_batch_of(signature.example[spec.name], spec, hints))
    }
    feed = data.refitted(specs, step.shapes or stated).example()  # type: ignore[arg-type]
    layouts = _layouts(step, signature, feed, specs)
    # At the example's batch size, so that the samples also fit an export with a fixed batch.
    pinned = [
        spec.model_copy(update={"shape": _at_batch_of(feed[spec.name], spec, hints)}) for spec in layouts[0]
    ]
    data = data.refitted(pinned, {})
    return Examples([feed, *data.batches()[1:MAX_CHECK_RUNS]], layouts, data)


def own_recipe(work: Workspace, model: str) -> Recipe:
    """What a Hugging Face model's image processor does. It is empty where that is not known."""
    if config := model_config(work, model, "preprocessor_config.json"):
        with suppress(InputError):  # the model's own configuration may state a size
            return recipe_of(config, model)
    return Recipe()


def stated_image_size(shapes: Shapes) -> tuple[int, int] | None:
    return next(((shape[2], shape[3]) for shape in shapes.values() if len(shape) == 4), None)


def _request(work: Workspace, step: ExportOptions, source: str, signature: Signature) -> Request:
    known = signature.specs or _example_specs(signature)
    hints = replace(_hints(step, known), tokenizer=signature.tokenizer)
    request = Request(work, source, known, step.shapes, hints, step, "inputs")
    if signature.specs:
        return request
    request = replace(request, guess_inputs=partial(_guess_specs, step, signature))
    if known:
        return request
    kind, names = kind_of(request), step.input_names or list(step.shapes)
    if kind != "arrays":
        return replace(request, inputs=_usual_specs(kind, names, step, signature))
    if not names and isinstance(place := locate(work, source), Path):
        names = [key for key in signature.parameters if key != LABELS and (place / f"{key}.npy").is_file()]
    return replace(request, inputs=[_spec(name, np.dtype("float32"), None) for name in names])


def _example_specs(signature: Signature) -> list[TensorSpec]:
    """Images get the example's size, and sentences their own length."""
    return [
        _spec(name, array.dtype, ["batch", *(array.shape[1:] if array.ndim > 2 else [None])])
        for name, array in (signature.example or {}).items()
    ]


def _usual_specs(kind: str, names: list[str], step: ExportOptions, signature: Signature) -> list[TensorSpec]:
    """For a PyTorch module that came without an example."""
    if kind == "text":
        names = names or [name for name in signature.parameters if name in TOKEN_INPUTS]
    names = names or signature.parameters[:1] or ["input"]
    if kind == "audio":
        return [_spec(names[0], np.dtype("float32"), [*step.shapes.get(names[0], _audio_shape(step))])]
    if kind == "text":
        return [_spec(name, np.dtype("int64"), ["batch", None]) for name in names]
    return [_spec(names[0], np.dtype("float32"), [*step.shapes.get(names[0], ["batch", 3, None, None])])]


def _audio_shape(step: ExportOptions) -> list[Dimension]:
    features = step.preprocess.get("features") if isinstance(step.preprocess, dict) else None
    return ["batch", None] if features in (None, "waveform") else ["batch", None, None]


def _hints(step: ExportOptions, specs: Sequence[TensorSpec]) -> Hints:
    return Hints(named_axes(specs) | step.batch_axes, frozenset(step.batch_axes))


def _at_batch_of(example: np.ndarray, spec: TensorSpec, hints: Hints) -> list[Dimension]:
    batch = hints.axes.get(spec.name, 0)
    return [example.shape[axis] if axis == batch else size for axis, size in enumerate(spec.shape or ())]


def _example_without_data(step: ExportOptions, signature: Signature) -> Feed:
    if signature.example is not None:
        specs = signature.specs or [
            _spec(name, array.dtype, [None] * array.ndim) for name, array in signature.example.items()
        ]
        check_shapes(specs, step.shapes)
        if set(signature.example) != {spec.name for spec in specs}:
            raise InputError(
                f"the example has the inputs {', '.join(signature.example)}; "
                f"the model takes {', '.join(signature.names)}",
                "key the example by the model's input names",
            )
        return {
            spec.name: resize(
                cast(signature.example[spec.name], spec, "the example"),
                step.shapes.get(spec.name, signature.example[spec.name].shape),
            )
            for spec in specs
        }
    if signature.specs is not None:
        return random_dataset(
            signature.specs, shapes=step.shapes, hints=_hints(step, signature.specs)
        ).example()
    if not step.shapes:
        raise InputError(
            "the model cannot be exported without example inputs",
            "give inputs or shapes, or let the function return (model, example inputs)",
        )
    names = step.input_names or list(step.shapes)
    specs = [
        _spec(name, np.dtype("int64" if _INTEGER_NAMES.search(name) else "float32"), None) for name in names
    ]
    return random_dataset(specs, shapes=step.shapes).example()


def _guess_specs(step: ExportOptions, signature: Signature, groups: Sequence[Group]) -> list[TensorSpec]:
    """The inputs that this data implies, for a model that declares none."""
    keys = _keys_by_input(step, signature, groups[0])
    examples = _examples_by_input(signature, list(keys))
    specs, counts = [], []
    for name, key in keys.items():
        example = examples.get(name)
        hint = step.shapes.get(name, None if example is None else example.shape)
        shapes = _array_shapes(groups, key, hint)
        shape: list[Dimension] = [
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False)
        ]
        if (axis := _batch_axis(step, name, shape)) is not None:
            counts.append(shapes[0][axis])
            shape[axis] = "batch" if counts[-1] == counts[0] else shape[axis]
        dtype = groups[0].arrays[key].dtype if example is None else example.dtype
        specs.append(
            _spec(name, np.dtype("float32") if example is None and dtype == np.float64 else dtype, shape)
        )
    return specs


def _keys_by_input(step: ExportOptions, signature: Signature, group: Group) -> dict[str, str]:
    """Which of the data's arrays feeds each input: by position where the arrays have no names."""
    keys = [key for key in group.arrays if key != LABELS]
    known = signature.names or step.input_names
    if group.ordered or keys == ["arr_0"]:
        names = known or list(step.shapes) or signature.parameters or ["input"]
        keyed = dict(zip(names, keys, strict=False))
    elif known and set(known) <= set(keys):
        keyed = {name: name for name in known}
    else:
        keyed = {name: name for name in keys}
    if not keyed:
        raise InputError(f"{group.where} holds no inputs", "key each array by its input's name")
    return keyed


def _examples_by_input(signature: Signature, names: Sequence[str]) -> Feed:
    """The model's own example arrays: by name, or else by position if there is one for each input."""
    example = signature.example or {}
    by_position = dict(zip(names, example.values(), strict=True)) if len(example) == len(names) else {}
    return by_position | example


def _array_shapes(groups: Sequence[Group], key: str, hint: Sequence[int] | None) -> list[tuple[int, ...]]:
    """The array's shape in each group. With a hint, first axes are added or dropped to match its rank."""
    shapes = [group.arrays[key].shape for group in groups if key in group.arrays]
    return shapes if hint is None else [((1,) * len(hint) + dims)[len(dims) :] for dims in shapes]


def _layouts(
    step: ExportOptions, signature: Signature, feed: Feed, declared: Sequence[TensorSpec] | None
) -> list[list[TensorSpec]]:
    """The inputs' shapes to export with, in the order to try them."""
    if step.dynamic_axes is not None:
        if signature.frozen:
            raise InputError(
                "an exported program's dynamic axes were settled when it was made",
                "leave dynamic_axes out; give dynamic_shapes to torch.export.export",
            )
        choices = [_requested_shapes(step, feed)]
    elif signature.specs is not None:
        choices = [_declared_shapes(step, feed, declared or (), fixed_batch=False)]
    else:
        fixed = _declared_shapes(step, feed, declared or (), fixed_batch=True)
        dynamic = _with_dynamic_batch(step, fixed)
        choices = [dynamic, fixed] if dynamic else [fixed]
    return [[_spec(name, feed[name].dtype, shape) for name, shape in shapes.items()] for shapes in choices]


def _requested_shapes(step: ExportOptions, feed: Feed) -> _NamedShapes:
    """The example's shapes, with a name for each axis in ``dynamic_axes``."""
    shapes: _NamedShapes = {name: list(array.shape) for name, array in feed.items()}
    for name, axes in (step.dynamic_axes or {}).items():
        if name not in shapes:
            raise InputError(f"dynamic_axes names {name!r}, which is not an input", nearest(name, shapes))
        for axis in axes:
            if not 0 <= axis < len(shapes[name]):
                raise InputError(
                    f"dynamic_axes names axis {axis} of {name!r}, which is {show(feed[name].shape)}",
                    "count axes from 0",
                )
            shapes[name][axis] = axes[axis] if isinstance(axes, dict) else _axis_name(step, name, axis)
    return shapes


def _declared_shapes(
    step: ExportOptions, feed: Feed, declared: Sequence[TensorSpec], *, fixed_batch: bool
) -> _NamedShapes:
    """The example's shapes, with a name for each axis that the model or the data leaves open."""
    shapes: _NamedShapes = {name: list(array.shape) for name, array in feed.items()}
    for spec in declared:
        for axis, size in enumerate(spec.shape or ()):
            stays_fixed = fixed_batch and axis == step.batch_axes.get(spec.name, 0)
            if not isinstance(size, int) and not stays_fixed:
                shapes[spec.name][axis] = size or _axis_name(step, spec.name, axis)
    return shapes


def _with_dynamic_batch(step: ExportOptions, fixed: _NamedShapes) -> _NamedShapes | None:
    """Name each batch axis that has the first one's size. ``None`` if no input has a batch axis."""
    shapes = {name: list(shape) for name, shape in fixed.items()}
    batched = [
        (shape, at) for name, shape in shapes.items() if (at := _batch_axis(step, name, shape)) is not None
    ]
    batch = next((shape[at] for shape, at in batched), None)
    for shape, at in batched:
        if shape[at] == batch:
            shape[at] = "batch"
    return shapes if batched else None


def _batch_axis(step: ExportOptions, name: str, shape: Sequence[Dimension]) -> int | None:
    """``None`` also for an axis that the input lacks, which is refused once the model is exported."""
    axis = step.batch_axes.get(name, 0)
    return axis if axis is not None and axis < len(shape) else None


def _axis_name(step: ExportOptions, name: str, axis: int) -> str:
    if axis == step.batch_axes.get(name, 0):
        return "batch"
    return f"axis_{axis}_of_{re.sub(r'[^A-Za-z0-9_]', '_', name).replace('batch', 'b')}"


def _spec(name: str, dtype: np.dtype, shape: list[Dimension] | None) -> TensorSpec:
    return TensorSpec(name=name, dtype="string" if dtype.kind in "SU" else dtype.name, shape=shape)
