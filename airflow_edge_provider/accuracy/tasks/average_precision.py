"""COCO's average precision, for any kind of overlap. Of an image, only scores and overlaps are kept."""

from __future__ import annotations

import contextlib
import io
from array import array
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np

_LEAST_OVERLAP = 0.5  # a smaller one matches at none of COCO's thresholds


class _Table:
    """Rows of numbers in one buffer. An array for each image would take more memory than its rows."""

    def __init__(self, width: int) -> None:
        self._width, self._values = width, array("d")

    def add(self, image: int, *columns: np.ndarray) -> None:
        rows = np.column_stack([np.full(len(columns[0]), image, np.float64), *columns])
        self._values.frombytes(rows.tobytes())

    def rows(self) -> np.ndarray:
        return np.frombuffer(self._values).reshape(-1, self._width)


class AveragePrecision:
    def __init__(self, most: int = 100) -> None:
        """``most`` detections count for each image and category."""
        self._most = most
        self._images = 0
        self._overlaps = _Table(4)  # image, row, column and overlap
        self._found = _Table(4)  # image, category, row and score
        self._objects = _Table(5)  # image, category, column, crowd and ignored

    def add(
        self,
        found: tuple[np.ndarray, np.ndarray],
        labelled: tuple[np.ndarray, np.ndarray, np.ndarray],
        overlaps: np.ndarray,
    ) -> None:
        """One image: categories and scores; categories, crowds and others to ignore; and each by each."""
        rows, columns = np.nonzero(overlaps >= _LEAST_OVERLAP)
        self._overlaps.add(self._images, rows, columns, overlaps[rows, columns])
        for table, (categories, *rest) in ((self._found, found), (self._objects, labelled)):
            table.add(self._images, categories, np.arange(len(categories)), *rest)
        self._images += 1

    def by_category(self) -> dict[int, float]:
        """Over overlaps of 0.5 to 0.95, for each category with a labelled object. Their mean is the mAP."""
        found, objects = self._found.rows(), self._objects.rows()
        # One category at a time: pycocotools keeps a dict for each box, and visits every image for each.
        return {
            int(category): self._of(objects[objects[:, 1] == category], found[found[:, 1] == category])
            for category in np.unique(objects[~objects[:, 3:].any(1), 1])
        }

    def _overlaps_in(self, image: int, rows: list[int], columns: list[int]) -> list[list[float]]:
        table = self._overlaps.rows()
        own = table[bisect_left(table[:, 0], image) : bisect_right(table[:, 0], image)]
        known = {(row, column): overlap for _, row, column, overlap in own.tolist()}
        return [[known.get((row, column), 0.0) for column in columns] for row in rows]

    def _of(self, objects: np.ndarray, found: np.ndarray) -> float:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        images = [{"id": int(image)} for image in np.union1d(objects[:, 0], found[:, 0])]

        def indexed(rows: np.ndarray, *keys: str) -> COCO:
            annotations = [
                {"id": number, "image_id": int(image), "category_id": 0, "at": int(at), "area": 0}
                | dict(zip(keys, values, strict=True))
                for number, (image, _, at, *values) in enumerate(rows.tolist(), 1)  # 0 reads as "no match"
            ]
            coco = COCO()
            coco.dataset = {"images": images, "categories": [{"id": 0}], "annotations": annotations}
            coco.createIndex()
            return coco

        def overlaps(image: int, category: int) -> Any:
            best = sorted(detected.imgToAnns[image], key=lambda each: -each["score"])[: self._most]
            rows, columns = ([each["at"] for each in side] for side in (best, labelled.imgToAnns[image]))
            return np.array(self._overlaps_in(image, rows, columns)) if rows and columns else []

        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
            # It ignores an object whose area is out of range, so an area of 1 marks those to ignore.
            labelled, detected = indexed(objects, "iscrowd", "area"), indexed(found, "score")
            evaluation = COCOeval(labelled, detected, "bbox")
            evaluation.computeIoU = overlaps
            evaluation.params.areaRng, evaluation.params.maxDets = [[0, 0.5]], [self._most]
            evaluation.evaluate()
            evaluation.accumulate()
        return float(evaluation.eval["precision"].mean())
