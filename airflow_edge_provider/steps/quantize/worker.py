"""Quantizing in the worker's own process: one recipe, or the search."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.records import Details
from airflow_edge_provider.steps.quantize.data import QuantizeData
from airflow_edge_provider.steps.quantize.options import QuantizeOptions
from airflow_edge_provider.steps.quantize.search import Search, suitable_kinds
from airflow_edge_provider.steps.quantize.trials import Bench, Trial

_OTHER_SETTINGS = {"calibration_method": "mse", "reduce_range": False}


def build(
    step: QuantizeOptions, source: Path, data: QuantizeData, scratch: Path, custom_ops: Sequence[Path]
) -> tuple[Trial, Details]:
    """The best candidate, which may have failed the gate, and what the record says of the search."""
    started = time.monotonic()
    searching = step.recipe == "auto" and data.verified  # on random data there is nothing to search for
    settings = {name: value for name, value in _OTHER_SETTINGS.items() if getattr(step, name) is None}
    recipe = step.first_recipe()
    quantizer = Quantizer(source, data.calibration.batches(), scratch, custom_ops)
    if step.recipe == "auto":
        recipe = replace(recipe, kind=suitable_kinds(quantizer)[0])
    quantizer.chosen(recipe)  # refuse before the slow part
    bench = Bench(source, data, step, scratch, custom_ops)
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
