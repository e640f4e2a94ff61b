"""What every way to a TFLite file shares: fixed inputs, the data, the check, the cache and the record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_edge_provider import __version__
from airflow_edge_provider.accuracy.gate import GATE_VERSION, AccuracyOptions
from airflow_edge_provider.data.axes import Hints, hints_for
from airflow_edge_provider.data.load import describe_data, load_dataset
from airflow_edge_provider.data.options import Use
from airflow_edge_provider.data.shapes import usual_shapes
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import InputError, RejectedError, agent_errors
from airflow_edge_provider.records import Accuracy, Artifact, Blob, Message, TensorSpec
from airflow_edge_provider.records.details import TfliteBuilt
from airflow_edge_provider.runtimes import catalog
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.steps.artifacts import add_artifact, cached_artifact, remember_artifact, resolve
from airflow_edge_provider.steps.held_out import (
    GATE_FOR_RANDOM_DATA,
    few_samples,
    keep_apart,
    within_build_limit,
)
from airflow_edge_provider.steps.tflite.options import ConversionOptions

if TYPE_CHECKING:
    from airflow_edge_provider.accuracy.compare import GateResult
    from airflow_edge_provider.data.dataset import Dataset
    from airflow_edge_provider.steps.quantize.trials import Run, Validator

RANDOM_SAMPLES = 4


@dataclass
class Conversion:
    work: Workspace
    options: ConversionOptions
    source: Artifact
    hints: Hints
    specs: list[TensorSpec]  # the inputs, with every size fixed, which delegates need
    checked_on: Dataset
    calibration: Dataset | None  # for int8
    held_out: list[int]
    verified: bool
    warnings: list[Message | str]  # about the data
    checks: list[GateResult] = field(default_factory=list)  # from which a rejection shows the damage

    @classmethod
    def prepare(
        cls, work: Workspace, options: ConversionOptions, source: Artifact | None = None
    ) -> Conversion:
        """The same options and data give the same result. ``source`` replaces the options' model."""
        source = source or resolve(work, options.model, ["onnx"])
        if options.precision == "int8" and not options.calibration:
            raise InputError("int8 needs calibration data", "give calibration: a hundred or so real samples")
        hints = hints_for(source, options.batch_axes)
        specs, checked_on = _fixed_inputs(work, options, source, hints)
        calibration = None
        held_out: list[int] = []
        verified = not checked_on.synthetic
        warnings: list[Message | str] = [*checked_on.warnings]
        if options.precision == "int8" and options.calibration:
            calibration = load_dataset(
                work, options.calibration, specs, options=options, use="calibration", hints=hints
            )
            warnings += calibration.warnings
            split = keep_apart(calibration, checked_on if options.validation else None)
            calibration, checked_on, verified = split.calibration, split.validation, split.verified
            held_out = split.held_out or []
            warnings += split.warnings
        checked_on, sampled = within_build_limit(checked_on, source)
        warnings += sampled
        return cls(work, options, source, hints, specs, checked_on, calibration, held_out, verified, warnings)

    def key(self, tools: object) -> str:
        """``tools`` is all else that shapes the file, such as the converter's versions."""
        return cache_key(
            "tflite",
            __version__,
            self.source.sha256,
            self.options.precision,
            [spec.to_dict() for spec in self.specs],
            self.calibration and self.calibration.sha256,
            self.checked_on.sha256,
            self.options.model_dump(mode="json", include=set(AccuracyOptions.model_fields)),
            tools,
            self.hints.axes,
            GATE_VERSION,
        )

    def cached(self, key: str) -> Artifact | None:
        """The key does not cover the user's code, so a result that depends on it is never cached."""
        if self.options.runs_user_code:
            return None
        return cached_artifact(self.work, key, self.source, build=self.options.build())

    @cached_property
    def onnx_file(self) -> Path:
        from airflow_edge_provider.onnx_graph.graph import load_graph

        path = self.work.path(self.source.files["model"])
        load_graph(path)  # refuses an .ort file, which only ONNX Runtime reads
        return path

    @cached_property
    def validator(self) -> Validator:
        from airflow_edge_provider.steps.quantize.trials import Validator

        gate, data = self.options, self.checked_on
        if data.synthetic:
            gate = gate.model_copy(update=GATE_FOR_RANDOM_DATA)
        with agent_errors():
            return Validator(self.onnx_file, data, gate, self.work.folder(), verified=self.verified)

    def check(self, run: Run) -> Accuracy:
        """``run`` gives the converted file's outputs for batches of inputs."""
        self.checks.append(self.validator.check(run))
        return self.checks[-1].accuracy

    @staticmethod
    def fails(accuracy: Accuracy) -> bool:
        """Random data that gives nothing to compare is no reason to refuse a file."""
        return not accuracy.passed and (accuracy.verified or accuracy.differs)

    def rejection(self, accuracy: Accuracy, remedy: str, more: str = "") -> RejectedError:
        from airflow_edge_provider.records.damage import as_files

        damage = next((check.damage() for check in self.checks if check.accuracy is accuracy), None)
        what, reasons = f"{self.source.model} as {self.options.precision} TFLite", "; ".join(accuracy.reasons)
        return RejectedError(f"{what} fails the accuracy gate: {reasons}{more}", remedy, as_files(damage))

    def record(
        self,
        key: str,
        path: Path,
        accuracy: Accuracy,
        *,
        details: TfliteBuilt,
        files: Mapping[str, Blob],
        warnings: Sequence[Message | str] = (),
    ) -> Artifact:
        facts = load_runtime("litert").read_model(path)
        wanted = {spec.name: spec.dtype for spec in (*self.specs, *self.source.output_specs)}
        in_file = (*facts.input_specs, *facts.output_specs)
        dtypes = {spec.name: spec.dtype for spec in in_file if spec.dtype != wanted[spec.name]}
        details = details | {"mapping": {**details.get("mapping", {}), "dtypes": dtypes}}
        details["data"] = describe_data(calibration=self.calibration, validation=self.checked_on)
        if self.held_out:
            details["held_out"] = self.held_out
        few = few_samples(accuracy) if self.calibration else []
        artifact = add_artifact(
            self.work,
            self.work.add_file(path, catalog.formats()["tflite"].file_name),
            facts,
            model=self.source.model,
            format="tflite",
            precision=self.options.precision,
            parents=[self.source.id],
            input_specs=self.specs,
            output_specs=[
                spec.model_copy(update={"dtype": wanted[spec.name]}) for spec in facts.output_specs
            ],
            accuracy=accuracy,
            build=self.options.build(),
            details=details | {"batch_axes": self.hints.axes},
            files=files,
            warnings=list(dict.fromkeys([*warnings, *self.warnings, *accuracy.coded_warnings, *few])),
        )
        if self.options.runs_user_code or details.get("out_of_time"):
            return artifact
        return remember_artifact(self.work, key, artifact)


