"""How well two objects coincide: as boxes, rotated boxes, masks or keypoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

# COCO's tolerance for each of a person's 17 keypoints.
_PERSON_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000

_Point = Sequence[float]


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of boxes along the last axis; the other axes broadcast."""
    low, high = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    shared = (high - low).clip(0).prod(-1)
    areas = box_area(first) + box_area(second)
    return np.where((first == second).all(-1), 1, shared / np.maximum(areas - shared, 1e-12))


def box_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def enclosing_boxes(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners.min(1), corners.max(1)])


def rotated_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of each convex outline in ``first`` with each in ``second``. Both are [objects, corners, 2]."""
    overlaps = np.zeros((len(first), len(second)))
    for row, column in np.argwhere(iou(enclosing_boxes(first)[:, None], enclosing_boxes(second)[None]) > 0):
        ours, theirs = first[row].tolist(), second[column].tolist()
        theirs = theirs if _signed_area(theirs) > 0 else theirs[::-1]
        shared = ours
        for start, end in _edges(theirs):
            shared = _cut(shared, start, end)
        area = min(abs(_signed_area(shared)), _signed_area(theirs))
        overlaps[row, column] = area / max(abs(_signed_area(ours)) + _signed_area(theirs) - area, 1e-12)
    return overlaps


def _edges(outline: list[_Point]) -> list[tuple[_Point, _Point]]:
    return list(zip(outline, outline[1:] + outline[:1], strict=True))


def _signed_area(outline: list[_Point]) -> float:
    return sum(a[0] * b[1] - a[1] * b[0] for a, b in _edges(outline)) / 2


def _cut(outline: list[_Point], start: _Point, end: _Point) -> list[_Point]:
    """The part on the inner side of an edge: one step of the Sutherland-Hodgman algorithm."""

    def side(point: _Point) -> float:
        return (end[0] - start[0]) * (point[1] - start[1]) - (end[1] - start[1]) * (point[0] - start[0])

    kept: list[_Point] = []
    for a, b in _edges(outline):
        before, after = side(a), side(b)
        if before >= 0:
            kept.append(a)
        if before * after < 0:
            share = before / (before - after)
            kept.append((a[0] + share * (b[0] - a[0]), a[1] + share * (b[1] - a[1])))
    return kept


def coco_iou(found: Sequence[Any], labelled: Sequence[Any], crowd: np.ndarray) -> np.ndarray:
    """Of masks in run-length code, or of boxes as corner and size. A crowd counts what lies inside it."""
    from pycocotools import mask

    if not (len(found) and len(labelled)):
        return np.zeros((len(found), len(labelled)))
    return np.asarray(mask.iou(list(found), list(labelled), crowd.astype(int).tolist()))


def keypoint_sigmas(count: int) -> np.ndarray:
    """COCO's for a person. For other skeletons, Ultralytics' convention."""
    return _PERSON_SIGMAS if count == len(_PERSON_SIGMAS) else np.full(count, 1 / count)


def keypoint_similarity(distances: np.ndarray, areas: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """The terms of COCO's OKS, from offsets [found, labelled, keypoints, 2] and the labelled areas."""
    return np.exp(-(distances**2).sum(-1) / (2 * (2 * sigmas) ** 2 * (areas[:, None] + np.spacing(1))))
