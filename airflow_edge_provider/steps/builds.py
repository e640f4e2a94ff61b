"""Where an artifact came from, and how to build it again."""

from __future__ import annotations

import importlib

from airflow_edge_provider.engine.step import Step
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.records import Artifact
from airflow_edge_provider.urls import without_secrets

# Artifact.build["step"] -> its class, for the steps that turn one artifact into another.
_STEPS = {
    "optimize": "optimize:OptimizeStep",
    "quantize": "quantize.step:QuantizeStep",
    "tensorrt": "tensorrt.step:TensorrtStep",
    "tflite": "tflite.step:TfliteStep",
}


def step_class(name: str) -> type[Step]:
    """The step that ``module:Class`` names in this package."""
    module, attribute = name.split(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), attribute)


def build_step(name: str) -> type[Step]:
    return step_class(_STEPS[name])


def source_of(work: Workspace, artifact: Artifact) -> Artifact:
    """The exported or imported model at the start of the artifact's chain."""
    while artifact.build.get("step") in _STEPS and artifact.parents:
        artifact = work.get(artifact.parents[0], Artifact)
    return artifact


def rebuild_step(artifact: Artifact, options: dict[str, object]) -> Step | None:
    """The step that made the artifact. Of ``options``, it takes tool versions and URLs' secrets."""
    if artifact.build.get("step") not in _STEPS or not artifact.parents:
        return None
    kind = build_step(artifact.build["step"])
    pinned = {
        key: options[key] for key in options.keys() & kind.model_fields.keys() if key.endswith("_version")
    }
    recorded = artifact.build["options"]
    # A record keeps a URL without its secret; tonight's options have it.
    signed = {
        key: value
        for key, value in options.items()
        if isinstance(value, str) and recorded.get(key) == without_secrets(value)
    }
    chosen = {"model": artifact.parents[0], **recorded, **signed, **pinned}
    if artifact.build["step"] == "tensorrt":
        return step_class("tensorrt.step:TensorrtRebuildStep").of(stored=artifact.files, **chosen)
    return kind.of(**chosen)
