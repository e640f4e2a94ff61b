"""Sentences and their labels, from CSV, TSV, JSON Lines or CoNLL. Every cell stays text, ``NA`` too."""

from __future__ import annotations

import csv
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from airflow_edge_provider.data.columns import NO_COLUMN, Columns, find
from airflow_edge_provider.data.files import Warn, read_text
from airflow_edge_provider.errors import InputError, as_utf8

log = logging.getLogger(__name__)

_JSON_LINES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".conll", *_JSON_LINES)
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that no line holds
_MAX_TITLE_LINES = 20
_FIRST_ROWS = 100  # that show what a file or a column holds
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_WORD_AND_TAG = re.compile(r"\S+(\s+\S+){0,3}\s+(O|[BIESLU]-\S+)")


class Sentence(NamedTuple):
    line: int
    text: str
    label: str | None  # None where the file has no such column
    pair: str | None = None  # the second sentence
    words: tuple[str, ...] | None = None  # where the file has them apart; ``text`` joins them with spaces
    tags: tuple[str, ...] | None = None  # one for each word


@dataclass
class Table:
    rows: list[Sentence] = field(default_factory=list)
    text_column: str = ""
    unused: dict[str, list[str]] = field(default_factory=dict)  # the other columns, with their first cells

    def note_unused(self, header: Sequence[str], cells: Sequence[str], used: Sequence[int | None]) -> None:
        if len(self.rows) < _FIRST_ROWS:
            for index, (column, cell) in enumerate(zip(header, cells, strict=False)):
                if index not in used:
                    self.unused.setdefault(as_utf8(column.strip()), []).append(cell)


def read_sentences(
    path: Path,
    name: str,
    text_column: str | None = None,
    label_column: str | None = None,
    warn: Warn = log.warning,
) -> list[Sentence]:
    """One column of text, and one of labels."""
    return read_rows(path, name, Columns(text_column, NO_COLUMN, label_column, takes_words=False), warn).rows


def read_rows(path: Path, name: str, columns: Columns, warn: Warn, most: int | None = None) -> Table:
    """All rows but the blank ones. A ``.txt`` file without a named column has one sentence on each line.

    Reading stops after ``most`` rows with text.
    """
    lines, suffix, table = read_text(path, name, warn).split("\n"), path.suffix.lower(), Table()
    if suffix in _JSON_LINES:
        found = _json_rows(lines, name, columns, table)
    elif suffix == ".conll" or (columns.takes_words and _is_conll(lines)):
        found = _conll_rows(lines, name)
    elif suffix == ".txt" and not columns.text and len(_header(lines[:1], columns.texts)[2]) < 2:
        found = (Sentence(number, line.strip(), None) for number, line in enumerate(lines, 1) if line.strip())
    else:
        found = _table_rows(lines, name, columns, table)
    count = 0
    for row in found:
        table.rows.append(row)
        if (count := count + bool(row.text)) == most:
            break
    if not count:
        raise InputError(f"{name} holds no text", "give at least one sentence")
    return table


def unquoted(cell: str) -> str:
    """A cell without the quotes that a spreadsheet puts around it."""
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _no_column(where: str, wanted: Sequence[str], found: str) -> InputError:
    return InputError(
        f"{where} has no column {' or '.join(map(repr, wanted[:2]))} (found: {found[:200]})",
        "name the column of sentences in text_column, and a pair's second in text_pair_column; a table needs "
        "a header row, and lists of words need JSON Lines",
    )


def _as_cell(value: Any) -> str:
    return as_utf8(value).strip() if isinstance(value, str) else "" if value is None else json.dumps(value)


def _json_rows(lines: list[str], name: str, columns: Columns, table: Table) -> Iterator[Sentence]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"line {number} of {name}"
        try:
            record = json.loads(line.strip())
            keys, values = list(record), list(record.values())
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{where} is not a JSON object", 'write one on each line: {"text": "..."}'
            ) from error
        lists = [key if isinstance(value, list) else "" for key, value in zip(keys, values, strict=True)]
        text, words, tags = find(keys, columns.texts), find(lists, columns.words), find(lists, columns.tags)
        if words is not None and (text in (None, words) or tags is not None):
            label = find(keys, columns.labels) if tags is None else None
            table.note_unused(keys, [""] * len(keys), (words, tags, label))
            row = _in_words(number, where, values[words], None if tags is None else values[tags])
            yield row if label is None else row._replace(label=_as_cell(values[label]))
            continue
        if text is None:
            raise _no_column(where, columns.texts, ", ".join(keys))
        pair, label = columns.find_pair(keys, text), find(keys, columns.labels)
        for column in (text, pair):
            if column is not None and isinstance(values[column], list | dict):
                raise InputError(
                    f"{keys[column]!r} on {where} is not a string",
                    "write each sentence as one string, with a line for each pair; words go in tokens",
                )
        cells = list(map(_as_cell, values))
        table.text_column = keys[text]
        table.note_unused(keys, cells, (text, pair, label))
        yield _sentence(number, cells, text, pair, label)


