"""Where the samples lie in each input and output."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.data.axes import hints_for
from airflow_edge_provider.data.synthetic import random_dataset
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import TensorSpec
from airflow_edge_provider.runtimes.base import ModelFacts
from tests.support.data import join_outputs, loaded


def model(inputs, outputs=None):
    sides = [
        [TensorSpec(name=name, dtype="float32", shape=shape) for name, shape in side.items()]
        for side in (inputs, outputs or {})
    ]
    return ModelFacts(precision="fp32", input_specs=sides[0], output_specs=sides[1])


def counting(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("axes")

    def open_npz(facts, sizes, stated=None, shapes=None):
        np.savez(folder / "data.npz", **{name: counting(shape) for name, shape in sizes.items()})
        hints = hints_for(facts, stated)
        return loaded(folder / "data.npz", facts.input_specs, folder, shapes=shapes, hints=hints)

    return open_npz


@pytest.mark.parametrize(
    ("inputs", "sizes", "stated", "samples", "first"),
    [
        ([["batch", 3], [2, "batch", 4]], [(5, 3), (2, 5, 4)], {}, 5, [(1, 3), (2, 1, 4)]),
        ([["N", 3], [2, "N", 4]], [(2, 3), (2, 2, 4)], {}, 2, [(1, 3), (2, 1, 4)]),
        ([[None, None], [2, None, 4]], [(5, 5), (2, 5, 4)], {}, 5, [(1, 5), (2, 1, 4)]),
        ([["unk__1", 3], [2, "unk__2", 4]], [(5, 3), (2, 5, 4)], {}, 5, [(1, 3), (2, 1, 4)]),
        ([[1, 3], [2, 1, 4]], [(5, 3), (2, 5, 4)], {}, 5, [(1, 3), (2, 1, 4)]),
        ([[1, 3], [2, 1, 4]], [(5, 3), (2, 1, 4)], {}, 5, [(1, 3), (2, 1, 4)]),
        ([["N", 3], [2, None, 4], []], [(5, 3), (2, 5, 4), (5,)], {}, 5, [(1, 3), (2, 1, 4), ()]),
        ([["T", "batch", 2]], [(7, 3, 2)], {}, 3, [(7, 1, 2)]),
        ([["T", "batch", 2]], [(7, 2)], {}, 1, [(7, 1, 2)]),
        ([["sequence_length", 1, 4]], [(50, 1, 4)], {}, 1, [(50, 1, 4)]),
        ([["sequence_length", 1, 4]], [(50, 6, 4)], {}, 6, [(50, 1, 4)]),
        ([["num_frames", 4]], [(6, 50, 4)], {}, 6, [(50, 4)]),
        ([["time", 4], [2, 1, 8]], [(50, 4), (2, 1, 8)], {}, 1, [(50, 4), (2, 1, 8)]),
        ([["N", 3], [1, "gallery", 3]], [(5, 3), (1, 9, 3)], {}, 5, [(1, 3), (1, 9, 3)]),
        ([[None, None], [1, None]], [(5, 9), (1, 9)], {}, 5, [(1, 9), (1, 9)]),
        ([["N", "W"], [1, "W"]], [(5, 5), (1, 5)], {}, 5, [(1, 5), (1, 5)]),
        ([[None, None, 4]], [(7, 3, 4)], {"a": 1}, 3, [(7, 1, 4)]),
        ([[None, 4]], [(7, 4)], {"a": None}, 1, [(7, 4)]),
        ([["time", 4]], [(7, 4)], {"a": 0}, 7, [(1, 4)]),
        ([None], [(7, 4)], {"a": 0}, 7, [(1, 4)]),
        ([["N", 3], [1, None, 3]], [(5, 3), (1, 5, 3)], {"b": None}, 5, [(1, 3), (1, 5, 3)]),
    ],
)
def test_samples_are_cut_along_their_own_axis(opened, inputs, sizes, stated, samples, first):
    data = opened(
        model(dict(zip("abc", inputs, strict=False))), dict(zip("abc", sizes, strict=False)), stated
    )
    assert len(data) == samples
    assert [array.shape for array in data.batches()[0].values()] == first
    assert [array.shape for array in data.example().values()] == first


@pytest.mark.parametrize(
    ("shape", "size", "stated", "message"),
    [
        ([2, None, None], (2, 5, 5), {}, "unclear which axis of input 'b'"),
        ([2, None, 4], (2, 6, 4), {}, "unclear which axis of input 'b'"),
        ([1, "gallery", 4], (1, 5, 4), {}, "unclear which axis of input 'b'"),
        ([2, "N", 4], (2, 6, 4), {}, "'a' has 5, 'b' has 6"),
        ([2, None, 4], (2, 6, 4), {"b": 1}, "'a' has 5, 'b' has 6"),
        ([2, None, 4], (2, 5, 4), {"b": 3}, "gives axis 3 for 'b'"),
        ([2, None, 4], (2, 5, 4), {"c": 1}, "'c', which is not an input or output"),
    ],
)
def test_an_unclear_or_wrong_axis_is_refused(opened, shape, size, stated, message):
    with pytest.raises(InputError, match=message):
        opened(model({"a": ["N", 3], "b": shape}), {"a": (5, 3), "b": size}, stated)


def test_a_length_that_equals_the_number_of_samples_is_unclear(opened):
    with pytest.raises(InputError, match="unclear which axis of input 'b'"):
        opened(model({"a": [None, None], "b": [1, None]}), {"a": (5, 5), "b": (1, 5)})


def test_colour_channels_are_not_taken_for_samples(opened):
    with pytest.raises(InputError, match="the model takes"):
        opened(model({"a": [1, 1, 8, 8]}), {"a": (1, 3, 8, 8)})


def test_two_sets_that_an_output_crosses_are_not_paired_off(opened):
    facts = model({"a": ["images", 3], "b": ["texts", 3]}, {"y": ["images", "texts"]})
    assert [len(feed["a"]) for feed in opened(facts, {"a": (4, 3), "b": (4, 3)}).batches()] == [4]


@given(
    axis=st.integers(0, 2),
    samples=st.integers(1, 9),
    batch=st.none() | st.integers(1, 4),
    size=st.none() | st.integers(1, 5),
)
def test_cutting_and_joining_along_any_axis_gives_back_the_array(opened, axis, samples, batch, size):
    wanted, shape = [2, 3], [2, 3]
    wanted.insert(axis, batch)
    shape.insert(axis, samples)
    data = opened(model({"a": wanted}, {"y": wanted}), {"a": shape}, {"a": axis, "y": axis})
    outputs = list(data.trim(({"y": feed["a"]} for feed in data.batches(size)), size))
    assert sum(batch.samples for batch in outputs) == sum(len(batch["y"]) for batch in outputs) == samples
    assert np.array_equal(join_outputs(outputs)["y"], counting(shape))
    last = data.subset([samples - 1]).batches()[0]["a"]
    assert np.array_equal(last.take(0, axis), counting(shape).take(-1, axis))


def test_an_output_with_two_possible_axes_is_refused(opened):
    facts = model({"a": [None, 3], "b": [2, None, 4]}, {"y": [None, None, 4]})
    data = opened(facts, {"a": (2, 3), "b": (2, 2, 4)})
    with pytest.raises(InputError, match="unclear which axis of output 'y'"):
        list(data.trim([{"y": np.ones((2, 2, 4))}], 2))


def test_shapes_set_the_batch_on_an_inner_axis(opened):
    facts = model({"a": ["T", "batch", 2], "b": [3, None, 4]})
    shapes, hints = {"a": [7, 4, 2]}, hints_for(facts, {"b": 1})
    real = opened(facts, {"a": (7, 9, 2), "b": (3, 9, 4)}, shapes=shapes)
    for data in (real, random_dataset(facts.input_specs, shapes=shapes, hints=hints)):
        assert data.example_size == 4
        assert [array.shape for array in data.example().values()] == [(7, 4, 2), (3, 4, 4)]


def test_random_data_does_not_shrink_a_sequence_to_one_step():
    with pytest.raises(InputError, match="'sequence_length' has no size"):
        random_dataset(model({"a": ["sequence_length", 1, 4]}).input_specs)


@pytest.mark.parametrize(
    ("name", "dtype", "row"),
    [
        ("src_key_padding_mask", "bool", [0, 0, 0]),
        ("attn_mask", "bool", [0, 0, 0]),
        ("attention_mask", "bool", [1, 1, 1]),
        ("padding_mask", "int32", [1, 0, 1]),
    ],
)
def test_a_random_mask_never_hides_every_token(name, dtype, row):
    feed = random_dataset([TensorSpec(name=name, dtype=dtype, shape=[2, 3])]).example()
    assert feed[name].tolist() == [row, row]


def test_a_vector_without_samples_is_blamed_and_not_the_fixed_batch_beside_it(load, tmp_path):
    np.savez(tmp_path / "a.npz", image=counting((5, 3, 4, 4)), sizes=counting((2,)))
    inputs = {"image": [1, 3, 4, 4], "sizes": ["n"]}
    with pytest.raises(InputError, match=r"^input 'sizes' is \[n\]") as caught:
        load(tmp_path / "a.npz", inputs)
    assert "sizes=none" in caught.value.remedy
