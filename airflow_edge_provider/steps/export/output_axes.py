"""Names for the dynamic axes of outputs, from how their sizes followed those of the inputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ModelProto

from airflow_edge_provider.data.axes import is_unnamed
from airflow_edge_provider.data.shapes import is_time
from airflow_edge_provider.onnx_graph.graph import all_nodes
from airflow_edge_provider.records import TensorSpec
from airflow_edge_provider.steps.export.check import Case

# With these, an output's size may depend on values: one box in each image would look like a batch.
_SIZED_BY_VALUES = {"NonMaxSuppression", "NonZero", "Unique", "Compress", "Loop"}
_FRAMES = "frames"


def name_output_axes(model: ModelProto, layout: Sequence[TensorSpec], cases: Sequence[Case]) -> None:
    """Exporters make up names such as ``Gemmlogits_dim_0`` wherever they lose track of a size."""
    if any(node.op_type in _SIZED_BY_VALUES for node in all_nodes(model)):
        return
    sizes = {
        name: [case.feed[spec.name].shape[axis] for case in cases]
        for spec in layout
        for axis, name in enumerate(spec.shape or ())
        if isinstance(name, str)
    }
    names: dict[str, str] = {}
    for output in model.graph.output:
        dimensions = output.type.tensor_type.shape.dim
        arrays = [case.expected.get(output.name) for case in cases]
        shapes = [array.shape for array in arrays if array is not None and array.ndim == len(dimensions)]
        for axis, dimension in enumerate(dimensions if len(shapes) == len(cases) else ()):
            made_up = not dimension.HasField("dim_value") and is_unnamed(dimension.dim_param or None)
            if made_up and (name := _name([shape[axis] for shape in shapes], sizes)):
                names[dimension.dim_param] = name
                dimension.dim_param = name
    # An exporter may use one name for several tensors.
    for value in (*model.graph.output, *model.graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param and dimension.dim_param in names:
                dimension.dim_param = names[dimension.dim_param]


def _name(seen: list[int], inputs: dict[str, list[int]]) -> str | None:
    """``seen`` is an axis's size in each case, as ``inputs`` has it for each axis that has a name."""
    if len(set(seen)) < 2:
        return None
    equal = [name for name, sizes in inputs.items() if sizes == seen]
    if equal:
        return equal[0] if len(equal) == 1 else None
    # A strided network shortens time: each length of the input then gives one number of frames.
    times = (sizes for name, sizes in inputs.items() if is_time(name))
    if _FRAMES not in inputs and any(
        len({*zip(sizes, seen, strict=True)}) == len({*sizes}) for sizes in times
    ):
        inputs[_FRAMES] = seen
        return _FRAMES
    return None
