"""Made-up boxes, in each layout that detectors give them in."""

from functools import partial

import numpy as np
from PIL import Image

from airflow_edge_provider.data.axes import Hints
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.samples import Boxes, Geometry, Sample

CLASSES, ROWS = 5, 40


def scenes(seed=0, count=12):
    """For each image, rows of left, top, right, bottom, score and class. No two boxes overlap."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        cells = random.choice(16, random.integers(1, 6), replace=False)
        corners = np.column_stack([cells % 4, cells // 4]) * 160 + random.uniform(0, 40, (len(cells), 2))
        ends = corners + random.uniform(60, 110, corners.shape)
        scores, classes = random.uniform(0.45, 0.95, len(cells)), random.integers(0, CLASSES, len(cells))
        found.append(np.column_stack([corners, ends, scores, classes]).astype("f"))
    return found


def anchors(rows):
    """Centred boxes and class scores, with the objects among anchors that hold nothing."""
    random = np.random.default_rng(0)
    boxes, scores = random.uniform(20, 620, (ROWS, 4)), np.full((ROWS, CLASSES), 1e-3)
    boxes[: len(rows)] = np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]])
    scores[np.arange(len(rows)), rows[:, 5].astype(int)] = rows[:, 4]
    return boxes, scores


def yolov8(rows, size=1):
    boxes, scores = anchors(rows)
    return np.hstack([boxes / size, scores])[None]


def yolov5(rows):
    boxes, scores = anchors(rows)
    return np.hstack([boxes, scores.max(1, keepdims=True), scores / scores.sum(1, keepdims=True)])[None]


def detr(rows, softmax=True):
    boxes, scores = anchors(rows)
    nothing = 1 - scores.sum(1, keepdims=True)
    logits = np.log(np.hstack([scores, nothing])) + 3 if softmax else np.log(scores / (1 - scores))
    return {"a": logits[None], "b": boxes[None] / 700}


def padded(rows, fill=0):
    return np.vstack([rows, np.full((10 - len(rows), rows.shape[1]), fill, "f")])[None]


def counted(rows):
    """As TensorRT's NMS gives them: what lies beyond the count is left over from other runs."""
    table = padded(rows)
    table[0, len(rows) :] = [5, 5, 50, 50, 0.9, len(rows) % CLASSES]
    return {"n": np.int32([[len(rows)]]), "a": table[..., 5], "b": table[..., :4], "c": table[..., 4]}


LAYOUTS = {
    "classes first, without objectness": lambda rows: {"y": yolov8(rows).transpose(0, 2, 1)},
    "classes last, without objectness": lambda rows: {"y": yolov8(rows, 640)},
    "classes last, with objectness": lambda rows: {"y": yolov5(rows)},
    "classes first, with objectness": lambda rows: {"y": yolov5(rows).transpose(0, 2, 1)},
    "with a softmax": detr,
    "with a sigmoid": lambda rows: detr(rows, softmax=False),
    "decoded: one table": lambda rows: {"y": rows},
    "decoded: padded": lambda rows: {"y": padded(rows)},
    "decoded: padded with -1": lambda rows: {"y": padded(rows[:, [5, 4, 0, 1, 2, 3]], -1)},
    "decoded: with the image's number": lambda rows: {
        "y": np.pad(rows[:, [0, 1, 2, 3, 5, 4]], [(0, 0), (1, 0)])
    },
    "decoded: three outputs": lambda rows: {"a": rows[:, :4], "b": rows[:, 5].astype(int), "c": rows[:, 4]},
    "decoded: two outputs": lambda rows: {"a": padded(rows)[..., :5], "b": padded(rows)[..., 5].astype(int)},
    "decoded: counted": counted,
}
RUINS = {
    "blind": lambda rows: rows[:0],
    "swapped": lambda rows: np.column_stack([rows[:, :5], np.array([1, 0, 2, 3, 4])[rows[:, 5].astype(int)]]),
    "shifted": lambda rows: rows + np.float32([8, 8, 8, 8, 0, 0]),
    "unsure": lambda rows: rows * np.float32([1, 1, 1, 1, 0.5, 1]),
}


# The input shows the middle of a picture, enlarged.
VIEW = Geometry(400, 350, 640, 640, 2, 2, -80, -30)


def pictures(found, shapes=None, view=VIEW, classes=None, **hints):
    """Data whose labels are these rows, or that has none. ``shapes`` gives a row's, in the original."""
    samples = []
    for number, rows in enumerate(found):
        xyxy = view.from_input(rows[:, :4].astype(float))
        own = [shapes(box) for box in xyxy] if shapes else [None] * len(rows)
        areas = (xyxy[:, 2:] - xyxy[:, :2]).prod(1)
        boxes = Boxes(xyxy, rows[:, 5].astype(int), np.zeros(len(rows), bool), areas, own)
        blank = partial(Image.new, "RGB", (view.width, view.height))
        samples.append(Sample(f"{number}.png", geometry=view, boxes=boxes, image=blank))
    return Dataset([], [], {}, Hints(**hints), "scenes", samples=samples, label_kind="boxes", classes=classes)


def ssd(rows):
    """With a second, weaker anchor on each object."""
    twice = np.vstack([rows, rows * np.float32([1, 1, 1, 1, 0.9, 1]) + np.float32([2, 2, 2, 2, 0, 0])])
    boxes, scores = anchors(twice)
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    return {"a": np.hstack([1 - scores.sum(1, keepdims=True), scores])[None], "b": corners[None] / 640}


def every_anchor(rows):
    outputs = ssd(rows)
    scores = outputs["a"][..., 1:]
    return {"boxes": outputs["b"] * 640, "scores": scores.max(2), "class_idx": scores.argmax(2).astype("u1")}


def rtdetr(rows):
    boxes, scores = anchors(rows)
    return {"y": np.column_stack([boxes / 640, scores.max(1), scores.argmax(1)])[None]}


def tensorflow(rows):
    table = padded(rows)
    boxes = table[..., [1, 0, 3, 2]] / 640
    return {"c:1": table[..., 4], "c:3": boxes, "c:0": np.float32([len(rows)]), "c:2": table[..., 5]}


def yolox(rows):
    """Each object is on an anchor of stride 32."""
    table = np.random.default_rng(0).uniform(0, 1, (8400, 5 + CLASSES)).astype("f")
    table[:, 4] = 1e-4
    for left, top, right, bottom, score, number in rows:
        x, y = (left + right) / 64, (top + bottom) / 64
        box = [x % 1, y % 1, *np.log([(right - left) / 32, (bottom - top) / 32])]
        table[8000 + int(y) * 20 + int(x)] = [*box, score, *np.eye(CLASSES)[int(number)]]
    return {"y": table[None]}
