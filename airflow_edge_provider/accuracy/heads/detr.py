"""DETR's layout: logits and a box for each query."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from airflow_edge_provider.accuracy.answers import as_floats, sigmoid, softmax
from airflow_edge_provider.accuracy.heads.base import (
    MOST_BOXES,
    Detections,
    Grid,
    Layout,
    best_pairs,
    corners_of,
)
from airflow_edge_provider.agent.batches import Feed


@dataclass
class Detr(Layout):
    """For each query: logits in one output, and the centre and size as fractions in another."""

    name = "detr"
    in_fractions = True
    outputs: tuple[str, ...]
    no_object: bool  # a softmax whose last class is "nothing"; else a sigmoid for each class
    class_count: int | None

    def describe(self) -> str:
        return f"DETR's logits and boxes, with a {'softmax' if self.no_object else 'sigmoid'}"

    def decode(self, run: Feed, count: int, floor: float) -> Iterator[tuple[Detections, Grid | None]]:
        for logits, boxes in zip(*(as_floats(run[name]) for name in self.outputs), strict=True):
            grid = Grid(corners_of(boxes), softmax(logits)[:, :-1] if self.no_object else sigmoid(logits))
            if self.no_object:
                found = Detections(grid.boxes, grid.scores.max(1), grid.scores.argmax(1))
                yield found.where(found.scores > floor), grid
            else:
                yield best_pairs(grid, floor, MOST_BOXES), grid


def find_detr(runs: Sequence[Feed], class_count: int | None, stated: bool) -> Layout | None:
    floats = [name for name, array in runs[0].items() if array.ndim == 3 and array.dtype.kind == "f"]
    for names in permutations(floats, 2):
        first, second = (runs[0][name] for name in names)
        if second.shape != (*first.shape[:2], 4) or any(
            run[names[0]].shape[1:] != first.shape[1:] for run in runs
        ):
            continue
        logits, boxes = (as_floats(np.vstack([run[name] for run in runs])) for name in names)
        if not (logits.size and logits.min() < 0 and boxes.min() >= 0 and boxes.max() <= 1):
            continue
        width = logits.shape[2]
        no_object = width > 1 and np.mean((logits.argmax(2) == width - 1) & (logits[..., -1] > 0)) > 0.3
        no_object = no_object or class_count == width - 1
        # Most queries hold nothing. Other outputs of this shape, such as hidden states, do not show that.
        if stated or no_object or np.median(logits.max(2)) < 0:
            return Detr(names, bool(no_object), width - int(no_object))
    return None