def _fixed_inputs(
    work: Workspace, options: ConversionOptions, source: Artifact, hints: Hints
) -> tuple[list[TensorSpec], Dataset]:
    """The inputs with every size fixed; and the data for the check, cut to fit."""
    from airflow_edge_provider.data.synthetic import random_dataset

    for spec in (*source.input_specs, *source.output_specs):
        if spec.dtype in ("string", "sequence", "map"):
            raise InputError(
                f"{spec.name!r} of {source.model} is a {spec.dtype}, which cannot be converted to TFLite",
                "export the model with numeric tensors only",
            )
    data = options.validation or options.calibration
    use: Use = "validation" if options.validation else "calibration"
    free = source.input_specs
    sample = (
        load_dataset(
            work,
            data,
            free,
            options=options,
            use=use,
            shapes=options.shapes,
            hints=hints,
            any_size=lambda: True,
        )
        if data
        else random_dataset(free, shapes=options.shapes, hints=hints)
    )
    shapes = {name: list(array.shape) for name, array in sample.example().items()}
    if sample.samples and len(sample.blocks) > 1:  # each photo has its own size, and the first is arbitrary
        shapes |= usual_shapes(free, hints.image_size)
    specs = [spec.model_copy(update={"shape": shapes[spec.name]}) for spec in free]
    if data:
        return specs, load_dataset(
            work, data, specs, options=options, use=use, hints=hints, any_size=lambda: True
        )
    return specs, random_dataset(specs, hints=hints, samples=RANDOM_SAMPLES)
