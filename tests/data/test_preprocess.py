"""The presets against their ecosystems, and how the arrays follow the model's input."""

import json

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.errors import InputError

SIZES = [(333, 250), (225, 401), (100, 61), (256, 256), (1001, 203)]
ANY_SIZE = {"pixel_values": ["batch_size", "num_channels", "height", "width"]}


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for number, (width, height) in enumerate(SIZES):
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(folder / f"{number}.bmp")
    return folder


def assert_equal_to(processor, data):
    assert len(data) == len(SIZES)
    for sample, feed in zip(data.samples, data.batches(), strict=True):
        expected = processor(sample.image(), return_tensors="np")
        for name, array in feed.items():
            np.testing.assert_allclose(array, expected[name], atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("preprocess", "model", "kind"),
    [
        ("imagenet", "microsoft/resnet-50", "ConvNext"),
        ("microsoft/resnet-50", "microsoft/resnet-50", "ConvNext"),
        ("google/vit-base-patch16-224", "google/vit-base-patch16-224", "ViT"),
        ("facebook/detr-resnet-50", "facebook/detr-resnet-50", "Detr"),
        ("facebook/dinov2-small", "facebook/dinov2-small", "Bit"),
    ],
)
def test_the_arrays_are_those_of_transformers(load, noise, preprocess, model, kind):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(model)
    mask = {"pixel_mask": ("int64", ["batch_size", "height", "width"])} if kind == "Detr" else {}
    assert_equal_to(processor, load(noise, ANY_SIZE | mask, preprocess=preprocess))


@pytest.mark.parametrize(
    "kind",
    ["Beit", "Siglip", "DeiT", "CLIP", "ConvNext", "MobileNetV1", "MobileNetV2", "Segformer", "RTDetr"],
)
def test_what_a_config_leaves_out_is_its_processors_default(load, noise, tmp_path, kind):
    import transformers

    config = {"image_processor_type": f"{kind}ImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    processor = getattr(transformers, f"{kind}ImageProcessorPil")()
    assert_equal_to(processor, load(noise, ANY_SIZE, preprocess=tmp_path))


def test_a_text_model_has_no_image_processor(load, noise):
    with pytest.raises(InputError, match=r"has no preprocessor_config\.json"):
        load(noise, preprocess="sentence-transformers/all-MiniLM-L6-v2")


def test_an_unknown_processor_is_refused(load, noise, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "MobileViTImageProcessor"}')
    with pytest.raises(InputError, match="MobileViTImageProcessor, whose steps are not known"):
        load(noise, preprocess=tmp_path)


def test_yolo_centres_the_image_on_grey_and_boxes_find_their_way_back(load, tmp_path):
    pixels = np.zeros((42, 128, 3), np.uint8)
    pixels[10:30, 40:100] = 255, 0, 0
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    data = load(tmp_path, {"images": [1, 3, 64, 64]}, preprocess="yolo")
    image = data.example()["images"][0]
    assert np.flatnonzero(~np.isclose(image, 114 / 255).all((0, 2))).tolist() == list(range(21, 42))
    rows, columns = np.nonzero(image[0] == 1)
    box = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    assert data.samples[0].geometry.to_original(box).tolist() == [[40, 10, 100, 30]]


def test_yolo_shrinks_without_smoothing_as_opencv_does(load, noise):
    import torch

    data = load(noise, {"images": [1, 3, 96, 96]}, preprocess="yolo").subset([3])
    original = torch.tensor(np.asarray(data.samples[0].image()) / 255).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(original, (96, 96), mode="bilinear", antialias=False)
    np.testing.assert_allclose(data.example()["images"], expected, atol=1.01 / 255)


@pytest.mark.parametrize(
    ("tensor", "preprocess", "shape", "corner"),
    [
        ([1, 4, 6, 3], {"scale": 1}, (1, 4, 6, 3), [200, 100, 50]),
        (
            [1, 4, 6, 3],
            {"scale": "1/2", "colour": "BGR", "mean": [5, 0, 0], "std": 2},
            (1, 4, 6, 3),
            [10, 25, 50],
        ),
        (("uint8", ["N", "H", "W", 3]), "imagenet", (1, 224, 224, 3), [200, 100, 50]),
        (
            ("float16", ["N", 3, None, None]),
            {"preset": "yolo", "size": [2, 2], "scale": 1},
            (1, 3, 2, 2),
            [200] * 3,
        ),
        (["N", 1, 5, 5], {"scale": 1}, (1, 1, 5, 5), [124] * 3),
        (["N", 5, 5], {"scale": 1}, (1, 5, 5), [124] * 3),
        (["N", 64], {"scale": 1}, (1, 64), [124] * 3),
        ([3, 5, 5], {"scale": 1}, (3, 5, 5), [200] * 3),
        ([4, 3, 5, 5], {"scale": 1}, (4, 3, 5, 5), [200] * 3),
    ],
)
def test_layout_size_and_type_follow_the_model(load, tmp_path, tensor, preprocess, shape, corner):
    Image.new("RGB", (9, 9), (200, 100, 50)).save(tmp_path / "a.png")
    array = load(tmp_path, {"x": tensor}, preprocess=preprocess).example()["x"]
    assert (array.shape, array.ravel()[:3].tolist()) == (shape, corner)
    assert array.dtype == (tensor[0] if isinstance(tensor, tuple) else "float32")


def test_a_quantized_input_gets_real_values_within_its_range(load, tmp_path):
    Image.new("RGB", (9, 9), (255, 100, 0)).save(tmp_path / "a.png")
    inputs = {"x": ("int8", [1, 2, 2, 3])}
    details = {"quantization": {"x": {"scale": 1 / 255, "zero_point": -128}}}
    example = load(tmp_path, inputs, details=details, preprocess="yolo").example()
    assert example["x"][0, 0, 0].tolist() == pytest.approx([1, 100 / 255, 0])
    with pytest.raises(InputError, match="far outside 0 to 1"):
        load(tmp_path, inputs, details=details, preprocess={"scale": 1})


@pytest.mark.parametrize(
    ("inputs", "preprocess", "message"),
    [
        ({"x": [1, 3, 8, 8]}, {"size": 9}, r"size \[9, 9\], but input 'x' takes \[8, 8\]"),
        ({"x": [1, 1, 8, 8]}, "imagenet", "3 values of mean, but the model takes 1"),
        ({"x": [1, None, None, None]}, "yolo", "unclear which axis"),
        ({"x": [1, 3, 8, 8], "depth": [1, 1, 8, 8]}, "yolo", "which is not one image"),
    ],
)
def test_preprocessing_that_does_not_fit_the_model_is_refused(load, noise, inputs, preprocess, message):
    with pytest.raises(InputError, match=message):
        load(noise, inputs, preprocess=preprocess)


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        ("ImageNet", "did you mean 'imagenet'"),
        ({"meen": 0.5}, "did you mean 'mean'"),
        ({"scale": 255}, "write 1/255"),
        ({"mean": [123.7, 116.3, 103.5]}, "give scale: 1"),
        ({"std": 0}, "greater than 0"),
    ],
)
def test_a_mistake_in_the_option_is_refused_before_any_file_is_read(preprocess, message):
    with pytest.raises(ValidationError, match=message):
        DataOptions(preprocess=preprocess)


