"""Whether two arrays are equal but for rounding."""

from __future__ import annotations

from functools import reduce

import numpy as np

from airflow_edge_provider.records import words

TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 4e-3  # four of its steps
_MASK = 1e8  # values this large stand for minus infinity, and say nothing about an output's scale
# A deep network amplifies rounding in a few places, in proportion to the values around them. A wrong graph
# moves most values, or some by much more. wav2vec2's rounding stays under a fifth of both limits.
_AMPLIFIED_SHARE, _AMPLIFIED = 0.05, 20
_LONG_AXIS = 8


def equal_to_rounding(reference: np.ndarray, candidate: np.ndarray) -> bool:
    is_half = np.float16 in (reference.dtype, candidate.dtype)
    return not beyond_rounding(reference, candidate, _FLOAT16_TOLERANCE if is_half else TOLERANCE)


def beyond_rounding(reference: np.ndarray, candidate: np.ndarray, tolerance: float) -> str:
    """How they differ by more than the tolerance; empty if they do not."""
    if reference.shape != candidate.shape:
        return f"has the shape {list(candidate.shape)}, not {list(reference.shape)}"
    if reference.dtype.kind != "f" or candidate.dtype.kind != "f":
        wrong = np.count_nonzero(reference != candidate)
        return f"differs in {wrong} of {reference.size} values" if wrong else ""
    finite = np.isfinite(reference) & np.isfinite(candidate)
    expected, actual = reference[finite].astype(np.float64), candidate[finite].astype(np.float64)
    size = np.abs(expected)
    peak = size.max(initial=0, where=size < _MASK)
    # The allowance near zero is the tolerance itself, except in outputs that are tiny or huge throughout.
    unit = max(min(1, 100 * peak), peak / 100, 1e-3)
    difference, allowed = np.abs(actual - expected), tolerance * (unit + size)
    if 0 < np.count_nonzero(difference > allowed) <= _AMPLIFIED_SHARE * len(size):
        allowed += tolerance * _AMPLIFIED * _typical_sizes(reference)[finite]
    if not (difference > allowed).any():
        return ""
    worst = np.argmax(difference - allowed)
    return (
        f"is {actual[worst]:.7g} where {expected[worst]:.7g} is expected: "
        f"off by {difference[worst]:.3g}, and tolerance {words.limit(tolerance)} allows {allowed[worst]:.3g}"
    )


def _typical_sizes(array: np.ndarray) -> np.ndarray:
    """For each value, the smallest median along its rows and columns: pixels must not vouch for scores.

    Zero in a vector, where nothing shows which values belong together.
    """
    axes = [axis for axis, length in enumerate(array.shape) if length >= _LONG_AXIS]
    if len(axes) < 2:
        return np.zeros(array.shape)
    sizes = np.abs(array.astype(np.float64))
    sizes[~(sizes < _MASK)] = 0
    medians = (np.median(sizes, axis, keepdims=True) for axis in axes)
    return np.broadcast_to(reduce(np.minimum, medians), array.shape)
