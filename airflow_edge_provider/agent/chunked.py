"""Runs a model on a data set that comes in chunks. The disk holds only as many as it has room for.

``invoke`` is the runner. The other functions run in its worker process, which loads the model once.
"""

from __future__ import annotations

import json
import zlib
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

from .blobs import CHUNK_NAME
from .protocol import Invoked, Subject
from .task import Task, WorkError, driver

if TYPE_CHECKING:
    from .batches import Feed
    from .chunks import Chunk, Index
    from .reduce import Reduction

_SPARE_BYTES = 48 << 20  # for a chunk, and the log


class ChunkedSubject(Subject):
    """Its ``inputs`` are the first batch alone."""

    index: str
    batches: int
    reduction: Reduction | None
    reduce_from_bytes: int | None  # smaller outputs are reduced only if the disk has no room for them


def invoke(task: Task, subject: ChunkedSubject) -> Invoked:
    value: Invoked = {}
    if subject.get("accelerated"):  # the driver finds out what the accelerator takes of the model
        value = task.driver(subject["runtime"]).invoke(task, subject)
        (task.out / "outputs.npz").unlink()
    index_path = task.file(subject["index"])
    chunks: list[Chunk] = json.loads(index_path.read_bytes())["chunks"]
    hashes = [chunk["sha256"] for chunk in chunks]
    assert task.supply
    with task.worker() as worker:
        whole, least = worker.call("chunked:begin", task.resolve(subject), str(index_path))
        reduces, output_bytes = _choose_outputs(
            subject, whole, least, task.supply.room_bytes() - _SPARE_BYTES
        )
        names, ready = [], 0
        for number, chunk in enumerate(chunks):
            if number == ready:
                ready += task.supply.fetch(hashes[number:], output_bytes * (1 - number / len(chunks)))
            names.append(f"outputs-{number}.npz")
            path = task.file(f"{chunk['sha256']}/{CHUNK_NAME}")
            worker.call("chunked:run_chunk", str(path), chunk, reduces, str(task.out / names[-1]))
    return {**value, "parts": names, "reduced": reduces}


def _choose_outputs(subject: ChunkedSubject, whole: int, least: int, room: int) -> tuple[bool, int]:
    """Whether to reduce them, and their expected size. ``whole`` and ``least`` are the first batch's."""
    batches, reduction = subject["batches"], subject["reduction"]
    size, reduces = whole * batches, False
    if reduction and size > min(room, subject["reduce_from_bytes"] or room):
        first = min(batches, reduction["whole_batches"])
        size, reduces = whole * first + least * (batches - first), True
    if size > max(room, _SPARE_BYTES):
        raise WorkError(
            f"the outputs would take about {size / 1e6:,.0f} MB, and the device's disk has room for "
            f"{max(room, 0) / 1e6:,.0f} MB",
            "run fewer samples with max_samples, free space there, or move its work_dir",
            "input",
        )
    return reduces, size


class _Session:
    def __init__(self, subject: ChunkedSubject, index: Index) -> None:
        from .chunks import Batcher

        self.run = driver(subject["runtime"]).open_runner(subject)
        self.batcher = Batcher(index)
        self.reduction = subject["reduction"]
        self.numbers = count()


_session: _Session


def begin(subject: ChunkedSubject, index: str) -> tuple[int, int]:
    """Load the model. Gives the size of the first batch's outputs: whole, and reduced."""
    from .batches import Batches
    from .reduce import reduced

    global _session
    _session = _Session(subject, json.loads(Path(index).read_bytes()))
    outputs = _session.run(Batches(Path(subject["inputs"]))[0])
    whole = least = sum(array.nbytes for array in outputs.values())
    if reduction := subject["reduction"]:
        name = reduction["output"]
        small = reduced(outputs, {**reduction, "whole_batches": 0}, 0)[name]
        least += len(zlib.compress(small.tobytes(), 1)) - outputs[name].nbytes
    return whole, least


def run_chunk(path: str, chunk: Chunk, reduces: bool, target: str) -> None:
    from .batches import write_batches
    from .reduce import reduced

    reduction = _session.reduction if reduces else None

    def outputs() -> Iterator[Feed]:
        for feed in _session.batcher.batches(Path(path), chunk):
            result = _session.run(feed)
            yield reduced(result, reduction, next(_session.numbers)) if reduction else result

    write_batches(Path(target), outputs(), [reduction["output"]] if reduction else [])
