"""An image, a clip or a sentence besides its arrays: its name, its place in the input, and its labels."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

LabelKind = Literal["values", "boxes", "masks", "text"]
# The tasks whose objects have a shape, by Ultralytics' names for them.
SHAPE_TASKS = {"pose": "pose", "segment": "instance_segmentation", "obb": "oriented_detection"}
BODY_SHARE = 0.53  # of its box, that a person covers in COCO; OKS needs an area where only a box is known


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
        return self.clip(self.from_input(xyxy))

    def from_input(self, points: np.ndarray) -> np.ndarray:
        """In the original's pixels. The last axis holds x and y, once or more."""
        pairs = points.shape[-1] // 2
        return (points - np.array([self.left, self.top] * pairs)) / np.array(
            [self.scale_x, self.scale_y] * pairs
        )

    def to_input(self, points: np.ndarray) -> np.ndarray:
        pairs = points.shape[-1] // 2
        return points * np.array([self.scale_x, self.scale_y] * pairs) + np.array(
            [self.left, self.top] * pairs
        )

    def clip(self, xyxy: np.ndarray) -> np.ndarray:
        return xyxy.clip(0, [self.width, self.height] * 2)


@dataclass(frozen=True, slots=True)
class Duration:
    """How long a clip is, and how much audio the model's input holds once that is cut or padded."""

    clip_s: float
    input_s: float
    masked: bool = False  # whether the model is told which part is padding


# One sample by input name, without a batch axis; and where the original lies in it.
Prepared = tuple[dict[str, np.ndarray], Geometry | Duration | None]


@dataclass(frozen=True, slots=True)
class Boxes:
    """The labelled objects of one image, in the original's pixels."""

    xyxy: np.ndarray
    category_ids: np.ndarray  # as in the label file
    crowd: np.ndarray
    area: np.ndarray
    # For each object, what the model's task needs, or None: keypoints as x, y and visibility; COCO's
    # polygons or run-length code; or four corners.
    shapes: Sequence[Any] = ()


class Word(NamedTuple):
    token: int  # its first, counted without padding
    start: int  # in the characters of the sample's text
    end: int


def word_spans(words: Sequence[str]) -> list[tuple[int, int]]:
    """Where each word starts and ends, once they are joined with spaces."""
    ends = accumulate(len(word) + 1 for word in words)
    return [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]


@dataclass(frozen=True, slots=True)
class Tokens:
    """Where a sentence lies among the positions of the model's input."""

    start: int  # after any padding on the left
    count: int
    padded: int  # all the positions
    words: Callable[[], list[Word]] = list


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
    label: str | tuple[str, ...] | None = None  # of the kind "text": a transcript, or each word's tag
    tokens: Tokens | None = None
    text_pair: str | None = None
    is_query: bool = False  # the samples with this text are passages to rank for it
    words: tuple[str, ...] | None = None  # where the file has them apart
    duration: Duration | None = None

    @property
    def is_file(self) -> bool:
        """An image or a clip. The subfolder that it lies in may be a class, or mean nothing."""
        return bool(self.geometry or self.duration)


def even_sample(keys: Sequence[object], classes: Sequence[Hashable], count: int) -> list[int]:
    """The indices of ``count`` samples, with the same number of each class as far as it has any.

    Each is ranked by the hash of its key, so that one more file changes little.
    """
    seen, turns = Counter[Hashable](), list[tuple[int, int, int]]()
    for index in sorted(range(len(keys)), key=lambda at: _hash(keys[at])):
        turns.append((seen[classes[index]], len(turns), index))
        seen[classes[index]] += 1
    return sorted(index for _, _, index in sorted(turns)[:count])


def queries_of(samples: Sequence[Sample] | None) -> list[str]:
    """Each sample's. Empty unless they are passages to rank."""
    return [sample.text or "" for sample in samples or () if sample.is_query]


def whole_queries(queries: Sequence[str], count: int) -> list[int]:
    """The indices of at most ``count`` pairs. A query loses passages only where none fits whole."""
    rows: dict[str, list[int]] = {}
    for index, query in enumerate(queries):
        rows.setdefault(query, []).append(index)
    chosen: list[int] = []
    for query in sorted(rows, key=_hash):
        if len(chosen) + len(rows[query]) <= count:
            chosen += rows[query]
    return sorted(chosen) or rows[min(rows, key=_hash)][:count]


def _hash(key: object) -> bytes:
    return hashlib.sha256(ascii(key).encode()).digest()
