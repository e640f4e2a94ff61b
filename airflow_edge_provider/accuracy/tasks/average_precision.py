"""COCO's average precision, for any kind of overlap. Of an image, only scores and overlaps are kept."""

from __future__ import annotations

import contextlib
import io
from typing import Any

import numpy as np


class AveragePrecision:
    def __init__(self, most: int = 100) -> None:
        """``most`` detections count for each image and category."""
        self._most = most
        self._overlaps: list[np.ndarray] = []
        self._found = [np.zeros((0, 4))]  # image, category, row and score
        self._objects = [np.zeros((0, 5))]  # image, category, column, crowd and ignored

    def add(
        self,
        found: tuple[np.ndarray, np.ndarray],
        labelled: tuple[np.ndarray, np.ndarray, np.ndarray],
        overlaps: np.ndarray,
    ) -> None:
        """One image: categories and scores; categories, crowds and others to ignore; and each by each."""
        image = len(self._overlaps)
        self._overlaps.append(overlaps)
        for table, (categories, *rest) in ((self._found, found), (self._objects, labelled)):
            count = len(categories)
            table.append(np.column_stack([np.full(count, image), categories, np.arange(count), *rest]))

    def by_category(self) -> dict[int, float]:
        """Over overlaps of 0.5 to 0.95, for each category with a labelled object. Their mean is the mAP."""
        found, objects = np.vstack(self._found), np.vstack(self._objects)
        # One category at a time: pycocotools keeps a dict for each box, and visits every image for each.
        return {
            int(category): self._of(objects[objects[:, 1] == category], found[found[:, 1] == category])
            for category in np.unique(objects[~objects[:, 3:].any(1), 1])
        }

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
            return self._overlaps[image][np.ix_(rows, columns)] if rows and columns else []

        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
            # It ignores an object whose area is out of range, so an area of 1 marks those to ignore.
            labelled, detected = indexed(objects, "iscrowd", "area"), indexed(found, "score")
            evaluation = COCOeval(labelled, detected, "bbox")
            evaluation.computeIoU = overlaps
            evaluation.params.areaRng, evaluation.params.maxDets = [[0, 0.5]], [self._most]
            evaluation.evaluate()
            evaluation.accumulate()
        return float(evaluation.eval["precision"].mean())
