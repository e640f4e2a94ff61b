"""A large data set as chunks, and the index that makes batches of them.

A chunk is a file of raw values: one item after another, and in each item one array after another. An item
is one image's bytes, which a table turns into the model's values; or else a whole batch.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator, TypedDict

import numpy as np

from .batches import Feed


class Run(TypedDict):
    """Neighbouring items of one shape."""

    count: int
    arrays: dict[str, tuple[str, tuple[int, ...]]]  # by input: its type and shape


class _Chunk(TypedDict):
    sha256: str
    size_bytes: int
    runs: list[Run]


class Chunk(_Chunk, total=False):
    chosen: list[int]  # the items to use, where not all are


class Table(TypedDict):
    """The model's value for each of a byte's 256 values. A lookup is the same on every processor."""

    dtype: str
    values: str  # their bytes in hexadecimal: one row for each colour, or one for all
    axis: int  # of the colours, counted from the end


class Index(TypedDict):
    chunks: list[Chunk]
    tables: dict[str, Table]  # by input
    # Where items are single images: how many batches, with how many images, filled up to what size.
    batches: list[tuple[int, int, int]] | None


def table_of(values: np.ndarray, axis: int = -1) -> Table:
    return {"dtype": values.dtype.str, "values": values.tobytes().hex(), "axis": axis}


def rows_of(table: Table) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(table["values"]), table["dtype"]).reshape(-1, 256)


def look_up(pixels: np.ndarray, table: Table) -> np.ndarray:
    rows = rows_of(table)
    if len(rows) == 1:
        return rows[0].take(pixels)
    values = np.empty(pixels.shape, rows.dtype)
    for colour, row in enumerate(rows):
        plane: Any = (Ellipsis, colour, *[slice(None)] * (-1 - table["axis"]))
        values[plane] = row.take(pixels[plane])
    return values


def size_of(dtype: str, shape: tuple[int, ...]) -> int:
    return int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize


def read_items(path: Path, chunk: Chunk) -> Iterator[Feed]:
    chosen = set(chunk["chosen"]) if "chosen" in chunk else None
    layouts = (run["arrays"] for run in chunk["runs"] for _ in range(run["count"]))
    with open(path, "rb") as stream:
        for number, arrays in enumerate(layouts):
            item = {name: np.empty(shape, dtype) for name, (dtype, shape) in arrays.items()}
            for array in item.values():
                stream.readinto(array.reshape(-1).view(np.uint8).data)
            if chosen is None or number in chosen:
                yield item


class Batcher:
    """Makes the index's batches from its chunks, which must come in order. A batch may span several."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._sizes = ((count, size) for times, count, size in index["batches"] or () for _ in range(times))
        self._next = next(self._sizes, (0, 0))
        self._waiting: list[Feed] = []

    def batches(self, path: Path, chunk: Chunk) -> Iterator[Feed]:
        """Those that this chunk completes."""
        for item in read_items(path, chunk):
            if self._index["batches"] is None:
                yield item
                continue
            self._waiting.append(item)
            count, size = self._next
            if len(self._waiting) == count:
                images = [self._waiting[at % count] for at in range(size)]
                self._waiting, self._next = [], next(self._sizes, (0, 0))
                yield {
                    name: look_up(np.stack([image[name] for image in images]), table)
                    for name, table in self._index["tables"].items()
                }
