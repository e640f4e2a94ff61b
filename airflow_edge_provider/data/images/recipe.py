"""How an image becomes a model's input: a preset, a mapping, or a Hugging Face ``preprocessor_config.json``.

Steps check their options with this, so it imports no numpy.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from airflow_edge_provider.data.axes import Hints
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.validation import validated

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
PRESETS: dict[str, dict[str, object]] = {
    "imagenet": {
        "default_size": 224,
        "resize": "crop",
        "crop_pct": 0.875,
        "interpolation": "bicubic",
        **IMAGENET,
    },
    "torchvision": {
        "default_size": 224,
        "resize": "crop",
        "crop_pct": 0.875,
        "centre": "nearest",
        **IMAGENET,
    },
    "yolo": {"default_size": 640, "resize": "letterbox", "antialias": False},
}

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_IMAGENET_KEYS = {"image_mean": IMAGENET["mean"], "image_std": IMAGENET["std"]}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_CLIP = _CROPPED | {
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "shortest": True,
}
_DETR = _IMAGENET_KEYS | {"size": 800, "max_size": 1333, "shortest": True}
# A file leaves out what its processor's class has as a default. With "shortest", a lone size is that side's.
_PROCESSORS: dict[str, Mapping[str, object]] = {
    "vit": {},
    "beit": {"resample": 3},
    "siglip": {"resample": 3},
    "deit": _CROPPED | {"resample": 3, "size": 256},
    "bit": _CLIP,
    "clip": _CLIP,
    "convnext": {"resample": 3, "size": 384, "crop_pct": 0.875, "shortest": True},
    "mobilenetv1": _CROPPED | {"size": 256, "shortest": True},
    "mobilenetv2": _CROPPED | {"size": 256, "shortest": True},
    "segformer": _IMAGENET_KEYS | {"size": 512},
    "detr": _DETR,
    "conditionaldetr": _DETR,
    "deformabledetr": _DETR,
    "rtdetr": _IMAGENET_KEYS | {"size": 640, "do_normalize": False},
}
_CONVNEXT_CROPS_BELOW = 384


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value, value]


def _fraction(value: Any) -> Any:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except ZeroDivisionError as error:
        raise ValueError("it divides by zero") from error


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


_Side = Annotated[int, Field(gt=0, le=16384)]
_Size = Annotated[tuple[_Side, _Side], BeforeValidator(_pair)]  # height and width


class Recipe(BaseModel):
    """A value is ``(pixel * scale - mean) / std``, with the mean and std in the model's order of colours."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    preset: Literal["imagenet", "torchvision", "yolo"] | None = None  # which the other keys change
    size: _Size | None = None
    default_size: _Size | None = None  # where the model and shapes leave it open
    resize: Literal["stretch", "crop", "letterbox", "shortest"] = "stretch"
    crop_pct: float = Field(1, gt=0.1, le=1)  # the share of the resized image's side that is kept
    # Where a crop cannot be centred, transformers rounds its offset down, and torchvision to an even number.
    centre: Literal["down", "nearest"] = "down"
    max_size: _Side | None = None  # of the longer side, for shortest
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = "bilinear"
    antialias: bool = True  # Pillow and torchvision smooth what they shrink; OpenCV and TensorFlow do not
    layout: Annotated[Literal["nchw", "nhwc"], BeforeValidator(_lower)] | None = None
    color: Annotated[Literal["rgb", "bgr"], BeforeValidator(_lower)] = Field(
        "rgb", validation_alias=AliasChoices("color", "colour", "color_order", "colour_order")
    )
    scale: Annotated[float, BeforeValidator(_fraction), Field(gt=0)] = 1 / 255
    mean: Annotated[list[float], BeforeValidator(_listed)] = [0.0]
    std: Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(_listed)] = [1.0]
    # For masks that count classes from 1. It does not shape the arrays, which are shared by their repr.
    reduce_labels: bool = Field(False, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, values: Mapping[str, Any]) -> Any:
        return {**PRESETS.get(str(values.get("preset")), {}), **values}

    @model_validator(mode="after")
    def _plausible(self) -> Self:
        if self.scale > 1:
            raise ValueError(f"scale multiplies each pixel; to divide, write 1/{self.scale:g}")
        if max(*self.mean, *self.std) > 2 and "scale" not in self.model_fields_set:
            raise ValueError("mean and std are for pixels from 0 to 255, so give scale: 1")
        if not self.antialias and self.interpolation not in ("nearest", "bilinear", "bicubic"):
            raise ValueError(f"{self.interpolation} cannot be used without antialias")
        return self


