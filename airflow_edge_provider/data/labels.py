"""Each sample's label, from an array, a text file, a table's column, or its subfolder.

The readers only find them. Boxes and masks are in ``images/annotations.py``.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from airflow_edge_provider.data.arrays import Array, size_of
from airflow_edge_provider.data.classes import GIVE_CLASSES, check_count, class_indexes, find_classes
from airflow_edge_provider.data.files import Warn, read_text
from airflow_edge_provider.data.shapes import show
from airflow_edge_provider.data.tables import Sentence
from airflow_edge_provider.errors import InputError, as_utf8

LABELS = "labels"
LABEL_NAMES = (LABELS, "label", "y")  # in any letter case, the preferred one first
MAX_LABEL_BYTES = 2 * 2**30
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(?!\d{3}$)\d+)")  # 1,234 could also be thousands
_TOTALS = ("total", "grand total", "sum")
_FILE_AND_LABEL = re.compile(r"(.+\.np[yz])[\s,;]+(.+)", re.IGNORECASE)
_ONE_PER_LINE = "write one label on each line, in the order of the samples"
_MAX_NAMED = 5


@dataclass(frozen=True)
class ModelClasses:
    """What is known of the classes that the labels refer to."""

    given: list[str]  # by the user
    stated: list[str]  # in the model's metadata
    counts: set[int | None]  # as ``class_counts`` gives them; empty for a model that is no classifier
    scores_words: bool  # whether a metric, or an output of strings, can use labels that are no classes


def label_key(names: Iterable[str]) -> str | None:
    """Which of these names holds the labels."""
    found = [name for name in names if name.lower() in LABEL_NAMES]
    return min(found, key=lambda name: (LABEL_NAMES.index(name.lower()), not name.islower()), default=None)


def holds_labels(key: str, array: Array, count: int) -> bool:
    """``y`` is also a common name for saved outputs, so it counts only as one class for each sample."""
    if key.lower() != "y":
        return True
    if (count > 1 and array.shape[:1] != (count,)) or size_of(array) > MAX_LABEL_BYTES:
        return False
    if array.dtype.kind not in "fc":
        return True
    values = array.read(0, math.prod(array.shape))
    return bool((values == values.round()).all())


def from_array(array: Array, count: int, where: str) -> np.ndarray:
    shape = array.shape if count > 1 or array.shape[:1] == (1,) else (1, *array.shape)
    if shape[:1] != (count,) or size_of(array) > MAX_LABEL_BYTES:
        raise InputError(
            f"the labels in {where} are {show(array.shape)}, for {count} samples",
            "give one label for each sample, along the first axis, and at most 2 GiB of them",
        )
    return array.read(0, math.prod(shape)).reshape(shape)


def from_text_file(path: Path, where: str, count: int, files: Sequence[str]) -> np.ndarray | None:
    """One label on each line, or a file's name and its label. ``None`` for a list of class names."""
    stripped = (line.strip() for line in read_text(path, where).split("\n"))
    lines = {number: line for number, line in enumerate(stripped, 1) if line and not line.startswith("#")}
    if lines and lines[min(lines)].lower() in LABEL_NAMES:
        del lines[min(lines)]  # a header
    lines = _by_file(lines, files, where) or lines
    words = [number for number, line in lines.items() if _number(line) is None]
    if not words:
        if len(lines) != count:
            raise InputError(f"{where} has {len(lines)} labels, for {count} samples", _ONE_PER_LINE)
        return _as_array(list(map(_number, lines.values())))
    if len(words) < len(lines):
        raise InputError(
            f"line {words[0]} of {where} is {lines[words[0]][:40]!r}, but other lines are numbers",
            _ONE_PER_LINE,
        )
    if not any(map(str.isalpha, "".join(lines.values()))):
        raise InputError(f"line {words[0]} of {where} is not one number", _ONE_PER_LINE)
    return np.array(list(lines.values())) if len(lines) == count else None


def _by_file(lines: dict[int, str], files: Sequence[str], where: str) -> dict[int, str]:
    """The labels by line, in the order of the files. Empty where no line names a file."""
    pairs = {number: match for number, line in lines.items() if (match := _FILE_AND_LABEL.fullmatch(line))}
    if not pairs:
        return {}
    numbers = {match[1]: number for number, match in pairs.items()}
    if missing := [name for name in files if name not in numbers]:
        raise InputError(f"{where} has no line for {missing[0]}", "add it, as the name and its label")
    if len(numbers) < len(pairs):
        twice = next(match[1] for number, match in pairs.items() if numbers[match[1]] != number)
        raise InputError(f"{where} has several lines for {twice}", "keep one of them")
    return {numbers[name]: pairs[numbers[name]][2] for name in files}


