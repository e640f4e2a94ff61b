"""One audio file as a mono waveform, whatever its format, rate and channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from airflow_edge_provider.data.audio.recipe import MAX_SECONDS
from airflow_edge_provider.data.folders import Folder
from airflow_edge_provider.data.labels import first_few
from airflow_edge_provider.errors import InputError, require

_SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")
_UNREADABLE = (".m4a", ".aac", ".webm", ".wma", ".amr", ".3gp", ".mp4")
CONVERT = "convert them to WAV or FLAC, as with ffmpeg"
_BLOCK_FRAMES = 1 << 16
_MARGIN_S = 0.1  # read beyond a cut, so that the resampler's filter sees what follows it


class Clip(NamedTuple):
    waveform: np.ndarray  # float32, where full scale is 1
    sample_rate: int
    seconds: float  # of the whole file


def is_audio(file: str) -> bool:
    return file.lower().endswith(_SUFFIXES)


def is_unreadable_audio(file: str) -> bool:
    """In a format that libsndfile lacks, as phones and browsers record it."""
    return file.lower().endswith(_UNREADABLE)


def refuse_unreadable(where: str, files: Sequence[str]) -> None:
    if unread := list(filter(is_unreadable_audio, files)):
        raise InputError(f"{where} holds recordings that cannot be read: {first_few(unread)}", CONVERT)


def library_versions() -> list[str]:
    soundfile, soxr = require("soundfile", "audio"), require("soxr", "audio")
    return [soundfile.__libsndfile_version__, soxr.__version__]


def read_clip(folder: Folder, file: str, sample_rate: int | None = None, most: int | None = None) -> Clip:
    """At this rate, or else its own. Only what the first ``most`` samples need is decoded."""
    soundfile, name = require("soundfile", "audio"), folder.name_of(file)
    try:
        with folder.open(file) as stream, soundfile.SoundFile(stream) as sound:
            own_rate, rate = sound.samplerate, sample_rate or sound.samplerate
            waveform = _mono(
                sound, math.ceil(((most / rate if most else MAX_SECONDS) + _MARGIN_S) * own_rate)
            )
            # A file that was written as a stream may not state its length.
            seconds = (sound.frames if sound.read(1).size else len(waveform)) / own_rate
    except soundfile.LibsndfileError as error:
        cause = f"{name} is damaged or unreadable: {error.error_string.rstrip('.')}"
        raise InputError(cause, "remove or replace it") from error
    if not most and seconds > MAX_SECONDS:
        raise InputError(
            f"{name} is longer than {MAX_SECONDS // 60} minutes, and the model would get it in one run",
            "split it into utterances, or cut every clip with seconds in preprocess",
        )
    if not np.isfinite(waveform).all():
        raise InputError(f"{name} holds NaN or infinity", "remove or replace it")
    if rate != own_rate:
        waveform = require("soxr", "audio").resample(waveform, own_rate, rate)
    if not len(waveform):
        raise InputError(f"{name} holds no sound", "remove or replace it")
    return Clip(waveform[:most], rate, seconds)


def _mono(sound: Any, frames: int) -> np.ndarray:
    """Block by block, so that many channels cost no memory."""
    blocks = [np.empty(0, np.float32)]
    while frames > 0 and len(block := sound.read(min(frames, _BLOCK_FRAMES), "float32", always_2d=True)):
        blocks.append(sum(block.T) / sound.channels)  # numpy's mean is slow along so short an axis
        frames -= len(block)
    return np.concatenate(blocks)
