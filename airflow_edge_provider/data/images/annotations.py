"""The label files of images: a COCO file, YOLO's text files, or masks."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import ImageOps
from pydantic import BaseModel, FiniteFloat, ValidationError

from airflow_edge_provider.data.files import read_text
from airflow_edge_provider.data.folders import Folder
from airflow_edge_provider.data.images.folder import is_image, open_image
from airflow_edge_provider.data.images.outlines import Wanted, coco_shape, yolo_object
from airflow_edge_provider.data.labels import first_few
from airflow_edge_provider.data.samples import Boxes, Geometry, LabelKind, Sample
from airflow_edge_provider.errors import InputError

_YOLO_LINE = (
    "write each object as: class, centre x, centre y, width, height, as shares of the image from 0 to 1; "
    "keypoints follow the box, and an outline or four corners replace it"
)
_CITYSCAPES_MASKS = ("_gtFine_labelTrainIds", "_gtCoarse_labelTrainIds")
_CITYSCAPES_ID_MASKS = ("_gtFine_labelIds", "_gtCoarse_labelIds")
_MASK_ENDINGS = ("", "_mask", "_label", "_seg", *_CITYSCAPES_MASKS, *_CITYSCAPES_ID_MASKS)
# The label id of each of the 19 classes that Cityscapes' models learn. Its benchmark ignores the others.
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_CITYSCAPES_IMAGE = "_leftImg8bit"
_NOT_OF_AN_IMAGE = ("classes", "labels", "train", "val", "test")  # lists that tools put among YOLO's files
_IGNORED = 255


@dataclass
class Annotations:
    """The labels of a folder's images. ``files`` are those that have labels."""

    kind: LabelKind
    files: list[str]
    name: str
    categories: dict[int, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unused_zero: bool = False  # whether category 0 is listed, and has no box
    wanted: Wanted = field(default_factory=Wanted)

    def attach(self, files: Sequence[str], samples: Sequence[Sample]) -> tuple[list[Sample], list[object]]:
        """The samples with their labels, and what to hash of these."""
        raise NotImplementedError

    def note_absent(self, absent: Sequence[str], found: int) -> None:
        """``absent`` are labelled, but not in the folder of images."""
        if absent:
            self.warnings.append(
                f"the folder has only {found:,} of the {found + len(absent):,} images that {self.name} "
                f"labels, so the score is not that of the whole set; it lacks {first_few(absent)}"
            )


def _key(file: str) -> str:
    """Windows ignores case and writes backslashes, and macOS writes accents apart from their letters."""
    return unicodedata.normalize("NFC", file.replace("\\", "/")).casefold()


def _stem(file: str) -> str:
    return str(PurePosixPath(file).with_suffix(""))


def _pair(images: dict[str, str], labelled: Iterable[str], name: str) -> dict[str, str]:
    """For each image, by the path to look for, the labelled path that ends as it does."""
    paths = {_key(path): path for path in labelled}
    pairs = {file: paths[_key(wanted)] for file, wanted in images.items() if _key(wanted) in paths}
    by_name, taken = defaultdict(list), set(pairs.values())
    for key, path in paths.items():
        if path not in taken:
            by_name[key.rpartition("/")[2]].append(key)
    for file in images.keys() - pairs.keys():
        key = _key(images[file])
        alike = by_name.get(key.rpartition("/")[2], [])
        nested = [other for other in alike if other.endswith(f"/{key}") or key.endswith(f"/{other}")]
        if len(nested) > 1:
            raise InputError(
                f"{name} has both {paths[nested[0]]} and {paths[nested[1]]} for {file}",
                "give the labels of these images alone",
            )
        if nested:
            pairs[file] = paths[nested[0]]
    pairs = {file: pairs[file] for file in images if file in pairs}
    owners: dict[str, str] = {}
    for file, path in pairs.items():
        if owners.setdefault(path, file) != file:
            raise InputError(
                f"{path} in {name} could belong to {owners[path]} or to {file}",
                "give each image a name of its own, or name labels by the image's whole path",
            )
    return pairs


def _unpaired(wanted: dict[str, str], pairs: dict[str, str], labelled: Iterable[str]) -> list[str]:
    """The labelled paths without an image. Those of another split, as in train/ beside val/, do not count."""
    roots = tuple({path[: max(0, len(path) - len(wanted[file]))] for file, path in pairs.items()})
    taken = set(pairs.values())
    return [path for path in labelled if path not in taken and path.startswith(roots)]


def _boxes(rows: Sequence[Sequence[float]], shapes: Sequence[Any]) -> Boxes:
    """From rows of left, top, width, height, category, crowd and area."""
    table = np.array(rows, np.float64).reshape(-1, 7)
    xyxy = np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]])
    return Boxes(xyxy, table[:, 4].astype(np.int64), table[:, 5].astype(bool), table[:, 6], shapes)


