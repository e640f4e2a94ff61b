"""Whether a candidate has more slow runs than its baseline, from their paired runs.

The agent needs it to know when to stop; ``timing`` judges with the same function.
"""

from __future__ import annotations

import math
import statistics
from typing import Literal, NamedTuple, Sequence

from ..protocol import Process
from . import pairing

FACTORS = (1.25, 2.0)  # a run is slow from this multiple of the usual
ALPHA = 0.01  # stricter than the median's, since a suspect tail is looked at again after every process
_DOUBT = 0.03  # up to this chance, a tail is reported as inconclusive
_SUSPECT = 0.3  # and up to this one, it is worth another process
_LEAST_MS = 0.02  # over the usual; an interrupt takes about this long
_LEAST_SHARE = 0.01  # of all runs, which is what moves p99
_LEAST_RISE = 0.1  # of the baseline's share
_LEAST_PROCESSES = 3
_WANTED_RUNS = 200  # among fewer, stalls on one run in 25 may not come up often enough to look suspect


class Tail(NamedTuple):
    factor: float
    baseline_share: float
    candidate_share: float
    p_slower: float  # 1 where the difference is too small to matter
    verdict: Literal["slower", "inconclusive"] | None


class _Counted(NamedTuple):
    """One pair of processes, in shares of their runs."""

    baseline: float
    candidate: float
    excess: float
    variance: float  # of the excess


def judge(rounds: Sequence[Sequence[Process]], alpha: float) -> Tail | None:
    """None without enough processes, or without single runs."""
    if len(rounds) < _LEAST_PROCESSES or not all(process["blocks"] for pair in rounds for process in pair):
        return None
    found = [_at(factor, rounds, min(alpha, ALPHA)) for factor in FACTORS]
    return min(found, key=lambda tail: tail.p_slower)


def is_suspect(rounds: Sequence[Sequence[Process]], alpha: float) -> bool:
    found = judge(rounds, alpha)
    return found is not None and found.verdict != "slower" and found.p_slower <= _SUSPECT


def lacks_runs(rounds: Sequence[Sequence[Process]], budget_spent: float) -> bool:
    """Whether there are too few to meet a stall, and the rest of the budget would bring enough."""
    runs = sum(len(block) for _, candidate in rounds for block in candidate["blocks"])
    return budget_spent < runs / _WANTED_RUNS < 1


def _at(factor: float, rounds: Sequence[Sequence[Process]], alpha: float) -> Tail:
    counted = [_count(factor, *pair) for pair in rounds]
    before, after, excess, within = map(statistics.fmean, zip(*counted))
    # As for the median, the process is the unit, and a few that agree by luck do not shrink the error.
    variance = max(statistics.variance(pair.excess for pair in counted), within, 1e-12)
    t = excess / math.sqrt(variance / len(rounds))
    p_slower = min(1, len(FACTORS) * (1 - pairing.t_cdf(t, len(rounds) - 1)))
    if excess < max(_LEAST_SHARE, _LEAST_RISE * before):
        return Tail(factor, before, after, 1, None)
    verdict: Literal["slower", "inconclusive"] = "slower" if p_slower <= alpha else "inconclusive"
    return Tail(factor, before, after, p_slower, verdict if p_slower <= _DOUBT else None)


def _count(factor: float, baseline: Process, candidate: Process) -> _Counted:
    # A model that is slower throughout has a longer usual run, which is also interrupted more often.
    # One that is faster is held to the baseline's limit, so that it is not blamed for the same delays.
    ratio = max(1, math.exp(statistics.median(pairing.log_ratios(baseline, candidate))))
    usual_ms = pairing.process_median(baseline)
    limit_ms = max(usual_ms * factor, usual_ms + _LEAST_MS)

    def shares(process: Process, over_ms: float) -> list[float]:
        runs = sum(map(len, process["blocks"]))
        return [sum(ms > over_ms for ms in block) / runs for block in process["blocks"]]

    before, after = shares(baseline, limit_ms), shares(candidate, limit_ms * ratio)
    if len(before) > 1:  # neighbouring blocks met the same load, which then cancels
        variance = sum((now - was) ** 2 for was, now in zip(before, after))
    else:
        variance = sum(before) / len(baseline["blocks"][0]) + sum(after) / len(candidate["blocks"][0])
    return _Counted(sum(before), sum(after), sum(after) - ratio * sum(before), variance)
