"""The options of the quantize step."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.agent.drivers.onnxruntime.quantize.recipe import ACCELERATED, Recipe
from airflow_edge_provider.data.options import Use
from airflow_edge_provider.engine.step import Data, ModelRef
from airflow_edge_provider.options import TEMPLATE, InputShapes
from airflow_edge_provider.records import Build
from airflow_edge_provider.runtimes.onnxruntime.targets import BuildTarget, build_target
from airflow_edge_provider.steps.builds import record_build
from airflow_edge_provider.steps.onnx_model import OnnxModelOptions

USES: tuple[Use, ...] = ("calibration", "validation")


def _known_target(value: object) -> object:
    """Any target that runs models stands for the one that is built for it: npu for qnn, gpu for cpu."""
    return build_target(value) or value if isinstance(value, str) else value


class QuantizeOptions(AccuracyOptions, OnnxModelOptions):
    model: ModelRef = Field(
        description="An FP32 ONNX model: a task's output, a path or URL, a record id, or latest."
    )
    calibration: Data | None = Field(None, description="Typical inputs. Default: random, and unverified.")
    validation: Data | None = Field(
        None, description="Inputs for the gate, optionally with labels. Default: half of calibration."
    )
    recipe: Annotated[Literal["auto", "static", "dynamic", "int4", "tensorrt"], TEMPLATE] = Field(
        "auto", description="auto searches for the fastest INT8 model that passes. int4 is for weights only."
    )
    target: Annotated[BuildTarget, BeforeValidator(_known_target), TEMPLATE] = Field(
        "cpu",
        description="Where the result will run. auto and static build the form that it takes; for qnn, "
        "Qualcomm's NPU, that has fixed input shapes. A fleet passes its cell's.",
    )
    per_channel: bool = Field(True, description="One weight scale per output channel.")
    reduce_range: bool | None = Field(
        None,
        description="7-bit weights. On x86 without VNNI, 8-bit weights can overflow. Default: on, unless "
        "you ask for int16 or build for an accelerator.",
    )
    calibration_method: Literal["minmax", "percentile", "mse"] | None = Field(
        None,
        description="How activation ranges are chosen. percentile (99.99) and mse take a second pass over "
        "the data; memory does not grow with the samples. Default: minmax.",
    )
    activations: Literal["int8", "int16"] | None = Field(
        None,
        description="int16 goes with static or auto, and is for NPUs: a CPU gains little or nothing. "
        "Default: int8; auto tries int16 where nothing else passes.",
    )
    tune_dense: bool | None = Field(
        None,
        description="Round dense layers (of up to 4,096 inputs) so that errors cancel on the calibration "
        "data. For 8-bit activations, a Mul also evens out their channels. Default: for int4 "
        "and int16, and as auto needs.",
    )
    exclude_nodes: list[str] = Field([], description="Names of nodes to keep in float.")
    shapes: InputShapes = Field({}, description="Sizes for inputs with dynamic dimensions, for random data.")
    time_budget_s: PositiveFloat = Field(
        1800,
        description="A last resort: a search starts no candidate that would end after it, but for the first. "
        "With a larger one, it goes on from where it stopped.",
    )

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.activations == "int16" and self.recipe not in ("auto", "static"):
            raise ValueError(f"the recipe {self.recipe} has no int16 activations; use static or auto")
        if self.activations == "int16" and self.target == "tensorrt":
            raise ValueError("TensorRT has no int16 activations; leave activations out")
        if self.recipe == "tensorrt" and self.target == "qnn":
            raise ValueError("the recipe tensorrt is not for the target qnn; use static or auto")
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
        kind: str = self.recipe
        if kind in ("auto", "static"):
            kind = self.target if self.target in ACCELERATED else "static"
        wide = self.activations == "int16"
        # There the weights' rounding is nearly all of the loss.
        worth_tuning = (wide or self.recipe == "int4") and bool(self.calibration)
        # Only the CPU's 8-bit kernels overflow.
        may_overflow = not wide and kind not in (*ACCELERATED, "int4")
        return Recipe(
            kind=kind,
            per_channel=self.per_channel,
            reduce_range=may_overflow if self.reduce_range is None else self.reduce_range,
            calibration_method=self.calibration_method or "minmax",
            float_layers=tuple(dict.fromkeys(self.exclude_nodes)),
            activations=self.activations or "int8",
            tune_dense=worth_tuning if self.tune_dense is None else self.tune_dense,
        )
