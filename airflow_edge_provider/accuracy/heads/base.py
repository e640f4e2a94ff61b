"""What every decoder gives: boxes with their scores and classes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.answers import as_floats
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.errors import InputError

if TYPE_CHECKING:
    pass


class Detections(NamedTuple):
    boxes: np.ndarray  # left, top, right, bottom
    scores: np.ndarray
    classes: np.ndarray

    def where(self, chosen: np.ndarray) -> Detections:
        return Detections(*(column[chosen] for column in self))


MOST_BOXES = 300
FRACTIONS = 2  # coordinates that all stay below this are fractions of the input


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of boxes along the last axis; the other axes broadcast."""
    low, high = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    shared = (high - low).clip(0).prod(-1)
    areas = sum((box[..., 2:] - box[..., :2]).clip(0).prod(-1) for box in (first, second))
    return np.where((first == second).all(-1), 1, shared / np.maximum(areas - shared, 1e-12))


class Grid(NamedTuple):
    """One sample's box and class scores for each anchor or query. Two runs of a model line up."""

    boxes: np.ndarray
    scores: np.ndarray


class Layout:
    name: str  # as ``decode`` has it
    outputs: tuple[str, ...]
    in_fractions = False
    class_count: int | None = None

    def describe(self) -> str:
        raise NotImplementedError

    def fits(self, reference: Feed, candidate: Feed) -> bool:
        """Whether the candidate's outputs can be read as the reference's are."""
        return all(reference[name].shape == candidate[name].shape for name in self.outputs)

    def samples(self, run: Feed) -> int:
        return len(run[self.outputs[0]])

    def decode(self, run: Feed, count: int, floor: float) -> Iterator[tuple[Detections, Grid | None]]:
        """For each of the run's samples: its boxes with a score over ``floor``."""
        raise NotImplementedError


def corners_of(centred: np.ndarray) -> np.ndarray:
    return np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])


def best_pairs(grid: Grid, floor: float, most: int) -> Detections:
    rows, classes = np.nonzero(grid.scores > floor)
    pairs = Detections(grid.boxes[rows], grid.scores[rows, classes], classes)
    return pairs.where(np.argsort(-pairs.scores, kind="stable")[:most])


@dataclass
class UsersFunction(Layout):
    name: str
    outputs: tuple[str, ...]
    function: Callable[[Feed], Any]

    def describe(self) -> str:
        return self.name

    def fits(self, reference: Feed, candidate: Feed) -> bool:
        return True

    def samples(self, run: Feed) -> int:
        return 1

    def decode(self, run: Feed, count: int, floor: float) -> Iterator[tuple[Detections, Grid | None]]:
        for index in range(count):
            one = {name: array if count == 1 else array[index : index + 1] for name, array in run.items()}
            try:
                boxes, scores, classes = (as_floats(np.asarray(part)) for part in self.function(one))
                rows = np.column_stack([boxes.reshape(-1, 4), scores.ravel(), classes.ravel()])
            except Exception as error:
                raise InputError(
                    f"decode failed: {type(error).__name__}: {error}",
                    "decode is called as function(outputs), with one sample's outputs by name, and returns "
                    "boxes (left, top, right, bottom, in the input's pixels), scores and classes",
                ) from error
            yield Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int)), None
