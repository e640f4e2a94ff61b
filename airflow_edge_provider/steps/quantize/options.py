"""The options of the quantize step."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import Recipe
from airflow_edge_provider.analysis.gate import AccuracyOptions
from airflow_edge_provider.data.options import Use
from airflow_edge_provider.engine.step import ModelRef, Source
from airflow_edge_provider.records import Build, Shapes
from airflow_edge_provider.steps.build_options import record_build
from airflow_edge_provider.steps.check_options import CheckOptions

USES: tuple[Use, ...] = ("calibration", "validation")


class QuantizeOptions(AccuracyOptions, CheckOptions):
    model: ModelRef = Field(description="An FP32 ONNX file or URL, a record id, or latest.")
    calibration: Source | None = Field(None, description="Typical inputs. Default: random, and unverified.")
    validation: Source | None = Field(None, description="Inputs for the gate. Default: half of calibration.")
    recipe: Literal["auto", "static", "dynamic", "int4", "tensorrt"] = Field(
        "auto", description="auto searches for the fastest INT8 model that passes. int4 is for weights only."
    )
    per_channel: bool = Field(True, description="One weight scale per output channel.")
    reduce_range: bool | None = Field(
        None,
        description="7-bit weights, which x86 without VNNI needs. Default: on, but for tensorrt and int16.",
    )
    calibration_method: Literal["minmax", "percentile", "mse"] | None = Field(
        None, description="How activation ranges are chosen. Default: minmax."
    )
    activations: Literal["int8", "int16"] | None = Field(
        None, description="Default: int8; auto tries int16 where nothing else passes."
    )
    tune_dense: bool | None = Field(
        None,
        description="Fit dense layers to calibration data. Default: for int4 and int16, and as auto needs.",
    )
    exclude_nodes: list[str] = Field([], description="Names of nodes to keep in float.")
    shapes: Shapes = Field({}, description="Sizes for inputs with dynamic dimensions, for random data.")
    time_budget_s: PositiveFloat = Field(240, description="When a search starts no further candidate.")

    @model_validator(mode="after")
    def _int16_is_static(self) -> Self:
        if self.activations == "int16" and self.recipe not in ("auto", "static"):
            raise ValueError(f"the recipe {self.recipe} has no int16 activations; use static or auto")
        return self

    @property
    def searches(self) -> bool:
        return self.recipe in ("auto", "int4")

    def build(self) -> Build:
        build = record_build("quantize", self)
        if isinstance(self.metric, str):
            build["options"]["metric"] = self.metric
        return build

    def first_recipe(self) -> Recipe:
        """The recipe that the options name; for ``auto``, where the search starts."""
        wide = self.activations == "int16"
        # There the weights' rounding is nearly all of the loss.
        worth_tuning = (wide or self.recipe == "int4") and bool(self.calibration)
        # Only the CPU's 8-bit kernels overflow.
        may_overflow = not wide and self.recipe not in ("tensorrt", "int4")
        return Recipe(
            kind="static" if self.recipe == "auto" else self.recipe,
            per_channel=self.per_channel,
            reduce_range=may_overflow if self.reduce_range is None else self.reduce_range,
            calibration_method=self.calibration_method or "minmax",
            float_layers=tuple(dict.fromkeys(self.exclude_nodes)),
            activations=self.activations or "int8",
            tune_dense=worth_tuning if self.tune_dense is None else self.tune_dense,
        )
