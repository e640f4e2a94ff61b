"""Real accuracy: two models' outputs against the data's labels, or through the user's metric."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from airflow_edge_provider.accuracy.answers import agreement_interval, top_classes
from airflow_edge_provider.accuracy.gate import name_of
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.functions import load_function
from airflow_edge_provider.errors import InputError

_IGNORED_PIXEL = 255
_MOST_PIECES = 1024  # an array for each sample would take far more memory than its answer
_MIN_LABELS_FOR_CHANCE = 10
_REMEDY = (
    "give one class per sample, counted from 0; pass a metric that reads these labels; or leave them out"
)


@dataclass(frozen=True)
class Scores:
    reference: float
    candidate: float
    metric: str
    warnings: list[str] = field(default_factory=list)
    # The two models' scores, and how many labels they rest on.
    by_class: dict[int, tuple[float, float, int]] = field(default_factory=dict)
    near_chance: str | None = None  # the reference's score in words, if guessing would do as well
    misses_objects: bool = False  # hardly any of the reference's boxes lies on a labelled object
    of_boxes: tuple[float, float] | None = None  # both mAPs, where the score is of keypoints or masks
    output: str | None = None  # that was scored, where the task may have others


@dataclass(frozen=True)
class Predictions:
    """The classes that the two models chose in one output."""

    output: str
    reference: np.ndarray
    candidate: np.ndarray
    classes: int | None  # unknown where the output holds the classes themselves


class MetricScorer:
    def __init__(self, metric: str | Callable[..., float], labels: object) -> None:
        self._metric = metric
        self._labels = labels
        self._kept: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def add(self, reference: Feed, candidate: Feed) -> None:
        for name in reference.keys() & candidate.keys():
            self._kept[name].append((np.atleast_1d(reference[name]), np.atleast_1d(candidate[name])))

    def scores(self, samples: int) -> Scores:
        remedy = "metric is called as function(outputs, labels), with outputs by name, and returns a number"
        sides: list[dict[str, np.ndarray | list[np.ndarray]]] = [{}, {}]
        for name, pairs in self._kept.items():
            shapes = {array.shape for pair in pairs for array in pair}
            by_sample = all(sum(map(len, arrays)) == samples for arrays in zip(*pairs, strict=True))
            joined = len(shapes) == 1 or (by_sample and len({shape[1:] for shape in shapes}) == 1)
            for side, arrays in zip(sides, zip(*pairs, strict=True), strict=True):
                side[name] = np.concatenate(arrays) if joined else list(arrays)
        metric = load_function(self._metric) if isinstance(self._metric, str) else self._metric
        try:
            before, after = (float(metric(side, self._labels)) for side in sides)
        except Exception as error:
            raise InputError(f"the metric failed: {type(error).__name__}: {error}", remedy) from error
        return Scores(before, after, name_of(self._metric))


class LabelScorer:
    """It keeps only what could be predictions: top classes, discrete values and single scores."""

    def __init__(
        self, labels: np.ndarray, class_outputs: Collection[str], counted: np.ndarray | None = None
    ) -> None:
        """``counted`` is false for the labels of padded positions."""
        self._class_outputs = class_outputs
        self._shape = list(labels.shape)
        if labels.dtype.kind in "fiub" and labels.ndim == 2 and labels.shape[1] > 1:
            one_hot = (labels.sum(1) == 1).all() and labels.min() == 0
            labels = labels.argmax(1) if one_hot else labels
        self._labels = labels.reshape(-1).astype(np.float64 if labels.dtype.kind in "fiub" else str)
        by_position = counted is not None and counted.size == len(self._labels)
        self._counted = counted.ravel() if counted is not None and by_position else slice(None)
        # Both by output and number of classes.
        self._kept: dict[tuple[str, int | None], list[np.ndarray]] = defaultdict(list)
        self._counts: dict[tuple[str, int | None], int] = defaultdict(int)

    def add(self, reference: Feed, candidate: Feed) -> None:
        for name, array in reference.items():
            if name not in candidate or array.shape != candidate[name].shape:
                continue
            both = array, candidate[name]
            if name in self._class_outputs and (top := top_classes(*both)):
                self._keep((name, top.classes), [top.reference, top.candidate])
            self._keep((name, None), [side.reshape(-1) for side in both])

    def _keep(self, key: tuple[str, int | None], sides: Sequence[np.ndarray]) -> None:
        self._counts[key] += len(sides[0])
        if self._counts[key] <= len(self._labels):
            kept = self._kept[key]
            kept.append(np.stack(sides))
            if len(kept) > _MOST_PIECES:
                kept[:] = [np.hstack(kept)]

    def predictions(self) -> Predictions:
        """From the first output that fits the labels. A single score is the last resort."""
        labels, as_text = self._labels, self._labels.dtype.kind == "U"
        single_scores = []
        if as_text or np.array_equal(labels, np.rint(labels), equal_nan=True):
            for (name, classes), kept in self._kept.items():
                if self._counts[name, classes] != len(labels):
                    continue
                both = np.hstack(kept)
                if both.dtype.kind == "f":
                    single_scores.append(yes_or_no(name, both[0], both[1]))
                elif (both.dtype.kind in "USO") == as_text:
                    reference, candidate = both.astype(str if as_text else np.int64)
                    return Predictions(name, reference, candidate, classes)
        if single_scores and not as_text and np.isin(labels[~np.isnan(labels)], (-1, 0, 1)).all():
            return single_scores[0]
        if as_text:
            raise InputError(
                f"the labels are text, such as {str(labels[0])!r}, and no output gives text for each of them",
                "give each sample's class as its index in the model's output, counted from 0",
            )
        raise InputError(f"the labels (shape {self._shape}) are not the classes of any output", _REMEDY)

    def scores(self, samples: int) -> Scores:
        found = self.predictions()
        counted = self._counted
        found = replace(found, reference=found.reference[counted], candidate=found.candidate[counted])
        labels, known, warnings = _read_classes(self._labels[counted], found)
        labels, reference, candidate = labels[known], found.reference[known], found.candidate[known]
        before, after = (float(np.mean(side == labels)) for side in (reference, candidate))
        guesses = like_guessing(reference, labels)
        chance = f"an accuracy of {before:.1%} with output {found.output!r}" if guesses else None
        by_class = {}
        if labels.dtype.kind != "U":
            classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
            shares = (np.bincount(codes, side == labels) / counts for side in (reference, candidate))
            by_class = {int(c): (a, b, int(n)) for c, a, b, n in zip(classes, *shares, counts, strict=True)}
        return Scores(before, after, "top1", warnings, by_class, chance, output=found.output)


class TargetScorer:
    """A regression's R², averaged over the columns of its targets. A target that is NaN is left out."""

    def __init__(
        self, targets: np.ndarray, outputs: Sequence[str], counted: np.ndarray | None = None
    ) -> None:
        self._targets = targets.astype(np.float64).reshape(len(targets), -1)
        if counted is not None:
            self._targets[~counted] = np.nan
        self._kept: dict[str, list[np.ndarray]] = {name: [] for name in outputs}

    def add(self, reference: Feed, candidate: Feed) -> None:
        for name, kept in self._kept.items():
            if name in reference and name in candidate and reference[name].shape == candidate[name].shape:
                kept.append(np.stack([reference[name].ravel(), candidate[name].ravel()]))

    def _predictions(self) -> tuple[str | None, np.ndarray]:
        """Of both models: from the first output that fits the targets, or else from all side by side."""
        count = len(self._targets)
        joined = {name: np.hstack(kept).astype(np.float64) for name, kept in self._kept.items() if kept}
        outputs: dict[str | None, np.ndarray] = {
            name: both.reshape(2, count, -1) for name, both in joined.items() if both.shape[1] % count == 0
        }
        if outputs:
            outputs[None] = np.concatenate(list(outputs.values()), 2)
        for name, both in outputs.items():
            if both.shape[1:] == self._targets.shape:
                return name, both
        raise InputError(
            f"the labels (shape {list(self._targets.shape)}) are not the targets of any output",
            "give one target for each value of the output; pass a metric that reads them; or leave them out",
        )

    def scores(self, samples: int) -> Scores | None:
        """``None`` where no target varies, since R² is a share of their variance."""
        targets = np.ma.masked_invalid(self._targets)
        variance = ((targets - targets.mean(0)) ** 2).sum(0).filled(0)
        output, predictions = self._predictions()
        errors = np.where(np.ma.getmaskarray(targets), 0, predictions - targets.filled(0)) ** 2
        if not (varying := variance > 0).any():
            return None
        before, after = (1 - errors.sum(1)[:, varying] / variance[varying]).mean(1).tolist()
        guesses = before <= 0 and len(targets) >= _MIN_LABELS_FOR_CHANCE
        chance = f"an R² of {before:.3g}" if guesses else None
        return Scores(before, after, "r2", near_chance=chance, output=output)


