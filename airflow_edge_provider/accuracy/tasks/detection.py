"""Two detectors' boxes against each other, and against the labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from airflow_edge_provider.accuracy.heads.base import THRESHOLD, Decoder, Detections, Grid
from airflow_edge_provider.accuracy.overlaps import coco_iou, iou
from airflow_edge_provider.accuracy.scoring import Scores, like_guessing
from airflow_edge_provider.accuracy.tasks.average_precision import AveragePrecision
from airflow_edge_provider.accuracy.tasks.base import ClassAgreement, Evaluation, Evaluator, GroundTruth
from airflow_edge_provider.agent.batches import Feed

if TYPE_CHECKING:
    from airflow_edge_provider.data.samples import Boxes, Sample

_SCORE_MARGIN = 0.1  # how far two scores on either side of the threshold may be apart
_MAX_SCORE_GAP = 0.3  # how far any two scores of one box may be apart
_UNMATCHED_MARGIN = 0.05  # how far over the threshold a box without a partner may be
_HIGHEST_CUT = 0.7  # a model's own threshold shows as its lowest score, and is not believed beyond this
_FEW_BOXES = 2
_OVERLAPS = np.array([0.5, 0.6, 0.7, 0.8, 0.9])
MAP_FLOOR = 0.001  # mAP also counts the boxes that the model doubts
_CHANCE_MAP = 0.03
_FEW_OBJECTS = 0.25  # a share of the labelled ones


class DetectionEvaluator(Evaluator):
    """A task whose objects also have a shape overrides the two kinds of overlap."""

    objects = "boxes"  # in a sentence
    shape_metric: str | None = None
    labelled_shapes = ""  # what labels need for that metric
    most_found = 100  # in an image, that count in it

    def __init__(self, truth: GroundTruth, decoder: Decoder) -> None:
        super().__init__(truth)
        self._decoder = decoder
        self._scored = truth.label_kind == "boxes"
        shapes = (shape for sample in truth.samples if sample.boxes for shape in sample.boxes.shapes)
        self._scores_shapes = bool(self.shape_metric) and any(shape is not None for shape in shapes)
        # Both for the reference and for the candidate.
        self._box_precisions = AveragePrecision(), AveragePrecision()
        self._shape_precisions = AveragePrecision(self.most_found), AveragePrecision(self.most_found)
        self._named = [np.zeros((2, 0), int)]  # the reference's category for an object, and its label
        self._credit: dict[int, list[float]] = {}  # by class: for each pair, the share of overlaps it meets
        self._unmatched: dict[int, list[float]] = {}  # by class: the scores of boxes without a partner
        self._found: Counter[int] = Counter()
        self._lowest_score = 1.0
        self._error = self._energy = 0.0
        self._category_ids = self._categories()

    def _categories(self) -> list[int] | None:
        """The labels' category of each class. ``None`` where the classes are the categories."""
        data = self.truth.data
        return data.category_ids(self._decoder.class_count) if data is not None and self._scored else None

    def class_name(self, number: int) -> str:
        names = self.truth.data.categories if self.truth.data is not None and self._scored else {}
        return names.get(int(self._as_categories(np.array(number)))) or super().class_name(number)

    def _as_categories(self, classes: np.ndarray) -> np.ndarray:
        if self._category_ids is None:
            return classes
        return np.array([*self._category_ids, -1])[classes.clip(-1, len(self._category_ids))]

    def add(self, reference: Feed, candidate: Feed, samples: range) -> None:
        floor = MAP_FLOOR if self._scored else THRESHOLD - _SCORE_MARGIN
        geometries = [self.truth.geometry(sample) for sample in samples]
        ours_decoded = list(self._decoder.decode(reference, geometries, floor))
        same = candidate is reference  # a model's own score
        theirs_decoded = ours_decoded if same else self._decoder.decode(candidate, geometries, floor)
        for sample, left, right in zip(samples, ours_decoded, theirs_decoded, strict=True):
            if self._scored:
                self._add_labels(self.truth.samples[sample], left.found, right.found)
            self._lowest_score = min(self._lowest_score, left.lowest_score, right.lowest_score)
            ours, theirs = (
                side.where(side.scores >= THRESHOLD - _SCORE_MARGIN) for side in (left.found, right.found)
            )
            change, lined_up = self._match(ours, theirs)
            line_up = left.grid and right.grid and left.grid.scores.shape == right.grid.scores.shape
            self._add_error(*((left.grid, right.grid) if left.grid and right.grid and line_up else lined_up))
            self._note(change, sample, *(side.where(side.scores >= THRESHOLD) for side in (ours, theirs)))

    def _overlaps(self, ours: Detections, theirs: Detections) -> np.ndarray:
        """Of each of the reference's objects with each of the candidate's."""
        return iou(ours.boxes[:, None], theirs.boxes[None])

    def _label_overlaps(self, found: Detections, labels: Boxes, sample: Sample) -> np.ndarray:
        """Of each found shape with each labelled one."""
        raise NotImplementedError

    def _ignored(self, labels: Boxes) -> np.ndarray:
        """The objects, other than crowds, that do not count in the shapes' metric."""
        return np.zeros_like(labels.crowd)

    def _add_labels(self, sample: Sample, *sides: Detections) -> None:
        labels, geometry = sample.boxes, sample.geometry
        assert labels and geometry
        for side, found in enumerate(sides):
            answers = self._as_categories(found.classes), found.scores
            overlaps = coco_iou(
                _with_sizes(geometry.clip(found.boxes)), _with_sizes(labels.xyxy), labels.crowd
            )
            objects = labels.category_ids, labels.crowd
            self._box_precisions[side].add(answers, (*objects, np.zeros_like(labels.crowd)), overlaps)
            if side == 0:
                on_object = (overlaps >= _OVERLAPS[0]) & ~labels.crowd & (found.scores >= THRESHOLD)[:, None]
                rows, columns = np.nonzero(on_object)
                self._named.append(np.stack([answers[0][rows], labels.category_ids[columns]]))
            if self._scores_shapes:
                overlaps = self._label_overlaps(found, labels, sample)
                self._shape_precisions[side].add(answers, (*objects, self._ignored(labels)), overlaps)

    def _match(self, ours: Detections, theirs: Detections) -> tuple[float, tuple[Grid, Grid]]:
        """Pair the boxes, those that both find and the best overlap first. Gives the change and the rows."""
        overlaps = self._overlaps(ours, theirs)
        found = [side.scores >= THRESHOLD for side in (ours, theirs)]
        both, either = found[0][:, None] & found[1], found[0][:, None] | found[1]
        close = np.abs(ours.scores[:, None] - theirs.scores) <= np.where(both, _MAX_SCORE_GAP, _SCORE_MARGIN)
        possible = either & close & (overlaps >= _OVERLAPS[0]) & (ours.classes[:, None] == theirs.classes)
        partners: dict[int, int] = {}
        for row, other in np.argwhere(possible)[np.argsort(-(overlaps + both)[possible])].tolist():
            if row not in partners and other not in partners.values():
                partners[row] = other
        paired = [np.array(list(side), int) for side in (partners, partners.values())]

        if self.shape_metric:
            self._add_shape_error(ours, theirs, overlaps)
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

    def _add_shape_error(self, ours: Detections, theirs: Detections, overlaps: np.ndarray) -> None:
        """Of objects whose boxes stay, since the grid's error has the others."""
        stay = iou(ours.boxes[:, None], theirs.boxes[None]) >= _OVERLAPS[0]
        lost = (1 - overlaps.max(1, initial=0)) * stay.any(1)
        self._error += float(np.sum((2 * ours.scores * lost) ** 2))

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
            what=f"the F1 of its {self.objects} against the reference's",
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
        boxes = self._mean_precisions(self._box_precisions, "map")
        if not (boxes and self.shape_metric):
            return boxes
        if not (shapes := self._mean_precisions(self._shape_precisions, self.shape_metric)):
            text = f"the labels have no {self.labelled_shapes}, so the score is the mAP of upright boxes"
            return replace(boxes, warnings=[*boxes.warnings, text])
        return replace(shapes, of_boxes=(boxes.reference, boxes.candidate))

    def _mean_precisions(
        self, sides: tuple[AveragePrecision, AveragePrecision], metric: str
    ) -> Scores | None:
        before, after = (side.by_category() for side in sides)
        if not before:
            return None
        labels = [sample.boxes for sample in self.truth.samples if sample.boxes]
        counts = Counter(number for boxes in labels for number in boxes.category_ids[~boxes.crowd].tolist())
        ids = self._category_ids or range(self._decoder.class_count or max(before) + 1)
        classes = {category: number for number, category in enumerate(ids)}
        reference, candidate = _mean(before), _mean(after)
        by_class = {classes[c]: (before[c], after[c], counts[c]) for c in before if c in classes}
        warnings = []
        if len(by_class) < len(before):
            warnings.append(
                f"{len(before) - len(by_class)} of the {len(before)} labelled categories are no class of the "
                "model, and count as 0 in the mAP, so a loss looks smaller; leave them out of the labels"
            )
        guesses = sum(before.values()) < _CHANCE_MAP * max(len(by_class), 1) or self._guesses_classes()
        chance = f"an mAP of {reference:.3f}" if guesses else None
        on_objects = sum(pairs.shape[1] for pairs in self._named)
        misses = guesses and on_objects < _FEW_OBJECTS * counts.total()
        return Scores(reference, candidate, metric, warnings, by_class, chance, misses)

    def _guesses_classes(self) -> bool:
        """Of the objects that it finds. With few classes, a wrong order of them still earns some mAP."""
        predicted, labelled = np.hstack(self._named)
        return len(set(labelled)) > 1 and like_guessing(predicted, labelled)


def _with_sizes(corners: np.ndarray) -> list[list[float]]:
    corners = corners.astype(np.float64)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()


def _mean(values: Mapping[int, float]) -> float:
    return sum(values.values()) / len(values)
