"""Which layers account for a change in latency."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from airflow_edge_provider.records import Layer, LayerChange

_MOST = 5
_MIN_SHARE = 0.1  # of the whole change
_NAMES_MATCH = 0.5  # of the baseline's time


def slowest(layers: Sequence[Layer], count: int = 10) -> list[Layer]:
    timed = [layer for layer in layers if layer.ms is not None]
    return sorted(timed, key=lambda layer: -(layer.ms or 0))[:count]


def count_by_unit(layers: Sequence[Layer]) -> dict[str, int]:
    return dict(Counter(layer.compute_unit or "UNKNOWN" for layer in layers))


def _shares(layers: Sequence[Layer], key: Callable[[Layer], str], total_ms: float) -> dict[str, float]:
    """Each layer's share of the profiled pass, as milliseconds of the unprofiled latency."""
    whole = sum(layer.ms or 0 for layer in layers)
    shares: dict[str, float] = {}
    for layer in layers:
        shares[key(layer)] = shares.get(key(layer), 0) + (layer.ms or 0) / whole * total_ms
    return shares


def attribute(
    baseline: Sequence[Layer], candidate: Sequence[Layer], baseline_ms: float, ratio: float
) -> list[LayerChange]:
    """The layers that moved most, in the direction of the ratio.

    The two profiled passes ran at different moments, so only their shares are compared. Where fusion
    or a rebuild renamed most layers, operator types stand in for them.
    """
    if not any(layer.ms for layer in baseline) or not any(layer.ms for layer in candidate):
        return []
    names = {layer.name for layer in candidate}
    matched = sum(ms for name, ms in _shares(baseline, lambda layer: layer.name, 1).items() if name in names)

    def key(layer: Layer) -> str:
        return layer.name if matched >= _NAMES_MATCH else f"all {layer.op_type or 'other'} layers"

    before, after = _shares(baseline, key, baseline_ms), _shares(candidate, key, baseline_ms * ratio)
    types = {key(layer): layer.op_type for layer in [*baseline, *candidate]}
    whole = baseline_ms * (ratio - 1)
    changes = [
        LayerChange(
            name=name,
            op_type=op_type,
            baseline_ms=before.get(name),
            candidate_ms=after.get(name),
            change_ms=after.get(name, 0) - before.get(name, 0),
        )
        for name, op_type in types.items()
    ]
    moved = [each for each in changes if whole and each.change_ms / whole >= _MIN_SHARE]
    return sorted(moved, key=lambda each: -abs(each.change_ms))[:_MOST]
