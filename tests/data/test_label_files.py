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
    assert data.warnings[-1].endswith("lacks them: new.jpg")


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


def test_labelled_images_that_the_folder_lacks_are_counted(coco, yolo, labelled, tmp_path):
    assert "only 2 of the 3 images" in coco().warnings[0]
    yolo("0 .5 .5 .1 .1")
    assert yolo("cat", name="classes.txt").warnings == []
    assert yolo("", name="gone.txt").warnings[0].endswith("it lacks gone")
    for file in ("val/Café.txt", "train/other.txt"):
        (tmp_path / "splits" / file).parent.mkdir(parents=True)
        (tmp_path / "splits" / file).touch()
    assert labelled(labels=tmp_path / "splits").warnings == []


def test_roboflows_unused_category_is_skipped_for_a_model_without_it(coco):
    data = coco(COCO | {"categories": [{"id": 0, "name": "things"}, *COCO["categories"]]})
    assert (data.category_ids(2), data.category_ids(3)) == ([1, 5], [0, 1, 5])


class TestDataYaml:
    @pytest.fixture
    def read(self, load, pictures, tmp_path):
        def read(text, option="labels", images="set/images/val", labels="set/labels/val"):
            folder = pictures("a.jpg", size=(40, 20), folder=images)
            (tmp_path / labels).mkdir(parents=True, exist_ok=True)
            (tmp_path / labels / "a.txt").write_text("1 .5 .5 .5 .5")
            (tmp_path / "data.yaml").write_text(text)
            options = {option: tmp_path / "data.yaml"}
            return load(folder, None, {"out": [1, 6, 100]}, preprocess="yolo", **options)

        return read

    @pytest.mark.parametrize("text", ["nc: 2\nnames: [no, 010]", "val: x\nnames:\n  1: 010\n  0: 'no' # a"])
    def test_it_names_the_classes(self, read, text):
        assert read(text, "classes").classes == ["no", "010"]

    @pytest.mark.parametrize(
        ("images", "labels"),
        [("images/x/images/val", "images/x/labels/val"), ("valid/images", "valid/labels"), ("flat", "flat")],
    )
    def test_it_stands_for_the_labels_that_match_the_images(self, read, images, labels):
        data = read("names: [cat, dog]", images=images, labels=labels)
        assert data.samples[0].boxes.xyxy.tolist() == [[10, 5, 30, 15]]
        assert data.category_ids(2, ["dog", "cat"]) == [1, 0]

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("names: {1: cat, 2: dog}", "does not name every class"),
            ("- cat", "does not name every class"),
            ("names: [cat, dog", "not valid YAML"),
            ("nc: 3\nnames: [cat, dog]", "another number as nc"),
            ("names: [cat]", "line 1 of .* has the class 1"),
        ],
    )
    def test_a_file_that_does_not_fit_is_refused(self, read, text, message):
        with pytest.raises(InputError, match=message):
            read(text)

    def test_labels_that_lie_elsewhere_are_refused(self, read):
        with pytest.raises(InputError, match=r"looked for in .*set/labels/val"):
            read("names: [cat, dog]", labels="set/labels/train")


def test_cityscapes_masks_meet_their_images(load, pictures, tmp_path):
    folder, masks = pictures("ulm/ulm_1_leftImg8bit.png"), tmp_path / "gtFine" / "ulm"
    masks.mkdir(parents=True)
    ids = np.uint8([0, 7, 9, 23, 26, 29, 33, 255])  # unlabelled, road, parking, sky, car, caravan, bicycle
    Image.fromarray(np.tile(ids, (8, 1))).save(masks / "ulm_1_gtFine_labelIds.png")
    data = load(folder, preprocess="imagenet", labels=masks.parent)
    assert data.samples[0].mask()[0].tolist() == [255, 0, 255, 10, 13, 255, 18, 255]
    assert "19 training classes" in data.warnings[0]
    Image.new("L", (8, 8), 13).save(masks / "ulm_1_gtFine_labelTrainIds.png")
    data = load(folder, preprocess="imagenet", labels=masks.parent)
    assert (data.samples[0].mask().max(), data.warnings) == (13, [])


