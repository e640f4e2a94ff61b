"""Content hashes, computed the same way on the controller and on the device."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Sequence

CHUNK_BYTES = 1 << 20
# The file names of a data set's chunks, and of an index that lists their hashes. See chunks.py.
CHUNK_NAME, INDEX_NAME = "samples.bin", "chunks.json"


def file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def blob_hash(parts: Sequence[tuple[str, str]]) -> str:
    """The hash of (name, hash) parts: a lone file's own, else one that covers them all."""
    if len(parts) == 1:
        return parts[0][1]
    return hashlib.sha256(json.dumps([list(part) for part in parts]).encode()).hexdigest()
