"""Two segmenters' masks against each other, and against the labels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from airflow_edge_provider.accuracy.answers import are_probabilities, as_floats, sigmoid, softmax
from airflow_edge_provider.accuracy.scoring import Scores
from airflow_edge_provider.accuracy.tasks.base import ClassAgreement, Evaluation, Evaluator, GroundTruth
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.errors import InputError

if TYPE_CHECKING:
    from airflow_edge_provider.data.samples import Geometry

IGNORED = 255
MOST_CLASSES = 256
_MIN_PIXELS = 16  # of a class, for it to count as found
_OVER_CHANCE = 0.05


def class_axis(scores: np.ndarray) -> int:
    """Of scores for each pixel, with the samples first."""
    _, first, middle, last = scores.shape
    if middle == last or first == 1:
        return 1
    if first == middle or last == 1:
        return 3
    # There may be more classes than rows. Neighbouring pixels are more alike than neighbouring classes.
    return max((1, 3), key=lambda axis: np.abs(np.diff(as_floats(scores), axis=axis)).mean())


def sample_nearest(classes: np.ndarray, height: int, width: int, geometry: Geometry | None) -> np.ndarray:
    """A map over the model's input, read at each pixel of the picture. -1 where a crop left that out."""
    places = [(np.arange(size) + 0.5) / size for size in (height, width)]
    if geometry:
        places = [
            (places[0] * geometry.height * geometry.scale_y + geometry.top) / geometry.input_height,
            (places[1] * geometry.width * geometry.scale_x + geometry.left) / geometry.input_width,
        ]
    rows, columns = (
        np.floor(place * size).clip(-1, size).astype(int) + 1
        for place, size in zip(places, classes.shape, strict=True)
    )
    return np.pad(classes, 1, constant_values=-1)[rows[:, None], columns]


