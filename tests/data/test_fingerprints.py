"""Nights store a data set's fingerprint. Another value for the same data would cut baselines off from it."""

from pathlib import Path

import pytest

KEPT = Path(__file__).parents[1] / "upgrade" / "release-2"
CLASSES = ["red", "green", "blue"]


@pytest.mark.parametrize("size", [16, 32])
def test_of_images_with_boxes_whatever_their_size_in_the_model(load, size):
    inputs = {"images": ["N", 3, size, size]}
    data = load(KEPT / "photos", inputs, preprocess="yolo", labels=KEPT / "photos.json")
    assert data.fingerprint().startswith("b6f325966356ef4c")


def test_of_arrays(load):
    data = load(KEPT / "validation.npz", {"image": ["N", 3, 2, 2]}, classes=CLASSES)
    assert data.fingerprint().startswith("a2b93659f4d470fd")


@pytest.mark.parametrize("classes", [CLASSES, CLASSES[::-1]])
def test_of_sentences_whatever_the_order_of_the_classes(load, tmp_path, classes):
    (tmp_path / "a.csv").write_text("text,label\ngood,red\nbad,blue\n")
    data = load(tmp_path / "a.csv", {"x": ("string", ["N"])}, classes=classes)
    assert data.fingerprint().startswith("80f8cfda2b00ca04")
