"""The limits that a fleet file sets on a cell's figures."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, create_model

from airflow_edge_provider.records import Cell, Finding, Profile, words
from airflow_edge_provider.records.figures import FIGURES
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.timing import latency

_LIMITED = {figure.budget: figure for figure in FIGURES.values() if figure.budget}
_UNTIMED_UNITS = ("bytes", "score", "share", "cosine")
_LIMIT_TYPES: dict[str, Any] = {
    "score": float,
    "share": Annotated[float, Field(ge=0, le=1)],
    "cosine": Annotated[float, Field(ge=-1, le=1)],
    "frames": NonNegativeInt,
}

if TYPE_CHECKING:
    _Limits = BaseModel
else:
    _Limits = create_model(
        "_Limits",
        __config__=ConfigDict(extra="forbid", frozen=True, defer_build=True),
        **{
            key: (_LIMIT_TYPES.get(figure.unit, PositiveFloat) | None, None)
            for key, figure in _LIMITED.items()
        },
    )


class Budget(_Limits):
    """It has a field for each figure that can be limited."""

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    @property
    def needs_timing(self) -> bool:
        """Whether it limits more than the file's size and accuracy."""
        return any(_LIMITED[name].unit not in _UNTIMED_UNITS for name in self.limits)

    def profile_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options of a profile, raised to what it takes to judge these limits."""
        options, limits = dict(given), self.limits
        for key, runs in (("p90_ms", latency.RUNS_FOR_P90), ("p99_ms", latency.RUNS_FOR_P99)):
            if key in limits:
                options["min_runs"] = max(runs, int(options.get("min_runs") or 0))
        return options | ({"energy": True} if "energy_mj" in limits else {})


def over_budget(cell: Cell, budget: Budget, profile: Profile | None = None) -> Iterator[Finding]:
    for name, limit in budget.limits.items():
        figure, allowed = _LIMITED[name], f"budget of {words.limit(limit)}"
        if (value := figure.of(cell, profile)) is None:
            why = f": {figure.needs}" if figure.needs else ""
            yield finding("budget", f"{name} has a {allowed}, but was not measured{why}", name)
            continue
        value, is_ceiling = (
            value / 1e6 if figure.unit == "bytes" else value,
            figure.lower_is_better(cell.metric),
        )
        if value > limit if is_ceiling else value < limit:
            side = "over" if is_ceiling else "under"
            yield finding("budget", f"{name} is {words.beside(value, limit)}, {side} its {allowed}", name)


def of_sustained(profile: Profile, budget: Budget) -> list[Finding]:
    """A budget for missed deadlines takes the place of their warning."""
    found = profile.sustained.findings if profile.sustained else []
    return [
        item for item in found if item.kind != "missed_deadlines" or "deadline_misses" not in budget.limits
    ]
