"""The options of the TFLite step."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.engine.step import Data, Interpreter, ModelRef
from airflow_edge_provider.options import TEMPLATE, InputShapes
from airflow_edge_provider.records import Build
from airflow_edge_provider.steps.builds import record_build
from airflow_edge_provider.urls import without_secrets

_BUILD_TARGETS = {"cpu": "cpu", "gpu": "cpu", "npu": "npu", "nnapi": "npu", "external": "npu"}


def build_target(target: object) -> object:
    """Any of LiteRT's targets stands for the one that is built for it. Other values stay as they are."""
    return _BUILD_TARGETS.get(str(target).lower(), target)


class ConversionOptions(DataOptions, AccuracyOptions):
    """Those that do not depend on what converts the model."""

    build_name: ClassVar[str] = "tflite"

    model: ModelRef = Field(
        description="An ONNX model: a task's output, a path or URL, a record id, or latest."
    )
    precision: Annotated[Literal["fp32", "fp16", "int8"], TEMPLATE] = Field(
        "fp16", description="Of the weights and layers. Inputs and outputs stay float32."
    )
    calibration: Data | None = Field(None, description="Samples that set the ranges for int8.")
    validation: Data | None = Field(
        None, description="Samples for the accuracy check. Default: from calibration, or else random."
    )
    shapes: InputShapes = Field(
        {},
        description="Sizes for dynamic inputs. The file's shapes are fixed, which delegates need. Default: "
        "those of the data, at batch 1.",
    )

    def build(self) -> Build:
        places = {"calibration": self.calibration, "validation": self.validation}
        names = {option: without_secrets(place) for option, place in places.items() if place}
        return record_build(self.build_name, self, (), defaults=False, precision=self.precision, **names)


class TfliteOptions(ConversionOptions):
    target: Annotated[Literal["cpu", "npu"], BeforeValidator(build_target), TEMPLATE] = Field(
        "cpu",
        description="Where the file will run. For cpu, int8 is the fastest that is accurate; for npu, which "
        "includes the Edge TPU, it is all in integers. A fleet passes its cell's.",
    )
    python: Interpreter | None = Field(
        None, description="The interpreter of an environment with onnx2tf. Default: one made on first use."
    )
    time_budget_s: PositiveFloat = Field(
        600,
        description="A last resort: the search for int8 starts no candidate that would end after it. A run "
        "with a larger budget goes on from there.",
    )
