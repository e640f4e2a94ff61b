"""Whether two arrays are equal but for rounding."""

from __future__ import annotations

import numpy as np

from airflow_edge_provider.records import words

TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 4e-3  # four of its steps
_MASK = 1e8  # values this large stand for minus infinity, and say nothing about an output's scale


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
    if not (difference > allowed).any():
        return ""
    worst = np.argmax(difference - allowed)
    return (
        f"is {actual[worst]:.7g} where {expected[worst]:.7g} is expected: "
        f"off by {difference[worst]:.3g}, and tolerance {words.limit(tolerance)} allows {allowed[worst]:.3g}"
    )
