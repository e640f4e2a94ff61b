"""Sentences and their labels, from CSV, TSV or JSON Lines. Every cell stays text, ``NA`` too."""

from __future__ import annotations

import csv
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from airflow_edge_provider.data.files import Warn, read_text
from airflow_edge_provider.errors import InputError, as_utf8

log = logging.getLogger(__name__)

_JSON_LINES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_JSON_LINES)
_TEXT_COLUMNS, _LABEL_COLUMNS = ("text", "sentence"), ("label", "labels")
# Columns that are known to hold something else than labels.
_NO_LABELS = re.compile(
    r"(.*[ _])?(id|idx|index|no|number|date|time|timestamp|url|split)|unnamed.*|#|"
    r"(text|sentence)(_pair|_?[12])?|query|passage|title|"
)
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that no line holds
_MAX_TITLE_LINES = 20
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Sentence(NamedTuple):
    line: int
    text: str
    label: str | None  # None where the file has no such column


def read_sentences(
    path: Path,
    name: str,
    text_column: str | None = None,
    label_column: str | None = None,
    warn: Warn = log.warning,
    most: int | None = None,
) -> list[Sentence]:
    """All rows but the blank ones. A ``.txt`` file without a named column has one sentence on each line.

    Reading stops after ``most`` rows with text.
    """
    lines, suffix = read_text(path, name, warn).split("\n"), path.suffix.lower()
    texts = [text_column] if text_column else _TEXT_COLUMNS
    labels = [label_column] if label_column else _LABEL_COLUMNS
    if suffix in _JSON_LINES:
        found = _json_rows(lines, name, texts, labels)
    elif suffix == ".txt" and not text_column and len(_header(lines[:1], texts)[2]) < 2:
        found = (Sentence(number, line.strip(), None) for number, line in enumerate(lines, 1) if line.strip())
    else:
        found = _table_rows(lines, name, texts, labels)
    rows, count = [], 0
    for row in found:
        rows.append(row)
        if (count := count + bool(row.text)) == most:
            break
    if not count:
        raise InputError(f"{name} holds no text", "give at least one sentence")
    return rows


def likely_label_columns(path: Path, name: str, text_column: str | None = None) -> list[str]:
    """For a table that ``read_sentences`` has read: its columns that might hold labels."""
    lines = read_text(path, name, log.debug).lstrip().split("\n", _MAX_TITLE_LINES)
    texts = [text_column] if text_column else _TEXT_COLUMNS
    if path.suffix.lower() in _JSON_LINES:
        columns = list(json.loads(lines[0].strip()))
    else:
        columns = _header(lines[:1] if path.suffix.lower() == ".txt" else lines, texts)[2]
    return [
        as_utf8(column.strip())
        for column in columns
        if _column([column], texts) is None and not _NO_LABELS.fullmatch(column.strip().casefold())
    ]


def unquoted(cell: str) -> str:
    """A cell without the quotes that a spreadsheet puts around it."""
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _column(header: Sequence[str], wanted: Sequence[str]) -> int | None:
    names = [cell.strip().casefold() for cell in header]
    return next((names.index(name) for name in map(str.casefold, wanted) if name in names), None)


def _no_column(where: str, wanted: Sequence[str], found: str) -> InputError:
    return InputError(
        f"{where} has no column {' or '.join(map(repr, wanted))} (found: {found[:200]})",
        "name the column of sentences in text_column; a table needs a header row",
    )


def _json_rows(
    lines: list[str], name: str, texts: Sequence[str], labels: Sequence[str]
) -> Iterator[Sentence]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.strip())
            keys, values = list(record), list(record.values())
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"line {number} of {name} is not a JSON object", 'write one on each line: {"text": "..."}'
            ) from error
        cells = [
            as_utf8(value).strip() if isinstance(value, str) else "" if value is None else json.dumps(value)
            for value in values
        ]
        text, label = _column(keys, texts), _column(keys, labels)
        if text is None:
            raise _no_column(f"line {number} of {name}", texts, ", ".join(keys))
        if isinstance(values[text], list | dict):
            raise InputError(
                f"{keys[text]!r} on line {number} of {name} is not a string",
                "write each sentence as one string",
            )
        yield Sentence(number, cells[text], None if label is None else cells[label])


def _header(lines: list[str], texts: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names the text column: its number, the delimiter that shows it, and its cells."""
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            )
            if _column(cells, texts) is not None:
                return number, delimiter if len(cells) > 1 else _ONE_COLUMN, cells
    return 0, "", []


def _table_rows(
    lines: list[str], name: str, texts: Sequence[str], labels: Sequence[str]
) -> Iterator[Sentence]:
    start, delimiter, header = _header(lines, texts)
    text, label = _column(header, texts), _column(header, labels)
    if text is None:
        raise _no_column(name, texts, next(filter(str.strip, lines), "nothing"))
    header = [cell.strip() for cell in header]
    for column in (text, label):
        if column is not None and header.count(header[column]) > 1:
            raise InputError(f"{name} has several columns named {header[column]!r}", "rename all but one")
    width = max(index + 1 for index, cell in enumerate(header) if cell)
    for number, raw in _records(lines, start, delimiter, len(header), name):
        cells = [cell.strip() for cell in raw] + [""] * (len(header) - len(raw))
        if any(cells[width:]):
            raise InputError(
                f"line {number} of {name} has more cells than the header's {width}",
                f"put double quotes around a sentence that holds {delimiter!r}",
            )
        if any(cells) and cells != header:  # files that were joined repeat their header
            yield Sentence(number, cells[text], None if label is None else cells[label])


def _records(
    lines: list[str], start: int, delimiter: str, width: int, name: str
) -> Iterator[tuple[int, list[str]]]:
    body = lines[start:]
    # Scripts write TSV without quoting, so a quote there may be part of the sentence.
    if delimiter == "\t" and all(line.count("\t") == width - 1 for line in body if line.strip()):
        yield from enumerate(([*map(unquoted, line.split("\t"))] for line in body), start + 1)
        return
    stream = (f"{line}\n" for line in body)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {number} of {name} is not valid CSV: {error}",
            'close its quotes, and write a quote inside quotes twice: "a ""b"" c"',
        ) from error
