"""How the readers reach a user's files, and a text file as a string."""

from __future__ import annotations

import codecs
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Blob

log = logging.getLogger(__name__)

T = TypeVar("T")
Warn = Callable[[str], None]

MAX_TEXT_BYTES = 512 * 2**20
_ENCODINGS = ("utf-8", "windows-1252")  # the second is Excel's plain CSV in Western Europe and the Americas
_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE)


class Files(Protocol):
    """The part of a step's ``Workspace`` that reading data needs. The methods are described there."""

    @property
    def run(self) -> tuple[str | None, str | None]: ...

    def localize(self, source: str) -> Path: ...

    def filesystem(self, url: str) -> tuple[Any, str] | None: ...

    def folder(self) -> Path: ...

    def hash(self, path: Path) -> str: ...

    def add_file(self, path: Path, name: str, companions: Sequence[str] = ()) -> Blob: ...

    def path(self, blob: Blob) -> Path: ...

    def recall(self, key: str) -> Any: ...

    def remember(self, key: str, value: Mapping[str, Any]) -> None: ...

    def once(self, key: str, make: Callable[[], T]) -> T: ...

    def shared_files(self, key: Sequence[object], make: Callable[[], list[Blob]]) -> list[Blob]: ...


def locate(work: Files, source: str) -> Path | str:
    """A local path for a path or URL; a function's name as it is."""
    return source if is_function(source) else work.localize(source)


def read_text(path: Path, name: str, warn: Warn = log.warning) -> str:
    """``name`` is for messages."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{name} is larger than {MAX_TEXT_BYTES >> 20} MiB", "use a part of it")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}", "check the path") from error
    return decode(content, name, warn)


def decode(content: bytes, name: str, warn: Warn = log.warning) -> str:
    """Every text file of a user's is decoded here. Each line then ends in a plain newline."""
    from bs4 import UnicodeDammit

    if content in _EMPTY:  # which the library takes for a failure
        return ""
    decoded = UnicodeDammit(content, user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    if (
        decoded.contains_replacement_characters
        or not encoding.startswith(("utf", *_ENCODINGS))
        or "\0" in text
    ):
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252", "save it as UTF-8 text")
    if not encoding.startswith("utf"):  # nothing in a file tells Windows' code pages apart
        word = next((word for word in text.split() if not word.isascii()), "")
        warn(
            f"{name} is not UTF-8, so it was read as Windows-1252; "
            f"if {word[:40]!r} is wrong, save it as UTF-8 (CSV UTF-8 in Excel)"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
