"""Which version to compare next, and what the comparisons so far say. Each is against the first version."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from airflow_edge_provider.records import Contrast, Version, VersionComparison

Verdict = Literal["good", "bad", "unclear"]

# Each unclear comparison has used up its whole time budget, and on a noisy device the next will too.
MAX_UNCLEAR = 3


class Search:
    def __init__(self, versions: Sequence[Version], comparisons: Sequence[VersionComparison]) -> None:
        self._versions, self._comparisons = versions, comparisons
        by_file: dict[str, Verdict] = {versions[0].sha256: "good"}
        by_file |= {versions[done.index].sha256: done.verdict for done in comparisons}
        self._verdicts = [by_file.get(version.sha256) for version in versions]
        # The change lies after ``good``, and no later than ``bad``.
        self.bad = self._verdicts.index("bad") if "bad" in self._verdicts else None
        self.good = max(
            index for index, verdict in enumerate(self._verdicts[: self.bad]) if verdict == "good"
        )

    def next_index(self) -> int | None:
        """The last version first, to see that there is a change to find. ``None`` ends the search."""
        if self._verdicts[-1] is None:
            return self._first_like(len(self._versions) - 1)
        if self.bad is None or sum(done.verdict == "unclear" for done in self._comparisons) >= MAX_UNCLEAR:
            return None
        between = (index for index in range(self.good + 1, self.bad) if self._verdicts[index] is None)
        untried = list({self._versions[index].sha256: index for index in between}.values())
        return self._first_like(untried[len(untried) // 2]) if untried else None

    def _first_like(self, index: int) -> int:
        """A repeated file is compared where it first stands, so that the record bears that name."""
        return [version.sha256 for version in self._versions].index(self._versions[index].sha256)

    @property
    def status(self) -> Literal["found", "unclear", "not_found"]:
        if self._verdicts[-1] == "good":
            return "not_found"
        return "found" if self.bad == self.good + 1 else "unclear"

    def comparison_of(self, index: int) -> VersionComparison | None:
        sha256 = self._versions[index].sha256
        return next((done for done in self._comparisons if self._versions[done.index].sha256 == sha256), None)


def is_under_half(ratio: float, whole_ratio: float | None) -> bool:
    """Whether a slowdown is less than half of the whole one, from the first version to the last."""
    return whole_ratio is not None and ratio < math.sqrt(whole_ratio)


def latency_verdict(contrast: Contrast, whole_ratio: float | None) -> Verdict:
    """A comparison that cannot rule out a small change may still rule out the one that is looked for."""
    if contrast.verdict != "inconclusive":
        return "bad" if contrast.verdict == "slower" else "good"
    if contrast.ci95 is None:
        return "unclear"
    high = contrast.ci95[1]
    return "good" if high <= 1 + contrast.threshold or is_under_half(high, whole_ratio) else "unclear"
