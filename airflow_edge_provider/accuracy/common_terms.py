"""Two different models' outputs in the task's terms: classes by name, boxes and masks in the original image.

The gate compares outputs of one name, shape and meaning. A model and its baseline may differ in all three, so
their outputs are first brought into one form.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.answers import as_floats
from airflow_edge_provider.accuracy.compare import GateResult, check_outputs, read_as
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.accuracy.heads.base import Decoded, Decoder, Detections
from airflow_edge_provider.accuracy.heads.head import EXTRAS
from airflow_edge_provider.accuracy.interface import Reading
from airflow_edge_provider.accuracy.tasks.base import GroundTruth
from airflow_edge_provider.accuracy.tasks.catalog import TASKS
from airflow_edge_provider.accuracy.tasks.detection import MAP_FLOOR
from airflow_edge_provider.accuracy.tasks.segmentation import SegmentationEvaluator, sample_nearest
from airflow_edge_provider.agent.batches import Feed, Outputs
from airflow_edge_provider.data.classes import plain_name
from airflow_edge_provider.data.masks import Masks
from airflow_edge_provider.data.outputs import lined_up
from airflow_edge_provider.data.samples import Geometry, Sample
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Meaning

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset

_COMMON = "answers"  # the one output of boxes or masks in their common form
_MASK_SIDE = 512  # masks without labels are compared at this size at most


@dataclass(frozen=True)
class ModelOutputs:
    """One model's outputs, with the data as it was prepared for that model, and the model's own options."""

    outputs: Callable[[], Iterator[Outputs]]
    batch_size: int
    data: Dataset
    options: AccuracyOptions
    settled: Meaning | None = None  # for its source model

    @cached_property
    def reading(self) -> Reading:
        return read_as(self.outputs(), self.options, self.data, self.settled)

    @cached_property
    def example(self) -> Outputs:
        return next(self.outputs())

    def nan_shares(self) -> dict[str, float]:
        """For each output that holds NaN: the share of its values."""
        nans, values = Counter[str](), Counter[str]()
        for run in Masks(self.data).all_removed(self.outputs()):
            floats = {name: array for name, array in run.items() if array.dtype.kind == "f"}
            nans.update({name: int(np.isnan(array).sum()) for name, array in floats.items()})
            values.update({name: array.size for name, array in floats.items()})
        return {name: count / values[name] for name, count in nans.items() if count}

    @cached_property
    def segmenter(self) -> SegmentationEvaluator:
        assert self.reading.evaluator
        evaluator = self.reading.evaluator(GroundTruth())
        assert isinstance(evaluator, SegmentationEvaluator)
        return evaluator

    @property
    def geometries(self) -> list[Geometry | None]:
        return [sample.geometry for sample in self.data.samples or ()] or [None] * len(self.data)

    @cached_property
    def class_count(self) -> int | None:
        """``None`` where the outputs hold class numbers, or no classes."""
        reading = self.reading
        if reading.decoder:
            return reading.decoder.class_count
        if reading.task == "segmentation":
            return self.segmenter.class_count
        if reading.task != "classification":
            return None
        width = _rows(self.example[reading.outputs[0]]).shape[-1]
        return width if width > 1 else None

    @cached_property
    def class_names(self) -> list[str | None]:
        """Empty where its classes have only numbers. ``None`` for a detector's class that has no name."""
        data, count = self.data, self.class_count
        if self.reading.decoder and data.categories:
            given = dict(enumerate(data.classes or ()))
            ids = data.category_ids(count) or []
            return [data.categories.get(id_) or given.get(number) for number, id_ in enumerate(ids)]
        has_classes = self.reading.decoder or self.reading.task in ("classification", "segmentation")
        return list(data.classes) if has_classes and data.classes else []


class _Classes(NamedTuple):
    """The model's classes, followed by those that only its baseline has."""

    names: list[str] | None
    of_baseline: list[int] | None  # the number of each of the baseline's; None where they are unknown
    lost: list[str]

    def renumber(self, classes: np.ndarray) -> np.ndarray:
        if self.of_baseline is None:
            return classes
        return np.array([*self.of_baseline, -1])[classes.clip(-1, len(self.of_baseline))]


@dataclass(frozen=True)
class Meeting:
    check: GateResult  # with the baseline as the reference
    sure_of_task: bool
    # Where the model has more classes: the two scores on the baseline's.
    shared_scores: tuple[float, float] | None
    lost_classes: list[str]  # that only the baseline has
    lost_outputs: list[str]  # of the baseline, for which the model has no counterpart


