"""A model's outputs against a reference's: the figures, and whether they pass the gate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

import numpy as np

from airflow_edge_provider.agent.batches import Feed, Outputs
from airflow_edge_provider.analysis import words
from airflow_edge_provider.analysis.gate import NOTHING_COMPARED, ROUNDING, AccuracyOptions
from airflow_edge_provider.analysis.output_tally import OutputTally
from airflow_edge_provider.analysis.scoring import LabelScorer, MetricScorer
from airflow_edge_provider.analysis.varying_rows import Pair, Tables
from airflow_edge_provider.records import Accuracy

_WORST = {"max_diff": max, "mean_diff": max, "cosine": min, "relative_error": max, "top1_agreement": min}
_LOOK_AHEAD_BYTES = 32 << 20  # of outputs, in which to find those whose number of rows varies


def compare_outputs(
    reference: Iterable[Feed],
    candidate: Iterable[Feed],
    gate: AccuracyOptions,
    *,
    labels: np.ndarray | None = None,
    verified: bool = True,
) -> Accuracy:
    """Compare every output of the reference, a run at a time. Both sides must be batched alike.

    An output has its samples along its first axis, if it has an axis for them, as ``Dataset.trim`` gives it.
    ``passed`` says only whether the figures meet the gate. Where ``verified`` is
    false they come from random data and prove nothing either way, so callers do not reject on them.
    """
    reasons: list[str] = []

    def runs() -> Iterator[Pair]:
        for expected, actual in zip_longest(reference, candidate):
            if expected is None or actual is None:
                reasons.append("the model and the reference gave outputs for different numbers of samples")
                return
            yield expected, actual

    rest = runs()
    first = _look_ahead(rest)
    tables = Tables(first, one_sample=len(first) == 1 and _stated_samples(first[0]) == 1)
    scorer: MetricScorer | LabelScorer | None = None
    if gate.metric is not None:
        scorer = MetricScorer(gate.metric, None if labels is None else np.asarray(labels))
    elif labels is not None:
        scorer = LabelScorer(np.asarray(labels))

    tallies: dict[str, OutputTally] = {}
    samples = 0
    for pair in chain(first, rest):
        if scorer:
            scorer.add(*pair)
        expected, actual = tables.align(pair)
        fixed = (array for name, array in expected.items() if array.ndim and name not in tables.by_output)
        samples += _stated_samples(pair) or next(map(len, fixed), 1)
        for name, array in expected.items():
            tally = tallies.setdefault(name, OutputTally(name))
            tally.table = tables.by_output.get(name)
            if name in actual:
                tally.add(array, actual[name])
            else:
                tally.fault = f"is missing (found: {', '.join(actual)})"

    comparable = bool(tallies) and not reasons and not any(tally.fault for tally in tallies.values())
    scores = scorer.scores(samples) if scorer and comparable else None
    classifier = scorer.predictions().output if scores and isinstance(scorer, LabelScorer) else None
    results = {
        name: tally.judge(gate, samples, classifies=name == classifier) for name, tally in tallies.items()
    }
    reasons += [reason for result in results.values() for reason in result.reasons]
    if scores and not scores.reference - scores.candidate <= gate.max_accuracy_drop + ROUNDING:
        reasons.append(
            f"{'the metric' if gate.metric else 'accuracy'} fell from {scores.reference:.4g} to "
            f"{scores.candidate:.4g}, more than max_accuracy_drop {words.limit(gate.max_accuracy_drop)}"
        )

    warnings = list(scores.warnings) if scores else []
    blank = [name for name, result in results.items() if result.blank]
    if not tallies:
        reasons.append("there were no outputs to compare")
    elif len(blank) == len(results) and not reasons:
        reasons.append(NOTHING_COMPARED)
    elif blank and verified:
        warnings.append(f"{', '.join(map(repr, blank))}: empty or one value throughout, which proves nothing")

    outputs = {name: dict.fromkeys(_WORST) | result.figures for name, result in results.items()}
    worst = {
        key: pick(
            (value for figures in outputs.values() if (value := figures[key]) is not None), default=None
        )
        for key, pick in _WORST.items()
    }
    return Accuracy.model_validate(
        worst
        | ({"reference_score": scores.reference, "score": scores.candidate} if scores else {})
        | {"passed": not reasons, "verified": verified, "samples": samples}
        | {"reasons": reasons, "warnings": warnings, "outputs": outputs}
    )


def check_labels(labels: np.ndarray | None, outputs: Feed, gate: AccuracyOptions) -> None:
    """Refuse labels that cannot be scored, from the reference's first run alone, before a job is started."""
    if labels is None or gate.metric is not None:
        return
    scorer = LabelScorer(labels)
    sample = {name: np.atleast_1d(array)[:1] for name, array in outputs.items()}
    for _ in labels:
        scorer.add(sample, sample)
    scorer.scores(len(labels))


def _stated_samples(pair: Pair) -> int | None:
    return pair[0].samples if isinstance(pair[0], Outputs) else None


def _look_ahead(pairs: Iterator[Pair]) -> list[Pair]:
    taken, size = [], 0
    for pair in pairs:
        taken.append(pair)
        size += sum(array.nbytes for feed in pair for array in feed.values())
        if size > _LOOK_AHEAD_BYTES and len(taken) > 1:
            break
    return taken
