"""What a Hugging Face model's files say of audio: its feature extractor, and the tokens it writes."""

from __future__ import annotations

from typing import Any

from airflow_edge_provider.data.classes import numbered_names
from airflow_edge_provider.data.files import Files
from airflow_edge_provider.data.hub import model_config
from airflow_edge_provider.urls import without_secrets


def extractor_config(work: Files, model: str) -> dict[str, Any] | None:
    """``None`` for a model that has no feature extractor for audio."""
    config = model_config(work, model, "preprocessor_config.json")
    if config is None:  # from version 5, transformers saves a processor's parts in one file
        config = model_config(work, model, "processor_config.json") or {}
    config = config.get("feature_extractor", config)
    return config if isinstance(config, dict) and "sampling_rate" in config else None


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
    tokens = numbered_names(added | vocabulary, f"vocab.json of {without_secrets(model)}")
    tokens = tokens[: own.get("vocab_size")]  # a tokenizer may add some that the model never writes
    names = {_token(config, "pad_token"): "<pad>", _token(config, "word_delimiter_token"): "|"}
    # Phonemes have no spaces between words, so each counts as a word.
    start = "▁" if "Phoneme" in str(config.get("tokenizer_class")) else ""
    return [names.get(token) or (token if token[:1] in "<[" else start + token) for token in tokens]


def _token(config: dict[str, Any], key: str) -> str | None:
    token = config.get(key)
    return token.get("content") if isinstance(token, dict) else token
