"""Sentences from a table."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from airflow_edge_provider.data import labels
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.hub import model_config, model_file
from airflow_edge_provider.data.images.recipe import PRESETS
from airflow_edge_provider.data.readers.prepared import (
    call_function,
    function_key,
    labelled,
    prepared_dataset,
    user_function,
)
from airflow_edge_provider.data.readers.request import MAX_ITEMS, Request, check_items
from airflow_edge_provider.data.samples import Prepared, Sample
from airflow_edge_provider.data.tables import Sentence, likely_label_columns, read_sentences
from airflow_edge_provider.data.tokens import Tokenizer
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.urls import without_secrets


def read_table(request: Request) -> Dataset:
    warnings: list[str] = []
    rows = _rows_with_text(request, warnings)
    found = _labels(request, rows, warnings) if request.needs_labels else None
    chosen = request.sample([row.text for row in rows], [row.label or "" for row in rows])
    rows = [rows[index] for index in chosen]
    data = _prepared(request, rows, warnings).changed(warnings=warnings)
    return labelled(data, None if found is None else found[chosen], [row.text for row in rows])


def _rows_with_text(request: Request, warnings: list[str]) -> list[Sentence]:
    options, name, path = request.options, request.name, request.work.localize(request.source)
    most = None if request.most_samples() else MAX_ITEMS + 1
    rows = read_sentences(path, name, options.text_column, options.label_column, warnings.append, most)
    if most:
        check_items(sum(bool(row.text) for row in rows), name, "use fewer, or set max_samples")
    if request.needs_labels and all(row.label is None for row in rows):
        if options.label_column:
            raise InputError(f"{name} has no column {options.label_column!r}", "correct label_column")
        if others := likely_label_columns(path, name, options.text_column):
            warnings.append(
                f"{name} has no column 'label', so there is no score; if the labels are in another "
                f"({labels.first_few(others)}), name it in label_column"
            )
    if empty := [row.line for row in rows if not row.text]:
        warnings.append(f"left out of {name}: {len(empty)} rows without text, from line {empty[0]}")
    return [row for row in rows if row.text]


def _labels(request: Request, rows: list[Sentence], warnings: list[str]) -> np.ndarray | None:
    """``None`` also for a model that they cannot be meant for."""
    if not any(row.label for row in rows):
        if rows[0].label is not None:
            warnings.append(f"the column of labels in {request.name} is empty")
    elif request.classes.counts or request.has_metric:
        try:
            return labels.from_column(rows, request.classes, request.name)
        except InputError as error:
            warnings += request.without_labels(error)
    return None


def _prepared(request: Request, rows: list[Sentence], warnings: list[str]) -> Dataset:
    name, texts, key = request.name, [row.text for row in rows], None
    arrays: Iterable[Prepared]
    if function := user_function(request):
        arrays = (
            (call_function(request, function, row.text, f"line {row.line} of {name}"), None) for row in rows
        )
        key = [texts, *function_key(request, function)]
    elif [spec.dtype for spec in request.required] == ["string"]:
        spec, values = request.required[0], np.array(texts)
        shape = (1,) * (len(spec.shape or ()) - 1)
        arrays = (({spec.name: values[at : at + 1].reshape(shape)}, None) for at in range(len(texts)))
    else:
        arrays, cut = _tokenizer(request).prepare(texts, name)
        warnings += cut
    return prepared_dataset(request, [Sample(f"line {row.line}", row.text) for row in rows], arrays, key)


def _tokenizer(request: Request) -> Tokenizer:
    model = request.options.preprocess or request.hints.tokenizer
    remedy = "set preprocess to the model's Hugging Face id, or to its folder with tokenizer.json"
    if not isinstance(model, str) or model in PRESETS:
        raise InputError(f"{request.name} holds text, and preprocess does not name a tokenizer", remedy)
    if (path := model_file(request.work, model, "tokenizer.json")) is None:
        raise InputError(f"{without_secrets(model)} has no tokenizer.json", remedy)
    config = model_config(request.work, model, "tokenizer_config.json") or {}
    return Tokenizer(path, config, without_secrets(model), request.required, request.shapes)
