"""YOLO's and YOLOX's layouts: a box and class scores for each anchor, before non-maximum suppression."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from airflow_edge_provider.accuracy.answers import are_probabilities, as_floats, is_whole
from airflow_edge_provider.accuracy.heads.base import (
    Candidate,
    Clues,
    are_corners,
    are_scores,
    corners_of,
    lie_inside,
    stacked_rows,
    units_of,
)
from airflow_edge_provider.accuracy.heads.decoder import yolox_cells
from airflow_edge_provider.accuracy.heads.extras import extra_columns, prototypes_of
from airflow_edge_provider.accuracy.heads.head import Head

_MIN_ANCHORS = 16
_MOST_ROWS = 50_000  # that are looked at for a correlation


def _tables(clues: Clues) -> Iterator[tuple[str, int, int, np.ndarray]]:
    """Each output that could hold anchors: its name, the axis of its columns, the anchors and all rows."""
    for name, first in clues.runs[0].items():
        if first.ndim == 3 and first.dtype.kind == "f":
            for axis in sorted((1, 2), key=lambda axis: first.shape[axis]):
                anchors = first.shape[3 - axis]
                fits = first.shape[axis] >= 5 and anchors >= (1 if clues.stated else _MIN_ANCHORS)
                if fits and are_scores(as_floats(first.take(4, axis))):
                    yield name, axis, anchors, stacked_rows(clues.runs, name, axis)


def find_yolo(clues: Clues) -> Iterator[Candidate]:
    """Centre and size; perhaps objectness; a score for each class; then what its task adds."""
    for name, axis, anchors, rows in _tables(clues):
        end = _end_of_classes(clues, rows)
        extras, scores = extra_columns(clues, name, rows, end), rows[:, 4:end]
        if extras is None or not are_scores(scores) or (axis == 2 and _holds_class_numbers(rows)):
            continue
        # The file names the task and every class, and the columns are just those.
        described = clues.described and clues.class_count == scores.shape[1]
        objectness, units = _has_objectness(scores, clues.class_count), units_of(rows[:, :2])
        if not clues.stated and (
            _are_offsets(rows, anchors, clues)
            or are_corners(rows[:, :4])
            or not (described or _look_like_anchors(rows[:, :end], objectness, units, clues))
        ):
            continue
        head = Head(
            boxes=f"{name}[0:4]",
            scores=f"{name}[{4 + objectness}:{end if extras else ''}]",
            objectness=f"{name}[4]" if objectness else None,
            columns_first=axis == 1,
            box_format="cxcywh",
            nms=True,
            **extras,
        ).changed(units=units)
        order, having = "first" if axis == 1 else "last", "with" if objectness else "without"
        yield Candidate("yolo", head, f"YOLO's layout, classes {order}, {having} objectness")
        return


def find_yolox(clues: Clues) -> Iterator[Candidate]:
    """Offsets within a cell and logarithms of sizes, at three strides; objectness; class scores."""
    for name, axis, anchors, rows in _tables(clues):
        if rows.shape[1] < 6 or not are_scores(rows[:, 4:]) or yolox_cells(anchors, clues.input_size) is None:
            continue
        if clues.stated or (_are_offsets(rows, anchors, clues) and np.median(rows[:, 4]) < 0.2):
            places = {"boxes": f"{name}[0:4]", "objectness": f"{name}[4]", "scores": f"{name}[5:]"}
            head = Head.model_validate(places).changed(columns_first=axis == 1, box_format="yolox", nms=0.65)
            yield Candidate("yolox", head, "YOLOX's offsets within a grid")


def _end_of_classes(clues: Clues, rows: np.ndarray) -> int:
    width, count = rows.shape[1], clues.class_count
    if clues.task == "oriented_detection":
        return width - 1
    if clues.task == "pose":
        if shape := clues.keypoint_shape:
            return width - shape[0] * shape[1]
        others = (at for at in range(5, width) if not are_scores(rows[:, at]) or _follows_centres(rows, at))
        return 4 + count if count else next(others, width)
    coefficients = (n for n in prototypes_of(clues) if n < width - 4 and not are_scores(rows[:, -n:]))
    return width - next((n for n in coefficients if are_scores(rows[:, 4:-n])), 0)


def _holds_class_numbers(rows: np.ndarray) -> bool:
    """After a box and its score, a column of whole numbers is a class, even where it has only 0 and 1."""
    if rows.shape[1] < 6 or is_whole(rows[:, 4]) or not is_whole(rows[:, 5]):
        return False
    # A class that never fires has only zeros too, but then other classes follow it.
    return rows.shape[1] == 6 or bool(rows[:, 5].any()) or bool(np.mean(np.diff(rows[:, 4]) <= 0) > 0.8)


def _has_objectness(scores: np.ndarray, class_count: int | None) -> bool:
    columns = scores.shape[1]
    if class_count in (columns, columns - 1):
        return class_count == columns - 1
    # Where there is no object, YOLOv5's objectness is low but its class scores are not.
    idle = float(np.median(scores[:, 1:].max(1))) if columns > 1 else 0
    return bool(idle > max(0.05, 5 * np.median(scores[:, 0])))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = (side[:_MOST_ROWS] - side[:_MOST_ROWS].mean() for side in (first, second))
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12))


def _follows_centres(rows: np.ndarray, column: int) -> bool:
    """A keypoint in fractions has the range of a score, but moves with its anchor."""
    return max(_correlation(rows[:, column], rows[:, axis]) for axis in (0, 1)) > 0.9


def _are_offsets(rows: np.ndarray, anchors: int, clues: Clues) -> bool:
    cells = yolox_cells(anchors, clues.input_size)
    if cells is None or np.median(np.abs(rows[:, :2])) > 2:
        return False
    centres = (cells[:, :2] + 0.5) * cells[:, 2:]
    return all(abs(_correlation(rows[:anchors, at], centres[:, on])) < 0.7 for at in (0, 1) for on in (0, 1))


def _look_like_anchors(rows: np.ndarray, objectness: bool, units: str, clues: Clues) -> bool:
    """Anchors cover the input, have a size, and mostly hold nothing."""
    boxes, scores = rows[:, :4], rows[:, 4:]
    size = (1, 1) if units == "fractions" else clues.input_size or np.abs(boxes[:, :2]).max(0).clip(1)
    centres, best = boxes[:, :2] / size, scores[:, 0] if objectness else scores.max(1)
    return bool(
        np.mean(boxes[:, 2:] > 0) > 0.95
        and (np.abs(centres.mean(0) - 0.5) < 0.2).all()
        and (centres.std(0) > 0.15).all()
        and np.median(best) < 0.2
        and lie_inside(corners_of(boxes), best, units, clues)
        and not are_probabilities(rows)
        and not (objectness and any(_follows_centres(rows, at) for at in range(5, rows.shape[1])))
    )
