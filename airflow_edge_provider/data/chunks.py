"""Samples in chunks that are known by their content (``agent/chunks.py`` has the format).

Chunks end where they ended the last time, or else where an item's own values say so. So one more sample
changes only the chunk that it falls in, and the store and the devices already have all the others.
"""

from __future__ import annotations

import hashlib
import json
import math
import zlib
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from airflow_edge_provider.agent.batches import Feed
from airflow_edge_provider.agent.blobs import CHUNK_NAME
from airflow_edge_provider.agent.chunks import Chunk, Run, Table, look_up, size_of
from airflow_edge_provider.data.files import Files
from airflow_edge_provider.data.layout import Group
from airflow_edge_provider.records import Blob

USUAL_CHUNK_BYTES = 8 * 2**20
# Times the usual size, unless one item is larger. The difference leaves room for more samples.
_LARGEST_NEW, _LARGEST = 3, 4


def blob_of(chunk: Chunk) -> Blob:
    return Blob.of_file(CHUNK_NAME, chunk["sha256"], chunk["size_bytes"])


def write_like_before(
    work: Files, items: Iterable[Feed], names: Sequence[str], series: Sequence[object]
) -> list[Chunk]:
    """With chunks that end at the same ``names`` as those that were last written for this ``series``."""
    key = hashlib.sha256(json.dumps(["chunk ends", *series]).encode()).hexdigest()
    earlier = set((work.recall(key) or {}).get("names", ()))
    chunks = write_chunks(work, items, {number for number, name in enumerate(names) if name in earlier})
    counts = accumulate(sum(run["count"] for run in chunk["runs"]) for chunk in chunks)
    work.remember(key, {"names": [names[count - 1] for count in counts]})
    return chunks


def write_chunks(work: Files, items: Iterable[Feed], ends: Collection[int] = ()) -> list[Chunk]:
    """``ends`` are the positions of the items that end a chunk. Without any, the items' values decide."""
    folder, numbered = work.folder(), enumerate(items)
    largest_bytes = (_LARGEST if ends else _LARGEST_NEW) * USUAL_CHUNK_BYTES
    chunks: list[Chunk] = []
    while True:
        path, runs = folder / str(len(chunks)), list[Run]()
        with path.open("wb") as file:
            for number, item in numbered:
                arrays = {name: (array.dtype.str, array.shape) for name, array in item.items()}
                if not runs or list(runs[-1]["arrays"].items()) != list(arrays.items()):
                    runs.append({"count": 0, "arrays": arrays})
                runs[-1]["count"] += 1
                content = b"".join(array.tobytes() for array in item.values())
                file.write(content)
                if (number in ends if ends else _is_end(content)) or file.tell() >= largest_bytes:
                    break
        if not runs:
            return chunks
        blob = work.add_file(path, CHUNK_NAME)
        chunks.append({"sha256": blob.sha256, "size_bytes": blob.size_bytes, "runs": runs})


def _is_end(content: bytes) -> bool:
    return zlib.crc32(content) / 2**32 < len(content) / USUAL_CHUNK_BYTES


class _Piece(NamedTuple):
    """A run, and where it starts in its chunk."""

    blob: Blob
    offset: int
    run: Run


@dataclass(frozen=True)
class Packed:
    """Preprocessed samples. Inputs with a table are kept as bytes."""

    sha256: str
    chunks: Sequence[Chunk]
    tables: Mapping[str, Table]

    def groups(self, work: Files, where: str) -> list[Group]:
        """Neighbouring samples of one shape. A chunk is fetched when it is first read."""
        groups = []
        for arrays, alike in groupby(self._pieces(), key=lambda piece: list(piece.run["arrays"].items())):
            pieces = list(alike)
            named = {name: _ChunkedArray(work, pieces, name, self.tables.get(name)) for name, _ in arrays}
            groups.append(Group(where, dict(named)))
        return groups

    def _pieces(self) -> Iterator[_Piece]:
        for chunk in self.chunks:
            blob, offset = blob_of(chunk), 0
            for run in chunk["runs"]:
                yield _Piece(blob, offset, run)
                offset += run["count"] * sum(size_of(*array) for array in run["arrays"].values())

    def chunks_of(self, indices: np.ndarray) -> list[Chunk]:
        """The chunks that hold these samples, which are in ascending order."""
        found: list[Chunk] = []
        start = 0
        for chunk in self.chunks:
            end = start + sum(run["count"] for run in chunk["runs"])
            chosen = indices[slice(*np.searchsorted(indices, [start, end]))] - start
            if len(chosen):
                found.append(chunk if len(chosen) == end - start else {**chunk, "chosen": chosen.tolist()})
            start = end
        return found


@dataclass(frozen=True)
class _ChunkedArray:
    """One input of several pieces, as the model gets it. Reads are whole samples."""

    work: Files = field(repr=False)
    pieces: Sequence[_Piece]
    name: str
    table: Table | None

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(piece.run["count"] for piece in self.pieces)]

    @cached_property
    def _place(self) -> tuple[slice, int]:
        """This input's bytes within an item, and the item's size."""
        arrays = self.pieces[0].run["arrays"]
        ends = [0, *accumulate(size_of(*array) for array in arrays.values())]
        at = list(arrays).index(self.name)
        return slice(ends[at], ends[at + 1]), ends[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._starts[-1], *self.pieces[0].run["arrays"][self.name][1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.table["dtype"] if self.table else self.pieces[0].run["arrays"][self.name][0])

    def read(self, start: int, count: int) -> np.ndarray:
        if count == 0:
            return np.empty(0, self.dtype)
        sample, (own, item_bytes) = self.shape[1:], self._place
        first, end, parts = start // math.prod(sample), (start + count) // math.prod(sample), []
        while first < end:
            number = bisect_right(self._starts, first) - 1
            piece, taken = self.pieces[number], min(end, self._starts[number + 1]) - first
            offset = piece.offset + (first - self._starts[number]) * item_bytes
            content = np.fromfile(self.work.path(piece.blob), np.uint8, taken * item_bytes, offset=offset)
            parts.append(content.reshape(taken, item_bytes)[:, own])
            first += taken
        content = np.concatenate(parts).ravel()
        if self.table:
            return look_up(content.reshape(-1, *sample), self.table).ravel()
        return content.view(self.dtype)