def names_as_indexes(labels: np.ndarray, model: ModelClasses, where: str) -> np.ndarray:
    """Labels that came with arrays are looked up only if they are strings, and the user gave classes."""
    if model.given and labels.dtype.kind in "SU" and labels.ndim == 1:
        return class_indexes(labels.astype(str).tolist(), model.given, where)
    return labels


def from_column(rows: Sequence[Sentence], model: ModelClasses, where: str) -> np.ndarray:
    """Class numbers, a regression's targets, or words."""
    if missing := [row.line for row in rows if not row.label]:
        raise InputError(f"line {missing[0]} of {where} has no label, but others do", "label every row")
    words = [row.label or "" for row in rows]
    numbers = list(map(_cell_number, words))
    if None not in numbers:
        _refuse_total(rows[-1], _as_array(numbers), where)
    classes = model.given or model.stated
    if names := _class_names(words, numbers, classes):
        if model.counts:
            check_count(classes, model.counts)
        return class_indexes(names, classes, where)
    if None not in numbers:
        return _as_array(numbers)
    first = numbers.index(None)
    cause = f"the label on line {rows[first].line} of {where} is {words[first]!r}"
    if any(number is not None for number in numbers) and not any(map(str.isalpha, words[first])):
        raise InputError(
            f"{cause}, which is not clearly one number",
            "write numbers with a decimal point, and without thousands separators",
        )
    if not model.scores_words:
        raise InputError(f"{cause}, not a class's number", GIVE_CLASSES)
    return np.array(words)


def _class_names(words: list[str], numbers: list[float | None], classes: list[str]) -> list[str] | None:
    """The labels as names of classes; ``None`` where they are not meant as names."""
    if not classes:
        return None
    if None in numbers:
        return words
    # Where the classes are themselves numbers, such as 1 to 5 stars, a label is a name and not an index.
    numbered = {_cell_number(name): name for name in classes}
    if None in numbered and len(find_classes(words, classes)) < len(set(words)):
        return None
    # pandas writes 1 as 1.0
    return [numbered.get(number, word) for number, word in zip(numbers, words, strict=True)]


def _refuse_total(last: Sentence, values: np.ndarray, where: str) -> None:
    is_named_so = last.text.casefold().rstrip(":") in _TOTALS
    if is_named_so and len(values) > 2 and math.isclose(values[-1], values[:-1].sum()):
        raise InputError(f"line {last.line} of {where} is the total of the labels", "remove that row")


def _number(word: str) -> float | None:
    return float(word) if _NUMBER.fullmatch(word) and abs(float(word)) < 2**53 else None


def _cell_number(word: str) -> float | None:
    """A spreadsheet may write a decimal comma. In labels.txt, a comma may separate two values."""
    return _number(word.replace(",", ".") if _DECIMAL_COMMA.fullmatch(word) else word)


def _as_array(numbers: Sequence[float | None]) -> np.ndarray:
    values = np.array(numbers, np.float64)
    return values.astype(np.int64) if (values == values.round()).all() else values


def from_subfolders(
    own: Sequence[str], subfolders: list[str], model: ModelClasses, where: str, warn: Warn
) -> tuple[np.ndarray, list[str]]:
    """The class of each file, whose subfolder is in ``own``, and the names of the model's classes."""
    if not all(own):
        raise InputError(
            f"{where} has samples both in subfolders and beside them",
            "put each file in its class's folder",
        )
    classes, counts, used = model.given, model.counts, sorted(set(own))
    stated = model.stated
    matched = {} if classes else find_classes(used, stated)
    if classes:
        check_count(classes, counts)
    elif len(matched) == len(used):
        classes = stated
    elif len(subfolders) in counts or len(used) in counts:
        classes = subfolders if len(subfolders) in counts else used
        if any(classes.index(name) != index for name, index in matched.items()):
            unknown = [name for name in used if name not in matched]
            raise InputError(
                f"the model names its classes in another order than the subfolders of {where}, "
                f"and has no class for {first_few(unknown)}",
                f"name the subfolders as the model does ({first_few(stated)}), or {GIVE_CLASSES}",
            )
        if classes != sorted(classes, key=natural_key):
            warn(
                f"the folders of {where} are in the order {first_few(classes)}, as torchvision and Keras "
                "sort them; give classes if the model has another"
            )
    else:
        has = " or ".join(str(count) for count in counts if count) or "an unstated number of"
        raise InputError(
            f"{where} has {len(used)} subfolders and the model {has} classes; the order is unknown",
            GIVE_CLASSES,
        )
    return class_indexes(own, classes, where), list(map(as_utf8, classes))


def natural_key(name: str) -> list[object]:
    """Sorts class_2 before class_10."""
    pieces = re.split(r"([0-9]+)", name)
    return [[int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name]


def first_few(names: Sequence[str]) -> str:
    """For a message."""
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return as_utf8(", ".join(names[:_MAX_NAMED])) + more
