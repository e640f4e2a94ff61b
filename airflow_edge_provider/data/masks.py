"""Which positions of a sample are padding, and which axes of a model's outputs count those positions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from airflow_edge_provider.agent.batches import Outputs
from airflow_edge_provider.data.audio.frames import hides_padding, real_frames
from airflow_edge_provider.data.shapes import Dimension

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset

_KEEPS = re.compile(r"(attention|attn|input)_?mask", re.IGNORECASE)  # 1 for a real position
_HIDES = re.compile(r"key_padding_?mask", re.IGNORECASE)  # PyTorch's: 1 for padding
_ONE_VALUE_EACH = re.compile(r"start|end_|tag|token", re.IGNORECASE)


class Mask(NamedTuple):
    real: np.ndarray  # for each position
    dimension: Dimension  # the model's size for that axis


class Masks:
    """Of one data set."""

    def __init__(self, data: Dataset | None) -> None:
        self._data = data
        named = (spec for spec in (data.inputs if data else ()) if "mask" in spec.name.lower())
        self._inputs = [spec for spec in named if len(spec.shape or ()) <= 2]  # others mask an image
        self._tokenized = bool(data and data.samples and data.samples[0].tokens)
        self._shapes = {spec.name: spec.shape for spec in (data.outputs if data else ())}
        self._classes = len(data.classes or ()) if data else 0
        self._padded_clips = {
            index: sample.duration
            for index, sample in enumerate((data.samples if data else None) or ())
            if sample.duration and hides_padding(sample.duration, has_classes=bool(self._classes))
        }

    def __bool__(self) -> bool:
        return self._tokenized or bool(self._inputs or self._padded_clips)

    def of_sample(self, index: int) -> list[Mask]:
        """Only masks that hide some positions, but not all."""
        data = self._data
        if not (self and data and index < len(data)):
            return []
        if data.samples and (tokens := data.samples[index].tokens):
            filled = np.zeros(tokens.padded, bool)
            filled[tokens.start : tokens.start + tokens.count] = True
            found = [Mask(filled, (data.inputs[0].shape or [None])[-1])]
        else:
            found = [
                Mask(real, self._position_dimension(spec.name, spec.shape))
                for spec in self._inputs
                if (real := _real_positions(spec.name, data.values_of(spec.name, index))) is not None
            ]
        return found if any(mask.real.any() and not mask.real.all() for mask in found) else []

    def _position_dimension(self, name: str, shape: Sequence[Dimension] | None) -> Dimension:
        assert self._data is not None
        time_first = self._data.hints.axes.get(name) == 1
        return shape[0 if time_first else -1] if shape else None

    def of_outputs(self, run: Outputs, index: int) -> dict[str, dict[int, np.ndarray]]:
        """For the outputs of one sample: the real positions along each axis that counts positions."""
        masks, found = self.of_sample(index), {}
        clip = self._padded_clips.get(index)
        for name, array in run.items() if masks or clip else ():
            shape, samples_axis = list(self._shapes.get(name) or ()), run.axes.get(name)
            if len(shape) == array.ndim and samples_axis:
                shape.insert(0, shape.pop(samples_axis))
            dimensions = shape if len(shape) == array.ndim else [None] * array.ndim
            axes = _position_axes(name, array, dimensions, masks, first=int(samples_axis is not None))
            if clip and not axes:  # its frames are fewer than its input's positions
                axes = real_frames(array.shape, dimensions, clip, self._classes)
            if axes:
                found[name] = axes
        return found

    def removed(self, run: Outputs, index: int) -> Outputs:
        """One sample's outputs without its padding."""
        arrays = dict(run)
        for name, axes in self.of_outputs(run, index).items():
            for axis, real in axes.items():
                arrays[name] = arrays[name].compress(real, axis)
        return Outputs(arrays, run.axes, 1)

    def lowered(self, run: Outputs, index: int) -> Outputs:
        """One sample's outputs in their own shapes, where no padded position has the top score."""
        arrays = dict(run)
        for name, axes in self.of_outputs(run, index).items():
            if (array := arrays[name]).dtype.kind == "f" and array.ndim == 2 and 1 in axes:
                arrays[name] = np.where(axes[1], array, array[:, axes[1]].min() - 1)
        return Outputs(arrays, run.axes, 1)

    def all_removed(self, runs: Iterable[Outputs]) -> Iterator[Outputs]:
        """The outputs for the whole data set, without its padding."""
        if not self:
            return iter(runs)
        samples = (sample for run in runs for sample in by_sample(run))
        return (self.removed(sample, index) for index, sample in enumerate(samples))

    def of_labels(self, labels: np.ndarray) -> np.ndarray | None:
        """Where the data has a label for each position: which of them count."""
        if not self or labels.ndim != 2:
            return None
        counted = np.ones(labels.shape, bool)
        for index in range(len(labels)):
            masks = [mask for mask in self.of_sample(index) if len(mask.real) == labels.shape[1]]
            if len(masks) == 1:
                counted[index] = masks[0].real
        return None if counted.all() else counted


def by_sample(run: Outputs) -> Iterator[Outputs]:
    """An output without an axis of samples goes with the first."""
    for row in range(run.samples):
        arrays = {
            name: array if run.axes.get(name) is None else array[row : row + 1]
            for name, array in run.items()
            if row == 0 or run.axes.get(name) is not None
        }
        yield Outputs(arrays, run.axes, 1)


def _real_positions(name: str, values: np.ndarray | None) -> np.ndarray | None:
    """``None`` unless this input is a mask of padding."""
    if values is None or sum(size > 1 for size in values.shape) != 1 or values.dtype.kind not in "fiub":
        return None
    ones = values.ravel() == 1
    if not (ones | (values.ravel() == 0)).all():
        return None
    if _HIDES.search(name):
        return ~ones
    # Another mask may mark what the model is to fill in. Padding shows as zeros after the last one.
    return ones if _KEEPS.search(name) or (ones[:-1] >= ones[1:]).all() else None


def _position_axes(
    name: str, array: np.ndarray, dimensions: Sequence[Dimension], masks: Sequence[Mask], first: int
) -> dict[int, np.ndarray]:
    """An equal length may be chance, as with an embedding of 128 values for 128 tokens."""
    named, sized = {}, {}
    for axis in range(first, array.ndim):
        fitting = [mask for mask in masks if len(mask.real) == array.shape[axis]]
        size = dimensions[axis]
        same = [mask for mask in fitting if isinstance(size, str) and size == mask.dimension]
        if len(same) == 1:
            named[axis] = same[0].real
        elif len(fitting) == 1 and (isinstance(fitting[0].dimension, int) or not isinstance(size, int)):
            sized[axis] = fitting[0].real
    for_each_position = array.ndim - first > 1 or array.dtype.kind != "f" or _ONE_VALUE_EACH.search(name)
    axes = named or (dict(list(sized.items())[:1]) if for_each_position else {})
    return {axis: real for axis, real in axes.items() if real.any()}
