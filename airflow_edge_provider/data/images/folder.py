"""A folder of images, on disk or in an object store: what it holds, and each image as a viewer shows it."""

from __future__ import annotations

import hashlib
import io
import os
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from airflow_edge_provider.errors import InputError, StoreError, as_utf8
from airflow_edge_provider.urls import without_secrets

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff",
    ".ppm", ".pgm",
)  # fmt: skip
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")  # none that starts another program
_SYSTEM_FILES = {
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "lost+found",
}
_READ_AT_ONCE = 8
# What the stores' listings call the facts that change with a file.
_VERSION_KEYS = {"size", "etag", "md5hash", "generation", "lastmodified", "last_modified", "mtime", "created"}


@dataclass(frozen=True)
class Folder:
    name: str  # for messages
    files: list[str]  # sorted relative paths, without hidden and system files
    subfolders: list[str]  # those at the top, sorted
    read: Callable[[str], bytes]
    version: Callable[[str], str]  # changes when the file does

    def image(self, file: str, content: bytes | None = None) -> Image.Image:
        """Upright, in 8-bit RGB. Transparency is dropped, as torchvision and transformers drop it."""
        stream = io.BytesIO(self.read(file) if content is None else content)
        with open_image(stream, f"{self.name}/{as_utf8(file)}") as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode == "F" or (image.mode == "I" and stored.format == "TIFF"):
                raise ValueError("its pixels are floats or signed or 32-bit integers, of no known range")
            if image.mode.startswith("I"):  # 16 bits, which convert would clip at 255
                image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
            return image.convert("RGB")

    def images(self, files: Sequence[str]) -> Iterator[Image.Image]:
        """A few files are fetched at once, since an object store is slow to answer."""
        with ThreadPoolExecutor(_READ_AT_ONCE) as pool:
            for start in range(0, len(files), _READ_AT_ONCE):
                some = files[start : start + _READ_AT_ONCE]
                yield from map(self.image, some, pool.map(self.read, some))


@dataclass(frozen=True, slots=True)
class ImageFile:
    """Reads the image when called. Every sample has one, and a ``partial`` is five times its size."""

    folder: Folder
    file: str

    def __call__(self) -> Image.Image:
        return self.folder.image(self.file)


@contextmanager
def open_image(source: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    Image.init()
    formats = [kind for kind in _FORMATS if kind in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=formats) as image:
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
        raise InputError(
            f"{name} is too large: over {limit:.0f} megapixels", "save a smaller copy"
        ) from error
    except Exception as error:  # each of Pillow's decoders has exceptions of its own
        reason = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{name} is damaged or unreadable: {reason}", "remove or replace it") from error


def is_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_SUFFIXES)


def is_heic(file: str) -> bool:
    """A phone's photo that Pillow cannot read."""
    return file.lower().endswith((".heic", ".heif", ".hif"))


def is_hidden(file: str) -> bool:
    return any(part.startswith(".") or part.lower() in _SYSTEM_FILES for part in file.split("/"))


def in_order(files: Sequence[str]) -> list[str]:
    return sorted((file for file in files if not is_hidden(file)), key=_parts)


def _parts(file: str) -> list[str]:
    return file.split("/")


def local_folder(root: Path, name: str) -> Folder:
    """A file's version is its SHA-256, as it was when first asked for."""

    @contextmanager
    def reading() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{as_utf8(str(error.filename))} cannot be read: {error.strerror}"
            raise InputError(cause, "check its permissions, or remove it") from error

    def walk(folder: Path, above: frozenset[Path]) -> Iterator[str]:
        """Class folders are often links. One that leads back up is not followed."""
        for entry in list(os.scandir(folder)):
            if not entry.is_dir():
                yield entry.name
            elif not is_hidden(entry.name) and (real := Path(entry).resolve()) not in above:
                yield from (f"{entry.name}/{file}" for file in walk(Path(entry), above | {real}))

    with reading():
        files = in_order(list(walk(root, frozenset([root.resolve()]))))
        subfolders = in_order([path.name for path in root.iterdir() if path.is_dir()])
    digests = np.zeros((len(files), 32), np.uint8)  # a dict of strings would take seven times as much

    def read(file: str) -> bytes:
        with reading(), open(os.path.join(root, file), "rb") as stream:  # a Path would intern each name
            return stream.read()

    def version(file: str) -> str:
        digest = digests[bisect_left(files, _parts(file), key=_parts)]
        if not digest.any():
            digest[:] = list(hashlib.sha256(read(file)).digest())
        return digest.tobytes().hex()

    return Folder(name, files, subfolders, read, version)


def remote_folder(url: str, filesystem: Any, root: str) -> Folder | None:
    """``root`` in an fsspec filesystem, listed without downloading it. ``None`` where it is no folder."""
    name, root = without_secrets(url).rstrip("/"), root.rstrip("/")

    @contextmanager
    def reading() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - each store has its own, and they may quote a signed URL
            reason = str(error) if "?" not in url else type(error).__name__
            raise StoreError(
                f"cannot download {name}: {reason}", "check the URL and the credentials"
            ) from None

    with reading():
        if not filesystem.isdir(root):
            return None
        versions = {
            path.removeprefix(root).lstrip("/"): repr(
                sorted((key, str(value)) for key, value in facts.items() if key.lower() in _VERSION_KEYS)
            )
            for path, facts in filesystem.find(root, detail=True).items()
            if not path.endswith("/")  # consoles store a folder as an empty object
        }
    files = in_order(list(versions))
    subfolders = sorted({file.partition("/")[0] for file in files if "/" in file})
    read = reading()(lambda file: filesystem.cat_file(f"{root}/{file}"))
    return Folder(name, files, subfolders, read, versions.__getitem__)
