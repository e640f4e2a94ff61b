"""The one head that fits a model. None is forced: where none fits, or several, the user is asked."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.heads.base import (
    THRESHOLD,
    Candidate,
    Clues,
    are_scores,
    corners_of,
    units_of,
)
from airflow_edge_provider.accuracy.heads.boxes import find_boxes, find_rtdetr
from airflow_edge_provider.accuracy.heads.decoder import HeadDecoder
from airflow_edge_provider.accuracy.heads.detr import find_detr
from airflow_edge_provider.accuracy.heads.head import LAYOUTS, Head
from airflow_edge_provider.accuracy.heads.ssd import find_ssd
from airflow_edge_provider.accuracy.heads.yolo import find_yolo, find_yolox
from airflow_edge_provider.accuracy.overlaps import iou
from airflow_edge_provider.agent.batches import Outputs
from airflow_edge_provider.errors import InputError

if TYPE_CHECKING:
    from airflow_edge_provider.data.samples import Sample

_FINDERS = {
    "boxes": find_boxes,
    "detr": find_detr,
    "rtdetr": find_rtdetr,
    "ssd": find_ssd,
    "yolo": find_yolo,
    "yolox": find_yolox,
}
_OTHER_WAYS = "to a mapping that states the head, or to a package.module:function that gives its boxes"
_MOST_BOXES, _MIN_BOXES = 200, 5  # that are held against the labels
_OVERLAPS = np.array([0.5, 0.6, 0.7, 0.8, 0.9])
_OTHER_UNIT = 1.2  # boxes that are off by a smaller factor are only inexact
LEAD = 0.2  # in the share of boxes on a labelled object, that one reading needs over another


class UnclearHeadError(InputError):
    """A layout may fit, but these outputs do not show which."""

    fits = True  # false where only the shapes allow one


def candidates(clues: Clues, layout: str | None = None) -> list[Candidate]:
    """Those that fit. A head that explains more outputs wins over one that explains fewer."""
    finders = [_FINDERS[layout]] if layout else _FINDERS.values()
    found = [candidate for find in finders for candidate in find(replace(clues, stated=bool(layout)))]
    if clues.task not in (None, "detection"):
        found = [candidate for candidate in found if candidate.head.task == clues.task]
    found = [_with_keypoint_units(each, clues) for each in found]
    used = [HeadDecoder(each.layout, each.head, clues).outputs for each in found]
    return [
        each
        for each, outputs in zip(found, used, strict=True)
        if len(outputs) == max(map(len, used)) and (layout or not _leaves_scores(each, outputs, clues))
    ]


def with_units_seen(decoder: HeadDecoder, clues: Clues) -> Head:
    """Its head, with the units that the values of these runs show."""
    head = decoder.head
    samples = [rows for run in clues.runs for rows in decoder.rows(run, decoder.samples(run))]
    boxes = np.vstack([rows["boxes"] for rows in samples])
    if head.units == "original" or head.box_format == "yolox" or not boxes.any():
        return head
    head = head.changed(units=units_of(boxes[boxes.any(1)]))
    if not head.keypoints:
        return head
    values = np.vstack([rows["keypoints"] for rows in samples]).reshape(-1, head.keypoint_values)
    own = units_of(values[:, :2])
    return head.changed(keypoint_units=None if own == head.units else own)


def _with_keypoint_units(candidate: Candidate, clues: Clues) -> Candidate:
    """Ultralytics' earlier TFLite files have boxes as fractions, but keypoints in pixels."""
    if not candidate.head.keypoints:
        return candidate
    return candidate._replace(head=with_units_seen(HeadDecoder(*candidate[:2], clues), clues))


def _leaves_scores(candidate: Candidate, used: Sequence[str], clues: Clues) -> bool:
    """Whether another output may hold more scores or the classes of the same rows."""
    run = clues.runs[0]
    shape = run[used[0]].shape
    rows = shape[2 if candidate.head.columns_first else 1] if len(shape) == 3 else None
    others = (array for name, array in run.items() if name not in used and array.dtype.kind == "f")
    return any(array.ndim == 3 and rows in array.shape[1:] and are_scores(array) for array in others)


def choose_head(clues: Clues, layout: str | None, labelled: Sequence[Sample]) -> tuple[Candidate, bool]:
    """The head, and whether it took the labels to choose it. ``labelled`` is empty without labelled boxes."""
    found = candidates(clues, layout)
    if not found:
        raise _none_fits(clues, layout)
    seen = [_Seen.of(each, clues, labelled) for each in found] if labelled else []
    best = 0
    if len(found) > 1:
        shares = [each.share_on_labels(each.boxes) for each in seen] or [0, 0]
        best, (second, first) = int(np.argmax(shares)), sorted(shares)[-2:]
        if first < second + LEAD:
            raise _several_fit(found)
    if seen and not layout and (better := seen[best].better_reading()):
        raise UnclearHeadError(
            f"the outputs look like {found[best].description}, but the boxes meet the labels only {better}",
            f"set decode to a mapping that states the head; it was read as {_as_json(found[best])}",
        )
    return found[best], len(found) > 1


