"""The options of the TensorRT step."""

from __future__ import annotations

import shlex
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.engine.step import Data, ModelRef, Source
from airflow_edge_provider.options import SHAPES_FLAG, TEMPLATE
from airflow_edge_provider.runtimes.tensorrt.shapes import Ranges, by_input


def _as_arguments(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


class TensorrtOptions(DataOptions, AccuracyOptions):
    model: ModelRef = Field(
        description="An ONNX model: a task's output, a path or URL, a record id, or latest."
    )
    precision: Annotated[Literal["fp32", "fp16", "int8"], TEMPLATE] = Field(
        "fp16", description="Of the engine's layers."
    )
    calibration: Data | None = Field(
        None, description="Samples for INT8 scales; without validation, also for the check."
    )
    calibration_cache: Source | None = Field(
        None,
        description="A TensorRT calibration cache with the INT8 scales. It takes precedence over "
        "calibration, but TensorRT 11 reads none. Exporting again can rename its tensors.",
    )
    validation: Data | None = Field(
        None,
        description="Samples for the check against the ONNX model. Default: from calibration, or random.",
    )
    shapes: Annotated[Ranges, BeforeValidator(by_input), TEMPLATE, SHAPES_FLAG] = Field(
        {},
        description='Required for each dynamic input: one shape, or a range as in {"x": {"min": [1, 3], '
        '"opt": [4, 3], "max": [8, 3]}}.',
    )
    workspace_mb: PositiveInt | None = Field(
        None,
        description="Most scratch memory for one layer, in MiB. Default: TensorRT's own, but 1024 on 8.2, "
        "whose own is 16.",
    )
    dla_core: NonNegativeInt | None = Field(
        None, description="Build for this DLA core of a Jetson. TensorRT 11.0 to 11.3 have no DLA."
    )
    gpu_fallback: bool = Field(True, description="Run layers that the DLA lacks on the GPU.")
    plugins: list[Source] = Field(
        [],
        description="Plugin libraries built for the device, as paths on the worker or URLs. They are stored"
        " with the engine.",
    )
    tensorrt_version: Annotated[str | None, TEMPLATE] = Field(
        None, description="Which TensorRT install to use, such as 10.3."
    )
    trtexec_args: Annotated[list[str], BeforeValidator(_as_arguments), TEMPLATE] = Field(
        [],
        description="Further build flags, one --name=value each. Flags that repeat or contradict ours are "
        "refused, as are those that change the layout of inputs and outputs.",
    )

    @property
    def gate(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in AccuracyOptions.model_fields}
