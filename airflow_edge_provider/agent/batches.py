"""Arrays on disk: plain ``.npz``, written and read one array at a time, and never pickled."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import IO, Any, Container, Dict, Iterable, Sequence

import numpy as np

Feed = Dict[str, np.ndarray]


class Outputs(Dict[str, np.ndarray]):
    """One batch's outputs, each with its sample axis first.

    ``axes`` says where the model has that axis. It is ``None`` for an output without one, such as the
    rows that NMS keeps, which is left as it is.
    """

    def __init__(self, arrays: Feed, axes: dict[str, int | None], samples: int) -> None:
        super().__init__(arrays)
        self.axes = axes
        self.samples = samples


def open_member(archive: zipfile.ZipFile, name: str, compress: bool = False) -> IO[bytes]:
    """For writing an array. It has no date, so that equal arrays give equal files."""
    member = zipfile.ZipInfo(name + ".npy")
    if compress:
        member.compress_type = zipfile.ZIP_DEFLATED
        member._compresslevel = 1  # type: ignore[attr-defined]  # public only from Python 3.13
    return archive.open(member, "w", force_zip64=True)


def write_array(archive: zipfile.ZipFile, name: str, value: Any, compress: bool = False) -> None:
    array = np.asarray(value)
    if array.dtype == object:
        array = array.astype(str)
    with open_member(archive, name, compress) as member:
        np.lib.format.write_array(member, np.require(array, requirements="C"), allow_pickle=False)


def write_npz(path: Path, arrays: Iterable[tuple[str, Any]]) -> None:
    """Unlike ``numpy.savez``, this takes any name, streams, and gives equal bytes for equal arrays."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays:
            write_array(archive, name, value)


def write_batches(path: Path, batches: Iterable[Feed], compressed: Container[str] = ()) -> None:
    """One member per batch and tensor, named ``<batch number>/<tensor name>``."""
    with zipfile.ZipFile(path, "w") as archive:
        for number, feed in enumerate(batches):
            for name, array in feed.items():
                write_array(archive, f"{number}/{name}", array, name in compressed)


class Batches(Sequence[Feed]):
    """The batches in a file from ``write_batches``, read when asked for."""

    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path)
        self._members: dict[int, list[str]] = {}
        for member in self._archive.namelist():
            self._members.setdefault(int(member.partition("/")[0]), []).append(member)

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        feed = {}
        for member in self._members[chosen]:
            with self._archive.open(member) as stream:
                name = member.partition("/")[2][: -len(".npy")]
                feed[name] = np.lib.format.read_array(stream, allow_pickle=False)
        return feed
