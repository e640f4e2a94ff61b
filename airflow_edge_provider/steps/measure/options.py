"""The options of the steps that time a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from airflow_edge_provider.engine.step import Data, Source
from airflow_edge_provider.runtimes.base import RunOptions
from airflow_edge_provider.validation import validated


class Variation(RunOptions):
    """What may differ between the sides of a comparison, or the points of a sweep."""

    python: Source | None = Field(None, min_length=1, description="An interpreter's path on the device.")


class TimingOptions(RunOptions):
    inputs: Data | None = Field(
        None, description="Data whose first sample is timed. Default: seeded random values."
    )
    runs: PositiveInt | None = Field(
        None,
        description="Timed runs in each process. Default: about 340, within 0.3 to 2 s, and at least 10.",
    )
    min_runs: PositiveInt | None = Field(
        None, description="The fewest timed runs in all: p90 needs 100, and p99 1,000."
    )
    processes: PositiveInt | None = Field(
        None, description="Fresh processes. Default: 3; with a baseline, until the verdict is clear."
    )
    threshold: float = Field(0.02, gt=0, lt=1, description="The smallest change that counts, as a fraction.")
    settle_s: NonNegativeFloat = Field(30, description="The longest wait for a hot or busy device.")
    energy: bool = Field(
        True, description="Also measure energy, in a separate pass, where there is a sensor."
    )

    def varied(self, changes: Mapping[str, Any]) -> Self:
        """These options, with those of a ``Variation`` in their place. Its ``python`` is not among them."""
        variation = validated(Variation, changes)
        update = {name: getattr(variation, name) for name in changes if name != "python"}
        if update.get("target", self.target) != self.target:  # they were the other target's
            update.setdefault("target_options", {})
        return self.model_copy(update=update)


class MeasureOptions(TimingOptions):
    layers: bool = Field(True, description="Also time each layer, in a separate pass.")
    compare_budget_s: PositiveFloat | None = Field(
        None, description="When an unclear comparison gives up. Default: 45 s, or longer for a slow model."
    )