def _sentence(line: int, cells: Sequence[str], text: int, pair: int | None, label: int | None) -> Sentence:
    label_cell, pair_cell = (None if at is None else cells[at] for at in (label, pair))
    return Sentence(line, cells[text], label_cell, pair_cell)


def _in_words(line: int, where: str, words: list[Any], tags: list[Any] | None) -> Sentence:
    are_ids = len(words) > 1 and not any(isinstance(word, str) for word in words)
    if are_ids or any(isinstance(word, list | dict) for word in words):
        raise InputError(f"the words on {where} are not strings", 'write them as ["Ada", "left"]')
    if tags is not None and (len(tags) != len(words) or not all(map(_as_cell, tags))):
        raise InputError(
            f"{where} has {len(words)} words and {sum(map(bool, map(_as_cell, tags)))} tags",
            "give one tag for each word",
        )
    cells = tuple(map(_as_cell, words))
    text = " ".join(cells) if any(cells) else ""
    return Sentence(line, text, None, words=cells, tags=None if tags is None else tuple(map(_as_cell, tags)))


def _is_conll(lines: list[str]) -> bool:
    """Whether its lines are a word and its tag each, whatever the file's name."""
    first = list(islice(filter(None, (line.strip() for line in lines if not _is_remark(line))), _FIRST_ROWS))
    tagged = sum(len(line) < 200 and bool(_WORD_AND_TAG.fullmatch(line)) for line in first)
    return len(first) > 1 and tagged >= 0.9 * len(first)


def _is_remark(line: str) -> bool:
    """A line such as ``# sent_id = 7`` is one, but ``#`` is also a word."""
    is_comment = line.startswith("# ") and not _WORD_AND_TAG.fullmatch(line.strip()[:200])
    return is_comment or line.startswith("-DOCSTART-")


def _conll_rows(lines: list[str], name: str) -> Iterator[Sentence]:
    """A word on each line with its tag last, and a blank line after each sentence."""
    split = ((number, line.split()) for number, line in enumerate(lines, 1) if not _is_remark(line))
    for filled, group in groupby(split, key=lambda row: bool(row[1])):
        if not filled:
            continue
        rows = list(group)
        if short := [number for number, cells in rows if len(cells) < 2]:
            raise InputError(f"line {short[0]} of {name} has no tag", "write a word and its tag on each line")
        words, tags = ([cells[at] for _, cells in rows] for at in (0, -1))
        yield _in_words(rows[0][0], f"line {rows[0][0]} of {name}", words, tags)


def _header(lines: list[str], texts: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names the text column: its number, the delimiter that shows it, and its cells."""
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            )
            if find(cells, texts) is not None:
                return number, delimiter if len(cells) > 1 else _ONE_COLUMN, cells
    return 0, "", []


def _table_rows(lines: list[str], name: str, columns: Columns, table: Table) -> Iterator[Sentence]:
    start, delimiter, header = _header(lines, columns.texts)
    if (text := find(header, columns.texts)) is None:
        raise _no_column(name, columns.texts, next(filter(str.strip, lines), "nothing"))
    header = [cell.strip() for cell in header]
    used = text, columns.find_pair(header, text), find(header, columns.labels)
    for column in used:
        if column is not None and header.count(header[column]) > 1:
            raise InputError(f"{name} has several columns named {header[column]!r}", "rename all but one")
    table.text_column = header[text]
    width = max(index + 1 for index, cell in enumerate(header) if cell)
    for number, raw in _records(lines, start, delimiter, len(header), name):
        cells = [cell.strip() for cell in raw] + [""] * (len(header) - len(raw))
        if any(cells[width:]):
            raise InputError(
                f"line {number} of {name} has more cells than the header's {width}",
                f"put double quotes around a sentence that holds {delimiter!r}",
            )
        if any(cells) and cells != header:  # files that were joined repeat their header
            table.note_unused(header, cells, used)
            yield _sentence(number, cells, *used)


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
