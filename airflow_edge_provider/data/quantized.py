"""Integer inputs and outputs that stand for real numbers, by a scale and a zero point in the model's file.

Data is read, and outputs are judged, as those real numbers. Only the runtime sees the integers, so that
a float reference gets the values from before the rounding.
"""

from __future__ import annotations

from collections.abc import Sequence

from airflow_edge_provider.records import Details, TensorSpec


class QuantizedSpec(TensorSpec):
    stored_as: str  # its type in the file
    scale: float
    zero_point: float


def real_specs(specs: Sequence[TensorSpec], details: Details) -> list[TensorSpec]:
    """The specs, with each quantized tensor as float32."""
    # A file that we converted has its ONNX model's types as its specs.
    scales = {} if "mapping" in details else details.get("quantization", {})
    return [
        QuantizedSpec(
            name=spec.name, shape=spec.shape, dtype="float32", stored_as=spec.dtype, **scales[spec.name]
        )
        if "int" in spec.dtype and spec.name in scales
        else spec
        for spec in specs
    ]
