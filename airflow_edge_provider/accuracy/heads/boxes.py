"""Layouts with one score and one class in each row: as corners, as RT-DETR's centres, or as TensorFlow's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.answers import is_whole
from airflow_edge_provider.accuracy.heads.base import (
    THRESHOLD,
    Candidate,
    Clues,
    are_corners,
    corners_of,
    lie_inside,
    stacked_rows,
    units_of,
)
from airflow_edge_provider.accuracy.heads.decoder import HeadDecoder
from airflow_edge_provider.accuracy.heads.extras import extra_columns, prototypes_of
from airflow_edge_provider.accuracy.heads.head import EXTRAS, Head
from airflow_edge_provider.accuracy.overlaps import iou
from airflow_edge_provider.agent.batches import Feed, Outputs

_EVERY_ANCHOR = 1000  # no model keeps more rows than this after NMS
_TENSORFLOW_NAMES = ("detection_boxes", "TFLite_Detection")
_UNITS = {"pixels": "pixels", "fractions": "fractions of the input", "original": "the original's pixels"}


class _Columns(NamedTuple):
    box: int  # the first of four
    score: int
    label: int | None
    image: int | None = None


# By the number of columns, once the outputs are joined with the boxes first.
_ORDERS = {
    5: [_Columns(0, 4, None)],
    6: [_Columns(0, 4, 5), _Columns(0, 5, 4), _Columns(2, 1, 0)],
    7: [_Columns(1, 6, 5, 0), _Columns(3, 2, 1, 0)],
}


class _Table(NamedTuple):
    """A head whose scores and classes fit, with the rows of all runs. It may have none."""

    head: Head
    numbers: np.ndarray  # of the boxes
    scores: np.ndarray


def find_boxes(clues: Clues) -> Iterator[Candidate]:
    """Corners, score and class, in one output or several. Their number varies, or they are padded."""
    for head, numbers, scores in _tables(clues):
        centred = bool(head.angle) and not are_corners(numbers)
        if not (centred or are_corners(numbers) or not len(numbers)):
            continue
        y_first = _is_tensorflows(head, clues)
        if y_first and not clues.stated:
            continue  # that is ``ssd``
        corners = corners_of(numbers) if centred else numbers
        if clues.stated or clues.row_units or lie_inside(corners, scores, head.units, clues):
            head = head.changed(
                axis_order="yx" if y_first else "xy", box_format="cxcywh" if centred else "xyxy"
            )
            head = head.changed(units=clues.row_units or head.units, nms=_needs_nms(head, clues))
            yield Candidate("boxes", head, _describe(head))


def find_rtdetr(clues: Clues) -> Iterator[Candidate]:
    """Ultralytics' RT-DETR: centre and size as fractions, score and class, in one output."""
    stated = clues.stated or "rtdetr" in clues.head_name.lower()
    for head, numbers, scores in _tables(clues):
        name = head.boxes.removesuffix("[0:4]")
        if (head.scores, head.classes, head.units) != (f"{name}[4]", f"{name}[5]", "fractions"):
            continue
        plausible = not are_corners(numbers) and lie_inside(corners_of(numbers), scores, "fractions", clues)
        if head.task == "detection" and numbers.min() >= 0 and (stated or plausible):
            yield Candidate("rtdetr", head.changed(box_format="cxcywh"), "RT-DETR's rows of centres")


def find_tensorflow_rows(clues: Clues) -> Iterator[Candidate]:
    """Top, left, bottom and right. Values cannot show that order, so ``boxes`` may fit too."""
    for head, numbers, _ in _tables(clues):
        its_shapes = head.units == "fractions" and head.count and "[" not in head.boxes + head.scores
        if are_corners(numbers) and (clues.stated or its_shapes or _is_tensorflows(head, clues)):
            head = head.changed(axis_order="yx")
            yield Candidate("ssd", head, _describe(head))


def _is_tensorflows(head: Head, clues: Clues) -> bool:
    by_name = head.units == "fractions" and head.boxes.startswith(_TENSORFLOW_NAMES)
    return by_name or clues.head_name == "TFLite_Detection_PostProcess"


def _describe(head: Head) -> str:
    return (
        f"decoded boxes, {head.axis_order[0]} first, in {_UNITS[head.units]}{', before NMS' * bool(head.nms)}"
    )


def _needs_nms(head: Head, clues: Clues) -> bool:
    """A model that has chosen its boxes gives them best first, or at least not on top of each other."""
    decoder = HeadDecoder("boxes", head, clues)
    for run in clues.runs:
        for rows in decoder.rows(run, decoder.samples(run)):
            scores = rows["scores"][:, 0]
            if head.angle or (np.diff(scores) <= 0).all():
                continue
            if len(scores) > _EVERY_ANCHOR:
                return True
            boxes, classes = (
                t[scores >= THRESHOLD] for t in (rows["boxes"], rows.get("classes", 0 * rows["scores"]))
            )
            if np.triu((iou(boxes[:, None], boxes[None]) > 0.7) & (classes == classes.T), 1).any():
                return True
    return False


