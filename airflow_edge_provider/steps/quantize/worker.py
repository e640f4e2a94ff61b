"""Quantizing in the worker's own process: one recipe, or the search."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.task import WorkError
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.jobs import Problem
from airflow_edge_provider.records import Accuracy
from airflow_edge_provider.steps.quantize.data import QuantizeData
from airflow_edge_provider.steps.quantize.search import Search, suitable_kinds
from airflow_edge_provider.steps.quantize.trials import Bench, Trial

if TYPE_CHECKING:
    from airflow_edge_provider.steps.quantize.step import QuantizeStep

_OTHER_SETTINGS = {"calibration_method": "mse", "reduce_range": False}


@contextmanager
def _on_worker() -> Iterator[None]:
    with worker_lock():
        try:
            yield
        except WorkError as error:
            raise Problem.model_validate(error.problem).error("the worker") from error


def build(
    step: QuantizeStep, source: Path, data: QuantizeData, scratch: Path, custom_ops: Sequence[Path]
) -> tuple[Trial, dict[str, Any]]:
    """The best candidate, which may have failed the gate, and what the record says of the search."""
    with _on_worker():
        started = time.monotonic()
        searching = step.recipe == "auto" and data.verified  # on random data there is nothing to search for
        settings = {name: value for name, value in _OTHER_SETTINGS.items() if getattr(step, name) is None}
        recipe = step.first_recipe()
        quantizer = Quantizer(source, data.calibration.batches(), scratch, custom_ops)
        if step.recipe == "auto":
            recipe = replace(recipe, kind=suitable_kinds(quantizer)[0])
        quantizer.chosen(recipe)  # refuse before the slow part
        bench = Bench(source, data.validation, step, data.verified, scratch, custom_ops)
        if not searching:
            trial = bench.attempt(quantizer, recipe)
            return trial, {"tried": [trial.summary()]}
        probe = (data.validation if data.calibration.synthetic else data.calibration).batches()
        search = Search(quantizer, bench, probe, settings, started + step.time_budget_s)
        trial = search.run(recipe)
        return trial, {
            "tried": search.tried(),
            "worst_layers": search.worst_layers(trial.recipe.kind),
            "worker_speedup": trial.speedup,
            "search_s": round(time.monotonic() - started, 2),
            "out_of_time": search.out_of_time,
        }


def check(
    step: QuantizeStep,
    source: Path,
    model: Path,
    kind: str,
    data: QuantizeData,
    scratch: Path,
    custom_ops: Sequence[Path],
) -> Accuracy:
    with _on_worker():
        return Bench(source, data.validation, step, data.verified, scratch, custom_ops).check(model, kind)
