"""Two detectors' boxes against each other, and against the labels."""

from __future__ import annotations

import contextlib
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from airflow_edge_provider.accuracy.heads.base import Detections, Grid, Layout, iou
from airflow_edge_provider.accuracy.scoring import Scores, like_guessing
from airflow_edge_provider.accuracy.tasks.base import ClassAgreement, Evaluation, Evaluator, GroundTruth
from airflow_edge_provider.agent.batches import Feed

if TYPE_CHECKING:
    from airflow_edge_provider.data.samples import Boxes

THRESHOLD = 0.25  # the score from which a box counts as found
_SCORE_MARGIN = 0.1  # how far two scores on either side of the threshold may be apart
_MAX_SCORE_GAP = 0.3  # how far any two scores of one box may be apart
_UNMATCHED_MARGIN = 0.05  # how far over the threshold a box without a partner may be
_HIGHEST_CUT = 0.7  # a model's own threshold shows as its lowest score, and is not believed beyond this
_FEW_BOXES = 2
_OVERLAPS = np.array([0.5, 0.6, 0.7, 0.8, 0.9])
MAP_FLOOR = 0.001  # mAP also counts the boxes that the model doubts
_CHANCE_MAP = 0.03


class DetectionEvaluator(Evaluator):
    def __init__(self, truth: GroundTruth, layout: Layout) -> None:
        super().__init__(truth)
        self._layout = layout
        self._scored = truth.label_kind == "boxes"
        self._kept: tuple[list[Detections], list[Detections]] = [], []  # in the original's pixels
        self._credit: dict[int, list[float]] = {}  # by class: for each pair, the share of overlaps it meets
        self._unmatched: dict[int, list[float]] = {}  # by class: the scores of boxes without a partner
        self._found: Counter[int] = Counter()
        self._lowest_score = 1.0
        self._error = self._energy = 0.0
        self._category_ids = self._categories()

    def _categories(self) -> list[int] | None:
        """The labels' category of each class. ``None`` where the classes are the categories."""
        data = self.truth.data
        return data.category_ids(self._layout.class_count) if data is not None and self._scored else None

    def class_name(self, number: int) -> str:
        names = self.truth.data.categories if self.truth.data is not None and self._scored else {}
        return names.get(int(self._as_categories(np.array(number)))) or super().class_name(number)

    def _as_categories(self, classes: np.ndarray) -> np.ndarray:
        if self._category_ids is None:
            return classes
        return np.array([*self._category_ids, -1])[classes.clip(-1, len(self._category_ids))]

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        floor = MAP_FLOOR if self._scored else THRESHOLD - _SCORE_MARGIN
        sides = (self._layout.decode(run, len(samples), floor) for run in (reference, candidate))
        for sample, (ours, our_grid), (theirs, their_grid) in zip(samples, *sides, strict=True):
            if geometry := self.truth.geometry(sample):
                size = [geometry.input_width, geometry.input_height] * 2 if self._layout.in_fractions else 1
                ours, theirs = (side._replace(boxes=side.boxes * size) for side in (ours, theirs))
                for kept, side in zip(self._kept, (ours, theirs), strict=True) if self._scored else ():
                    kept.append(side._replace(boxes=geometry.to_original(side.boxes)))
            # Only a model that decodes its own boxes has a threshold of its own.
            lowest = min(side.scores.min(initial=self._lowest_score) for side in (ours, theirs))
            self._lowest_score = 0.0 if our_grid else float(lowest)
            ours, theirs = (side.where(side.scores >= THRESHOLD - _SCORE_MARGIN) for side in (ours, theirs))
            change, lined_up = self._match(ours, theirs)
            self._add_error(*((our_grid, their_grid) if our_grid and their_grid else lined_up))
            self._note(change, sample, *(side.where(side.scores >= THRESHOLD) for side in (ours, theirs)))

    def _match(self, ours: Detections, theirs: Detections) -> tuple[float, tuple[Grid, Grid]]:
        """Pair the boxes, those that both find and the best overlap first. Gives the change and the rows."""
        overlaps = iou(ours.boxes[:, None], theirs.boxes[None])
        found = [side.scores >= THRESHOLD for side in (ours, theirs)]
        both, either = found[0][:, None] & found[1], found[0][:, None] | found[1]
        close = np.abs(ours.scores[:, None] - theirs.scores) <= np.where(both, _MAX_SCORE_GAP, _SCORE_MARGIN)
        possible = either & close & (overlaps >= _OVERLAPS[0]) & (ours.classes[:, None] == theirs.classes)
        partners: dict[int, int] = {}
        for row, other in np.argwhere(possible)[np.argsort(-(overlaps + both)[possible])].tolist():
            if row not in partners and other not in partners.values():
                partners[row] = other
        paired = [np.array(list(side), int) for side in (partners, partners.values())]

        change = 0.0
        for row, other in partners.items():
            credit = float(np.mean(overlaps[row, other] >= _OVERLAPS))
            self._credit.setdefault(int(ours.classes[row]), []).append(credit)
            change += (1 - credit) * ours.scores[row]
        self._found.update(ours.classes[found[0]].tolist())
        unmatched = []
        for side, is_found, taken in zip((ours, theirs), found, paired, strict=True):
            is_found[taken] = False
            unmatched.append(side.where(is_found))
            for number, score in zip(
                unmatched[-1].classes.tolist(), unmatched[-1].scores.tolist(), strict=True
            ):
                self._unmatched.setdefault(number, []).append(score)
                change += score - THRESHOLD
        # A box without a partner is lined up with itself, at a score of 0.
        grids = [
            Grid(
                np.vstack([side.boxes[taken], *(alone.boxes for alone in unmatched)]),
                np.hstack([side.scores[taken], *(alone.scores * (alone is own) for alone in unmatched)])[
                    :, None
                ],
            )
            for side, taken, own in zip((ours, theirs), paired, unmatched, strict=True)
        ]
        return change, (grids[0], grids[1])

    def _add_error(self, ours: Grid, theirs: Grid) -> None:
        """Of the scores and boxes where either model sees something. The rest would drown them."""
        weights = ours.scores.max(1, initial=0)
        seen = np.maximum(weights, theirs.scores.max(1, initial=0)) > _SCORE_MARGIN
        misplaced = weights[seen] * (1 - iou(ours.boxes[seen], theirs.boxes[seen]))
        self._error += float(
            np.sum((ours.scores[seen] - theirs.scores[seen]) ** 2) + np.sum((2 * misplaced) ** 2)
        )
        self._energy += float(np.sum(ours.scores[seen] ** 2))

    def result(self) -> Evaluation:
        edge = max(THRESHOLD, min(self._lowest_score, _HIGHEST_CUT)) + _UNMATCHED_MARGIN
        agreed, boxes = {}, {}
        for number in self._credit.keys() | self._unmatched.keys():
            credits, unmatched = self._credit.get(number, []), self._unmatched.get(number, [])
            borderline = sum(score < edge for score in unmatched)
            # Where most boxes of a class are lost just above the threshold, it is the class that is lost.
            forgiven = borderline if self._credit and borderline <= max(len(credits), _FEW_BOXES) else 0
            agreed[number], boxes[number] = 2 * sum(credits), 2 * len(credits) + len(unmatched) - forgiven
        total = sum(boxes.values())
        return Evaluation(
            agreement=sum(agreed.values()) / total if total else None,
            what="the F1 of its boxes against the reference's",
            error=self._error / (self._energy or 1),
            by_class={
                number: ClassAgreement(agreed[number] / count, self._found[number])
                for number, count in boxes.items()
                if count
            },
            scores=self._scores() if self._scored else None,
            blank=not total,
        )

    def _scores(self) -> Scores | None:
        labels = [sample.boxes for sample in self.truth.samples if sample.boxes]
        ours, theirs = (
            [found._replace(classes=self._as_categories(found.classes)) for found in side]
            for side in self._kept
        )
        before, after = average_precisions(ours, labels), average_precisions(theirs, labels)
        if not before:
            return None
        counts = Counter(number for boxes in labels for number in boxes.category_ids[~boxes.crowd].tolist())
        ids = self._category_ids or range(self._layout.class_count or max(before) + 1)
        classes = {category: number for number, category in enumerate(ids)}
        reference, candidate = _mean(before), _mean(after)
        by_class = {classes[c]: (before[c], after[c], counts[c]) for c in before if c in classes}
        warnings = []
        if len(by_class) < len(before):
            warnings.append(
                f"{len(before) - len(by_class)} of the {len(before)} labelled categories are no class of the "
                "model, and count as 0 in the mAP, so a loss looks smaller; leave them out of the labels"
            )
        guesses = sum(before.values()) < _CHANCE_MAP * max(len(by_class), 1) or _guesses_classes(ours, labels)
        chance = f"an mAP of {reference:.3f}" if guesses else None
        return Scores(reference, candidate, "map", warnings, by_class, chance)


