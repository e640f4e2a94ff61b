"""The options of the quantize step."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, PositiveFloat

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.analysis.gate import AccuracyOptions
from airflow_edge_provider.engine.step import ModelRef, Source
from airflow_edge_provider.records import Build, Shapes
from airflow_edge_provider.steps.build_options import record_build
from airflow_edge_provider.steps.check_options import CheckOptions


class QuantizeOptions(AccuracyOptions, CheckOptions):
    model: ModelRef = Field(description="An FP32 ONNX file or URL, a record id, or latest.")
    calibration: Source | None = Field(None, description="Typical inputs. Default: random, and unverified.")
    validation: Source | None = Field(None, description="Inputs for the gate. Default: half of calibration.")
    recipe: Literal["auto", "static", "dynamic", "tensorrt"] = Field(
        "auto", description="auto searches for the fastest model that passes; the others apply one recipe."
    )
    per_channel: bool = Field(True, description="One weight scale per output channel.")
    reduce_range: bool | None = Field(
        None, description="7-bit weights, which x86 without VNNI needs. Default: on, except for tensorrt."
    )
    calibration_method: Literal["minmax", "percentile", "mse"] | None = Field(
        None, description="How activation ranges are chosen. Default: minmax."
    )
    exclude_nodes: list[str] = Field([], description="Names of nodes to keep in float.")
    shapes: Shapes = Field({}, description="Sizes for inputs with dynamic dimensions, for random data.")
    time_budget_s: PositiveFloat = Field(240, description="When auto starts no further candidate.")

    def build(self) -> Build:
        build = record_build("quantize", self)
        if isinstance(self.metric, str):
            build["options"]["metric"] = self.metric
        return build

    def first_recipe(self) -> Recipe:
        """The recipe that the options name; for ``auto``, where the search starts."""
        return Recipe(
            kind="static" if self.recipe == "auto" else self.recipe,
            per_channel=self.per_channel,
            reduce_range=self.recipe != "tensorrt" if self.reduce_range is None else self.reduce_range,
            calibration_method=self.calibration_method or "minmax",
            float_layers=tuple(dict.fromkeys(self.exclude_nodes)),
        )
