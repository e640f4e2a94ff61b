"""The device's files, by content hash, under a size limit. Only the lock's holder changes them."""

from __future__ import annotations

import shutil
import time
from pathlib import Path
from typing import Sequence

from ..blobs import CHUNK_NAME, file_hash
from ..protocol import BlobSpec, JobSpec, PartSpec
from ..task import WorkError
from .jobdir import JobDir, modified, touch

ABANDONED_S = 7 * 86400
HEADROOM_BYTES = 256 << 20  # for what a job writes


def parts_of(job: JobSpec) -> dict[str, PartSpec]:
    return {f"{blob['sha256']}/{part['name']}": part for blob in job["files"] for part in blob["parts"]}


def is_chunk(blob: BlobSpec) -> bool:
    """Unlike its other files, a job's chunks need not all be there at once."""
    return blob["parts"][0]["name"] == CHUNK_NAME


def size_of(blob: BlobSpec) -> int:
    return sum(part["size_bytes"] for part in blob["parts"])


def room_bytes(work_dir: Path, files: Sequence[BlobSpec]) -> int:
    """What the disk would have free if the cache held these files, and no others."""
    return shutil.disk_usage(work_dir).free + _size(work_dir / "files") - sum(map(size_of, files))


def chunks_that_fit(
    work_dir: Path, limit_bytes: float, files: Sequence[BlobSpec], chunks: Sequence[BlobSpec], reserved: float
) -> int:
    """How many of the chunks can lie beside the files, with ``reserved`` bytes left free. At least one."""
    room = room_bytes(work_dir, files) - reserved
    left = min(limit_bytes - sum(map(size_of, files)), max(room - HEADROOM_BYTES, room / 2))
    seen = set()
    for count, chunk in enumerate(chunks):
        left -= 0 if chunk["sha256"] in seen else size_of(chunk)
        seen.add(chunk["sha256"])
        if left < 0:
            return max(count, 1)
    return len(chunks)


def path_of(work_dir: Path, ref: str) -> Path:
    if ref.startswith("/") or ".." in ref.split("/"):
        raise WorkError(f"the file name {ref!r} leaves the work folder", "rename it", "input")
    return work_dir / "files" / ref


def drop_damaged(work_dir: Path, parts: dict[str, PartSpec]) -> None:
    for ref, part in parts.items():
        path = path_of(work_dir, ref)
        if path.exists() and file_hash(path) != part["sha256"]:
            path.unlink()
            print(f"the cached {part['name']} is damaged and will be sent again", flush=True)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def evict(work_dir: Path, limit_bytes: float, job: JobSpec, spare: bool, reserved: float = 0) -> None:
    """Remove the least recently used entries, down to the limit.

    With ``spare``, the job's files count and stay, and the disk too must have room for them and ``reserved``.
    """
    root = work_dir / "files"
    root.mkdir(exist_ok=True)
    needed = {blob["sha256"]: size_of(blob) for blob in job["files"]}
    for name in needed:
        if spare and (root / name).exists():
            touch(root / name)
    sizes = {entry: _size(entry) for entry in root.iterdir() if not (spare and entry.name in needed)}
    total = sum(sizes.values()) + (sum(needed.values()) if spare else 0)
    if spare:
        coming = sum(max(0, size - _size(root / name)) for name, size in needed.items())
        free = shutil.disk_usage(root).free - coming - reserved - HEADROOM_BYTES
        limit_bytes = min(limit_bytes, total + free)
    for entry in sorted(sizes, key=modified):
        if total <= limit_bytes:
            break
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        total -= sizes[entry]


def sweep(work_dir: Path) -> None:
    """Remove jobs that nobody collected and agents that nobody uses."""
    for entry in [*work_dir.glob("jobs/*"), *work_dir.glob("agent/*")]:
        # A board without a clock leaps ahead when it finds the network, which ages even this agent.
        in_use = entry in Path(__file__).parents or JobDir(entry).is_alive()
        if time.time() - modified(entry) > ABANDONED_S and not in_use:
            shutil.rmtree(entry, ignore_errors=True)