def _tables(clues: Clues) -> list[_Table]:
    """Where no reading has a row, a known detector has found nothing, and the first one serves."""
    found, empty = [], []
    for head in _heads(clues):
        decoder = HeadDecoder("boxes", head, clues)
        if not all(map(decoder.fits, clues.runs)):
            continue
        samples = [rows for run in clues.runs for rows in decoder.rows(run, decoder.samples(run))]
        rows = {role: np.vstack([sample[role] for sample in samples]) for role in head.row_places}
        table = _Table(head.changed(units=units_of(rows["boxes"])), rows["boxes"], rows["scores"][:, 0])
        if not len(table.scores):
            empty += [table] if clues.stated or _is_padded(decoder, head, clues) else []
        elif _holds_objects(rows) and (clues.stated or not _is_plain_vector(decoder, head, clues)):
            found.append(table)
    if scored := [table for table in found if not is_whole(table.scores)]:
        return scored
    return found[:1] if found and clues.stated else empty[:1] if clues.stated or clues.task else []


def _is_padded(decoder: HeadDecoder, head: Head, clues: Clues) -> bool:
    return bool(head.count) or all(len(np.unique(run[decoder.outputs[0]])) <= 2 for run in clues.runs)


def _holds_objects(rows: Mapping[str, np.ndarray]) -> bool:
    numbers = (rows[role] for role in ("classes", "image") if role in rows)
    return bool(rows["scores"][:, 0].max() <= 1.01) and all(map(is_whole, numbers))


def _is_plain_vector(decoder: HeadDecoder, head: Head, clues: Clues) -> bool:
    """Five numbers for each sample may be anything; rows that vary in number are boxes."""
    return not head.classes and all(_is_one_row_each(run, decoder.outputs[0]) for run in clues.runs)


def _heads(clues: Clues) -> Iterator[Head]:
    """All that the shapes allow."""
    runs = clues.runs
    numeric = [name for name, array in runs[0].items() if array.dtype.kind in "fiu" and array.ndim]
    may_have_extras = clues.task in EXTRAS or bool(prototypes_of(clues))
    for name in numeric:
        if any(run[name].ndim not in (2, 3) for run in runs):
            continue
        width = runs[0][name].shape[-1]
        if (
            may_have_extras
            and width > 6
            and runs[0][name].ndim == 3
            and (extras := extra_columns(clues, name, stacked_rows(runs, name), 6))
        ):
            yield _head([name], width, _ORDERS[6][0], None).changed(**extras)
        if 4 <= width <= 7 and clues.task in (None, "detection"):
            yield from _joined_heads(runs, name, [other for other in numeric if other != name])


def _joined_heads(runs: Sequence[Feed], name: str, numeric: Sequence[str]) -> Iterator[Head]:
    """With the boxes in this output, and what it lacks in others. Those that use more outputs come first."""
    width = runs[0][name].shape[-1]
    others = [other for other in numeric if _share_rows(runs, name, other)]
    counter = next((other for other in numeric if other not in others and _counts(runs, other, name)), None)
    for joined in range(min(max(6 - width, 0), len(others)), -1, -1):
        for chosen in permutations(others, joined):
            for columns in _ORDERS.get(width + joined, [])[: 1 if joined else None]:
                yield _head([name, *chosen], width, columns, counter)


def _head(names: Sequence[str], width: int, columns: _Columns, counter: str | None) -> Head:
    """The first output has ``width`` columns, and each other one."""
    places = [*(f"{names[0]}[{column}]" for column in range(width)), *names[1:]]
    return Head(
        boxes=names[0] if width == 4 else f"{names[0]}[{columns.box}:{columns.box + 4}]",
        scores=places[columns.score],
        classes=None if columns.label is None else places[columns.label],
        image=None if columns.image is None else places[columns.image],
        count=counter,
    )


def _share_rows(runs: Sequence[Feed], table: str, name: str) -> bool:
    return all(run[name].shape in (run[table].shape[:-1], (*run[table].shape[:-1], 1)) for run in runs)


def _counts(runs: Sequence[Feed], name: str, table: str) -> bool:
    """Whether the output could say how many of each sample's rows in the table are no padding."""
    return runs[0][table].ndim == 3 and all(
        run[name].size == len(run[table])
        and is_whole(run[name])
        and 0 <= run[name].min() <= run[name].max() <= run[table].shape[1]
        for run in runs
    )


def _is_one_row_each(run: Feed, name: str) -> bool:
    return run[name].ndim == 2 and (not isinstance(run, Outputs) or run.axes[name] is not None)
