"""What a model's outputs mean: as the user says, or as the labels, the shapes and the values show."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.answers import (
    are_probabilities,
    as_floats,
    class_scores,
    is_byte,
    is_whole,
)
from airflow_edge_provider.accuracy.gate import LAYOUTS, AccuracyOptions, name_of
from airflow_edge_provider.accuracy.heads.base import (
    Layout,
    UsersFunction,
)
from airflow_edge_provider.accuracy.heads.boxes import find_decoded
from airflow_edge_provider.accuracy.heads.detr import find_detr
from airflow_edge_provider.accuracy.heads.yolo import find_yolo
from airflow_edge_provider.accuracy.tasks.base import Evaluator, GroundTruth
from airflow_edge_provider.accuracy.tasks.detection import DetectionEvaluator
from airflow_edge_provider.accuracy.tasks.segmentation import (
    MOST_CLASSES,
    SegmentationEvaluator,
    class_axis,
    is_masks,
)
from airflow_edge_provider.accuracy.tasks.vectors import (
    ClassificationEvaluator,
    EmbeddingEvaluator,
    RegressionEvaluator,
)
from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.functions import load_function
from airflow_edge_provider.errors import InputError

# The last resort, since raw logits, an embedding and a regression can all hold the same numbers.
_NAMES = {
    "classification": re.compile(r"logit|prob|softmax", re.IGNORECASE),
    "embedding": re.compile(r"embed|hidden|feature|pooler|latent", re.IGNORECASE),
    "regression": re.compile(r"box|coord|keypoint|landmark", re.IGNORECASE),
}
# Ultralytics' tasks and transformers' architectures. Ultralytics' "segment" is not semantic segmentation.
_METADATA = {
    "classification": re.compile(r"classify|classification|.*ForImageClassification"),
    "detection": re.compile(r"detect|detection|.*ForObjectDetection"),
    "segmentation": re.compile(r"segmentation|.*ForSemanticSegmentation"),
    "embedding": re.compile(r"embedding"),
    "regression": re.compile(r"regression"),
}
_UNSURE = "unsure (set model_task)"
_MIN_EMBEDDING, _MIN_SIDE = 16, 8
_MASK_CLASSES = 32  # bytes with more distinct values are a picture
_EXAMPLES = 16  # runs whose values are looked at
_SURE, _LIKELY, _GUESS, _POSSIBLE = range(4)


class _Meaning(NamedTuple):
    doubt: int
    task: str
    reason: str


@dataclass
class Reading:
    task: str | None = None
    outputs: tuple[str, ...] = ()  # that the task's figures come from
    inferred: str | None = None
    layout: Layout | None = None
    evaluator: Callable[[GroundTruth], Evaluator] | None = None
    class_outputs: set[str] = field(default_factory=set)  # whose top classes must agree
    unsure: bool = False


def read_outputs(runs: Sequence[Feed], options: AccuracyOptions, truth: GroundTruth) -> Reading:
    """From the reference's first runs."""
    runs = [run for run in runs if run.keys() == runs[0].keys()]
    if not runs:
        return Reading()
    stated, by_labels = _stated_task(options, truth)
    if wanted := stated or by_labels:
        if reading := _read_as(wanted, runs, options, truth, None if stated else "from the labels"):
            return reading
        raise _unreadable(runs[0], wanted, options)
    said = (truth.data.stated_task if truth.data is not None else None) or ""
    by_file = next((task for task, pattern in _METADATA.items() if pattern.fullmatch(said)), None)
    return (
        (by_file and _read_as(by_file, runs, options, truth, "from the file's metadata"))
        or _read_as(None, runs, options, truth, None)
        or Reading(
            inferred=f"{_UNSURE}: no task's outputs look like these, so only their values are compared",
            unsure=True,
        )
    )


