"""The arithmetic of a paired measurement.

The agent needs it to know when to stop, and has no SciPy; ``timing`` judges with the same functions.
"""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple, Sequence

from ..protocol import Process

MIN_PROCESSES = 4
LOOK_GROWTH = 1.5  # so a comparison is judged after 4, 6, 9, 14, 21, ... pairs of processes
# Of the error rate that the earlier looks have left. Only a large change is clear at the first.
FIRST_LOOK_SHARE, LOOK_SHARE = 0.1, 0.3
MIN_PAIRS = 10  # in a process, to weigh it by its noise; fewer lie close by luck, and the error is too small
STRETCH = 30  # neighbouring pairs of blocks that share one estimate of the noise
REACH = 4  # in standard deviations: a pair further out than this was disturbed, and does not count
MAD_TO_SD = 1.4826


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


class Estimate(NamedTuple):
    """A logarithm and its standard error. One process has no degree of freedom, and so no error."""

    centre: float
    error: float
    df: int

    def interval(self, confidence: float = 0.95, share: float = 1) -> tuple[float, float]:
        """``share`` is this look's part of the error rate: see ``error_share``."""
        half = t_quantile(1 - share * (1 - confidence) / 2, self.df) * self.error
        return math.exp(self.centre - half), math.exp(self.centre + half)

    def p_slower(self, share: float = 1) -> float:
        return min(1, (1 - t_cdf(self.centre / max(self.error, 1e-12), self.df)) / share)


def mean_of(logs: Sequence[float]) -> Estimate:
    """From one logarithm per process."""
    error = statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else math.nan
    return Estimate(statistics.fmean(logs), error, len(logs) - 1)


def process_median(process: Process) -> float:
    samples = [ms for block in process["blocks"] for ms in block]
    if samples:
        return statistics.median(samples)
    return process["summary"]["median"] or process["summary"]["mean"]


def of_phase(processes: Sequence[Process], name: str) -> list[Process]:
    """The processes, as if that phase had been the whole of each run."""
    return [
        {"blocks": process["phases"][name], "load_ms": None, "first_ms": None, "peak_memory_mb": None}
        for process in processes
    ]


def log_ratios(baseline: Process, candidate: Process) -> list[float]:
    """Of one pair of processes. Neighbouring blocks met the same machine, so they are paired."""
    if len(baseline["blocks"]) > 1 and len(baseline["blocks"]) == len(candidate["blocks"]):
        pairs = zip(baseline["blocks"], candidate["blocks"])
        return [
            math.log(statistics.median_low(theirs) / statistics.median_low(ours)) for ours, theirs in pairs
        ]
    return [math.log(process_median(candidate) / process_median(baseline))]


def estimate(rounds: Sequence[Sequence[Process]]) -> Estimate:
    """The candidate over the baseline: Tukey's biweight of all pairs, with its error from a jackknife
    over the processes, so that more runs never pass for more processes.
    """
    groups = [log_ratios(*pair) for pair in rounds]
    medians = [statistics.median(group) for group in groups]
    if len(groups) < 3 or min(map(len, groups)) < MIN_PAIRS:
        return mean_of(medians)
    centre = statistics.median(log for group in groups for log in group)
    between = _between_processes(groups, medians)
    scaled = [_with_reach(group, centre, between) for group in groups]
    for _ in range(10):
        pulls, squares, slopes, weights = zip(*(_biweight(group, centre) for group in scaled))
        centre += sum(pulls) / sum(weights)
    if sum(slopes) <= max(*slopes, 0):
        return mean_of(medians)  # one process alone would decide
    shifts = [pull / (sum(slopes) - slope) for pull, slope in zip(pulls, slopes)]
    jackknife = math.sqrt((len(groups) - 1) * statistics.pvariance(shifts))
    # A few processes can agree by luck, so the error is at least what the pairs' own scatter implies.
    error = max(jackknife, math.sqrt(sum(squares)) / sum(slopes))
    return Estimate(centre, error, len(groups) - 1)


def scatter(rounds: Sequence[Sequence[Process]]) -> float:
    """The usual standard deviation of one pair of blocks' ratio, as a fraction."""
    groups = [log_ratios(*pair) for pair in rounds]
    return math.sqrt(statistics.median(_variance(group, statistics.median(group)) for group in groups))


def _variance(logs: Sequence[float], centre: float) -> float:
    """By the median deviation. A coarse clock can make that zero."""
    return max(MAD_TO_SD * statistics.median(abs(log - centre) for log in logs), 1e-4) ** 2


def _between_processes(groups: Sequence[Sequence[float]], medians: Sequence[float]) -> float:
    """The variance among processes that their pairs' scatter does not explain (DerSimonian and Laird)."""
    weights = [len(group) / (math.pi / 2 * _variance(group, at)) for group, at in zip(groups, medians)]
    usual = statistics.median_low(weights)
    weights = [min(weight, usual) for weight in weights]  # or the two that look quietest would decide
    mean = sum(weight * at for weight, at in zip(weights, medians)) / sum(weights)
    excess = sum(weight * (at - mean) ** 2 for weight, at in zip(weights, medians)) - (len(groups) - 1)
    return max(0, excess / (sum(weights) - sum(weight**2 for weight in weights) / sum(weights)))


def _with_reach(logs: Sequence[float], centre: float, between: float) -> list[tuple[float, float]]:
    """Each pair with the reach of its stretch. Load comes in bursts, so a quiet stretch says far more.

    What a process's pairs have in common does not average out, so it counts once for each of them.
    """
    count = max(1, round(len(logs) / STRETCH))
    scaled = []
    for index in range(count):
        stretch = logs[index * len(logs) // count : (index + 1) * len(logs) // count]
        own = _variance(stretch, statistics.median(stretch)) + len(logs) * between
        reach = REACH * math.sqrt(max(own, _variance(stretch, centre)))
        scaled += [(log, reach) for log in stretch]
    return scaled


def _biweight(pairs: Sequence[tuple[float, float]], centre: float) -> tuple[float, float, float, float]:
    """Sums over these pairs: their pull on the centre, its square, its slope, and their weight."""
    pulls = squares = slopes = weights = 0.0
    for log, reach in pairs:
        near = 1 - ((log - centre) / reach) ** 2
        if near > 0:
            weight = (near / reach) ** 2
            pulls += weight * (log - centre)
            squares += (weight * (log - centre)) ** 2
            slopes += near * (5 * near - 4) / reach**2
            weights += weight
    return pulls, squares, slopes, weights


def error_share(processes: int, last: bool) -> float:
    """The part of the error rate that a look after this many processes spends. Zero means: do not look.

    The last look takes all that is left. The parts add up to one, so the intervals of all looks hold
    together, and it does not matter at which of them a comparison stops (alpha spending).
    """
    left, look, share = 1.0, MIN_PROCESSES, FIRST_LOOK_SHARE
    while look < processes:
        left, look, share = left * (1 - share), math.ceil(look * LOOK_GROWTH), LOOK_SHARE
    return left if last else left * share * (look == processes)


def is_clear(rounds: Sequence[Sequence[Process]], threshold: float, alpha: float, share: float) -> bool:
    """Whether the verdict is in at this look. A slowdown must be clear at the one-sided level ``alpha`` too.

    A change that may well be smaller than the threshold is measured on.
    """
    found = estimate(rounds)
    low, high = found.interval(share=share)
    least, most = found.interval()
    within = low >= 1 - threshold and high <= 1 + threshold
    slower = low > 1 and least > 1 + threshold and found.p_slower(share) <= alpha
    return within or slower or (high < 1 and most < 1 - threshold)
