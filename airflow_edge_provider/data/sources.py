"""From a file, a folder or a function to groups of named arrays. No model is involved yet."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from airflow_edge_provider.data.arrays import Array, check_size, open_arrays, size_of
from airflow_edge_provider.data.functions import load_function
from airflow_edge_provider.errors import EdgebenchError, InputError

LABELS = "labels"
MAX_GROUPS = 100_000  # files in a folder, or items from a function


@dataclass(frozen=True)
class Group:
    """Arrays that belong together: one file, or one item from a function."""

    label: str
    arrays: dict[str, Array]
    ordered: bool = False  # unnamed, in the order of the model's inputs; one more is the labels


@dataclass(frozen=True)
class Contents:
    groups: list[Group]
    labels: Array | None = None  # a folder's labels.npy, for all its samples


def read_source(source: Path | str, scratch: Path, label: str, input_names: Sequence[str] = ()) -> Contents:
    """``source`` is a path, or a string that names a function."""
    if isinstance(source, str):
        return Contents(_within_limits(_from_function(source, scratch), label))
    if not source.is_dir():
        return Contents([Group(label, open_arrays(source, scratch, label))])

    files = [
        each for each in source.iterdir() if each.suffix.lower() in (".npz", ".npy") and each.name[0] != "."
    ]
    _check_count(len(files), label)
    groups = _within_limits(
        (
            Group(
                f"{label.rstrip('/')}/{each.name}",
                open_arrays(each, scratch, f"{label.rstrip('/')}/{each.name}"),
            )
            for each in sorted(files, key=_natural)
        ),
        label,
    )
    named = {
        file.stem: group.arrays["arr_0"]
        for file, group in zip(sorted(files, key=_natural), groups, strict=True)
        if file.suffix.lower() == ".npy" and "arr_0" in group.arrays
    }
    if len(named) == len(groups) and (len(input_names) > 1 or set(input_names) & set(named)):
        return Contents([Group(label, named)])
    labels = named.get(LABELS)
    samples = [group for group in groups if labels is None or group.arrays.get("arr_0") is not labels]
    return Contents(_within_limits(samples, label), labels)


def _natural(path: Path) -> list[Any]:
    """Puts 2.npy before 10.npy, which is the order that labels and outputs are expected in."""
    pieces = re.split(r"([0-9]+)", path.name)
    return [[int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name]


def _check_count(count: int, label: str) -> None:
    if count > MAX_GROUPS:
        raise InputError(f"{label} has more than {MAX_GROUPS:,} files or items", "use fewer samples")


def _within_limits(groups: Iterable[Group], label: str) -> list[Group]:
    kept, size_bytes = [], 0
    for group in groups:
        kept.append(group)
        size_bytes += sum(map(size_of, group.arrays.values()))
        check_size(size_bytes, label)
        _check_count(len(kept), label)
    if not kept:
        raise InputError(
            f"{label} holds no samples", "give .npz or .npy files, or a function that returns arrays"
        )
    return kept


def _from_function(name: str, scratch: Path) -> Iterator[Group]:
    """Each item goes to disk as it comes, so a generator may yield more than fits in memory."""
    function = load_function(name)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        result = function()
        lone = isinstance(result, Mapping | tuple | str) or hasattr(result, "__array__")
        for number, item in enumerate([result] if lone or not isinstance(result, Iterable) else result):
            label = name if lone else f"item {number} of {name}"
            arrays = {}
            for index, (key, value) in enumerate(_named(item).items()):
                path = folder / f"{number}-{index}.npy"
                np.save(path, _plain(value, f"{key!r} in {label}"), allow_pickle=False)
                arrays[str(key)] = open_arrays(path, scratch, label)["arr_0"]
            yield Group(label, arrays, ordered=not isinstance(item, Mapping))
    except EdgebenchError:
        raise
    except Exception as error:
        raise InputError(f"{name} raised {type(error).__name__}: {error}", "correct the function") from error


def _named(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    # A DataLoader yields [inputs, labels].
    several = isinstance(item, tuple) or (
        isinstance(item, list) and all(getattr(each, "ndim", 0) for each in item)
    )
    return {f"arr_{index}": value for index, value in enumerate(item if several else [item])}


def _plain(value: Any, label: str) -> np.ndarray:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype != object:
        return array
    if all(isinstance(each, str) for each in array.flat):
        return array.astype(str)
    raise InputError(
        f"{label} is a {type(value).__name__}, not an array of numbers or strings",
        "return or yield arrays, or dicts of arrays keyed by input name",
    )
