"""Log-mel spectrograms, as [frames, bins]."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from airflow_edge_provider.data.audio.recipe import AudioRecipe

_WHISPER_TOP_HZ = 8000
_WHISPER_RANGE = 8  # powers of ten below the loudest value; anything quieter is raised to that
_WHISPER_SILENCE = 1e-10
_KALDI_BOTTOM_HZ = 20
_PREEMPHASIS = 0.97


def whisper(waveform: np.ndarray, recipe: AudioRecipe) -> np.ndarray:
    """Frames are centred on their hop, and values scaled to about -1 to 1."""
    size = recipe.window_samples
    padded = np.pad(waveform, size // 2, "reflect")
    frames = sliding_window_view(padded, size)[:: recipe.hop_samples][: recipe.positions(len(waveform))]
    # A short clip is mostly padding, whose frames have no energy.
    sounding = frames[: (len(padded) - int((padded[::-1] != 0).argmax())) // recipe.hop_samples + 1]
    filters = _slaney_filters(recipe.sample_rate, size, recipe.mel_bins)
    logs = np.log10((_power(sounding * np.hanning(size + 1)[:-1], size) @ filters).clip(_WHISPER_SILENCE))
    floor = max(logs.max() - _WHISPER_RANGE, np.log10(_WHISPER_SILENCE))
    values = np.full((len(frames), recipe.mel_bins), (floor + 4) / 4, np.float32)
    values[: len(logs)] = (logs.clip(floor) + 4) / 4
    return values


def kaldi(waveform: np.ndarray, recipe: AudioRecipe) -> np.ndarray:
    """Kaldi's filter bank with a Hann window and no dither. Only whole frames count."""
    size = recipe.window_samples
    if len(waveform) < size:
        return np.empty((0, recipe.mel_bins))
    frames = sliding_window_view(waveform, size)[:: recipe.hop_samples].astype(np.float64)
    frames -= frames.mean(1, keepdims=True)
    frames -= _PREEMPHASIS * np.hstack([frames[:, :1], frames[:, :-1]])
    fft_size = 1 << (size - 1).bit_length()
    filters = _kaldi_filters(recipe.sample_rate, fft_size, recipe.mel_bins)
    return np.log((_power(frames * np.hanning(size), fft_size) @ filters).clip(np.finfo(np.float32).eps))


def _power(frames: np.ndarray, fft_size: int) -> np.ndarray:
    spectrum = np.fft.rfft(frames, fft_size)
    return spectrum.real**2 + spectrum.imag**2


def _triangles(places: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """A column for each three neighbouring corners, which rises from 0 to 1 and falls again."""
    peaks = np.eye(len(corners))[1:-1]
    return np.stack([np.interp(places, corners, peak) for peak in peaks], 1)


@cache
def _slaney_filters(rate: int, fft_size: int, bins: int) -> np.ndarray:
    """Slaney's scale has 15 mels up to 1 kHz, and 27 for each factor of 6.4 above. Areas are equal."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_WHISPER_TOP_HZ / 1000) / step, bins + 2)
    corners = 1000 * np.where(mels < 15, mels / 15, np.exp((mels - 15) * step))
    return _triangles(np.fft.rfftfreq(fft_size, 1 / rate), corners) * 2 / (corners[2:] - corners[:-2])


@cache
def _kaldi_filters(rate: int, fft_size: int, bins: int) -> np.ndarray:
    """The sides of these are straight in mels, not in hertz."""
    ends = np.log1p(np.array([_KALDI_BOTTOM_HZ, rate / 2]) / 700)
    places = np.log1p(np.fft.rfftfreq(fft_size, 1 / rate) / 700)
    return _triangles(places, np.linspace(ends[0], ends[1], bins + 2))
