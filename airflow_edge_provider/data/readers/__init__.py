"""One reader for each kind of data. Each takes a ``Request`` and returns a ``Dataset``."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Literal

from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.data.readers.arrays import read_arrays
from airflow_edge_provider.data.readers.images import image_folder, read_images
from airflow_edge_provider.data.readers.request import Request
from airflow_edge_provider.data.readers.text import read_table
from airflow_edge_provider.data.tables import TABLE_SUFFIXES
from airflow_edge_provider.errors import InputError

__all__ = ["Request", "kind_of", "read"]


def kind_of(request: Request) -> Literal["images", "text", "arrays"]:
    if is_function(request.source):
        return "arrays"
    if image_folder(request):
        return "images"
    return "text" if PurePosixPath(request.name).suffix.lower() in TABLE_SUFFIXES else "arrays"


def read(request: Request) -> Dataset:
    kind = kind_of(request)
    if request.options.label_files and request.needs_labels and kind != "images":
        raise InputError(
            f"labels is for a folder of images, and {request.name} holds {kind}",
            "leave labels out, and keep them in the data itself",
        )
    if kind == "arrays":
        return read_arrays(request)
    reader = read_images if kind == "images" else read_table
    return request.work.once(request.key, lambda: reader(request))  # preprocessing is slow
