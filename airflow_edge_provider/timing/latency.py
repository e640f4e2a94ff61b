"""From timed runs to latency figures and verdicts. The process, not the run, is the unit of sampling."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from airflow_edge_provider.agent.measure import pairing, tail
from airflow_edge_provider.agent.protocol import Process
from airflow_edge_provider.records import Latency, PhaseContrast, TailContrast, Verdict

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


def _estimate(one: Sequence[Process], other: Sequence[Process], between_devices: float) -> pairing.Estimate:
    """``between_devices`` is how far two devices may differ, where each side had its own."""
    found = pairing.estimate(list(zip(one, other, strict=True)))
    between = math.log1p(between_devices) / pairing.t_quantile(0.975, found.df) if found.df else 0
    return found._replace(error=math.hypot(found.error, between))


def judge(
    baseline: Sequence[Process],
    candidate: Sequence[Process],
    threshold: float,
    between_devices: float = 0,
    error_share: float = 1,
) -> Judgement:
    found = _estimate(baseline, candidate, between_devices)
    ratio, ci95, p_slower = math.exp(found.centre), None, None
    if found.df:
        ci95, p_slower = found.interval(share=error_share), found.p_slower(error_share)
    return Judgement(ratio, ci95, verdict_of(ratio, ci95, threshold), p_slower)


def judge_phases(
    baseline: Sequence[Process], candidate: Sequence[Process], threshold: float, error_share: float = 1
) -> dict[str, PhaseContrast]:
    contrasts = {}
    for name in (name for name in candidate[0].get("phases", {}) if name in baseline[0].get("phases", {})):
        before, after = pairing.of_phase(baseline, name), pairing.of_phase(candidate, name)
        contrasts[name] = PhaseContrast(
            **judge(before, after, threshold, error_share=error_share)._asdict(),
            baseline_ms=summarize(before).median,
            candidate_ms=summarize(after).median,
        )
    return contrasts


def with_phases(whole: Judgement, phases: Iterable[PhaseContrast]) -> Judgement:
    """One slower phase makes a run slower, whatever another gains. Each is one more try for chance."""
    parts: list[Judgement | PhaseContrast] = [whole, *phases]
    verdicts = {part.verdict for part in parts}
    grave: tuple[Verdict, ...] = ("slower", "inconclusive")
    chances = [part.p_slower for part in parts if part.p_slower is not None]
    return whole._replace(
        verdict=next((verdict for verdict in grave if verdict in verdicts), whole.verdict),
        p_slower=min(1, min(chances) * len(chances)) if chances else None,
    )


def judge_tail(
    baseline: Sequence[Process], candidate: Sequence[Process], alpha: float
) -> TailContrast | None:
    found = tail.judge(list(zip(baseline, candidate, strict=True)), alpha)
    return TailContrast(**found._asdict()) if found else None


def ties(
    points: Mapping[int, Sequence[Process]],
    samples: Mapping[int, int],
    threshold: float,
    between_devices: float = 0,
) -> dict[int, list[int]]:
    """For each point, those whose time for ``samples`` cannot be told from its own.

    Two are told apart by their paired runs, with an interval that allows for each point being compared with
    all the others. With few processes that is very wide, so intervals of their own that lie apart do too.
    The paired test leaves half of the error rate to that.
    """
    tied: dict[int, list[int]] = {index: [] for index in points}
    own = {
        index: [ms / samples[index] for ms in summarize(processes).ci95 or (0, math.inf)]
        for index, processes in points.items()
    }
    for one, other in combinations(points, 2):
        found = _estimate(points[one], points[other], between_devices)
        found = found._replace(centre=found.centre + math.log(samples[one] / samples[other]))
        interval = found.interval(1 - ALPHA / 2 / (len(points) - 1)) if found.df else None
        gap = max(own[one][0] / own[other][1], own[other][0] / own[one][1]) / (1 + between_devices)
        apart = gap > 1 and abs(math.expm1(found.centre)) > threshold + between_devices
        if not apart and verdict_of(math.exp(found.centre), interval, threshold) not in ("slower", "faster"):
            tied[one].append(other)
            tied[other].append(one)
    return tied
