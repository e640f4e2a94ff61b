"""Build a TensorRT engine on a device, and check it against its ONNX model."""

from __future__ import annotations

import math
import shutil
from functools import partial
from typing import Annotated, Any

from airflow_edge_provider.accuracy.gate import GATE_VERSION, AccuracyOptions
from airflow_edge_provider.agent.drivers.tensorrt.driver import ENGINE, LAYER_INFO, LOG, BuildArgs
from airflow_edge_provider.data.axes import Hints, hints_for
from airflow_edge_provider.data.load import load_dataset
from airflow_edge_provider.data.shapes import usual_shapes
from airflow_edge_provider.engine.step import DeviceView, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace, cache_key
from airflow_edge_provider.errors import InputError, JobError
from airflow_edge_provider.jobs import Item, JobResult, Outcome
from airflow_edge_provider.records import (
    AS_WRITTEN,
    Accuracy,
    Artifact,
    Blob,
    Build,
    DataUsed,
    DeviceInfo,
    Message,
    ModelFacts,
    Shapes,
    TensorSpec,
    Value,
)
from airflow_edge_provider.records.details import TensorrtBuilt
from airflow_edge_provider.runtimes.base import load_runtime
from airflow_edge_provider.runtimes.tensorrt import commands, layers
from airflow_edge_provider.runtimes.tensorrt.installs import Install, Version, choose
from airflow_edge_provider.runtimes.tensorrt.runtime import PLUGIN_FOLDER
from airflow_edge_provider.runtimes.tensorrt.shapes import Ranges, ShapeRange, build_ranges, engine_specs
from airflow_edge_provider.steps.artifacts import (
    add_artifact,
    cached_artifact,
    remember_artifact,
    resolve,
    take_libraries,
)
from airflow_edge_provider.steps.builds import record_build
from airflow_edge_provider.steps.held_out import GATE_FOR_RANDOM_DATA
from airflow_edge_provider.steps.measure.check import AccuracyCheckStep
from airflow_edge_provider.steps.measure.invoke import rejection_of
from airflow_edge_provider.steps.measure.subjects import UNVERIFIED
from airflow_edge_provider.steps.tensorrt.check import MAX_CALIBRATION_SAMPLES, first_shapes, judge_random
from airflow_edge_provider.steps.tensorrt.options import TensorrtOptions
from airflow_edge_provider.steps.tensorrt.precision import Prepared, check_precision, graph_file, prepare
from airflow_edge_provider.urls import without_secrets

_TYPES = ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")


class _EngineFields(Value):
    """The fields of the engine's record that are known before it is built."""

    parents: list[str]
    device: DeviceInfo
    warnings: list[Message | str]
    build: Annotated[Build, AS_WRITTEN]
    files: dict[str, Blob]
    details: TensorrtBuilt


class _CheckData(Value):
    """What the engine is checked on. Random values have no hash."""

    sha256: str | None = None
    shapes: Shapes = {}  # of the first batch
    samples: list[int] = []  # where not all of them check
    warnings: list[str] = []


class _Build(Value):
    """What ``read`` needs to know of a planned build."""

    key: str
    checked_key: str | None  # of the engine with its accuracy
    source: Artifact
    reference: Artifact
    data: _CheckData
    facts: ModelFacts
    plugins: list[Blob]
    fields: _EngineFields


class _Notes(Value):
    build: _Build
    engine: str | None = None  # its record's id, in the second job, which checks it
    check: SavedNotes = {}


