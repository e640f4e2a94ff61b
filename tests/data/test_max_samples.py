"""A part of a data set, and limits that are checked before it is read."""

import numpy as np
import pytest

from airflow_edge_provider.data import tables
from airflow_edge_provider.data.images import folder as image_files
from airflow_edge_provider.data.readers import request, text
from airflow_edge_provider.errors import InputError

WORDS = {"words": ("string", ["N"])}


def test_images_are_sampled_evenly_and_the_others_are_not_decoded(load, pictures, monkeypatch):
    folder = pictures(*(f"{kind}/{n}.png" for kind, count in enumerate((20, 6, 2)) for n in range(count)))
    decoded, decode = [], image_files.load_image
    monkeypatch.setattr(image_files, "load_image", lambda *given: decoded.append(given[1]) or decode(*given))
    data = load(folder, preprocess="imagenet", max_samples=10)
    assert np.bincount(data.labels).tolist() == [4, 4, 2]
    assert decoded == [sample.name for sample in data.samples]
    assert load(folder, preprocess="imagenet", max_samples=10).fingerprint() == data.fingerprint()
    assert len(load(folder, preprocess="imagenet", max_samples=10, use="calibration")) == 28


def test_arrays_keep_their_labels_and_are_the_same_without_them(load, tmp_path):
    labels = np.repeat([0, 1, 2], [50, 30, 20])
    np.savez(tmp_path / "x.npz", x=np.arange(100, dtype=np.float32)[:, None], labels=labels)
    data, unlabelled = (
        load(tmp_path / "x.npz", {"x": ["N", 1]}, max_samples=9, labels=given) for given in (None, "none")
    )
    chosen = data.batches(None)[0]["x"].ravel().astype(int)
    assert data.labels.tolist() == labels[chosen].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert unlabelled.batches(None)[0]["x"].ravel().tolist() == chosen.tolist()
    assert data.fingerprint() != load(tmp_path / "x.npz", {"x": ["N", 1]}).fingerprint()


def test_too_many_sentences_are_refused_before_the_rest_is_parsed_or_else_sampled(
    load, tmp_path, monkeypatch
):
    for module in (request, text):
        monkeypatch.setattr(module, "MAX_ITEMS", 20)
    (table := tmp_path / "table.csv").write_text(
        "text,label\n" + "".join(f"a {n},{n % 3}\n" for n in range(90))
    )
    assert np.bincount(load(table, WORDS, max_samples=12).labels).tolist() == [4, 4, 4]
    parsed, sentence = [], tables.Sentence
    monkeypatch.setattr(tables, "Sentence", lambda *row: parsed.append(row) or sentence(*row))
    with pytest.raises(InputError, match="more than 20 files or items"):
        load(table, WORDS)
    assert len(parsed) == 21
