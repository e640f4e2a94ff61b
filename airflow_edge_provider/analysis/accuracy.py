"""A model's outputs against a reference's: the figures, and whether they pass the gate."""

from __future__ import annotations

import math
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.analysis.gate import AccuracyOptions
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Accuracy

_SCORE_NAMES = re.compile(r"logit|prob|softmax", re.IGNORECASE)
_VECTOR_NAMES = re.compile(r"embed|hidden|feature|pooler|latent|box|coord|keypoint|landmark", re.IGNORECASE)
_ROUNDING = 1e-9  # so that 9 of 10 meets 0.9, and equal outputs meet a cosine of 1
_WORST = {"max_diff": max, "mean_diff": max, "cosine": min, "relative_error": max, "top1_agreement": min}


def class_scores(name: str, array: np.ndarray) -> np.ndarray | None:
    """The output as rows of class scores, or ``None`` where it is something else.

    A file does not say what its outputs mean. One vector per sample counts as scores unless its name
    says otherwise: checking an embedding too strictly costs less than passing a ruined classifier.
    """
    if array.dtype.kind != "f" or array.ndim < 2 or array.size == 0:
        return None
    sizes = [size for size in array.shape[1:] if size > 1]
    named = bool(_SCORE_NAMES.search(name))
    if len(sizes) == 1 and (named or not _VECTOR_NAMES.search(name)):
        return array.reshape(len(array), -1)
    if named and array.ndim == 3 and sizes:
        return array.reshape(-1, array.shape[2])
    if named and array.ndim == 4 and array.shape[1] > 1:
        return np.moveaxis(array, 1, -1).reshape(-1, array.shape[1])
    return None


def _is_discrete(array: np.ndarray) -> bool:
    """Labels, indices and flags, which either match or do not. Byte images are measured like floats."""
    is_image = array.dtype.kind in "iu" and array.itemsize == 1 and array.ndim > 2
    return array.dtype.kind != "f" and not is_image


