"""Figures as people read them, the same in the terminal, the log and the pages."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from airflow_edge_provider.records import (
    Generation,
    LayerChange,
    Reused,
    Shapes,
    Sustained,
    Sweep,
    TailContrast,
    TensorSpec,
)

_KIND_LABELS = {"budget": "over budget", "off_accelerator": "off the accelerator"}
_METRICS = {
    "map": "mAP",
    "pose_map": "pose mAP",
    "mask_map": "mask mAP",
    "rotated_map": "rotated mAP",
    "miou": "mIoU",
    "r2": "R²",
    "ndcg": "nDCG@10",
    "entity_f1": "entity F1",
    "perplexity": "perplexity",
    "wer": "word error rate",
}


def label_of(kind: str) -> str:
    """A kind of finding, or a cell's outcome."""
    return _KIND_LABELS.get(kind, kind.replace("_", " "))


def metric(name: str | None, otherwise: str = "score") -> str:
    """What to call a score."""
    return _METRICS.get(name or "", otherwise)


def limit(value: float) -> str:
    """A limit as the user wrote it, never rounded."""
    return repr(float(value)).removesuffix(".0")


def beside(value: float, other: float, digits: int = 4) -> str:
    """The value, with as many more digits as it takes to show which side of the other it is on."""
    side = (value > other, value < other)
    for shown in range(digits, 17):
        rounded = float(f"{value:.{shown}g}")
        if (rounded > other, rounded < other) == side:
            return limit(rounded)
    return limit(value)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def ms(value: float | None) -> str | None:
    if value is None:
        return None
    return f"{value:.0f} ms" if abs(value) >= 100 else f"{value:.3g} ms"


def utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def generation(rates: Generation | None) -> str | None:
    if rates is None:
        return None
    return f"{rates.decode_tokens_per_s:.1f} tokens/s, the first after {ms(rates.time_to_first_token_ms)}"


def throughput(samples_per_s: float | None) -> str | None:
    if samples_per_s is None:
        return None
    return f"{samples_per_s:,.0f} samples/s" if samples_per_s >= 100 else f"{samples_per_s:.3g} samples/s"


def real_time(factor: float | None) -> str | None:
    return None if factor is None else f"real-time factor {factor:.3g}"


def shapes(sizes: Shapes) -> str:
    """Inputs of one shape share it: ``ids, mask 1x128``."""
    names: dict[str, list[str]] = {}
    for name, shape in sizes.items():
        names.setdefault("x".join(map(str, shape)) or "scalar", []).append(name)
    return "; ".join(f"{', '.join(group)} {shape}" for shape, group in names.items())


def run_settings(sizes: Shapes | None, threads: int | None) -> str | None:
    """What a latency means little without."""
    return ", ".join(filter(None, [shapes(sizes or {}), count(threads, "thread") if threads else ""])) or None


def megabytes(size_bytes: int | None) -> str | None:
    if size_bytes is None:
        return None
    return f"{size_bytes / 1e6:.1f} MB" if size_bytes >= 1_000_000 else f"{size_bytes / 1e3:.1f} kB"


def change(ratio: float | None, ci95: tuple[float, float] | None = None) -> str | None:
    if ratio is None:
        return None
    interval = f" ({ci95[0] - 1:+.1%} to {ci95[1] - 1:+.1%})" if ci95 and ci95[0] != ci95[1] else ""
    return f"{ratio - 1:+.1%}{interval}"


def layer_change(layer: LayerChange) -> str:
    state = "new " if layer.baseline_ms is None else "removed " if layer.candidate_ms is None else ""
    kind = f" ({layer.op_type})" if layer.op_type and layer.op_type not in layer.name else ""
    return f"{state}{layer.name}{kind} {'+' if layer.change_ms > 0 else ''}{ms(layer.change_ms)}"


def tail(slow: TailContrast) -> str:
    return (
        f"{slow.candidate_share:.1%} of its runs take over {slow.factor:g} times the usual, "
        f"against {slow.baseline_share:.1%} of the baseline's"
    )


def deadlines(run: Sustained) -> str | None:
    if run.rate_hz is None:
        return None
    return (
        f"{run.deadline_misses:,} of {run.frames:,} frames at {run.rate_hz:g} Hz missed their deadline; "
        f"the slowest was done {ms(run.worst_response_ms)} after it was due"
    )


def energy(mj: float | None) -> str | None:
    if mj is None:
        return None
    return f"{mj:,.0f} mJ" if mj >= 100 else f"{mj:.3g} mJ"


def memory(mb: float | None) -> str | None:
    return None if mb is None else f"{mb:.0f} MB"


def setting(key: str, value: object) -> str:
    if key == "shapes" and isinstance(value, dict):
        return shapes(value)
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)


def differences(was: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """Of the values that both sides know."""
    return [
        f"{key} {setting(key, was[key])} -> {setting(key, now[key])}"
        for key in was
        if was[key] is not None and now.get(key) is not None and was[key] != now[key]
    ]


def point(sweep: Sweep, index: int) -> str:
    settings = sweep.points[index].settings
    return ", ".join(f"{key} {setting(key, settings[key])}" for key in sweep.varied)


def point_numbers(indexes: Sequence[int]) -> str:
    """Tables count a sweep's points from 1."""
    return ", ".join(f"#{index + 1}" for index in indexes)


def best_points(sweep: Sweep) -> dict[str, str]:
    def named(index: int, ties: Sequence[int]) -> str:
        doubt = f"; it cannot be told apart from {point_numbers(ties)}" if ties else ""
        return f"#{index + 1}, {point(sweep, index)}{doubt}"

    best = {"fastest": named(sweep.fastest, sweep.points[sweep.fastest].latency_ties)}
    if (index := sweep.highest_throughput) is not None:
        best["highest throughput"] = named(index, sweep.points[index].throughput_ties)
    if any(point.latency_ties or point.throughput_ties for point in sweep.points):
        best["ties"] = (
            "one process gives no interval; raise processes"
            if sweep.processes == 1
            else f"their gap is under the threshold, or within the noise of {sweep.processes} processes; "
            "to narrow the intervals, raise processes or use a quieter device"
        )
    return best


def specs(tensors: Sequence[TensorSpec]) -> str:
    def shape(spec: TensorSpec) -> str:
        sizes = [None] if spec.shape is None else spec.shape
        return ", ".join("?" if size is None else str(size) for size in sizes)

    return "; ".join(f"{spec.name}: {spec.dtype}[{shape(spec)}]" for spec in tensors)


def short_commit(commit: str) -> str:
    """A full hash as git abbreviates it. Any other version stays whole."""
    return re.sub(r"^([0-9a-f]{10})[0-9a-f]{30,}", r"\1", commit)


def reused(earlier: Reused) -> str:
    day = earlier.computed_at.date()
    return (
        f"the outputs of {day} ({earlier.invocation_id}), since {earlier.samples_run} samples repeated them"
    )