def _as_json(candidate: Candidate) -> str:
    return json.dumps(candidate.head.to_mapping())


def _none_fits(clues: Clues, layout: str | None) -> InputError:
    outputs = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in clues.runs[0].items())
    cause = f"the model's outputs ({outputs}) cannot be read as {layout or clues.task or 'detection'}"
    if possible := [name for name in LAYOUTS if candidates(clues, name)]:
        names = " or ".join(possible)
        error = UnclearHeadError(
            f"{cause}; their shapes allow {names}, but their values do not show it",
            f"set decode to {names}, {_OTHER_WAYS}",
        )
        error.fits = False
        return error
    return InputError(f"{cause}: it is none of {', '.join(LAYOUTS)}", f"set decode {_OTHER_WAYS}")


def _several_fit(found: Sequence[Candidate]) -> InputError:
    names = [each.layout for each in found]
    choices = [each.layout if names.count(each.layout) == 1 else _as_json(each) for each in found]
    readings = "; or ".join(f"{each.layout} ({each.description})" for each in found)
    return UnclearHeadError(
        f"several layouts fit the outputs: {readings}", f"set decode to {' or '.join(choices)}"
    )


class _Seen(NamedTuple):
    """The boxes that a head finds in the first samples, in the input's pixels, and the labels of each."""

    boxes: np.ndarray
    labels: np.ndarray  # [boxes, most objects in a sample, 4]
    box_format: str

    @classmethod
    def of(cls, candidate: Candidate, clues: Clues, labelled: Sequence[Sample]) -> _Seen:
        decoder = HeadDecoder(candidate.layout, candidate.head.boxes_only(), clues)
        pairs: list[tuple[np.ndarray, np.ndarray]] = []
        for sample, boxes in _found_boxes(decoder, clues, labelled):
            if len(pairs) >= _MOST_BOXES:
                break
            if sample.geometry and sample.boxes:
                objects = sample.geometry.to_input(sample.boxes.xyxy)
                pairs += [(box, objects) for box in sample.geometry.to_input(boxes)]
        labels = np.full((len(pairs), max((len(objects) for _, objects in pairs), default=0), 4), -1.0)
        for row, (_, objects) in zip(labels, pairs, strict=True):
            row[: len(objects)] = objects
        return cls(np.reshape([box for box, _ in pairs], (-1, 4)), labels, candidate.head.box_format)

    def share_on_labels(self, boxes: np.ndarray) -> float:
        if len(boxes) < _MIN_BOXES:
            return 0
        return float(np.mean(iou(boxes[:, None], self.labels).max(1, initial=0)[:, None] >= _OVERLAPS))

    def better_reading(self) -> str | None:
        """Another order, format or scale of the four numbers, if the labels clearly prefer one."""
        # Of so many readings, one suits a few boxes by chance.
        least = self.share_on_labels(self.boxes) + LEAD + 0.5 / np.sqrt(max(len(self.boxes), 1))
        if least > 1 or not (objects := self.labels[self.labels[..., 2] > 0]).size:
            return None
        low, high = self.boxes[:, :2], self.boxes[:, 2:]
        numbers = self.boxes if self.box_format == "xyxy" else np.hstack([(low + high) / 2, high - low])
        readings = {}
        for order, box_format in product(permutations(range(4)), ("xyxy", "cxcywh", "xywh")):
            boxes, words = (
                corners_of(numbers[:, order], box_format),
                f"as {box_format} in the order {list(order)}",
            )
            scale = objects.mean() / max(boxes.mean(), 1e-9)
            readings[words] = self.share_on_labels(boxes)
            if not 1 / _OTHER_UNIT < scale < _OTHER_UNIT:
                readings[f"{words}, times about {scale:.2g}"] = self.share_on_labels(boxes * scale)
        best = max(readings, key=readings.__getitem__)
        return best if readings[best] >= least else None


def _found_boxes(
    decoder: HeadDecoder, clues: Clues, labelled: Sequence[Sample]
) -> Iterator[tuple[Sample, np.ndarray]]:
    start = 0
    for run in clues.runs:
        samples = labelled[
            start : start + (run.samples if isinstance(run, Outputs) else decoder.samples(run))
        ]
        start += len(samples)
        decoded = decoder.decode(run, [sample.geometry for sample in samples], THRESHOLD)
        yield from zip(samples, (each.found.boxes for each in decoded), strict=True)
