"""Applying a recipe to an image. The layout, the size and the type follow the model's input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from airflow_edge_provider.agent.chunks import Table, table_of
from airflow_edge_provider.data.images.recipe import Recipe
from airflow_edge_provider.data.layout import cast
from airflow_edge_provider.data.quantized import QuantizedSpec
from airflow_edge_provider.data.samples import Geometry, Prepared
from airflow_edge_provider.data.shapes import Dimension, show
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Shapes, TensorSpec

_GREY = (114, 114, 114)  # of YOLO's letterbox
_CHANNELS = (1, 3)
_PIXEL_MASK = "pixel_mask"  # DETR's second input, which marks padding
_MAX_RESIZED_PIXELS = 2**27


@dataclass(frozen=True)
class ImageInput:
    """All that shapes the arrays of an image, and nothing else, so that builds of one model share them."""

    recipe: Recipe
    spec: TensorSpec  # without its shape
    layout: str  # chw, hwc, hw or flat
    channels: int
    size: tuple[int, int] | None  # height and width; None where each image has its own
    mask: TensorSpec | None  # without its batch axis

    @cached_property
    def tables(self) -> dict[str, Table]:
        """By input: the model's value for each byte. Empty where some byte has none, as in a narrow type."""
        every_byte = np.arange(256, dtype=np.uint8)
        try:
            values = self._values(np.repeat(every_byte[:, None], self.channels, 1))
        except InputError:
            return {}
        tables = {self.spec.name: table_of(values.T, -3 if self.layout == "chw" else -1)}
        if self.mask and self.mask.shape:
            tables[self.mask.name] = table_of(every_byte.astype(self.mask.dtype))
        return tables

    def prepare(self, image: Image.Image, name: str) -> Prepared:
        """The image's bytes, for ``tables``; without those, the model's values."""
        resized = _resized_size(image.width, image.height, self.recipe, self.size)
        if math.prod(resized) > _MAX_RESIZED_PIXELS:
            raise InputError(
                f"{name} would be resized to {resized[0]} by {resized[1]} pixels", "remove or crop it"
            )
        image, geometry = _placed(image, resized, self.recipe, self.size)
        pixels = np.asarray(image.convert("L"))[..., None] if self.channels == 1 else np.asarray(image)
        pixels = pixels[..., ::-1] if self.recipe.color == "bgr" else pixels
        values = pixels if self.tables else self._values(pixels)
        layouts = {"chw": values.transpose(2, 0, 1), "hwc": values, "hw": values[..., 0]}
        feed = {self.spec.name: layouts[self.layout] if self.layout in layouts else values.ravel()}
        if self.mask and self.mask.shape:
            sides = zip(self.mask.shape, pixels.shape, strict=False)
            shape = [side if isinstance(side, int) else own for side, own in sides]
            feed[self.mask.name] = np.ones(shape, np.uint8 if self.tables else self.mask.dtype)
        return feed, geometry

    def _values(self, pixels: np.ndarray) -> np.ndarray:
        if "int" in self.spec.dtype:  # such a model scales them itself
            return cast(pixels, self.spec, "an image")
        recipe = self.recipe
        mean, std = np.array(recipe.mean, np.float32), np.array(recipe.std, np.float32)
        values = (pixels.astype(np.float32) * np.float32(recipe.scale) - mean) / std
        if isinstance(spec := self.spec, QuantizedSpec):
            limits = np.iinfo(spec.stored_as)
            low, high = ((limit - spec.zero_point) * spec.scale for limit in (limits.min, limits.max))
            if np.abs(values - values.clip(low, high)).max() > (high - low) / 2:
                raise InputError(
                    f"preprocess gives values far outside {low:.3g} to {high:.3g}, "
                    f"the range of the quantized input {spec.name!r}",
                    "give the preprocessing of the float model that it was made from",
                )
        return cast(values, self.spec, "an image")


def image_input(
    recipe: Recipe,
    specs: Sequence[TensorSpec],
    shapes: Shapes,
) -> ImageInput:
    masks = [spec for spec in specs if spec.name == _PIXEL_MASK and len(spec.shape or ()) == 3]
    others = [spec for spec in specs if spec not in masks]
    if len(others) != 1 or len(shape := shapes.get(others[0].name) or others[0].shape or []) not in (2, 3, 4):
        taken = ", ".join(f"{spec.name} {show(spec.shape)}" for spec in specs)
        raise InputError(
            f"the model takes {taken}, which is not one image",
            "give preprocess as package.module:function, from an image to arrays by input name",
        )
    spec = others[0]
    layout, channels, sides = _layout(spec.name, shape, recipe)
    for option in ("mean", "std"):
        if len(values := getattr(recipe, option)) not in (1, channels):
            raise InputError(
                f"preprocess has {len(values)} values of {option}, but the model takes {channels}",
                "give preprocess as a mapping, such as {mean: 0.5, std: 0.5}",
            )
    return ImageInput(
        recipe,
        spec.model_copy(update={"shape": None}),
        layout,
        channels,
        _size(spec.name, sides, recipe),
        next((mask.model_copy(update={"shape": (mask.shape or [])[1:]}) for mask in masks), None),
    )


