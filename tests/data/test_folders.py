"""Labels are found, and nothing in a file or a folder is dropped in silence."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.data.functions import load_function
from airflow_edge_provider.data.labels import from_text_file
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import TensorSpec
from tests.support.data import loaded

ROWS = np.arange(9, dtype=np.float32).reshape(3, 3)
FRAMES = {"frame1": ROWS[0], "frame2": ROWS[1], "frame10": ROWS[2]}


def opened(path, inputs="x"):
    specs = [TensorSpec(name=name, dtype="float32", shape=["N", 3]) for name in inputs]
    return loaded(path, specs, path.parent)


def saved(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


@pytest.mark.parametrize("key", ["labels", "Labels", "label", "y", "Y"])
def test_labels_are_found_under_their_usual_names(tmp_path, key):
    np.savez(tmp_path / "data.npz", x=ROWS, **{key: [2, 0, 1]})
    for name, arrays in {"one": {"x": ROWS}, "many": FRAMES}.items():
        (tmp_path / name).mkdir()
        saved(tmp_path / name, **arrays, **{key: [2, 0, 1]})
    for name in ("data.npz", "one", "many"):
        data = opened(tmp_path / name)
        assert (len(data), data.labels.tolist(), data.warnings) == (3, [2, 0, 1], [])


def test_arrays_that_are_not_used_are_named(tmp_path):
    np.savez(tmp_path / "data.npz", x=ROWS, y=ROWS / 2, targets=[2, 0, 1])
    data = opened(tmp_path / "data.npz")
    assert data.labels is None and data.warnings[0].endswith("'y', 'targets'")


def test_an_input_called_y_is_not_the_labels(tmp_path):
    data = opened(saved(tmp_path, x=ROWS, y=ROWS), "xy")
    assert data.labels is None and list(data.example()) == ["x", "y"]


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1\n",
        "\ufeff2\r\n0 \r\n\r\n1",
        "label\n2\n0\n1\n",
        "# from numpy.savetxt\n2.0e+00\n0.0e+00\n1.0e+00\n",
        "frame10.npy 1\nframe1.npy,2\nframe2.npy\t0\n",
    ],
)
def test_a_text_file_labels_a_folder(tmp_path, text):
    (saved(tmp_path, **FRAMES) / "labels.txt").write_bytes(text.encode())
    data = opened(tmp_path)
    assert (data.labels.tolist(), data.labels.dtype, data.warnings) == ([2, 0, 1], np.int64, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"2\n0\n", "has 2 labels, for 3 samples"),
        (b"2\nO\n1\n", "line 2 of .* is 'O'"),
        (b"0 2\n1 0\n2 1\n", "line 1 of .* is not one number"),
        (b"frame1.npy 2\nframe2.npy 0\n", "no line for frame10.npy"),
        (b"2\0\x81", "is not text in UTF-8"),
    ],
)
def test_a_text_file_that_does_not_fit_is_refused(tmp_path, content, message):
    (saved(tmp_path, **FRAMES) / "labels.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        opened(tmp_path)


@given(st.text("01-.e, \r\n#x", max_size=12))
def test_any_text_gives_one_label_for_each_sample_or_a_cause(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "labels.txt"
    path.write_text(text)
    try:
        labels = from_text_file(path, "labels.txt", 2, [])
    except InputError as error:
        assert "labels.txt" in error.cause
    else:
        assert labels is None or labels.shape == (2,)


def test_class_names_and_other_files_that_look_like_data_are_named(tmp_path):
    (tmp_path / "more").mkdir()
    saved(tmp_path / "more", x=ROWS)
    (saved(tmp_path, x=ROWS, mean=ROWS[0]) / "labels.txt").write_text("cat\ndog\n")
    (tmp_path / "labels.csv").write_text("2,0,1")
    data = opened(tmp_path)
    assert data.labels is None
    assert all(name in data.warnings[0] for name in ("mean", "labels.txt", "labels.csv", "more"))


@pytest.mark.parametrize("suffix", ["_2", "2", "-2", " (2)"])
@pytest.mark.parametrize("inputs", ["x", "xz"])
@pytest.mark.parametrize("split_labels", [False, True])
def test_numbered_files_continue_an_input(tmp_path, suffix, inputs, split_labels):
    for name in inputs:
        saved(tmp_path, **{name: ROWS[:2], name + suffix: ROWS[2:]})
    saved(tmp_path, **({"labels": [2, 0], f"labels{suffix}": [1]} if split_labels else {"labels": [2, 0, 1]}))
    data = opened(tmp_path, inputs)
    assert all(np.array_equal(data.batches(None)[0][name], ROWS) for name in inputs)
    assert (data.labels.tolist(), data.warnings) == ([2, 0, 1], [])


def test_a_numbered_file_without_its_partner_is_refused(tmp_path):
    with pytest.raises(InputError, match="'z' is missing from part 2"):
        opened(saved(tmp_path, x=ROWS, z=ROWS, x_2=ROWS), "xz")


def test_a_file_that_was_appended_to_is_refused(tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        np.save(file, ROWS)
        np.save(file, ROWS)
    with pytest.raises(InputError, match="more after its first array"):
        opened(tmp_path / "x.npy")


def test_bytes_for_a_float_input_get_a_warning(tmp_path):
    (warning,) = opened(saved(tmp_path, x=ROWS.astype(np.uint8))).warnings
    assert "'x'" in warning and "0 to 255" in warning


@pytest.mark.parametrize(
    ("module", "source", "remedy"),
    [
        ("loader_one", "import absent_library", "install absent_library, which loader_one needs"),
        ("loader_two", "1 / 0", "correct loader_two"),
        ("absent_package.loader", None, "add its folder to PYTHONPATH"),
    ],
)
def test_a_failed_import_names_what_is_missing(tmp_path, monkeypatch, module, source, remedy):
    if source:
        (tmp_path / f"{module}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError) as caught:
        load_function(f"{module}:load")
    assert remedy in caught.value.remedy
