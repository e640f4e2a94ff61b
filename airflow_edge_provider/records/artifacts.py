"""The record of a model file."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypedDict

from airflow_edge_provider.records.base import (
    AS_WRITTEN,
    Accuracy,
    Record,
    TensorSpec,
    Value,
    is_quantized,
)
from airflow_edge_provider.records.details import Details


class Build(TypedDict, total=False):
    """How an artifact was made from ``parents[0]``. Empty for a file that was imported as it is."""

    step: str
    options: dict[str, Any]  # the step's own fields, as JSON


class ModelFacts(Value):
    """What a model file says about itself."""

    precision: str
    input_specs: list[TensorSpec]
    output_specs: list[TensorSpec]
    companions: list[str] = []  # files that it needs beside it, as relative paths
    details: Annotated[Details, AS_WRITTEN] = {}


class Artifact(Record):
    """A model file. ``files["model"]`` holds it."""

    kind: Literal["artifact"] = "artifact"
    model: str
    format: str  # one of the runtime catalog's, such as onnx, tensorrt or tflite
    precision: str
    uri: str
    sha256: str
    size_bytes: int
    input_specs: list[TensorSpec]
    output_specs: list[TensorSpec]
    cached: bool = False
    accuracy: Accuracy | None = None
    build: Annotated[Build, AS_WRITTEN] = {}
    details: Annotated[Details, AS_WRITTEN] = {}

    @property
    def verified(self) -> bool:
        """False for a build that is quantized, or compiled for one device, and never checked on real data."""
        if self.build and (is_quantized(self.precision) or "built_for" in self.details):
            return self.accuracy is not None and self.accuracy.verified
        return True
