import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.data import arrays
from airflow_edge_provider.data.functions import is_function
from airflow_edge_provider.data.synthetic import random_dataset
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import TensorSpec
from tests.support.data import join_outputs, loaded

ROWS = np.arange(15, dtype=np.float32).reshape(5, 3)


def spec(name="x", shape=("N", 3), dtype="float32"):
    return TensorSpec(name=name, shape=shape, dtype=dtype)


@pytest.fixture
def opened(tmp_path):
    def open_npz(specs, shapes=None, **content):
        np.savez(tmp_path / "data.npz", **content)
        return loaded(tmp_path / "data.npz", specs, tmp_path, shapes=shapes)

    return open_npz


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


def shapes_in(feeds):
    return [{name: array.shape for name, array in feed.items()} for feed in feeds]


def pairs():
    for index, row in enumerate(ROWS):
        yield row, index


def as_dict():
    return {"x": ROWS, "labels": np.arange(5)}


def broken():
    yield ROWS
    raise KeyError("camera")


def test_every_container_gives_the_same_samples_and_hash(tmp_path):
    np.savez(tmp_path / "named.npz", x=ROWS, unrelated=np.ones(2))
    np.savez_compressed(tmp_path / "lone.npz", ROWS.astype(np.float64))
    np.save(tmp_path / "fortran.npy", np.asfortranarray(ROWS))
    np.save(tmp_path / "swapped.npy", ROWS.astype(">i4"))
    sets = [loaded(path, [spec()], tmp_path) for path in sorted(tmp_path.glob("*.np?"))]
    assert len(sets) == 4 and len({data.sha256 for data in sets}) == 1
    for data in sets:
        (feed,) = data.batches(None)
        assert feed["x"].dtype == np.float32 and np.array_equal(feed["x"], ROWS)


def test_the_hash_follows_values_and_labels(opened):
    contents = [{"x": ROWS}, {"x": ROWS + 1}, {"x": ROWS, "labels": np.arange(5)}]
    assert len({opened([spec()], **arrays).sha256 for arrays in contents}) == 3


def test_a_folder_is_read_in_natural_order_with_its_labels(tmp_path):
    (tmp_path / "set").mkdir()
    for number, row in zip((1, 2, 10, 11, 100), ROWS, strict=True):
        np.save(tmp_path / f"set/frame{number}.npy", row)
    np.save(tmp_path / "set/labels.npy", np.arange(5))
    (tmp_path / "set/._frame1.npy").write_text("a file manager's litter")
    data = loaded(tmp_path / "set", [spec()], tmp_path)
    assert np.array_equal(data.batches(None)[0]["x"], ROWS)
    assert data.subset([4, 1]).labels.tolist() == [4, 1]
    assert np.array_equal(data.subset([4, 1]).batches(2)[0]["x"], ROWS[[4, 1]])


