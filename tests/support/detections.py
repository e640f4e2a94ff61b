"""Made-up boxes, in each layout that detectors give them in."""

import numpy as np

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
