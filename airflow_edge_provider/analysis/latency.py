"""From timed runs to latency figures and verdicts. The process, not the run, is the unit of sampling."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from airflow_edge_provider.agent.measure import pairing
from airflow_edge_provider.agent.protocol import Process
from airflow_edge_provider.records import Latency, Verdict

ALPHA = 0.05  # the chance of a false "slower" that a whole night may have
# Fewer runs than this say nothing about the tail.
RUNS_FOR_P90 = 100
RUNS_FOR_P99 = 1000


def samples_of(processes: Sequence[Process]) -> list[float]:
    return [ms for process in processes for block in process["blocks"] for ms in block]


def count_runs(processes: Sequence[Process]) -> int:
    return len(samples_of(processes)) or sum(process["summary"]["count"] for process in processes)


def summarize(processes: Sequence[Process]) -> Latency:
    medians = [pairing.process_median(process) for process in processes]
    median = statistics.median(medians)
    ci95 = None
    if len(medians) > 1:
        low, high = pairing.mean_of([math.log(ms) for ms in medians]).interval()
        spread = math.sqrt(high / low)
        ci95 = (median / spread, median * spread)
    samples = samples_of(processes)
    if not samples:  # a tool that reports only its own summary
        summaries = [process["summary"] for process in processes]
        mean = sum(summary["mean"] * summary["count"] for summary in summaries) / count_runs(processes)
        fastest = min(summary["min"] for summary in summaries)
        return Latency(median=median, mean=mean, min=fastest, p90=None, p99=None, ci95=ci95)
    centiles = statistics.quantiles(samples, n=100, method="inclusive") if len(samples) > 1 else []
    return Latency(
        median=median,
        mean=statistics.fmean(samples),
        min=min(samples),
        p90=centiles[89] if len(samples) >= RUNS_FOR_P90 else None,
        p99=centiles[98] if len(samples) >= RUNS_FOR_P99 else None,
        ci95=ci95,
    )


class Judgement(NamedTuple):
    ratio: float
    ci95: tuple[float, float] | None
    verdict: Verdict
    p_slower: float | None


def verdict_of(ratio: float, ci95: tuple[float, float] | None, threshold: float) -> Verdict:
    """A change must be both clear (the interval excludes 1) and larger than the threshold."""
    if ci95 is None:
        return "inconclusive"
    low, high = ci95
    if low > 1 and ratio > 1 + threshold:
        return "slower"
    if high < 1 and ratio < 1 - threshold:
        return "faster"
    return "same" if low >= 1 - threshold and high <= 1 + threshold else "inconclusive"


def judge(baseline: Sequence[Process], candidate: Sequence[Process], threshold: float) -> Judgement:
    found = pairing.estimate(list(zip(baseline, candidate, strict=True)))
    ratio, ci95, p_slower = math.exp(found.centre), None, None
    if found.df:
        ci95 = found.interval()
        p_slower = 1 - pairing.t_cdf(found.centre / max(found.error, 1e-12), found.df)
    return Judgement(ratio, ci95, verdict_of(ratio, ci95, threshold), p_slower)