def _stated_task(options: AccuracyOptions, truth: GroundTruth) -> tuple[str | None, str | None]:
    """As the user gave it, and as the kind of the labels implies."""
    by_labels = {"boxes": "detection", "masks": "segmentation"}.get(truth.label_kind or "")
    stated = options.model_task or ("detection" if options.decode else None)
    if stated and by_labels and stated != by_labels:
        raise InputError(
            f"model_task is {stated}, but the labels are {truth.label_kind}", "correct one of them"
        )
    return stated, by_labels


def _unreadable(run: Feed, wanted: str, options: AccuracyOptions) -> InputError:
    found = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in run.items())
    return InputError(
        f"the model's outputs ({found}) cannot be read as {options.decode or wanted}",
        f"set decode to {', '.join(LAYOUTS)}, or to a package.module:function that gives its boxes"
        if wanted == "detection"
        else "correct model_task or the labels",
    )


def _read_as(
    wanted: str | None,
    runs: Sequence[Feed],
    options: AccuracyOptions,
    truth: GroundTruth,
    grounds: str | None,
) -> Reading | None:
    """``grounds`` says how the wanted task is known, unless the user gave it."""
    if wanted in ("detection", None) and (layout := _layout(runs, options, truth, known=bool(wanted))):
        details = None if isinstance(layout, UsersFunction) else layout.describe()
        inferred = details and f"{grounds or 'from its values'}: {details}"
        return Reading(
            "detection", layout.outputs, inferred, layout, partial(DetectionEvaluator, layout=layout)
        )

    examples = {name: _example(runs, name) for name in runs[0]}
    meanings = {name: sorted(_meanings(name, array, truth)) for name, array in examples.items()}
    if not (choice := _likeliest(meanings, wanted)):
        return None
    (doubt, task, reason), name = choice
    class_outputs = _class_outputs(meanings, task, name, known=bool(wanted))
    unsure = not wanted and doubt == _GUESS
    if not wanted:
        grounds = f"{_UNSURE}: {reason}" if unsure else reason
    names = [name]
    if task == "regression":  # its columns may lie in several outputs
        others = (other for other in examples if other != name and other not in class_outputs)
        names += [other for other in others if _holds_columns(examples[other], meanings[other])]
    evaluator = _evaluator(task, names, examples[name])
    return Reading(task, tuple(names), grounds, None, evaluator, class_outputs, unsure)


def _likeliest(meanings: Mapping[str, Sequence[_Meaning]], wanted: str | None) -> tuple[_Meaning, str] | None:
    """The model's task, and the output that holds its answers."""
    choices = [
        (meaning, name)
        for name, found in meanings.items()
        for meaning in found
        if meaning.task == wanted or (not wanted and meaning.doubt < _POSSIBLE)
    ]
    # Among equals, the first output; but a classifier often gives its embedding too.
    return min(
        choices,
        key=lambda choice: (choice[0].doubt == _POSSIBLE, choice[0].task == "embedding", choice[0].doubt),
        default=None,
    )


def _class_outputs(
    meanings: Mapping[str, Sequence[_Meaning]], task: str, chosen: str, *, known: bool
) -> set[str]:
    names = {
        name
        for name, found in meanings.items()
        if any(meaning.task == "classification" and meaning.doubt < _POSSIBLE for meaning in found)
    }
    if task == "classification":
        return names | {chosen}
    if known:  # what was only a guess for the other outputs is now a poor one
        return {name for name in names - {chosen} if meanings[name][0].doubt < _GUESS}
    return names


def _holds_columns(array: np.ndarray, meanings: Sequence[_Meaning]) -> bool:
    is_vector = array.dtype.kind == "f" and array.size > 0 and sum(size > 1 for size in array.shape[1:]) <= 1
    return is_vector and (meanings[0].task == "regression" or meanings[0].doubt >= _GUESS)


def _layout(
    runs: Sequence[Feed], options: AccuracyOptions, truth: GroundTruth, *, known: bool
) -> Layout | None:
    """Where the model is ``known`` to be a detector, its values need only allow a layout."""
    decode, count = options.decode, len(truth.class_names) or None
    if callable(decode) or (decode and decode not in LAYOUTS):
        function = decode if callable(decode) else load_function(decode)
        return UsersFunction(name_of(decode), tuple(runs[0]), function)
    tried = [decode] if decode else [None, *(LAYOUTS if known else ())]
    return next(filter(None, (find_layout(runs, name, count) for name in tried)), None)


