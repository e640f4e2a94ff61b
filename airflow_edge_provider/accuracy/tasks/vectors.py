"""The tasks with one vector for each sample: classification, embedding and regression."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from airflow_edge_provider.accuracy.answers import are_probabilities, as_floats, softmax, top_classes
from airflow_edge_provider.accuracy.tasks.base import (
    WORST_SAMPLES,
    ClassAgreement,
    Evaluation,
    Evaluator,
    GroundTruth,
)
from airflow_edge_provider.agent.batches import Feed

MIN_SAMPLES = 8  # fewer have no spread, and no neighbours to speak of
_MOST_EMBEDDINGS, _NEIGHBOURS = 2048, 10
_TIE_MARGIN = 0.25  # in standard deviations of a sample's similarities to the others
_CONSTANT = 1e-4  # a column's spread, as a share of its size


class ClassificationEvaluator(Evaluator):
    """Class by class. The overall agreement is gated for each output, since a model may have several."""

    def __init__(self, truth: GroundTruth, output: str) -> None:
        super().__init__(truth)
        self._output = output
        self._given: Counter[int] = Counter()
        self._agreed: Counter[int] = Counter()

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        ours, theirs = (
            as_floats(run[self._output]).reshape(len(samples), -1) for run in (reference, candidate)
        )
        if (top := top_classes(ours, theirs)) is None:  # one position was left
            return
        self._given.update(top.reference.tolist())
        self._agreed.update(top.reference[top.agreed].tolist())
        if not are_probabilities(ours):
            ours, theirs = softmax(ours), softmax(theirs)
        for row in np.flatnonzero(~top.agreed).tolist():
            sides = (ours[row], int(top.reference[row])), (theirs[row], int(top.candidate[row]))
            answers = (f"{self.class_name(number)} {scores[number]:.0%}" for scores, number in sides)
            self._note(np.abs(ours[row] - theirs[row]).sum(), samples[row], *answers)

    def result(self) -> Evaluation:
        return Evaluation(
            by_class={
                top: ClassAgreement(self._agreed[top] / count, count) for top, count in self._given.items()
            }
        )


class EmbeddingEvaluator(Evaluator):
    """Whether each sample keeps its nearest neighbours among the others, by cosine."""

    def __init__(self, truth: GroundTruth, output: str) -> None:
        super().__init__(truth)
        self._output = output
        self._rows: tuple[list[np.ndarray], list[np.ndarray]] = [], []

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        for rows, run in zip(self._rows, (reference, candidate), strict=True):
            if len(rows) < _MOST_EMBEDDINGS:
                array = as_floats(run[self._output])
                # A vector for each token is averaged, and a feature map is flattened.
                rows.extend(
                    array.mean(1) if array.ndim == 3 and array.shape[2] > 1 else array.reshape(len(array), -1)
                )

    def result(self) -> Evaluation:
        count = len(self._rows[0])
        if count < MIN_SAMPLES or len({row.shape for row in self._rows[0]}) > 1:
            return Evaluation()
        ours, theirs = (_similarities(np.stack(rows)) for rows in self._rows)
        margin = _TIE_MARGIN * np.nanstd(ours, axis=1, keepdims=True) + 1e-6
        nearest, chosen = (
            np.argsort(-side, axis=1, kind="stable")[:, : min(_NEIGHBOURS, count // 4)]
            for side in (ours, theirs)
        )
        farthest = np.take_along_axis(ours, nearest[:, -1:], 1)
        kept = (np.take_along_axis(ours, chosen, 1) >= farthest - margin).mean(1)
        for sample in np.flatnonzero(kept < 1).tolist():
            answers = (
                f"nearest: {', '.join(map(self.truth.sample_name, side[sample, :3]))}"
                for side in (nearest, chosen)
            )
            self._note(1 - kept[sample], sample, *answers)
        return Evaluation(float(kept.mean()), "the share of nearest neighbours that it keeps")


def _similarities(rows: np.ndarray) -> np.ndarray:
    """NaN for a sample and itself, which sorts last."""
    rows = rows.astype(np.float64)
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
    return np.where(np.eye(len(rows), dtype=bool), np.nan, units @ units.T)


class RegressionEvaluator(Evaluator):
    """Each column's error against that column's spread, so that neither an offset nor a unit hides it."""

    def __init__(self, truth: GroundTruth, outputs: Sequence[str]) -> None:
        super().__init__(truth)
        self._runs: dict[str, list[np.ndarray]] = {name: [] for name in outputs}

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        for name, runs in self._runs.items():
            both = np.stack([reference[name], candidate[name]]).astype(np.float64)
            runs.append(np.nan_to_num(both, posinf=0, neginf=0).reshape(2, len(samples), -1))

    def result(self) -> Evaluation:
        if any(len({run.shape[2] for run in runs}) > 1 for runs in self._runs.values()):
            return Evaluation()
        ours, theirs = np.concatenate([np.concatenate(runs, 1) for runs in self._runs.values()], 2)
        spread = ours.std(0)
        varying = spread > _CONSTANT * np.abs(ours).max(0)
        if len(ours) < MIN_SAMPLES or not varying.any():
            return Evaluation()
        errors = ((ours - theirs) / np.where(varying, spread, np.inf)) ** 2
        column = int(errors.mean(0).argmax())
        name, index = [(name, at) for name, runs in self._runs.items() for at in range(runs[0].shape[2])][
            column
        ]
        where = f"column {index} of {name!r}"
        for sample in np.argsort(-errors[:, column])[:WORST_SAMPLES].tolist():
            answers = (f"{where}: {side[sample, column]:.5g}" for side in (ours, theirs))
            self._note(errors[sample, column], sample, *answers)
        error = float(errors[:, column].mean())
        return Evaluation(max(1 - error**0.5, 0), f"1 minus the error of {where} over its spread", error)
