"""A table of sentences as samples."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from airflow_edge_provider.data.classes import GIVE_CLASSES, check_count, class_indexes, find_classes
from airflow_edge_provider.data.images.recipe import PRESETS
from airflow_edge_provider.data.prepared import Prepared
from airflow_edge_provider.data.samples import Description, Sample
from airflow_edge_provider.data.sources import Contents
from airflow_edge_provider.data.tables import Row, read_rows
from airflow_edge_provider.data.tokens import Tokenizer
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.data.hub import model_config, model_file
from airflow_edge_provider.steps.data.request import Request
from airflow_edge_provider.urls import without_secrets

_TOTALS = ("total", "grand total", "sum")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(?!\d{3}$)\d+)")  # 1,234 could also be thousands


def read_sentences(request: Request, path: Path) -> Contents:
    options, name = request.options, request.name
    warnings: list[str] = []
    every = read_rows(path, name, options.text_column, options.label_column, warnings.append)
    if request.is_checked and options.label_column and all(row.label is None for row in every):
        raise InputError(f"{name} has no column {options.label_column!r}", "correct label_column")
    rows = [row for row in every if row.text]
    if empty := [row.line for row in every if not row.text]:
        warnings.append(f"left out of {name}: {len(empty)} rows without text, from line {empty[0]}")
    labels = None
    if request.is_checked and any(row.label for row in rows):
        try:
            labels = _labels(request, rows)
        except InputError as error:
            warnings += request.without_labels(error)
    elif request.is_checked and rows[0].label is not None:
        warnings.append(f"the column of labels in {name} is empty")

    chosen = request.sample([row.text for row in rows], [row.label or "" for row in rows])
    rows = [rows[index] for index in chosen]
    texts, key = [row.text for row in rows], None
    samples: Iterable[Prepared]
    if request.function:
        samples = ((request.call(row.text, f"line {row.line} of {name}"), None) for row in rows)
        key = [texts, *request.function_key()]
    elif [spec.dtype for spec in request.specs] == ["string"]:
        spec, values = request.specs[0], np.array(texts)
        shape = (1,) * (len(spec.shape or ()) - 1)
        samples = (({spec.name: values[at : at + 1].reshape(shape)}, None) for at in range(len(texts)))
    else:
        samples, cut = _tokenizer(request).prepare(texts, name)
        warnings += cut
    groups, _, sha256 = request.prepared(samples, len(rows), key)
    described = [Sample(f"line {row.line}", row.text) for row in rows]
    labels = None if labels is None else labels[chosen]
    classes = request.classes if request.is_judged else None
    return Contents(groups, description=Description(sha256, described, labels, classes, warnings, texts))


def _tokenizer(request: Request) -> Tokenizer:
    model = request.options.preprocess or request.hints.tokenizer
    remedy = "set preprocess to the model's Hugging Face id, or to its folder with tokenizer.json"
    if not isinstance(model, str) or model in PRESETS:
        raise InputError(f"{request.name} holds text, and preprocess does not name a tokenizer", remedy)
    if (path := model_file(request.work, model, "tokenizer.json")) is None:
        raise InputError(f"{without_secrets(model)} has no tokenizer.json", remedy)
    config = model_config(request.work, model, "tokenizer_config.json") or {}
    return Tokenizer(path, config, without_secrets(model), request.specs, request.shapes)


def _labels(request: Request, rows: list[Row]) -> np.ndarray | None:
    """Class numbers, or a regression's targets. ``None`` for a model that they cannot be meant for."""
    options, counts, name = request.options, request.class_counts, request.name
    has_metric = getattr(options, "metric", None) is not None
    if not (counts or has_metric):
        return None
    if missing := [row.line for row in rows if not row.label]:
        raise InputError(f"line {missing[0]} of {name} has no label, but others do", "label every row")
    words = [row.label or "" for row in rows]
    numbers = [_number(word) for word in words]
    numeric = None not in numbers
    if numeric and rows[-1].text.casefold().rstrip(":") in _TOTALS and len(rows) > 2:
        *others, last = np.array(numbers, np.float64)
        if math.isclose(last, sum(others)):
            raise InputError(f"line {rows[-1].line} of {name} is the total of the labels", "remove that row")
    classes = request.classes or list(request.hints.class_names)
    # Where the classes are themselves numbers, such as 1 to 5 stars, a label is a name and not an index.
    numbered = {_number(word): word for word in classes}
    if classes and (
        not numeric or None not in numbered or len(find_classes(words, classes)) == len(set(words))
    ):
        if counts:
            check_count(classes, counts)
        if numeric:  # pandas writes 1 as 1.0
            words = [numbered.get(number, word) for number, word in zip(numbers, words, strict=True)]
        return class_indexes(words, classes, name)
    if numeric:
        values = np.array(numbers, np.float64)
        return values.astype(np.int64) if (values == values.round()).all() else values
    row = rows[numbers.index(None)]
    if any(number is not None for number in numbers) and not any(map(str.isalpha, row.label or "")):
        raise InputError(
            f"the label on line {row.line} of {name} is {row.label!r}, which is not clearly one number",
            "write numbers with a decimal point, and without thousands separators",
        )
    if has_metric or any(spec.dtype == "string" for spec in request.hints.outputs):
        return np.array(words)
    raise InputError(
        f"the label on line {row.line} of {name} is {row.label!r}, not a class's number", GIVE_CLASSES
    )


def _number(word: str) -> float | None:
    if _DECIMAL_COMMA.fullmatch(word):
        word = word.replace(",", ".")
    with suppress(ValueError):
        if math.isfinite(value := float(word)) and abs(value) < 2**53:
            return value
    return None
