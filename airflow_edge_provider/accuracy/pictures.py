"""The classes that lost most, and the samples that changed most with each model's answer drawn on them."""

from __future__ import annotations

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from airflow_edge_provider.accuracy.heads.base import Detections
from airflow_edge_provider.accuracy.tasks.base import Answer, Evaluation, Evaluator
from airflow_edge_provider.accuracy.tasks.segmentation import sample_nearest
from airflow_edge_provider.records import damage

if TYPE_CHECKING:
    from PIL.Image import Image

    from airflow_edge_provider.data.samples import Geometry, Sample

_CLASSES, _NAMED, _TEXT_CHARS = 5, 4, 300
_SIDE = 240
_LEAST_LOSS = 0.0005  # less would be shown as none
_COLOURS = [
    (255, 214, 10), (0, 229, 255), (255, 64, 200), (255, 140, 0), (170, 255, 60),
    (255, 255, 255), (180, 140, 255), (255, 110, 110), (60, 255, 190), (120, 180, 255),
]  # fmt: skip
_OTHER = (150, 150, 150)

_Colours = dict[int, tuple[int, int, int]]  # by class


def show_damage(evaluator: Evaluator, evaluation: Evaluation) -> damage.Damage | None:
    """``None`` where nothing changed."""
    by_labels = evaluation.scores.by_class if evaluation.scores else {}
    losses = []
    for number in sorted(evaluation.by_class.keys() | by_labels.keys()):
        agreement, found = evaluation.by_class.get(number, (None, 0))
        before, after, _ = by_labels.get(number, (None, None, 0))
        fall = 0 if before is None or after is None else max(before - after, 0)
        disagreement = 0 if agreement is None else 1 - agreement
        if max(fall, disagreement) >= _LEAST_LOSS:
            scores = {"reference_score": before, "score": after}
            lost = damage.ClassDamage(
                name=evaluator.class_name(number), agreement=agreement, found=found, **scores
            )
            # One flipped sample is all of a class that was seen once, and says less than half of a large one.
            losses.append(((fall + disagreement) * (found + 1) / (found + 3), lost))
    classes = [lost for _, lost in sorted(losses, key=lambda loss: -loss[0])[:_CLASSES]]

    samples = []
    for _, index, *answers in evaluator.worst:
        sample = evaluator.truth.samples[index] if evaluator.truth.samples else None
        picture, geometry = (sample.image(), sample.geometry) if sample else (None, None)
        colours = _colours(answers)
        reference, candidate = (_shown(answer, evaluator, picture, geometry, colours) for answer in answers)
        name, text = evaluator.truth.sample_name(index), _text_of(sample) if sample else None
        samples.append(damage.SampleDamage(name=name, text=text, reference=reference, candidate=candidate))
    metric = evaluation.scores.metric if evaluation.scores and by_labels else None
    return damage.Damage(metric=metric, classes=classes, samples=samples) if classes or samples else None


def _text_of(sample: Sample) -> str | None:
    """A query's passages are in the answers."""
    texts = [sample.text] if sample.is_query else [sample.text, sample.text_pair]
    if sample.duration and isinstance(sample.label, str):  # a clip's transcript
        texts = [sample.label]
    return " | ".join(text[:_TEXT_CHARS] for text in texts if text) or None


def _shown(
    answer: Answer, evaluator: Evaluator, picture: Image | None, geometry: Geometry | None, colours: _Colours
) -> damage.Answer:
    if isinstance(answer, damage.Answer):
        return answer
    text = _in_words(answer, evaluator)
    if not (picture and geometry):
        return damage.Answer(text=text)
    jpeg = _jpeg(_drawn(answer, evaluator, picture, geometry, colours))
    return damage.Answer(text=text, jpeg=jpeg, key=_key(answer, evaluator, colours))


def _in_words(answer: Detections | np.ndarray | str, evaluator: Evaluator) -> str:
    if isinstance(answer, str):
        return answer
    counts = [(evaluator.class_name(number), count) for number, count in _counts(answer).most_common()]
    if isinstance(answer, Detections):
        parts = [f"{count} {name}" for name, count in counts]
    else:
        parts = [f"{name} {count / answer.size:.0%}" for name, count in counts]
    return ", ".join(parts[:_NAMED] + ["..."] * (len(parts) > _NAMED)) or "nothing"