@dataclass
class _Form:
    """Both models' outputs, as the gate can compare them."""

    runs: Callable[[], tuple[Iterator[Feed], Iterator[Feed]]]
    data: Dataset
    options: AccuracyOptions
    settled: Meaning | Reading | None = None
    lost_outputs: list[str] = field(default_factory=list)
    reference_data: Dataset | None = None  # where the baseline's outputs are still in its own positions


def meet(baseline: ModelOutputs, model: ModelOutputs) -> Meeting:
    """Score both on the model's labels, and compare their answers. ``InputError`` if they cannot be."""
    if not baseline.data.has_samples_of(model.data):
        raise InputError("the two models were not run on the same samples")
    # The labels help to tell what the baseline's outputs mean.
    known = {name: getattr(model.data, name) for name in ("labels", "label_kind", "categories")}
    if model.data.label_kind == "text":
        both = zip(baseline.data.samples or (), model.data.samples or (), strict=True)
        known["samples"] = [replace(own, label=other.label) for own, other in both]
    baseline = replace(baseline, data=baseline.data.changed(**known))
    classes, reason = _join_classes(baseline, model), "the model has none of the baseline's outputs"
    for form in _forms(baseline, model, classes):
        check = check_outputs(
            *form.runs(),
            form.options,
            data=form.data,
            settled=form.settled,
            reference_data=form.reference_data,
        )
        if check.comparable:
            shared = check.scores_on(classes.of_baseline)
            return Meeting(check, not baseline.reading.unsure, shared, classes.lost, form.lost_outputs)
        reason = check.accuracy.reasons[0]
    raise InputError(reason)


def _join_classes(baseline: ModelOutputs, model: ModelOutputs) -> _Classes:
    if baseline.reading.task != model.reading.task and not (
        baseline.reading.decoder and model.reading.decoder
    ):
        return _Classes(None, None, [])
    if not (baseline.class_names and model.class_names):  # they meet by number
        ours, theirs = baseline.class_count, model.class_count
        names = _named(model.class_names or baseline.class_names) or None
        lost = [f"class {number}" for number in range(theirs, ours)] if ours and theirs else []
        return _Classes(names, list(range(ours)) if ours else None, lost)
    names, own = _named(model.class_names), _named(baseline.class_names)
    if names == own:
        return _Classes(names, list(range(len(own))), [])
    numbers = {plain_name(name): number for number, name in reversed(list(enumerate(names)))}
    for name in own:
        if numbers.setdefault(plain_name(name), len(names)) == len(names):
            names.append(name)
    lost = [name for name in names[len(model.class_names) :] if name in baseline.class_names]
    return _Classes(names, [numbers[plain_name(name)] for name in own], lost)


def _named(classes: Sequence[str | None]) -> list[str]:
    return [name or f"class {number}" for number, name in enumerate(classes)]


def _forms(baseline: ModelOutputs, model: ModelOutputs, classes: _Classes) -> Iterator[_Form]:
    """The forms to try, in order."""
    ours, theirs = baseline.reading, model.reading
    own = {"model_task": baseline.options.model_task, "decode": baseline.options.decode}
    options = model.options.model_copy(update=own)
    if ours.task != theirs.task and TASKS.keys() & {ours.task, theirs.task}:
        raise InputError(f"the baseline's task is {ours.task}, and the model's is {theirs.task}")
    objects = bool(ours.decoder and theirs.decoder)
    if (objects or ours.task == theirs.task == "segmentation") and not _alike(baseline, model):
        others = [name for name in baseline.example if name not in ours.outputs]
        if ours.task != theirs.task and ours.task in EXTRAS:
            others.append(EXTRAS[ours.task])
        yield replace(
            (_objects if objects else _masks)(baseline, model, classes, options), lost_outputs=others
        )
        return
    data = model.data.changed(classes=classes.names or model.data.classes)
    if ours.decoder:
        data = model.data.changed(classes=baseline.data.classes or model.data.classes)
    # Outputs of one name may have different shapes by chance, as the rows that NMS keeps do.
    for names in (_pair_outputs(baseline, model, by_shape) for by_shape in (False, True)):
        if names and names.keys() >= set(baseline.reading.outputs):
            lost = [name for name in baseline.example if name not in names]
            runs = partial(_paired_runs, baseline, model, names, classes)
            settled: Meaning | Reading | None = ours.meaning
            if ours.task in TASKS:  # it is not read again, since the data was prepared for the other model
                name = names[ours.outputs[0]]
                evaluator = partial(TASKS[ours.task], output=name)
                unknown = {names[other] for other in ours.unknown if other in names}
                settled = replace(ours, outputs=(name,), evaluator=evaluator, unknown=unknown)
            yield _Form(runs, data, options, settled, lost, baseline.data)


