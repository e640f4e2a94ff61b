"""Outputs whose number of rows depends on the model's answer, as after non-maximum suppression.

Each of the reference's rows is paired with the candidate's nearest, so that one box more is one
disagreement, and does not shift all the others.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np

from airflow_edge_provider.accuracy.answers import Agreement
from airflow_edge_provider.agent.batches import Feed

Pair = tuple[Feed, Feed]  # the reference's and the candidate's outputs of one run

_NEAR = 0.15  # of a column's largest value; rows that differ by more are different rows
_MAX_COLUMNS = 64  # wider outputs, such as masks, follow the rows of the others
_MAX_PAIRS = 2**22  # beyond this, rows are paired in order


class Table:
    """Outputs that share their rows, such as boxes, scores and classes. ``axes`` says where the rows lie."""

    def __init__(self, axes: dict[str, int], pairs: Sequence[Pair]) -> None:
        self.axes = axes
        self._paired = self._rows = 0
        runs = [rows for pair in pairs if (rows := self._rows_first(pair))]
        self._keys = [name for name in axes if _is_narrow([run[0][name] for run in runs])]
        self._tolerances = np.zeros(0)
        if self._keys:
            values = np.concatenate([self._columns(side) for run in runs for side in run])
            # Classes and indices must be equal, even where they are stored as floats.
            self._tolerances = _NEAR * np.abs(values).max(0) * (values != np.rint(values)).any(0)

    def align(self, pair: Pair) -> Pair:
        """The pair with only the rows that both sides have, along the first axis."""
        if (rows := self._rows_first(pair)) is None:
            return pair
        counts = [len(next(iter(side.values()))) for side in rows]
        if self._keys and 0 < counts[0] * counts[1] <= _MAX_PAIRS:
            chosen = self._match(self._columns(rows[0]), self._columns(rows[1]))
        else:
            chosen = np.tile(np.arange(min(counts)), (2, 1))
        self._paired += 2 * chosen.shape[1]
        self._rows += sum(counts)
        reference, candidate = (
            feed | {name: array[indexes] for name, array in side.items()}
            for feed, side, indexes in zip(pair, rows, chosen, strict=True)
        )
        return reference, candidate

    def agreement(self) -> Agreement:
        return Agreement(self._paired, self._rows, "the share of rows that both models give")

    def _rows_first(self, pair: Pair) -> list[Feed] | None:
        """``None`` where the outputs do not make a table in this run."""
        if any(
            name not in feed or feed[name].ndim <= axis for feed in pair for name, axis in self.axes.items()
        ):
            return None
        sides = [
            {name: np.moveaxis(feed[name], axis, 0) for name, axis in self.axes.items()} for feed in pair
        ]
        alike = all(sides[0][name].shape[1:] == sides[1][name].shape[1:] for name in self.axes)
        return sides if alike and all(len(set(map(len, side.values()))) == 1 for side in sides) else None

    def _columns(self, side: Feed) -> np.ndarray:
        arrays = [side[name].reshape(len(side[name]), math.prod(side[name].shape[1:])) for name in self._keys]
        return np.nan_to_num(np.hstack(arrays).astype(np.float64), posinf=0, neginf=0)

    def _match(self, reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
        if self._tolerances.tolist() == [0]:  # a list of ids, whose order counts
            matcher = SequenceMatcher(
                None, reference[:, 0].tolist(), candidate[:, 0].tolist(), autojunk=False
            )
            return np.hstack(
                [np.add.outer([a, b], np.arange(size)) for a, b, size in matcher.get_matching_blocks()]
            )
        distances = np.zeros((len(reference), len(candidate)))
        for ours, theirs, tolerance in zip(reference.T, candidate.T, self._tolerances, strict=False):
            apart = np.abs(ours[:, None] - theirs)
            distances += np.where(apart <= tolerance, apart / (tolerance or 1), np.inf)
        near = np.argwhere(np.isfinite(distances))
        partners: dict[int, int] = {}
        taken = set()
        for row, other in near[np.argsort(distances[tuple(near.T)], kind="stable")].tolist():
            if row not in partners and other not in taken:
                partners[row] = other
                taken.add(other)
        return np.array([list(partners), list(partners.values())], int)


class Tables:
    """All the tables of one comparison, as its first runs show them, or a later run that differs."""

    def __init__(self, first: Sequence[Pair], *, one_sample: bool) -> None:
        self._first = first
        self._one_sample = one_sample
        self.by_output = {name: table for table in _find_tables(first, one_sample) for name in table.axes}

    def align(self, pair: Pair) -> Pair:
        reference, candidate = pair
        others = reference.keys() & candidate.keys() - self.by_output.keys()
        if any(reference[name].shape != candidate[name].shape for name in others):
            for table in _find_tables([*self._first, pair], self._one_sample):
                if table.axes.keys() <= others:
                    self.by_output |= dict.fromkeys(table.axes, table)
                    for earlier in self._first:  # the rows that did agree count too
                        table.align(earlier)
        for table in dict.fromkeys(self.by_output.values()):
            pair = table.align(pair)
        return pair


def _find_tables(pairs: Sequence[Pair], one_sample: bool) -> list[Table]:
    """The outputs in which the two sides differ in the length of one axis, and that length is not fixed."""
    by_lengths: dict[tuple[tuple[int, int], ...], dict[str, int]] = defaultdict(dict)
    for name in pairs[0][0] if pairs else ():
        if not all(name in feed for pair in pairs for feed in pair):
            continue
        shapes = [(reference[name].shape, candidate[name].shape) for reference, candidate in pairs]
        if len({len(shape) for both in shapes for shape in both}) > 1:
            continue
        rank = len(shapes[0][0])
        differing = [axis for axis in range(rank) if any(left[axis] != right[axis] for left, right in shapes)]
        if len(differing) == 1:
            axis = differing[0]
            lengths = tuple((left[axis], right[axis]) for left, right in shapes)
            # One sample cannot show that a length varies. The last axis of a matrix holds its columns.
            if len(set(lengths)) > 1 or (one_sample and axis < max(rank - 1, 1)):
                by_lengths[lengths][name] = axis
    return [Table(axes, pairs) for axes in by_lengths.values()]


def _is_narrow(arrays: Sequence[np.ndarray]) -> bool:
    shapes = {array.shape[1:] for array in arrays}
    return len(shapes) == 1 and arrays[0].dtype.kind in "fiub" and math.prod(shapes.pop()) <= _MAX_COLUMNS
