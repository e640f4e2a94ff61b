"""What clips are scored with: their classes or transcripts, and a recognizer's tokens."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from airflow_edge_provider.data.audio.tables import (
    CLASS_COLUMNS,
    TRANSCRIPT_COLUMNS,
    Table,
    is_metadata,
    read_labels,
)
from airflow_edge_provider.data.classes import class_counts
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.folders import Folder
from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.data.hub_audio import ctc_tokens, is_ctc
from airflow_edge_provider.data.images.recipe import PRESETS
from airflow_edge_provider.data.labels import first_few, from_column
from airflow_edge_provider.data.readers.folders import subfolder_labels, subfolders_of
from airflow_edge_provider.data.readers.request import Request
from airflow_edge_provider.data.shapes import Dimension
from airflow_edge_provider.data.tables import Sentence
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.urls import without_secrets


def hub_model(request: Request) -> str | None:
    """The one that ``preprocess`` names, or else the one that the model was exported from."""
    given = request.options.preprocess
    names_one = isinstance(given, str) and given not in PRESETS and not is_function(given)
    return str(given) if names_one else request.hints.tokenizer


def hub_tokens(request: Request) -> list[str] | None:
    """For a recognizer whose file does not name them."""
    sizes = {size for shape in _frame_shapes(request) for size in shape[1:]}
    if not (request.needs_classes and sizes and (model := hub_model(request))):
        return None
    tokens = ctc_tokens(request.work, model)
    return tokens if tokens and len(tokens) in sizes else None


def _frame_shapes(request: Request) -> list[list[Dimension]]:
    """Of the outputs that have a vector for each frame."""
    return [list(spec.shape) for spec in request.hints.outputs if spec.shape and len(spec.shape) == 3]


def table_rows(
    request: Request, folder: Folder, files: list[str], warnings: list[str]
) -> dict[str, Sentence]:
    """By file, from the table that ``labels`` names, or else the folder's own. A classifier's has classes."""
    options = request.options
    stated = options.label_column or options.text_column
    columns = [stated] if stated else CLASS_COLUMNS if _has_one_label(request) else TRANSCRIPT_COLUMNS
    rows: dict[str, Sentence] = {}
    try:
        for table in _tables(request, folder):
            found = read_labels(table, files, columns, warnings.append)
            lacks = f"{table.name} has no column {' or '.join(map(repr, columns))}"
            if not found and (stated or options.label_files):
                raise InputError(lacks, "name the column of transcripts or classes in label_column")
            if not found and not (_has_one_label(request) and folder.subfolders):
                warnings.append(f"{lacks}, so it gives no score; name another in label_column")
            rows |= found
    except InputError as error:
        warnings += request.without_labels(error)
        return {}
    return rows


def _tables(request: Request, folder: Folder) -> Iterator[Table]:
    work = request.work
    if place := request.options.label_files:
        path, name = work.localize(place), without_secrets(place)
        if path.suffix.lower() == ".json" and path.is_file():  # NeMo's manifests are JSON Lines
            path = Path(shutil.copy(path, work.folder() / "manifest.jsonl"))
        yield Table(path, name)
        return
    for file in filter(is_metadata, folder.files):
        subfolder, _, name = file.rpartition("/")
        (path := work.folder() / name).write_bytes(folder.read(file))
        yield Table(path, folder.name_of(file), subfolder)


def _has_one_label(request: Request) -> bool:
    """Whether each clip's label is a class or a number, and no transcript."""
    if getattr(request.options, "model_task", None) == "ctc" or is_ctc(request.hints.stated_task):
        return False
    # A recognizer may give a vector too, but one of whole numbers: its lengths.
    floats = [spec for spec in request.hints.outputs if spec.dtype.startswith("float")]
    return bool(class_counts(floats)) or not _frame_shapes(request)


def class_labels(
    request: Request, folder: Folder, files: list[str], rows: dict[str, Sentence], warnings: list[str]
) -> tuple[np.ndarray | None, list[str] | None]:
    """A classifier's labels, and its classes where subfolders tell them."""
    if not _has_one_label(request):
        return None, None
    if not rows:
        return subfolder_labels(request, folder, subfolders_of(files), warnings)
    try:
        if missing := [file for file in files if file not in rows]:
            raise InputError(f"{folder.name} has no label for {first_few(missing)}", "label every clip")
        listed = [rows[file] for file in files]
        return from_column(listed, request.classes, f"the table of {folder.name}"), None
    except InputError as error:
        warnings += request.without_labels(error)
        return None, None


def transcripts_of(
    request: Request, data: Dataset, files: list[str], rows: dict[str, Sentence], warnings: list[str]
) -> list[str | None] | None:
    """``None`` for a clip that has none. A folder's own are no fault where the model writes no words."""
    if not rows or _has_one_label(request):
        return None
    task = getattr(request.options, "model_task", None)
    has_tokens = bool(data.classes and _frame_shapes(request)) or is_ctc(request.hints.stated_task)
    writes = task == "ctc" or (task is None and has_tokens)
    if not (writes or request.has_metric or request.options.label_files):
        warnings.append(
            f"the transcripts of {data.name} were not used, since only a CTC model is scored on them; "
            "for one, give its tokens as classes"
        )
        return None
    transcripts = [(rows[file].label or None) if file in rows else None for file in files]
    if missing := [file for file, text in zip(files, transcripts, strict=True) if text is None]:
        warnings.append(f"without a transcript, so left out of the score: {first_few(missing)}")
    return transcripts if any(transcripts) else None
