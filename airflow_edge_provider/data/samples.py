"""An image or a sentence besides its arrays: its name, its place in the input, and its labels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

LabelKind = Literal["values", "boxes", "masks"]


@dataclass(frozen=True, slots=True)
class Geometry:
    """Where an image lies in the model's input: ``input = original * scale + (left, top)``."""

    width: int  # of the upright original
    height: int
    input_width: int
    input_height: int
    scale_x: float
    scale_y: float
    left: int = 0  # negative for a crop, positive for a letterbox
    top: int = 0

    def to_original(self, xyxy: np.ndarray) -> np.ndarray:
        """Boxes in the input's pixels, as boxes within the original image."""
        moved = (xyxy - np.array([self.left, self.top] * 2)) / np.array([self.scale_x, self.scale_y] * 2)
        return moved.clip(0, [self.width, self.height] * 2)


Prepared = tuple[dict[str, np.ndarray], Geometry | None]  # one sample by input name, without a batch axis


@dataclass(frozen=True, slots=True)
class Boxes:
    """The labelled objects of one image, in the original's pixels."""

    xyxy: np.ndarray
    category_ids: np.ndarray  # as in the label file
    crowd: np.ndarray
    area: np.ndarray


def _nothing() -> None:
    return None


@dataclass(frozen=True, slots=True)
class Sample:
    """The image and the mask are read when they are called for, at the original size."""

    name: str
    text: str | None = None
    geometry: Geometry | None = None
    boxes: Boxes | None = None
    image: Callable[[], Image | None] = _nothing
    mask: Callable[[], np.ndarray | None] = _nothing
