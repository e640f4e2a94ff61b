"""The limits that a fleet file sets on a cell's figures."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat

from airflow_edge_provider.accuracy.gate import (
    agreement_of,
    lower_is_better,
)
from airflow_edge_provider.records import (
    Cell,
    Finding,
    Profile,
    words,
)
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.timing import latency

_SINGLE_RUNS = "it needs the time of each run, which this device's tool does not give"
_BUDGET_NEEDS = {
    "p90_ms": _SINGLE_RUNS,
    "p99_ms": _SINGLE_RUNS,
    "energy_mj": "it needs a sensor that the login may read: RAPL, hwmon, tegrastats or nvidia-smi",
    "deadline_misses": "it needs duration_s and rate_hz",
}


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
