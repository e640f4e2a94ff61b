"""A language model's predictions against its reference's, given the same preceding text."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from airflow_edge_provider.accuracy.gate import ROUNDING
from airflow_edge_provider.agent.drivers.genai.scoring import Scores
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Accuracy, Code, is_quantized, message
from airflow_edge_provider.records.damage import Answer, Damage, SampleDamage

_MIN_TOKENS = 100
_MAX_LOSS = 700  # its exponential is still a float


class Limits(NamedTuple):
    min_agreement: float
    max_perplexity_rise: float


# Between a sound INT4 build of a very small model and one zeroed matrix in it: see docs/figures.md.
_QUANTIZED = Limits(min_agreement=0.8, max_perplexity_rise=0.15)
UNCHANGED = Limits(min_agreement=0.95, max_perplexity_rise=0.02)


def limits_for(precision: str, min_agreement: float | None, max_perplexity_rise: float | None) -> Limits:
    usual = _QUANTIZED if is_quantized(precision) else UNCHANGED
    return Limits(
        usual.min_agreement if min_agreement is None else min_agreement,
        usual.max_perplexity_rise if max_perplexity_rise is None else max_perplexity_rise,
    )


def perplexity(scores: Scores) -> float | None:
    """None where a logit was NaN or infinite, or there was no token to predict."""
    losses = [loss for loss in scores["losses"] if loss is not None]
    if not losses or len(losses) < len(scores["losses"]):
        return None
    return math.exp(min(statistics.fmean(losses), _MAX_LOSS))


def judge(
    scores: Scores, reference: Scores | None, limits: Limits, vocab_size: int | None, verified: bool
) -> Accuracy:
    """Without a reference, only a model that cannot predict the text at all fails."""
    if verified and (count := len((reference or scores)["tokens"])) < _MIN_TOKENS:
        raise InputError(
            f"the text gives {count} tokens to predict, too few to judge a model by",
            f"give whole sentences, with at least {_MIN_TOKENS} tokens in all",
        )
    score, reference_score, agreement = perplexity(scores), None, None
    reasons = []
    if not scores["tokens"]:
        reasons.append(message(Code.INCOMPARABLE, "the text gave it no tokens"))
    elif score is None:
        reasons.append(message(Code.NOT_FINITE, "its logits are NaN or infinite"))
    elif vocab_size and score > vocab_size / 2:
        reasons.append(
            message(
                Code.SCORE, f"its perplexity of {score:.4g} is that of guessing among {vocab_size} tokens"
            )
        )
    if reference and reference["tokens"] != scores["tokens"]:
        reasons.append(
            message(Code.INCOMPARABLE, "it splits the text into other tokens than its reference does")
        )
        reference = None
    if reference and scores["tokens"]:
        reference_score = perplexity(reference)
        pairs = zip(scores["predicted"], reference["predicted"], strict=True)
        agreement = statistics.fmean(ours == theirs for ours, theirs in pairs)
        if agreement < limits.min_agreement - ROUNDING:
            reasons.append(
                message(
                    Code.AGREEMENT,
                    f"agreement on the next token is {agreement:.1%}, under {limits.min_agreement:.1%}",
                )
            )
        if reference_score is None:
            reasons.append(message(Code.NOT_FINITE, "the reference's logits are NaN or infinite"))
        elif score and (rise := score / reference_score - 1) > limits.max_perplexity_rise + ROUNDING:
            reasons.append(
                message(
                    Code.SCORE, f"perplexity rose by {rise:.1%}, more than {limits.max_perplexity_rise:.1%}"
                )
            )
    return Accuracy(
        max_diff=None,
        mean_diff=None,
        cosine=None,
        model_task="generation",
        metric="perplexity",
        agreement=agreement,
        score=score,
        reference_score=reference_score,
        passed=not reasons,
        verified=verified,
        samples=len(scores["tokens"]),
        coded_reasons=reasons,
    )


def answers(scores: Scores, reference: Scores) -> Damage:
    """How both models go on from the prompts that both were given, for the pages."""
    theirs = {pair[0]: pair[1] for pair in reference["answers"]}
    samples = [
        SampleDamage(
            name=f"Prompt {number}",
            text=prompt,
            reference=Answer(text=theirs[prompt]),
            candidate=Answer(text=answer),
        )
        for number, (prompt, answer) in enumerate(scores["answers"], 1)
        if prompt in theirs
    ]
    return Damage(metric=None, classes=[], samples=samples)
