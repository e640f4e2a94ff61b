"""Which columns of a table hold its sentences, their second halves and their labels."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

NO_COLUMN = "none"
_TEXTS = ("text", "sentence", "sentence1", "query")
_PAIRS = ("text_pair", "sentence2")
_LABELS = ("label", "labels", "relevance")
_WORDS = ("tokens", "words")
_TAGS = ("ner_tags", "tags", "labels", "label")
_OF_RECORDS = re.compile(r"(.*[ _])?(q?id|idx|index|no|number|date|time|timestamp|url|split)|unnamed.*|#|")
_OF_TEXT = re.compile(r"(text|sentence)(_pair|_?[12ab])?|query|passages?|title|hypothesis|document|context")
_SENTENCE_WORDS, _UNSPACED_LETTERS = 3, 8


@dataclass(frozen=True)
class Columns:
    """As the user named them. Names match in any letter case."""

    text: str | None = None
    pair: str | None = None
    label: str | None = None
    takes_words: bool = True  # whether a sentence may be a list of words

    @property
    def texts(self) -> Sequence[str]:
        return [self.text] if self.text else _TEXTS

    @property
    def words(self) -> Sequence[str]:
        return ([self.text] if self.text else _WORDS) if self.takes_words else ()

    @property
    def labels(self) -> Sequence[str]:
        return [self.label] if self.label else _LABELS

    @property
    def tags(self) -> Sequence[str]:
        return [self.label] if self.label else _TAGS

    def find_pair(self, header: Sequence[str], text: int) -> int | None:
        if self.pair == NO_COLUMN:
            return None
        usual = (*_PAIRS, "passage") if is_query(header[text]) else _PAIRS
        found = find(header, [self.pair] if self.pair else usual)
        return None if found == text else found


def find(header: Sequence[str], wanted: Sequence[str]) -> int | None:
    names = [cell.strip().casefold() for cell in header]
    return next((names.index(name) for name in map(str.casefold, wanted) if name in names), None)


def is_query(column: str) -> bool:
    return column.strip().casefold() == "query"


def holding_text(unused: Mapping[str, Sequence[str]]) -> list[str]:
    """Of columns with their first cells."""
    return [
        name
        for name, cells in unused.items()
        if any(cells) and not _OF_RECORDS.fullmatch(name.casefold())
        if _OF_TEXT.fullmatch(name.casefold()) or 2 * sum(map(_is_sentence, cells)) > sum(map(bool, cells))
    ]


def maybe_labels(unused: Mapping[str, Sequence[str]]) -> list[str]:
    texts = holding_text(unused)
    return [name for name in unused if name not in texts and not _OF_RECORDS.fullmatch(name.casefold())]


def _is_sentence(cell: str) -> bool:
    """Chinese, Japanese and Thai put no spaces between words."""
    words = sum(any(map(str.isalpha, word)) for word in cell.split(maxsplit=20))
    unspaced = sum(letter >= "\u0e00" and letter.isalpha() for letter in cell[:100])
    return words >= _SENTENCE_WORDS or unspaced >= _UNSPACED_LETTERS