def _example(runs: Sequence[Feed], name: str) -> np.ndarray:
    arrays = [np.atleast_1d(run[name]) for run in runs[:_EXAMPLES]]
    return np.concatenate([array for array in arrays if array.shape[1:] == arrays[0].shape[1:]])


def _meanings(name: str, array: np.ndarray, truth: GroundTruth) -> list[_Meaning]:
    """Every task that could have this output, and how sure that is."""
    sizes = [size for size in array.shape[1:] if size > 1]
    if not array.size:
        return []
    is_map = len(sizes) in (2, 3) and array.ndim in (3, 4) and array.dtype.kind in "fiub"
    found = [_segmentation(name, array, truth)] if is_map else []
    if array.dtype.kind != "f" and not (is_byte(array) and len(sizes) == 1):
        return found + (
            [] if sizes else [_Meaning(_LIKELY, "classification", f"from its values: {name!r} holds classes")]
        )

    named = next((task for task, pattern in _NAMES.items() if pattern.search(name)), None)
    found += [_Meaning(_POSSIBLE, task, "") for task in _NAMES]
    if len(sizes) <= 1:
        values = as_floats(array).reshape(len(array), -1)
        return [*found, _by_values(name, values) or _by_name_or_labels(name, named, values, truth.labels)]
    for_tokens = named == "embedding" and array.ndim == 3 and array.shape[2] >= _MIN_EMBEDDING
    if named and (for_tokens or (named == "classification" and class_scores(array) is not None)):
        found.append(_Meaning(_LIKELY, named, f"from the name {name!r}"))
    return found


def _by_values(name: str, rows: np.ndarray) -> _Meaning | None:
    """Of an output with one vector for each sample."""
    if rows.shape[1] > 1 and are_probabilities(rows) and not is_whole(rows):
        return _Meaning(_SURE, "classification", f"from its values: those of {name!r} add up to 1")
    if rows.shape[1] >= _MIN_EMBEDDING and _are_unit_vectors(rows):
        return _Meaning(_SURE, "embedding", f"from its values: {name!r} holds vectors of length 1")
    return None


def _by_name_or_labels(name: str, named: str | None, rows: np.ndarray, labels: np.ndarray | None) -> _Meaning:
    """``named`` is the task that the output's name suggests."""
    by_name, single = f"from the name {name!r}", rows.shape[1] == 1
    if named == "embedding":
        return _Meaning(_LIKELY if rows.shape[1] >= _MIN_EMBEDDING else _POSSIBLE, named, by_name)
    if named != "regression" and labels is not None and _are_classes(labels, two=single):
        return _Meaning(_LIKELY if single else _SURE, "classification", "from the labels")
    if named:
        return _Meaning(_LIKELY, named, by_name)
    if labels is not None and _are_targets(labels, rows):
        return _Meaning(_LIKELY, "regression", "from the labels")
    if single:
        return _Meaning(_GUESS, "regression", f"{name!r} may also be a classifier's score")
    # Passing a ruined classifier costs more than failing an embedding.
    return _Meaning(_GUESS, "classification", f"{name!r} may also be an embedding or a regression")


def _are_classes(labels: np.ndarray, *, two: bool) -> bool:
    if labels.dtype.kind not in "fiu":
        return True
    known = labels[~np.isnan(labels)]
    return bool(np.isin(known, (-1, 0, 1)).all()) if two else is_whole(known)


def _are_targets(labels: np.ndarray, values: np.ndarray) -> bool:
    return (
        labels.dtype.kind == "f" and labels[0].size == values.shape[1] and not _are_classes(labels, two=False)
    )


