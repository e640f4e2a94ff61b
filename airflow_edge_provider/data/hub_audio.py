"""What a Hugging Face model's files say of audio: its feature extractor, and the tokens it writes."""

from __future__ import annotations

from typing import Any

from airflow_edge_provider.data.files import Files
from airflow_edge_provider.data.hub import model_config
from airflow_edge_provider.errors import as_utf8


def extractor_config(work: Files, model: str) -> dict[str, Any] | None:
    """``None`` for a model that has no feature extractor for audio."""
    config = model_config(work, model, "preprocessor_config.json")
    if config is None:  # from version 5, transformers saves a processor's parts in one file
        config = model_config(work, model, "processor_config.json") or {}
    config = config.get("feature_extractor", config)
    return config if isinstance(config, dict) and "sampling_rate" in config else None


def is_ctc(stated_task: str | None) -> bool:
    """By a file's metadata, which may name a task or an architecture."""
    return stated_task == "ctc" or (stated_task or "").endswith("ForCTC")


def ctc_tokens(work: Files, model: str) -> list[str] | None:
    """In the order of its classes, with the usual names for the blank and the space.

    ``None`` unless it is a CTC model with a ``vocab.json``.
    """
    if model.endswith(".json"):
        return None
    own, config = (model_config(work, model, file) or {} for file in ("config.json", "tokenizer_config.json"))
    if "CTC" not in f"{own.get('architectures')} {config.get('tokenizer_class')}":
        return None
    if (vocabulary := model_config(work, model, "vocab.json")) is None:
        return None
    if isinstance(one := vocabulary.get(config.get("target_lang") or ""), dict):  # MMS has many languages
        vocabulary = one
    added = model_config(work, model, "added_tokens.json") or {}
    added |= {entry["content"]: int(at) for at, entry in config.get("added_tokens_decoder", {}).items()}
    numbered = {number: token for token, number in (added | vocabulary).items() if isinstance(number, int)}
    # A tokenizer may add tokens that the model never writes, or skip a number.
    count = own.get("vocab_size") or max(numbered, default=-1) + 1
    tokens = [as_utf8(numbered.get(number, "<unk>")) for number in range(count if numbered else 0)]
    names = {_token(config, "pad_token"): "<pad>", _token(config, "word_delimiter_token"): "|"}
    # Phonemes have no spaces between words, so each counts as a word.
    start = "▁" if "Phoneme" in str(config.get("tokenizer_class")) else ""
    return [names.get(token) or (token if token[:1] in "<[" else start + token) for token in tokens]


def _token(config: dict[str, Any], key: str) -> str | None:
    token = config.get(key)
    return token.get("content") if isinstance(token, dict) else token
