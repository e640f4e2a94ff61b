"""One output against the reference's: running sums, then its figures and the limits that it misses."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from airflow_edge_provider.accuracy.answers import Answers, is_byte, top_classes
from airflow_edge_provider.accuracy.gate import ROUNDING, AccuracyOptions
from airflow_edge_provider.accuracy.lost_classes import against_source, lost
from airflow_edge_provider.accuracy.parts import Parts
from airflow_edge_provider.accuracy.rounding import equal_to_rounding
from airflow_edge_provider.accuracy.scoring import yes_or_no
from airflow_edge_provider.accuracy.varying_rows import Table
from airflow_edge_provider.records import Code, Message, message, words

_LEVEL_NAMES = re.compile(r"logit|prob|softmax|score|conf", re.IGNORECASE)
_CLASS_NAMES = re.compile(r"label|class|(^|_)ids?$", re.IGNORECASE)
_MAX_CLASSES = 32  # bytes or whole floats with more distinct values are amounts, such as pixels
_SCORE_SPAN = 64  # a vector of bytes that spans this much holds quantized scores
_MOST_SCALE = 4 / 3  # by which class scores may grow or shrink
_NOT_FINITE = "differs from the reference in values that are NaN or infinite"
_MIN_BLANK_VALUES = 8  # fewer equal answers can be chance
_MIN_GUESSED_ANSWERS = 4  # and so can fewer changed ones, among values that may be no class scores


class Limits(Enum):
    """What an output must meet, besides being finite and of the right shape."""

    NONE = auto()  # its task's own figure judges it
    SCALE = auto()  # so does that of class scores, but it cannot see their scale
    ALL = auto()


@dataclass
class Result:
    figures: dict[str, float] = field(default_factory=dict)
    reasons: list[Message] = field(default_factory=list)
    blank: bool = False  # the reference's output is empty or all background


class _Amounts:
    """The sums behind cosine and relative error."""

    def __init__(self) -> None:
        self.parts = Parts()
        self.finite = 0
        self._sums = np.zeros(4)  # the product, and the energy of the reference, the candidate and the error
        self._rows = 0
        self._sum_cosine = 0.0

    @property
    def all_zero(self) -> bool:
        return not self._sums[1]

    @property
    def scale(self) -> float:
        """The candidate's size over the reference's."""
        return math.sqrt(self._sums[2] / self._sums[1]) if self._sums[1] else 1.0

    def add(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        self.parts.add(reference, candidate)
        left, right = (array.reshape(len(array), -1) for array in (reference, candidate))
        error = left - right
        factors = (left, right), (left, left), (right, right), (error, error)
        sums = np.array([np.einsum("ij,ij->i", a, b) for a, b in factors])
        self._sums += sums.sum(1)
        if left.shape[1] > 1:
            self._rows += len(left)
            self._sum_cosine += float(_cosines(*sums[:3]).sum())

    def figures(self) -> dict[str, float]:
        # With one number per sample, a sample's cosine is only its sign; take the samples together.
        together = float(_cosines(*self._sums[:3, None])[0])
        _, reference, candidate, error = self._sums
        return {
            "cosine": self._sum_cosine / self._rows if self._rows else together,
            "relative_error": math.sqrt(error / (reference or candidate or 1.0)),
        }


class OutputTally:
    """Bytes and whole floats may be classes or amounts. Both are tallied, and all the values decide."""

    def __init__(self, name: str, *, holds_scores: bool, known: bool = True) -> None:
        """Where its meaning is not ``known``, ``holds_scores`` is only a guess."""
        self.name, self._known = name, known
        self.only_close = False  # an output of unknown meaning differs by more than rounding
        self._holds_scores = holds_scores  # of classes
        self.fault: Message | None = None  # why it cannot be compared
        self.has_nan = False  # in the reference
        self.table: Table | None = None  # where its number of rows varies
        self._rows = self._values = 0
        self._max_diff = self._sum_diff = 0.0
        self._equal: Answers | None = Answers()  # value by value; None once a fraction was seen
        self._top_classes = Answers()
        self._amounts: _Amounts | None = None
        self._byte_zero: int | None = None
        self._single_scores: list[np.ndarray] = []

    def fail(self, code: Code, fault: str) -> None:
        self.fault = message(code, f"output {self.name!r} {fault}", self.name)

    def check_nan(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        """Of the outputs as they came: pairing their rows would drop a row of NaN."""
        ours, theirs = (side.dtype.kind == "f" and np.isnan(side).any() for side in (reference, candidate))
        self.has_nan |= bool(ours)
        if theirs and not ours:
            self.fail(Code.NOT_FINITE, _NOT_FINITE)

    def add(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        numeric = reference.dtype.kind in "fiub"
        if reference.shape != candidate.shape:
            self.fail(
                Code.INCOMPARABLE, f"has the shape {list(candidate.shape)}, not {list(reference.shape)}"
            )
        elif numeric != (candidate.dtype.kind in "fiub"):
            self.fail(Code.INCOMPARABLE, f"has the type {candidate.dtype}, not {reference.dtype}")
        elif reference.size:
            reference, candidate = np.atleast_1d(reference, candidate)
            self._rows += len(reference)
            if not (self._known or self.only_close):
                self.only_close = not equal_to_rounding(reference, candidate)
            is_float = reference.dtype.kind == "f"
            if self._equal and is_float:
                whole = all(np.array_equal(array, np.rint(array)) for array in (reference, candidate))
                self._equal = self._equal if whole and len(self._equal.given) <= _MAX_CLASSES else None
            if self._equal:
                self._equal.add(reference if numeric else reference.astype(str), reference == candidate)
            if is_float or is_byte(reference):
                self._add_amounts(reference, candidate)
            elif numeric:
                self._differ(reference.astype(np.float64) - candidate)

    def _differ(self, difference: np.ndarray) -> None:
        distance = np.abs(difference)
        self._values += distance.size
        self._max_diff = max(self._max_diff, float(distance.max()))
        self._sum_diff += float(distance.sum())

    def _add_amounts(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        if is_byte(reference) and self._byte_zero is None:
            # Where most values are -128 or 255, that is the background, and it must not count as signal.
            ends = np.iinfo(reference.dtype)
            common = (end for end in (ends.min, ends.max) if np.mean(reference == end) > 0.5)
            self._byte_zero = next(common, 0)
        left, right = (array.astype(np.float64) - (self._byte_zero or 0) for array in (reference, candidate))
        classifies = self._holds_scores and not self.table
        if classifies and (top := top_classes(left, right)):
            self._top_classes.add(top.reference, top.agreed)
        elif classifies and left.size == len(left) and self._byte_zero is None:
            self._single_scores.append(np.stack([left.ravel(), right.ravel()]))
        finite = np.isfinite(left) & np.isfinite(right)
        if not finite.all():
            # A mask of -inf in both is no error.
            if not np.array_equal(left[~finite], right[~finite], equal_nan=True):
                self.fail(Code.NOT_FINITE, _NOT_FINITE)
            left, right = np.where(finite, left, 0), np.where(finite, right, 0)
        self._amounts = self._amounts or _Amounts()
        self._amounts.finite += int(finite.sum())
        self._amounts.add(left, right)
        self._differ(left - right)

    @property
    def rows_differ(self) -> bool:
        rows = self.table.agreement() if self.table else None
        return rows is not None and rows.agreed < rows.total

    @property
    def tells_classes_apart(self) -> bool:
        """Whether the reference gives more than one top class. Agreement on a single one says little."""
        return len(self._top_classes.given) > 1

    def judge(self, gate: AccuracyOptions, samples: int, limits: Limits) -> Result:
        amounts = None if self._bytes_are_classes() else self._amounts
        figures: dict[str, float] = {}
        if self._values:
            figures |= {"max_diff": self._max_diff, "mean_diff": self._sum_diff / self._values}
        classes = self._classes() if amounts else Answers()
        misses = {Code.AGREEMENT: self._judge_answers(classes, amounts is not None, gate, samples, figures)}
        if amounts and amounts.finite:
            misses[Code.VALUES] = self._judge_amounts(amounts, gate, samples, figures)
        elif amounts and not self.fault:
            no_value = f"output {self.name!r} holds no finite value, even in the reference"
            return Result(
                figures, [message(Code.NO_FINITE_VALUE, no_value, self.name)], self._is_blank(amounts)
            )
        if limits != Limits.ALL:
            figures = {key: value for key, value in figures.items() if not key.startswith("part_")}
            misses[Code.VALUES] = self._judge_scale(amounts) if amounts else []
            misses = {} if limits == Limits.NONE else misses
        reasons = [
            message(code, f"output {self.name!r}: {miss}", self.name)
            for code, texts in misses.items()
            for miss in texts
        ]
        return Result(figures, [self.fault] if self.fault else reasons, self._is_blank(amounts))

    def _judge_scale(self, amounts: _Amounts) -> list[str]:
        if 1 / _MOST_SCALE <= amounts.scale <= _MOST_SCALE:
            return []
        error = f"relative error {amounts.figures()['relative_error']:.3f}"
        return [
            f"its scores are {amounts.scale:.3g} times the reference's ({error}); "
            "only max_relative_error can allow that"
        ]

    def _is_blank(self, amounts: _Amounts | None) -> bool:
        given = self._equal.given if self._equal else None
        one_answer = given is not None and len(given) == 1 and given.total() >= _MIN_BLANK_VALUES
        is_float = amounts is not None and self._byte_zero is None
        return not self._rows or bool(amounts and amounts.all_zero) or (one_answer and not is_float)

    def _judge_amounts(
        self, amounts: _Amounts, gate: AccuracyOptions, samples: int, figures: dict[str, float]
    ) -> list[str]:
        figures |= amounts.figures()
        cosine, error, misses = figures["cosine"], figures["relative_error"], []
        if not cosine >= gate.cosine_limit - ROUNDING:
            shown = words.beside(cosine, gate.cosine_limit, 6)
            misses.append(f"cosine {shown} is below min_cosine {words.limit(gate.cosine_limit)}")
        if not error <= gate.relative_error_limit + ROUNDING:
            shown = words.beside(error, gate.relative_error_limit, 3)
            limit = words.beside(gate.relative_error_limit, float(shown), 3)
            misses.append(f"relative error {shown} is above max_relative_error {limit}")
        first_axis_is_samples = self.table is not None or self._rows == samples
        if part := amounts.parts.worst(gate, first_axis=int(first_axis_is_samples)):
            figures |= {"part_error": part.error, "part_limit": part.limit}
            if part.error > part.limit and not (misses and part.name == "[...]"):
                misses.append(
                    f"its part {part.name} has a relative error of {part.error:.3g}, "
                    f"and max_relative_error allows it {part.limit:.3g}"
                )
        return misses

    def _judge_answers(
        self,
        classes: Answers,
        has_amounts: bool,
        gate: AccuracyOptions,
        samples: int,
        figures: dict[str, float],
    ) -> list[str]:
        rarer = classes.foreground(samples)
        found = [classes.overall() if classes.given.total() <= samples else rarer]
        if self.table:
            found.append(self.table.agreement())
        if self._equal:
            whole_floats = self._byte_zero is None and len(self._equal.given) <= _MAX_CLASSES < self._values
            if whole_floats or not has_amounts:
                found.append(self._equal.foreground(samples))
        lowest = min(filter(None, found), key=lambda agreement: agreement.share, default=None)
        if lowest is None:
            return []
        figures["top1_agreement"] = lowest.share
        limit = f"min_agreement {words.limit(gate.min_agreement)}"
        if classes.given and not self._known:
            # These may be no classes. But whatever it means, a vector that is close keeps its largest value.
            is_lost = lowest.total >= _MIN_GUESSED_ANSWERS and lowest.share < gate.min_agreement / 2
            return [f"{lowest} is below half of {limit}"] if is_lost else []
        if lowest.share < gate.min_agreement - ROUNDING:
            return [f"{lowest} is below {limit}"]
        # A classifier's figure is over all samples, which can hide the loss of its rarer classes.
        if rarer and lost({0: (rarer.share, rarer.total - rarer.agreed)}, against_source(gate.min_agreement)):
            return [f"{rarer} is below half of {limit}"]
        return []

    def _classes(self) -> Answers:
        """The top classes; or yes and no, where a classifier has one score for each sample."""
        if not self._single_scores:
            return self._top_classes
        classes, answers = yes_or_no(self.name, *np.hstack(self._single_scores)), Answers()
        answers.add(classes.reference, classes.reference == classes.candidate)
        return answers

    def _bytes_are_classes(self) -> bool:
        if self._byte_zero is None or not self._equal or _LEVEL_NAMES.search(self.name):
            return False
        values = self._equal.given
        if _CLASS_NAMES.search(self.name):
            return True
        are_scores = bool(self._top_classes.given) and max(values) - min(values) >= _SCORE_SPAN
        return len(values) <= _MAX_CLASSES and not are_scores


def _cosines(products: np.ndarray, lefts: np.ndarray, rights: np.ndarray) -> np.ndarray:
    """Two zero vectors are alike; a zero vector and any other are not."""
    norms = np.sqrt(lefts) * np.sqrt(rights)
    both_zero = ((lefts == 0) & (rights == 0)).astype(np.float64)
    return np.clip(np.divide(products, norms, out=both_zero, where=norms > 0), -1, 1)
