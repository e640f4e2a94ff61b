"""A data set that is too large for one file, as the chunks and the index that ``agent/chunked.py`` runs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import groupby

import numpy as np

from airflow_edge_provider.agent.blobs import INDEX_NAME
from airflow_edge_provider.agent.chunks import Index, Table, rows_of, table_of
from airflow_edge_provider.data.chunks import blob_of, write_chunks
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.records import Blob
from airflow_edge_provider.steps.measure.subjects import Subject


def in_chunks(work: Workspace, subject: Subject, data: Dataset, size: int) -> tuple[Blob, list[Blob]]:
    """The index and the chunks. Images go as they were preprocessed, and other data batch by batch."""
    index: Index
    pixels = data.pixel_chunks()
    if pixels and data.packed and (tables := _device_tables(subject, data, data.packed.tables)):
        batches = [(len(list(alike)), *sizes) for sizes, alike in groupby(data.batch_sizes(size))]
        index = {"chunks": pixels, "tables": tables, "batches": batches}
    else:
        feeds = subject.runtime.device_feeds(subject.artifact, data.batches(size))
        index = {"chunks": write_chunks(work, feeds), "tables": {}, "batches": None}
    chunks = {chunk["sha256"]: blob_of(chunk) for chunk in index["chunks"]}
    return work.add_text(json.dumps(index), INDEX_NAME), list(chunks.values())


def _device_tables(subject: Subject, data: Dataset, tables: Mapping[str, Table]) -> dict[str, Table] | None:
    """With the values that the runtime's file takes. ``None`` where it wants other names or axes too."""
    images, example = {}, data.batches()[0]
    for name, table in tables.items():  # each as an image of one column, with its colours in their place
        rows, rank = rows_of(table), example[name].ndim
        image = rows.reshape([1] * (rank - 2) + [len(rows), 256])
        images[name] = np.moveaxis(image, -2, table["axis"]) if len(rows) > 1 else image
    (converted,) = subject.runtime.device_feeds(subject.artifact, [images])
    if any(name not in converted or converted[name].shape != image.shape for name, image in images.items()):
        return None
    for name, table in tables.items():
        if len(rows_of(table)) > 1:
            converted[name] = np.moveaxis(converted[name], table["axis"], 0)
    return {name: table_of(converted[name], table["axis"]) for name, table in tables.items()}