def _alike(baseline: ModelOutputs, model: ModelOutputs) -> bool:
    """Whether two detectors' or segmenters' outputs mean the same as they are."""

    def form(side: ModelOutputs) -> list[object]:
        decoder, outputs = side.reading.decoder, side.reading.outputs
        has_rows = decoder is not None and decoder.class_count is None
        shapes = [None if has_rows else side.example[name].shape[1:] for name in outputs]
        layout = decoder and (decoder.head or decoder.name)
        return [layout, outputs, shapes, side.class_names, side.geometries]

    return form(baseline) == form(model)


def _pair_outputs(baseline: ModelOutputs, model: ModelOutputs, by_shape: bool) -> dict[str, str]:
    """The model's name for each of the baseline's outputs: the task's first, then by name, then in order."""
    ours, theirs = baseline.example, model.example

    def same_shape(name: str, other: str) -> bool:
        return ours[name].shape[1:] == theirs[other].shape[1:]

    names: dict[str, str] = {}
    if baseline.reading.task == model.reading.task in ("classification", "embedding", *TASKS):
        (name,), (other,) = baseline.reading.outputs, model.reading.outputs
        names[name] = name if name in theirs and same_shape(name, name) else other
    for name in ours:
        if name in theirs and name not in names.values() and (not by_shape or same_shape(name, name)):
            names.setdefault(name, name)
    for name in ours:
        free = (other for other in theirs if other not in names.values() and same_shape(name, other))
        if name not in names and (partner := next(free, None)):
            names[name] = partner
    return names


def _paired_runs(
    baseline: ModelOutputs, model: ModelOutputs, names: Mapping[str, str], classes: _Classes
) -> tuple[Iterator[Feed], Iterator[Feed]]:
    """With the model's names for outputs, and its columns for classes."""
    ours: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
    theirs: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
    if baseline.reading.task == model.reading.task in ("classification", "embedding"):
        name = baseline.reading.outputs[0]
        first, second = _rows(baseline.example[name]), _rows(model.example[names[name]])
        columns = classes.of_baseline if first.shape[-1] == len(classes.of_baseline or ()) else None
        columns = columns or list(range(first.shape[-1]))
        width = max(max(columns) + 1, second.shape[-1])
        same_shape = baseline.example[name].shape[1:] == model.example[names[name]].shape[1:]
        if columns != list(range(width)) or not same_shape:
            scores = baseline.reading.task == "classification"
            ours[name] = partial(_spread, columns=columns, width=width, scores=scores)
            theirs[names[name]] = partial(
                _spread, columns=range(second.shape[-1]), width=width, scores=scores
            )

    def changed(
        run: Outputs, renamed: Mapping[str, str], changes: Mapping[str, Callable[[np.ndarray], np.ndarray]]
    ) -> Outputs:
        kept = [name for name in run if name in renamed]
        arrays = {renamed[name]: changes.get(name, np.asarray)(run[name]) for name in kept}
        return Outputs(arrays, {renamed[name]: run.axes[name] for name in kept}, run.samples)

    before, after = lined_up(baseline.outputs(), model.outputs(), [baseline.batch_size, model.batch_size])
    own = {name: name for name in names.values()}
    return (changed(run, names, ours) for run in before), (changed(run, own, theirs) for run in after)


def _rows(array: np.ndarray) -> np.ndarray:
    """Without the axes of size 1 around a sample's vector, so that its values lie along the last axis."""
    array = np.atleast_1d(array)
    return array.reshape(len(array), -1) if sum(size > 1 for size in array.shape[1:]) <= 1 else array


def _spread(array: np.ndarray, columns: Sequence[int], width: int, scores: bool) -> np.ndarray:
    """The values in these columns of a wider array. A class that a model lacks never has the top score."""
    values = _rows(array).astype(np.float32)
    lowest = as_floats(values).min(initial=0)
    spread = np.full((*values.shape[:-1], width), lowest - 1 if scores and lowest < 0 else 0, np.float32)
    spread[..., list(columns)] = values
    return spread


