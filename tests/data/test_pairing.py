"""Which tensor of a converted model is which of its source."""

import pytest

from airflow_edge_provider.data.pairing import pair_tensors
from airflow_edge_provider.records import TensorSpec


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({"b": [1, 4], "a": [1, 4]}, {"a": [1, 4], "b": [1, 4]}, {"a": ("a", []), "b": ("b", [])}),
        (
            {"0": [1, 9], "1": [1, 4]},
            {"box": ["n", 4], "score": ["n", 9]},
            {"0": ("score", []), "1": ("box", [])},
        ),
        ({"0": [1, 4], "1": [1, 4]}, {"a": [1, 4], "b": [1, 4]}, {"0": ("a", []), "1": ("b", [])}),
        ({"0": [1, 8, 6, 3]}, {"x": ["n", 3, "h", "w"]}, {"0": ("x", [0, 2, 3, 1])}),
        ({"x": [1, 3, 8, 6]}, {"x": [1, 8, 6, 3]}, {"x": ("x", [0, 3, 1, 2])}),
        ({"0": [1, 7, 5], "1": [1, 5, 7]}, {"a": [1, 5, 7]}, {"1": ("a", [])}),
        ({"0": [1, 5]}, {"a": [1, 4]}, {}),
    ],
)
def test_tensors_pair_by_name_then_by_shape(ours, theirs, expected):
    sides = (
        [TensorSpec(name=name, dtype="float32", shape=shape) for name, shape in side.items()]
        for side in (ours, theirs)
    )
    assert {name: tuple(partner.values()) for name, partner in pair_tensors(*sides).items()} == expected
