"""Discrete answers, such as top classes, masks and ids: reading them from an output, and their agreement."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_DOMINANT_CLASS = 0.75  # with one answer for each sample, a class is background only from this share


def is_byte(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.itemsize == 1


def class_scores(array: np.ndarray) -> np.ndarray | None:
    """An output of class scores as rows: one for each sample, token or pixel."""
    if not (array.dtype.kind == "f" or is_byte(array)) or array.ndim < 2 or array.size == 0:
        return None
    sizes = [size for size in array.shape[1:] if size > 1]
    if len(sizes) == 1:
        return array.reshape(len(array), -1)
    if array.ndim == 3 and sizes:
        return array.reshape(-1, array.shape[2])
    if array.ndim == 4 and array.shape[1] > 1:
        return np.moveaxis(array, 1, -1).reshape(-1, array.shape[1])
    return None


class TopClasses(NamedTuple):
    """Two models' answers, for each sample, token or pixel."""

    reference: np.ndarray
    candidate: np.ndarray
    agreed: np.ndarray  # where the reference itself has a tie, either winner agrees with it
    classes: int


def top_classes(reference: np.ndarray, candidate: np.ndarray) -> TopClasses | None:
    """``None`` unless both outputs hold class scores of one shape."""
    ours, theirs = class_scores(reference), class_scores(candidate)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return None
    chosen = theirs.argmax(1)
    return TopClasses(
        ours.argmax(1), chosen, ours[np.arange(len(ours)), chosen] >= ours.max(1), ours.shape[1]
    )


@dataclass(frozen=True)
class Agreement:
    agreed: int
    total: int
    what: str = "top-1 agreement"

    @property
    def share(self) -> float:
        return self.agreed / self.total

    def __str__(self) -> str:
        return f"{self.what} {self.agreed}/{self.total}"


class Answers:
    """How often the reference gave each answer, and how often the candidate then gave it too."""

    def __init__(self) -> None:
        self.given: Counter[Any] = Counter()
        self._agreed: Counter[Any] = Counter()

    def add(self, reference: np.ndarray, agreed: np.ndarray) -> None:
        for counter, answers in ((self.given, reference), (self._agreed, reference[agreed])):
            values, counts = np.unique(answers, return_counts=True)
            counter.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def overall(self) -> Agreement | None:
        return Agreement(self._agreed.total(), self.given.total()) if self.given else None

    def foreground(self, samples: int) -> Agreement | None:
        """Without the places where both give the background: a value twice as common as any other."""
        if (plain := self.overall()) is None:
            return None
        (background, most), *others = self.given.most_common(2)
        one_per_sample = plain.total <= samples
        if (others and most < 2 * others[0][1]) or (one_per_sample and most < _DOMINANT_CLASS * plain.total):
            return plain
        both = self._agreed[background]
        rest = Agreement(
            plain.agreed - both, plain.total - both, f"agreement (without the background, {background!r})"
        )
        return rest if rest.total else plain


def agreement_interval(share: float, samples: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share measured on this many independent samples."""
    z_squared = 1.96**2
    centre = share + z_squared / (2 * samples)
    spread = math.sqrt(z_squared * (share * (1 - share) + z_squared / (4 * samples)) / samples)
    scale = 1 + z_squared / samples
    return max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)


def are_probabilities(values: np.ndarray, axis: int = -1) -> bool:
    return bool(values.min() >= 0 and np.allclose(values.sum(axis), 1, atol=0.01))


def softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def as_floats(array: np.ndarray) -> np.ndarray:
    """Finite float32. Values that are not finite are a fault of their own, which the gate reports."""
    return np.nan_to_num(array.astype(np.float32), copy=False, posinf=1e9, neginf=-1e9)


def is_whole(values: np.ndarray) -> bool:
    return bool(np.array_equal(values, np.rint(values)))
