"""Two rerankers' order of each query's passages, against each other and against the labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from airflow_edge_provider.accuracy.scoring import Scores
from airflow_edge_provider.accuracy.tasks.base import Evaluation, GroundTruth, Recognized, TaskEvaluator
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import damage, words

TOP = 10  # the ranks that count
_TIE_MARGIN = 0.05  # in standard deviations of the reference's scores within a query
_MIN_LABELS_FOR_CHANCE = 10
_SHOWN, _SHOWN_CHARACTERS = 2, 120


class RankingEvaluator(TaskEvaluator):
    """The output is one score for each pair, or two of which the second means relevant."""

    task = "ranking"

    def __init__(self, truth: GroundTruth, output: str) -> None:
        super().__init__(truth, output)
        self._scores: tuple[list[float], list[float]] = [], []

    @classmethod
    def recognize(cls, examples: Feed, truth: GroundTruth, *, stated: bool) -> Recognized | None:
        if not (truth.samples and truth.samples[0].is_query):
            if stated:
                raise InputError(
                    "model_task is ranking, and the data holds no pairs of texts",
                    "give a table with the columns query and passage, or name them in text_column and "
                    "text_pair_column",
                )
            return None
        fitting = (
            name for name, array in examples.items() if array.dtype.kind == "f" and array[0].size in (1, 2)
        )
        name = next(fitting, None)
        return Recognized(name, "from the data: each query has several passages") if name else None

    @classmethod
    def check_labels(cls, truth: GroundTruth, example: np.ndarray) -> None:
        if truth.labels is None or truth.labels.dtype.kind not in "fiub":
            raise InputError(
                "the labels of a ranking are not numbers", "give 0 for no relevance, and more for more"
            )

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        for scores, run in zip(self._scores, (reference, candidate), strict=True):
            rows = np.nan_to_num(run[self._output].astype(np.float64), posinf=1e9, neginf=-1e9)
            rows = rows.reshape(len(samples), -1)
            scores.extend((rows[:, 0] if rows.shape[1] == 1 else rows[:, 1] - rows[:, 0]).tolist())

    def result(self) -> Evaluation:
        ours, theirs = map(np.array, self._scores)
        by_query = defaultdict(list)
        for index, sample in enumerate(self.truth.samples[: len(ours)]):
            by_query[sample.text].append(index)
        queries = [np.array(rows) for rows in by_query.values()]
        logits = _as_logits(ours)
        margin = _TIE_MARGIN * _spread(logits, queries)
        kept = total = 0.0
        changes = []
        for rows in queries:
            signs, weights = _pairs_kept(logits[rows], theirs[rows], margin)
            kept, total = kept + float(signs @ weights), total + float(weights.sum())
            changes.append(float((1 - signs) @ weights))
        for number in np.argsort(-np.array(changes), kind="stable")[:TOP].tolist():
            rows = queries[number]
            answers = self._ranked(rows, ours, theirs), self._ranked(rows, theirs, ours)
            self._note(changes[number], int(rows[0]), *answers)
        return Evaluation(
            agreement=max(kept / total, 0) if total else None,
            what="its rank correlation with the reference",
            error=float(np.mean((ours - theirs) ** 2) / (ours.var() or 1)),
            scores=self._against_labels(queries, ours, theirs),
            blank=not total,
        )

    def _ranked(self, rows: np.ndarray, own: np.ndarray, other: np.ndarray) -> damage.Answer:
        """The first passages, and those that the other model puts first or that moved furthest."""
        ranks, others = _ranks(own[rows]), _ranks(other[rows])
        best = np.minimum(ranks, others)
        moved = np.argsort(-np.abs(ranks - others) / (best + 1) * (best < TOP), kind="stable")[:_SHOWN]
        shown = sorted({*np.flatnonzero(best < _SHOWN).tolist(), *moved.tolist()}, key=lambda at: ranks[at])
        parts = [
            damage.Part(
                text=_shortened(self.truth.samples[rows[at]].text_pair or ""),
                note=f"{own[rows[at]]:.3g}",
                changed=bool(ranks[at] != others[at]),
                rank=int(ranks[at]) + 1,
            )
            for at in shown
        ]
        return damage.Answer(text=f"{len(parts)} of {words.count(len(rows), 'passage')}", parts=parts)

    def _against_labels(self, queries: Sequence[np.ndarray], *sides: np.ndarray) -> Scores | None:
        if self.truth.labels is None:
            return None
        gains = self.truth.labels.astype(np.float64).ravel().clip(0)
        # Any order is as good as another where all passages have one label, so those would only hide a loss.
        judged = [rows for rows in queries if np.ptp(gains[rows])]
        if not judged:
            raise InputError(
                "no query has passages of different relevance, so the labels give no nDCG",
                "add passages that are not relevant, with the label 0; or set labels to none",
            )
        before, after, chance = (
            np.array([ndcg(gains[rows], scores[rows]) for rows in judged])
            for scores in (*sides, np.zeros(len(gains)))
        )
        warnings = []
        if len(judged) < len(queries):
            warnings.append(
                f"{len(queries) - len(judged)} of {len(queries)} queries were left out of the nDCG, "
                "since all their passages have one label"
            )
        guesses = sum(map(len, judged)) >= _MIN_LABELS_FOR_CHANCE and _like_guessing(before, chance)
        near_chance = f"an nDCG of {before.mean():.3f}" if guesses else None
        return Scores(float(before.mean()), float(after.mean()), "ndcg", warnings, near_chance=near_chance)


def ndcg(gains: np.ndarray, scores: np.ndarray) -> float:
    """Of one query's first ten ranks. Passages with equal scores share their gains, so ties earn nothing."""
    _, groups, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    ranked = np.repeat(np.bincount(groups, gains) / sizes, sizes)[:TOP]
    discounts = 1 / np.log2(np.arange(len(ranked)) + 2)
    return float(ranked @ discounts / (np.sort(gains)[::-1][:TOP] @ discounts))


