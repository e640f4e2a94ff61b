"""Folders of images: what they hold, their classes, and how often they are read."""

import shutil
import tracemalloc
from functools import partial

import boto3
import fsspec
import numpy as np
import pytest
from PIL import Image

from airflow_edge_provider.data.images import folder as image_files
from airflow_edge_provider.data.readers import request
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.steps.measure.invoke import InvokeStep
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.optimize import OptimizeStep
from airflow_edge_provider.steps.quantize.step import QuantizeStep
from airflow_edge_provider.store import Store
from tests.support import services

RAW = {"scale": 1}
ANIMALS = ["dog/1.png", "Zebra/1.png", "cat/2.png", "cat/deep/1.png"]
calls = []


def halved(image):
    calls.append(image.size)
    return np.asarray(image).transpose(2, 0, 1) / 2


def names(data):
    return [sample.name for sample in data.samples]


@pytest.fixture
def decoded(monkeypatch):
    files, decode = [], image_files.load_image
    monkeypatch.setattr(
        image_files, "load_image", lambda self, file, *more: files.append(file) or decode(self, file, *more)
    )
    return files


def test_every_kind_of_image_gives_the_colour_that_a_viewer_shows(load, tmp_path):
    orange = Image.new("RGB", (8, 8), (200, 100, 50))
    faint = orange.copy()
    faint.putalpha(7)
    kinds = {
        "alpha.png": faint,
        "cmyk.JPEG": orange.convert("CMYK"),
        "palette.gif": orange.quantize(),
        "photo.webp": orange,
        "x-16-bit.png": Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)),
        "x-16-bit.tif": Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)),
        "x-grey.bmp": Image.new("L", (8, 8), 100),
    }
    (folder := tmp_path / "photos [2]").mkdir()
    for name, image in kinds.items():
        image.save(folder / name)
    for litter in (".DS_Store", "Thumbs.db", "._alpha.png", "desktop.ini", "phone.dng"):
        (folder / litter).write_bytes(b"\0\1")
    data = load(folder, preprocess=RAW)
    assert names(data) == list(kinds)
    colours = data.batches(None)[0]["image"].mean((2, 3))
    assert np.abs(colours - ([[200, 100, 50]] * 4 + [[100] * 3] * 3)).max() <= 2
    assert data.warnings == [f"left out of {folder}, as not of a known image type: phone.dng"]


def test_exif_rotation_is_applied(load, tmp_path):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    data = load(tmp_path, {"image": ("uint8", [1, "H", "W", 3])}, preprocess=RAW)
    assert np.array_equal(data.example()["image"][0], upright)
    assert (data.samples[0].geometry.width, data.samples[0].image().size) == (4, (4, 6))


@pytest.mark.parametrize("kept", [0, 10, 400])
def test_a_damaged_image_is_named(load, pictures, kept):
    folder = pictures("a.jpg", "b.jpg", size=(64, 64))
    (folder / "b.jpg").write_bytes((folder / "b.jpg").read_bytes()[:kept])
    with pytest.raises(InputError, match=r"photos/b\.jpg is damaged"):
        load(folder, preprocess="yolo")


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_of_no_known_range_are_refused(load, tmp_path, dtype):
    Image.fromarray(np.full((8, 8), 200, dtype)).save(tmp_path / "depth.tif")
    with pytest.raises(InputError, match=r"depth\.tif .* no known range"):
        load(tmp_path, preprocess=RAW)


def test_masks_beside_their_images_are_refused(load, tmp_path):
    for name in ("scan.png", "scan_mask.png"):
        Image.new("L", (8, 8), 1).save(tmp_path / name)
    with pytest.raises(InputError, match="keep masks in a folder of their own"):
        load(tmp_path, None, {"out": [1, 2, 8, 8]}, preprocess=RAW, labels=tmp_path)


def test_images_have_no_default_preprocessing(load, pictures):
    with pytest.raises(InputError, match="set preprocess to imagenet"):
        load(pictures("a.png"))


def test_arrays_with_a_preview_beside_them_are_still_arrays(load, pictures):
    np.save(pictures("preview.png") / "all.npy", np.zeros((5, 3, 8, 8), np.float32))
    assert len(load(pictures())) == 5


