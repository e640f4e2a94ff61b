"""Whether two forms of one model compute the same thing, value for value.

Stricter than the accuracy gate, which is for lossy builds: here only rounding may differ.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import tee

from airflow_edge_provider.accuracy.compare import compare_outputs
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.accuracy.rounding import TOLERANCE, beyond_rounding
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.records import Accuracy, Code, message

HALF_TOLERANCE = 2e-2  # for models that compute in float16, which has three digits
# Leaves only the gate's findings of missing, misshapen and non-finite outputs.
_OPEN_GATE = AccuracyOptions(min_agreement=0, min_cosine=-1, max_relative_error=float("inf"))


def default_tolerance(precision: str) -> float:
    return HALF_TOLERANCE if precision == "fp16" else TOLERANCE


def check_equivalence(pairs: Iterable[tuple[Feed, Feed]], tolerance: float, *, verified: bool) -> Accuracy:
    """Compare (reference, candidate) outputs. Every value of every output must be within the tolerance."""
    excesses: dict[str, str] = {}

    def watched() -> Iterator[tuple[Feed, Feed]]:
        for expected, actual in pairs:
            for name in expected.keys() & actual.keys():
                if excess := beyond_rounding(expected[name], actual[name], tolerance):
                    excesses.setdefault(name, f"output {name!r} {excess}")
            yield expected, actual

    left, right = tee(watched())
    figures = compare_outputs(
        (pair[0] for pair in left), (pair[1] for pair in right), _OPEN_GATE, by_task=False
    )
    # A detector rightly finds nothing in a random example. That passes, but verifies nothing.
    verified = verified and Code.NOTHING_COMPARED not in figures.codes
    reasons = [reason for reason in figures.coded_reasons if reason.code != Code.NOTHING_COMPARED]
    reasons += [
        message(Code.VALUES, text, name)
        for name, text in sorted(excesses.items())
        if text not in figures.reasons
    ]
    return figures.model_copy(update={"passed": not reasons, "coded_reasons": reasons, "verified": verified})


def describe_equivalence(accuracy: Accuracy) -> str:
    figures = (
        ("max difference {:.3g}", accuracy.max_diff),
        ("mean difference {:.3g}", accuracy.mean_diff),
        ("cosine {:.6f}", accuracy.cosine),
    )
    return ", ".join(text.format(value) for text, value in figures if value is not None) or "no figures"
