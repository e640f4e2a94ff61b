"""The error of each part of an output against the part's own size, so that no part can hide another.

A part is one index of an axis, or all the indexes of an axis whose values are of a like size, such as
a detector's class scores beside its box coordinates.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.gate import AccuracyOptions

_SIZE_GAP = 8  # between two groups of indexes
# Under even noise, MiniLM's quietest dimension has four times the relative error of a typical one.
# So a single index is allowed five times the median, but between these multiples of the limit.
_INDEX_SPREAD, _INDEX_HEADROOM = 5, (2, 4)
_OUTLIERS = 2  # one changed sample does not ruin a part, so this many of its largest error are forgiven
_MASKED = -9999  # values below this stand for minus infinity
# Scores that never fire, and zeros but for rounding. As shares of the output's peak, capped at 1.
_QUIET_LOW, _QUIET_HIGH = -5e-4, 0.02
_SPARSE = 3  # the peak over the root mean square
_NAMED_RANGES = 4


class Part(NamedTuple):
    name: str  # in numpy's notation
    error: float
    limit: float
    size: int  # how many indexes


class _Axis:
    """Sums and maxima for each index of one axis."""

    def __init__(self) -> None:
        self.sums = np.zeros((3, 0))  # values, the reference's energy, the error's energy
        self.maxima = np.zeros((3, 0))  # the reference, its negative, the squared error

    def add(self, axis: int, reference: np.ndarray, energy: np.ndarray, error: np.ndarray) -> None:
        others = tuple(other for other in range(reference.ndim) if other != axis)
        length = reference.shape[axis]
        if (more := length - self.sums.shape[1]) > 0:
            self.sums, self.maxima = (np.pad(rows, ((0, 0), (0, more))) for rows in (self.sums, self.maxima))
        counts = np.full(length, reference.size // length)
        self.sums[:, :length] += [counts, energy.sum(others), error.sum(others)]
        highest = [reference.max(others), -reference.min(others), error.max(others)]
        self.maxima[:, :length] = np.maximum(self.maxima[:, :length], highest)

    def errors(self, limit: float) -> Iterator[tuple[np.ndarray, float, float]]:
        """Each part's indexes, relative error and limit. Single indexes that fail are given together."""
        (counts, energy, error), (high, low, worst) = self.sums, self.maxima
        peak = np.maximum(high, low)
        unit = min(1.0, peak.max()) or 1.0
        # A class that seldom fires is measured against one confident score, not against its own faint ones.
        seldom = (low <= -_QUIET_LOW * unit) & (energy * _SPARSE**2 < counts * peak**2)
        least = np.where(seldom, unit**2, (_QUIET_LOW * unit) ** 2)

        order = np.argsort(-peak)
        ordered = np.maximum(peak[order], -_QUIET_LOW * unit)
        for group in np.split(order, np.flatnonzero(ordered[:-1] > _SIZE_GAP * ordered[1:]) + 1):
            scale = max(energy[group].sum(), least[group].max())
            yield np.sort(group), float(_relative(error[group].sum(), worst[group].max(), scale)), limit
        singles = _relative(error, worst, np.maximum(energy, least))
        least_limit, most_limit = np.multiply(_INDEX_HEADROOM, limit)
        # Among many indexes with few values each, one is small throughout by chance.
        least_limit *= np.sqrt(1 + 2 * np.log(len(counts)) / counts.max())
        limit = float(min(max(_INDEX_SPREAD * np.median(singles), least_limit), most_limit))
        yield np.flatnonzero((singles > limit) | (singles == singles.max())), float(singles.max()), limit


class Parts:
    """Running sums for one float output."""

    def __init__(self) -> None:
        self._axes: dict[tuple[int, int], _Axis] = {}  # by rank and axis

    def add(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        error = np.abs(reference - candidate)
        if reference.min() < _MASKED:
            kept = (reference >= _MASKED) | (error > 1e-3 * -reference)
            reference, error = reference * kept, error * kept
        unit = min(1.0, np.abs(reference).max())
        quiet = (reference >= _QUIET_LOW * unit) & (reference <= _QUIET_HIGH * unit)
        error = np.maximum(error - quiet * (_QUIET_HIGH * unit), 0) ** 2
        energy = reference**2
        for axis in range(reference.ndim):
            self._axes.setdefault((reference.ndim, axis), _Axis()).add(axis, reference, energy, error)

    def worst(self, gate: AccuracyOptions, *, first_axis: int) -> Part | None:
        """The part that is furthest over its limit, or nearest to it."""
        parts = [
            Part(_name(rank, axis, indexes, sums.sums.shape[1]), error, limit, len(indexes))
            for (rank, axis), sums in self._axes.items()
            if axis >= first_axis
            for indexes, error, limit in sums.errors(gate.part_error_limit)
        ]
        return max(parts, key=lambda part: (part.error / part.limit, -part.size), default=None)


def _relative(error: np.ndarray, worst: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(error - _OUTLIERS * worst, 0) / scale)


def _name(rank: int, axis: int, indexes: np.ndarray, length: int) -> str:
    if len(indexes) == length:
        return "[...]"
    runs = np.split(indexes, np.flatnonzero(np.diff(indexes) > 1) + 1)
    ranges = [f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else str(run[0]) for run in runs[:_NAMED_RANGES]]
    text = ranges[0] if len(runs) == 1 else f"[{', '.join(ranges + ['...'] * (len(runs) > _NAMED_RANGES))}]"
    return f"[{', '.join(text if other == axis else ':' for other in range(rank))}]"
