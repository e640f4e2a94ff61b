"""One reader for each kind of data. Each takes a ``Request`` and returns a ``Dataset``."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Literal

from airflow_edge_provider.data.audio.clips import is_audio, refuse_unreadable
from airflow_edge_provider.data.audio.recipe import is_for_audio
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.data.images.folder import is_image
from airflow_edge_provider.data.images.recipe import PRESETS
from airflow_edge_provider.data.readers.arrays import read_arrays
from airflow_edge_provider.data.readers.audio import read_audio
from airflow_edge_provider.data.readers.folders import list_folder
from airflow_edge_provider.data.readers.images import holds_images, read_images
from airflow_edge_provider.data.readers.request import Request
from airflow_edge_provider.data.readers.text import read_table
from airflow_edge_provider.data.tables import TABLE_SUFFIXES
from airflow_edge_provider.errors import InputError

__all__ = ["Request", "kind_of", "read"]


def kind_of(request: Request) -> Literal["images", "audio", "text", "arrays"]:
    if is_function(request.source):
        return "arrays"
    if folder := list_folder(request):
        if any(map(is_audio, folder.files)) and not (any(map(is_image, folder.files)) and _sees(request)):
            return "audio"
        if holds_images(folder):
            return "images"
        refuse_unreadable(folder.name, folder.files)
    elif is_audio(request.name):
        return "audio"
    return "text" if PurePosixPath(request.name).suffix.lower() in TABLE_SUFFIXES else "arrays"


def _sees(request: Request) -> bool:
    """For a folder with both, such as clips and pictures of their spectrograms: whether images are meant."""
    given = request.options.preprocess
    if isinstance(given, dict):
        return not is_for_audio(given)
    return given in PRESETS or any(len(spec.shape or ()) == 4 for spec in request.required)


def read(request: Request) -> Dataset:
    kind = kind_of(request)
    if request.options.label_files and request.needs_labels and kind not in ("images", "audio"):
        raise InputError(
            f"labels is for a folder of images or audio, and {request.name} holds {kind}",
            "leave labels out, and keep them in the data itself",
        )
    if kind == "arrays":
        return read_arrays(request)
    reader = {"images": read_images, "audio": read_audio, "text": read_table}[kind]
    return request.work.once(request.key, lambda: reader(request))  # preprocessing is slow
