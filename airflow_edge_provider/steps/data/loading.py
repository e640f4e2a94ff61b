"""Which kind of data a source holds: images, text or arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Literal

from airflow_edge_provider.data.classes import class_indexes
from airflow_edge_provider.data.dataset import Dataset, fit_dataset
from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.data.options import NO_LABELS
from airflow_edge_provider.data.shapes import check_shapes
from airflow_edge_provider.data.sources import Contents, read_source
from airflow_edge_provider.data.tables import TABLE_SUFFIXES
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.data.images import image_folder, read_images
from airflow_edge_provider.steps.data.request import Request
from airflow_edge_provider.steps.data.text import read_sentences

if TYPE_CHECKING:
    from airflow_edge_provider.data.images.folder import Folder


def load(request: Request) -> Dataset:
    check_shapes(request.inputs, request.shapes)
    aliases = request.hints.aliases
    contents = read_contents(request, [aliases.get(spec.name, spec.name) for spec in request.specs])
    data = fit_dataset(contents, request.inputs, request.name, request.shapes, hints=request.hints)
    if contents.description:
        data.preprocess = request.options.preprocess
    else:
        _apply_to_arrays(request, data)
    return data


def kind_of(request: Request) -> Literal["images", "text", "arrays"]:
    if is_function(request.source):
        return "arrays"
    if _folder(request):
        return "images"
    return "text" if PurePosixPath(request.name).suffix.lower() in TABLE_SUFFIXES else "arrays"


def read_contents(request: Request, input_names: Sequence[str]) -> Contents:
    work, source, kind = request.work, request.source, kind_of(request)
    if request.options.label_files and request.is_checked and kind != "images":
        raise InputError(
            f"labels is for a folder of images, and {request.name} holds {kind}",
            "leave labels out, and keep them in the data itself",
        )
    if kind == "arrays":
        place = source if is_function(source) else work.localize(source)
        return read_source(place, work.folder(), request.name, input_names)

    def read() -> Contents:
        folder = _folder(request)
        return read_images(request, folder) if folder else read_sentences(request, work.localize(source))

    return work.once(request.key, read)


def _folder(request: Request) -> Folder | None:
    work, source, preprocess = request.work, request.source, bool(request.options.preprocess)
    return work.once(
        repr(("folder", source, preprocess)), lambda: image_folder(work, source, preprocess=preprocess)
    )


def _apply_to_arrays(request: Request, data: Dataset) -> None:
    if request.options.preprocess and request.use != "inputs":
        data.warnings.append(f"{data.name} holds arrays, which reach the model without preprocess")
    data.classes = (request.classes if request.is_judged else None) or list(request.hints.class_names) or None
    if data.labels is None:
        return
    if request.options.labels == NO_LABELS:
        data.labels = data.label_kind = None
    elif request.is_checked and request.classes and data.labels.dtype.kind in "SU" and data.labels.ndim == 1:
        data.labels = class_indexes(data.labels.astype(str).tolist(), request.classes, data.name)
    else:
        return
    labels = b"" if data.labels is None else data.labels.tobytes()
    data.sha256 = hashlib.sha256(data.sha256.encode() + labels).hexdigest()
