"""Converting with onnx2tf. INT8 is tuned and searched for by the code of the quantize step."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnx import numpy_helper

from airflow_edge_provider.agent.batches import Batches, Feed, write_batches
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.build import Quantizer
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.graph import biased_layers, checksum, layers
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Accuracy, Code
from airflow_edge_provider.records.details import TfliteBuilt
from airflow_edge_provider.steps.quantize.messages import OUT_OF_TIME, name_worst
from airflow_edge_provider.steps.quantize.search import Search, suitable_kinds
from airflow_edge_provider.steps.quantize.trials import Backend, RunModel, Trial
from airflow_edge_provider.steps.tflite.conversion import Conversion
from airflow_edge_provider.steps.tflite.converter import Converter

log = logging.getLogger(__name__)

_LIMITATIONS = {
    "convolutions": "only convolutions, the operators between them and dense layers are int8",
    "dynamic": "only weights are int8, and activations are scaled at run time; an NPU may refuse that",
}


def convert(
    conversion: Conversion, converter: Converter, time_budget_s: float
) -> tuple[Path, Accuracy, TfliteBuilt, list[str]]:
    """The file that passed the gate, with what its record says."""
    folder, source = converter.folder, conversion.onnx_file
    names = [[spec.name for spec in side] for side in (conversion.specs, conversion.source.output_specs)]

    def run(path: Path, batches: Iterable[Feed]) -> Iterator[Feed]:
        write_batches(folder / "samples.npz", batches)
        converter.call("convert:run", path, *names, folder / "samples.npz", folder / "outputs.npz")
        yield from Batches(folder / "outputs.npz")

    feed = conversion.checked_on.batches()[0]
    example = {name: feed[name] for name in names[0]}, conversion.validator.reference[0]
    int8 = _Int8(conversion, converter) if conversion.calibration else None
    log.info("converting %s with onnx2tf", conversion.source.model)
    path = float32 = folder / "fp32.tflite"
    transposed = converter.call("convert:to_float32", int8.equalized if int8 else source, *example, float32)
    details: TfliteBuilt = {"mapping": {"transposed_outputs": transposed}}
    warnings = []
    if int8:
        trial, search = int8.search(float32, lambda path, _, batches: run(path, batches), time_budget_s)
        path, accuracy, recipe = trial.path, trial.accuracy, trial.recipe
        conversion.checks.append(trial.check)
        details.update(search.details(trial))
        details["recipe"], details["int8_layers"] = recipe.kind, trial.int8_layers
        details["float_layers"] = list(recipe.float_layers)
        if limitation := _LIMITATIONS.get(recipe.kind):
            mixed = f", but for {len(recipe.float_layers)} in float" if recipe.float_layers else ""
            warnings.append(f"full int8 did not pass, so {limitation}{mixed}")
        warnings += [OUT_OF_TIME] if search.out_of_time else []
    else:
        if conversion.options.precision == "fp16":
            path = folder / "fp16.tflite"
            converter.call("convert:to_float16", float32, path)
        accuracy = conversion.check(partial(run, path))
    if not conversion.fails(accuracy):
        return path, accuracy, details, warnings

    if path == float32 or not conversion.check(partial(run, float32)).passed:
        remedy = "the float32 conversion itself is wrong: export with another opset, or use ONNX Runtime"
    else:
        wider = "fp16, or better calibration data" if int8 else "fp32"
        remedy = f"use {wider}; or lower the limits if this loss is acceptable"
        if details.get("out_of_time"):
            remedy = f"the search ran out of time: raise time_budget_s; or {remedy}"
    worst = f". {name_worst(details)}" if details.get("worst_layers") else ""
    raise conversion.rejection(accuracy, remedy, worst)


class _Int8:
    """The ONNX model is converted once, after cross-layer equalization. Every candidate is made from that."""

    def __init__(self, conversion: Conversion, converter: Converter) -> None:
        assert conversion.calibration
        self._conversion, self._converter = conversion, converter
        self._calibration = conversion.calibration
        self._batches = self._calibration.batches()
        self._quantizer = Quantizer(conversion.onnx_file, self._batches, converter.folder)
        self._layers = layers(self._quantizer.model, "convolutions")
        self._quantizer.tune({node.input[0] for node in biased_layers(self._layers)})
        self.equalized = converter.folder / "equalized.onnx"
        self.equalized.write_bytes(self._quantizer.model.SerializeToString())

    def search(self, float32: Path, run: RunModel, time_budget_s: float) -> tuple[Trial, Search]:
        converter = self._converter
        calibration, tuned = converter.folder / "calibration.npz", converter.folder / "tuned.npz"
        log.info("calibrating on %d batches", len(self._batches))
        write_batches(calibration, self._batches)
        converter.call("int8:prepare", float32)
        ranges = converter.call("int8:calibrate", float32, calibration)
        operators = converter.call("int8:tune", float32, self._describe_layers(), ranges, tuned)

        def build(recipe: Recipe, path: Path) -> int:
            in_float = [position for name in recipe.float_layers for position in operators.get(name, [])]
            return converter.call("int8:quantize", float32, tuned, ranges, recipe.kind, in_float, path)

        deadline = time.monotonic() + time_budget_s
        search = Search(
            self._quantizer, self._conversion.validator, Backend(build, run), self._calibration, deadline
        )
        trial = self._first_that_passes(search) or search.closest()
        if trial is None:
            raise InputError(f"no int8 recipe works on this model: {search.errors[-1][1]}", "use fp16")
        return trial, search

    def _first_that_passes(self, search: Search) -> Trial | None:
        """In the order that suits an NPU, which wants every operator in INT8. Speed here says nothing."""
        start = Recipe("full", reduce_range=False)
        for kind in ("full", "convolutions"):
            static = search.attempt(replace(start, kind=kind))
            if static and (static.accuracy.passed or Code.NOTHING_COMPARED in static.accuracy.codes):
                return static
        convolutional = suitable_kinds(self._quantizer)[0] == "static"
        mixed = search.keep_in_float(static) if static and convolutional else None
        if mixed and 2 * len(mixed.recipe.float_layers) <= len(self._layers):
            return mixed
        dynamic = search.attempt(replace(start, kind="dynamic"))
        if dynamic and dynamic.accuracy.passed:
            return dynamic
        return search.keep_in_float(static) if static and not convolutional else mixed

    def _describe_layers(self) -> dict[str, dict[str, object]]:
        quantizer = self._quantizer
        stored = {tensor.name: tensor for tensor in quantizer.model.graph.initializer}
        observed = {node.name: quantizer.observed[node.input[0]] for node in biased_layers(self._layers)}
        means = {name: seen.means for name, seen in observed.items() if seen.batches and seen.finite}
        return {
            node.name: {
                "checksum": checksum(numpy_helper.to_array(stored[node.input[1]])),
                "means": means.get(node.name),
                "covariance": quantizer.tune().get(node.name),
            }
            for node in self._layers
        }
