"""The limits of the gate that a task's figures miss."""

from __future__ import annotations

from airflow_edge_provider.accuracy.gate import ROUNDING, AccuracyOptions, fall, worsened
from airflow_edge_provider.accuracy.lost_classes import CLASSIFIER_SAMPLES, against_source, lost
from airflow_edge_provider.accuracy.scoring import Scores
from airflow_edge_provider.accuracy.tasks.base import Evaluation, Evaluator
from airflow_edge_provider.records import Code, Message, message, words


def missed_agreement(
    evaluator: Evaluator, evaluation: Evaluation, gate: AccuracyOptions, *, guessed: bool
) -> list[Message]:
    """Of the whole, and of each class. The figure of a ``guessed`` task fails a model only for ruin."""
    rule, agreement = against_source(gate.min_agreement), evaluation.agreement
    if agreement is None:  # a classifier's is judged output by output
        rule = rule._replace(examples=CLASSIFIER_SAMPLES)
    shares = lost(evaluation.by_class, rule)
    if guessed and (agreement is None or (not shares and agreement >= gate.min_agreement / 2)):
        return []
    limit, missed = f"min_agreement {words.limit(gate.min_agreement)}", []
    if agreement is not None and agreement < gate.min_agreement - ROUNDING:
        shown = words.beside(agreement, gate.min_agreement, 3)
        missed.append(message(Code.AGREEMENT, f"{evaluation.what} is {shown}, below {limit}"))
    if gone := {evaluator.class_name(number): share for number, share in shares.items()}:
        listed = [f"{name!r} ({share:.2f})" for name, share in gone.items()]
        text = f"agreement is below half of {limit} for {', '.join(listed[:5])}{', ...' * (len(gone) > 5)}"
        missed.append(message(Code.AGREEMENT, text, ", ".join(map(repr, sorted(gone)[:5]))))
    return missed


def missed_score(scores: Scores | None, gate: AccuracyOptions) -> list[Message]:
    if not scores:
        return []
    what = words.metric(scores.metric, "the metric" if gate.metric else "accuracy")
    figures = {what: (scores.reference, scores.candidate)} | (
        {"box mAP": scores.of_boxes} if scores.of_boxes else {}
    )
    limit = f"max_accuracy_drop {words.limit(gate.max_accuracy_drop)}"
    return [
        message(
            Code.SCORE,
            f"{name} {worsened(scores.metric)} from {before:.4g} to {after:.4g}, more than {limit}",
        )
        for name, (before, after) in figures.items()
        if not fall(scores.metric, before, after) <= gate.max_accuracy_drop + ROUNDING  # NaN too
    ]
