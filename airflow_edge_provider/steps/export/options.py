"""The options of the export step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from airflow_edge_provider.engine.step import Data, Interpreter, ModelRef
from airflow_edge_provider.options import Flag, InputShapes
from airflow_edge_provider.records import Build
from airflow_edge_provider.steps.builds import record_build
from airflow_edge_provider.steps.onnx_model import OnnxModelOptions, Tolerance

DEFAULT_OPSET = 17


class ExportOptions(OnnxModelOptions):
    model: Annotated[ModelRef | None, Flag(form="argument")] = Field(
        None,
        description="package.module:function; a .pt2, .keras, .h5 or .onnx file; a SavedModel; a Hugging"
        " Face model id or folder; or a .tflite file, which is taken as it is.",
    )
    model_factory: Callable[..., Any] | None = Field(
        None,
        exclude=True,
        description="In place of model: a function that returns a PyTorch or Keras model, or (model, "
        "example inputs). It is called in the task.",
    )
    inputs: Data | None = Field(
        None, description="Samples to export and check with. Default: the function's example, or random."
    )
    shapes: InputShapes = Field(
        {}, description="Input shapes: the example's, or sizes for dynamic dimensions."
    )
    opset: int | None = Field(
        None,
        ge=7,
        description="The result has exactly this opset, or the export fails. Default: 17, but an ONNX file "
        "keeps its own.",
    )
    tolerance: Tolerance = None
    python: Interpreter | None = Field(
        None,
        description="Python 3.10 or later with torch, onnx and onnxscript, or with tensorflow and tf2onnx. "
        "It does not need this package. Default: this interpreter.",
    )
    dynamic_axes: Annotated[dict[str, dict[int, str] | list[int]] | None, Flag("shapes")] = Field(
        None,
        description='Such as {"ids": {"0": "batch", "1": "tokens"}}; {} for none. Default: the batch, and '
        "axes on which the samples differ.",
    )
    input_names: list[str] = Field(
        [], description="Names for the inputs, in order. Default: the model's argument names."
    )
    output_names: list[str] = Field(
        [], description="Names for the outputs, in order. Default: the keys of the model's result."
    )
    external_weights: bool = Field(
        False,
        description="Keep the weights in model.onnx.data, as is always done past 1,800 MiB. That file is "
        "part of the artifact and of its hash.",
    )
    compare_speed: bool = Field(False, description="Also time the source framework against ONNX Runtime.")

    @model_validator(mode="before")
    @classmethod
    def _code_is_a_factory(cls, values: Any) -> Any:
        if isinstance(values, dict) and callable(values.get("model")):
            raise ValueError("model is a path or package.module:function; pass code as model_factory")
        return values

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.model is None) == (self.model_factory is None):
            raise ValueError("give either model or model_factory")
        if self.model_factory is not None and self.python:
            raise ValueError(
                "model_factory cannot be sent to another python; name it as model='package.module:function'"
            )
        for option in ("input_names", "output_names"):
            names = getattr(self, option)
            if len(set(names)) < len(names) or not all(names):
                raise ValueError(f"{option} holds an empty or repeated name")
        return self

    def build(self) -> Build:
        """Where data and interpreters lie is left out, because a URL can hold a secret."""
        unused = (
            "labels",
            "classes",
            "label_column",
            *(() if self.inputs else ("preprocess", "text_column", "text_pair_column")),
        )
        return record_build("export", self, ("inputs", "python", "custom_ops", *unused), defaults=False)
