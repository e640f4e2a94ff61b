"""What labels hold beside a box: keypoints, an outline, or the corners of a rotated box."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, FiniteFloat, NonNegativeInt, TypeAdapter

from airflow_edge_provider.data.samples import BODY_SHARE, Geometry

_SLACK = 0.05  # tools round, and let boxes overhang a little


class Wanted(NamedTuple):
    """The shapes that the model can be scored on. No others are read."""

    task: str | None = None
    keypoints: tuple[int, int] | None = None  # how many, and the numbers for each


class YoloObject(NamedTuple):
    box: list[float]  # left, top, width and height in pixels
    area: float
    shape: Any


def yolo_object(values: list[float], geometry: Geometry, wanted: Wanted) -> YoloObject:
    """From the numbers after a line's class. ``ValueError`` where they are no object."""
    size, keypoints = np.array([geometry.width, geometry.height]), _keypoints(np.array(values[4:]), wanted)
    points = np.array(values if keypoints is None else values[:4]).reshape(-1, 2)
    if len(points) < 2 or not ((points >= -_SLACK) & (points <= 1 + _SLACK)).all():
        raise ValueError("not shares of the image")
    points *= size
    # More than two points are an outline.
    sides = points[1] if len(points) == 2 else np.ptp(points, axis=0)
    corner = points[0] - sides / 2 if len(points) == 2 else points.min(0)
    box, area = [*corner.tolist(), *sides.tolist()], float(sides.prod())
    if wanted.task == "pose" and keypoints is not None:
        return YoloObject(box, area * BODY_SHARE, keypoints * [*size, 1])
    return YoloObject(box, area, _outlined([points.ravel().tolist()], wanted))


def _keypoints(values: np.ndarray, wanted: Wanted) -> np.ndarray | None:
    """The count of numbers cannot tell keypoints from an outline. Visibility flags, or the model, can."""
    if not len(values):
        return None
    flagged = len(values) % 3 == 0 and bool(np.isin(values[2::3], (0, 1, 2)).all())
    if wanted.task != "pose":  # an outline along the image's edge has 0 and 1 too, but its points pair up
        flagged = flagged and (len(values) % 2 == 1 or values[2::3].max() == 2)
        return values.reshape(-1, 3) if flagged else None
    width = len(values) // wanted.keypoints[0] if wanted.keypoints else 3 if flagged else 2
    if width not in (2, 3) or not np.isfinite(values).all():
        raise ValueError("not the model's keypoints")
    points = values.reshape(-1, width)
    return points if width == 3 else np.column_stack([points, (points >= 0).all(1) & points.any(1)])


class _RunLengths(BaseModel):
    size: tuple[NonNegativeInt, NonNegativeInt]
    counts: str | list[NonNegativeInt]


_POLYGONS, _NUMBERS = TypeAdapter(list[list[FiniteFloat]]), TypeAdapter(list[FiniteFloat])


def coco_shape(segmentation: Any, keypoints: Any, wanted: Wanted) -> Any:
    """``ValueError`` where the annotation's entry is malformed."""
    if wanted.task == "pose":
        return np.reshape(_NUMBERS.validate_python(keypoints), (-1, 3)) if keypoints else None
    if not (wanted.task and segmentation):
        return None
    if not isinstance(segmentation, dict):
        return _outlined(_POLYGONS.validate_python(segmentation), wanted)
    mask = _RunLengths.model_validate(segmentation)
    if isinstance(mask.counts, list) and sum(mask.counts) != mask.size[0] * mask.size[1]:
        raise ValueError("its run lengths do not add up to its size")
    return mask.model_dump(mode="json") if wanted.task == "instance_segmentation" else None


def _outlined(polygons: list[list[float]], wanted: Wanted) -> Any:
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]
    if wanted.task == "oriented_detection" and list(map(len, polygons)) == [8]:
        return np.reshape(polygons[0], (4, 2))
    return polygons if polygons and wanted.task == "instance_segmentation" else None
