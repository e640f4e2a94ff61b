"""The tasks whose objects have a shape beside their box: keypoints, a mask, or rotated corners."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from airflow_edge_provider.accuracy.heads.base import Detections
from airflow_edge_provider.accuracy.overlaps import (
    box_area,
    coco_iou,
    keypoint_sigmas,
    keypoint_similarity,
    rotated_iou,
)
from airflow_edge_provider.accuracy.tasks.detection import DetectionEvaluator
from airflow_edge_provider.data.samples import BODY_SHARE
from airflow_edge_provider.errors import InputError

if TYPE_CHECKING:
    from airflow_edge_provider.data.samples import Boxes, Sample

_VISIBLE = 0.5
_LOOSEST_SIGMA = 0.107  # COCO's, for a hip. The convention for a few keypoints would let them move anywhere.


class PoseEvaluator(DetectionEvaluator):
    objects, shape_metric, labelled_shapes, most_found = "poses", "pose_map", "keypoints", 20

    def _overlaps(self, ours: Detections, theirs: Detections) -> np.ndarray:
        """OKS over the keypoints that either model sees. One that only one of them sees counts as wrong."""
        assert ours.shapes is not None and theirs.shapes is not None
        if ours.shapes.shape[1] != theirs.shapes.shape[1]:
            raise InputError("the two models have different numbers of keypoints")
        left, right = ours.shapes[None], theirs.shapes[:, None]
        sigmas = keypoint_sigmas(left.shape[2]).clip(max=_LOOSEST_SIGMA)
        terms = keypoint_similarity((left - right)[..., :2], box_area(ours.boxes) * BODY_SHARE, sigmas)
        terms *= np.abs(left - right)[..., 2] < _VISIBLE
        seen = np.maximum(left[..., 2], right[..., 2]) >= _VISIBLE
        seen |= ~seen.any(-1, keepdims=True)
        return np.minimum(super()._overlaps(ours, theirs), ((terms * seen).sum(-1) / seen.sum(-1)).T)

    def _ignored(self, labels: Boxes) -> np.ndarray:
        return np.array([points is None or not points[:, 2].any() for points in labels.shapes], bool)

    def _label_overlaps(self, found: Detections, labels: Boxes, sample: Sample) -> np.ndarray:
        assert found.shapes is not None
        count, points = found.shapes.shape[1], found.shapes[:, None, :, :2]
        given = [np.zeros((count, 3)) if each is None else each for each in labels.shapes]
        if wrong := [len(each) for each in given if len(each) != count]:
            raise InputError(
                f"the labels of {sample.name} have {wrong[0]} keypoints, but the model gives {count}",
                "give labels of the model's own skeleton",
            )
        truth = np.reshape(given, (-1, count, 3))
        seen = truth[..., 2] > 0
        blank = seen.sum(1)[:, None] == 0
        # As in COCO, an object without keypoints takes the poses that lie around its box.
        low, high = labels.xyxy[:, None, :2], labels.xyxy[:, None, 2:]
        outside = points - points.clip(2 * low - high, 2 * high - low)
        offsets = np.where(blank[..., None], outside, points - truth[..., :2])
        terms = keypoint_similarity(offsets, labels.area, keypoint_sigmas(count))
        return (terms * (seen | blank)).sum(-1) / (seen | blank).sum(-1)


class InstanceEvaluator(DetectionEvaluator):
    objects, shape_metric, labelled_shapes = "masks", "mask_map", "outlines"

    def _overlaps(self, ours: Detections, theirs: Detections) -> np.ndarray:
        from pycocotools.mask import area

        assert ours.shapes is not None and theirs.shapes is not None
        left, right = (
            np.array([area(mask) == 0 for mask in side], bool) for side in (ours.shapes, theirs.shapes)
        )
        masks = coco_iou(list(ours.shapes), list(theirs.shapes), np.zeros(len(right)))
        return np.minimum(super()._overlaps(ours, theirs), np.where(left[:, None] & right, 1, masks))

    def _label_overlaps(self, found: Detections, labels: Boxes, sample: Sample) -> np.ndarray:
        assert found.shapes is not None
        masks = [
            _encoded(outline, box, sample) for outline, box in zip(labels.shapes, labels.xyxy, strict=True)
        ]
        return coco_iou(list(found.shapes), masks, labels.crowd)


class OrientedEvaluator(DetectionEvaluator):
    objects, shape_metric, labelled_shapes = "rotated boxes", "rotated_map", "four corners"

    def _overlaps(self, ours: Detections, theirs: Detections) -> np.ndarray:
        assert ours.shapes is not None and theirs.shapes is not None
        return rotated_iou(ours.shapes, theirs.shapes)

    def _label_overlaps(self, found: Detections, labels: Boxes, sample: Sample) -> np.ndarray:
        assert found.shapes is not None
        corners = [
            _outline(box) if own is None else own for own, box in zip(labels.shapes, labels.xyxy, strict=True)
        ]
        return rotated_iou(found.shapes, np.reshape(corners, (-1, 4, 2)))


def _outline(box: np.ndarray) -> np.ndarray:
    return box[[[0, 1], [2, 1], [2, 3], [0, 3]]]


def _encoded(outline: Any, box: np.ndarray, sample: Sample) -> Any:
    """From COCO's polygons or its run-length code. An object without an outline fills its box."""
    from pycocotools import mask

    assert sample.geometry
    size = sample.geometry.height, sample.geometry.width
    if not isinstance(outline, dict):
        return mask.merge(mask.frPyObjects(outline or [_outline(box).ravel().tolist()], *size))
    if tuple(outline["size"]) != size:
        raise InputError(
            f"a mask of {sample.name} has another size than the image", "label it at its own size"
        )
    return outline if isinstance(outline["counts"], str) else mask.frPyObjects(outline, *size)
