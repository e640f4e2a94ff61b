"""Joining a model's outputs."""

import tracemalloc

import numpy as np
import pytest

from airflow_edge_provider.agent.batches import Outputs
from airflow_edge_provider.data.outputs import write_outputs

SHAPE = (1, 4, 128, 128)


@pytest.mark.parametrize("axis", [0, 1])
def test_large_outputs_are_joined_and_written_without_being_held_in_memory(tmp_path, axis):
    first = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
    batches = (
        Outputs(
            {"masks": first + n, "boxes": np.full((n * 100, 4), n, np.int16), "name": np.array([str(n)])},
            {"masks": axis, "boxes": None, "name": 0},
            1,
        )
        for n in range(200)
    )
    tracemalloc.start()
    write_outputs(tmp_path / "outputs.npz", batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * first.nbytes * 0.75  # numpy writes 16 MiB at a time
    saved = np.load(tmp_path / "outputs.npz")
    expected = np.concatenate([first + n for n in range(200)])
    assert np.array_equal(saved["masks"], np.moveaxis(expected, 0, axis))
    assert np.array_equal(saved["boxes/7"], np.full((700, 4), 7))
    assert saved["name"].tolist() == list(map(str, range(200)))


def test_many_batches_of_different_lengths_are_listed_as_one(tmp_path):
    batches = [Outputs({"y": np.zeros((1, frames, 3))}, {"y": 0}, 1) for frames in range(1, 40)]
    (spec,) = write_outputs(tmp_path / "out.npz", batches)
    assert (spec.name, spec.shape) == ("y/*", [1, None, 3])
    assert np.load(tmp_path / "out.npz")["y/38"].shape == (1, 39, 3)