class TensorrtStep(TensorrtOptions, Step):
    """Build a TensorRT engine from an ONNX model, on the device that will run it."""

    @property
    def works_in_plan(self) -> bool:
        return self.precision == "int8" and self.calibration is not None

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Value:
        source = resolve(work, self.model, ["onnx"])
        check_precision(self, source)
        commands.check_extra(self.trtexec_args)
        stated = usual_shapes(source.input_specs, source.details.get("image_size"))
        wanted = self.shapes or {name: ShapeRange.model_validate(shape) for name, shape in stated.items()}
        ranges = build_ranges(source.input_specs, wanted)
        inputs, outputs = engine_specs(source.input_specs, source.output_specs, ranges)
        info = device.describe("tensorrt")
        load_runtime("tensorrt").installed(info)
        install = choose(info, self.tensorrt_version)
        _check_tensors(inputs, outputs, install.version)
        flags = commands.build_flags(
            install.version,
            precision=self.precision,
            ranges=ranges,
            workspace_mb=self.workspace_mb,
            dla_core=self.dla_core,
            gpu_fallback=self.gpu_fallback,
            extra=self.trtexec_args,
        )
        plugins = take_libraries(work, self.plugins, "plugins")
        hints = hints_for(source, self.batch_axes)
        # Unusable validation data is refused now, not after an hour's build.
        data = None
        usual = {name: span.opt for name, span in ranges.items()}  # for images, text and random values
        if self.validation:
            samples = load_dataset(
                work, self.validation, inputs, options=self, use="validation", shapes=usual, hints=hints
            )
            data = _CheckData(sha256=samples.sha256, shapes=first_shapes(samples, ranges, hints.axes))
        prepared = prepare(work, self, source, install.target)
        if not prepared.checkable:
            data = _CheckData(shapes=usual)
        elif data and prepared.unseen:
            shapes = first_shapes(samples.subset(prepared.unseen), ranges, hints.axes)
            data = _CheckData(sha256=data.sha256, shapes=shapes, samples=prepared.unseen)
        data = data or self._other_data(work, inputs, ranges, hints, source, prepared)
        given = [*([prepared.cache] if prepared.cache else []), *plugins]
        conversion = prepared.rewrites or prepared.converter
        key = cache_key(
            "tensorrt",
            1,
            [prepared.model.sha256, conversion, self.precision, *(blob.sha256 for blob in given)],
            flags,
            install.target.to_dict(),
        )
        # A Q/DQ model has the engine's scales, so it cannot show bad ones.
        parent = work.find(source.parents[0]) if source.build.get("step") == "quantize" else None
        reference = parent if isinstance(parent, Artifact) else source
        check = [reference.sha256, data.to_dict(), self.batch_axes, self.gate, GATE_VERSION]
        build = _Build(
            key=key,
            checked_key=None if self.runs_user_code else cache_key(key, check),
            source=source,
            data=data,
            reference=reference,
            facts=ModelFacts(
                precision=self.precision,
                input_specs=inputs,
                output_specs=outputs,
                details={"batch_axes": hints.axes, "rewrites": prepared.rewrites, "data": self._used(data)},
            ),
            plugins=plugins,
            fields=self._fields(work, prepared, plugins, ranges, install, info, flags),
        )
        reuse = partial(cached_artifact, work, model=source.model, parents=[prepared.model.id], device=info)
        if build.checked_key and (checked := reuse(build.checked_key)):
            return checked
        if engine := reuse(key):
            engine = engine.model_copy(update={"details": engine.details | build.facts.details})
            return self._check(work, device, build, engine)
        return _build_job(work, build, prepared, install, flags)

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Plan | Value:
        saved = _Notes.model_validate(notes)
        build = saved.build
        if saved.engine is None:
            engine = self._read_engine(work, build, result.require("build"))
            return self._check(work, device, build, remember_artifact(work, build.key, engine))
        engine = work.get(saved.engine, Artifact)
        try:
            invocation = self._invoke(build, engine).record(work, saved.check, result)
        except (InputError, JobError) as error:
            return self._unchecked(work, engine, error)
        if rejection := rejection_of(invocation):
            raise rejection
        accuracy = invocation.accuracy
        assert accuracy
        warnings: list[Message | str] = [*build.data.warnings, *invocation.coded_warnings]
        if not accuracy.passed:
            warnings.append(judge_random(work, engine, build.reference, accuracy))
        update = {"details": {**engine.details, "checked_by": invocation.id}}
        checked = work.keep(
            _with_accuracy(
                engine.model_copy(update=work.stamp("artifact") | update).warned(*warnings), accuracy
            )
        )
        return remember_artifact(work, build.checked_key, checked) if build.checked_key else checked

    def _other_data(
        self,
        work: Workspace,
        inputs: list[TensorSpec],
        ranges: Ranges,
        hints: Hints,
        source: Artifact,
        prepared: Prepared,
    ) -> _CheckData:
        """Without validation data: held-out calibration samples, any calibration samples, or random ones."""
        usual = {name: span.opt for name, span in ranges.items()}
        # The quantizer may have found that this data proves nothing.
        checked = prepared.model.accuracy
        is_real = prepared.model.verified or (checked and checked.on_real_data)
        if not self.calibration or (prepared.model.id != source.id and not is_real):
            return _CheckData(shapes=usual)
        try:
            data = load_dataset(
                work, self.calibration, inputs, options=self, use="calibration", shapes=usual, hints=hints
            )
            step = math.ceil(len(data) / MAX_CALIBRATION_SAMPLES)
            samples = prepared.held_out or list(range(0, len(data), step))
            shapes = first_shapes(data.subset(samples), ranges, hints.axes)
        except InputError as error:
            return _CheckData(shapes=usual, warnings=[f"calibration cannot check the engine: {error.cause}"])
        return _CheckData(sha256=data.sha256, shapes=shapes, samples=samples)

    def _fields(
        self,
        work: Workspace,
        prepared: Prepared,
        plugins: list[Blob],
        ranges: Ranges,
        install: Install,
        info: DeviceInfo,
        flags: list[str],
    ) -> _EngineFields:
        shapes = {name: span.model_dump() for name, span in ranges.items()}
        build = record_build(
            "tensorrt",
            self,
            # A rebuild is wanted when the version is gone, and is checked with the limits of its night.
            ("tensorrt_version", "validation", "labels", *AccuracyOptions.model_fields),
            shapes=shapes,
            # The store's copies are named, since the user's files may change.
            calibration_cache=work.uri(prepared.cache) if prepared.cache else None,
            plugins=[work.uri(plugin) for plugin in plugins],
            # For a later version that reads no cache.
            calibration=without_secrets(self.calibration) if prepared.cache and self.calibration else None,
        )
        files = {f"plugin_{index}": plugin for index, plugin in enumerate(plugins)}
        details: TensorrtBuilt = {
            "built_for": install.target.to_dict(),
            "shapes": shapes,
            "flags": flags,
            "fp16_converter": prepared.converter,
        }
        if prepared.held_out:
            details["held_out"] = prepared.held_out
        return _EngineFields(
            parents=[prepared.model.id],
            device=info,
            warnings=prepared.warnings,
            build=build,
            files=files | ({"calibration_cache": prepared.cache} if prepared.cache else {}),
            details=details,
        )

    def _used(self, data: _CheckData) -> dict[str, DataUsed]:
        option, source = (
            ("validation", self.validation) if self.validation else ("calibration", self.calibration)
        )
        return (
            {option: {"name": without_secrets(source), "sha256": data.sha256}}
            if source and data.sha256
            else {}
        )

    def _read_engine(self, work: Workspace, build: _Build, outcome: Outcome) -> Artifact:
        folder, fields = outcome.folder, build.fields
        # The engine does not load without its plugins, so they travel with it.
        companions = [
            f"{PLUGIN_FOLDER}/{index}-{plugin.parts[0].name}" for index, plugin in enumerate(build.plugins)
        ]
        for name, blob in zip(companions, build.plugins, strict=True):
            (folder / PLUGIN_FOLDER).mkdir(exist_ok=True)
            shutil.copyfile(work.path(blob), folder / name)
        text = (folder / LAYER_INFO).read_text(errors="replace") if (folder / LAYER_INFO).exists() else ""
        units = layers.count_units(layers.placed_layers(layers.parse_layer_info(text), None))
        warnings = list(fields.warnings)
        if not units:  # older Jetsons also list the placement in the log
            listed = layers.parse_placement((folder / LOG).read_text(errors="replace"))
            units = {unit: len(names) for unit, names in listed.items() if names}
        if self.dla_core is not None and units and "DLA" not in units:
            warnings.append("no layer runs on the DLA: all of them fell back to the GPU")
        values = dict(fields) | {
            "warnings": warnings,
            "files": fields.files | {"log": work.add_file(folder / LOG, LOG)},
            "details": {**fields.details, **outcome.value, "layers_by_compute_unit": units or None},
        }
        blob = work.add_file(folder / ENGINE, ENGINE, companions)
        return add_artifact(work, blob, build.facts, model=build.source.model, format="tensorrt", **values)

    def _check(self, work: Workspace, device: DeviceView, build: _Build, engine: Artifact) -> Plan | Value:
        engine = work.keep(_with_accuracy(engine, None))
        try:
            plan = self._invoke(build, engine).plan(work, device)
        except InputError as error:
            return self._unchecked(work, engine, error)
        notes = _Notes(build=build, engine=engine.id, check=plan.notes)
        return Plan(items=plan.items, files=plan.files, notes=notes)

    def _unchecked(self, work: Workspace, engine: Artifact, error: InputError | JobError) -> Artifact:
        """ONNX Runtime lacks a plugin's operators, and random values break some models."""
        if self.validation:
            raise error
        unchecked = engine.model_copy(update=work.stamp("artifact"))
        unchecked = unchecked.warned(f"the engine could not be compared with ONNX Runtime: {error.cause}")
        return work.keep(_with_accuracy(unchecked, None))

    def _invoke(self, build: _Build, engine: Artifact) -> AccuracyCheckStep:
        inputs = (self.validation or self.calibration) if build.data.sha256 else None
        return AccuracyCheckStep.of(
            model=engine,
            reference=build.reference,
            inputs=inputs,
            held_out=build.data.samples,
            on_validation=bool(self.validation or not inputs),
            shapes=build.data.shapes,
            **self.data_options(),
            **self.gate | ({} if inputs else GATE_FOR_RANDOM_DATA),
        )