def recipe_for(given: str | Mapping[str, Any], hints: Hints) -> Recipe:
    """A preset or a mapping. Ultralytics' models differ in their steps, and their metadata tells which."""
    values = {"preset": given} if isinstance(given, str) else given
    own: dict[str, object] = {}
    if values.get("preset") == "yolo":
        if hints.stated_task == "classify":
            own = {"default_size": 224, "resize": "crop", "centre": "nearest", "antialias": True}
        elif "rtdetr" in (hints.stated_head or "").lower():
            own = {"resize": "stretch"}
        if hints.image_size:
            own["default_size"] = hints.image_size
    return Recipe.model_validate({**own, **values})


def departure(recipe: Recipe, size: tuple[int, int] | None) -> str | None:
    """How images of this fixed height and width differ from what the model's own processor makes."""
    if size is None:
        return None
    if recipe.resize == "shortest":
        return (
            f"images are stretched to a fixed {size[0]} by {size[1]}, but the model's preprocessing keeps "
            "their aspect ratio; that can cost accuracy, so leave height and width dynamic where you can"
        )
    if not (recipe.preset or recipe.size) and (own := recipe.default_size) and own != size:
        return f"images are made {size[0]} by {size[1]}, but the model's processor makes {own[0]} by {own[1]}"
    return None


def recipe_of(config: Mapping[str, Any], name: str) -> Recipe:
    """The steps of a ``preprocessor_config.json``, without transformers."""
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or "ViT"
    family = re.sub(r"(ImageProcessor|FeatureExtractor).*", "", str(kind)).lower()
    remedy = "give preprocess as a mapping, or as package.module:function that calls the processor"
    if family not in _PROCESSORS:
        raise InputError(f"{name} needs {kind}, whose steps are not known", remedy)
    given = {**_PROCESSORS[family], **{key: value for key, value in config.items() if value is not None}}
    try:
        fields = _sizes(given, family) | {"interpolation": _FILTERS[given.get("resample", 2)]}
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{name} resizes in a way that is not known", remedy) from error
    fields["scale"] = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1
    if given.get("do_normalize", True):
        fields |= {"mean": given.get("image_mean", 0.5), "std": given.get("image_std", 0.5)}
    if given.get("do_reduce_labels") or given.get("reduce_labels"):
        fields["reduce_labels"] = True
    return validated(Recipe, fields, f"the preprocessing of {name}", remedy)


def _sizes(config: Mapping[str, Any], family: str) -> dict[str, object]:
    size = config.get("size", 224)
    if isinstance(size, int) and config.get("shortest"):
        size = {"shortest_edge": size}
    if config.get("pad_size"):
        raise ValueError("it pads")
    if not config.get("do_resize", True):
        if config.get("do_center_crop"):
            raise ValueError("it crops without resizing")
        return {}
    shortest = size.get("shortest_edge") if isinstance(size, dict) else None
    if family == "convnext" and shortest:
        cropped = {"resize": "crop", "crop_pct": config["crop_pct"]}
        return {"default_size": shortest, **(cropped if shortest < _CONVNEXT_CROPS_BELOW else {})}
    if config.get("do_center_crop"):
        crop = _height_and_width(config.get("crop_size", 224))
        share = min(crop) / (shortest or min(_height_and_width(size)))
        return {"default_size": crop, "resize": "crop" if shortest else "stretch", "crop_pct": share}
    if shortest:
        longest = size.get("longest_edge", config.get("max_size"))
        return {"default_size": shortest, "resize": "shortest", "max_size": longest}
    return {"default_size": _height_and_width(size)}


def _height_and_width(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["height"], size["width"])
