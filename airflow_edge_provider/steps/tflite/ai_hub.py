"""ONNX to TFLite on Qualcomm AI Hub. The file is checked on the worker, like one that was converted there."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from airflow_edge_provider.devices.ai_hub.jobs import COMPILE_RUNNER, CompileArgs
from airflow_edge_provider.engine.locks import worker_lock
from airflow_edge_provider.engine.step import DeviceView, Plan, SavedNotes, Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, JobError, agent_errors, require
from airflow_edge_provider.jobs import Item, JobResult
from airflow_edge_provider.options import TEMPLATE
from airflow_edge_provider.records import Accuracy, Artifact, DeviceInfo, Value
from airflow_edge_provider.records.details import TfliteBuilt
from airflow_edge_provider.runtimes.litert.model import from_file, read_facts, to_file
from airflow_edge_provider.steps.tflite.conversion import Conversion
from airflow_edge_provider.steps.tflite.options import ConversionOptions

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed

_ITEM = "compile"
_OUR_FLAGS = {
    r"--(target_runtime|output_names|force_channel_last_\w+)": "the result is a TFLite file that keeps the "
    "names and the layout of the ONNX model",
    r"--quantize_(full|weight)_type": "precision chooses that",
}
_TENSOR_TYPES = {"fp16": ("FLOAT16",), "int8": ("INT8", "UINT8")}


class _Notes(Value):
    source: str
    key: str
    device: DeviceInfo
    # By the plain name that AI Hub was given: the ONNX model's own. Pairs, since a database may sort keys.
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]


class AiHubCompileStep(ConversionOptions, Step):
    """Compile an ONNX model to TFLite on AI Hub, and check it in LiteRT against ONNX Runtime."""

    build_name: ClassVar[str] = "ai_hub"

    ai_hub_options: Annotated[str, TEMPLATE] = Field(
        "", description="Further flags for AI Hub's compile job, such as --quantize_io."
    )
    ai_hub_quantize_options: Annotated[str, TEMPLATE] = Field(
        "", description="Flags for AI Hub's quantize job of int8."
    )

    @model_validator(mode="after")
    def _leaves_our_flags(self) -> Self:
        for pattern, reason in _OUR_FLAGS.items():
            if found := re.search(pattern, self.ai_hub_options):
                raise InputError(f"ai_hub_options holds {found[0]}", f"leave it out: {reason}")
        return self

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Artifact:
        require("ai_edge_litert", "tflite")  # for the check, before anything is uploaded
        from airflow_edge_provider.agent.batches import write_batches
        from airflow_edge_provider.steps.tflite.hub_upload import write_upload

        conversion, info = Conversion.prepare(work, self), device.describe("litert")
        key = self._key(conversion, info)
        if cached := conversion.cached(key):
            return cached
        folder, specs = work.folder(), conversion.specs
        shapes: dict[str, Any] = {spec.name: spec.shape for spec in specs}
        inputs, outputs, needed = write_upload(conversion.onnx_file, shapes, folder / "model.onnx")
        files = [work.add_file(folder / "model.onnx", "model.onnx")]
        if data := conversion.calibration:
            feeds = ({alias: feed[name] for alias, name in inputs.items()} for feed in data.batches())
            write_batches(folder / "calibration.npz", feeds)
            files.append(work.add_file(folder / "calibration.npz", "calibration.npz"))
        flags = ["--target_runtime tflite", f"--output_names {','.join(outputs)}", *needed]
        if self.precision == "fp16":
            flags.append("--quantize_weight_type float16")
        args = CompileArgs(
            model=files[0].ref,
            calibration=files[1].ref if data else None,
            options=" ".join([*flags, self.ai_hub_options]),
            quantize_options=self.ai_hub_quantize_options,
        )
        names = {"inputs": list(inputs.items()), "outputs": list(outputs.items())}
        return Plan(
            items=[Item(name=_ITEM, runner=COMPILE_RUNNER, args=dict(args))],
            files=files,
            notes=_Notes(source=conversion.source.id, key=key, device=info, **names),
        )

    def _key(self, conversion: Conversion, info: DeviceInfo) -> str:
        return conversion.key([info.to_dict(), self.ai_hub_options, self.ai_hub_quantize_options])

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Artifact:
        noted, outcome = _Notes.model_validate(notes), result.require(_ITEM)
        conversion = Conversion.prepare(work, self, work.get(noted.source, Artifact))
        if self._key(conversion, noted.device) != noted.key:
            remedy = "run the step again; a function must give the same data each time"
            raise InputError("the data or the options changed while the job ran", remedy)
        path = outcome.folder / outcome.value["model"]
        self._restore_names(path, {"inputs": dict(noted.inputs), "outputs": dict(noted.outputs)})
        accuracy = _check(conversion, path)
        if conversion.fails(accuracy):
            wider = "fp16, or better calibration data" if conversion.calibration else "fp32, or a local build"
            raise conversion.rejection(
                accuracy, f"use {wider}; or lower the limits if this loss is acceptable"
            )
        details: TfliteBuilt = {
            "ai_hub": {"device": noted.device.name, "os": noted.device.os, **outcome.value["ai_hub"]},
            "tools": {"ai_hub": noted.device.runtimes["litert"].version},
        }
        files = {"log": work.add_file(result.log, "job.log")}
        return conversion.record(noted.key, path, accuracy, details=details, files=files)

    def _restore_names(self, path: Path, names: Mapping[str, dict[str, str]]) -> None:
        """Give the file the ONNX model's names and order, and check that it has the precision asked for."""
        from airflow_edge_provider.agent.drivers.litert import rewrite

        facts, model, schema = read_facts(path), rewrite.load(path), rewrite.schema
        graph = model.subgraphs[0]
        wanted = {getattr(schema.TensorType, name) for name in _TENSOR_TYPES.get(self.precision, ())}
        if wanted and not wanted & {tensor.type for tensor in graph.tensors}:
            raise JobError(f"AI Hub's file has no {self.precision} tensor", "use another precision")
        model.signatureDefs = model.signatureDefs or [schema.SignatureDefT(signatureKey=b"serving_default")]
        for side, specs in (("inputs", facts.input_specs), ("outputs", facts.output_specs)):
            found = {spec.name: int(index) for spec, index in zip(specs, getattr(graph, side), strict=True)}
            if found.keys() != names[side].keys():
                cause = f"AI Hub's file has the {side} {', '.join(found)}, not {', '.join(names[side])}"
                raise JobError(cause, f"remove the model's unused {side}")
            rewrite.set_interface(
                model, side, [found[alias] for alias in names[side]], [*names[side].values()]
            )
        rewrite.save(model, path)


def _check(conversion: Conversion, path: Path) -> Accuracy:
    from airflow_edge_provider.agent.drivers.litert.driver import Session

    facts = read_facts(path)
    dtypes = {spec.name: spec.dtype for spec in (*facts.input_specs, *facts.output_specs)}
    details = facts.details | {"mapping": {"dtypes": dtypes}}
    subject: Any = {"model": str(path), "threads": 1}
    subject["input_names"] = [spec.name for spec in facts.input_specs]
    subject["output_names"] = [spec.name for spec in facts.output_specs]

    def run(feeds: Iterable[Feed]) -> Iterable[Feed]:
        outputs = map(Session(subject).run, to_file(feeds, details))
        return from_file(outputs, details, conversion.source.output_specs)

    with worker_lock(), agent_errors():
        return conversion.check(run)