class TestClasses:
    def test_one_folder_for_each_class_is_sorted_as_torchvision_sorts(self, load, pictures):
        data = load(pictures(*ANIMALS, ".ipynb_checkpoints/1.png"), preprocess=RAW)
        assert data.classes == ["Zebra", "cat", "dog"]
        assert dict(zip(names(data), data.labels, strict=True)) == dict(
            zip(ANIMALS, [2, 0, 1, 1], strict=True)
        )

    def test_fewer_folders_need_classes(self, load, pictures):
        folder = pictures("cat/1.png", "dog/1.png")
        with pytest.raises(InputError, match=r"2 subfolders and the model 3 classes.*\n.*give classes"):
            load(folder, preprocess=RAW)
        assert load(folder, preprocess=RAW, classes=["dog", "owl", "cat"]).labels.tolist() == [2, 0]
        assert load(folder, preprocess=RAW, labels="none").labels is None
        calibration = load(folder, preprocess=RAW, use="calibration")
        assert calibration.labels is None
        assert "the labels were not used" in calibration.warnings[0]

    def test_the_names_in_the_models_file_come_before_the_sorted_order(self, load, pictures):
        data = load(pictures(*ANIMALS), preprocess=RAW, details={"class_names": ["dog", "cat", "zebra"]})
        assert data.labels.tolist() == [2, 1, 1, 0]

    def test_the_sorted_order_is_not_used_against_the_models_names(self, load, pictures):
        folder = pictures("cat/1.png", "dog/1.png", "zebras/1.png")
        with pytest.raises(InputError, match=r"another order .* no class for zebras"):
            load(folder, preprocess=RAW, details={"class_names": ["dog", "cat", "zebra"]})
        data = load(folder, preprocess=RAW, details={"class_names": ["cat", "dog", "zebra"]})
        assert data.labels.tolist() == [0, 1, 2]

    @pytest.mark.parametrize(
        ("classes", "message"),
        [
            (["cat", "dog"], "classes has 2 names, but the model has 3"),
            (["cat", "dogs", "zebra"], "'dog' in .* is not among the classes\n.*'dogs'"),
            (["cat", "cat", "dog"], "'cat' more than once"),
        ],
    )
    def test_a_list_that_does_not_fit_is_refused(self, load, pictures, classes, message):
        with pytest.raises(InputError, match=message):
            load(pictures("cat/1.png", "dog/1.png"), preprocess=RAW, classes=classes)

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    def test_a_list_is_read_as_windows_saves_it(self, load, pictures, tmp_path, encoding):
        lines = ['"n01440764 tench, Tinca tinca",', "Crème brûlée ,", "owl,", ",", ""]
        (tmp_path / "classes.csv").write_bytes("\r\n".join(lines).encode(encoding))
        folder = pictures("cre\u0300me_bru\u0302le\u0301e/1.png", "n01440764/1.png")
        data = load(folder, preprocess=RAW, classes=tmp_path / "classes.csv")
        assert data.labels.tolist() == [1, 0]
        assert data.classes == ["n01440764 tench, Tinca tinca", "Crème brûlée", "owl"]

    @pytest.mark.parametrize("name", ["", "class_"])
    def test_numbered_folders_that_sort_out_of_order_get_a_warning(self, load, pictures, name):
        data = load(pictures(*(f"{name}{number}/a.png" for number in (1, 2, 10))), preprocess=RAW)
        assert data.classes == [f"{name}{number}" for number in (1, 10, 2)]
        assert f"in the order {name}1, {name}10, {name}2" in data.warnings[0]

    def test_a_detectors_subfolders_are_not_classes(self, load, pictures):
        data = load(pictures("day/1.png", "night/1.png"), None, {"out": [1, 6, 100]}, preprocess=RAW)
        assert (data.labels, data.warnings) == (None, [])


def test_calibration_samples_every_class_and_reads_no_other_file(load, pictures, monkeypatch, decoded):
    monkeypatch.setattr(request, "CALIBRATION_SAMPLES", 9)
    folder = pictures(
        *(f"a/{n:02}.png" for n in range(40)), *(f"{c}/{n}.png" for c in "bc" for n in range(4))
    )
    data = load(folder, preprocess=RAW, use="calibration")
    assert np.bincount(data.labels).tolist() == [3, 3, 3]
    assert decoded == names(data)
    assert names(data)[:3] != ["a/00.png", "a/01.png", "a/02.png"]
    assert load(folder, preprocess=RAW, use="calibration").sha256 == data.sha256
    assert len(load(folder, preprocess=RAW)) == 48


def test_the_hash_follows_pixels_preprocessing_and_classes_but_not_the_place(load, pictures, tmp_path):
    folder = pictures(*ANIMALS)
    first = load(folder, preprocess=RAW).sha256
    assert load(shutil.copytree(folder, tmp_path / "copy"), preprocess=RAW).sha256 == first
    others = [load(folder, preprocess="yolo"), load(folder, preprocess=RAW, classes=["cat", "dog", "Zebra"])]
    Image.new("RGB", (8, 8)).save(folder / "dog/1.png")
    assert len({first, load(folder, preprocess=RAW).sha256, *(data.sha256 for data in others)}) == 4


def test_an_object_store_gives_what_the_disk_gives(load, pictures, tmp_path):
    folder, memory = pictures(*ANIMALS, "cat/100% [a]*.png"), fsspec.filesystem("memory")
    url = f"memory://{tmp_path.name}/photos"
    for path in folder.rglob("*.png"):
        memory.pipe_file(f"{url}/{path.relative_to(folder)}", path.read_bytes())
    remote = load(f"{url}/", preprocess="imagenet", run="night")
    assert remote.sha256 == load(folder, preprocess="imagenet").sha256
    assert remote.subset([1]).samples[0].image().size == (8, 8)
    memory.pipe_file(f"{url}/dog/1.png", (folder / "cat/2.png").read_bytes())
    assert load(url, preprocess="imagenet", run="night").sha256 != remote.sha256


