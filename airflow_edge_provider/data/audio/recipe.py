"""How a clip becomes a model's input: a mapping, or the configuration of a Hugging Face feature extractor.

Steps check their options with this, so it imports no numpy.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.validation import validated

MAX_SECONDS = 600  # of one run's audio
_Seconds = Annotated[float, Field(ge=0.001, le=MAX_SECONDS)]
_RATE_KEYS = ("sample_rate", "sampling_rate")
_FUNCTION = "give preprocess as a mapping, or as package.module:function that calls the extractor"


class AudioRecipe(BaseModel):
    """A clip is mixed to mono, resampled, cut or padded at its end, and turned into ``features``."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    sample_rate: int = Field(ge=1000, le=384_000, validation_alias=AliasChoices(*_RATE_KEYS))
    seconds: _Seconds | None = None
    default_seconds: _Seconds | None = None  # where the model and shapes leave the length open
    # The two kinds of log-mel spectrogram differ in their window, mel scale, logarithm and padding.
    features: Literal["waveform", "whisper", "kaldi"] = "waveform"
    normalize: bool = False  # each clip's waveform, to a mean of 0 and a variance of 1
    normalize_padding: bool = False  # whether the padding counts for that, and is normalized too
    padding_value: float = 0
    mel_bins: int = Field(80, ge=2, le=512)
    window_samples: int = Field(400, ge=16, le=16384)
    hop_samples: int = Field(160, ge=1, le=16384)
    # Applied last, to every value.
    mean: float = 0
    std: float = Field(1, gt=0)

    @model_validator(mode="after")
    def _spectrogram_keys_need_features(self) -> Self:
        unused = self.model_fields_set & {"mel_bins", "window_samples", "hop_samples"}
        if self.features == "waveform" and unused:
            raise ValueError(f"{min(unused)} is for a spectrogram, so set features to whisper or kaldi")
        return self

    def positions(self, samples: int) -> int:
        """The length of the model's input for a waveform of this many samples."""
        if self.features == "waveform":
            return samples
        if self.features == "whisper":
            return samples // self.hop_samples
        return max(0, 1 + (samples - self.window_samples) // self.hop_samples)

    def samples(self, positions: int) -> int:
        """Of the shortest waveform that fills an input of this length."""
        if self.features == "waveform":
            return positions
        if self.features == "whisper":
            return positions * self.hop_samples
        return self.window_samples + (positions - 1) * self.hop_samples


def is_for_audio(mapping: Mapping[str, object]) -> bool:
    return any(key in mapping for key in (*_RATE_KEYS, "seconds", "features"))


def recipe_of(config: Mapping[str, Any], name: str) -> AudioRecipe:
    """The steps of a feature extractor's configuration, without transformers."""
    given = {key: value for key, value in config.items() if value is not None}
    # The first wav2vec2 models do not name their extractor.
    unnamed = "Wav2Vec2FeatureExtractor" if given.get("feature_size") == 1 else "an unnamed extractor"
    kind = given.get("feature_extractor_type", unnamed)
    if kind not in _EXTRACTORS:
        raise InputError(f"{name} needs {kind}, whose steps for audio are not known", _FUNCTION)
    rate = given.get("sampling_rate", 16000)
    try:
        fields = _EXTRACTORS[kind](given, rate)
    except (TypeError, ZeroDivisionError) as error:
        raise InputError(f"the feature extractor of {name} has a wrong value: {error}", _FUNCTION) from error
    return validated(AudioRecipe, {"sample_rate": rate, **fields}, f"the preprocessing of {name}", _FUNCTION)


def _wav2vec2(config: Mapping[str, Any], rate: int) -> dict[str, object]:
    return {
        "normalize": config.get("do_normalize", True),
        "normalize_padding": not config.get("return_attention_mask", False),
        "padding_value": config.get("padding_value", 0),
    }


def _whisper(config: Mapping[str, Any], rate: int) -> dict[str, object]:
    return {
        "features": "whisper",
        "default_seconds": config.get("chunk_length", 30),
        "mel_bins": config.get("feature_size", 80),
        "window_samples": config.get("n_fft", 400),
        "hop_samples": config.get("hop_length", 160),
        "padding_value": config.get("padding_value", 0),
    }


def _spectrogram_transformer(config: Mapping[str, Any], rate: int) -> dict[str, object]:
    window, hop = rate * 25 // 1000, rate // 100
    fields: dict[str, object] = {
        "features": "kaldi",
        "default_seconds": (window + (config.get("max_length", 1024) - 1) * hop) / rate,
        "mel_bins": config.get("num_mel_bins", 128),
        "window_samples": window,
        "hop_samples": hop,
    }
    if config.get("do_normalize", True):  # to a standard deviation of a half; the defaults are AudioSet's
        fields |= {"mean": config.get("mean", -4.2677393), "std": 2 * config.get("std", 4.5689974)}
    return fields


_EXTRACTORS = {
    "Wav2Vec2FeatureExtractor": _wav2vec2,
    "WhisperFeatureExtractor": _whisper,
    "ASTFeatureExtractor": _spectrogram_transformer,
}
