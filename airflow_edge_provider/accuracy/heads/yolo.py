"""YOLO's layout: a box and class scores for each anchor, before non-maximum suppression."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from airflow_edge_provider.accuracy.answers import are_probabilities, as_floats
from airflow_edge_provider.accuracy.heads.base import (
    FRACTIONS,
    MOST_BOXES,
    Detections,
    Grid,
    Layout,
    best_pairs,
    corners_of,
    iou,
)
from airflow_edge_provider.agent.batches import Feed

_MIN_ANCHORS = 16
_NMS_IOU, _MOST_CANDIDATES = 0.7, 1000


def _suppress(found: Detections) -> Detections:
    """Non-maximum suppression within each class. The boxes come best first."""
    kept: list[int] = []
    alive = np.ones(len(found.scores), bool)
    for index in range(len(alive)):
        if alive[index] and len(kept) < MOST_BOXES:
            kept.append(index)
            rivals = np.flatnonzero(alive & (found.classes == found.classes[index]))
            alive[rivals] = iou(found.boxes[index], found.boxes[rivals]) <= _NMS_IOU
    return found.where(np.array(kept, int))


@dataclass
class Yolo(Layout):
    """For each anchor: centre, size, perhaps objectness, and a score for each class."""

    name = "yolo"
    outputs: tuple[str, ...]
    classes_first: bool
    objectness: bool
    in_fractions: bool
    class_count: int | None

    def describe(self) -> str:
        order, objectness = (
            "first" if self.classes_first else "last",
            "with" if self.objectness else "without",
        )
        return f"YOLO's layout, classes {order}, {objectness} objectness"

    def decode(self, run: Feed, count: int, floor: float) -> Iterator[tuple[Detections, Grid | None]]:
        for sample in as_floats(run[self.outputs[0]]):
            rows = sample.T if self.classes_first else sample
            grid = Grid(
                corners_of(rows[:, :4]), rows[:, 5:] * rows[:, 4:5] if self.objectness else rows[:, 4:]
            )
            yield _suppress(best_pairs(grid, floor, _MOST_CANDIDATES)), grid


def find_yolo(runs: Sequence[Feed], class_count: int | None, stated: bool) -> Layout | None:
    for name, first in runs[0].items():
        if first.ndim != 3 or first.dtype.kind != "f":
            continue
        for axis in sorted((1, 2), key=lambda axis: first.shape[axis]):
            width = first.shape[axis]
            if width < 5 or first.shape[3 - axis] < (1 if stated else _MIN_ANCHORS):
                continue
            alike = [run[name] for run in runs if run[name].ndim == 3 and run[name].shape[axis] == width]
            rows = as_floats(np.vstack([np.moveaxis(array, axis, 2).reshape(-1, width) for array in alike]))
            if not (rows.size and rows[:, 4:].min() >= -0.01 and rows[:, 4:].max() <= 1.01):
                continue
            objectness = _has_objectness(rows[:, 4:], class_count)
            in_fractions = bool(np.quantile(rows[:, :2], 0.9) < FRACTIONS)
            if stated or _look_like_anchors(rows, objectness, in_fractions):
                return Yolo((name,), axis == 1, objectness, in_fractions, width - 4 - int(objectness))
    return None


def _has_objectness(scores: np.ndarray, class_count: int | None) -> bool:
    columns = scores.shape[1]
    if class_count in (columns, columns - 1):
        return class_count == columns - 1
    # Where there is no object, YOLOv5's objectness is low but its class scores are not.
    idle = float(np.median(scores[:, 1:].max(1))) if columns > 1 else 0
    return bool(idle > max(0.05, 5 * np.median(scores[:, 0])))


def _look_like_anchors(rows: np.ndarray, objectness: bool, in_fractions: bool) -> bool:
    """Anchors cover the image, have a size, and mostly hold nothing."""
    boxes, scores = rows[:, :4], rows[:, 4:]
    centres = boxes[:, :2] / (1 if in_fractions else np.abs(boxes[:, :2]).max(0).clip(1))
    return bool(
        np.mean(boxes[:, 2:] > 0) > 0.95
        and (np.abs(centres.mean(0) - 0.5) < 0.2).all()
        and (centres.std(0) > 0.15).all()
        and np.median(scores[:, 0] if objectness else scores.max(1)) < 0.2
        and not are_probabilities(rows)
    )