def _in_original(data: Dataset, classes: _Classes, samples: Sequence[Sample] | None) -> Dataset:
    """The data, as if a model had seen each image whole and at its own size."""

    def whole(sample: Sample) -> Sample:
        if (seen := sample.geometry) is None:
            return sample
        return replace(sample, geometry=Geometry(seen.width, seen.height, seen.width, seen.height, 1, 1))

    return data.changed(classes=classes.names, samples=samples and list(map(whole, samples)))


class _Found(Outputs):
    """One sample's objects in the original image. The array is there for the gate's check for NaN."""

    def __init__(self, decoded: Decoded) -> None:
        boxes, scores, classes, _ = decoded.found
        super().__init__({_COMMON: np.column_stack([boxes, scores, classes])}, {_COMMON: None}, 1)
        self.decoded = decoded


@dataclass
class _AlreadyDecoded(Decoder):
    name: str
    task: str
    outputs = (_COMMON,)

    def decode(self, run: Feed, geometries: Sequence[Geometry | None], floor: float) -> Iterator[Decoded]:
        assert isinstance(run, _Found)
        yield run.decoded


def _objects(
    baseline: ModelOutputs, model: ModelOutputs, classes: _Classes, options: AccuracyOptions
) -> _Form:
    """Of models with different tasks, such as a detector and a pose model, the boxes meet."""
    ours = baseline.reading.decoder
    assert ours
    task = ours.task if ours.task == model.reading.task else "detection"

    def objects(side: ModelOutputs) -> Iterator[Feed]:
        decoder, geometries = side.reading.decoder, iter(side.geometries)
        assert decoder
        for run in side.outputs():
            views = list(islice(geometries, run.samples))
            for (found, _, lowest), seen in zip(decoder.decode(run, views, MAP_FLOOR), views, strict=True):
                boxes = seen.clip(found.boxes) if seen else found.boxes
                numbers = classes.renumber(found.classes) if side is baseline else found.classes
                shapes = None if task == "detection" else found.shapes
                yield _Found(Decoded(Detections(boxes, found.scores, numbers, shapes), None, lowest))

    data = _in_original(model.data, classes, model.data.samples)
    reading = Reading.of_objects(_AlreadyDecoded(ours.name, task))
    return _Form(lambda: (objects(baseline), objects(model)), data, options, reading)


def _masks(baseline: ModelOutputs, model: ModelOutputs, classes: _Classes, options: AccuracyOptions) -> _Form:
    """Pixels that one of the models does not see, as after a crop, count for neither."""
    views = list(zip(baseline.geometries, model.geometries, strict=True))

    def unseen(sample: int, height: int, width: int) -> np.ndarray:
        ours, theirs = (sample_nearest(np.zeros((1, 1), int), height, width, seen) for seen in views[sample])
        return (ours < 0) | (theirs < 0)

    def maps(side: ModelOutputs) -> Iterator[Feed]:
        found = (one for run in side.outputs() for one in side.segmenter.class_maps(run))
        for sample, (numbers, seen) in enumerate(zip(found, side.geometries, strict=True)):
            height, width = _mask_size(seen, model) if seen else finest
            numbers = classes.renumber(numbers) if side is baseline else numbers
            placed = sample_nearest(numbers, height, width, seen)
            placed[unseen(sample, height, width)] = 0
            yield Outputs({_COMMON: placed[None].astype(np.int16)}, {_COMMON: 0}, 1)

    def labels(index: int, sample: Sample) -> np.ndarray | None:
        mask = sample.mask()
        return None if mask is None else np.where(unseen(index, *mask.shape[:2]), -1, mask.astype(int))

    shapes = [next(side.segmenter.class_maps(side.example)).shape for side in (baseline, model)]
    finest = max(shapes[0][0], shapes[1][0]), max(shapes[0][1], shapes[1][1])
    samples = [replace(one, mask=partial(labels, at, one)) for at, one in enumerate(model.data.samples or ())]
    data = _in_original(model.data, classes, samples or None)
    return _Form(lambda: (maps(baseline), maps(model)), data, options, baseline.reading.meaning)


def _mask_size(seen: Geometry, model: ModelOutputs) -> tuple[int, int]:
    scale = 1 if model.data.label_kind == "masks" else min(1, _MASK_SIDE / max(seen.width, seen.height))
    return max(1, round(seen.height * scale)), max(1, round(seen.width * scale))
