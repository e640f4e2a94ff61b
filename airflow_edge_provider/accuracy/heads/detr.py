"""DETR's layout: logits and a box for each query."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from airflow_edge_provider.accuracy.answers import sigmoid, softmax
from airflow_edge_provider.accuracy.heads.base import (
    Candidate,
    Clues,
    are_corners,
    corners_of,
    lie_inside,
    scores_beside_boxes,
)
from airflow_edge_provider.accuracy.heads.head import Head


def find_detr(clues: Clues) -> Iterator[Candidate]:
    """Logits in one output, and the centre and size as fractions in another."""
    for scores, boxes, logits, numbers in scores_beside_boxes(clues):
        if not (logits.min() < 0 and numbers.min() >= 0 and numbers.max() <= 1):
            continue
        width = logits.shape[1]
        no_object = width > 1 and np.mean((logits.argmax(1) == width - 1) & (logits[:, -1] > 0)) > 0.3
        no_object = no_object or clues.class_count == width - 1
        best = (softmax(logits)[:, :-1] if no_object else sigmoid(logits)).max(1)
        # Most queries hold nothing. Other outputs of this shape, such as hidden states, do not show that.
        plausible = (
            (no_object or np.median(best) < 0.5)
            and not are_corners(numbers)
            and lie_inside(corners_of(numbers), best, "fractions", clues)
        )
        # These are the names in transformers, all of whose detectors have this layout.
        if clues.stated or plausible or (clues.task and (scores, boxes) == ("logits", "pred_boxes")):
            head = Head(
                boxes=boxes, scores=scores, box_format="cxcywh", units="fractions", activation="sigmoid"
            )
            head = head.changed(activation="softmax", background="last") if no_object else head
            yield Candidate("detr", head, f"DETR's logits and boxes, with a {head.activation}")
