"""A folder of images as samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import PurePath, PurePosixPath

import numpy as np
import PIL

from airflow_edge_provider.data.classes import GIVE_CLASSES, check_count, class_indexes, find_classes
from airflow_edge_provider.data.images.annotations import Annotations, Coco, read_label_folder
from airflow_edge_provider.data.images.folder import Folder, is_image, local_folder
from airflow_edge_provider.data.images.huggingface import recipe_of
from airflow_edge_provider.data.images.pixels import image_input
from airflow_edge_provider.data.images.recipe import PRESETS, Recipe
from airflow_edge_provider.data.prepared import Prepared
from airflow_edge_provider.data.samples import Description, Geometry, Sample
from airflow_edge_provider.data.sources import Contents, Group
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError, as_utf8
from airflow_edge_provider.steps.data.hub import model_config
from airflow_edge_provider.steps.data.remote import remote_folder
from airflow_edge_provider.steps.data.request import Request
from airflow_edge_provider.store.backend import is_url, local_path
from airflow_edge_provider.urls import without_secrets

_FEW = 16  # for profiling, and for the checks of export and optimize
_SIDECARS = (".txt", ".json", ".xml", ".yaml", ".md", ".cache", ".npy", ".aae", ".xmp")
_MAX_NAMED = 5


def image_folder(work: Workspace, source: str, *, preprocess: bool) -> Folder | None:
    """``None`` for anything but a folder of images. A remote one is only listed."""

    def are_arrays(files: Iterable[str]) -> bool:
        """Arrays may have previews beside them, and Ultralytics leaves arrays beside images."""
        return not preprocess and any(
            "/" not in file and file.lower().endswith((".npz", ".npy")) for file in files
        )

    folder = None
    if is_url(source):
        folder = remote_folder(work.store.with_login(source), work.store.options_for(source))
    elif (
        source
        and (path := local_path(source)).is_dir()
        and not are_arrays(file.name for file in path.glob("*"))
    ):
        folder = local_folder(path, source.rstrip("/"), work.hash)
    return folder if folder and any(map(is_image, folder.files)) and not are_arrays(folder.files) else None


def read_images(request: Request, folder: Folder) -> Contents:
    if not request.options.preprocess:
        raise InputError(
            f"{folder.name} holds images, and preprocess does not say how they become the model's input",
            "set preprocess to imagenet, yolo, a Hugging Face model id, a mapping or package.module:function",
        )
    place = request.options.label_files
    inside = _inside(place, request.source) if place else None  # masks are images too
    others = [file for file in folder.files if not (inside and file.startswith(inside))]
    files = list(filter(is_image, others))
    warnings = (
        _left_out(folder, [file for file in others if not is_image(file)]) if request.use != "inputs" else []
    )
    annotations = _annotations(request, place, files) if place and request.is_checked else None
    if annotations:
        warnings += annotations.warnings
        if unlabelled := sorted(set(files) - set(annotations.files)):
            warnings.append(
                f"left out of {folder.name}, as {annotations.name} lacks them: {_some(unlabelled)}"
            )
        files = annotations.files
    elif not files:
        raise InputError(f"{folder.name} holds no images but its masks", "give the folder of the images")
    tops = [file.partition("/")[0] if "/" in file else "" for file in files]
    labels, classes = None, request.classes if request.is_judged else None
    if request.is_checked and not place and any(tops) and request.class_counts:
        try:
            labels, classes = _folder_classes(request, folder, tops, warnings)
        except InputError as error:
            warnings += request.without_labels(error)

    chosen = request.sample(files, tops, _FEW)
    files = [files[index] for index in chosen]
    recipe = None if request.function else _recipe(request)
    versions = [[file, folder.version(file)] for file in files]
    groups, geometries, sha256 = _prepared(request, recipe, folder, files, versions)
    samples = [
        Sample(as_utf8(file), geometry=geometry, image=partial(folder.image, file))
        for file, geometry in zip(files, geometries, strict=True)
    ]
    labels = None if labels is None else labels[chosen]
    found = Description(sha256, samples, labels, classes, warnings, versions)
    if recipe and isinstance(given := request.options.preprocess, str) and given not in PRESETS:
        found = replace(found, recipe=recipe.model_dump(mode="json", exclude_unset=True))
    if annotations:
        samples, content = annotations.attach(files, samples)
        kind, categories = annotations.kind, annotations.categories
        found = replace(found, samples=samples, label_kind=kind, categories=categories, label_content=content)
    return Contents(groups, description=found)


def _place(source: str) -> PurePath:
    return PurePosixPath(without_secrets(source)) if is_url(source) else local_path(source).resolve()


def _inside(labels: str, source: str) -> str | None:
    """The start of the paths in the folder of images that belong to the labels."""
    inner, outer = _place(labels), _place(source)
    return f"{inner.relative_to(outer)}/" if inner != outer and inner.is_relative_to(outer) else None


def _some(files: list[str]) -> str:
    more = f" and {len(files) - _MAX_NAMED} more" if len(files) > _MAX_NAMED else ""
    return as_utf8(", ".join(files[:_MAX_NAMED])) + more


def _left_out(folder: Folder, files: list[str]) -> list[str]:
    unread = [file for file in files if not file.lower().endswith(_SIDECARS) or file.lower() == "labels.txt"]
    return [f"left out of {folder.name}, as not of a known image type: {_some(unread)}"] if unread else []


def _annotations(request: Request, place: str, files: list[str]) -> Annotations:
    path, name = request.work.localize(place), without_secrets(place).rstrip("/")
    if path.is_dir():
        found = read_label_folder(path, local_folder(path, name, request.work.hash), files)
    else:
        found = Coco(path, name, files)
    if found.kind == "masks" and _place(place) == _place(request.source):
        raise InputError(
            f"{name} holds the images themselves, and no YOLO .txt file for them",
            "keep masks in a folder of their own, and give that as labels",
        )
    if not found.files:
        raise InputError(
            f"{name} has labels for none of the images in {request.name}, such as {_some(files[:1])}",
            "give the labels of these images; a .txt file or a mask has its image's name",
        )
    return found


def _folder_classes(
    request: Request, folder: Folder, tops: list[str], warnings: list[str]
) -> tuple[np.ndarray, list[str]]:
    """The class of each image, and the names of the model's classes."""
    if not all(tops):
        raise InputError(
            f"{folder.name} has images both in subfolders and beside them",
            "put each image in its class's folder",
        )
    classes, counts, used = request.classes, request.class_counts, sorted(set(tops))
    stated = request.hints.class_names
    matched = {} if classes else find_classes(used, stated)
    if classes:
        check_count(classes, counts)
    elif len(matched) == len(used):
        classes = list(stated)
    elif len(folder.subfolders) in counts or len(used) in counts:
        classes = folder.subfolders if len(folder.subfolders) in counts else used
        if any(classes.index(name) != index for name, index in matched.items()):
            unknown = [name for name in used if name not in matched]
            raise InputError(
                f"the model names its classes in another order than the subfolders of {folder.name}, "
                f"and has no class for {_some(unknown)}",
                f"name the subfolders as the model does ({_some(list(stated))}), or {GIVE_CLASSES}",
            )
        if all(map(str.isdecimal, classes)) and classes != sorted(classes, key=int):
            warnings.append(
                f"the folders of {folder.name} are in the order {_some(classes)}, as torchvision and Keras "
                "sort them; give classes if the model has another"
            )
    else:
        has = " or ".join(str(count) for count in counts if count) or "an unstated number of"
        raise InputError(
            f"{folder.name} has {len(used)} subfolders and the model {has} classes; the order is unknown",
            GIVE_CLASSES,
        )
    return class_indexes(tops, classes, folder.name), list(map(as_utf8, classes))


