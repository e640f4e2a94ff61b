"""The timing loop, inside one fresh worker process that holds one model.

The driver's ``prepare(subject)`` imports the runtime and reads the inputs; its result goes to
``open_session(subject, prepared)``, which loads the model and returns a function that runs it once.
Only the second counts as load time. Where that function returns ``PhaseTimes``, they are kept too.
"""

from __future__ import annotations

import gc
import math
import os
import resource
import statistics
import sys
import time
from bisect import bisect_right
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Sequence

from ..protocol import PhaseTimes, Process, Subject, SustainedRun, Window
from ..task import driver, run_error
from .state import proc_kilobytes

WARM_UP_RUNS = 3
WARM_UP_S = 0.1
BUSY_WARM_UP_S = 0.02  # for a CPU that the processes before this one have brought to its full clock
# A process times for about this many runs, within these bounds in seconds.
TARGET_RUNS = 340
BRIEF_RUNS = 34  # where they confirm the usual latency; three processes still give p90
MIN_S, MAX_S = 0.3, 2.0
MIN_RUNS, MAX_RUNS = 10, 20_000
_WINDOW_SAMPLES = 2000  # more would show in the memory that is being watched

_prepared: list[object] = []
_run: Callable[[], Any]
_process: Process
_run_s: float


def prepare(subject: Subject) -> None:
    """Nothing here is timed, so two processes may do it at once."""
    if not subject.get("custom_ops"):  # only they could use the threads that numpy starts, and lets spin
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _prepared.append(driver(subject["runtime"]).prepare(subject))


def load(subject: Subject, warm_up_s: float = WARM_UP_S) -> float:
    """Load the model and warm it up, by count and by time. Returns about how many seconds one run takes."""
    global _run, _process, _run_s
    if not _prepared:
        prepare(subject)
    module, prepared = driver(subject["runtime"]), _prepared.pop()
    bare_mb, earlier_peak_mb = _status_mb("VmRSS"), _peak_memory_mb()
    with suppress(OSError):  # resets the peak, which reading the inputs may have set
        Path("/proc/self/clear_refs").write_text("5")
    started = time.perf_counter()
    _run = module.open_session(subject, prepared)
    load_ms = (time.perf_counter() - started) * 1e3
    gc.disable()
    started = time.perf_counter()
    try:
        phased = isinstance(_run(), PhaseTimes)
    except Exception as error:  # the runtimes' exceptions share no narrower base class
        raise run_error(error) from error
    first_ms = (time.perf_counter() - started) * 1e3
    _process = {"blocks": [], "load_ms": load_ms, "first_ms": first_ms, "peak_memory_mb": earlier_peak_mb}
    if phased:
        _process["phases"] = {}
    until = time.perf_counter() + warm_up_s
    samples = _time(_run, subject.get("warm_up_runs", WARM_UP_RUNS))
    while time.perf_counter() < until:
        samples += _time(_run, 1)
    if bare_mb is not None:
        _process["model_memory_mb"] = max(_peak_memory_mb() - bare_mb, 0)
    _run_s = max(statistics.median(samples) / 1e3, 1e-7)
    return _run_s


def _time(run: Callable[[], object], runs: int) -> list[float]:
    clock, samples = time.perf_counter_ns, [0] * runs
    for index in range(runs):
        started = clock()
        run()
        samples[index] = clock() - started
    return [sample / 1e6 for sample in samples]


def block(runs: int) -> None:
    if "phases" not in _process:
        _process["blocks"].append(_time(_run, runs))
        return
    times: list[PhaseTimes] = []
    _process["blocks"].append(_time(lambda: times.append(_run()), runs))
    for name in times[0]:
        _process["phases"].setdefault(name, []).append([phases[name] for phases in times])


def result() -> Process:
    _process["peak_memory_mb"] = max(_process["peak_memory_mb"] or 0, _peak_memory_mb())
    return _process


def alone(subject: Subject, runs: int | None, least: int, usual_ms: Sequence[float] | None) -> Process:
    """Exactly ``runs``; or else as many as suit the model, and at least ``least``.

    Fewer are enough where their median lies in the range ``usual_ms``.
    """
    run_s = load(subject)

    def count(wanted: int) -> int:
        seconds = min(max(wanted * run_s, MIN_S), MAX_S)
        return runs or max(least, min(round(seconds / run_s), MAX_RUNS))

    block(first := count(BRIEF_RUNS if usual_ms else TARGET_RUNS))
    is_usual = usual_ms and usual_ms[0] <= statistics.median(_process["blocks"][0]) <= usual_ms[1]
    if not is_usual and (rest := count(TARGET_RUNS) - first):
        block(rest)
    return result()


def sustain(duration_s: float, rate_hz: float | None, window_s: float) -> SustainedRun:
    """Run flat out, or one frame after another as each falls due.

    Late frames queue up, so a stall costs all the frames that waited behind it, and not just one.
    """
    gc.enable()  # or garbage would pass for a leak
    period_s = 1 / rate_hz if rate_hz else 0
    frames = max(1, round(duration_s * rate_hz)) if rate_hz else math.inf
    stride = max(1, int(window_s / max(_run_s, period_s) / _WINDOW_SAMPLES))
    windows: list[Window] = []
    ends_s: list[float] = []
    misses: Counter[int] = Counter()  # by the window in which the frame fell due, whenever it ran
    done, worst_s, now = 0, 0.0, 0.0
    start = time.perf_counter()
    while done < frames and now < duration_s:
        until = min((now // window_s + 1) * window_s, duration_s)
        samples: list[float] = []
        first = done
        while done < frames and now < until:
            due_s = done * period_s
            if due_s > now:
                time.sleep(max(due_s - (time.perf_counter() - start), 0))
            began = time.perf_counter()
            _run()
            ended = time.perf_counter()
            now = ended - start
            if (done - first) % stride == 0:
                samples.append((ended - began) * 1e3)
            if rate_hz and now - due_s > period_s:
                misses[bisect_right(ends_s, due_s)] += 1
            worst_s = max(worst_s, now - due_s)
            done += 1
        window: Window = {"end_s": now, "runs": done - first, "median_ms": statistics.median(samples)}
        window["memory_mb"] = _status_mb("VmRSS")
        windows.append(window)
        ends_s.append(now)
    if not rate_hz:
        return {"windows": windows}
    waiting = done  # the first frame that never ran, and is in no window yet
    for index, window in enumerate(windows):
        due = max(waiting, int(min(frames, math.ceil(window["end_s"] * rate_hz))))
        window["deadline_misses"], waiting = misses[index] + due - waiting, due
    return {
        "windows": windows,
        "frames": int(frames),
        "deadline_misses": sum(window["deadline_misses"] for window in windows),
        "worst_response_ms": worst_s * 1e3,
    }


def _status_mb(key: str) -> float | None:
    kilobytes = proc_kilobytes("/proc/self/status", key)
    return None if kilobytes is None else kilobytes / 1024


def _peak_memory_mb() -> float:
    # On Linux ru_maxrss starts at the parent's peak, so VmHWM comes first.
    unit = 1 << 20 if sys.platform == "darwin" else 1024
    return _status_mb("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
