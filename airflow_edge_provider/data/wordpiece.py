"""BERT's tokenizer, for a model that has a ``vocab.txt`` and no ``tokenizer.json``."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_edge_provider.data.files import Files, read_text
from airflow_edge_provider.data.hub import model_config
from airflow_edge_provider.errors import InputError, require
from airflow_edge_provider.urls import without_secrets

# Other tokenizers have a vocab.txt too, and split text in other ways.
_LIKE_BERT = ("bert", "distilbert", "electra", "mobilebert", "squeezebert", "convbert", "ernie")
_SPECIAL = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")
_SAVE_IT = "save a tokenizer.json with transformers' save_pretrained, and give its folder as preprocess"


def token_text(token: str | Mapping[str, Any]) -> str:
    """A configuration has a token as text, or as a mapping."""
    return token if isinstance(token, str) else token["content"]


def from_vocabulary(work: Files, model: str, path: Path, config: Mapping[str, Any]) -> Any:
    """``config`` is the model's ``tokenizer_config.json``, or empty."""
    library, name = require("tokenizers", "huggingface"), f"vocab.txt of {without_secrets(model)}"
    _check_kind(work, model, config)
    tokens = [line.rstrip() for line in read_text(path, name).removesuffix("\n").split("\n")]
    named = {**(model_config(work, model, "special_tokens_map.json") or {}), **config}
    # Without a configuration, capitals in the vocabulary show that the model tells them apart.
    lowercase = config.get("do_lower_case", bool(config) or not any(map(_is_capitalized, tokens)))
    try:
        built = library.BertWordPieceTokenizer(
            {token: number for number, token in enumerate(tokens)},
            lowercase=lowercase,
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            **{key: token_text(named[key]) for key in _SPECIAL if named.get(key)},
        )
    except TypeError as error:  # the library's error for a special token that is missing
        raise InputError(f"{name} is not a BERT vocabulary: {error}", _SAVE_IT) from error
    tokenizer = library.Tokenizer.from_str(built.to_str())
    for number, added in _added_tokens(work, model, config):
        tokenizer.add_tokens([library.AddedToken(**added)])
        if tokenizer.token_to_id(added["content"]) != number:
            raise InputError(f"the added token {added['content']!r} does not fit {name}", _SAVE_IT)
    return tokenizer


def _is_capitalized(token: str) -> bool:
    return token.isascii() and token.isalpha() and not token.islower()


def _check_kind(work: Files, model: str, config: Mapping[str, Any]) -> None:
    kind = config.get("tokenizer_class")
    if not kind:
        own = model_config(work, model, "config.json") or {}
        kind = own.get("tokenizer_class") or own.get("model_type") or "bert"
    if str(kind).lower().removesuffix("fast").removesuffix("tokenizer") not in _LIKE_BERT:
        raise InputError(
            f"{without_secrets(model)} has no tokenizer.json, and its vocab.txt is for {kind}, not for BERT",
            f"{_SAVE_IT}; or give preprocess as package.module:function",
        )


def _added_tokens(work: Files, model: str, config: Mapping[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    """In the order of their ids."""
    added = {int(number): token for number, token in config.get("added_tokens_decoder", {}).items()}
    if not added:
        listed = model_config(work, model, "added_tokens.json") or {}
        added = {number: {"content": text} for text, number in listed.items()}
    return sorted(added.items())
