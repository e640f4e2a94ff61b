"""A clip as a model's inputs: its waveform or spectrogram, and any mask or length."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from airflow_edge_provider.data.audio import spectrograms
from airflow_edge_provider.data.audio.clips import Clip
from airflow_edge_provider.data.audio.recipe import AudioRecipe
from airflow_edge_provider.data.layout import cast
from airflow_edge_provider.data.samples import Duration, Prepared
from airflow_edge_provider.data.shapes import Dimension, is_time, show
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Shapes, TensorSpec

DECODER_REMEDY = (
    "a decoder runs once for each token, in a loop that cannot be measured or checked here; "
    "use the encoder alone, which export makes from the model's id, or a CTC model such as wav2vec2"
)
_DECODER_INPUT = re.compile(r"decoder_|past_key|encoder_hidden_states")
_LENGTH = re.compile(r"(^|_)len(gth)?s?$", re.IGNORECASE)
_FUNCTION = "give preprocess as package.module:function, which gets a waveform and its sample rate"
_PCM_FULL_SCALE = 2**15
_VARIANCE_FLOOR = 1e-7


@dataclass(frozen=True)
class AudioInput:
    recipe: AudioRecipe
    spec: TensorSpec
    others: Sequence[TensorSpec]  # masks and lengths
    samples: int | None  # that every clip is cut or padded to
    rank: int  # of one sample
    time_axis: int
    mel_axis: int | None

    def prepare(self, clip: Clip, name: str) -> Prepared:
        recipe = self.recipe
        samples = self.samples or len(clip.waveform)
        real, total = recipe.positions(len(clip.waveform)), recipe.positions(samples)
        if not total:
            raise InputError(f"{name} is shorter than one frame of a spectrogram", "remove or replace it")
        values = (self._features(clip.waveform, samples) - recipe.mean) / recipe.std
        if self.spec.dtype == "int16":
            values = np.rint(values * _PCM_FULL_SCALE).clip(-_PCM_FULL_SCALE, _PCM_FULL_SCALE - 1)
        feed = {self.spec.name: cast(self._arranged(values), self.spec, name)}
        for spec in self.others:
            if _is_mask(spec):
                hides = "padding" in spec.name.lower()  # as in fairseq and torch.nn
                feed[spec.name] = cast((np.arange(total) < real) != hides, spec, name)
            else:
                feed[spec.name] = cast(np.full((1,) * (len(spec.shape or ()) - 1), real), spec, name)
        return feed, Duration(clip.seconds, samples / recipe.sample_rate, masked=bool(self.others))

    def _features(self, waveform: np.ndarray, samples: int) -> np.ndarray:
        """With time first."""
        recipe = self.recipe
        if recipe.normalize and not recipe.normalize_padding:
            waveform = _normalized(waveform)
        if recipe.features == "kaldi":  # its frames are padded, and not the waveform
            frames = spectrograms.kaldi(waveform, recipe)
            missing = recipe.positions(samples) - len(frames)
            return np.pad(frames, [(0, missing), (0, 0)], constant_values=recipe.padding_value)
        waveform = np.pad(waveform, (0, samples - len(waveform)), constant_values=recipe.padding_value)
        if recipe.normalize and recipe.normalize_padding:
            waveform = _normalized(waveform)
        return spectrograms.whisper(waveform, recipe) if recipe.features == "whisper" else waveform

    def _arranged(self, values: np.ndarray) -> np.ndarray:
        axes = [self.time_axis] if self.mel_axis is None else [self.time_axis, self.mel_axis]
        values = values.reshape(*values.shape, *[1] * (self.rank - values.ndim))
        return np.moveaxis(values, range(len(axes)), axes)


def _normalized(waveform: np.ndarray) -> np.ndarray:
    return (waveform - waveform.mean()) / np.sqrt(waveform.var() + _VARIANCE_FLOOR)


def _is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower()


def decoder_inputs(names: Sequence[str]) -> list[str]:
    return [name for name in names if _DECODER_INPUT.match(name)]


def audio_input(recipe: AudioRecipe, specs: Sequence[TensorSpec], shapes: Shapes) -> AudioInput:
    """The layout and the length follow the model's inputs, or ``shapes``."""
    others = [spec for spec in specs if _is_mask(spec) or _LENGTH.search(spec.name)]
    sounds = [spec for spec in specs if spec not in others]
    if len(sounds) != 1 or not (sounds[0].dtype.startswith("float") or sounds[0].dtype == "int16"):
        takes = ", ".join(f"{spec.name} {spec.dtype}{show(spec.shape)}" for spec in specs)
        raise InputError(
            f"preprocess gives one input of audio, and its mask or length, but the model takes {takes}",
            _FUNCTION,
        )
    spec = sounds[0]
    sample, time_axis, mel_axis = _layout(recipe, spec, shapes.get(spec.name) or spec.shape)
    length, seconds = sample[time_axis], recipe.seconds or recipe.default_seconds
    samples = round(seconds * recipe.sample_rate) if seconds else None
    if isinstance(length, int) and not (samples and recipe.positions(samples) == length):
        samples = recipe.samples(length)
        if recipe.seconds:
            raise InputError(
                f"preprocess has seconds: {recipe.seconds:g}, but input {spec.name!r} holds "
                f"{samples / recipe.sample_rate:g} seconds at {recipe.sample_rate} Hz",
                "correct sample_rate or shapes, or leave seconds out",
            )
    return AudioInput(recipe, spec, others, samples, len(sample), time_axis, mel_axis)


def _layout(
    recipe: AudioRecipe, spec: TensorSpec, shape: Sequence[Dimension] | None
) -> tuple[Sequence[Dimension], int, int | None]:
    """One sample's shape, its axis of time, and that of the mel bins. Any other axis has the size 1."""
    needed = 1 if recipe.features == "waveform" else 2
    if shape:
        sample = shape[1:] if len(shape) > needed else shape  # YAMNet, for one, has no batch axis
        axes = [axis for axis, size in enumerate(sample) if size != 1]
        if len(axes) == needed == 1:
            return sample, axes[0], None
        if len(axes) == needed == 2:
            # Where both axes would fit, time is last for Whisper, and first for Kaldi.
            time, mel = axes[::-1] if recipe.features == "whisper" else axes
            for time_axis, mel_axis in ((time, mel), (mel, time)):
                if sample[mel_axis] == recipe.mel_bins:
                    return sample, time_axis, mel_axis
            if not isinstance(sample[mel], int) and not is_time(sample[mel]):
                return sample, time, mel
    gives = "a waveform" if needed == 1 else f"a spectrogram of {recipe.mel_bins} mel bins"
    raise InputError(
        f"preprocess gives {gives}, but input {spec.name!r} is {show(shape)}",
        f"correct features and mel_bins, state the input in shapes, or {_FUNCTION}",
    )
