"""The arithmetic of a paired measurement.

The agent needs it to know when to stop, and has no SciPy; ``analysis`` judges with the same functions.
"""

from __future__ import annotations

import math
import statistics
from typing import Any, Sequence

MIN_PROCESSES = 4
# Looking after every process would let chance end a measurement early, so stopping asks for more
# than the 95% that the verdict does.
STOP_CONFIDENCE = 0.99


def t_cdf(t: float, df: int) -> float:
    """Student's distribution, by its finite series for whole degrees of freedom."""
    angle = math.atan(t / math.sqrt(df))
    odd = df % 2
    term = math.cos(angle) if odd else 1.0
    total = 0.0
    for k in range(odd, df - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (k + 1) / (k + 2)
    central = total * math.sin(angle)
    return 0.5 + (2 / math.pi * (angle + central) if odd else central) / 2


def t_quantile(probability: float, df: int) -> float:
    low, high = 0.0, 1e4
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if t_cdf(middle, df) < probability else (low, middle)
    return high


def interval(logs: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """The interval of the geometric mean, from one logarithm per process. Needs two."""
    half = t_quantile(0.5 + confidence / 2, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    centre = statistics.fmean(logs)
    return math.exp(centre - half), math.exp(centre + half)


def process_median(process: dict[str, Any]) -> float:
    samples = [ms for block in process["blocks"] for ms in block]
    if samples:
        return statistics.median(samples)
    return process["summary"]["median"] or process["summary"]["mean"]


def log_ratio(baseline: dict[str, Any], candidate: dict[str, Any]) -> float:
    """One pair of processes as one number. Neighbouring blocks met the same machine, so they are paired."""
    if len(baseline["blocks"]) > 1 and len(baseline["blocks"]) == len(candidate["blocks"]):
        return statistics.median(
            math.log(statistics.median(theirs) / statistics.median(ours))
            for ours, theirs in zip(baseline["blocks"], candidate["blocks"])
        )
    return math.log(process_median(candidate) / process_median(baseline))


def enough(
    rounds: Sequence[Sequence[dict[str, Any]]], threshold: float, alpha: float, out_of_time: bool
) -> bool:
    """Whether to stop. A slowdown must be clear at the one-sided level ``alpha`` too."""
    if len(rounds) < MIN_PROCESSES:
        return out_of_time and len(rounds) >= 3
    logs = [log_ratio(*pair) for pair in rounds]
    low, high = interval(logs, STOP_CONFIDENCE)
    within = low >= 1 - threshold and high <= 1 + threshold
    slower = low > 1 + threshold and interval(logs, 1 - 2 * alpha)[0] > 1
    return out_of_time or within or slower or high < 1 - threshold