def _like_guessing(scores: np.ndarray, chance: np.ndarray) -> bool:
    """From each query's nDCG, and what a random order would get."""
    lead = scores - chance
    could_be_luck = lead.mean() < 2 * lead.std() / np.sqrt(len(lead))
    return bool(lead.mean() < (0.5 if could_be_luck else 0.1) * (1 - chance.mean()))


def _pairs_kept(ours: np.ndarray, theirs: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """For pairs of passages in either model's top ranks: 1 if their order is kept, -1 if not; and a weight.

    As in the AP correlation (Yilmaz, Aslam and Robertson, 2008), a passage is compared with each one above
    it, and those pairs share a weight of 1. So a swap at the top weighs most.
    """
    lower, upper = np.tril_indices(min(len(ours), TOP), -1)
    orders = np.argsort(-np.stack([ours, theirs]), kind="stable")
    first, second = orders[:, upper].ravel(), orders[:, lower].ravel()
    gaps = ours[first] - ours[second]
    signs = np.sign(gaps) * np.sign(theirs[first] - theirs[second])
    return signs, np.tile(1 / lower, 2) * (np.abs(gaps) > margin)


def _spread(scores: np.ndarray, queries: Sequence[np.ndarray]) -> float:
    """The standard deviation within queries, but never less than rounding could cause."""
    variance = sum(len(rows) * scores[rows].var() for rows in queries) / len(scores)
    return max(float(np.sqrt(variance)), 1e-4 * float(np.abs(scores).max()))


def _as_logits(scores: np.ndarray) -> np.ndarray:
    """Probabilities crowd at 0 and 1, where they would all count as ties."""
    if scores.min() < 0 or scores.max() > 1:
        return scores
    inside = scores.clip(1e-9, 1 - 1e-9)
    return np.log(inside / (1 - inside))


def _ranks(scores: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(-scores, kind="stable"))


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
