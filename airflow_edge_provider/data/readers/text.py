"""Sentences, pairs of them, or lists of words, from a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from airflow_edge_provider.data import labels
from airflow_edge_provider.data.columns import NO_COLUMN, Columns, holding_text, is_query, maybe_labels
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.images.recipe import PRESETS
from airflow_edge_provider.data.readers.prepared import (
    as_listing,
    call_function,
    function_key,
    labelled,
    labelled_with_text,
    prepared_dataset,
    user_function,
)
from airflow_edge_provider.data.readers.request import MAX_ITEMS, Request, check_items
from airflow_edge_provider.data.samples import Prepared, Sample, whole_queries
from airflow_edge_provider.data.tables import Sentence, Table, read_rows
from airflow_edge_provider.data.tags import is_tagging, read_tags
from airflow_edge_provider.data.tokens import Tokenizer, model_input
from airflow_edge_provider.errors import InputError

Tags = list[tuple[str, ...]]
_RELEVANCE = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_GIVE_RELEVANCE = "give each query some passages with the label 0, and better ones with higher numbers"


def read_table(request: Request) -> Dataset:
    warnings: list[str] = []
    table = _read(request, warnings)
    rows = _rows_with_text(request, table, warnings)
    ranks = _holds_queries(request, table, rows)
    found = _labels(request, table, rows, warnings, ranks=ranks) if request.needs_labels else None
    keys = [row.text if row.pair is None else [row.text, row.pair] for row in rows]
    if ranks:
        chosen = whole_queries([row.text for row in rows], request.most_samples() or len(rows))
        check_items(len(chosen), request.name)
    else:
        chosen = request.sample(list(map(str, keys)), [row.label or "" for row in rows])
    rows, keys = [rows[index] for index in chosen], [keys[index] for index in chosen]
    samples = [
        Sample(f"line {row.line}", row.text, text_pair=row.pair, is_query=ranks, words=row.words)
        for row in rows
    ]
    data = _prepared(request, rows, samples, keys, warnings).changed(warnings=warnings)
    if isinstance(found, list):
        return labelled_with_text(data, [found[index] for index in chosen], as_listing(keys))
    return labelled(data, None if found is None else found[chosen], as_listing(keys))


def _read(request: Request, warnings: list[str]) -> Table:
    options, name = request.options, request.name
    columns = Columns(options.text_column, options.text_pair_column, options.label_column)
    most = None if request.most_samples() else MAX_ITEMS + 1
    table = read_rows(request.work.localize(request.source), name, columns, warnings.append, most)
    if most:
        check_items(sum(bool(row.text) for row in table.rows), name, "use fewer, or set max_samples")
    if columns.pair not in (None, NO_COLUMN) and not any(row.pair for row in table.rows):
        raise InputError(
            f"{name} has no second text in a column {columns.pair!r}", "correct text_pair_column"
        )
    if columns.pair != NO_COLUMN and (unused := holding_text(table.unused)):
        warnings.append(
            f"the model does not get the text in {labels.first_few(list(map(repr, unused)))} of {name}; "
            f"name the second text of a pair in text_pair_column, or set that to {NO_COLUMN}"
        )
    return table


def _rows_with_text(request: Request, table: Table, warnings: list[str]) -> list[Sentence]:
    """All are pairs, or all are lists of words, or all are plain."""
    rows, name = table.rows, request.name
    pairs = any(row.pair for row in rows)
    if not pairs and any(row.pair is not None for row in rows):
        rows = [row._replace(pair=None) for row in rows]
    if empty := [row.line for row in rows if not row.text or (pairs and not row.pair)]:
        lacking = "both texts" if pairs else "text"
        warnings.append(f"left out of {name}: {len(empty)} rows without {lacking}, from line {empty[0]}")
    if not (rows := [row for row in rows if row.text and (row.pair or not pairs)]):
        raise InputError(
            f"no row of {name} has both texts", f"fill them in, or set text_pair_column to {NO_COLUMN}"
        )
    if odd := [row.line for row in rows if (row.words is None) != (rows[0].words is None)]:
        raise InputError(
            f"{name} has both sentences and lists of words (lines {rows[0].line} and {odd[0]})",
            "write every line in the same way",
        )
    return rows


def _holds_queries(request: Request, table: Table, rows: Sequence[Sentence]) -> bool:
    """Whether the model gives a pair one score, and most first texts come with several second ones."""
    if rows[0].pair is None or request.model_task:
        return rows[0].pair is not None and request.model_task == "ranking"
    passages = Counter(text for text, _ in {(row.text, row.pair) for row in rows})
    if 2 * sum(count for count in passages.values() if count > 1) < passages.total():
        return False
    # Two scores are as likely a classifier's, unless the table speaks of queries.
    widths = (1, 2) if is_query(table.text_column) else (1,)
    shapes = [spec.shape or [] for spec in request.hints.outputs if spec.dtype.startswith("float")]
    return any(
        len(shape) < 2 or (len(shape) == 2 and (shape[1] in widths or not isinstance(shape[1], int)))
        for shape in shapes
    )


def _labels(
    request: Request, table: Table, rows: list[Sentence], warnings: list[str], *, ranks: bool
) -> np.ndarray | Tags | None:
    """``None`` also for a model that they cannot be meant for."""
    name, column = request.name, request.options.label_column
    if all(row.label is None and row.tags is None for row in rows):
        if column:
            raise InputError(f"{name} has no column {column!r}", "correct label_column")
        if others := maybe_labels(table.unused):
            warnings.append(
                f"{name} has no column 'label', so there is no score; if the labels are in another "
                f"({labels.first_few(others)}), name it in label_column"
            )
        return None
    if not any(row.label or row.tags for row in rows):
        warnings.append(f"the column of labels in {name} is empty")
        return None
    try:
        return _parsed_labels(request, rows, warnings, ranks=ranks)
    except InputError as error:
        warnings += request.without_labels(error)
        return None


def _parsed_labels(
    request: Request, rows: list[Sentence], warnings: list[str], *, ranks: bool
) -> np.ndarray | Tags | None:
    name, model = request.name, request.classes
    if any(row.tags for row in rows):
        if request.has_metric:
            return [row.tags or () for row in rows]
        return read_tags(rows, model.given or model.stated, name, warnings.append)
    if is_tagging(request.model_task or request.hints.stated_task) and not request.has_metric:
        raise InputError(
            f"the model tags words, and {name} has one label for each sentence",
            'write JSON Lines such as {"tokens": ["Ada", "left"], "tags": ["B-PER", "O"]}',
        )
    if ranks:
        return _relevance(request, rows)
    if model.counts or request.has_metric or request.model_task == "regression":
        return labels.from_column(rows, model, name)
    return None


def _relevance(request: Request, rows: list[Sentence]) -> np.ndarray:
    rows = [row._replace(label=_RELEVANCE.get((row.label or "").casefold(), row.label)) for row in rows]
    try:
        found = labels.from_column(rows, replace(request.classes, counts=set()), request.name)
    except InputError as error:
        raise InputError(error.cause, _GIVE_RELEVANCE) from None
    queries = [row.text for row in rows]
    if not request.has_metric and len({*zip(queries, found.tolist(), strict=True)}) == len({*queries}):
        raise InputError(f"no query of {request.name} has passages of different relevance", _GIVE_RELEVANCE)
    return found


def _prepared(
    request: Request, rows: list[Sentence], samples: list[Sample], keys: Sequence[object], warnings: list[str]
) -> Dataset:
    arrays: Iterable[Prepared]
    if function := user_function(request):
        arrays = (
            (call_function(request, _on_rows(function), row, f"line {row.line} of {request.name}"), None)
            for row in rows
        )
        return prepared_dataset(request, samples, arrays, [keys, *function_key(request, function)])
    if all(spec.dtype == "string" for spec in request.required):
        return prepared_dataset(request, samples, _as_strings(request, rows), None)
    arrays, tokens, cut = _tokenizer(request).prepare(rows, request.name)
    warnings += cut
    samples = [replace(sample, tokens=own) for sample, own in zip(samples, tokens, strict=True)]
    return prepared_dataset(request, samples, arrays, None)


def _on_rows(function: Callable[..., Any]) -> Callable[[Sentence], Any]:
    """The user's function gets a sentence, a list of words, or a pair as two arguments."""
    return lambda row: function(model_input(row)) if row.pair is None else function(row.text, row.pair)


def _as_strings(request: Request, rows: Sequence[Sentence]) -> Iterable[Prepared]:
    """For a model with its tokenizer inside."""
    texts = [[row.text for row in rows]] + [[row.pair for row in rows]] * (rows[0].pair is not None)
    if len(texts) != len(request.required):
        raise InputError(
            f"the model takes {len(request.required)} strings, and a row of {request.name} has {len(texts)}",
            f"name the second in text_pair_column, or set that to {NO_COLUMN}",
        )
    columns = list(zip(request.required, map(np.array, texts), strict=True))
    shapes = {spec.name: (1,) * (len(spec.shape or ()) - 1) for spec in request.required}
    return (
        ({spec.name: values[at : at + 1].reshape(shapes[spec.name]) for spec, values in columns}, None)
        for at in range(len(rows))
    )


def _tokenizer(request: Request) -> Tokenizer:
    model = request.options.preprocess or request.hints.tokenizer
    if not isinstance(model, str) or model in PRESETS:
        raise InputError(
            f"{request.name} holds text, and preprocess does not name a tokenizer",
            "set preprocess to the model's Hugging Face id, or to a folder with tokenizer.json or vocab.txt",
        )
    return Tokenizer(request.work, model, request.required, request.shapes)
