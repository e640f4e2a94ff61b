import numpy as np
import pytest

from airflow_edge_provider.accuracy.equivalence import TOLERANCE, check_equivalence

VALUES = np.random.default_rng(0).normal(size=(2, 50))


def passes(reference, candidate):
    return check_equivalence([({"y": reference}, {"y": candidate})], TOLERANCE, verified=True).passed


@pytest.mark.parametrize("scale", [1e-5, 1e-2, 1, 1e4])
def test_rounding_passes_and_a_wrong_output_fails_at_every_scale(scale):
    assert passes(VALUES * scale, (VALUES + 2e-5) * scale)
    assert not passes(VALUES * scale, VALUES[::-1] * scale)


def test_masked_values_do_not_widen_the_tolerance():
    masked = np.where(VALUES > 0, VALUES, -1e9)
    assert not passes(masked, masked + 0.01)


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (np.array([100_000, 2]), np.array([100_001, 2])),
        (np.array(["a"]), np.array(["b"])),
        (VALUES, VALUES[:1]),
        (VALUES, VALUES * np.nan),
        (VALUES * np.nan, VALUES * np.nan),
    ],
)
def test_indices_strings_shapes_and_nan_get_no_tolerance(reference, candidate):
    assert not passes(reference, candidate)
