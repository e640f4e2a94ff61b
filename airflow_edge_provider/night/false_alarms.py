"""Among a night's many comparisons, a slower median or tail must be clearer to count."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_edge_provider.night import evidence
from airflow_edge_provider.night.speed import rules_out_large_slowdown
from airflow_edge_provider.records import Cell, Finding, words
from airflow_edge_provider.records.findings import finding
from airflow_edge_provider.timing.latency import ALPHA


def _beyond_chance(p_values: Sequence[float | None]) -> set[int]:
    """Holm's method: the indexes of the p-values that count among so many."""
    tested = sorted((p_value, index) for index, p_value in enumerate(p_values) if p_value is not None)
    clear = set()
    for rank, (p_value, index) in enumerate(tested):
        if p_value > ALPHA / (len(tested) - rank):
            break
        clear.add(index)
    return clear


def control_false_alarms(cells: Sequence[Cell]) -> list[Cell]:
    medians = _beyond_chance([cell.p_slower for cell in cells])
    tails = _beyond_chance([cell.p_slower_tail for cell in cells])
    doubt = f"but among {sum(cell.p_slower is not None for cell in cells)} comparisons that could be chance"

    def checked(index: int, cell: Cell) -> Cell:
        # A second finding "slower" is the sum over promotions, which has a stricter test of its own.
        first = {found.key: found for found in reversed(cell.findings)}
        if cell.verdict == "slower" and cell.p_slower is not None and index not in medians:
            detail = f"looks slower, {words.change(cell.ratio, cell.ratio_ci95)}, {doubt}"
            cell = cell.model_copy(update={"verdict": "inconclusive"})
            if rules_out_large_slowdown(cell.ratio_ci95):
                cell = _replacing(cell, first.get("slower"), finding("inconclusive", detail))
            else:
                cell = _replacing(cell, first.get("slower"))
                cell = cell.model_copy(update={"speed_evidence": evidence.missing(f"it {detail}")})
        if (tail := first.get("slower_tail")) and cell.p_slower_tail is not None and index not in tails:
            cell = _replacing(cell, tail, finding("inconclusive", f"{tail.detail}, {doubt}"))
        return cell

    return [checked(index, cell) for index, cell in enumerate(cells)]


def _replacing(cell: Cell, old: Finding | None, *new: Finding) -> Cell:
    found = [each for other in cell.findings for each in (new if other is old else [other])]
    return cell.model_copy(update={"findings": found})
