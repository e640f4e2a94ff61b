"""Holding out calibration samples for the accuracy check, where there is no validation data.

The chosen samples are part of a build's cache key, so neither rule can change without a rebuild.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset

_FEWEST, _MOST = 8, 256  # the indices go into a record, which travels through XCom


def half(fingerprints: Sequence[bytes]) -> list[int]:
    """Chosen at random, because data is often sorted by class. Copies of a sample stay on one side."""
    import numpy as np

    distinct = list(dict.fromkeys(fingerprints))
    held = {distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))[::2]}
    return [index for index, sample in enumerate(fingerprints) if sample in held]


def quarter(samples: int) -> list[int]:
    """Empty where a quarter would be too few to judge by."""
    count = min(samples // 4, _MOST)
    return sorted(random.Random(0).sample(range(samples), count)) if count >= _FEWEST else []


def hold_out(data: Dataset, chosen: list[int]) -> tuple[Dataset, Dataset, list[int]]:
    """The samples that calibrate, the chosen ones that check, and the value of ``details["held_out"]``."""
    kept = sorted(set(range(len(data))) - set(chosen))
    return data.subset(kept), data.subset(chosen), chosen[:: math.ceil(len(chosen) / _MOST)]
