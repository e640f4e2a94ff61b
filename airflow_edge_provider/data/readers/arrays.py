"""Arrays from a file, a folder or a function."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from airflow_edge_provider.data import labels
from airflow_edge_provider.data.arrays import Array, check_size, open_arrays, plain_array, size_of
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.files import locate
from airflow_edge_provider.data.functions import load_function
from airflow_edge_provider.data.labels import LABEL_NAMES, holds_labels, label_key
from airflow_edge_provider.data.layout import Group
from airflow_edge_provider.data.options import NO_LABELS
from airflow_edge_provider.data.quantized import QuantizedSpec
from airflow_edge_provider.data.readers.request import Request, check_items
from airflow_edge_provider.errors import EdgebenchError, InputError

_SUFFIXES = (".npz", ".npy")
_MAX_NAMED = 8


def read_arrays(request: Request) -> Dataset:
    place, scratch, name = locate(request.work, request.source), request.work.folder(), request.name
    others: list[Path] = []  # what a folder holds besides its samples
    if isinstance(place, str):
        groups = _within_limits(_from_function(place, scratch), name)
    elif place.is_dir():
        names = [request.hints.aliases.get(spec.name, spec.name) for spec in request.required]
        files, others = _list_folder(place, names)
        groups = _open_files(files, scratch, name.rstrip("/"), names)
    else:
        groups = [Group(name, open_arrays(place, scratch, name))]
    data = request.dataset(groups)
    found, left_out = _find_labels(data, others, scratch)
    classes = found  # so that the same samples are chosen with and without labels
    if request.options.labels == NO_LABELS:
        found = None
    elif found is not None:
        found = labels.names_as_indexes(found, request.classes, name)
    data = data.with_labels(found)
    data = data.changed(sha256=data.hash_values(), warnings=_warnings(request, data, left_out))
    return data.sample(request.max_samples, classes) if request.max_samples else data


def _list_folder(folder: Path, input_names: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The files that hold samples, in order, and the others. ``labels.npy`` labels the whole folder."""
    entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    files = [path for path in entries if path.suffix.lower() in _SUFFIXES]
    # With labels_2.npy beside it, labels.npy is only that of the first part.
    continued = {key for number, key in _parts([path.stem for path in files], input_names) if number >= 0}
    files = [
        path
        for path in files
        if not (_is_named_as_labels(path, ".npy") and path.stem not in {*input_names, *continued})
    ]
    return sorted(files, key=_natural), sorted(set(entries) - set(files))


def _is_named_as_labels(path: Path, suffix: str) -> bool:
    return path.stem.lower() in LABEL_NAMES and path.suffix.lower() == suffix


def _open_files(files: list[Path], scratch: Path, where: str, input_names: Sequence[str]) -> list[Group]:
    """Each file holds samples, unless they are .npy files that are named after the inputs."""
    check_items(len(files), where)
    names = {path: f"{where}/{path.name}" for path in files}
    groups = _within_limits(
        (Group(names[path], open_arrays(path, scratch, names[path])) for path in files), where
    )
    named = {
        path.stem: group.arrays["arr_0"]
        for path, group in zip(files, groups, strict=True)
        if path.suffix.lower() == ".npy" and "arr_0" in group.arrays
    }
    if len(named) == len(files) and (len(input_names) > 1 or set(input_names) & set(named)):
        return _by_number(named, where, input_names)
    return groups


