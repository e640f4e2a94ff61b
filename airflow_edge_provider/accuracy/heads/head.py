"""Where a detector's outputs hold their boxes. Options use this, so it imports no numpy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

LAYOUTS = ("boxes", "detr", "rtdetr", "ssd", "yolo", "yolox")
OBJECT_TASKS = ("detection", "pose", "instance_segmentation", "oriented_detection")
# What a head has beside boxes, scores and classes, by the task that it makes.
EXTRAS = {"pose": "keypoints", "instance_segmentation": "mask_coefficients", "oriented_detection": "angle"}
_PER_ROW = ("boxes", "scores", "classes", "objectness", "image", *EXTRAS.values())
_DEFAULT_NMS = 0.7


class Head(BaseModel):
    """A place is an output's name, alone or with its columns: ``scores``, ``y[4]`` or ``y[0:4]``.

    Users state one as a mapping, and each named layout is a function that finds one.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    boxes: str
    scores: str  # one column for each class; or a single one, beside ``classes``
    classes: str | None = None
    objectness: str | None = None
    image: str | None = None  # the row's sample, where one table holds a whole batch
    count: str | None = None  # an output that says how many rows of each sample are no padding
    keypoints: str | None = None
    keypoint_values: Literal[2, 3] = 3  # x and y, or also the visibility
    keypoint_units: Literal["pixels", "fractions"] | None = None  # where they are not the boxes'
    angle: str | None = None  # in radians, clockwise
    mask_coefficients: str | None = None
    prototypes: str | None = None  # an output
    columns_first: bool = False  # [samples, columns, rows]
    box_format: Literal["xyxy", "cxcywh", "xywh", "yolox"] = "xyxy"
    axis_order: Literal["xy", "yx"] = "xy"
    units: Literal["pixels", "fractions", "original"] = "pixels"  # of the input; or the original's pixels
    activation: Literal["none", "sigmoid", "softmax"] = "none"  # that the scores still need
    background: Literal["first", "last"] | None = None  # a column of the scores that is no class
    nms: bool | Annotated[float, Field(gt=0, le=1)] = False  # whether it is still needed, or its IoU

    @model_validator(mode="after")
    def _is_one_task(self) -> Self:
        if sum(getattr(self, name) is not None for name in EXTRAS.values()) > 1:
            raise ValueError("a head has only one of keypoints, mask_coefficients and angle")
        if (self.mask_coefficients is None) != (self.prototypes is None):
            raise ValueError("mask_coefficients and prototypes go together")
        return self

    @property
    def task(self) -> str:
        return next((task for task, name in EXTRAS.items() if getattr(self, name)), "detection")

    @property
    def row_places(self) -> dict[str, str]:
        return {name: place for name in _PER_ROW if (place := getattr(self, name))}

    @property
    def nms_iou(self) -> float | None:
        return _DEFAULT_NMS if self.nms is True else self.nms or None

    def changed(self, **fields: Any) -> Head:
        return self.model_copy(update=fields)

    def renamed(self, names: Mapping[str, str]) -> Head:
        """For a file whose outputs have other names."""
        places = self.row_places | {"count": self.count or "", "prototypes": self.prototypes or ""}
        changes = {
            role: new + place.removeprefix(old)
            for role, place in places.items()
            for old, new in names.items()
            if place == old or place.startswith(f"{old}[")
        }
        return self.changed(**changes)

    def boxes_only(self) -> Head:
        return self.changed(prototypes=None, keypoint_units=None, **dict.fromkeys(EXTRAS.values()))

    def to_mapping(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)
