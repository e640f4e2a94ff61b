"""What a search has measured. Given the same inputs and more time, another one need not measure it again."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.records import Accuracy


class Outcome(BaseModel):
    int8_layers: int
    accuracy: Accuracy
    speedup: float | None = None


class Checkpoint(BaseModel):
    """Both tables are by a hash of the recipe."""

    outcomes: dict[str, Outcome] = {}
    rankings: dict[str, list[float]] = {}

    def trial(self, recipe: Recipe) -> Outcome | None:
        return self.outcomes.get(_key(recipe))

    def add_trial(self, recipe: Recipe, outcome: Outcome) -> None:
        self.outcomes[_key(recipe)] = outcome

    def noise(self, recipe: Recipe) -> list[float]:
        """Of the sources of error that were measured so far, in their order. Append the others to it."""
        return self.rankings.setdefault(_key(recipe), [])


@contextmanager
def kept_checkpoint(work: Workspace, key: str | None) -> Iterator[Checkpoint]:
    """``key`` covers all that shapes the build but its time budget. Without one, nothing is kept."""
    name = key and cache_key("checkpoint", key)
    checkpoint = Checkpoint.model_validate((name and work.recall(name)) or {})
    yield checkpoint
    if name and checkpoint.outcomes:
        work.remember(name, json.loads(checkpoint.model_dump_json()))


def _key(recipe: Recipe) -> str:
    return cache_key("recipe", recipe.to_dict())
