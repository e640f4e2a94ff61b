"""The columns that Ultralytics' heads have after the classes: mask coefficients, keypoints or an angle."""

from __future__ import annotations

from typing import Any

import numpy as np

from airflow_edge_provider.accuracy.heads.base import Clues, are_scores


def prototypes_of(clues: Clues) -> dict[int, str]:
    """The outputs that could hold the prototypes of masks, by their number."""
    maps = {name: a.shape for name, a in clues.runs[0].items() if a.ndim == 4 and a.dtype.kind == "f"}
    # They lie first or last, beside a height and a width.
    return {shape[axis]: name for axis in (3, 1) for name, shape in maps.items()}


def extra_columns(clues: Clues, name: str, rows: np.ndarray, start: int) -> dict[str, Any] | None:
    """The head's fields for the columns from ``start``. ``None`` where they do not fit the task."""
    count, place = rows.shape[1] - start, f"{name}[{start}:]"
    if count <= 0:
        return {} if count == 0 and clues.task in (None, "detection") else None
    if clues.task == "oriented_detection":
        return {"angle": place} if count == 1 else None
    if clues.task == "pose":
        with_visibility = count % 3 == 0 and (not len(rows) or are_scores(rows[:, start + 2 :: 3]))
        keypoints, values = clues.keypoint_shape or (None, 3 if with_visibility else 2)
        fits = count == (keypoints or count // values) * values
        return {"keypoints": place, "keypoint_values": values} if fits else None
    prototypes = prototypes_of(clues).get(count)
    return {"mask_coefficients": place, "prototypes": prototypes} if prototypes else None