def _counts(answer: Answer) -> Counter[int]:
    """The boxes, or the pixels, of each class."""
    if not isinstance(answer, Detections | np.ndarray):
        return Counter()
    numbers, counts = np.unique(
        answer.classes if isinstance(answer, Detections) else answer, return_counts=True
    )
    return Counter(dict(zip(map(int, numbers), counts.tolist(), strict=True)))


def _colours(answers: Sequence[Answer]) -> _Colours:
    """For the commonest classes of a sample, and the same in both its pictures. A mask's class 0 is dark."""
    counts = sum(map(_counts, answers), Counter[int]())
    background = {0: (0, 0, 0)} if isinstance(answers[0], np.ndarray) else {}
    numbers = (number for number, _ in counts.most_common() if number not in background)
    return background | dict(zip(numbers, _COLOURS, strict=False))


def _key(answer: Answer, evaluator: Evaluator, colours: _Colours) -> list[damage.KeyEntry]:
    """Boxes bear their names, so only those that bear a number are listed."""
    names = {number: evaluator.class_name(number) for number, _ in _counts(answer).most_common()}
    if isinstance(answer, Detections):
        return [
            damage.KeyEntry(name=f"{label} {name}", colour=colours.get(number, _OTHER))
            for number, name in names.items()
            if (label := _box_label(number, name)) != name
        ]
    key = [
        damage.KeyEntry(name=name, colour=colours[number])
        for number, name in names.items()
        if number in colours
    ]
    return key + [damage.KeyEntry(name="other classes", colour=_OTHER)] * (len(key) < len(names))


def _box_label(number: int, name: str) -> str:
    """Pillow's own font has few letters beyond ASCII. The page has the browser's fonts for the key."""
    return name if name.isascii() and name.isprintable() else f"#{number}"


def _drawn(
    answer: Answer, evaluator: Evaluator, original: Image, geometry: Geometry, colours: _Colours
) -> Image:
    from PIL import Image, ImageDraw, ImageOps

    picture = ImageOps.contain(original, (_SIDE, _SIDE))
    if isinstance(answer, Detections):
        pen, scale = ImageDraw.Draw(picture), picture.width / geometry.width
        boxes = geometry.clip(answer.boxes) * scale
        for index in np.argsort(answer.scores):
            (left, right), (top, bottom) = (sorted(boxes[index, axis::2].tolist()) for axis in (0, 1))
            number = int(answer.classes[index])
            colour = colours.get(number, _OTHER)
            label = f"{_box_label(number, evaluator.class_name(number))} {answer.scores[index]:.2f}"
            corner = min(left, max(picture.width - pen.textlength(label), 0)), max(top - 12, 0)
            shape = None if answer.shapes is None else answer.shapes[index]
            if isinstance(shape, np.ndarray) and shape.shape[1] == 2:  # the corners of a rotated box
                pen.polygon((shape * scale).ravel().tolist(), outline=colour, width=2)
            else:
                pen.rectangle((left, top, right, bottom), outline=colour, width=2)
                _draw_shape(picture, shape, colour, scale)
            pen.rectangle(pen.textbbox(corner, label), fill=colour)
            pen.text(corner, label, fill="black")
    elif isinstance(answer, np.ndarray):
        classes = sample_nearest(answer, picture.height, picture.width, geometry)
        tint = np.zeros((*classes.shape, 3), np.uint8)
        tint[classes > 0] = _OTHER
        for number, colour in colours.items():
            tint[classes == number] = colour
        picture = Image.blend(picture, Image.fromarray(tint), 0.55)
    return picture


def _draw_shape(picture: Image, shape: Any, colour: tuple[int, int, int], scale: float) -> None:
    """A mask, or the keypoints that the model sees."""
    from PIL import Image, ImageDraw
    from pycocotools.mask import decode

    if isinstance(shape, dict):
        picture.paste(colour, mask=Image.fromarray(decode(shape) * 140).resize(picture.size))
    elif shape is not None:
        for x, y in (shape[shape[:, 2] >= 0.5, :2] * scale).tolist():
            ImageDraw.Draw(picture).ellipse((x - 2, y - 2, x + 2, y + 2), fill=colour, outline="black")


def _jpeg(picture: Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=75)
    return base64.b64encode(buffer.getvalue()).decode()
