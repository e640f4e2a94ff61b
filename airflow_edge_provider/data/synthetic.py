"""Random values that a model is likely to accept, made when they are read."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

_WORDS = np.array(["red", "green", "blue", "small", "large", "fast", "slow", "edge"])
# The masks of torch.nn's attention layers, in which True hides a token.
_HIDING_MASK = re.compile(r"(^|_)(attn|src|tgt|memory)_mask")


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
