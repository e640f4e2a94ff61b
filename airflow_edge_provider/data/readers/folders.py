"""What the readers of images and of audio share: the folder's listing, and subfolders as classes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from airflow_edge_provider.data.files import Files
from airflow_edge_provider.data.folders import Folder, local_folder, remote_folder
from airflow_edge_provider.data.labels import from_subfolders
from airflow_edge_provider.data.readers.request import Request
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.urls import is_url, local_path

INPUT_SAMPLES = 16  # for profiling, and for the checks of export and optimize


def list_folder(request: Request) -> Folder | None:
    """``None`` for a file, and for a folder of arrays. A remote folder is only listed."""
    work, source, preprocess = request.work, request.source, bool(request.options.preprocess)
    return work.once(repr(("folder", source, preprocess)), lambda: _list(work, source, preprocess))


def _list(work: Files, source: str, preprocess: bool) -> Folder | None:
    def are_arrays(files: Iterable[str]) -> bool:
        """Arrays may have previews beside them, and Ultralytics leaves arrays beside images."""
        return not preprocess and any(
            "/" not in file and file.lower().endswith((".npz", ".npy")) for file in files
        )

    folder = None
    if is_url(source):
        if listed := work.filesystem(source):
            folder = remote_folder(source, *listed)
    elif (
        source
        and (path := local_path(source)).is_dir()
        and not are_arrays(file.name for file in path.glob("*"))
    ):
        folder = local_folder(path, source.rstrip("/"))
    return None if folder is None or are_arrays(folder.files) else folder


def subfolders_of(files: Sequence[str]) -> list[str]:
    """Empty for a file at the top."""
    return [file.partition("/")[0] if "/" in file else "" for file in files]


def subfolder_labels(
    request: Request, folder: Folder, subfolders: list[str], warnings: list[str]
) -> tuple[np.ndarray | None, list[str] | None]:
    """For a classifier whose samples are sorted into subfolders: their labels, and its classes."""
    if (
        request.classes.counts
        and request.needs_labels
        and not request.options.label_files
        and any(subfolders)
    ):
        try:
            return from_subfolders(
                subfolders, folder.subfolders, request.classes, folder.name, warnings.append
            )
        except InputError as error:
            warnings += request.without_labels(error)
    return None, None
