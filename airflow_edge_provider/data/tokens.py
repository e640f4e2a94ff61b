"""Sentences as a model's inputs, by its own tokenizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from airflow_edge_provider.data.layout import cast
from airflow_edge_provider.data.samples import Prepared
from airflow_edge_provider.data.shapes import show
from airflow_edge_provider.errors import InputError, require
from airflow_edge_provider.records import Shapes, TensorSpec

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


class Tokenizer:
    """It pads every sentence to one length: the model's, that of ``shapes``, or else the longest's."""

    def __init__(
        self, path: Path, config: Mapping[str, Any], name: str, specs: Sequence[TensorSpec], shapes: Shapes
    ) -> None:
        library = require("tokenizers", "huggingface")
        try:
            self._tokenizer = library.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{name} holds no usable tokenizer: {error}", "give a tokenizer.json") from error
        self._specs, self._roles = specs, _roles(specs)
        lengths = ((shapes.get(spec.name) or spec.shape or [None])[-1] for spec in specs)
        self._length = next((length for length in lengths if isinstance(length, int)), None)
        stated = config.get("model_max_length") or (self._tokenizer.truncation or {}).get("max_length")
        self._most = self._length or (int(stated) if stated and stated < _NO_LIMIT else _USUAL_MAX_TOKENS)
        own = self._tokenizer.padding or {}
        # A config leaves out a token that is its tokenizer class's default.
        tokens = filter(None, (config.get("pad_token"), "[PAD]", "<pad>", config.get("eos_token")))
        ids = (
            self._tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)
            for token in tokens
        )
        self._padding = {
            "pad_id": next((found for found in ids if found is not None), own.get("pad_id", 0)),
            "direction": config.get("padding_side") or own.get("direction", "right"),
        }
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def prepare(self, texts: Sequence[str], name: str) -> tuple[Iterator[Prepared], list[str]]:
        """The samples, and warnings."""
        lengths = [len(encoding.ids) for encoding in self._encodings(texts)]
        cut = sum(length > self._most for length in lengths)
        self._tokenizer.enable_truncation(self._most)
        self._tokenizer.enable_padding(length=self._length or min(max(lengths), self._most), **self._padding)
        warning = f"{cut} of the {len(texts)} sentences of {name} were cut to {self._most} tokens"
        return map(self._sample, self._encodings(texts)), [warning] if cut else []

    def _encodings(self, texts: Sequence[str]) -> Iterator[Any]:
        for start in range(0, len(texts), _AT_ONCE):
            yield from self._tokenizer.encode_batch(texts[start : start + _AT_ONCE])

    def _sample(self, encoding: Any) -> Prepared:
        arrays = {role: np.array(getattr(encoding, role)) for role in ("ids", "attention_mask", "type_ids")}
        arrays["positions"] = (arrays["attention_mask"].cumsum() - 1).clip(0)
        return {
            spec.name: cast(arrays[self._roles[spec.name]], spec, "a sentence") for spec in self._specs
        }, None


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
