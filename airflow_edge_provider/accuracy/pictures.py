"""The classes that lost most, and the samples that changed most with each model's answer drawn on them."""

from __future__ import annotations

import base64
import io
from collections import Counter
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
        reference, candidate = (
            answer
            if isinstance(answer, damage.Answer)
            else damage.Answer(
                text=_in_words(answer, evaluator),
                jpeg=_jpeg(_drawn(answer, evaluator, picture, geometry)) if picture and geometry else None,
            )
            for answer in answers
        )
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


def _in_words(answer: Detections | np.ndarray | str, evaluator: Evaluator) -> str:
    if isinstance(answer, str):
        return answer
    if isinstance(answer, Detections):
        counts = Counter(answer.classes.tolist()).most_common()
        parts = [f"{count} {evaluator.class_name(number)}" for number, count in counts]
    else:
        shares = np.bincount(answer.ravel()) / answer.size
        common = [int(number) for number in np.argsort(-shares) if shares[number]]
        parts = [f"{evaluator.class_name(number)} {shares[number]:.0%}" for number in common]
    return ", ".join(parts[:_NAMED] + ["..."] * (len(parts) > _NAMED)) or "nothing"


def _drawn(answer: Answer, evaluator: Evaluator, original: Image, geometry: Geometry) -> Image:
    from PIL import Image, ImageDraw, ImageOps

    picture = ImageOps.contain(original, (_SIDE, _SIDE))
    if isinstance(answer, Detections):
        pen, scale = ImageDraw.Draw(picture), picture.width / geometry.width
        boxes = geometry.clip(answer.boxes) * scale
        for index in np.argsort(answer.scores):
            (left, right), (top, bottom) = (sorted(boxes[index, axis::2].tolist()) for axis in (0, 1))
            number = int(answer.classes[index])
            colour, label = (
                _COLOURS[number % len(_COLOURS)],
                f"{evaluator.class_name(number)} {answer.scores[index]:.2f}",
            )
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
        tint = np.where((classes > 0)[..., None], np.array(_COLOURS)[(classes - 1) % len(_COLOURS)], 0)
        picture = Image.blend(picture, Image.fromarray(tint.astype(np.uint8)), 0.55)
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
