"""The source framework against ONNX Runtime, on the worker and on the same input."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.agent.drivers.onnxruntime.driver import open_session, runnable
from airflow_edge_provider.agent.measure import state
from airflow_edge_provider.steps.export.exporters.exporter import time_block

log = logging.getLogger(__name__)

ROUNDS = 6
_BLOCK_S = 0.15
_SETTLE_S = 1.0
_PAUSE_S = 0.1  # an idle thread pool spins for a while, and would slow the other side


def compare_speed(
    time_source: Callable[[float], list[float]], model: Path, feed: Feed, custom_ops: Sequence[Path] = ()
) -> tuple[dict[str, float | list[float]], list[str]]:
    """The figures, and warnings. The two take turns in short blocks, so that a busy moment falls on both."""
    # Steady load does not cancel out: PyTorch's threads suffer from it far more than ONNX Runtime's.
    _, problems = state.settle(_SETTLE_S, log.debug)
    run = open_session({"model": str(model), "custom_ops": list(map(str, custom_ops))}, runnable(feed))
    sides = [time_source, lambda seconds: time_block(run, seconds)]
    medians: list[list[float]] = [[], []]
    for number in range(ROUNDS + 1):
        for side in (0, 1) if number % 2 else (1, 0):
            time.sleep(_PAUSE_S)
            medians[side].append(statistics.median(sides[side](_BLOCK_S)))
    source, runtime = (rounds[1:] for rounds in medians)  # the first round is the warm-up
    source_ms, runtime_ms = statistics.median(source), statistics.median(runtime)
    ratios = [slow / fast for slow, fast in zip(source, runtime, strict=True)]
    speed: dict[str, float | list[float]] = {
        "source_ms": source_ms,
        "source_fps": 1e3 / source_ms,
        "onnxruntime_ms": runtime_ms,
        "onnxruntime_fps": 1e3 / runtime_ms,
        "speedup": source_ms / runtime_ms,
        "speedup_range": [min(ratios), max(ratios)],
    }
    log.info(
        "Source %(source_fps).1f runs/s, ONNX Runtime %(onnxruntime_fps).1f runs/s: speed-up %(speedup).2f",
        speed,
    )
    return speed, [f"the speed comparison is unreliable: {problem}" for problem in problems]
