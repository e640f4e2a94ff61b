"""Preprocessed images and sentences. On disk they are one file of raw values for each input, and an index."""

from __future__ import annotations

import hashlib
import inspect
import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.data.arrays import Array, StoredArray, check_size, plain_array
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.functions import is_function, load_function
from airflow_edge_provider.data.layout import Group, cast
from airflow_edge_provider.data.readers.request import Request
from airflow_edge_provider.data.samples import Geometry, Prepared, Sample
from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.records import Blob

log = logging.getLogger(__name__)

_INDEX = "index.json"
_VERSION = 1  # raise it when the same files and options would give other arrays


class _Run(BaseModel):
    """Neighbouring samples of one shape."""

    count: int = 0
    arrays: dict[str, tuple[str, tuple[int, ...]]]  # by input: its type and shape


class _Index(BaseModel):
    runs: list[_Run] = []
    geometries: list[Geometry | None] = []


def prepared_dataset(
    request: Request, samples: Sequence[Sample], arrays: Iterable[Prepared], key: Sequence[object] | None
) -> Dataset:
    """Without labels. Tasks share the arrays under ``key``, so ``arrays`` should be lazy."""
    work = request.work

    def write() -> Blob:
        folder = work.folder()
        log.info("Preprocessing %d samples of %s", len(samples), request.name)
        _write(folder, arrays, len(samples), request.name)
        return work.add_file(folder / _INDEX, _INDEX, [path.name for path in folder.glob("*.bin")])

    blob = write() if key is None else work.shared_file(["prepared", _VERSION, *key], write)
    groups, geometries = _read(work.path(blob), request.name)
    return request.dataset(groups).changed(
        sha256=blob.sha256,
        samples=[replace(one, geometry=place) for one, place in zip(samples, geometries, strict=True)],
        preprocess=request.options.preprocess,
    )


def labelled(
    data: Dataset, labels: np.ndarray | None, contents: Sequence[object], label_files: Sequence[object] = ()
) -> Dataset:
    """``contents`` identifies the files or sentences, and ``label_files`` their boxes or masks."""
    key = json.dumps([data.sha256, None if labels is None else labels.tolist(), data.classes, label_files])
    sha256 = hashlib.sha256(key.encode()).hexdigest()
    return data.with_labels(labels).changed(sha256=sha256, contents=[contents, label_files])


def _write(folder: Path, samples: Iterable[Prepared], count: int, name: str) -> None:
    index, size_bytes = _Index(), 0
    for done, (feed, geometry) in enumerate(samples, 1):
        size_bytes += sum(array.nbytes for array in feed.values())
        check_size(size_bytes * count // done, f"{name}, once its {count:,} samples are preprocessed,")
        arrays = {key: (array.dtype.str, array.shape) for key, array in feed.items()}
        if not index.runs or list(index.runs[-1].arrays.items()) != list(arrays.items()):
            index.runs.append(_Run(arrays=arrays))
        index.runs[-1].count += 1
        index.geometries.append(geometry)
        for number, array in enumerate(feed.values()):
            with (folder / f"{number}.bin").open("ab") as file:
                file.write(array.tobytes())
    (folder / _INDEX).write_text(index.model_dump_json(), encoding="utf-8")


def _read(path: Path, name: str) -> tuple[list[Group], list[Geometry | None]]:
    index = _Index.model_validate_json(path.read_bytes())
    groups, offsets = [], dict[int, int]()
    for run in index.runs:
        arrays: dict[str, Array] = {}
        for number, (key, (kind, sample)) in enumerate(run.arrays.items()):
            shape, dtype, offset = (run.count, *sample), np.dtype(kind), offsets.get(number, 0)
            file = path.with_name(f"{number}.bin")
            arrays[key] = StoredArray(file, None, offset, shape, dtype, False, path.parent, name)
            offsets[number] = offset + math.prod(shape) * dtype.itemsize
        groups.append(Group(f"{name} (preprocessed)", arrays))
    return groups, index.geometries


def user_function(request: Request) -> Callable[[Any], Any] | None:
    """The function that ``preprocess`` names, if it names one."""
    given = request.options.preprocess
    return load_function(given) if isinstance(given, str) and is_function(given) else None


def function_key(request: Request, function: Callable[[Any], Any]) -> list[object]:
    """No key covers all that code depends on, so its results are shared only within one run."""
    code = None
    with suppress(TypeError, OSError):
        code = request.work.hash(Path(inspect.getfile(inspect.getmodule(function) or type(function))))
    inputs = [(spec.name, spec.dtype, len(spec.shape or ())) for spec in request.required]
    return [request.options.preprocess, code, *request.work.run, inputs]


def call_function(request: Request, function: Callable[[Any], Any], value: object, name: str) -> Feed:
    """The user's function on one image or sentence."""
    where = f"what {request.options.preprocess} gives for {name}"
    try:
        result = function(value)
        named = result if isinstance(result, Mapping) else {request.required[0].name: result}
        arrays = {str(key): plain_array(array, where) for key, array in named.items()}
    except EdgebenchError:
        raise
    except Exception as error:
        cause = f"{request.options.preprocess} raised {type(error).__name__} on {name}: {error}"
        raise InputError(cause, "correct the function") from error
    feed = {}
    for spec in request.required:
        alias = request.hints.aliases.get(spec.name, spec.name)
        if (array := arrays.get(spec.name, arrays.get(alias))) is None:
            raise InputError(
                f"input {spec.name!r} is missing from {where} (found: {', '.join(arrays)})",
                "return a dict of arrays, keyed by input name",
            )
        has_batch = array.ndim == len(spec.shape or ()) and array.shape[:1] == (1,)
        feed[spec.name] = cast(array[0] if has_batch else array, spec, where)
    return feed
