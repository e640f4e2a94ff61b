"""COCO files, YOLO's text files and masks."""

import json
from functools import partial

import numpy as np
import pytest
from PIL import Image

from airflow_edge_provider.errors import InputError

COCO = {
    "images": [
        {"id": 7, "file_name": "C:\\data\\photos\\Café.jpg", "width": 40, "height": 20},
        {"id": 3, "file_name": "empty.jpg"},
        {"id": 4, "file_name": "elsewhere.jpg"},
    ],
    "annotations": [
        {"image_id": 7, "category_id": 5, "bbox": [10, 5, 20, 10], "area": 150, "segmentation": []},
        {"image_id": 7, "category_id": 1, "bbox": [0, 0, 4, 2], "iscrowd": 1},
    ],
    "categories": [{"id": 5, "name": "bus"}, {"id": 1, "name": "person"}],
}


@pytest.fixture
def labelled(load, pictures):
    folder = pictures("Café.jpg", "empty.jpg", size=(40, 20))
    return partial(load, folder, None, {"out": [1, 6, 100]}, preprocess="yolo")


@pytest.fixture
def coco(labelled, tmp_path):
    def read(content=COCO, encoding="utf-8", **options):
        (tmp_path / "val.json").write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
        return labelled(labels=tmp_path / "val.json", **options)

    return read


@pytest.fixture
def yolo(labelled, tmp_path):
    def read(text, encoding="utf-8", name="Café.txt"):
        (tmp_path / "labels").mkdir(exist_ok=True)
        (tmp_path / "labels" / name).write_bytes(text.encode(encoding))
        return labelled(labels=tmp_path / "labels")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_coco_boxes_are_in_the_originals_pixels(coco, encoding):
    data = coco(encoding=encoding)
    boxes, empty = (sample.boxes for sample in data.samples)
    assert (data.label_kind, data.labels, len(empty.xyxy)) == ("boxes", None, 0)
    assert boxes.xyxy.tolist() == [[10, 5, 30, 15], [0, 0, 4, 2]]
    assert [boxes.category_ids.tolist(), boxes.crowd.tolist(), boxes.area.tolist()] == [
        [5, 1],
        [0, 1],
        [150, 8],
    ]


def test_a_models_classes_meet_gapped_ids_by_count_or_by_name(coco):
    assert coco().category_ids(2) == [1, 5]
    assert coco().category_ids(7) == [-1, 1, -1, -1, -1, 5, -1]
    assert coco(classes=["bus", "owl", "person"]).category_ids(3) == [5, -1, 1]
    for count in (3, None):
        with pytest.raises(InputError, match="give classes"):
            coco().category_ids(count)
    assert coco(classes=["person", "coach"]).category_ids(2) == [1, 5]


def test_the_hash_follows_the_boxes(coco):
    assert coco().sha256 != coco(COCO | {"annotations": COCO["annotations"][:1]}).sha256


def test_an_image_that_the_file_lacks_is_left_out_with_a_warning(coco, pictures):
    pictures("new.jpg")
    data = coco()
    assert len(data) == 2
    assert data.warnings[0].endswith("lacks them: new.jpg")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"categories": COCO["categories"][:1]}, "annotation 1 of .* category 1"),
        ({"images": [COCO["images"][0] | {"width": 20, "height": 40}]}, "40 by 20 pixels, but .* 20 by 40"),
        ({"images": [{"id": 7, "file_name": "other.jpg"}]}, "labels for none of the images"),
        ({"images": COCO["images"] * 2}, "twice"),
        ({"annotations": [{"image_id": 7, "category_id": 1}]}, "not a COCO file: annotations.0.bbox"),
    ],
)
def test_a_coco_file_that_does_not_fit_is_refused(coco, change, message):
    with pytest.raises(InputError, match=message):
        coco(COCO | change)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("2 0.5 0.5 0.5 0.5", "utf-8"),
        ("2\t0.5\t0.5\t0.5\t0.5\r\n\r\n", "utf-16"),
        ("2 0,5 0,5 0,5 0,5", "utf-8-sig"),
        ("2,0.5,0.5,0.5,5E-1\n,,,,\n", "utf-8"),
        ("2 .25 .25 .75 .25 .5 .75\n", "utf-8"),  # an outline
    ],
)
def test_yolo_boxes_are_shares_of_the_image(yolo, text, encoding):
    boxes, empty = (sample.boxes for sample in yolo(text, encoding).samples)
    assert (boxes.xyxy.tolist(), boxes.category_ids.tolist(), len(empty.xyxy)) == ([[10, 5, 30, 15]], [2], 0)


@pytest.mark.parametrize(
    "line", ["2 20 10 20 10", "bus .5 .5 .5 .5", "2 .5 .5 .5", "2 .5 .5 .5 .5 .9", "2 nan 0 0 0"]
)
def test_a_yolo_line_that_is_no_box_is_named(yolo, line):
    with pytest.raises(InputError, match=r"line 2 of .*Café\.txt"):
        yolo(f"0 .5 .5 .1 .1\n{line}")


def test_yolo_files_of_other_images_are_refused(yolo):
    with pytest.raises(InputError, match="labels for none of the images"):
        yolo("0 .5 .5 .1 .1", name="other.txt")


class TestMasks:
    VALUES = np.tile(np.array([0, 1, 2, 255], np.uint8), (20, 10))

    @pytest.fixture
    def masks(self, labelled, tmp_path):
        def read(image):
            folder = tmp_path / "photos" / "masks"  # among the images, which they must not join
            folder.mkdir(exist_ok=True)
            for name in ("Café", "empty"):
                image.save(folder / f"{name}.png")
            return labelled(labels=folder)

        return read

    @pytest.mark.parametrize("mode", ["L", "P", "RGB", "LA"])
    def test_a_pixel_is_its_class(self, masks, mode):
        data = masks(Image.fromarray(self.VALUES).convert(mode))
        assert (len(data), data.label_kind) == (2, "masks")
        assert np.array_equal(data.samples[1].mask(), self.VALUES)

    def test_black_and_white_are_two_classes(self, masks):
        white = self.VALUES == 1
        assert np.array_equal(masks(Image.fromarray(white.astype(np.uint8) * 255)).samples[0].mask(), white)

    def test_the_hash_follows_them(self, masks):
        assert masks(Image.fromarray(self.VALUES)).sha256 != masks(Image.fromarray(self.VALUES // 2)).sha256

    def test_colours_and_other_sizes_are_refused(self, masks):
        with pytest.raises(InputError, match="not class numbers"):
            masks(Image.new("RGB", (40, 20), (128, 0, 0)))
        with pytest.raises(InputError, match="is for 8 by 8"):
            masks(Image.new("L", (8, 8)))
