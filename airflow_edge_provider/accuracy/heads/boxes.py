"""Boxes that the model has decoded itself: rows of corners, score and class."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.answers import as_floats, is_whole
from airflow_edge_provider.accuracy.heads.base import (
    FRACTIONS,
    Detections,
    Grid,
    Layout,
)
from airflow_edge_provider.agent.batches import Feed, Outputs
from airflow_edge_provider.errors import InputError


class _Columns(NamedTuple):
    box: int  # the first of four
    score: int
    label: int | None
    image: int | None = None


# By the number of columns, once the outputs are joined with the boxes first.
_ORDERS = {
    5: [_Columns(0, 4, None)],
    6: [_Columns(0, 4, 5), _Columns(0, 5, 4), _Columns(2, 1, 0)],
    7: [_Columns(1, 6, 5, 0), _Columns(3, 2, 1, 0)],
}


@dataclass
class Decoded(Layout):
    """Rows of corners, score and class, in one output or several. Their number varies, or they are padded."""

    name = "boxes"
    tables: tuple[str, ...]  # the one with the boxes first
    counter: str | None  # an output that says how many rows of each sample are no padding
    columns: _Columns
    in_fractions: bool = False

    def __post_init__(self) -> None:
        self.outputs = (*self.tables, *filter(None, [self.counter]))

    @property
    def _y_first(self) -> bool:
        """TensorFlow's detectors give top, left, bottom, right, and the values cannot show that."""
        return self.in_fractions and self.tables[0].startswith(("detection_boxes", "TFLite_Detection"))

    def describe(self) -> str:
        unit = "fractions of the input" if self.in_fractions else "pixels"
        return f"decoded boxes, {'y' if self._y_first else 'x'} first, in {unit}"

    def fits(self, reference: Feed, candidate: Feed) -> bool:
        ours, theirs = (run[self.tables[0]].shape for run in (reference, candidate))
        return ours[:-2] + ours[-1:] == theirs[:-2] + theirs[-1:] and _share_rows(candidate, self.tables)

    def samples(self, run: Feed) -> int:
        boxes = run[self.tables[0]]
        return len(boxes) if boxes.ndim > 2 else 1

    def rows(self, run: Feed, count: int) -> list[np.ndarray]:
        """Each sample's rows, without padding."""
        boxes = run[self.tables[0]]
        parts = [boxes, *(run[name].reshape(*boxes.shape[:-1], 1) for name in self.tables[1:])]
        table = as_floats(np.concatenate(parts, -1))
        flat = table.reshape(-1, table.shape[-1])
        if count == 1:
            split = [flat]
        elif self.columns.image is not None:
            split = [flat[flat[:, self.columns.image] == index] for index in range(count)]
        elif len(table) == count:
            split = np.split(flat, count)
        else:
            raise InputError(
                f"output {self.tables[0]!r} mixes the boxes of {count} samples",
                "check one sample at a time: export the model with a batch of 1, or leave out shapes",
            )
        if self.counter:
            split = [rows[: int(used)] for rows, used in zip(split, run[self.counter].ravel(), strict=False)]
        box, score, label, _ = self.columns
        real = (
            (rows[:, score] > 0)
            & (rows[:, score if label is None else label] >= 0)
            & rows[:, box : box + 4].any(1)
            for rows in split
        )
        return [rows[chosen] for rows, chosen in zip(split, real, strict=True)]

    def decode(self, run: Feed, count: int, floor: float) -> Iterator[tuple[Detections, Grid | None]]:
        box, score, label, _ = self.columns
        order = box + np.array([1, 0, 3, 2] if self._y_first else [0, 1, 2, 3])
        for rows in self.rows(run, count):
            classes = np.zeros(len(rows)) if label is None else np.rint(rows[:, label])
            yield Detections(rows[:, order], rows[:, score], classes.astype(int)), None


def _share_rows(run: Feed, names: Sequence[str]) -> bool:
    shape = run[names[0]].shape[:-1]
    return all(run[name].shape in (shape, (*shape, 1)) for name in names[1:])


def _counts_rows(runs: Sequence[Feed], name: str, table: str) -> bool:
    """Whether the output could say how many of each sample's rows in the table are no padding."""
    return runs[0][table].ndim == 3 and all(
        run[name].size == len(run[table])
        and is_whole(run[name])
        and 0 <= run[name].min() <= run[name].max() <= run[table].shape[1]
        for run in runs
    )


def _decoded_layouts(runs: Sequence[Feed]) -> Iterator[Decoded]:
    """All that the shapes allow, those that use more outputs first."""
    numeric = [name for name, array in runs[0].items() if array.dtype.kind in "fiu" and array.ndim]
    for name in numeric:
        if any(run[name].ndim < 2 or not 4 <= run[name].shape[-1] <= 7 for run in runs):
            continue
        others = [other for other in numeric if all(_share_rows(run, (name, other)) for run in runs)]
        counters = (
            other for other in numeric if other not in (name, *others) and _counts_rows(runs, other, name)
        )
        counter, width = next(counters, None), runs[0][name].shape[-1]
        for joined in range(min(max(6 - width, 0), len(others)), -1, -1):
            for chosen in permutations(others, joined):
                for columns in _ORDERS.get(width + joined, [])[: 1 if joined else None]:
                    yield Decoded((name, *chosen), counter, columns)


def find_decoded(runs: Sequence[Feed], class_count: int | None, stated: bool) -> Layout | None:
    empty = None
    for layout in _decoded_layouts(runs):
        box, score, label, image = layout.columns
        rows = np.vstack([part for run in runs for part in layout.rows(run, layout.samples(run))])
        if not len(rows):
            empty = empty or layout
            continue
        corners, scores = rows[:, box : box + 4], rows[:, score]
        ordered = np.mean((corners[:, 2:] > corners[:, :2]).all(1))
        # Five numbers for each sample may be anything; rows that vary in number are boxes.
        plain_vectors = all(_is_one_row_each(run, layout.tables[0]) for run in runs)
        if (
            scores.max() <= 1
            and all(is_whole(rows[:, column]) for column in (label, image) if column is not None)
            and ordered >= 0.9
            and (stated or not (is_whole(scores) or (plain_vectors and label is None)))
        ):
            layout.in_fractions = bool(np.abs(corners).max() < FRACTIONS)
            return layout
    return empty if stated else None


def _is_one_row_each(run: Feed, name: str) -> bool:
    return run[name].ndim == 2 and (not isinstance(run, Outputs) or run.axes[name] is not None)