@dataclass
class _Tally:
    """Running sums for one output."""

    name: str
    values: int = 0
    max_diff: float = 0.0
    sum_diff: float = 0.0
    error_energy: float = 0.0
    reference_energy: float = 0.0
    candidate_energy: float = 0.0
    product: float = 0.0
    rows: int = 0
    sum_cosine: float = 0.0
    decisions: int = 0
    agreed: int = 0
    numbers: int = 0  # finite values of a continuous output
    continuous: bool = False
    fault: str = ""

    def add(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        if reference.shape != candidate.shape:
            self.fault = f"has the shape {list(candidate.shape)}, not {list(reference.shape)}"
        elif (reference.dtype.kind in "fiub") != (candidate.dtype.kind in "fiub"):
            self.fault = f"has the type {candidate.dtype}, not {reference.dtype}"
        elif reference.size and _is_discrete(reference):
            self._decide(reference == candidate)
            if reference.dtype.kind in "iub":
                self._differ(reference.astype(np.float64) - candidate)
        elif reference.size:
            self._add_continuous(reference, candidate)

    def _decide(self, agreed: np.ndarray) -> None:
        self.decisions += np.size(agreed)
        self.agreed += int(np.count_nonzero(agreed))

    def _differ(self, difference: np.ndarray) -> None:
        distance = np.abs(difference)
        self.values += distance.size
        self.max_diff = max(self.max_diff, float(distance.max()))
        self.sum_diff += float(distance.sum())

    def _add_continuous(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        self.continuous = True
        if (scores := class_scores(self.name, reference)) is not None:
            other = class_scores(self.name, candidate.astype(np.float64))
            assert other is not None
            # Where the reference itself has a tie, either winner agrees with it.
            self._decide(scores[np.arange(len(scores)), other.argmax(1)] >= scores.max(1))
        rows = len(reference) if reference.ndim else 1
        left, right = (each.astype(np.float64).reshape(rows, -1) for each in (reference, candidate))
        finite = np.isfinite(left) & np.isfinite(right)
        if not finite.all():
            # A mask of -inf in both is no error.
            if not np.array_equal(left[~finite], right[~finite], equal_nan=True):
                self.fault = "differs from the reference in values that are NaN or infinite"
            left, right = np.where(finite, left, 0), np.where(finite, right, 0)
        self.numbers += int(finite.sum())
        difference = left - right
        self._differ(difference)
        products, lefts, rights, errors = (
            np.einsum("ij,ij->i", a, b)
            for a, b in ((left, right), (left, left), (right, right), (difference, difference))
        )
        self.product += float(products.sum())
        self.reference_energy += float(lefts.sum())
        self.candidate_energy += float(rights.sum())
        self.error_energy += float(errors.sum())
        if left.shape[1] > 1:
            self.rows += rows
            self.sum_cosine += float(_cosines(products, lefts, rights).sum())

    def figures(self) -> dict[str, float | None]:
        figures: dict[str, float | None] = dict.fromkeys(_WORST)
        if self.values:
            figures |= {"max_diff": self.max_diff, "mean_diff": self.sum_diff / self.values}
        if self.decisions:
            figures["top1_agreement"] = self.agreed / self.decisions
        if self.numbers:
            # With one number per sample, a sample's cosine is only its sign; take the samples together.
            together = _cosines(*np.array([[self.product], [self.reference_energy], [self.candidate_energy]]))
            figures["cosine"] = self.sum_cosine / self.rows if self.rows else float(together[0])
            scale = self.reference_energy or self.candidate_energy or 1.0
            figures["relative_error"] = math.sqrt(self.error_energy / scale)
        return figures

    def reasons(self, gate: AccuracyOptions) -> list[str]:
        if self.fault:
            return [f"output {self.name!r} {self.fault}"]
        if self.continuous and not self.numbers:
            return [f"output {self.name!r} holds no finite value, even in the reference"]
        figures, found = self.figures(), []
        agreement, cosine, error = figures["top1_agreement"], figures["cosine"], figures["relative_error"]
        if agreement is not None and not agreement >= gate.min_agreement - _ROUNDING:
            share = f"{self.agreed}/{self.decisions}"
            found.append(f"top-1 agreement {share} is below min_agreement {gate.min_agreement:g}")
        if cosine is not None and not cosine >= gate.min_cosine - _ROUNDING:
            found.append(f"cosine {cosine:.6g} is below min_cosine {gate.min_cosine:g}")
        if error is not None and not error <= gate.relative_error_limit + _ROUNDING:
            found.append(
                f"relative error {error:.3g} is above max_relative_error {gate.relative_error_limit:.3g}"
            )
        return [f"output {self.name!r}: {reason}" for reason in found]


def _cosines(products: np.ndarray, lefts: np.ndarray, rights: np.ndarray) -> np.ndarray:
    """Two zero vectors are alike; a zero vector and any other are not."""
    norms = np.sqrt(lefts) * np.sqrt(rights)
    both_zero = ((lefts == 0) & (rights == 0)).astype(np.float64)
    return np.clip(np.divide(products, norms, out=both_zero, where=norms > 0), -1, 1)


class _Scorer:
    """One model's real accuracy. Only a metric needs the outputs kept; labels need the predictions."""

    def __init__(self, gate: AccuracyOptions, labels: np.ndarray | None) -> None:
        self._metric = gate.metric
        self._labels = None if labels is None else np.asarray(labels)
        self._kept: dict[str, list[np.ndarray]] = {}

    def add(self, outputs: Feed) -> None:
        for name, array in outputs.items():
            if self._metric is not None:
                self._kept.setdefault(name, []).append(np.atleast_1d(array))
            elif self._labels is not None and (predicted := _predictions(name, array)) is not None:
                self._kept.setdefault(name, []).append(predicted)

    def score(self) -> float | None:
        if self._metric is not None:
            return self._user_score()
        if self._labels is None:
            return None
        labels = self._labels
        if labels.ndim == 2 and labels.shape[1] > 1 and (labels.sum(1) == 1).all() and labels.min() == 0:
            labels = labels.argmax(1)  # one-hot
        labels = labels.reshape(-1)
        as_text = labels.dtype.kind in "USO"
        if as_text or (labels == np.round(labels)).all():
            for parts in self._kept.values():
                predicted = np.concatenate(parts)
                if predicted.size == labels.size and (predicted.dtype.kind in "USO") == as_text:
                    return float(np.mean(predicted == labels))
        raise InputError(
            f"the labels (shape {list(self._labels.shape)}) are not the classes of any output",
            "give one class per sample, pass a metric that reads these labels, or leave them out",
        )

    def _user_score(self) -> float:
        remedy = "metric is called as function(outputs, labels), with outputs by name, and returns a number"
        try:
            metric = pkgutil.resolve_name(self._metric) if isinstance(self._metric, str) else self._metric
            assert metric is not None
            outputs = {name: np.concatenate(parts) for name, parts in self._kept.items()}
            return float(metric(outputs, self._labels))
        except Exception as error:
            raise InputError(f"the metric failed: {type(error).__name__}: {error}", remedy) from error


def _predictions(name: str, array: np.ndarray) -> np.ndarray | None:
    if _is_discrete(array):
        return array.reshape(-1)
    scores = class_scores(name, array)
    return None if scores is None else scores.argmax(1)


def compare_outputs(
    reference: Iterable[Feed],
    candidate: Iterable[Feed],
    gate: AccuracyOptions,
    *,
    labels: np.ndarray | None = None,
    verified: bool = True,
) -> Accuracy:
    """Compare every output of the reference, a batch at a time. Both sides must be batched alike.

    ``passed`` says only whether the figures meet the gate. Where ``verified`` is false they come from
    random data and prove nothing either way, so callers do not reject on them.
    """
    tallies: dict[str, _Tally] = {}
    reference_scorer, scorer = _Scorer(gate, labels), _Scorer(gate, labels)
    samples, reasons = 0, []
    for expected, actual in zip_longest(reference, candidate):
        if expected is None or actual is None:
            reasons.append("the model and the reference gave outputs for different numbers of samples")
            break
        for name, array in expected.items():
            tally = tallies.setdefault(name, _Tally(name))
            if name in actual:
                tally.add(np.asarray(array), np.asarray(actual[name]))
            else:
                tally.fault = f"is missing (found: {', '.join(actual)})"
        reference_scorer.add(expected)
        scorer.add({name: actual[name] for name in expected if name in actual})
        samples += next((len(array) for array in expected.values() if np.ndim(array)), 1)
    comparable = bool(tallies) and not reasons and not any(tally.fault for tally in tallies.values())
    if not tallies:
        reasons.append("there were no outputs to compare")
    reasons += [reason for tally in tallies.values() for reason in tally.reasons(gate)]

    before, after = (reference_scorer.score(), scorer.score()) if comparable else (None, None)
    if before is not None and after is not None and not before - after <= gate.max_accuracy_drop + _ROUNDING:
        reasons.append(
            f"{'the metric' if gate.metric else 'accuracy'} fell from {before:.4g} to {after:.4g}, "
            f"more than max_accuracy_drop {gate.max_accuracy_drop:g}"
        )

    outputs = {name: tally.figures() for name, tally in tallies.items()}
    worst = {
        key: pick((value for each in outputs.values() if (value := each[key]) is not None), default=None)
        for key, pick in _WORST.items()
    }
    return Accuracy.model_validate(
        worst
        | {"reference_score": before, "score": after, "passed": not reasons, "verified": verified}
        | {"samples": samples, "reasons": reasons, "outputs": outputs}
    )


def agreement_interval(share: float, samples: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share measured on this many independent samples."""
    z_squared = 1.96**2
    centre = share + z_squared / (2 * samples)
    spread = math.sqrt(z_squared * (share * (1 - share) + z_squared / (4 * samples)) / samples)
    scale = 1 + z_squared / samples
    return max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)
