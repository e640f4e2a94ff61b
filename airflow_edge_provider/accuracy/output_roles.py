"""Which task a single output could belong to, by its shape, its values, its name and the labels."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from airflow_edge_provider.accuracy.answers import (
    are_probabilities,
    as_floats,
    class_scores,
    is_byte,
    is_whole,
)
from airflow_edge_provider.accuracy.tasks.base import GroundTruth
from airflow_edge_provider.accuracy.tasks.segmentation import MOST_CLASSES, class_axis, is_masks

# Raw logits, an embedding and a regression can all hold the same numbers.
_NAMES = {
    "classification": re.compile(r"logit|prob|softmax", re.IGNORECASE),
    "embedding": re.compile(r"embed|hidden|feature|pooler|latent", re.IGNORECASE),
    "regression": re.compile(r"box|coord|keypoint|landmark", re.IGNORECASE),
}
# With these the model's author says what the output is. Any tensor at all may be called "features".
_PLAIN_NAMES = re.compile(
    r"logit|prob|softmax|embed|^(class_)?scores$|^last_hidden_state$|^pooler_output$", re.IGNORECASE
)
_CLASS_SCORES = ("scores", "class_scores")  # only as a vector; a single score may be anything
_MIN_EMBEDDING, _MIN_SIDE = 16, 8
_MASK_CLASSES = 32  # bytes with more distinct values are a picture
SURE, LIKELY, GUESS, POSSIBLE = range(4)


class Role(NamedTuple):
    doubt: int
    task: str
    reason: str


def roles_of(name: str, array: np.ndarray, truth: GroundTruth, *, by_name: bool) -> list[Role]:
    """Every task that could have this output, and how sure that is. ``by_name`` lets a vague name tell."""
    by_name = by_name or bool(_PLAIN_NAMES.search(name))
    sizes = [size for size in array.shape[1:] if size > 1]
    if not array.size:
        return []
    is_map = len(sizes) in (2, 3) and array.ndim in (3, 4) and array.dtype.kind in "fiub"
    found = [_segmentation(name, array, truth, by_name)] if is_map else []
    if array.dtype.kind != "f" and not (is_byte(array) and len(sizes) == 1):
        return found + (
            [] if sizes else [Role(LIKELY, "classification", f"from its values: {name!r} holds classes")]
        )

    named = next((task for task, pattern in _NAMES.items() if by_name and pattern.search(name)), None)
    found += [Role(POSSIBLE, task, "") for task in _NAMES]
    if len(sizes) <= 1:
        values = as_floats(array).reshape(len(array), -1)
        named = "classification" if by_name and sizes and name in _CLASS_SCORES else named
        return [*found, _by_values(name, values) or _by_name_or_labels(name, named, values, truth)]
    if named and _fits_name(array, named):
        found.append(Role(LIKELY, named, f"from the name {name!r}"))
    return found


def _fits_name(array: np.ndarray, named: str) -> bool:
    """Whether an output with several vectors for each sample can be what its name says."""
    for_tokens = named == "embedding" and array.ndim == 3 and array.shape[2] >= _MIN_EMBEDDING
    fits = for_tokens or (named == "classification" and class_scores(array) is not None)
    return fits and not _may_hold_boxes(array)


def _may_hold_boxes(array: np.ndarray) -> bool:
    """Whatever its name: logits and hidden states do not have many columns that stay between 0 and 1."""
    if array.ndim != 3 or are_probabilities(array):
        return False
    in_range = (array >= 0) & (array <= 1)
    return max(in_range.all((0, rows)).mean() for rows in (1, 2)) >= 0.2


def _by_values(name: str, rows: np.ndarray) -> Role | None:
    """Of an output with one vector for each sample."""
    if rows.shape[1] > 1 and are_probabilities(rows) and not is_whole(rows):
        return Role(SURE, "classification", f"from its values: those of {name!r} add up to 1")
    if rows.shape[1] >= _MIN_EMBEDDING and _are_unit_vectors(rows):
        return Role(SURE, "embedding", f"from its values: {name!r} holds vectors of length 1")
    return None


def _by_name_or_labels(name: str, named: str | None, rows: np.ndarray, truth: GroundTruth) -> Role:
    """``named`` is the task that the output's name suggests."""
    by_name, single, labels = f"from the name {name!r}", rows.shape[1] == 1, truth.labels
    if named == "embedding":
        return Role(LIKELY if rows.shape[1] >= _MIN_EMBEDDING else POSSIBLE, named, by_name)
    if named != "regression" and labels is not None and _are_classes(labels, two=single):
        return Role(LIKELY if single else SURE, "classification", "from the labels")
    if single and truth.samples and truth.samples[0].text_pair:  # such scores may all have one sign
        return Role(LIKELY, "regression", "from the data: it gives each pair of texts one score")
    if named:
        return Role(LIKELY, named, by_name)
    if not single and len(truth.class_names) == rows.shape[1]:
        return Role(LIKELY, "classification", "from the names of its classes")
    if labels is not None and _are_targets(labels, rows):
        return Role(LIKELY, "regression", "from the labels")
    if single:
        return Role(GUESS, "regression", f"{name!r} may also be a classifier's score")
    return Role(GUESS, "classification", f"{name!r} may also be an embedding or a regression")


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


