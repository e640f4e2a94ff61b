"""Random values that a model is likely to accept, made when they are read."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from airflow_edge_provider.data.axes import Hints, input_axes, named_axes
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.layout import Block, Column, arrange, numpy_type
from airflow_edge_provider.data.shapes import resolve_shapes, usual_shapes
from airflow_edge_provider.records import Shapes, TensorSpec

_WORDS = np.array(["red", "green", "blue", "small", "large", "fast", "slow", "edge"])
# The masks of torch.nn's attention layers, in which True hides a token.
_HIDING_MASK = re.compile(r"(^|_)(attn|src|tgt|memory)_mask")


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
    resolved = resolve_shapes(specs, shapes or usual_shapes(specs, hints.image_size), hints.axes)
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
    one.check_run(one.count, name)
    count = math.ceil(samples / one.count) * one.count
    columns = []
    for index, single in enumerate(one.columns):
        kind = "runs" if not one.batchable else "rows" if single.kind == "rows" else "shared"
        items = 1 if kind == "shared" else count
        columns.append(column(index, single.spec, kind, items, single.item_shape, single.axis))
    block = Block(columns, count, one.count if one.count > 1 else one.fixed_batch)
    key = json.dumps(["random", 1, seed, count, resolved, [spec.dtype for spec in specs]])
    sha256 = hashlib.sha256(key.encode()).hexdigest()
    return Dataset([block], specs, {}, hints, name, sha256=sha256, synthetic=True)


@dataclass(frozen=True)
class RandomArray:
    """Each item along the first axis has its own seed, so it is the same however it is read."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    seed: tuple[int, ...]

    def read(self, start: int, count: int) -> np.ndarray:
        if count == 0:
            return np.empty(0, self.dtype)
        size = math.prod(self.shape[1:])
        first, last = start // size, (start + count - 1) // size
        values = np.concatenate([self._item(index, size) for index in range(first, last + 1)])
        return values[start - first * size :][:count]

    def _item(self, index: int, size: int) -> np.ndarray:
        generator = np.random.default_rng([*self.seed, index])
        if self.dtype.kind == "U":
            return generator.choice(_WORDS, size)
        if "mask" in self.name.lower():
            return self._mask(size)
        if self.dtype.kind in "fc":
            return generator.standard_normal(size, np.float32).astype(self.dtype, copy=False)
        if self.dtype.kind in "iu" and self.dtype.itemsize == 1:  # pixels
            limits = np.iinfo(self.dtype)
            return generator.integers(limits.min, limits.max + 1, size).astype(self.dtype)
        # Wider integers are mostly indices into tables of unknown size, where only 0 and 1 are safe.
        return generator.integers(0, 2, size).astype(self.dtype)

    def _mask(self, size: int) -> np.ndarray:
        """Never random, since a mask that hides every token gives NaN."""
        name = self.name.lower()
        if "key_padding" in name or (self.dtype.kind == "b" and _HIDING_MASK.search(name)):
            return np.zeros(size, self.dtype)
        if "pad" in name:  # 1 hides in some libraries and keeps in others, so every row gets both
            return (np.arange(size) % self.shape[-1] % 2 == 0).astype(self.dtype)
        return np.ones(size, self.dtype)
