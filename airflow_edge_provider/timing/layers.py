"""Which layers account for a change in latency."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from airflow_edge_provider.records import Layer, LayerChange

_MOST = 5
_MIN_SHARE = 0.1  # of the whole change
_NAMES_MATCH = 0.5  # of the baseline's time
_EXPLAINED = 0.5  # of the whole change, by added or removed layers
_MOST_PAIRS = 4_000_000  # that an alignment weighs; beyond it, names decide

# By layer name, in the model's order: digests of its structure and of its weights.
Digests = Mapping[str, tuple[str, str]]


def slowest(layers: Sequence[Layer], count: int = 10) -> list[Layer]:
    timed = [layer for layer in layers if layer.ms is not None]
    return sorted(timed, key=lambda layer: -(layer.ms or 0))[:count]


def count_by_unit(layers: Sequence[Layer]) -> dict[str, int]:
    return dict(Counter(layer.compute_unit or "UNKNOWN" for layer in layers))


def within(layers: Sequence[Layer], total_ms: float) -> list[Layer]:
    """Profiling slows a model down. Where the layers add up to more than it takes, they are scaled to fit."""
    whole = sum(layer.ms or 0 for layer in layers)
    if whole <= total_ms:
        return list(layers)
    return [layer.model_copy(update={"ms": layer.ms and layer.ms / whole * total_ms}) for layer in layers]


def renumbered(baseline: Digests, candidate: Digests) -> dict[str, str]:
    """The name that each of the baseline's layers goes by beside the candidate.

    Exporters number layers, so one that is inserted or removed takes or leaves its name to another.
    """
    if baseline.keys() == candidate.keys() or len(baseline) * len(candidate) > _MOST_PAIRS:
        return {}
    pairs = _align(baseline, candidate)
    taken = set(pairs.values())
    return pairs | {name: f"{name} (removed)" for name in baseline if name not in pairs and name in taken}


def _align(baseline: Digests, candidate: Digests) -> dict[str, str]:
    """Pair layers in order: by their weights, then by structure if only a number differs, then by name."""
    old, new = list(baseline.items()), list(candidate.items())
    unit = len(old) + 1  # more than all names together
    stems = {name: re.sub(r"[\d_.]", "", name) for name in (*baseline, *candidate)}

    def likeness(row: int, column: int) -> int:
        (name, (structure, weights)), (other_name, (other_structure, other_weights)) = old[row], new[column]
        alike = 3 if weights and weights == other_weights else stems[name] == stems[other_name]
        return (name == other_name) + (unit * alike if structure == other_structure else 0)

    # For each start in both lists, the best score from there on and its pairs, a row at a time.
    below: list[tuple[int, tuple[tuple[str, str], ...]]] = [(0, ())] * (len(new) + 1)
    for row in reversed(range(len(old))):
        here = list(below)
        for column in reversed(range(len(new))):
            score, (rest, pairs) = likeness(row, column), below[column + 1]
            here[column] = max(below[column], here[column + 1], key=lambda choice: choice[0])
            if score and score + rest >= here[column][0]:
                here[column] = score + rest, ((old[row][0], new[column][0]), *pairs)
        below = here
    return dict(below[0][1])


def shares_ms(
    layers: Sequence[Layer], total_ms: float, key: Callable[[Layer], str] = lambda layer: layer.name
) -> dict[str, float]:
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
    whole = baseline_ms * (ratio - 1)
    if not (whole and any(layer.ms for layer in baseline) and any(layer.ms for layer in candidate)):
        return []
    names = {layer.name for layer in candidate}
    matched = sum(ms for name, ms in shares_ms(baseline, 1).items() if name in names)

    def key(layer: Layer) -> str:
        return layer.name if matched >= _NAMES_MATCH else f"all {layer.op_type or 'other'} layers"

    before, after = shares_ms(baseline, baseline_ms, key), shares_ms(candidate, baseline_ms * ratio, key)
    types = {key(layer): layer.op_type for layer in [*baseline, *candidate]}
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
    moved = [change for change in changes if change.change_ms / whole >= _MIN_SHARE]
    shared = before.keys() & after.keys()
    was, now = (sum(shares[name] for name in shared) for shares in (before, after))
    if was and 1 - (now - was) / whole >= _EXPLAINED:
        # The rest is then mostly the error of the ratio, which every untouched layer has a part in.
        moved = [
            change
            for change in moved
            if change.name not in shared
            or (after[change.name] - before[change.name] * now / was) / whole >= _MIN_SHARE
        ]
    return sorted(moved, key=lambda change: -abs(change.change_ms))[:_MOST]