@pytest.mark.parametrize("prefix", ["", "class_"])
def test_numbered_folders_say_in_which_order_they_were_read(load, pictures, prefix):
    folder = pictures(*(f"{prefix}{number}/a.png" for number in (1, 2, 10)))
    data = load(folder, preprocess="imagenet")
    assert data.classes == [f"{prefix}{number}" for number in (1, 10, 2)]
    assert "give classes if the model has another" in data.warnings[0]


class TestMasks:
    VALUES = np.tile(np.array([0, 1, 2, 255], np.uint8), (20, 10))

    @pytest.fixture
    def masks(self, labelled, tmp_path):
        def read(image, **options):
            folder = tmp_path / "photos" / "masks"  # among the images, which they must not join
            folder.mkdir(exist_ok=True)
            for name in ("Café", "empty"):
                image.save(folder / f"{name}.png")
            return labelled(labels=folder, **options)

        return read

    @pytest.mark.parametrize("mode", ["L", "P", "RGB", "LA"])
    def test_a_pixel_is_its_class(self, masks, mode):
        data = masks(Image.fromarray(self.VALUES).convert(mode))
        assert (len(data), data.label_kind) == (2, "masks")
        assert np.array_equal(data.samples[1].mask(), self.VALUES)

    @pytest.mark.parametrize("key", ["do_reduce_labels", "reduce_labels"])
    def test_a_processor_that_reduces_labels_shifts_them(self, masks, tmp_path, key):
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({key: True}))
        data = masks(Image.fromarray(self.VALUES), preprocess=tmp_path)
        assert data.samples[0].mask()[0, :4].tolist() == [255, 0, 1, 255]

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


@pytest.mark.parametrize(
    ("task", "rest", "box", "shape"),
    [
        ("pose", "0.25 0.5 0.75 1", [10, 5, 30, 15], [[10, 10, 1], [30, 20, 1]]),
        ("pose", "0.25 0.5 2 0 0 0", [10, 5, 30, 15], [[10, 10, 2], [0, 0, 0]]),
        ("detect", "0.25 0.5 2 0 0 0", [10, 5, 30, 15], None),
        ("segment", "0.25 1", [10, 10, 20, 20], [[20, 10, 20, 10, 10, 20]]),
        ("segment", "0.25 1 0 0 1 0", [0, 0, 40, 20], [[20, 10, 20, 10, 10, 20, 0, 0, 40, 0]]),
        ("obb", "0.25 1 0 0", [0, 0, 20, 20], [[20, 10], [20, 10], [10, 20], [0, 0]]),
    ],
)
def test_the_models_task_tells_what_follows_a_yolo_box(labelled, tmp_path, task, rest, box, shape):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/Café.txt").write_text(f"0 0.5 0.5 0.5 0.5 {rest}")
    boxes = labelled(labels=tmp_path / "labels", details={"stated_task": task}).samples[0].boxes
    assert (boxes.xyxy.tolist(), np.asarray(boxes.shapes[0]).tolist()) == ([box], shape)


def test_cocos_keypoints_and_outlines_are_read_and_hashed_only_for_a_model_that_has_them(coco):
    def read(task, **entries):
        return coco(COCO | {"annotations": [COCO["annotations"][0] | entries]}, details={"stated_task": task})

    outline = [[10, 5, 30, 5, 30, 15]]
    assert read("pose", keypoints=[12, 6, 2]).samples[0].boxes.shapes[0].tolist() == [[12, 6, 2]]
    assert read("segment", segmentation=outline).samples[0].boxes.shapes == [outline]
    assert read("segment", segmentation=outline).fingerprint() != read("segment").fingerprint()
    assert read("detect", segmentation=outline).fingerprint() == read("detect").fingerprint()
    for task, entries in (
        ("pose", {"keypoints": [1, 2]}),
        ("segment", {"segmentation": {"size": [20, 40], "counts": [5]}}),
    ):
        with pytest.raises(InputError, match="malformed"):
            read(task, **entries)