def yes_or_no(name: str, reference: np.ndarray, candidate: np.ndarray) -> Predictions:
    """One score for each sample as two classes: a probability over a half, or else a logit over zero."""
    is_probability = "logit" not in name.lower() and reference.min() >= 0 and reference.max() <= 1
    threshold = 0.5 if is_probability else 0
    return Predictions(name, (reference > threshold).astype(int), (candidate > threshold).astype(int), 2)


def _read_classes(labels: np.ndarray, found: Predictions) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The labels as the model counts its classes, which of them are known, and how they were read."""
    all_known = np.ones(len(labels), bool)
    if labels.dtype.kind == "U":
        return labels, all_known, []
    predicted, classes = found.reference, found.classes
    two_classes = classes == 2 or (classes is None and np.isin(predicted, (0, 1)).all())
    if two_classes and np.unique(labels).tolist() == [-1, 1]:
        return (labels > 0).astype(int), all_known, ["the labels -1 and 1 were read as 0 and 1"]

    ignored = (labels < 0) | (
        (labels == _IGNORED_PIXEL) & ((classes or predicted.max() + 1) < _IGNORED_PIXEL)
    )
    known = ~np.isnan(labels) & (~ignored | np.isin(labels, predicted))
    if not known.any():
        raise InputError(f"every label is {labels[0]:g}, which marks a sample as unlabelled", _REMEDY)
    warnings = []
    if not known.all():
        warnings.append(
            f"{np.count_nonzero(~known)} of {len(labels)} labels mark a sample as unlabelled "
            f"({labels[~known][0]:g}), and were left out of the score"
        )
    given, predicted = labels[known], predicted[known]
    # Where the last class does not occur, only the reference's own answers show where the count starts.
    fits_only_from_one = like_guessing(predicted, given) and np.mean(predicted == given - 1) > 0.5
    if given.min() >= 1 and (given.max() == classes or fits_only_from_one):
        labels = labels - 1
        warnings.append("the labels count from 1, so label 1 was read as the model's class 0")
    if classes and labels[known].max() >= classes:
        raise InputError(
            f"the labels run from {given.min():g} to {given.max():g}, "
            f"but output {found.output!r} has {classes} classes",
            _REMEDY,
        )
    return labels, known, warnings


def like_guessing(predicted: np.ndarray, labels: np.ndarray) -> bool:
    """Against what the same answers would score in a random order."""
    if len(labels) < _MIN_LABELS_FOR_CHANCE:
        return False
    values, codes = np.unique(np.concatenate([predicted, labels]), return_inverse=True)
    ours, theirs = (np.bincount(side, minlength=len(values)) / len(labels) for side in np.split(codes, 2))
    score, chance = float(np.mean(predicted == labels)), float(ours @ theirs)
    could_be_luck = agreement_interval(score, len(labels))[0] <= chance
    return score - chance < (0.5 if could_be_luck else 0.1) * (1 - chance)
