"""Images from a folder."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import PurePath, PurePosixPath

import PIL
from PIL.Image import Image

from airflow_edge_provider.data.audio.recipe import is_for_audio
from airflow_edge_provider.data.dataset import Dataset
from airflow_edge_provider.data.folders import Folder, local_folder
from airflow_edge_provider.data.hub import model_config
from airflow_edge_provider.data.images.annotations import Annotations, Coco, Masks, read_label_folder
from airflow_edge_provider.data.images.folder import ImageFile, is_heic, is_image, load_images
from airflow_edge_provider.data.images.pixels import image_input
from airflow_edge_provider.data.images.recipe import PRESETS, Recipe, departure, recipe_for, recipe_of
from airflow_edge_provider.data.labels import first_few
from airflow_edge_provider.data.readers.folders import (
    INPUT_SAMPLES,
    list_folder,
    subfolder_labels,
    subfolders_of,
)
from airflow_edge_provider.data.readers.prepared import (
    as_listing,
    call_function,
    function_key,
    labelled,
    prepared_dataset,
    user_function,
)
from airflow_edge_provider.data.readers.request import Request
from airflow_edge_provider.data.samples import Geometry, Prepared, Sample
from airflow_edge_provider.data.ultralytics import is_data_yaml, labels_of, read_names
from airflow_edge_provider.errors import InputError, as_utf8
from airflow_edge_provider.urls import is_url, local_path, without_secrets

_SIDECARS = (".txt", ".json", ".xml", ".yaml", ".md", ".cache", ".npy", ".aae", ".xmp")
_CONVERT_HEIC = "convert them to JPEG, as with heif-convert or sips"


def holds_images(folder: Folder) -> bool:
    if any(map(is_image, folder.files)):
        return True
    if any(map(is_heic, folder.files)):
        raise InputError(f"{folder.name} holds HEIC photos, which cannot be read", _CONVERT_HEIC)
    return False


def read_images(request: Request) -> Dataset:
    folder = list_folder(request)
    assert folder
    if not request.options.preprocess and (own := request.hints.tokenizer):  # its Hugging Face model
        request = replace(request, options=request.options.model_copy(update={"preprocess": own}))
    if not request.options.preprocess:
        raise InputError(
            f"{folder.name} holds images, and preprocess does not say how they become the model's input",
            "set preprocess to imagenet, torchvision, yolo, a Hugging Face model id, a mapping or "
            "package.module:function",
        )
    warnings: list[str] = []
    files, annotations = _choose_files(request, folder, warnings)
    subfolders = subfolders_of(files)
    labels, classes = subfolder_labels(request, folder, subfolders, warnings)
    chosen = request.sample(files, subfolders, INPUT_SAMPLES)
    files = [files[index] for index in chosen]
    versions = as_listing([file, folder.version(file)] for file in files)
    recipe = None if user_function(request) else _recipe(request)
    data = _prepared(request, recipe, folder, files, versions)
    data = data.changed(classes=classes or data.classes, warnings=[*warnings, *data.warnings])
    if not annotations:
        return labelled(data, None if labels is None else labels[chosen], versions)
    if recipe and isinstance(annotations, Masks):
        annotations.reduce_labels = recipe.reduce_labels
    annotations.wanted = request.wanted_shapes
    samples, label_files = annotations.attach(files, data.samples or [])
    data = labelled(data, None, versions, label_files)
    return data.changed(
        samples=samples,
        label_kind=annotations.kind,
        categories=annotations.categories,
        unused_zero=annotations.unused_zero,
    )


def _choose_files(
    request: Request, folder: Folder, warnings: list[str]
) -> tuple[list[str], Annotations | None]:
    """The images, and their label files. With those, only the images that they list."""
    place = request.options.label_files
    inside = _inside(place, request.source) if place else None  # masks are images too
    others = [file for file in folder.files if not (inside and file.startswith(inside))]
    files = list(filter(is_image, others))
    if request.use != "inputs":
        warnings += _left_out(folder, [file for file in others if not is_image(file)])
    if not (place and request.needs_labels):
        if not files:
            raise InputError(f"{folder.name} holds no images but its masks", "give the folder of the images")
        return files, None
    annotations = _annotations(request, place, files)
    warnings += annotations.warnings
    if unlabelled := sorted(set(files) - set(annotations.files)):
        warnings.append(
            f"left out of {folder.name}, as {annotations.name} lacks them: {first_few(unlabelled)}"
        )
    return annotations.files, annotations


def _place(source: str) -> PurePath:
    return PurePosixPath(without_secrets(source)) if is_url(source) else local_path(source).resolve()


def _inside(labels: str, source: str) -> str | None:
    """The start of the paths in the folder of images that belong to the labels."""
    inner, outer = _place(labels), _place(source)
    return f"{inner.relative_to(outer)}/" if inner != outer and inner.is_relative_to(outer) else None


def _left_out(folder: Folder, files: list[str]) -> list[str]:
    unread = [file for file in files if not file.lower().endswith(_SIDECARS) or file.lower() == "labels.txt"]
    by_reason = {
        f"as HEIC photos cannot be read ({_CONVERT_HEIC})": list(filter(is_heic, unread)),
        "as not of a known image type": [file for file in unread if not is_heic(file)],
    }
    return [f"left out of {folder.name}, {why}: {first_few(some)}" for why, some in by_reason.items() if some]


def _annotations(request: Request, place: str, files: list[str]) -> Annotations:
    path, name = request.work.localize(place), without_secrets(place).rstrip("/")
    if is_data_yaml(place):
        return _named_annotations(request, read_names(path, name), name, files)
    if path.is_dir():
        found = read_label_folder(path, local_folder(path, name), files)
    else:
        found = Coco(path, name, files)
    if found.kind == "masks" and _place(place) == _place(request.source):
        raise InputError(
            f"{name} holds the images themselves, and no YOLO .txt file for them",
            "keep masks in a folder of their own, and give that as labels",
        )
    if not found.files:
        raise InputError(
            f"{name} has labels for none of the images in {request.name}, such as {first_few(files[:1])}",
            "give the labels of these images; a .txt file or a mask has its image's name",
        )
    return found


def _named_annotations(request: Request, names: list[str], name: str, files: list[str]) -> Annotations:
    """The labels that a data.yaml stands for."""
    place = labels_of(request.source)
    try:
        found = _annotations(request, place, files)
    except InputError as error:
        raise InputError(
            f"with {name}, the labels of {request.name} are looked for in {without_secrets(place)}: "
            f"{error.cause}",
            "give one split's images, such as images/val; or the labels' folder as labels, and it as classes",
        ) from error
    found.categories = dict(enumerate(names))
    return found


def _recipe(request: Request) -> Recipe:
    given = request.options.preprocess
    if isinstance(given, dict) and is_for_audio(given):
        raise InputError(
            f"preprocess is for audio, and {request.name} holds images", "give a folder of audio clips"
        )
    if not isinstance(given, str) or given in PRESETS:
        return recipe_for(given or {}, request.hints)
    name = without_secrets(given)
    if (config := model_config(request.work, given, "preprocessor_config.json")) is None:
        raise InputError(
            f"{name} has no preprocessor_config.json", "give preprocess as a mapping or a function"
        )
    return recipe_of(config, name)


def _prepared(
    request: Request, recipe: Recipe | None, folder: Folder, files: list[str], versions: bytes
) -> Dataset:
    prepare: Callable[[Image, str], Prepared]
    warning, tables = None, {}
    if function := user_function(request):
        prepare, how = partial(_by_function, request, function), function_key(request, function)
    else:
        assert recipe
        target = image_input(recipe, request.required, request.shapes)
        prepare, how, warning = target.prepare, [repr(target)], departure(recipe, target.size)
        tables = target.tables
    samples = [
        Sample(file if file.isascii() else as_utf8(file), image=ImageFile(folder, file)) for file in files
    ]
    arrays = map(prepare, load_images(folder, files), map(folder.name_of, files))
    key = [hashlib.sha256(versions).hexdigest(), PIL.__version__, *how]
    data = prepared_dataset(request, samples, arrays, key, tables, series=[folder.name, *how[:1]])
    data = data.changed(warnings=[warning] if warning else [])
    if recipe and isinstance(given := request.options.preprocess, str) and given not in PRESETS:
        return data.changed(recipe=recipe.model_dump(mode="json", exclude_unset=True))
    return data


def _by_function(request: Request, function: Callable[[Image], object], image: Image, name: str) -> Prepared:
    """A function is taken to show the model the whole image."""
    size = image.size  # first, since the function may resize it in place
    feed = call_function(request, function, image, name)
    shape = next(iter(feed.values())).shape
    sides = shape[:2] if len(shape) == 3 and shape[2] <= 4 < shape[0] else shape[-2:]
    height, width = sides if len(sides) == 2 else size[::-1]
    return feed, Geometry(*size, width, height, width / size[0], height / size[1])
