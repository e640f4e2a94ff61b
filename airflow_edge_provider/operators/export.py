"""Export a model to ONNX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.onnx_graph.default_opset import DEFAULT_OPSET
from airflow_edge_provider.operators.data import DATA_TEMPLATES, DataOperator

if TYPE_CHECKING:
    from airflow_edge_provider.store import Store


class ExportOnnxOperator(DataOperator):
    """Export a model to ONNX and check every output against the source. Returns an ``artifact`` record.

    :param model: ``package.module:function``; or the path or URL of a ``.pt2``, ``.keras``, ``.h5`` or
        ``.onnx`` file, or of a SavedModel; or a Hugging Face model id or folder.
    :param model_factory: In place of ``model``: a function that returns a PyTorch or Keras model, or
        ``(model, example inputs)``. It is called in the task.
    :param inputs: Samples to export and check with: an ``.npz`` or ``.npy`` file, a folder, a URL or
        ``package.module:function``.
    :param shapes: Input shapes, such as ``{"pixels": [1, 3, 224, 224]}``.
    :param opset: The opset of the result. Left out, it is 17, and an ONNX file is taken byte for byte.
    :param tolerance: Allowed difference, absolute plus relative. Default: 0.001, or 0.02 for float16.
    :param python: The interpreter that has PyTorch or TensorFlow. It does not need this package.
    :param dynamic_axes: Such as ``{"ids": {0: "batch", 1: "tokens"}}``; ``{}`` for none. Default: the batch.
    :param input_names: Names for the inputs, in order.
    :param output_names: Names for the outputs, in order.
    :param external_weights: Keep the weights in a file beside the graph.
    :param compare_speed: Also time the source framework against ONNX Runtime.
    :param batch_axes: The axis that counts samples, or ``None``, by input or output name. Default: inferred.
    :param custom_ops: Libraries of custom operators that the model needs, as paths or URLs.
    """

    template_fields: Sequence[str] = (
        *DataOperator.template_fields,
        *DATA_TEMPLATES,
        "model",
        "inputs",
        "shapes",
        "python",
        "custom_ops",
    )
    step_class = "steps.export.step:ExportStep"

    def __init__(
        self,
        *,
        model: Any = None,
        model_factory: Callable[[], Any] | None = None,
        inputs: Any = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        opset: int = DEFAULT_OPSET,
        tolerance: float | None = None,
        python: str | None = None,
        dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        external_weights: bool = False,
        compare_speed: bool = False,
        batch_axes: Mapping[str, int | None] | None = None,
        custom_ops: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.model_factory = model_factory
        self.inputs = inputs
        self.shapes = shapes
        self.batch_axes = batch_axes
        self.custom_ops = custom_ops
        self.opset = opset
        self.tolerance = tolerance
        self.python = python
        self.dynamic_axes = dynamic_axes
        self.input_names = input_names
        self.output_names = output_names
        self.external_weights = external_weights
        self.compare_speed = compare_speed

    def model_name(self, store: Store) -> str | None:
        return str(self.name) if self.name else super().model_name(store)