def _are_unit_vectors(rows: np.ndarray) -> bool:
    """A confident classifier's scores have a length of 1 too, all of it in one place."""
    return bool(np.allclose(np.linalg.norm(rows, axis=1), 1, atol=0.01) and np.median(rows.max(1)) < 0.9)


def _holds_classes(array: np.ndarray) -> bool:
    one_channel = array.ndim == 3 or array.shape[class_axis(array)] == 1
    return one_channel and (array.dtype.kind != "f" or is_whole(array))


def _segmentation(name: str, array: np.ndarray, truth: GroundTruth) -> _Meaning:
    if truth.labels is not None and is_masks(truth.labels):
        return _Meaning(_SURE, "segmentation", "from the labels")
    doubt, reason = _segmentation_by_values(name, array) or (_POSSIBLE, "")
    if doubt >= _GUESS and array.ndim == 4 and _NAMES["classification"].search(name):
        doubt, reason = _SURE, f"from the name {name!r}"
    return _Meaning(doubt, "segmentation", reason)


def _segmentation_by_values(name: str, array: np.ndarray) -> tuple[int, str] | None:
    scores = as_floats(array[:, None] if array.ndim == 3 else np.moveaxis(array, class_axis(array), 1))
    if min(scores.shape[2:]) < _MIN_SIDE or scores.shape[1] > MOST_CLASSES:
        return None
    if _holds_classes(array):
        return (
            (_SURE, f"from its values: {name!r} holds regions of classes")
            if _is_class_map(array, scores)
            else None
        )
    if scores.shape[1] == 1:
        # Logits of a foreground. Their cosine hardly moves when a small object is lost.
        is_foreground = array.ndim == 4 and np.median(scores) < -2 and scores.max() > 2
        return (
            (_GUESS, f"{name!r} may also be a map of amounts")
            if is_foreground and _has_regions(scores[:, 0] > 0)
            else None
        )
    if not (np.ptp(top := scores.argmax(1)) and _has_regions(top)):
        return None
    if are_probabilities(scores, 1):
        return _SURE, f"from its values: those of each pixel of {name!r} add up to 1"
    # A picture or a map of features has regions too, but seldom a clear winner among signed values.
    clear_winner = scores.min() < 0 and np.median(np.ptp(scores, axis=1)) > 2
    if clear_winner and not _NAMES["embedding"].search(name):
        return _SURE, f"from its values: the top classes of {name!r} form regions"
    return None


def _is_class_map(array: np.ndarray, scores: np.ndarray) -> bool:
    few = (array.dtype.kind != "f" and not is_byte(array)) or len(np.unique(array)) <= _MASK_CLASSES
    return bool(few and 0 <= scores.min() <= scores.max() < MOST_CLASSES and _has_regions(scores[:, 0]))


def _has_regions(classes: np.ndarray) -> bool:
    down, across = classes[:, 1:] == classes[:, :-1], classes[:, :, 1:] == classes[:, :, :-1]
    return bool(min(down.mean(), across.mean()) > 0.75)


def _evaluator(
    task: str, names: Sequence[str], example: np.ndarray
) -> Callable[[GroundTruth], Evaluator] | None:
    name = names[0]
    if task == "segmentation":
        return partial(
            SegmentationEvaluator, output=name, example=example, holds_classes=_holds_classes(example)
        )
    if task == "classification":
        one_vector = example.dtype.kind == "f" and sum(size > 1 for size in example.shape[1:]) == 1
        return partial(ClassificationEvaluator, output=name) if one_vector else None
    if task == "embedding":
        return partial(EmbeddingEvaluator, output=name)
    return partial(RegressionEvaluator, outputs=names)


_FINDERS = {"boxes": find_decoded, "detr": find_detr, "yolo": find_yolo}


def find_layout(runs: Sequence[Feed], decode: str | None, class_count: int | None) -> Layout | None:
    """From the reference's first runs. With ``decode``, the values need only allow that layout."""
    if decode:
        return _FINDERS[decode](runs, class_count, True)
    return next(filter(None, (find(runs, class_count, False) for find in _FINDERS.values())), None)
