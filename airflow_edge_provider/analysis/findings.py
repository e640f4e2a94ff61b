"""What changed in one cell, and whether the model or the device is the cause."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat

from airflow_edge_provider.analysis import latency, words
from airflow_edge_provider.analysis.gate import (
    NEAR_CHANCE,
    NOTHING_COMPARED,
    ROUNDING,
    AccuracyOptions,
    agreement_name,
    agreement_of,
    comparable_scores,
    fall,
    lower_is_better,
    on_real_data,
)
from airflow_edge_provider.records import Accuracy, Artifact, Cell, Contrast, Finding, Profile, Severity

Kind = Literal[
    "failed",
    "offline",
    "missing",
    "history_lost",
    "no_baseline",
    "not_compared",
    "removed",
    "nan_outputs",
    "rejected",
    "slower",
    "slower_tail",
    "less_accurate",
    "larger",
    "more_memory",
    "memory_growing",
    "off_accelerator",
    "budget",
    "throttling",
    "missed_deadlines",
    "answers_changed",
    "settings_changed",
    "runtime_changed",
    "device_changed",
    "inconclusive",
    "unverified",
    "faster",
    "note",
]
_NOT_ERRORS: dict[Kind, Severity] = {
    "throttling": "warning",
    "missed_deadlines": "warning",
    "answers_changed": "warning",
    "settings_changed": "warning",
    "runtime_changed": "warning",
    "device_changed": "warning",
    "inconclusive": "warning",
    "unverified": "warning",
    "no_baseline": "warning",
    "removed": "warning",
    "faster": "info",
    "note": "info",
}

GROWTH = 0.10  # of size or memory
_MEMORY_NOISE_MB = 5
_MIN_AGREEMENT_DROP = 0.02
_MEASURE_LONGER = "raise compare_budget_s, or processes if it is set"
_SINGLE_RUNS = "it needs the time of each run, which this device's tool does not give"
_BUDGET_NEEDS = {
    "p90_ms": _SINGLE_RUNS,
    "p99_ms": _SINGLE_RUNS,
    "energy_mj": "it needs a sensor that the login may read: RAPL, hwmon, tegrastats or nvidia-smi",
    "deadline_misses": "it needs duration_s and rate_hz",
}


def finding(kind: Kind, detail: str, about: str | None = None, *, error: bool = False) -> Finding:
    """``error`` makes one of a kind that usually only warns."""
    severity = "error" if error else _NOT_ERRORS.get(kind, "error")
    return Finding(kind=kind, severity=severity, detail=detail, about=about)


def adding(cell: Cell, found: Iterable[Finding]) -> Cell:
    return cell.model_copy(update={"findings": [*cell.findings, *found]})


class Budget(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    latency_ms: PositiveFloat | None = None
    memory_mb: PositiveFloat | None = None
    size_mb: PositiveFloat | None = None
    accuracy: float | None = Field(
        None, description="The lowest score, from labels or the metric; for perplexity, the highest."
    )
    agreement: float | None = Field(None, ge=0, le=1, description="The task's own, with its FP32 source.")
    top1_agreement: float | None = Field(None, ge=0, le=1)
    cosine: float | None = Field(None, ge=-1, le=1)
    p90_ms: PositiveFloat | None = None
    p99_ms: PositiveFloat | None = None
    load_ms: PositiveFloat | None = None
    model_memory_mb: PositiveFloat | None = None
    energy_mj: PositiveFloat | None = None
    deadline_misses: NonNegativeInt | None = None
    time_to_first_token_ms: PositiveFloat | None = None
    prefill_tokens_per_s: PositiveFloat | None = None
    decode_tokens_per_s: PositiveFloat | None = None

    def profile_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options of a profile, raised to what it takes to judge these limits."""
        options = dict(given)
        if runs := latency.RUNS_FOR_P99 if self.p99_ms else latency.RUNS_FOR_P90 if self.p90_ms else 0:
            options["min_runs"] = max(runs, int(given.get("min_runs") or 0))
        return options | ({"energy": True} if self.energy_mj else {})


