"""Sentences as a model's inputs, by its own tokenizer."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from airflow_edge_provider.data.files import Files
from airflow_edge_provider.data.hub import model_config, model_file
from airflow_edge_provider.data.layout import cast
from airflow_edge_provider.data.samples import Prepared, Tokens, Word, word_spans
from airflow_edge_provider.data.shapes import show
from airflow_edge_provider.data.tables import Sentence
from airflow_edge_provider.data.wordpiece import from_vocabulary, token_text
from airflow_edge_provider.errors import InputError, require
from airflow_edge_provider.records import Shapes, TensorSpec
from airflow_edge_provider.urls import without_secrets

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# By a word of the input's name; the first that fits.
_ROLES = {
    "mask": "attention_mask",
    "type": "type_ids",
    "segment": "type_ids",
    "position": "positions",
    "ids": "ids",
    "token": "ids",
}
_USUAL_MAX_TOKENS = 512
_NO_LIMIT = 1_000_000  # configs state a huge number for a model without one
_AT_ONCE = 256
_LETTERS = re.compile(r"\w(.*\w)?")


def model_input(row: Sentence) -> str | tuple[str, str] | list[str]:
    if row.words is not None:
        return list(row.words)
    return row.text if row.pair is None else (row.text, row.pair)


class Tokenizer:
    """It pads every sentence to one length: the model's, that of ``shapes``, or else the longest's."""

    def __init__(self, work: Files, model: str, specs: Sequence[TensorSpec], shapes: Shapes) -> None:
        self._tokenizer, config = _load(work, model)
        self._specs, self._roles = specs, _roles(specs)
        lengths = ((shapes.get(spec.name) or spec.shape or [None])[-1] for spec in specs)
        self._length = next((length for length in lengths if isinstance(length, int)), None)
        stated = config.get("model_max_length") or config.get("max_len")
        stated = stated or (self._tokenizer.truncation or {}).get("max_length")
        self._most = self._length or (int(stated) if stated and stated < _NO_LIMIT else _USUAL_MAX_TOKENS)
        self._cut_side = config.get("truncation_side") or "right"
        self._space_first = config.get("add_prefix_space")
        own = self._tokenizer.padding or {}
        # A config leaves out a token that is its tokenizer class's default.
        tokens = filter(None, (config.get("pad_token"), "[PAD]", "<pad>", config.get("eos_token")))
        ids = (self._tokenizer.token_to_id(token_text(token)) for token in tokens)
        self._padding = {
            "pad_id": next((found for found in ids if found is not None), own.get("pad_id", 0)),
            "direction": config.get("padding_side") or own.get("direction", "right"),
        }
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def prepare(
        self, rows: Sequence[Sentence], name: str
    ) -> tuple[Iterator[Prepared], list[Tokens], list[str]]:
        """The samples, where each lies in the model's input, and warnings."""
        splitter = self._tokenizer.pre_tokenizer
        if (self._space_first or rows[0].words is not None) and hasattr(splitter, "add_prefix_space"):
            splitter.add_prefix_space = True  # RoBERTa would take a word without its space for a word's end
        lengths = list(map(len, self._encodings(rows)))
        padded = self._length or min(max(lengths), self._most)
        self._tokenizer.enable_truncation(self._most, direction=self._cut_side)
        self._tokenizer.enable_padding(length=padded, **self._padding)
        on_left = self._padding["direction"] == "left"
        tokens = [
            Tokens(padded - count if on_left else 0, count, padded, partial(self._words, row))
            for row, count in zip(rows, np.minimum(lengths, padded).tolist(), strict=True)
        ]
        cut, what = sum(length > self._most for length in lengths), "pairs" if rows[0].pair else "sentences"
        warning = f"{cut} of the {len(rows)} {what} of {name} were cut to {self._most} tokens"
        return map(self._sample, self._encodings(rows)), tokens, [warning] if cut else []

    def _encodings(self, rows: Sequence[Sentence]) -> Iterator[Any]:
        for start in range(0, len(rows), _AT_ONCE):
            inputs = list(map(model_input, rows[start : start + _AT_ONCE]))
            yield from self._tokenizer.encode_batch_fast(inputs, is_pretokenized=rows[0].words is not None)

    def _words(self, row: Sentence) -> list[Word]:
        """Those that the model sees. Where the file has not split the text, the tokenizer does."""
        given = row.words is not None
        encoding = self._tokenizer.encode(model_input(row) if given else row.text, is_pretokenized=given)
        real = compress(zip(encoding.word_ids, encoding.offsets, strict=True), encoding.attention_mask)
        found: dict[int, Word] = {}
        for token, (number, (start, end)) in enumerate(real):
            if number is not None:
                found[number] = found.get(number, Word(token, start, end))._replace(end=end)
        if row.words is None:
            return [_trimmed(word, row.text) for word in found.values()]
        spans = word_spans(row.words)
        return [Word(word.token, *spans[number]) for number, word in found.items()]

    def _sample(self, encoding: Any) -> Prepared:
        arrays = {role: np.array(getattr(encoding, role)) for role in ("ids", "attention_mask", "type_ids")}
        arrays["positions"] = (arrays["attention_mask"].cumsum() - 1).clip(0)
        return {
            spec.name: cast(arrays[self._roles[spec.name]], spec, "a sentence") for spec in self._specs
        }, None


def _trimmed(word: Word, text: str) -> Word:
    """Some tokenizers keep spaces and punctuation with a word, and others do not."""
    letters = _LETTERS.search(text, word.start, word.end)
    return Word(word.token, *letters.span()) if letters else word


def _load(work: Files, model: str) -> tuple[Any, dict[str, Any]]:
    """The library's tokenizer, and the model's settings for it."""
    library, name = require("tokenizers", "huggingface"), without_secrets(model)
    whole = model_file(work, model, "tokenizer.json")
    path = whole or model_file(work, model, "vocab.txt")
    if path is None:
        raise InputError(
            f"{name} has no tokenizer.json and no vocab.txt",
            "set preprocess to the model's Hugging Face id, or to a folder with one of them",
        )
    config = model_config(work, model, "tokenizer_config.json") or {}
    if not whole:
        return from_vocabulary(work, model, path, config), config
    try:
        return library.Tokenizer.from_file(str(path)), config
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{name} holds no usable tokenizer: {error}", "give a tokenizer.json") from error


def _roles(specs: Sequence[TensorSpec]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for spec in specs:
        role = next((role for word, role in _ROLES.items() if word in spec.name.lower()), None)
        role = role or ("ids" if "int" in spec.dtype and "ids" not in roles.values() else None)
        hides = "key_padding" in spec.name  # PyTorch's mask, which is the other way round
        if role is None or hides or role in roles.values() or len(spec.shape or "..") not in (1, 2):
            raise InputError(
                f"a tokenizer has nothing for input {spec.name!r} {show(spec.shape)}",
                f"name the inputs {', '.join(TOKEN_INPUTS)}; or give preprocess as package.module:function, "
                "which gets a sentence and returns arrays by input name",
            )
        roles[spec.name] = role
    return roles