def _recipe(request: Request) -> Recipe:
    given = request.options.preprocess
    if not isinstance(given, str) or given in PRESETS:
        return Recipe.model_validate({"preset": given} if isinstance(given, str) else given)
    name = without_secrets(given)
    if (config := model_config(request.work, given, "preprocessor_config.json")) is None:
        raise InputError(
            f"{name} has no preprocessor_config.json", "give preprocess as a mapping or a function"
        )
    return recipe_of(config, name)


def _prepared(
    request: Request, recipe: Recipe | None, folder: Folder, files: list[str], versions: list[list[str]]
) -> tuple[list[Group], list[Geometry | None], str]:
    target = recipe and image_input(recipe, request.specs, request.shapes, request.hints.quantization)

    def samples() -> Iterator[Prepared]:
        for file, image in zip(files, folder.images(files), strict=True):
            name, size = f"{folder.name}/{as_utf8(file)}", image.size
            if target:
                yield target.prepare(image, name)
            else:
                feed = request.call(image, name)
                yield feed, _stretched(size, next(iter(feed.values())).shape)

    how = [repr(target)] if target else request.function_key()
    return request.prepared(samples(), len(files), [versions, PIL.__version__, *how])


def _stretched(size: tuple[int, int], shape: tuple[int, ...]) -> Geometry:
    """A function is taken to show the model the whole image."""
    sides = shape[:2] if len(shape) == 3 and shape[2] <= 4 < shape[0] else shape[-2:]
    height, width = sides if len(sides) == 2 else size[::-1]
    return Geometry(*size, width, height, width / size[0], height / size[1])
