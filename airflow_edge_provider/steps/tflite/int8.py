"""The INT8 recipes of a TFLite model, in the order to try them. The search is that of the quantize step."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_edge_provider.agent.batches import write_batches
from airflow_edge_provider.agent.drivers.litert.depthwise import MAX_DEPTHWISE_WEIGHTS
from airflow_edge_provider.agent.drivers.onnxruntime.quantize import weights
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import checksum, layers
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.wiring import attribute
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Message
from airflow_edge_provider.records.details import TfliteBuilt
from airflow_edge_provider.steps.held_out import few_samples
from airflow_edge_provider.steps.quantize.checkpoint import kept_checkpoint
from airflow_edge_provider.steps.quantize.costs import layer_work
from airflow_edge_provider.steps.quantize.messages import OUT_OF_TIME, narrow_pass, no_gain
from airflow_edge_provider.steps.quantize.search import Search
from airflow_edge_provider.steps.quantize.trials import Backend, RunModel, Trial
from airflow_edge_provider.steps.tflite.conversion import Conversion
from airflow_edge_provider.steps.tflite.converter import Converter
from airflow_edge_provider.steps.tflite.options import TfliteOptions

_FIRST = Recipe("full", reduce_range=False, calibration_method="percentile")
_OTHER_SETTINGS: dict[str, Any] = {"calibration_method": "mse"}
_LEAST_STATIC_WORK = 0.1  # the share of all multiplications from which convolutions are worth calibrating
_LIMITATIONS = {
    "convolutions": "only convolutions, the operators between them and dense layers are int8",
    "dynamic": "only weights are int8, and activations are scaled at run time; an NPU may refuse that",
}


class Int8:
    """The ONNX model is converted once, after cross-layer equalization. Every candidate is made from that."""

    def __init__(
        self, conversion: Conversion, converter: Converter, options: TfliteOptions, key: str
    ) -> None:
        """``key`` is the build's in the cache, under which a search that runs out of time is kept too."""
        assert conversion.calibration
        self._conversion, self._converter, self._options = conversion, converter, options
        self._calibration, self._key = conversion.calibration, key
        batches = self._calibration.batches()
        self._quantizer = Quantizer(conversion.onnx_file, batches, converter.folder, kind="mixed")
        self._quantizer.tune()
        self._layers = layers(self._quantizer.model, "convolutions")
        self._float_operators: dict[Path, list[str]] = {}
        self.equalized = converter.folder / "equalized.onnx"
        weights.save(self._quantizer.model, self.equalized)

    def search(self, float32: Path, run: RunModel) -> tuple[Trial, TfliteBuilt, list[Message | str]]:
        """The best candidate, which may have failed the gate, with its record's details and warnings."""
        converter, conversion, for_cpu = self._converter, self._conversion, self._options.target == "cpu"
        write_batches(calibration := converter.folder / "calibration.npz", self._calibration.batches())
        converter.call("int8:open_model", float32, self._describe_layers(), calibration)
        feed = {spec.name: conversion.checked_on.batches()[0][spec.name] for spec in conversion.specs}

        def build(recipe: Recipe, path: Path) -> int:
            built = converter.call("int8:quantize", float32, recipe.to_dict(), path)
            self._float_operators[path] = built["float_operators"]
            return built["int8_layers"]

        def speedup(path: Path) -> float:
            return converter.call("int8:speedup", float32, path, feed)

        backend = Backend(build, run, speedup if for_cpu else None)
        deadline = time.monotonic() + self._options.time_budget_s
        with kept_checkpoint(
            conversion.work, None if self._options.runs_user_code else self._key
        ) as checkpoint:
            search = Search(
                self._quantizer, conversion.validator, backend, self._calibration, deadline, checkpoint
            )
            found = self._for_cpu(search) if for_cpu else self._for_npu(search)
            if not (trial := found or search.closest()):
                raise InputError(f"no int8 recipe works on this model: {search.errors[-1][1]}", "use fp16")
            size = trial.path.stat().st_size / float32.stat().st_size
        details: TfliteBuilt = {
            "recipe": trial.recipe.kind,
            "int8_layers": trial.int8_layers,
            "float_layers": list(trial.recipe.float_layers),
            "worker_speedup": trial.outcome.speedup,
        }
        details.update(search.details(trial))
        warnings = no_gain("INT8", trial.outcome.speedup, size)
        warnings += [] if for_cpu else self._left_in_float(trial)
        warnings += [] if few_samples(trial.accuracy) else narrow_pass(trial.accuracy, self._options)
        return trial, details, warnings + ([OUT_OF_TIME] if search.out_of_time else [])

    def _for_cpu(self, search: Search) -> Trial | None:
        """From the fastest recipe to the one that can keep the most in float."""
        static, total = (
            sum(layer_work(self._quantizer.model, kind).values()) for kind in ("mixed", "static")
        )
        kinds = ["mixed"] if static > _LEAST_STATIC_WORK * total else []
        start = replace(_FIRST, float_layers=self._split_layers())
        for kind in (*kinds, "dynamic", "convolutions"):
            if trial := search.smallest(replace(start, kind=kind), _OTHER_SETTINGS):
                return trial
        return None

    def _split_layers(self) -> tuple[str, ...]:
        """The depthwise convolutions whose filters are so large that they run as a sum of float ones."""
        shapes = {tensor.name: tensor.dims for tensor in self._quantizer.model.graph.initializer}
        return tuple(
            node.name
            for node in self._layers
            if attribute(node, "group", 1) > 1 and shapes[node.input[1]][1] == 1
            if math.prod(shapes[node.input[1]][2:]) > MAX_DEPTHWISE_WEIGHTS
        )

    def _for_npu(self, search: Search) -> Trial | None:
        """An NPU wants every operator in INT8. Speed here says nothing."""
        recipes = [_FIRST, replace(_FIRST, **_OTHER_SETTINGS), replace(_FIRST, kind="convolutions")]
        return search.for_accelerator(recipes) or search.smallest(replace(_FIRST, kind="dynamic"))

    def _left_in_float(self, trial: Trial) -> list[str]:
        recipe, in_float = trial.recipe, self._float_operators[trial.path]
        if not in_float:
            return []
        if recipe.kind == "full":
            return [f"{', '.join(in_float)} cannot be made int8, so an NPU may leave that to the CPU"]
        mixed = f", but for {len(recipe.float_layers)} in float" if recipe.float_layers else ""
        return [f"full int8 did not pass, so {_LIMITATIONS[recipe.kind]}{mixed}"]

    def _describe_layers(self) -> dict[str, dict[str, object]]:
        stored = {tensor.name: tensor for tensor in self._quantizer.model.graph.initializer}
        return {
            node.name: {
                "checksum": checksum(weights.read(stored[node.input[1]])),
                "covariance": self._quantizer.tune().get(node.name),
            }
            for node in self._layers
        }
