"""SSD's layouts: scores with a background for each anchor, or the rows of TensorFlow's post-processing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from airflow_edge_provider.accuracy.answers import are_probabilities, softmax
from airflow_edge_provider.accuracy.heads.base import (
    Candidate,
    Clues,
    are_corners,
    lie_inside,
    scores_beside_boxes,
    units_of,
)
from airflow_edge_provider.accuracy.heads.boxes import find_tensorflow_rows
from airflow_edge_provider.accuracy.heads.head import Head

_NMS_IOU = 0.45  # as in the SSD paper


def find_ssd(clues: Clues) -> Iterator[Candidate]:
    yield from find_tensorflow_rows(clues)
    for scores, boxes, values, corners in scores_beside_boxes(clues):
        are_logits, units = values.min() < 0, units_of(corners)
        if values.shape[1] < 2 or not are_corners(corners) or not (are_logits or are_probabilities(values)):
            continue
        best = (softmax(values) if are_logits else values)[:, 1:].max(1)
        if clues.stated or (np.mean(values.argmax(1) == 0) > 0.5 and lie_inside(corners, best, units, clues)):
            head = Head(boxes=boxes, scores=scores, background="first", nms=_NMS_IOU)
            head = head.changed(units=units, activation="softmax" if are_logits else "none")
            yield Candidate("ssd", head, "SSD's scores with the background first, and corners")
