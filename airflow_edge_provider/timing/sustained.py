"""What a sustained run shows: throttling, memory that keeps growing, and missed deadlines."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, zip_longest

from airflow_edge_provider.agent import protocol
from airflow_edge_provider.agent.measure.state import HOT_C
from airflow_edge_provider.records import DeviceState, Finding, Sustained, Window, words
from airflow_edge_provider.records.findings import finding

_PARTS = 5
_FIRST_WINDOWS = 3  # the fewest whose median one disturbed window does not move
_SLOWDOWN = 1.10
_CLOCK_FALL = 0.95
_LEAST_GROWTH_MB = 2


def summarize(
    run: protocol.SustainedRun, duration_s: float, rate_hz: float | None, gpu: Iterable[DeviceState] = ()
) -> Sustained:
    """``gpu`` has the GPU's state in each window."""
    windows = [_window(raw, state or {}) for raw, state in zip_longest(run["windows"], gpu)]
    parts = [windows[n * len(windows) // _PARTS : (n + 1) * len(windows) // _PARTS] for n in range(_PARTS)]
    # A small board can throttle within a minute, so the first part may already be the slow one.
    stretches = [parts[0][:_FIRST_WINDOWS], *parts]
    latency_ms, memory_mb = _medians(stretches, "median_ms"), _medians(parts, "memory_mb")
    sustained = Sustained(
        duration_s=duration_s,
        rate_hz=rate_hz,
        windows=windows,
        slowdown=latency_ms[-1] / min(latency_ms[:2]) if latency_ms else None,
        frames=run.get("frames"),
        deadline_misses=run.get("deadline_misses"),
        worst_response_ms=run.get("worst_response_ms"),
        memory_growth_mb=memory_mb[-1] - memory_mb[1] if memory_mb else None,
    )
    found = [*_throttling(windows, stretches), *_growth(memory_mb[1:], duration_s), *_misses(sustained)]
    if not latency_ms:
        detail = f"{duration_s:g} s is too short to show a trend in this model; raise duration_s"
        found.append(finding("inconclusive", detail))
    return sustained.model_copy(update={"findings": found})


def _window(raw: protocol.Window, gpu: DeviceState) -> Window:
    state = raw.get("state", {})
    status = [f"thermal status {state['thermal_status']}"] if state.get("thermal_status") else []
    return Window.model_validate(
        {
            **raw,
            "temperature_c": state.get("temperature_c") or state.get("battery_temperature_c"),
            "frequency_mhz": state.get("frequency_mhz"),
            "gpu_temperature_c": gpu.get("gpu_temperature_c"),
            "gpu_clock_mhz": gpu.get("gpu_clock_mhz"),
            "throttling": state.get("throttling") or status,
        }
    )


def _medians(parts: Sequence[Sequence[Window]], name: str) -> list[float]:
    """One for each part; or none at all, where a part lacks the figure."""
    known = [[value for window in part if (value := getattr(window, name)) is not None] for part in parts]
    return list(map(statistics.median, known)) if all(known) else []


def _throttling(windows: Sequence[Window], stretches: Sequence[Sequence[Window]]) -> Iterator[Finding]:
    """The first two ``stretches`` are the early ones."""
    flags = sorted({flag for window in windows for flag in window.throttling})
    signs = [f"the device reported {', '.join(flags)}"] if flags else []
    for name, clock in (("frequency_mhz", "its clock"), ("gpu_clock_mhz", "its GPU's clock")):
        mhz = _medians(stretches, name)
        if mhz and (low := min(mhz[2:])) < (high := max(mhz[:2])) * _CLOCK_FALL:
            signs.append(f"{clock} fell from {high:.0f} to {low:.0f} MHz")
    hottest_c = max(max(window.temperature_c or 0, window.gpu_temperature_c or 0) for window in windows)
    if hottest_c >= HOT_C:
        signs.append(f"it reached {hottest_c:.0f} °C")
    if latency_ms := _medians(stretches, "median_ms"):
        # A slow stretch that passes counts only where a sensor shows a cause.
        early, late = min(latency_ms[:2]), max(latency_ms[2:]) if signs else latency_ms[-1]
        if late > early * _SLOWDOWN:
            rise = f"latency rose from {words.ms(early)} to {words.ms(late)} ({words.change(late / early)})"
            why = "; ".join(signs) or "no sensor shows why, so other load may be the cause"
            yield finding("throttling", f"{rise} over {windows[-1].end_s:.0f} s; {why}")
            return
    if flags:
        yield finding("throttling", "; ".join(signs))


def _growth(memory_mb: Sequence[float], duration_s: float) -> Iterator[Finding]:
    """It must rise all along: an arena that grows once is no leak."""
    rises = [after - before for before, after in pairwise(memory_mb)]
    if sum(rises) > _LEAST_GROWTH_MB and min(rises) > sum(rises) / 10:
        per_hour = statistics.fmean(rises) * _PARTS / duration_s * 3600
        span = f"from {memory_mb[0]:.0f} MB to {memory_mb[-1]:.0f} MB"
        yield finding("memory_growing", f"memory kept growing, {span}, or {per_hour:,.0f} MB an hour")


def _misses(run: Sustained) -> Iterator[Finding]:
    if run.deadline_misses:
        yield finding("missed_deadlines", str(words.deadlines(run)))