class TensorrtRebuildStep(TensorrtStep):
    """A baseline's build again, from the store's own files, wherever the store is now.

    Its cell checks it, on tonight's data and with tonight's limits.
    """

    stored: dict[str, Blob]  # the earlier engine's files

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Value:
        def path(role: str) -> str:
            return str(work.path(self.stored[role]))

        update = {
            "plugins": [path(f"plugin_{index}") for index in range(len(self.plugins))],
            "calibration_cache": self.calibration_cache and path("calibration_cache"),
        }
        return TensorrtStep.plan(self.model_copy(update=update), work, device)

    def _other_data(self, *_: Any) -> _CheckData:
        return _CheckData()

    def _check(self, work: Workspace, device: DeviceView, build: _Build, engine: Artifact) -> Plan | Value:
        return work.keep(_with_accuracy(engine, None))


def _build_job(
    work: Workspace, build: _Build, prepared: Prepared, install: Install, flags: list[str]
) -> Plan:
    files = [("--onnx", graph_file(work, prepared, install.version))]
    files += [("--calib", prepared.cache)] if prepared.cache else []
    files += [(commands.plugin_flag(install.version), plugin) for plugin in build.plugins]
    args: BuildArgs = {
        "trtexec": install.path,
        "version": install.target.version,
        "flags": flags,
        "files": [[flag, blob.ref] for flag, blob in files],
        "timing_cache": f"tensorrt-timing-{cache_key(install.target.to_dict())[:16]}",
    }
    return Plan(
        items=[Item(name="build", runner="drivers.tensorrt.driver:build", args=dict(args))],
        files=[blob for _, blob in files],
        notes=_Notes(build=build),
    )


def _with_accuracy(engine: Artifact, accuracy: Accuracy | None) -> Artifact:
    engine = engine.model_copy(update={"accuracy": accuracy})
    warnings = [warning for warning in engine.coded_warnings if warning != UNVERIFIED]
    if accuracy and accuracy.doubt:
        return engine.with_warnings(list(dict.fromkeys([*warnings, *accuracy.coded_warnings])))
    return engine.with_warnings(warnings if engine.verified else [*warnings, UNVERIFIED])


def _check_tensors(inputs: list[TensorSpec], outputs: list[TensorSpec], version: Version) -> None:
    for role, specs in (("input", inputs), ("output", outputs)):
        # Before 10.1, trtexec makes an int8 input a float one, and would read our bytes as floats.
        since = {"uint8": (8, 5), "int8": (10, 1) if role == "input" else ()}
        types = [name for name in _TYPES if version >= since.get(name, ())]
        for spec in specs:
            if spec.dtype not in types:
                raise InputError(
                    f"the {role} {spec.name!r} is of type {spec.dtype}, which this TensorRT does not take",
                    f"export the model with one of: {', '.join(types)}",
                )
    for spec in inputs:
        commands.check_name(spec.name)