class TestS3:
    @pytest.fixture
    def client(self, tmp_path):
        with services.s3(tmp_path, "bucket") as options:
            yield options

    @pytest.fixture
    def store(self, client):
        return Store("s3://bucket/store", options={"client_kwargs": client})

    def test_a_bucket_gives_what_the_disk_gives_until_it_changes(self, load, pictures, client, decoded):
        folder, url = pictures("a/1.bmp", "b/100% é+.bmp", "c/1.bmp"), "s3://bucket/photos"
        put = partial(boto3.client("s3", **client).put_object, Bucket="bucket")
        for path in folder.rglob("*.bmp"):
            put(Key=f"photos/{path.relative_to(folder)}", Body=path.read_bytes())
        for key in ("photos/", "photos/a/", "photos/a/.DS_Store", "photos-old/d/1.bmp"):
            put(Key=key, Body=b"")
        local = load(folder, preprocess=RAW).sha256
        decoded.clear()
        assert [load(url, preprocess=RAW, run=run).sha256 for run in ("monday", "tuesday")] == [local] * 2
        assert len(decoded) == 3
        put(Key="photos/a/1.bmp", Body=(folder / "c/1.bmp").read_bytes())  # of the same size
        assert load(url, preprocess=RAW, run="tuesday").sha256 != local


def test_tasks_prepare_a_folder_once_until_it_changes(load, pictures, decoded):
    folder = pictures(*ANIMALS)
    first = load(folder, preprocess="yolo", run="monday")
    again = load(folder, {"image": [1, 3, 8, 8]}, preprocess="yolo", run="tuesday")
    assert (len(decoded), again.sha256) == (4, first.sha256)
    assert again.samples[3].geometry == first.samples[3].geometry
    Image.new("RGB", (8, 8)).save(folder / "dog/1.png")
    assert load(folder, preprocess="yolo", run="tuesday").batches()[3]["image"].max() == 0


def test_a_functions_results_are_shared_only_within_a_run(load, pictures):
    calls.clear()
    for run in ("monday", "monday", "tuesday"):
        data = load(pictures("a.png"), preprocess=f"{__name__}:halved", run=run)
    assert len(calls) == 2
    assert data.example()["image"][0, :, 0, 0].tolist() == [
        v / 2 for v in data.samples[0].image().getpixel((0, 0))
    ]


def test_memory_does_not_grow_with_the_folder(load, pictures):
    peaks = []
    for count in (10, 10, 100):  # the first also imports
        folder = pictures(*(f"{n}.png" for n in range(count)), folder=f"set{len(peaks)}")
        tracemalloc.start()
        data = load(folder, {"image": [1, 3, 128, 128]}, preprocess="imagenet")
        assert sum(1 for _ in data.batches()) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 90 * 3 * 128 * 128 * 4 / 20


def test_a_folder_past_the_limit_is_refused_at_its_first_image(load, pictures, decoded):
    with pytest.raises(InputError, match="the limit is 8 GiB"):
        load(pictures(*(f"{n}.png" for n in range(200))), {"image": [1, 3, 2000, 2000]}, preprocess=RAW)
    assert len(decoded) == 1


def test_steps_record_the_data_and_cache_by_it(run_step, cnn, pictures, board):
    folder = pictures(*(f"{kind}/{n}.png" for kind in range(10) for n in range(4)))
    limits = {"min_agreement": 0.5, "max_accuracy_drop": 0.5}
    step = {"model": cnn, "calibration": folder, "recipe": "static", **limits}
    first = run_step(QuantizeStep.of(**step, preprocess="imagenet"))
    assert first.accuracy.samples == len(first.details["held_out"]) == 20
    assert first.accuracy.score is not None
    assert (
        first.build["options"]["preprocess"]
        == first.details["data"]["calibration"]["preprocess"]
        == "imagenet"
    )
    assert run_step(QuantizeStep.of(**step, preprocess="imagenet")).cached
    assert not run_step(QuantizeStep.of(**step, preprocess="yolo")).cached

    data = {"inputs": folder, "preprocess": "imagenet"}
    invocation = run_step(InvokeStep.of(model=first, reference=cnn, **data, **limits), board)
    assert (invocation.accuracy.samples, invocation.settings["preprocess"]) == (40, "imagenet")
    assert run_step(OptimizeStep.of(model=cnn, **data)).details["data"]["inputs"]["name"] == str(folder)
    quick = {"runs": 3, "processes": 1, "layers": False, "settle_s": 0}
    assert run_step(ProfileStep.of(model=cnn, **data, **quick)).settings["preprocess"] == "imagenet"


def test_heic_photos_are_named(load, pictures, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match="holds HEIC photos"):
        load(tmp_path / "photos", preprocess=RAW)
    assert "HEIC photos cannot be read" in load(pictures("a.png"), preprocess=RAW).warnings[0]


def test_a_photo_that_is_too_large_is_not_called_damaged(load, pictures):
    folder = pictures("a.png")
    (folder / "huge.pgm").write_bytes(b"P5 20000 10000 255\n")
    with pytest.raises(InputError, match=r"huge\.pgm is too large: over 179 megapixels"):
        load(folder, preprocess=RAW)
