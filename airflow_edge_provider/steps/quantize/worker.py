"""Quantizing in the worker's own process: one recipe, or the search."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import layers
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import ACCELERATED, Recipe
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.run import run_model
from airflow_edge_provider.records.details import Quantized
from airflow_edge_provider.steps.held_out import Split
from airflow_edge_provider.steps.quantize.checkpoint import Checkpoint
from airflow_edge_provider.steps.quantize.options import QuantizeOptions
from airflow_edge_provider.steps.quantize.search import Search, suitable_kinds
from airflow_edge_provider.steps.quantize.trials import Backend, Trial, Validator


def build(
    step: QuantizeOptions,
    source: Path,
    data: Split,
    scratch: Path,
    custom_ops: Sequence[Path],
    checkpoint: Checkpoint,
) -> tuple[Trial, Quantized]:
    """The best candidate, which may have failed the gate, and what the record says of the search."""
    started = time.monotonic()
    recipe = step.first_recipe()
    quantizer = Quantizer(source, data.calibration.batches(), scratch, custom_ops, recipe.kind)
    any_kind = step.recipe == "auto" and step.target == "cpu" and recipe.activations == "int8"
    if any_kind:
        recipe = replace(recipe, kind=suitable_kinds(quantizer)[0])
    quantizer.chosen(recipe)  # refuse before the slow part
    validator = Validator(source, data.validation, step, scratch, custom_ops, verified=data.verified)
    backend = Backend(quantizer.build, partial(run_model, custom_ops=custom_ops))
    if not (step.searches and data.verified):  # on random data there is nothing to search for
        trial = validator.attempt(backend, recipe)
        return trial, {"tried": [trial.summary()]}

    if recipe.kind not in ACCELERATED:
        backend = backend._replace(speedup=validator.speedup)
    probe = data.validation if data.calibration.synthetic else data.calibration
    search = Search(quantizer, validator, backend, probe, started + step.time_budget_s, checkpoint)
    if recipe.kind in ACCELERATED:
        best = search.for_accelerator(_accelerator_recipes(step))
    elif any_kind:
        best = search.fastest(recipe, _other_settings(step, quantizer))
    else:
        best = search.smallest(recipe)
    if any_kind and not best and not step.activations and layers(quantizer.model, "static"):
        wide = step.model_copy(update={"activations": "int16", "reduce_range": recipe.reduce_range})
        best = search.smallest(wide.first_recipe())
    if not (best := best or search.closest()):
        raise search.errors[0][1]
    details: Quantized = {
        "worker_speedup": best.outcome.speedup,
        "search_s": round(time.monotonic() - started, 2),
    }
    details.update(search.details(best))
    return best, details


def _accelerator_recipes(step: QuantizeOptions) -> list[Recipe]:
    """An NPU has 16-bit activations, which cost it less than converting to float around a layer."""
    recipes = [step.first_recipe()]
    if step.target == "qnn" and not step.activations:
        recipes.append(step.model_copy(update={"activations": "int16"}).first_recipe())
    return recipes


def _other_settings(step: QuantizeOptions, quantizer: Quantizer) -> dict[str, object]:
    """Second choices for the options that the user left open, in the order to try them.

    8-bit weights are not among them: the file may go to any device, and they overflow on some.
    """
    settings = {"tune_dense": True, "calibration_method": "mse"}
    if not (step.calibration and "dynamic" in suitable_kinds(quantizer)):
        del settings["tune_dense"]
    return {name: value for name, value in settings.items() if getattr(step, name) is None}