def holds_classes(array: np.ndarray) -> bool:
    one_channel = array.ndim == 3 or array.shape[class_axis(array)] == 1
    return one_channel and (array.dtype.kind != "f" or is_whole(array))


def _segmentation(name: str, array: np.ndarray, truth: GroundTruth, by_name: bool) -> Role:
    if truth.labels is not None and is_masks(truth.labels):
        return Role(SURE, "segmentation", "from the labels")
    doubt, reason = _segmentation_by_values(name, array) or (POSSIBLE, "")
    if by_name and doubt >= GUESS and array.ndim == 4 and _NAMES["classification"].search(name):
        doubt, reason = SURE, f"from the name {name!r}"
    return Role(doubt, "segmentation", reason)


def _segmentation_by_values(name: str, array: np.ndarray) -> tuple[int, str] | None:
    scores = as_floats(array[:, None] if array.ndim == 3 else np.moveaxis(array, class_axis(array), 1))
    if min(scores.shape[2:]) < _MIN_SIDE or scores.shape[1] > MOST_CLASSES:
        return None
    if holds_classes(array):
        return (
            (SURE, f"from its values: {name!r} holds regions of classes")
            if _is_class_map(array, scores)
            else None
        )
    if scores.shape[1] == 1:
        # Logits of a foreground. Their cosine hardly moves when a small object is lost.
        is_foreground = array.ndim == 4 and np.median(scores) < -2 and scores.max() > 2
        return (
            (GUESS, f"{name!r} may also be a map of amounts")
            if is_foreground and _has_regions(scores[:, 0] > 0)
            else None
        )
    if not (np.ptp(top := scores.argmax(1)) and _has_regions(top)):
        return None
    if are_probabilities(scores, 1):
        return SURE, f"from its values: those of each pixel of {name!r} add up to 1"
    # A picture or a map of features has regions too, but seldom a clear winner among signed values.
    clear_winner = scores.min() < 0 and np.median(np.ptp(scores, axis=1)) > 2
    if clear_winner and not _NAMES["embedding"].search(name):
        return SURE, f"from its values: the top classes of {name!r} form regions"
    return None


def _is_class_map(array: np.ndarray, scores: np.ndarray) -> bool:
    few = (array.dtype.kind != "f" and not is_byte(array)) or len(np.unique(array)) <= _MASK_CLASSES
    return bool(few and 0 <= scores.min() <= scores.max() < MOST_CLASSES and _has_regions(scores[:, 0]))


def _has_regions(classes: np.ndarray) -> bool:
    down, across = classes[:, 1:] == classes[:, :-1], classes[:, :, 1:] == classes[:, :, :-1]
    return bool(min(down.mean(), across.mean()) > 0.75)
