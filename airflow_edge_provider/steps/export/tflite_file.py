"""Export where the source is a TFLite file. It is taken as it is, since nothing converts it to ONNX."""

from __future__ import annotations

from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.records.details import Exported
from airflow_edge_provider.runtimes.litert.model import is_for_edge_tpu
from airflow_edge_provider.steps import artifacts
from airflow_edge_provider.steps.export.options import ExportOptions
from airflow_edge_provider.steps.export.source import ModelSource

_ONNX_OPTIONS = ("opset", "external_weights", "input_names", "output_names", "compare_speed", "dynamic_axes")


def export_tflite(work: Workspace, step: ExportOptions, source: ModelSource) -> Artifact:
    for option in _ONNX_OPTIONS:
        if getattr(step, option) != type(step).model_fields[option].default:
            raise InputError(f"{option} does not apply to a TFLite file", f"leave {option} out")
    blob, facts = artifacts.take_file(work, str(step.model), "tflite")
    if is_for_edge_tpu(facts.details):
        raise InputError(
            f"{source.label} runs only on an Edge TPU, so nothing can be checked against it",
            "give the model the file from before edgetpu_compiler, and make this one a variant's source",
        )
    details = Exported(source={"framework": "tflite", "sha256": blob.sha256, "name": source.label})
    return artifacts.add_artifact(work, blob, facts, model=source.name, format="tflite", details=details)