def over_budget(cell: Cell, budget: Budget, profile: Profile | None = None) -> Iterator[Finding]:
    figures = {
        "latency_ms": cell.median_ms,
        "memory_mb": cell.peak_memory_mb,
        "size_mb": cell.size_bytes and cell.size_bytes / 1e6,
        "accuracy": cell.score,
        "agreement": agreement_of(cell),
        "top1_agreement": cell.top1_agreement,
        "cosine": cell.cosine,
    }
    if profile:
        figures |= {
            "p90_ms": profile.latency_ms.p90,
            "p99_ms": profile.latency_ms.p99,
            "load_ms": profile.load_ms,
            "model_memory_mb": profile.model_memory_mb,
            "energy_mj": profile.energy_mj,
            "deadline_misses": profile.sustained.deadline_misses if profile.sustained else None,
            **dict(profile.generation or {}),
        }
    for name, limit in budget.model_dump(exclude_none=True).items():
        value, is_ceiling = figures.get(name), name.endswith(("_ms", "_mb", "_mj", "_misses"))
        is_ceiling |= name == "accuracy" and lower_is_better(cell.metric)
        if value is None:
            why = f": {_BUDGET_NEEDS[name]}" if name in _BUDGET_NEEDS else ""
            yield finding(
                "budget", f"{name} has a budget of {words.limit(limit)}, but was not measured{why}", name
            )
        elif value > limit if is_ceiling else value < limit:
            side = "over" if is_ceiling else "under"
            shown = words.beside(value, limit)
            yield finding("budget", f"{name} is {shown}, {side} its budget of {words.limit(limit)}", name)


def of_sustained(profile: Profile, budget: Budget) -> list[Finding]:
    """A budget for missed deadlines takes the place of their warning."""
    found = profile.sustained.findings if profile.sustained else []
    return [item for item in found if item.kind != "missed_deadlines" or budget.deadline_misses is None]


def of_latency(contrast: Contrast) -> Iterator[Finding]:
    figure = words.change(contrast.ratio, contrast.ci95)
    if contrast.phases:
        phases = contrast.phases.items()
        parts = (f"{name} {phase.verdict}, {words.change(phase.ratio, phase.ci95)}" for name, phase in phases)
        figure = "; ".join([f"{figure} in all", *parts])
    layers = ", ".join(map(words.layer_change, contrast.layer_changes[:3]))
    if contrast.verdict == "inconclusive":
        yield finding("inconclusive", f"no verdict: {figure}; {_MEASURE_LONGER}")
    elif contrast.verdict != "same":
        detail = f"latency against the baseline is {figure}" + (f": {layers}" if layers else "")
        yield finding(contrast.verdict, detail)
    if contrast.tail and contrast.tail.verdict == "slower":
        yield finding("slower_tail", words.tail(contrast.tail))
    elif contrast.tail and contrast.tail.verdict:
        yield finding(
            "inconclusive", f"{words.tail(contrast.tail)}, which could be chance; {_MEASURE_LONGER}"
        )
    if (outputs := contrast.accuracy) and differs(outputs):
        detail = f"its outputs differ from the baseline's: {outputs.reasons[0]}"
        disagrees = (
            outputs.agreement is None or outputs.agreement < AccuracyOptions().min_agreement - ROUNDING
        )
        yield finding("answers_changed", detail, error=outputs.verified and disagrees)


def of_footprint(before: Artifact, after: Artifact, baseline: Profile, profile: Profile) -> Iterator[Finding]:
    if after.size_bytes > before.size_bytes * (1 + GROWTH):
        sizes = f"{words.megabytes(before.size_bytes)} to {words.megabytes(after.size_bytes)}"
        yield finding("larger", f"the file grew from {sizes}")
    was, now = baseline.peak_memory_mb, profile.peak_memory_mb
    if was and now and now - was > max(was * GROWTH, _MEMORY_NOISE_MB):
        yield finding("more_memory", f"peak memory grew from {was:.0f} MB to {now:.0f} MB")