def _with_boxes(
    samples: Sequence[Sample], rows: Sequence[Sequence[Sequence[float]]], shapes: Sequence[Sequence[Any]]
) -> list[Sample]:
    objects = zip(samples, rows, shapes, strict=True)
    return [replace(sample, boxes=_boxes(own, own_shapes)) for sample, own, own_shapes in objects]


def _to_hash(shapes: Sequence[Sequence[Any]]) -> list[object]:
    """Nothing for plain boxes."""
    found = [each.tolist() if isinstance(each, np.ndarray) else each for own in shapes for each in own]
    return [found] if any(found) else []


def _check_size(sample: Sample, size: tuple[int, int], what: str) -> None:
    assert sample.geometry
    if size != (own := (sample.geometry.width, sample.geometry.height)):
        raise InputError(
            f"{sample.name} is {own[0]} by {own[1]} pixels, but {what} is for {size[0]} by {size[1]}",
            "label the image at its own size, upright as its EXIF rotation shows it",
        )


class _CocoImage(BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _CocoObject(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool | None = False
    area: FiniteFloat | None = None
    segmentation: Any = None  # these two are checked only where the model needs them
    keypoints: Any = None


class _CocoCategory(BaseModel):
    id: int
    name: str | int = ""


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    annotations: list[_CocoObject]
    categories: list[_CocoCategory]


class Coco(Annotations):
    def __init__(self, path: Path, name: str, images: Sequence[str]) -> None:
        try:
            coco = _CocoFile.model_validate_json(read_text(path, name))
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{name} is not a COCO file: {'.'.join(map(str, first['loc']))} {first['msg']}",
                "give JSON with images, annotations and categories; a folder of YOLO .txt files; or of masks",
            ) from error
        categories = {category.id: str(category.name or category.id) for category in coco.categories}
        by_name = {image.file_name: image for image in coco.images}
        self._rows: dict[str, list[list[float]]] = {str(image.id): [] for image in coco.images}
        self._objects: dict[str, list[_CocoObject]] = defaultdict(list)
        if min(len(by_name), len(self._rows)) < len(coco.images) or len(categories) < len(coco.categories):
            raise InputError(f"{name} lists an image or a category twice", "give each its own id and name")
        for number, found in enumerate(coco.annotations):
            if str(found.image_id) not in self._rows or found.category_id not in categories:
                raise InputError(
                    f"annotation {number} of {name} has image {found.image_id} and category "
                    f"{found.category_id}, and the file does not list both",
                    "add what is missing, or remove the annotation",
                )
            self._objects[str(found.image_id)].append(found)
            area = found.area or found.bbox[2] * found.bbox[3]
            self._rows[str(found.image_id)].append(
                [*found.bbox, found.category_id, bool(found.iscrowd), area]
            )
        pairs = _pair({file: file for file in images}, by_name, name)
        self._images = {file: by_name[path] for file, path in pairs.items()}
        super().__init__("boxes", list(pairs), name, categories)
        self.unused_zero = 0 in categories and all(found.category_id for found in coco.annotations)
        self.note_absent(sorted(by_name.keys() - pairs.values()), len(pairs))

    def attach(self, files: Sequence[str], samples: Sequence[Sample]) -> tuple[list[Sample], list[object]]:
        images = [self._images[file] for file in files]
        for sample, image in zip(samples, images, strict=True):
            if image.width and image.height:
                _check_size(sample, (image.width, image.height), f"its entry in {self.name}")
        rows = [self._rows[str(image.id)] for image in images]
        shapes = list(map(self._shapes, images))
        return _with_boxes(samples, rows, shapes), [rows, sorted(self.categories.items()), *_to_hash(shapes)]

    def _shapes(self, image: _CocoImage) -> list[Any]:
        try:
            return [
                coco_shape(o.segmentation, o.keypoints, self.wanted) for o in self._objects[str(image.id)]
            ]
        except ValueError as error:
            raise InputError(
                f"{self.name} has malformed keypoints or a malformed segmentation for {image.file_name}",
                "give keypoints as x, y and visibility, and a segmentation as polygons or run lengths",
            ) from error


class Yolo(Annotations):
    """An image without a file has no objects, as in Ultralytics."""

    def __init__(self, root: Path, name: str, images: Sequence[str], paths: dict[str, str]) -> None:
        super().__init__("boxes", list(images), name)
        self._root, self._paths = root, paths
        if 2 * len(paths) < len(images):
            missing = len(images) - len(paths)
            self.warnings.append(
                f"{name} has no file for {missing} images, so they count as holding no object"
            )

    def attach(self, files: Sequence[str], samples: Sequence[Sample]) -> tuple[list[Sample], list[object]]:
        objects = [
            self._read(self._paths[file], sample.geometry) if file in self._paths and sample.geometry else []
            for file, sample in zip(files, samples, strict=True)
        ]
        rows, shapes = ([[each[part] for each in own] for own in objects] for part in (0, 1))
        names = [sorted(self.categories.items())] if self.categories else []
        return _with_boxes(samples, rows, shapes), [rows, *names, *_to_hash(shapes)]

    def _read(self, file: str, geometry: Geometry) -> list[tuple[Any, Any]]:
        """Each object's row and shape."""
        rows, name = [], f"{self.name}/{file}"
        for number, line in enumerate(read_text(self._root / file, name).split("\n"), 1):
            has_decimal_commas = "." not in line and re.search(r"\d[\s;]+\d", line)
            cells = re.findall(r"[^\s,;]+", line.replace(",", ".") if has_decimal_commas else line)
            if not cells or cells[0].startswith("#"):
                continue
            try:
                category, *values = map(float, cells)
                box, area, shape = yolo_object(values, geometry, self.wanted)
                if category < 0 or not category.is_integer():
                    raise ValueError(line)
            except ValueError:
                raise InputError(f"line {number} of {name} is {line.strip()[:80]!r}", _YOLO_LINE) from None
            if self.categories and category not in self.categories:
                raise InputError(
                    f"line {number} of {name} has the class {category:g}, "
                    f"but only {len(self.categories)} classes have names",
                    "give the data.yaml of these labels; classes count from 0",
                )
            rows.append(([*box, category, 0, area], shape))
        return rows


class Masks(Annotations):
    def __init__(self, root: Path, folder: Folder, paths: dict[str, str]) -> None:
        super().__init__("masks", list(paths), folder.name)
        self._root, self._folder, self._paths = root, folder, paths
        self._black_and_white = False
        self.reduce_labels = False  # as in ADE20K: classes count from 1, and 0 is unlabelled
        self.class_ids: Sequence[int] = ()  # the value that stands for each class, where it is another

    def attach(self, files: Sequence[str], samples: Sequence[Sample]) -> tuple[list[Sample], list[object]]:
        paths, two_values = [self._paths[file] for file in files], True
        for path, sample in zip(paths, samples, strict=True):
            mask = self._stored(path)
            _check_size(sample, (mask.shape[1], mask.shape[0]), f"the mask {self.name}/{path}")
            two_values = two_values and bool(((mask == 0) | (mask == 255)).all())
        # Read as "ignore", 255 would leave nothing but background to score.
        self._black_and_white = two_values
        masked = [
            replace(sample, mask=partial(self._read, path))
            for sample, path in zip(samples, paths, strict=True)
        ]
        versions: list[object] = list(map(self._folder.version, paths))
        return masked, [*versions, "reduced"] if self.reduce_labels else versions

    def _read(self, path: str) -> np.ndarray:
        mask = self._stored(path)
        if self.class_ids:
            classes = np.full(max(self.class_ids) + 2, _IGNORED, np.int32)
            classes[list(self.class_ids)] = range(len(self.class_ids))
            return classes.take(mask, mode="clip")
        if self._black_and_white:
            return mask // 255
        return np.where((mask == 0) | (mask == _IGNORED), _IGNORED, mask - 1) if self.reduce_labels else mask

    def _stored(self, path: str) -> np.ndarray:
        name = f"{self.name}/{path}"
        with open_image(self._root / path, name) as image:
            lossy, values = image.format == "JPEG", np.asarray(ImageOps.exif_transpose(image))
        colours = values.reshape(*values.shape[:2], -1)[..., : 3 if values.shape[2:] > (2,) else 1]
        if lossy or values.dtype.kind == "f" or (colours != colours[..., :1]).any():
            raise InputError(
                f"the mask {name} is {'a JPEG' if lossy else 'a picture'}, not class numbers",
                "save masks as grey or palette PNG, with each pixel its class and 255 for none",
            )
        return colours[..., 0].astype(np.int32)


def read_label_folder(root: Path, folder: Folder, images: Sequence[str]) -> Annotations:
    texts = {_stem(file): file for file in folder.files if file.lower().endswith(".txt")}
    stems = {file: _stem(file) for file in images}
    if not (pairs := _pair(stems, texts, folder.name)):
        return _masks(root, folder, stems)
    found = Yolo(root, folder.name, images, {file: texts[stem] for file, stem in pairs.items()})
    of_images = (stem for stem in texts if stem.rpartition("/")[2].lower() not in _NOT_OF_AN_IMAGE)
    found.note_absent(_unpaired(stems, pairs, of_images), len(images))
    return found


def _masks(root: Path, folder: Folder, stems: dict[str, str]) -> Masks:
    masks = {_stem(file): file for file in folder.files if is_image(file)}
    for ending in _MASK_ENDINGS:
        wanted = {
            file: stem.removesuffix(_CITYSCAPES_IMAGE) + ending if ending else stem
            for file, stem in stems.items()
        }
        if pairs := _pair(wanted, masks, folder.name):
            break
    found = Masks(root, folder, {file: masks[stem] for file, stem in pairs.items()})
    if pairs and ending in _CITYSCAPES_ID_MASKS:
        found.class_ids = _CITYSCAPES_IDS
        found.warnings.append(f"the labelIds in {folder.name} were read as Cityscapes' 19 training classes")
    found.note_absent(_unpaired(wanted, pairs, (stem for stem in masks if stem.endswith(ending))), len(pairs))
    return found
