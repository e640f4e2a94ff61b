"""Outputs as objects, by what a ``Head`` says of them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from airflow_edge_provider.accuracy.answers import as_floats, sigmoid, softmax
from airflow_edge_provider.accuracy.heads.base import Clues, Decoded, Decoder, Detections, Grid, corners_of
from airflow_edge_provider.accuracy.heads.head import Head
from airflow_edge_provider.accuracy.overlaps import enclosing_boxes, iou, rotated_iou
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.samples import Geometry
from airflow_edge_provider.errors import InputError

_PLACE = re.compile(r"(.+)\[(-?\d+)?(:)?(-?\d+)?\]", re.DOTALL)
_MOST_CANDIDATES, _MOST_BOXES, _MOST_MASKS = 1000, 300, 100
_STRIDES = (8, 16, 32)
_PROTOTYPE_STRIDE = 4
_REMEDY = "correct decode: a place is an output's name, alone or with its columns, as in y[0:4]"

Rows = dict[str, np.ndarray]  # one sample's columns, by the head's name for them


def _locate(place: str, run: Feed) -> tuple[str, slice]:
    if place in run or not (parts := _PLACE.fullmatch(place)):
        return place, slice(None)
    name, start, colon, stop = parts.groups()
    first, last = (None if text is None else int(text) for text in (start, stop))
    return name, slice(first, last if colon or first is None else first + 1 or None)


@cache
def yolox_cells(count: int, input_size: tuple[int, int] | None) -> np.ndarray | None:
    """Each anchor's column, row and stride. ``None`` where an input of that size has another count."""
    side = round(math.sqrt(count / sum(stride**-2 for stride in _STRIDES)))
    width, height = input_size or (side, side)
    cells = [(x, y, step) for step in _STRIDES for y in range(height // step) for x in range(width // step)]
    return np.array(cells, np.float32) if len(cells) == count > 0 else None


class HeadDecoder(Decoder):
    head: Head

    def __init__(self, name: str, head: Head, clues: Clues) -> None:
        """``InputError`` where the head does not fit the shapes of the outputs."""
        self.name, self.head, self.task, self._input_size = name, head, head.task, clues.input_size
        example = clues.runs[0]
        self._places = {role: _locate(place, example) for role, place in head.row_places.items()}
        names = [*(output for output, _ in self._places.values()), head.count, head.prototypes]
        self.outputs = tuple(dict.fromkeys(filter(None, names)))
        if missing := [output for output in self.outputs if output not in example]:
            raise InputError(
                f"decode names {missing[0]!r}, but the outputs are {', '.join(example)}", _REMEDY
            )
        self._widths = {role: table.shape[-1] for role, table in self._tables(example).items()}
        self._check_widths(example)
        width = self._widths["scores"]
        # Every anchor or query has a row, with a score for each class.
        self._is_grid = not head.classes and bool(head.nms or width > 1 or head.activation != "none")
        # The background keeps its number where the names of the classes include it.
        self._first_class = int(head.background == "first" and clues.class_count == width)
        if self._is_grid:
            self.class_count = width - bool(head.background) + self._first_class

    def _check_widths(self, example: Feed) -> None:
        head = self.head
        for role, width in self._widths.items():
            fits = width == (4 if role == "boxes" else 1)
            if role == "scores" and not head.classes:
                fits = width > bool(head.background)
            elif role == "keypoints":
                fits = width > 0 and width % head.keypoint_values == 0
            elif role == "mask_coefficients" and head.prototypes:
                shape = example[head.prototypes].shape
                fits = len(shape) == 4 and width in (shape[1], shape[3])
            if not fits:
                raise InputError(f"decode's {role}, {head.row_places[role]}, has {width} columns", _REMEDY)

    def _tables(self, run: Feed) -> Rows:
        """With the columns last."""
        arrays = {
            name: np.atleast_2d(run[name]) if role == "boxes" else run[name]
            for role, (name, _) in self._places.items()
        }
        if self.head.columns_first:
            arrays = {name: a.swapaxes(1, 2) if a.ndim == 3 else a for name, a in arrays.items()}
        rows = arrays[self._places["boxes"][0]].shape[:-1][:2]
        tables = {}
        for role, (name, columns) in self._places.items():
            array = arrays[name]
            if array.shape[: len(rows)] != rows or array.dtype.kind not in "fiub":
                raise InputError(f"output {name!r} does not have a row of numbers for each box", _REMEDY)
            tables[role] = array.reshape(*rows, math.prod(array.shape[len(rows) :]))[..., columns]
        return tables

    def columns(self, role: str) -> slice:
        """Where a part of the head, such as ``scores``, lies in its output."""
        return self._places[role][1]

    def fits(self, run: Feed) -> bool:
        try:
            self._check_widths(run)
            return self._widths == {role: table.shape[-1] for role, table in self._tables(run).items()}
        except InputError:
            return False

    def samples(self, run: Feed) -> int:
        boxes = run[self.outputs[0]]
        return len(boxes) if boxes.ndim > 2 else 1

    def rows(self, run: Feed, count: int) -> Iterator[Rows]:
        """Each sample's, without padding."""
        tables = {role: as_floats(table) for role, table in self._tables(run).items()}
        batched = tables["boxes"].ndim == 3 and len(tables["boxes"]) == count
        if not (batched or count == 1 or self.head.image):
            raise InputError(
                f"output {self.outputs[0]!r} mixes the boxes of {count} samples",
                "check one sample at a time: export the model with a batch of 1, or leave out shapes",
            )
        for index in range(count):
            rows = {role: t[index] if batched else t.reshape(-1, t.shape[-1]) for role, t in tables.items()}
            if not self._is_grid:
                real = rows["boxes"].any(1) & ((rows["scores"][:, 0] > 0) | (self.head.activation != "none"))
                if self.head.classes:
                    real &= rows["classes"][:, 0] >= 0
                if self.head.image and count > 1 and not batched:
                    real &= rows["image"][:, 0] == index
                if self.head.count:
                    real[int(as_floats(run[self.head.count]).ravel()[index]) :] = False
                rows = {role: table[real] for role, table in rows.items()}
            yield rows

    def decode(self, run: Feed, geometries: Sequence[Geometry | None], floor: float) -> Iterator[Decoded]:
        head = self.head
        for index, (rows, geometry) in enumerate(
            zip(self.rows(run, len(geometries)), geometries, strict=True)
        ):
            size = (geometry.input_width, geometry.input_height) if geometry else self._input_size
            boxes, scores = self._corners(rows["boxes"], size), self._scores(rows)
            chosen, classes = self._candidates(rows, scores, floor)
            found = Detections(boxes[chosen], scores[chosen, 0 if head.classes else classes], classes)
            if head.angle:
                found = found._replace(shapes=_rotated(found.boxes, rows["angle"][chosen]))
            if head.nms_iou:
                kept = _suppress(found, head.nms_iou)
                chosen, found = chosen[kept], found.where(kept)
            found = found._replace(classes=found.classes + self._first_class)
            found = self._placed(found, {role: rows[role][chosen] for role in rows}, geometry, size)
            if head.prototypes:
                found = found.where(np.arange(len(chosen))[:_MOST_MASKS])
                weights, prototypes = (
                    rows["mask_coefficients"][chosen],
                    as_floats(run[head.prototypes][index]),
                )
                found = self._with_masks(found, weights, prototypes, geometry, size)
            lowest = 0 if self._is_grid or head.nms else float(scores.min(initial=1))
            yield Decoded(found, Grid(boxes, scores) if self._is_grid else None, lowest)

    def _scale(self, size: tuple[int, int] | None, units: str | None = None) -> np.ndarray:
        return np.array(size if size and (units or self.head.units) == "fractions" else (1, 1), np.float32)

    def _corners(self, numbers: np.ndarray, size: tuple[int, int] | None) -> np.ndarray:
        head = self.head
        numbers = numbers[:, [1, 0, 3, 2]] if head.axis_order == "yx" else numbers
        if head.box_format == "yolox":
            if (cells := yolox_cells(len(numbers), size)) is None:
                raise InputError(
                    f"{len(numbers)} rows are not YOLOX's anchors for the input", "correct decode"
                )
            sizes = np.exp(numbers[:, 2:].clip(max=20))
            return corners_of(np.hstack([numbers[:, :2] + cells[:, :2], sizes]) * cells[:, 2:])
        return corners_of(numbers, head.box_format) * np.tile(self._scale(size), 2)

    def _scores(self, rows: Rows) -> np.ndarray:
        head, scores = self.head, rows["scores"]
        if head.activation != "none":
            scores = softmax(scores) if head.activation == "softmax" else sigmoid(scores)
        if head.background:
            scores = scores[:, 1:] if head.background == "first" else scores[:, :-1]
        if head.objectness:
            return scores * (sigmoid(rows["objectness"]) if head.activation != "none" else rows["objectness"])
        return scores

    def _candidates(self, rows: Rows, scores: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their classes, the best first."""
        head, over = self.head, scores > floor
        if head.activation == "softmax" and not head.nms:  # a query is one object
            over &= np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
        chosen, classes = np.nonzero(over)
        most = _MOST_CANDIDATES if head.nms else _MOST_BOXES if self._is_grid else None
        order = np.argsort(-scores[chosen, classes], kind="stable")[:most]
        if head.classes:
            classes = np.rint(rows["classes"][chosen, 0]).astype(int)
        return chosen[order], classes[order]

    def _placed(
        self, found: Detections, rows: Rows, geometry: Geometry | None, size: tuple[int, int] | None
    ) -> Detections:
        """In the original image, with its keypoints or corners."""
        head = self.head
        move = geometry.from_input if geometry and head.units != "original" else np.asarray
        if found.shapes is not None:
            corners = move(found.shapes)
            return found._replace(boxes=enclosing_boxes(corners), shapes=corners)
        if head.keypoints:
            count = self._widths["keypoints"] // head.keypoint_values
            values = rows["keypoints"].reshape(-1, count, head.keypoint_values)
            points = values[..., [1, 0] if head.axis_order == "yx" else [0, 1]]
            points = points * self._scale(size, head.keypoint_units)
            visible = values[..., 2:] if head.keypoint_values == 3 else np.ones_like(points[..., :1])
            found = found._replace(shapes=np.concatenate([move(points), visible], -1))
        return found._replace(boxes=move(found.boxes))

    def _with_masks(
        self,
        found: Detections,
        weights: np.ndarray,
        prototypes: np.ndarray,
        geometry: Geometry | None,
        size: tuple[int, int] | None,
    ) -> Detections:
        prototypes = prototypes if len(prototypes) == weights.shape[1] else np.moveaxis(prototypes, 2, 0)
        boxes = found.boxes
        if geometry is None:
            width, height = size or (_PROTOTYPE_STRIDE * side for side in prototypes.shape[:0:-1])
            geometry = Geometry(width, height, width, height, 1, 1)
            boxes = (
                boxes * [width, height, width, height]
                if not size and self.head.units == "fractions"
                else boxes
            )
        masks = np.empty(len(boxes), object)
        for index, logits in enumerate(np.tensordot(weights[: len(boxes)], prototypes, 1)):
            masks[index] = _mask(logits, boxes[index], geometry)
        return found._replace(shapes=masks)


def _mask(logits: np.ndarray, box: np.ndarray, geometry: Geometry) -> Any:
    """The pixels of the box, in the original image, where a map over the input is positive."""
    from PIL import Image
    from pycocotools.mask import encode

    mask = np.zeros((geometry.height, geometry.width), np.uint8, order="F")
    left, top, right, bottom = edges = np.rint(geometry.clip(box)).astype(int).tolist()
    if right > left and bottom > top:
        in_input = np.reshape(edges, (2, 2)) * (geometry.scale_x, geometry.scale_y) + (
            geometry.left,
            geometry.top,
        )
        in_map = in_input / (geometry.input_width, geometry.input_height) * logits.shape[::-1]
        part = Image.fromarray(logits).transform(
            (right - left, bottom - top),
            Image.Transform.EXTENT,
            in_map.ravel().tolist(),
            Image.Resampling.BILINEAR,
        )
        mask[top:bottom, left:right] = np.asarray(part) > 0
    return encode(mask)


def _rotated(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The four corners of each box, turned about its centre."""
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    x, y = halves[:, :1] * [-1, 1, 1, -1], halves[:, 1:] * [-1, -1, 1, 1]
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([x * cos - y * sin, x * sin + y * cos], -1) + centres[:, None]


def _suppress(found: Detections, limit: float) -> np.ndarray:
    """What non-maximum suppression keeps within each class. The boxes come best first."""
    kept: list[int] = []
    alive = np.ones(len(found.scores), bool)
    for index in range(len(alive)):
        if alive[index] and len(kept) < _MOST_BOXES:
            kept.append(index)
            alive[index] = False
            rivals = np.flatnonzero(alive & (found.classes == found.classes[index]))
            if found.shapes is None:
                alive[rivals] = iou(found.boxes[index], found.boxes[rivals]) <= limit
            else:
                alive[rivals] = rotated_iou(found.shapes[[index]], found.shapes[rivals])[0] <= limit
    return np.array(kept, int)
