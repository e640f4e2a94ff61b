"""The options of the TensorRT step."""

from __future__ import annotations

import shlex
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from airflow_edge_provider.analysis.gate import AccuracyOptions
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.engine.step import ModelRef, Source
from airflow_edge_provider.runtimes.tensorrt.shapes import Ranges, by_input


def _as_arguments(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


class TensorrtOptions(DataOptions, AccuracyOptions):
    model: ModelRef = Field(description="The ONNX model: a path, a URL, a record id or a task's output.")
    precision: Literal["fp32", "fp16", "int8"] = Field("fp16", description="fp32, fp16 or int8.")
    calibration: Source | None = Field(
        None, description="Samples for INT8 scales; without validation, also for the check."
    )
    calibration_cache: Source | None = Field(
        None, description="A TensorRT calibration cache with the INT8 scales. Not for TensorRT 11."
    )
    validation: Source | None = Field(
        None,
        description="Samples for the check against the ONNX model. Default: from calibration, or random.",
    )
    shapes: Annotated[Ranges, BeforeValidator(by_input)] = Field(
        {}, description="For each dynamic input: one shape, or its min, opt and max."
    )
    workspace_mb: PositiveInt | None = Field(None, description="Most scratch memory for one layer, in MiB.")
    dla_core: NonNegativeInt | None = Field(None, description="Build for this DLA core of a Jetson.")
    gpu_fallback: bool = Field(True, description="Run layers that the DLA lacks on the GPU.")
    plugins: list[Source] = Field([], description="Plugin libraries, built for the device, to send there.")
    tensorrt_version: str | None = Field(None, description="Which TensorRT install to use, such as 10.3.")
    trtexec_args: Annotated[list[str], BeforeValidator(_as_arguments)] = Field(
        [], description="Further trtexec flags for the build, such as --builderOptimizationLevel=4."
    )

    @property
    def gate(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in AccuracyOptions.model_fields}