def _layout(name: str, shape: Sequence[Dimension], recipe: Recipe) -> tuple[str, int, Sequence[Dimension]]:
    """The order of an image's axes, its channels, and its height and width."""
    if len(shape) == 2:
        if (
            isinstance(shape[1], int)
            and math.prod(size := recipe.size or (math.isqrt(shape[1]),) * 2) == shape[1]
        ):
            return "flat", 1, size
        raise InputError(f"input {name!r} is {show(shape)}, which is no grey image", "give preprocess a size")
    if len(shape) == 3 and 3 not in (shape[0], shape[2]):
        return "hw", 1, shape[1:]
    first, middle, last = shape[-3:]
    places = {"nchw": first, "nhwc": last}
    found = (
        [recipe.layout]
        if recipe.layout
        else [layout for layout, size in places.items() if size in _CHANNELS or "chan" in str(size).lower()]
    )
    if len(found) != 1 or (isinstance(channels := places[found[0]], int) and channels not in _CHANNELS):
        raise InputError(
            f"input {name!r} is {show(shape)}; it is unclear which axis holds 1 or 3 colours",
            "give its sizes in shapes, or give preprocess a layout: nchw or nhwc",
        )
    count = channels if isinstance(channels, int) else 3
    return ("chw", count, (middle, last)) if found == ["nchw"] else ("hwc", count, (first, middle))


def _size(name: str, sides: Sequence[Dimension], recipe: Recipe) -> tuple[int, int] | None:
    fixed = [side if isinstance(side, int) else None for side in sides]
    if recipe.size and any(side not in (None, given) for side, given in zip(fixed, recipe.size, strict=True)):
        raise InputError(
            f"preprocess has the size {show(recipe.size)}, but input {name!r} takes {show(sides)}",
            "leave size out, or give the model's height and width",
        )
    usual = recipe.size or recipe.default_size
    if not any(fixed) and (recipe.resize == "shortest" or not usual):
        if not usual and recipe.resize != "stretch":
            raise InputError(f"input {name!r} takes images of any size", "give preprocess a size, or shapes")
        return None
    height, width = (side or given for side, given in zip(fixed, usual or (None, None), strict=True))
    if not (height and width):
        raise InputError(f"input {name!r} takes images of {show(sides)}", "give preprocess a size, or shapes")
    return height, width


def _placed(
    image: Image.Image, resized: tuple[int, int], recipe: Recipe, size: tuple[int, int] | None
) -> tuple[Image.Image, Geometry]:
    original, (width, height) = image.size, resized
    method = Image.Resampling[recipe.interpolation.upper()]
    if recipe.antialias:
        image = image.resize((width, height), method)
    else:
        steps = (image.width / width, 0, 0, 0, image.height / height, 0)
        image = image.transform((width, height), Image.Transform.AFFINE, steps, method)
    canvas = Image.new("RGB", size[::-1] if size else image.size, _GREY)
    # An odd pixel is padded, or cut, at the right and the bottom.
    left, top = int((canvas.width - width) / 2), int((canvas.height - height) / 2)
    if recipe.centre == "nearest":
        left, top = round((canvas.width - width) / 2), round((canvas.height - height) / 2)
    canvas.paste(image, (left, top))
    return canvas, Geometry(*original, *canvas.size, width / original[0], height / original[1], left, top)


def _resized_size(width: int, height: int, recipe: Recipe, size: tuple[int, int] | None) -> tuple[int, int]:
    """Rounded as transformers rounds, and a letterbox as Ultralytics does."""
    if size is None:
        if not (usual := recipe.size or recipe.default_size):
            return width, height
        short, long = sorted((width, height))
        wanted = min(min(usual), (recipe.max_size or math.inf) * short / long)
        sides = max(1, round(wanted)), long if round(wanted) == short else int(wanted * long / short)
        return sides if width < height else sides[::-1]
    if recipe.resize == "letterbox":
        ratio = min(size[0] / height, size[1] / width)
        return max(1, round(width * ratio)), max(1, round(height * ratio))
    high, wide = (int(side / recipe.crop_pct + 1e-6) for side in size)
    if recipe.resize != "crop":
        return wide, high
    return (wide, wide * height // width) if wide * height >= high * width else (high * width // height, high)
