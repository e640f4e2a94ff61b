"""The images in a folder, each as a viewer shows it."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from airflow_edge_provider.data.folders import Folder, read_ahead
from airflow_edge_provider.errors import InputError

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff",
    ".ppm", ".pgm",
)  # fmt: skip
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")  # none that starts another program


def load_image(folder: Folder, file: str, content: bytes | None = None) -> Image.Image:
    """Upright, in 8-bit RGB. Transparency is dropped, as torchvision and transformers drop it."""
    stream = io.BytesIO(folder.read(file) if content is None else content)
    with open_image(stream, folder.name_of(file)) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F" or (image.mode == "I" and stored.format == "TIFF"):
            raise ValueError("its pixels are floats or signed or 32-bit integers, of no known range")
        if image.mode.startswith("I"):  # 16 bits, which convert would clip at 255
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        return image.convert("RGB")


def load_images(folder: Folder, files: Sequence[str]) -> Iterator[Image.Image]:
    return map(partial(load_image, folder), files, read_ahead(folder.read, files))


@dataclass(frozen=True, slots=True)
class ImageFile:
    """Reads the image when called. Every sample has one, and a ``partial`` is five times its size."""

    folder: Folder
    file: str

    def __call__(self) -> Image.Image:
        return load_image(self.folder, self.file)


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