def of_accuracy(before: Accuracy, after: Accuracy, max_drop: float) -> Iterator[Finding]:
    """Two models on the same data. Real accuracy decides where there is any, even if it fell to chance."""
    if not (on_real_data(before) and on_real_data(after)):
        return
    if scores := comparable_scores(before, after):
        if not fall(after.metric, *scores) <= max_drop + ROUNDING:  # NaN too
            moved, unit = ("rose", "token") if lower_is_better(after.metric) else ("fell", "sample")
            figures = f"{scores[0]:.4g} to {scores[1]:.4g} on {words.count(after.samples, unit)}"
            yield finding("less_accurate", f"{words.metric(after.metric, 'accuracy')} {moved} from {figures}")
        return
    was, now = agreement_of(before), agreement_of(after)
    if was is not None and now is not None:
        # Any retraining flips a few borderline samples, so the fall must be beyond chance.
        chance = 2 * math.sqrt((was * (1 - was) + now * (1 - now)) / max(after.samples, 1))
        if was - now > max(chance, _MIN_AGREEMENT_DROP):
            yield finding("less_accurate", f"agreement with its FP32 source fell from {was:.1%} to {now:.1%}")
            return
        # Of these tasks the values are used too, and not only the answers.
        if after.model_task not in ("embedding", "regression"):
            return
    if before.cosine and after.cosine is not None and 1 - after.cosine > max(2 * (1 - before.cosine), 0.002):
        figures = f"{before.cosine:.4f} to {after.cosine:.4f}"
        yield finding("less_accurate", f"cosine with its FP32 source fell from {figures}")


def differs(accuracy: Accuracy) -> bool:
    """A check also fails where it had nothing to compare, which is no difference."""
    return not accuracy.passed and NOTHING_COMPARED not in accuracy.reasons


def of_warnings(warnings: Iterable[str]) -> list[Finding]:
    """A record's warnings, without those that only repeat that it is unverified."""
    texts = (text for text in dict.fromkeys(warnings) if not text.startswith("unverified"))
    return [finding("unverified" if NEAR_CHANCE in text else "note", text) for text in texts]


def of_answers(
    against_baseline: Accuracy, min_agreement: float, max_drop: float, *, sure: bool
) -> Iterator[Finding]:
    """A model's outputs against its baseline's, where no labels say which is right.

    Retraining changes some answers, so a share of them between ``max_drop`` and what ``min_agreement`` allows
    only warns. Where the task is not ``sure``, or has no agreement, the values themselves must stay close.
    """
    agreement, samples = agreement_of(against_baseline), words.count(against_baseline.samples, "sample")
    too_low = agreement is not None and agreement < min_agreement - ROUNDING
    if agreement is not None and (too_low or 1 - agreement > max_drop + ROUNDING):
        detail = f"{1 - agreement:.1%} of its answers differ from the baseline's on {samples}"
        if (task := against_baseline.model_task) not in (None, "classification"):
            detail = f"against the baseline on {samples}: {agreement_name(task)} {agreement:.1%}"
        detail += f", more than min_agreement {words.limit(min_agreement)} allows" if too_low else ""
    elif differs(against_baseline):
        detail = f"its outputs differ from the baseline's on {samples} ({against_baseline.reasons[0]})"
    else:
        return
    error = too_low or ((agreement is None or not sure) and differs(against_baseline))
    yield finding(
        "answers_changed", f"{detail}; labels or a metric would tell which model is better", error=error
    )


def of_placement(before: Profile, after: Profile) -> Iterator[Finding]:
    """More layers away from the most specialised unit that the earlier profile used."""
    was, now = before.layers_by_compute_unit or {}, after.layers_by_compute_unit or {}
    units = sorted((unit for unit in was if was[unit] and unit != "CPU"), key=lambda unit: unit == "GPU")
    if not units or not now:
        return
    off_before, off_now = (sum(counts.values()) - counts.get(units[0], 0) for counts in (was, now))
    if off_now > off_before:
        moved = [name for name in after.cpu_fallback_layers if name not in before.cpu_fallback_layers]
        names = f": {', '.join(moved[:3])}" if moved else ""
        yield finding(
            "off_accelerator", f"layers off the {units[0]} rose from {off_before} to {off_now}{names}"
        )
