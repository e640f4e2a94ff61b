"""Outputs that are too large to keep whole, cut down to what their task needs.

The device and the worker's reference run the same code, so that both sides of a check lose the same.
"""

from __future__ import annotations

from typing import Literal, TypedDict

import numpy as np

from .batches import Feed
from .task import WorkError


class Reduction(TypedDict):
    """``classes`` keeps each pixel's best class. ``anchors`` zeroes a detector's rows that hold no object."""

    kind: Literal["classes", "anchors"]
    output: str
    axis: int  # of the classes, or of an anchor's values
    scores: tuple[int, int]  # for anchors: the range of values of which one must reach the floor
    floor: float
    whole_batches: int  # the first ones stay as they are, since the layout is read from their values


def reduced(outputs: Feed, reduction: Reduction, batch: int) -> Feed:
    name, axis = reduction["output"], reduction["axis"]
    if batch < reduction["whole_batches"]:
        return outputs
    values = outputs[name]
    if not np.isfinite(values).all():
        raise WorkError(
            f"output {name!r} holds NaN or infinity in batch {batch}, which reducing it would hide",
            "repair the model; to look at whole outputs, run fewer samples with max_samples",
        )
    if reduction["kind"] == "classes":
        return {**outputs, name: values.argmax(axis).astype(np.int16)}
    scores = values[(slice(None),) * axis + (slice(*reduction["scores"]),)]
    kept = scores.max(axis, keepdims=True) >= reduction["floor"]
    return {**outputs, name: np.where(kept, values, values.dtype.type(0))}