class SegmentationEvaluator(Evaluator):
    """The output holds each pixel's class, a score for each class, or one score for the foreground."""

    def __init__(self, truth: GroundTruth, output: str, example: np.ndarray, *, holds_classes: bool) -> None:
        super().__init__(truth)
        self._output, self._holds_classes = output, holds_classes
        self._axis = class_axis(example) if example.ndim == 4 else None
        scores = self._classes_first(example)
        single = scores.shape[1] == 1
        self.class_count = None if holds_classes else max(scores.shape[1], 2)
        self._are_logits = not (
            0 <= scores.min() <= scores.max() <= 1 if single else are_probabilities(scores, 1)
        )
        self._size = max(self.class_count or 0, MOST_CLASSES)
        # Confusion matrices: the reference by the candidate, and the labels by each of them.
        self._between, *self._scored = np.zeros((3, self._size, self._size), np.int64)
        self._found, self._labelled = np.zeros((2, self._size), int)  # the samples that hold each class
        self._error, self._energy = np.zeros((2, self._size))

    def _classes_first(self, array: np.ndarray) -> np.ndarray:
        return as_floats(array[:, None] if self._axis is None else np.moveaxis(array, self._axis, 1))

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        if len(scores) > 1:
            return softmax(scores, 0) if self._are_logits else scores
        foreground = sigmoid(scores) if self._are_logits else scores
        return np.vstack([1 - foreground, foreground])

    def class_maps(self, run: Feed) -> Iterator[np.ndarray]:
        """For each sample, the class of each pixel."""
        for scores in self._classes_first(run[self._output]):
            yield scores[0].astype(int) if self._holds_classes else self._probabilities(scores).argmax(0)

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        sides = (self._classes_first(run[self._output]) for run in (reference, candidate))
        for sample, *both in zip(samples, *sides, strict=False):
            if self._holds_classes:
                ours, theirs = (side[0].astype(int).clip(0, self._size - 1) for side in both)
            else:
                left, right = map(self._probabilities, both)
                self._error[: len(left)] += ((left - right) ** 2).sum((1, 2))
                self._energy[: len(left)] += (left**2).sum((1, 2))
                ours, theirs = left.argmax(0), right.argmax(0)
            confusion = self._confusion(ours, theirs)
            self._between += confusion
            self._found += confusion.sum(1) >= _MIN_PIXELS
            seen = np.maximum(confusion.sum(0), confusion.sum(1)) >= _MIN_PIXELS
            self._note(np.sum(1 - _ious(confusion)[seen]), sample, ours, theirs)
            if (mask := self._mask(sample)) is not None:
                self._add_mask(sample, mask, ours, theirs)

    def _mask(self, sample: int) -> np.ndarray | None:
        if self.truth.label_kind == "masks":
            return self.truth.samples[sample].mask()
        labels = self.truth.labels
        return np.squeeze(labels[sample]) if labels is not None and is_masks(labels) else None

    def _add_mask(self, sample: int, mask: np.ndarray, *answers: np.ndarray) -> None:
        mask = np.nan_to_num(mask, nan=-1).astype(int)
        count = self.class_count or self._size
        if (highest := mask.max(initial=0, where=mask != IGNORED)) >= count:
            name = self.truth.sample_name(sample)
            raise InputError(
                f"the mask of {name} has the class {highest}, but {self._output!r} has {count} classes",
                f"number the classes from 0 as the model does, with {IGNORED} for pixels to ignore",
            )
        self._labelled[np.unique(mask[mask >= 0])] += 1
        for total, classes in zip(self._scored, answers, strict=True):
            placed = sample_nearest(classes, mask.shape[0], mask.shape[1], self.truth.geometry(sample))
            known = (mask >= 0) & (placed >= 0)
            total += self._confusion(mask[known], placed[known])

    def _confusion(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.bincount((rows * self._size + columns).ravel(), minlength=self._size**2).reshape(
            self._size, -1
        )

    def result(self) -> Evaluation:
        pixels, ious = self._between.sum(1), _ious(self._between)
        found = np.flatnonzero(pixels >= min(_MIN_PIXELS, pixels.max()))
        scores = self._scores()
        one_class = len(found) == 1 and not self._holds_classes
        return Evaluation(
            agreement=float(ious[found].mean()),
            what="the mean IoU of its masks with the reference's",
            error=None
            if self._holds_classes
            else float(np.mean(self._error[found] / self._energy[found].clip(1))),
            by_class={int(c): ClassAgreement(float(ious[c]), int(self._found[c])) for c in found},
            scores=scores,
            blank=one_class and ious[found[0]] == 1,
        )

    def _scores(self) -> Scores | None:
        reference, candidate = (total.copy() for total in self._scored)
        labelled, warnings = self._labelled.copy(), []
        two_classes = self.class_count == 2 or (self._holds_classes and not self._between[2:].any())
        if two_classes and labelled[IGNORED] and not labelled[1]:
            warnings.append("the masks are black and white, so 255 was read as class 1")
            for counts in (reference, candidate, labelled):
                counts[1] = counts[IGNORED]
        if (self.class_count or 0) <= IGNORED:
            reference[IGNORED] = candidate[IGNORED] = 0
        if not len(present := np.flatnonzero(reference.sum(1))):
            return None
        before, after = _ious(reference), _ious(candidate)
        # Against the same answers in random places. The most common class is easy, and is left out.
        by_chance = _ious(np.outer(reference.sum(1), reference.sum(0) / reference.sum()))
        rarer = present[present != reference.sum(1).argmax()]
        score = float(before[present].mean())
        guesses = len(rarer) and np.median((before - by_chance)[rarer]) < _OVER_CHANCE
        chance = f"a mean IoU of {score:.3f}" if guesses else None
        by_class = {int(c): (float(before[c]), float(after[c]), int(labelled[c])) for c in present}
        return Scores(score, float(after[present].mean()), "miou", warnings, by_class, chance)


def is_masks(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "fiub" and sum(size > 1 for size in labels.shape[1:]) == 2


def _ious(confusion: np.ndarray) -> np.ndarray:
    shared = confusion.diagonal()
    return shared / np.maximum(confusion.sum(0) + confusion.sum(1) - shared, 1e-9)
