"""Converting with onnx2tf, and checking the result."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from airflow_edge_provider.agent.batches import Batches, Feed, write_batches
from airflow_edge_provider.records import Accuracy, Message
from airflow_edge_provider.records.details import TfliteBuilt
from airflow_edge_provider.steps.quantize.messages import name_worst
from airflow_edge_provider.steps.tflite.conversion import Conversion
from airflow_edge_provider.steps.tflite.converter import Converter
from airflow_edge_provider.steps.tflite.int8 import Int8
from airflow_edge_provider.steps.tflite.options import TfliteOptions

log = logging.getLogger(__name__)


def convert(
    conversion: Conversion, converter: Converter, options: TfliteOptions, key: str
) -> tuple[Path, Accuracy, TfliteBuilt, list[Message | str]]:
    """The file that passed the gate, with what its record says."""
    folder, source = converter.folder, conversion.onnx_file
    names = [[spec.name for spec in side] for side in (conversion.specs, conversion.source.output_specs)]

    def run(path: Path, batches: Iterable[Feed]) -> Iterator[Feed]:
        write_batches(folder / "samples.npz", batches)
        converter.call("convert:run", path, *names, folder / "samples.npz", folder / "outputs.npz")
        yield from Batches(folder / "outputs.npz")

    feed = conversion.checked_on.batches()[0]
    example = {name: feed[name] for name in names[0]}, conversion.validator.reference[0]
    int8 = Int8(conversion, converter, options, key) if conversion.calibration else None
    log.info("converting %s with onnx2tf", conversion.source.model)
    path = float32 = folder / "fp32.tflite"
    converted, for_cpu = int8.equalized if int8 else source, options.target == "cpu"
    transposed = converter.call("convert:to_float32", converted, *example, for_cpu, float32)
    details: TfliteBuilt = {"mapping": {"transposed_outputs": transposed}}
    warnings: list[Message | str] = []
    if int8:
        trial, searched, warnings = int8.search(float32, lambda path, _, batches: run(path, batches))
        path, accuracy = trial.path, trial.accuracy
        conversion.checks.append(trial.check)
        details.update(searched)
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