def _guesses_classes(found: Sequence[Detections], labels: Sequence[Boxes]) -> bool:
    """Of the objects that it finds. With few classes, a wrong order of them still earns some mAP."""
    pairs = []
    for ours, truth in zip(found, labels, strict=True):
        sure = ours.where(ours.scores >= THRESHOLD)
        rows, objects = np.nonzero(iou(sure.boxes[:, None], truth.xyxy[None]) >= _OVERLAPS[0])
        pairs.append(np.stack([sure.classes[rows], truth.category_ids[objects]]))
    predicted, labelled = np.hstack(pairs)
    return len(set(labelled)) > 1 and like_guessing(predicted, labelled)


def _mean(values: Mapping[int, float]) -> float:
    return sum(values.values()) / len(values)


def average_precisions(found: Sequence[Detections], labels: Sequence[Boxes]) -> dict[int, float]:
    """COCO's AP over IoU 0.5 to 0.95, for each category that has a labelled object. Their mean is the mAP."""
    if not (objects := _table([(b.xyxy, b.category_ids, b.crowd) for b in labels])).size:
        return {}
    boxes = _table([(d.boxes, d.classes, d.scores) for d in found])
    # One category at a time: pycocotools keeps a dict for each box, and visits every image for each category.
    return {
        int(category): _average_precision(objects[objects[:, 1] == category], boxes[boxes[:, 1] == category])
        for category in np.unique(objects[objects[:, 2] == 0, 1])
    }


def _table(images: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> np.ndarray:
    """Rows of image, category, crowd or score, left, top, width and height."""
    rows = [
        np.column_stack(
            [np.full(len(xyxy), image), categories, third, xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]
        )
        for image, (xyxy, categories, third) in enumerate(images)
    ]
    return np.vstack([np.zeros((0, 7)), *rows])


def _average_precision(objects: np.ndarray, boxes: np.ndarray) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    images = [{"id": int(image)} for image in np.union1d(objects[:, 0], boxes[:, 0])]

    def indexed(rows: np.ndarray, third: str) -> COCO:
        annotations = [
            {"id": number, "image_id": int(image), "category_id": 0, third: value, "bbox": box, "area": 0}
            for number, (image, _, value, *box) in enumerate(rows.tolist(), 1)  # 0 would read as "no match"
        ]
        coco = COCO()
        coco.dataset = {"images": images, "categories": [{"id": 0}], "annotations": annotations}
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluation = COCOeval(indexed(objects, "iscrowd"), indexed(boxes, "score"), "bbox")
        # Only the headline figure: objects of all sizes, and 100 boxes.
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1]], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    return float(evaluation.eval["precision"].mean())