def _parts(stems: Iterable[str], input_names: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Each file's number, or -1, and the input or labels that it holds: ``x_2`` gives 2 and ``x``."""
    keys = "|".join(map(re.escape, sorted({*input_names, *LABEL_NAMES}, key=len, reverse=True)))
    for stem in stems:
        match = None if stem in input_names else re.fullmatch(rf"({keys})[ _.-]?\(?([0-9]+)\)?", stem)
        yield (int(match[2]), match[1]) if match else (-1, stem)


def _by_number(named: dict[str, Array], where: str, input_names: Sequence[str]) -> list[Group]:
    """One file for each input. ``x_2.npy`` goes with ``mask_2.npy``, after ``x.npy`` and ``mask.npy``."""
    parts: dict[int, dict[str, Array]] = {}
    for (number, key), array in zip(_parts(named, input_names), named.values(), strict=True):
        if key in parts.get(number, {}):
            raise InputError(f"{where} has two files for part {number} of {key!r}", "rename one of them")
        parts.setdefault(number, {})[key] = array
    # Files that belong to no input are reported with the first part.
    if len(parts) > 1 and not set(input_names) & set(parts.get(-1, input_names)):
        others = parts.pop(-1)
        parts[min(parts)] |= others
    return [
        Group(where if number < 0 else f"part {number} of {where}", parts[number]) for number in sorted(parts)
    ]


def _natural(path: Path) -> list[Any]:
    """Puts 2.npy before 10.npy, which is the order that labels and outputs are expected in."""
    return labels.natural_key(path.name)


def _within_limits(groups: Iterable[Group], where: str) -> list[Group]:
    kept, size_bytes = [], 0
    for group in groups:
        kept.append(group)
        size_bytes += sum(map(size_of, group.arrays.values()))
        check_size(size_bytes, where)
        check_items(len(kept), where)
    if not kept:
        raise InputError(
            f"{where} holds no samples", "give images, .npz or .npy files, or a function that returns arrays"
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
            where = name if lone else f"item {number} of {name}"
            arrays = {}
            for index, (key, value) in enumerate(_named(item).items()):
                path = folder / f"{number}-{index}.npy"
                np.save(path, plain_array(value, f"{key!r} in {where}"), allow_pickle=False)
                arrays[str(key)] = open_arrays(path, scratch, where)["arr_0"]
            yield Group(where, arrays, ordered=not isinstance(item, Mapping))
    except EdgebenchError:
        raise
    except Exception as error:
        raise InputError(f"{name} raised {type(error).__name__}: {error}", "correct the function") from error


def _named(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    # A DataLoader yields [inputs, labels].
    several = isinstance(item, tuple) or (
        isinstance(item, list) and all(getattr(part, "ndim", 0) for part in item)
    )
    return {f"arr_{index}": value for index, value in enumerate(item if several else [item])}


def _find_labels(data: Dataset, others: list[Path], scratch: Path) -> tuple[np.ndarray | None, list[str]]:
    """The labels, and the names of what looks like data or labels but is not used.

    A folder's ``labels.npy`` comes first, then labels beside each file's samples, then ``labels.txt``.
    """
    folder, count = data.name.rstrip("/"), len(data)
    own, left_out = _labels_of_blocks(data)
    unused = {
        path: path.name
        for path in others
        if path.stem.lower() in LABEL_NAMES or (path.is_dir() and any(path.glob("*.np[yz]")))
    }
    found = None
    if path := _label_file(others, ".npy"):
        array = open_arrays(path, scratch, f"{folder}/{path.name}").get("arr_0")
        if array and holds_labels(path.stem, array, count):
            found = labels.from_array(array, count, data.name)
            del unused[path]
    if found is None:
        found = _joined(own, data)
    if found is None and (path := _label_file(others, ".txt")):
        files = [group.where.rpartition("/")[2] for group in data.groups]
        if (found := labels.from_text_file(path, f"{folder}/{path.name}", count, files)) is None:
            unused[path] += f" (it does not hold one label for each of the {count} samples)"
        else:
            del unused[path]
    return found, list(dict.fromkeys([*left_out, *unused.values()]))


def _label_file(paths: list[Path], suffix: str) -> Path | None:
    by_name = {path.stem: path for path in paths if _is_named_as_labels(path, suffix)}
    return by_name.get(label_key(by_name) or "")


def _labels_of_blocks(data: Dataset) -> tuple[list[Array | None], list[str]]:
    """Each block's array of labels, and the names of the other arrays that no input takes."""
    arrays, left_out = [], list[str]()
    for block in data.blocks:
        unused, key = dict(block.unused), label_key(block.unused)
        arrays.append(unused.pop(key) if key and holds_labels(key, unused[key], block.count) else None)
        left_out += unused
    return arrays, left_out


def _joined(arrays: list[Array | None], data: Dataset) -> np.ndarray | None:
    if all(array is None for array in arrays):
        return None
    found: list[np.ndarray] = []
    for array, block, group in zip(arrays, data.blocks, data.groups, strict=True):
        if array is None:
            raise InputError(
                f"{group.where} has no labels, but other samples do", "label every sample, or none"
            )
        found.append(labels.from_array(array, block.count, group.where))
        if found[-1].shape[1:] != found[0].shape[1:]:
            raise InputError(
                f"the labels in {group.where} and {data.groups[0].where} differ in shape",
                "give them all one shape",
            )
    return np.concatenate(found)


def _warnings(request: Request, data: Dataset, left_out: list[str]) -> list[str]:
    warnings = []
    if left_out:
        listed = ", ".join(map(repr, left_out[:_MAX_NAMED])) + (", ..." if len(left_out) > _MAX_NAMED else "")
        warnings.append(
            f"left out of {data.name}, as neither an input that this step feeds nor its labels: {listed}"
        )
    unscaled = dict.fromkeys(
        column.spec.name
        for block in data.blocks
        for column in block.columns
        if column.array.dtype == np.uint8 and column.spec.dtype.startswith("float")
        if not isinstance(column.spec, QuantizedSpec)
    )
    warnings += [
        f"input {name!r} in {data.name} holds bytes (0 to 255), which reach the model unscaled; "
        "apply the model's preprocessing, or save them as float32 if it takes this range"
        for name in unscaled
    ]
    if request.options.preprocess and request.use != "inputs":
        warnings.append(f"{data.name} holds arrays, which reach the model without preprocess")
    return warnings
