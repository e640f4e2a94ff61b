"""Which of the model's classes a folder, a label or a category is. The order is never guessed."""

from __future__ import annotations

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from airflow_edge_provider.data.files import read_text
from airflow_edge_provider.data.tables import unquoted
from airflow_edge_provider.data.ultralytics import is_data_yaml, read_names
from airflow_edge_provider.errors import InputError, as_utf8, nearest
from airflow_edge_provider.records import TensorSpec

GIVE_CLASSES = "give classes: the model's class names in order, as a list or a file with one on each line"


def read_classes(path: Path, name: str) -> list[str]:
    if is_data_yaml(name):
        return read_names(path, name)
    text = read_text(path, name)
    if path.suffix.lower() == ".json":
        return _json_classes(text, name)
    numbered = [line.rstrip().replace("\t", " ").rpartition(" ") for line in text.split("\n") if line.strip()]
    tokens = [token for at, (token, _, number) in enumerate(numbered) if token and number == str(at)]
    if len(tokens) == len(numbered) and any(token.startswith("<") for token in tokens):
        return tokens  # a recognizer's tokens.txt, with lines such as "<blk> 0"
    lines = (unquoted(line.strip().rstrip(",;").strip()).strip() for line in text.split("\n"))
    if not (classes := [line for line in lines if line]):
        raise InputError(f"{name} holds no class names", "write one on each line, in the model's order")
    return classes


def _json_classes(text: str, name: str) -> list[str]:
    """A list, or each name's number as in a tokenizer's vocab.json."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}", "save it again") from error
    if content and isinstance(content, list):
        return [as_utf8(str(item)) for item in content]
    if isinstance(content, dict) and all(isinstance(number, int) for number in content.values()):
        names = {number: as_utf8(token) for token, number in content.items()}
        if names and sorted(names) == list(range(len(names))):
            return [names[number] for number in range(len(names))]
    raise InputError(
        f"{name} does not give a name for each number from 0",
        'write it as {"<pad>": 0, "a": 1}, without gaps',
    )


def class_counts(outputs: Sequence[TensorSpec]) -> set[int | None]:
    """For each output that could be a classifier's: its classes, or ``None`` if its shape does not tell."""
    counts: set[int | None] = set()
    for spec in outputs:
        shape = spec.shape or [None]
        sizes = [size for size in shape[len(shape) > 1 :] if size != 1]
        if len(sizes) == 1:
            counts.add(sizes[0] if isinstance(sizes[0], int) else None)
        elif not sizes:  # one score for yes or no, or else the class itself
            counts.add(2 if spec.dtype.startswith("float") else None)
    return counts


def check_count(classes: Sequence[str], counts: set[int | None]) -> None:
    if None not in counts and len(classes) not in counts:
        raise InputError(
            f"classes has {len(classes)} names, but the model has {' or '.join(map(str, counts))} classes",
            "list every class of the model in order, a background class too, and no header",
        )


def find_classes(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """The index of each name that is among the classes."""
    exact, alike = defaultdict(list), defaultdict(list)
    for index, name in enumerate(classes):
        exact[name].append(index)
        # ImageNet's list has lines such as "n01440764 tench, Tinca tinca"; folders have its first word.
        synset = re.match(r"n\d{8}(?=\W)", name)
        alike[synset[0] if synset else plain_name(name)].append(index)
    found = {name: indexes for name in names if (indexes := exact.get(name) or alike.get(plain_name(name)))}
    if twice := [name for name, indexes in found.items() if len(indexes) > 1]:
        raise InputError(f"classes has {twice[0]!r} more than once", "give each class a name of its own")
    return {name: indexes[0] for name, indexes in found.items()}


def plain_name(name: str) -> str:
    """Spreadsheets change case, macOS writes accents apart from their letters, and folders avoid spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def class_indexes(names: Sequence[str], classes: Sequence[str], where: str) -> np.ndarray:
    found = find_classes(set(names), classes)
    if (unknown := next((name for name in names if name not in found), None)) is not None:
        raise InputError(f"{unknown!r} in {where} is not among the classes", nearest(unknown, classes)[:300])
    return np.array([found[name] for name in names], np.int64)


def _ids_by_name(
    categories: Mapping[int, str], count: int | None, classes: Sequence[str]
) -> list[int] | None:
    """``None`` where the names do not decide. ``categories`` come in the order of their ids."""
    if count not in (None, len(classes), len(classes) + 1):  # the last may be "no object"
        return None
    ids, found = list(categories), find_classes(set(categories.values()), classes)
    # Of two categories with one name, the first is Roboflow's unused one.
    by_index = {found[name]: id_ for id_, name in categories.items() if name in found}
    # Some names may be spelt otherwise, while the others show that the order is the same.
    in_order = count == len(ids) and all(ids[index : index + 1] == [id_] for index, id_ in by_index.items())
    if not by_index or in_order:
        return None
    return [by_index.get(index, -1) for index in range(count or len(classes))]


def category_ids(
    categories: Mapping[int, str], count: int | None, classes: Sequence[str] | None, unused_zero: bool = False
) -> list[int]:
    """For each of a detector's classes, its id in a COCO file; -1 where the file lacks it.

    Roboflow adds a category 0 without boxes (``unused_zero``), which a model may or may not have.
    """
    ids = sorted(categories)
    if unused_zero and count == len(ids) - 1:
        ids.remove(0)
    if classes and (by_name := _ids_by_name({id_: categories[id_] for id_ in ids}, count, classes)):
        return by_name
    if count == len(ids) or (count is None and ids == list(range(len(ids)))):
        return ids
    if count is not None and count > ids[-1]:
        return [index if index in categories else -1 for index in range(count)]
    raise InputError(
        f"it is unclear how the model's {count or 'numbered'} classes match the {len(ids)} categories of "
        f"the labels (ids {ids[0]} to {ids[-1]})",
        f"{GIVE_CLASSES}, spelt as the categories are",
    )
