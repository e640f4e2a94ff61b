"""What every decoder gives, and what the named layouts are found from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.answers import as_floats
from airflow_edge_provider.accuracy.heads.head import Head
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.errors import InputError

if TYPE_CHECKING:
    from airflow_edge_provider.data.samples import Geometry

THRESHOLD = 0.25  # the score from which a box counts as found
_FRACTIONS = 2  # coordinates that stay below this are fractions of the input
_OVERHANG = 0.1  # of the input's side


class Detections(NamedTuple):
    boxes: np.ndarray  # left, top, right, bottom
    scores: np.ndarray
    classes: np.ndarray
    # For each box: keypoints as x, y and visibility; a mask in COCO's run-length code; or four corners.
    shapes: np.ndarray | None = None

    def where(self, chosen: np.ndarray) -> Detections:
        shapes = None if self.shapes is None else self.shapes[chosen]
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen], shapes)


class Grid(NamedTuple):
    """One sample's box and class scores for each anchor or query. Two runs of a model line up."""

    boxes: np.ndarray
    scores: np.ndarray


class Decoded(NamedTuple):
    """One sample's objects: in the original image where there is one, and not yet clipped to it."""

    found: Detections
    grid: Grid | None = None
    lowest_score: float = 0  # shows the threshold of a model that drops boxes itself


class Decoder:
    name: str  # as ``decode`` has it
    outputs: tuple[str, ...]
    task = "detection"
    head: Head | None = None
    class_count: int | None = None

    def fits(self, run: Feed) -> bool:
        """Whether the run's outputs have shapes that can be read."""
        return True

    def samples(self, run: Feed) -> int:
        return 1

    def decode(self, run: Feed, geometries: Sequence[Geometry | None], floor: float) -> Iterator[Decoded]:
        """For each of the run's samples. Boxes with a score under ``floor`` may be left out."""
        raise NotImplementedError


@dataclass
class UsersFunction(Decoder):
    name: str
    outputs: tuple[str, ...]
    function: Callable[[Feed], Any]

    def decode(self, run: Feed, geometries: Sequence[Geometry | None], floor: float) -> Iterator[Decoded]:
        alone = len(geometries) == 1
        for index, geometry in enumerate(geometries):
            one = {name: array if alone else array[index : index + 1] for name, array in run.items()}
            try:
                boxes, scores, classes = (as_floats(np.asarray(part)) for part in self.function(one))
                rows = np.column_stack([boxes.reshape(-1, 4), scores.ravel(), classes.ravel()])
            except Exception as error:
                raise InputError(
                    f"decode failed: {type(error).__name__}: {error}",
                    "decode is called as function(outputs), with one sample's outputs by name, and returns "
                    "boxes (left, top, right, bottom, in the input's pixels), scores and classes",
                ) from error
            boxes = geometry.from_input(rows[:, :4]) if geometry else rows[:, :4]
            found = Detections(boxes, rows[:, 4], rows[:, 5].astype(int))
            yield Decoded(found, lowest_score=float(found.scores.min(initial=1)))


@dataclass(frozen=True)
class Clues:
    """What a layout is found from."""

    runs: Sequence[Feed]  # the source model's first
    task: str | None = None  # as the user, the file or the labels say
    class_count: int | None = None
    input_size: tuple[int, int] | None = None  # width and height
    head_name: str = ""  # the file's last module or operator
    keypoint_shape: Sequence[int] | None = None
    described: bool = False  # the file says that it is a detector
    row_units: str | None = None  # where an input of the model sets the units of its boxes
    stated: bool = False  # the layout is named, so its values need only allow it


class Candidate(NamedTuple):
    layout: str
    head: Head
    description: str


def corners_of(numbers: np.ndarray, box_format: str = "cxcywh") -> np.ndarray:
    first, second = numbers[:, :2], numbers[:, 2:]
    if box_format == "xyxy":
        return numbers
    return np.hstack(
        [first, first + second] if box_format == "xywh" else [first - second / 2, first + second / 2]
    )


def are_corners(numbers: np.ndarray) -> bool:
    return bool(len(numbers) and np.mean((numbers[:, 2:] > numbers[:, :2]).all(1)) >= 0.9)


def units_of(numbers: np.ndarray) -> str:
    return "fractions" if numbers.size and np.quantile(np.abs(numbers), 0.9) < _FRACTIONS else "pixels"


def lie_inside(corners: np.ndarray, scores: np.ndarray, units: str, clues: Clues) -> bool:
    """Whether the objects that were found lie in the input. Under a wrong reading, many do not."""
    size = (1, 1) if units == "fractions" else clues.input_size
    if size is None or not (found := scores >= THRESHOLD).any():
        return True
    shares = corners[found] / np.tile(size, 2)
    return bool(np.mean(((shares > -_OVERHANG) & (shares < 1 + _OVERHANG)).all(1)) >= 0.8)


def are_scores(values: np.ndarray) -> bool:
    return bool(values.size and values.min() >= -0.01 and values.max() <= 1.01)


def stacked_rows(runs: Sequence[Feed], name: str, axis: int = 2) -> np.ndarray:
    """Of an output with three axes, whose columns lie along ``axis``."""
    width = runs[0][name].shape[axis]
    alike = [run[name] for run in runs if run[name].ndim == 3 and run[name].shape[axis] == width]
    return as_floats(np.vstack([np.moveaxis(array, axis, 2).reshape(-1, width) for array in alike]))


def scores_beside_boxes(clues: Clues) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """The names and rows of two outputs that are [samples, rows, classes] and [samples, rows, 4]."""
    floats = {name: a for name, a in clues.runs[0].items() if a.ndim == 3 and a.dtype.kind == "f" and a.size}
    for scores, first in floats.items():
        for boxes, second in floats.items():
            if scores != boxes and second.shape == (*first.shape[:2], 4):
                rows = stacked_rows(clues.runs, scores), stacked_rows(clues.runs, boxes)
                if len(rows[0]) == len(rows[1]):
                    yield scores, boxes, *rows
