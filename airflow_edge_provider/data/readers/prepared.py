"""Preprocessed images, clips and sentences. On disk they are chunks, and an index."""

from __future__ import annotations

import hashlib
import inspect
import io
import json
import logging
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.agent.blobs import INDEX_NAME
from airflow_edge_provider.agent.chunks import Table
from airflow_edge_provider.data.arrays import MAX_DATA_BYTES, check_size, plain_array
from airflow_edge_provider.data.chunks import Packed, blob_of, write_chunks, write_like_before
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.functions import is_function, load_function
from airflow_edge_provider.data.layout import cast
from airflow_edge_provider.data.readers.request import Request
from airflow_edge_provider.data.samples import Duration, Geometry, Prepared, Sample
from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.records import Blob

log = logging.getLogger(__name__)

_VERSION = 3  # raise it when the same files and options would give other arrays


def prepared_dataset(
    request: Request,
    samples: list[Sample],
    arrays: Iterable[Prepared],
    key: Sequence[object] | None,
    tables: dict[str, Table] | None = None,
    series: Sequence[object] | None = None,
    *,
    clips: bool = False,
) -> Dataset:
    """Without labels. Tasks share the arrays under ``key``, so ``arrays`` should be lazy.

    Inputs that have one of the ``tables`` come as bytes. ``series`` stays the same as files come and go.
    With ``clips``, each comes with its duration, in place of an image's geometry.
    """
    work, known = request.work, tables or {}

    def write() -> list[Blob]:
        log.info("Preprocessing %d samples of %s", len(samples), request.name)
        geometries: dict[Geometry | Duration | None, int] = {}  # many images share one
        places: list[int] = []
        digest = hashlib.sha256()  # not of the chunks, whose ends depend on earlier runs

        def feeds() -> Iterator[Feed]:
            for feed, geometry in arrays:
                places.append(geometries.setdefault(geometry, len(geometries)))
                for name, array in feed.items():
                    digest.update(repr((name, array.dtype.str, array.shape)).encode() + array.tobytes())
                yield feed

        items = _within_limits(request, feeds(), len(samples), known)
        if series:
            names = [sample.name for sample in samples]
            chunks = write_like_before(work, items, names, [*series, request.most_samples(), request.use])
        else:
            chunks = write_chunks(work, items)
        index: dict[str, object] = {"tables": known, "places": places}
        index["geometries"] = [geometry and astuple(geometry) for geometry in geometries]
        digest.update(json.dumps(index).encode())
        index |= {"chunks": chunks, "sha256": digest.hexdigest()}
        path = work.folder() / INDEX_NAME
        path.write_text(json.dumps(index), encoding="utf-8")
        return [work.add_file(path, path.name), *map(blob_of, chunks)]

    blob, *_ = write() if key is None else work.shared_files(["prepared", _VERSION, *key], write)
    index = json.loads(work.path(blob).read_bytes())
    packed = Packed(index["sha256"], index["chunks"], index["tables"])
    field, kind = ("duration", Duration) if clips else ("geometry", Geometry)
    extents = [{field: values and kind(*values)} for values in index["geometries"]]
    for number, at in enumerate(index["places"]):  # in place, so that a large set is not held twice
        samples[number] = replace(samples[number], **extents[at])
    return request.dataset(packed.groups(work, f"{request.name} (preprocessed)")).changed(
        sha256=packed.sha256,
        packed=packed,
        samples=samples,
        preprocess=request.options.preprocess,
    )


def _within_limits(
    request: Request, feeds: Iterable[Feed], count: int, tables: Mapping[str, Table]
) -> Iterator[Feed]:
    """Refuse a set that will be too large as soon as its first samples show it."""
    where = f"{request.name}, once its {count:,} samples are preprocessed,"
    widths = {name: np.dtype(table["dtype"]).itemsize for name, table in tables.items()}
    free_bytes = shutil.disk_usage(request.work.folder()).free
    stored = fed = 0
    any_size = False
    for done, feed in enumerate(feeds, 1):
        stored += sum(array.nbytes for array in feed.values())
        fed += sum(array.nbytes * widths.get(name, 1) for name, array in feed.items())
        if not any_size and fed * count // done > MAX_DATA_BYTES and not (any_size := request.any_size()):
            check_size(fed * count // done, where)
        if 0 < free_bytes < stored * count // done:
            raise InputError(
                f"{where} takes {stored * count / done / 1e6:,.0f} MB, and the temporary folder has room for "
                f"{free_bytes / 1e6:,.0f} MB",
                "set TMPDIR to a folder on a larger disk, or use fewer samples with max_samples",
            )
        yield feed


def as_listing(items: Iterable[object]) -> bytes:
    """Their JSON, written one at a time, since a large set's names and hashes take much room as lists."""
    text = io.BytesIO()
    for item in items:
        text.write(b"%s%s" % (b", " if text.tell() else b"", json.dumps(item).encode()))
    return b"[%s]" % text.getbuffer()


def labelled(
    data: Dataset, labels: np.ndarray | None, contents: bytes, label_files: Sequence[object] = ()
) -> Dataset:
    """``contents`` lists the files or sentences, and ``label_files`` their boxes or masks."""
    key = json.dumps([data.sha256, None if labels is None else labels.tolist(), data.classes, label_files])
    sha256 = hashlib.sha256(key.encode()).hexdigest()
    listing = zlib.compress(b"[%s, %s]" % (contents, as_listing(label_files)), 1)
    return data.with_labels(labels).changed(sha256=sha256, contents=listing)


def labelled_with_text(
    data: Dataset, labels: Sequence[str | tuple[str, ...] | None], contents: bytes
) -> Dataset:
    """For labels that only the task's evaluator can score: a transcript, or a tag for each word."""
    samples = [replace(one, label=label) for one, label in zip(data.samples or (), labels, strict=True)]
    return labelled(data, None, contents, labels).changed(samples=samples, label_kind="text")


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
    """The user's function on one image, clip or sentence."""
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
