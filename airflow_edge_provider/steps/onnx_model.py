"""What export, optimize and quantize share to run an ONNX model and compare its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from airflow_edge_provider.accuracy.gate import (
    NOTHING_COMPARED_REMEDY,
    randomness_remedy,
)
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.engine.step import Source
from airflow_edge_provider.records import Accuracy, Code

_TOLERANCE_HELP = "Allowed difference, absolute plus relative. Default: 0.001, or 0.02 for float16."
Tolerance = Annotated[float | None, Field(ge=0, allow_inf_nan=False, description=_TOLERANCE_HELP)]


class OnnxModelOptions(DataOptions):
    custom_ops: list[Source] = Field(
        [], description="Libraries of custom operators that the model needs, as paths or URLs."
    )


def remedy_in_source(accuracy: Accuracy, random_operators: Sequence[str]) -> str | None:
    """For a check that no build could pass, since the cause lies in the source model or the data."""
    if Code.NOTHING_COMPARED in accuracy.codes:
        return NOTHING_COMPARED_REMEDY
    if Code.NO_FINITE_VALUE in accuracy.codes:
        return "give real inputs on which the source's outputs are finite; a mask must not hide every value"
    return randomness_remedy(random_operators) if random_operators else None
