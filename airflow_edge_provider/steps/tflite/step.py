"""ONNX to TFLite on the worker. No file is kept before it has run in LiteRT and passed the gate."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from airflow_edge_provider import __version__
from airflow_edge_provider.analysis.gate import (
    GATE_VERSION,
    NOTHING_COMPARED,
    AccuracyOptions,
    describe_accuracy,
)
from airflow_edge_provider.data.axes import Hints, hints_for
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.step import DeviceView, Step
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import InputError, JobError, RejectedError
from airflow_edge_provider.records import Accuracy, Artifact, Details, TensorSpec
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.steps.artifacts import add_artifact, cached_artifact, remember_artifact, resolve
from airflow_edge_provider.steps.datasets import load_dataset
from airflow_edge_provider.steps.held_out import hold_out, quarter
from airflow_edge_provider.steps.tflite.converter import REQUIREMENTS, Converter
from airflow_edge_provider.steps.tflite.options import TfliteOptions

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset

log = logging.getLogger(__name__)

RANDOM_SAMPLES = 4
# In the order in which they are tried, with the limitation that a warning then names.
INT8_RECIPES = {
    "full": None,
    "convolutions": "only convolutions and dense layers are int8",
    "dynamic": "only weights are int8, and activations are scaled at run time; an NPU may refuse that",
}


class TfliteStep(TfliteOptions, Step):
    """Convert an ONNX model to TFLite, and check it in LiteRT against ONNX Runtime."""

    uses_device: ClassVar[bool] = False

    def plan(self, work: Workspace, device: DeviceView) -> Artifact:
        from airflow_edge_provider.onnx_graph.graph import load_graph

        source = resolve(work, self.model, ["onnx"])
        if self.precision == "int8" and not self.calibration:
            raise InputError("int8 needs calibration data", "give calibration: a hundred or so real samples")
        hints = hints_for(source, self.batch_axes)
        specs, checked_on = self._fixed_inputs(work, source, hints)
        calibration = None
        held_out: list[int] = []
        if self.precision == "int8" and self.calibration:
            calibration = load_dataset(work, self.calibration, specs, hints=hints)
            if not self.validation and (chosen := quarter(len(calibration))):
                calibration, checked_on, held_out = hold_out(calibration, chosen)

        # The default environment is pinned, so a cached result needs no environment at all.
        folder = work.folder()
        tools = ["onnx2tf", "ai-edge-litert", *(["ai-edge-quantizer"] if calibration else [])]
        key = cache_key(
            "tflite",
            __version__,
            source.sha256,
            self.precision,
            [spec.to_dict() for spec in specs],
            calibration and calibration.sha256,
            checked_on.sha256,
            self.model_dump(include=set(AccuracyOptions.model_fields)),
            Converter(self.python, folder).versions(*tools) if self.python else REQUIREMENTS,
            hints.axes,
            GATE_VERSION,
        )
        # The key does not cover a metric's code, so a result with a metric is never cached.
        if not self.metric and (cached := cached_artifact(work, key, source, build=self.build())):
            return cached
        onnx_file = work.path(source.files["model"])
        load_graph(onnx_file)  # refuses an .ort file, which only ONNX Runtime reads
        converter = Converter(self.python, folder)
        versions = converter.versions(*tools)
        with worker_lock():
            path, accuracy, details = self._convert(
                converter, folder, onnx_file, source, specs, checked_on, calibration
            )
        if held_out:
            details["held_out"] = held_out
        facts = load_runtime("litert").read_model(path)
        wanted = {spec.name: spec.dtype for spec in (*specs, *source.output_specs)}
        in_file = (*facts.input_specs, *facts.output_specs)
        details["mapping"]["dtypes"] = {
            spec.name: spec.dtype for spec in in_file if spec.dtype != wanted[spec.name]
        }
        warnings = []
        if limit := INT8_RECIPES.get(details.get("recipe", "")):
            warnings.append(f"full int8 did not pass, so {limit}")
        if self.precision == "int8" and not (self.validation or held_out):
            warnings.append("accuracy was checked on the calibration data; give validation for a fair figure")
        warnings += checked_on.warnings + (calibration.warnings if calibration else []) + accuracy.warnings
        artifact = add_artifact(
            work,
            work.add_file(path, catalog.formats()["tflite"].file_name),
            facts,
            model=source.model,
            format="tflite",
            precision=self.precision,
            parents=[source.id],
            input_specs=specs,
            output_specs=[
                spec.model_copy(update={"dtype": wanted[spec.name]}) for spec in facts.output_specs
            ],
            accuracy=accuracy,
            build=self.build(),
            details=details | {"tools": versions, "batch_axes": hints.axes},
            files={"log": work.add_file(converter.log, "converter.log")},
            warnings=list(dict.fromkeys(warnings)),
        )
        return artifact if self.metric else remember_artifact(work, key, artifact)

    def _fixed_inputs(
        self, work: Workspace, source: Artifact, hints: Hints
    ) -> tuple[list[TensorSpec], Dataset]:
        """The inputs with every size fixed, which delegates need; and the data for the check, cut to fit."""
        from airflow_edge_provider.data.dataset import random_dataset

        for spec in (*source.input_specs, *source.output_specs):
            if spec.dtype in ("string", "sequence", "map"):
                raise InputError(
                    f"{spec.name!r} of {source.model} is a {spec.dtype}, which onnx2tf cannot convert",
                    "export the model with numeric tensors only",
                )
        data = self.validation or self.calibration
        free = source.input_specs
        sample = (
            load_dataset(work, data, free, shapes=self.shapes, hints=hints)
            if data
            else random_dataset(free, shapes=self.shapes, hints=hints)
        )
        example = sample.example()
        specs = [spec.model_copy(update={"shape": list(example[spec.name].shape)}) for spec in free]
        if data:
            return specs, load_dataset(work, data, specs, hints=hints)
        return specs, random_dataset(specs, hints=hints, samples=RANDOM_SAMPLES)

    def _convert(
        self,
        converter: Converter,
        folder: Path,
        onnx_file: Path,
        source: Artifact,
        specs: list[TensorSpec],
        data: Dataset,
        calibration: Dataset | None,
    ) -> tuple[Path, Accuracy, Details]:
        from airflow_edge_provider.agent.batches import Batches, write_batches
        from airflow_edge_provider.analysis.accuracy import compare_outputs
        from airflow_edge_provider.runtimes.onnxruntime.session import run_batches

        samples, expected, got = (folder / f"{name}.npz" for name in ("samples", "expected", "got"))
        write_batches(samples, data.batches())
        write_batches(expected, run_batches(onnx_file, Batches(samples)))
        # On noise the top class is a coin toss, but a wrong conversion still shows in the values.
        gate = self.model_copy(update={"min_agreement": 0, "metric": None}) if data.synthetic else self

        def check(path: Path) -> Accuracy:
            names = [[spec.name for spec in side] for side in (specs, source.output_specs)]
            converter.call("run", path, *names, samples, got)
            reference, candidate = (data.trim(Batches(file)) for file in (expected, got))
            accuracy = compare_outputs(
                reference, candidate, gate, labels=data.labels, verified=not data.synthetic
            )
            log.info("%s in LiteRT: %s", path.stem, describe_accuracy(accuracy))
            return accuracy

        log.info("converting %s with onnx2tf", source.model)
        path = float32 = folder / "fp32.tflite"
        shapes = {spec.name: spec.shape for spec in specs}
        transposed = converter.call("to_float32", onnx_file, shapes, samples, expected, float32)
        details: Details = {"mapping": {"transposed_outputs": transposed}}
        if calibration:
            write_batches(folder / "calibration.npz", calibration.batches())
            path, accuracy, details["recipe"] = _quantize(
                converter, float32, folder / "calibration.npz", check
            )
        else:
            if self.precision == "fp16":
                path = folder / "fp16.tflite"
                converter.call("to_float16", float32, path)
            accuracy = check(path)
        if not accuracy.passed and (accuracy.verified or accuracy.reasons != [NOTHING_COMPARED]):
            if path == float32 or not check(float32).passed:
                remedy = (
                    "the float32 conversion itself is wrong: export with another opset, or use ONNX Runtime"
                )
            else:
                wider = "fp16, or better calibration data" if calibration else "fp32"
                remedy = f"use {wider}; or lower the limits if this loss is acceptable"
            reasons = "; ".join(accuracy.reasons)
            raise RejectedError(
                f"{source.model} as {self.precision} TFLite fails the accuracy gate: {reasons}", remedy
            )
        return path, accuracy, details


def _quantize(
    converter: Converter, float32: Path, calibration: Path, check: Callable[[Path], Accuracy]
) -> tuple[Path, Accuracy, str]:
    """The first recipe that passes the gate; or else the last that ran."""
    built, errors = None, []
    for recipe in INT8_RECIPES:
        path = float32.with_name(f"int8-{recipe}.tflite")
        try:
            converter.call("to_int8", float32, calibration, recipe, path)
            built = path, check(path), recipe
        except (InputError, JobError) as error:
            log.warning("the int8 recipe %s does not work on this model: %s", recipe, error.cause)
            errors.append(error)
        if built and built[1].passed:
            break
    if built is None:
        raise InputError(f"no int8 recipe works on this model: {errors[-1].cause}", "use fp16")
    return built
