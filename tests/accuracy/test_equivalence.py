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


def test_a_deep_networks_rounding_passes_and_a_slightly_wrong_graph_does_not():
    """The errors have the sizes of wav2vec2's own, and of those that another form of GELU gives it."""
    generator = np.random.default_rng(0)
    logits, noise = generator.normal(0, 8, (1, 150, 32)), generator.normal(size=(1, 150, 32))
    logits[0, 70, 5] = 3.182
    rounded = logits + 2.4e-4 * noise
    rounded[0, 70, 5] = 3.168
    assert passes(logits, rounded)
    assert not passes(logits, logits + 4e-3 * noise)
    rounded[0, -1] *= 1.05  # as with wrong padding
    assert not passes(logits, rounded)


def test_large_values_beside_it_do_not_widen_a_scores_tolerance():
    generator = np.random.default_rng(0)
    rows = np.hstack([generator.uniform(0, 640, (300, 9)), generator.uniform(0, 0.1, (300, 1))])
    wrong = rows.copy()
    wrong[0, -1] += 0.02
    assert not passes(rows, wrong) and not passes(rows[0], wrong[0])
