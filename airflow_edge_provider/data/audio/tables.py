"""Clips' transcripts or classes, from a table with a row for each file, such as ``metadata.csv``."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from airflow_edge_provider.data.files import Warn, read_text
from airflow_edge_provider.data.labels import first_few
from airflow_edge_provider.data.tables import Sentence, read_sentences
from airflow_edge_provider.errors import InputError

# As Hugging Face, Common Voice and NeMo name them, the preferred one first.
_FILE_COLUMNS = ("file_name", "file name", "filename", "file", "path", "audio_filepath", "audio")
TRANSCRIPT_COLUMNS = ("transcription", "transcript", "text", "sentence", "normalized_text")
CLASS_COLUMNS = ("label", "labels")
_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_HEAD_LINES = 20
_BETWEEN_CELLS = re.compile(r'[,;\t|"\n]')


class Table(NamedTuple):
    path: Path
    name: str  # for messages
    subfolder: str = ""  # that its paths start from


def is_metadata(file: str) -> bool:
    return posixpath.basename(file).lower() in _METADATA


def read_labels(
    table: Table, files: Sequence[str], columns: Sequence[str], warn: Warn
) -> dict[str, Sentence]:
    """The row of each of these files that the table lists. Empty where it has none of these ``columns``."""
    head = read_text(table.path, table.name, lambda _: None).lstrip().split("\n", _HEAD_LINES)[:_HEAD_LINES]
    cells = {cell.strip().casefold() for cell in _BETWEEN_CELLS.split("\n".join(head))}
    key, column = (
        next((name for name in names if name.casefold() in cells), None) for names in (_FILE_COLUMNS, columns)
    )
    if key is None:
        raise InputError(
            f"{table.name} has no column 'file_name' (found: {head[0][:200]})",
            f"start it with a header row, such as file_name,{columns[0]}",
        )
    rows = read_sentences(table.path, table.name, text_column=key, label_column=column, warn=warn)
    if column is None or all(row.label is None for row in rows):
        return {}
    finder, found, unknown = _Finder(files, table), dict[str, Sentence](), []
    for row in rows:
        if (file := finder.find(row)) is None:
            unknown.append(row.text or f"line {row.line}")
        elif (first := found.setdefault(file, row)).label != row.label:
            raise InputError(
                f"lines {first.line} and {row.line} of {table.name} differ, and are both for {row.text}",
                "keep one of them",
            )
    if not found:
        raise InputError(
            f"{table.name} lists {unknown[0]}, and none of the clips, such as {first_few(files[:1])}",
            "give each clip's path from that folder",
        )
    if unknown:
        warn(f"{table.name} lists clips that the folder lacks: {first_few(unknown)}")
    return found


class _Finder:
    """The clip that a row means. Its path may be Windows' or absolute, or lack folders or a suffix."""

    def __init__(self, files: Sequence[str], table: Table) -> None:
        self._table = table
        self._start = f"{table.subfolder}/" if table.subfolder else ""
        self._by_path = {_plain(file): file for file in files if file.startswith(self._start)}
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for path in self._by_path:
            name = posixpath.basename(path)
            self._by_name[name].append(path)
            self._by_name[posixpath.splitext(name)[0]].append(path)

    def find(self, row: Sentence) -> str | None:
        given = _plain(row.text)
        if file := self._by_path.get(_plain(self._start + given)):
            return file
        paths = [path for path in self._by_name.get(posixpath.basename(given), ()) if _same_end(path, given)]
        if len(paths) > 1:
            raise InputError(
                f"line {row.line} of {self._table.name} may mean {first_few(paths)}",
                "give the clip's whole path from that folder",
            )
        return self._by_path[paths[0]] if paths else None


def _plain(path: str) -> str:
    """macOS stores accents in file names apart from their letters."""
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def _same_end(path: str, other: str) -> bool:
    """Whether their folders are the same, as far as both have any."""
    folders = (reversed(side.split("/")[:-1]) for side in (path, other))
    return all(ours == theirs for ours, theirs in zip(*folders, strict=False))