@pytest.mark.parametrize(
    ("size", "resized", "left"), [((333, 250), (340, 256), 58), ((335, 250), (343, 256), 60)]
)
def test_torchvision_resizes_bilinearly_and_rounds_its_crop(load, tmp_path, size, resized, left):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    image.save(tmp_path / "a.bmp")
    pixels = np.asarray(image.resize(resized, Image.Resampling.BILINEAR))[16:240, left : left + 224]
    expected = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    (got,) = load(tmp_path, ANY_SIZE, preprocess="torchvision").example()["pixel_values"]
    np.testing.assert_allclose(got.transpose(1, 2, 0), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("details", "preprocess", "place"),
    [
        ({"stated_task": "detect"}, "yolo", (0.5, 0.5, 0, 8)),
        ({"stated_task": "classify"}, "yolo", (1, 1, -16, 0)),
        ({"stated_task": "classify"}, {"preset": "yolo", "size": 32}, (1, 1, -16, 0)),
        ({"stated_task": "detect", "stated_head": "RTDETRDecoder"}, "yolo", (0.5, 1, 0, 0)),
        ({"stated_head": "RTDETRDecoder"}, {"preset": "yolo", "resize": "letterbox"}, (0.5, 0.5, 0, 8)),
    ],
)
def test_yolo_follows_the_files_metadata(load, pictures, details, preprocess, place):
    details = details | {"image_size": [32, 32]}
    data = load(pictures("a.png", size=(64, 32)), ANY_SIZE, details=details, preprocess=preprocess)
    found = data.samples[0].geometry
    assert (found.scale_x, found.scale_y, found.left, found.top) == place


@pytest.mark.parametrize(
    ("kind", "side", "said"), [("Detr", 32, "stretched"), ("ViT", 32, "makes 224 by 224"), ("ViT", 224, None)]
)
def test_a_fixed_size_that_departs_from_the_processor_is_said(load, pictures, tmp_path, kind, side, said):
    (tmp_path / "preprocessor_config.json").write_text(f'{{"image_processor_type": "{kind}ImageProcessor"}}')
    warnings = load(pictures("a.png"), {"x": [1, 3, side, side]}, preprocess=tmp_path).warnings
    assert [said in warning for warning in warnings] == [True] * bool(said)
