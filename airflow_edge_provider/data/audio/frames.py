"""Which of an output's frames lie over a clip, and which over its padding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from airflow_edge_provider.data.samples import Duration
from airflow_edge_provider.data.shapes import Dimension, is_time

_USUAL_FRAMES_S = (0.01, 0.02, 0.04, 0.08)
_EDGE_FRAMES = 2  # that convolutions may lose or add


def hides_padding(duration: Duration, *, has_classes: bool) -> bool:
    """A recognizer that is not told where the clip ends may give its last word after that."""
    return duration.clip_s < duration.input_s and (duration.masked or not has_classes)


def real_frames(
    shape: Sequence[int], dimensions: Sequence[Dimension], duration: Duration, classes: int
) -> dict[int, np.ndarray]:
    """For one clip's output, by its axis of time. Empty unless it clearly has a vector for each frame."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if len(axes) != 2:
        return {}
    clues = (
        [axis for axis in axes if is_time(dimensions[axis])],
        [axis for axis in axes if not classes or shape[axis] - classes not in (0, 1)],  # 1 is a blank
        [axis for axis in axes if _is_usual_count(shape[axis], duration.input_s)],
    )
    axis = next((found[0] for found in clues if len(found) == 1), None)
    if axis is None:
        return {}
    return {axis: np.arange(shape[axis]) < max(1, int(shape[axis] * duration.clip_s / duration.input_s))}


def _is_usual_count(frames: int, seconds: float) -> bool:
    return any(abs(frames - seconds / frame_s) <= _EDGE_FRAMES for frame_s in _USUAL_FRAMES_S)