def test_a_folder_may_hold_one_file_for_each_input(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    np.save(tmp_path / "b.npy", -ROWS)
    feed = loaded(tmp_path, [spec("a"), spec("b")], tmp_path).batches()[4]
    assert feed["a"].tolist() == (-feed["b"]).tolist() == [[12, 13, 14]]


def test_samples_of_different_lengths_are_batched_apart(tmp_path):
    for number, length in enumerate((2, 2, 3)):
        np.savez(tmp_path / f"{number}.npz", x=np.ones((1, length)), labels=number)
    data = loaded(tmp_path, [spec(shape=["N", "tokens"])], tmp_path)
    assert shapes_in(data.batches(8)) == [{"x": (2, 2)}, {"x": (1, 3)}]
    assert list(join_outputs(data.trim(data.batches(8), 8))) == ["x/0", "x/1"]
    assert data.labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize("function", ["pairs", "as_dict"])
def test_a_function_may_yield_pairs_or_return_a_dict(tmp_path, function):
    data = loaded(f"tests.data.test_dataset:{function}", [spec()], tmp_path)
    assert np.array_equal(data.batches(None)[0]["x"], ROWS) and data.labels.tolist() == list(range(5))


@pytest.mark.parametrize(
    ("name", "message"),
    [("broken", "raised KeyError: 'camera'"), ("pairz", "did you mean 'pairs'"), ("ROWS", "not a function")],
)
def test_a_bad_function_is_named(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        loaded(f"tests.data.test_dataset:{name}", [spec()], tmp_path)


def test_paths_and_urls_are_not_functions():
    assert is_function("my.data:load")
    assert not any(map(is_function, ["s3://bucket/x", "data/x:y", "x.npz", "run:1.npz", "run:final.npz"]))


@given(samples=st.integers(1, 20), batch=st.none() | st.integers(1, 6), size=st.none() | st.integers(1, 7))
def test_batching_trimming_and_joining_give_back_the_samples(folder, samples, batch, size):
    values = np.arange(samples * 3, dtype=np.float32).reshape(samples, 3)
    np.save(folder / "x.npy", values)
    data = loaded(folder / "x.npy", [spec(shape=[batch, 3])], folder)
    assert len(data) == samples
    assert all(len(feed["x"]) == batch or batch is None for feed in data.batches(size))
    assert np.array_equal(join_outputs(data.trim(data.batches(size), size))["x"], values)


def test_padding_never_leaks_into_an_output_without_a_batch_axis(opened):
    data = opened([spec(shape=[4, 3])], x=ROWS)
    with pytest.raises(InputError, match="multiple of 4"):
        list(data.trim({"sum": feed["x"].sum()} for feed in data.batches()))


def test_scalars_bools_strings_and_odd_names(opened):
    specs = [spec("input:0"), spec("a/b", [], "bool"), spec("text", ["N"], "string"), spec("k", [1], "int64")]
    content = {"input:0": ROWS, "a/b": True, "text": np.array([b"caf\xc3\xa9"] * 5), "k": np.int32([3])}
    feed = opened(specs, **content).batches(2)[0]
    assert shapes_in([feed]) == [{"input:0": (2, 3), "a/b": (), "text": (2,), "k": (1,)}]
    assert (feed["text"][0], feed["k"].dtype) == ("café", np.int64)


def test_a_scalar_for_each_sample_means_a_run_for_each(opened):
    data = opened([spec(), spec("t", [])], x=ROWS, t=np.arange(5))
    assert [(feed["x"][0, 0], feed["t"]) for feed in data.batches(None)] == [(3 * n, n) for n in range(5)]


@pytest.mark.parametrize(
    "shapes",
    [
        {"x": ([3, 4], (3, 4)), "y": ([4, 5], (4, 5))},
        {"x": (["T", 2], (7, 2))},
        {"x": (["N", 2], (3, 2)), "adjacency": (["N", "N"], (3, 3))},
    ],
)
def test_inputs_whose_first_axes_are_not_one_batch_stay_whole(opened, shapes):
    data = opened(
        [spec(name, pair[0]) for name, pair in shapes.items()],
        **{name: np.ones(pair[1]) for name, pair in shapes.items()},
    )
    assert shapes_in(data.batches()) == [{name: pair[1] for name, pair in shapes.items()}]


def test_the_example_has_batch_1_unless_shapes_says_otherwise(opened):
    assert opened([spec()], x=ROWS).example()["x"].shape == (1, 3)
    assert opened([spec()], {"x": [8, 3]}, x=ROWS).example()["x"].shape == (8, 3)
    with pytest.raises(InputError, match=r"shapes gives \[1, 9\]"):
        opened([spec(shape=["N", "T"])], {"x": [1, 9]}, x=ROWS).example()


@pytest.mark.parametrize(
    ("specs", "content", "message"),
    [
        (
            [spec("ids"), spec("mask")],
            {"ids": ROWS},
            r"'mask' is missing from .*data.npz \(found: ids\); .* ids, mask",
        ),
        ([spec("a"), spec("b")], {"a": ROWS, "b": ROWS[:2]}, "'a' has 5, 'b' has 2"),
        ([spec()], {"x": np.ones((5, 4))}, r"is \[5, 4\]; the model takes \[N, 3\]"),
        ([spec(shape=[1, 3, 8, 8])], {"x": np.ones((2, 8, 8, 3))}, "data is NHWC and the model is NCHW"),
        ([spec(shape=["N", 3, "H", "W"])], {"x": np.ones((8, 8, 3))}, "data is NHWC"),
        ([spec(shape=["N", 8, 8, 3])], {"x": np.ones((2, 3, 8, 8))}, "data is NCHW and the model is NHWC"),
        ([spec()], {"x": np.ones((0, 3))}, "no samples"),
        ([spec()], {"x": ROWS, "labels": np.arange(4)}, r"labels .* \[4\], for 5 samples"),
        ([spec()], {"x": np.full((1, 3), 1e300)}, "cannot hold the value 1e"),
        ([spec(dtype="int64")], {"x": ROWS / 2}, "cannot hold the value 0.5"),
        ([spec(dtype="int32")], {"x": np.full((1, 3), 2**40)}, "cannot hold"),
        ([spec(dtype="uint64")], {"x": np.full((1, 3), -1)}, "cannot hold the value -1"),
        ([spec()], {"x": ROWS.astype(str)}, "the model takes float32"),
        ([spec(dtype="sequence", shape=None)], {"x": ROWS}, "cannot be fed"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_name(opened, specs, content, message):
    with pytest.raises(InputError, match=message):
        opened(specs, **content)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["objects.npz", "objects.npy", "bare.npy"])
def test_pickles_are_never_loaded(tmp_path, name):
    objects = np.array([Trap(tmp_path / "sprung")], dtype=object)
    np.savez(tmp_path / "objects.npz", x=objects)
    np.save(tmp_path / "objects.npy", objects)
    (tmp_path / "bare.npy").write_bytes(pickle.dumps(objects))
    with pytest.raises(InputError, match="never loaded"):
        loaded(tmp_path / name, [spec()], tmp_path)
    assert not (tmp_path / "sprung").exists()


@given(compress=st.booleans(), place=st.floats(0, 0.999), noise=st.none() | st.binary(min_size=1, max_size=3))
def test_a_cut_or_damaged_file_is_refused_or_still_right(folder, compress, place, noise):
    (np.savez_compressed if compress else np.savez)(folder / "x.npz", x=ROWS)
    content = (folder / "x.npz").read_bytes()
    at = int(place * len(content))
    (folder / "x.npz").write_bytes(content[:at] + (noise + content[at + len(noise) :] if noise else b""))
    try:
        assert np.array_equal(loaded(folder / "x.npz", [spec()], folder).batches(None)[0]["x"], ROWS)
    except InputError as error:
        assert "x.npz" in error.cause


def test_data_past_the_limit_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "claims.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)}
        )
    with pytest.raises(InputError, match="the limit is 8 GiB"):
        loaded(tmp_path / "claims.npz", [spec()], tmp_path)
    monkeypatch.setattr(arrays, "MAX_DATA_BYTES", 10**5)
    np.savez_compressed(tmp_path / "zeros.npz", x=np.zeros((10**5, 3)))
    with pytest.raises(InputError, match="unpacked"):
        loaded(tmp_path / "zeros.npz", [spec()], tmp_path)
    assert [path for path in tmp_path.glob("*/*") if path.parent.name != "local-work"] == []


def test_memory_does_not_grow_with_the_number_of_samples(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", x=np.zeros((1000, 16384), np.float32))
    tracemalloc.start()
    try:
        seen = sum(
            feed["x"].nbytes
            for feed in loaded(tmp_path / "x.npz", [spec(shape=["N", 16384])], tmp_path).batches()
        )
        assert tracemalloc.get_traced_memory()[1] < seen / 5
    finally:
        tracemalloc.stop()


def test_random_data_is_seeded_however_it_is_batched():
    data = random_dataset([spec()], samples=5)
    assert data.synthetic and np.array_equal(
        join_outputs(data.trim(data.batches(2), 2))["x"], data.batches(None)[0]["x"]
    )
    assert len(np.unique(data.batches(None)[0]["x"])) == 15
    assert not np.array_equal(data.example()["x"], random_dataset([spec()], seed=1).example()["x"])


def test_only_the_batch_may_go_unstated_and_a_named_size_holds_for_all_inputs():
    specs = [spec(name, ["N", "tokens"], "int64") for name in ("ids", "attention_mask")]
    with pytest.raises(InputError, match="dimension 'tokens' has no size"):
        random_dataset(specs)
    assert random_dataset(specs, shapes={"ids": [2, 3]}).example()["attention_mask"].tolist() == [[1] * 3] * 2


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": [1, 3]}, "not an input"),
        ({"x": [1, 4]}, "the model takes"),
        ({"x": [10**12, 3]}, "limit is 2 GiB"),
    ],
)
def test_wrong_shapes_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        random_dataset([spec()], shapes=shapes)
