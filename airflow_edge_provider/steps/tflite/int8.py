"""The INT8 recipes of a TFLite model, in the order to try them. The search is that of the quantize step."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from onnx import numpy_helper

from airflow_edge_provider.agent.batches import write_batches
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import checksum, layers
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records.details import TfliteBuilt
from airflow_edge_provider.steps.quantize.messages import OUT_OF_TIME
from airflow_edge_provider.steps.quantize.search import Search, suitable_kinds
from airflow_edge_provider.steps.quantize.trials import Backend, RunModel, Trial
from airflow_edge_provider.steps.tflite.conversion import Conversion
from airflow_edge_provider.steps.tflite.converter import Converter
from airflow_edge_provider.steps.tflite.options import TfliteOptions

_FIRST = Recipe("full", reduce_range=False, calibration_method="percentile")
_LIMITATIONS = {
    "convolutions": "only convolutions, the operators between them and dense layers are int8",
    "dynamic": "only weights are int8, and activations are scaled at run time; an NPU may refuse that",
}


class Int8:
    """The ONNX model is converted once, after cross-layer equalization. Every candidate is made from that."""

    def __init__(self, conversion: Conversion, converter: Converter, options: TfliteOptions) -> None:
        assert conversion.calibration
        self._conversion, self._converter, self._options = conversion, converter, options
        self._calibration = conversion.calibration
        batches = self._calibration.batches()
        self._quantizer = Quantizer(conversion.onnx_file, batches, converter.folder, kind="mixed")
        self._quantizer.tune()
        self._layers = layers(self._quantizer.model, "convolutions")
        self._float_operators: dict[Path, list[str]] = {}
        self.equalized = converter.folder / "equalized.onnx"
        self.equalized.write_bytes(self._quantizer.model.SerializeToString())

    def search(self, float32: Path, run: RunModel) -> tuple[Trial, TfliteBuilt, list[str]]:
        """The best candidate, which may have failed the gate, with its record's details and warnings."""
        converter = self._converter
        write_batches(calibration := converter.folder / "calibration.npz", self._calibration.batches())
        costs = converter.call("int8:open_model", float32, self._describe_layers(), calibration)

        def build(recipe: Recipe, path: Path) -> int:
            built = converter.call("int8:quantize", float32, recipe.to_dict(), path)
            self._float_operators[path] = built["float_operators"]
            return built["int8_layers"]

        deadline = time.monotonic() + self._options.time_budget_s
        search = Search(
            self._quantizer, self._conversion.validator, Backend(build, run), self._calibration, deadline
        )
        found = self._for_npu(search) if self._options.target == "npu" else self._for_cpu(search, costs)
        if not (trial := found or search.closest()):
            raise InputError(f"no int8 recipe works on this model: {search.errors[-1][1]}", "use fp16")
        details: TfliteBuilt = {
            "recipe": trial.recipe.kind,
            "int8_layers": trial.int8_layers,
            "float_layers": list(trial.recipe.float_layers),
        }
        details.update(search.details(trial))
        return trial, details, self._warnings(trial) + ([OUT_OF_TIME] if search.out_of_time else [])

    def _for_cpu(self, search: Search, costs: dict[str, int]) -> Trial | None:
        others = tuple(node.name for node in self._layers if node.name not in costs)
        recipes = [replace(_FIRST, kind="mixed", float_layers=others), replace(_FIRST, kind="dynamic")]
        if suitable_kinds(self._quantizer)[0] == "dynamic":
            del recipes[0]
        for recipe in (*recipes, replace(_FIRST, kind="convolutions")):
            trial = search.attempt(recipe)
            if trial and recipe.kind != "dynamic":
                trial = search.keep_in_float(trial)
            if trial and trial.accuracy.passed:
                return trial
        return None

    def _for_npu(self, search: Search) -> Trial | None:
        """An NPU wants every operator in INT8. Speed here says nothing."""
        recipes = [_FIRST, replace(_FIRST, calibration_method="minmax"), replace(_FIRST, kind="convolutions")]
        if trial := search.for_accelerator(recipes):
            return trial
        trial = search.attempt(replace(_FIRST, kind="dynamic"))
        return trial if trial and trial.accuracy.passed else None

    def _warnings(self, trial: Trial) -> list[str]:
        recipe, in_float = trial.recipe, self._float_operators[trial.path]
        if self._options.target != "npu" or not in_float:
            return []
        if recipe.kind == "full":
            return [f"{', '.join(in_float)} cannot be made int8, so an NPU may leave that to the CPU"]
        mixed = f", but for {len(recipe.float_layers)} in float" if recipe.float_layers else ""
        return [f"full int8 did not pass, so {_LIMITATIONS[recipe.kind]}{mixed}"]

    def _describe_layers(self) -> dict[str, dict[str, object]]:
        stored = {tensor.name: tensor for tensor in self._quantizer.model.graph.initializer}
        return {
            node.name: {
                "checksum": checksum(numpy_helper.to_array(stored[node.input[1]])),
                "covariance": self._quantizer.tune().get(node.name),
            }
            for node in self._layers
        }
