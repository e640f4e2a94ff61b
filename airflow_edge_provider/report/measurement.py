"""A profile beside its baseline's: the spread of their runs, and their layers."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from airflow_edge_provider.records import Layer, Profile, Value
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.timing.latency import samples_of
from airflow_edge_provider.timing.layers import shares_ms

_BINS = 48
_REACH = 3  # spreads beyond the quartiles. One stalled run would squeeze all others into a single bin.
_LAYER_ROWS = 12


class Distribution(Value):
    edges_ms: list[float]
    shares: list[float]  # of all runs, in each bin
    baseline_shares: list[float] | None = None
    beyond: int  # runs slower than the last edge
    baseline_beyond: int = 0


class LayerRow(Layer):
    baseline_ms: float | None = None
    change_ms: float | None = None
    cause: bool = False  # it accounts for the verdict


class Measurement(Value):
    profile: Profile
    baseline: Profile | None = None  # None too where both are the same file
    distribution: Distribution | None = None
    layers: list[LayerRow] = []
    layers_timed_at: datetime | None = None  # where they are an earlier night's
    compared: bool = False  # whether ``layers`` has the baseline's times


def distribution(samples: Sequence[float], baseline: Sequence[float] = ()) -> Distribution | None:
    import numpy as np

    if not samples:
        return None
    runs = [sorted(side) for side in (samples, baseline) if side]
    low = min(side[0] for side in runs)
    first = min(side[(len(side) - 1) // 4] for side in runs)
    third = max(side[3 * len(side) // 4] for side in runs)
    fence = third + _REACH * max(third - first, 0.01 * third)
    high = max(ms for side in runs for ms in side if ms <= fence)
    edges = np.linspace(low, high if high > low else low * 1.01, min(_BINS, max(8, len(samples) // 2)) + 1)
    shares = [(np.histogram(side, edges)[0] / len(side)).tolist() for side in runs]
    return Distribution(
        edges_ms=edges.tolist(),
        shares=shares[0],
        baseline_shares=shares[1] if baseline else None,
        beyond=sum(ms > edges[-1] for ms in samples),
        baseline_beyond=sum(ms > edges[-1] for ms in baseline),
    )


def _samples(reader: Reader, profile: Profile | None) -> list[float]:
    processes = (reader.json_file(profile, "samples") or {}).get("processes", [])
    return samples_of([process for process in processes if process.get("blocks")])


def _layers(reader: Reader, profile: Profile | None) -> list[Layer]:
    return [
        layer for layer in map(Layer.model_validate, reader.json_file(profile, "layers") or []) if layer.ms
    ]


def _against(profile: Profile, layers: Sequence[Layer], baseline: Sequence[Layer]) -> list[LayerRow]:
    """The causes first, then the slowest. Scaled as the verdict's causes are, so that the two agree."""
    contrast = profile.comparison
    assert contrast
    before = shares_ms(baseline, contrast.baseline_ms)
    after = shares_ms(layers, contrast.baseline_ms * contrast.ratio)
    known = {layer.name: layer for layer in [*baseline, *layers]}
    times = {change.name: (change.baseline_ms, change.candidate_ms) for change in contrast.layer_changes}
    causes = {change.name: change.op_type for change in contrast.layer_changes}
    for name in sorted(after, key=lambda name: -after[name])[:_LAYER_ROWS]:
        times.setdefault(name, (before.get(name), after[name]))
    return [
        LayerRow(
            name=name,
            op_type=known[name].op_type if name in known else causes[name],
            compute_unit=known[name].compute_unit if name in known else None,
            ms=now,
            baseline_ms=was,
            change_ms=(now or 0) - (was or 0),
            cause=name in causes,
        )
        for name, (was, now) in times.items()
    ]


def measurement(reader: Reader, profile: Profile) -> Measurement:
    contrast = profile.comparison
    baseline_id = contrast.baseline_profile_id if contrast and not contrast.identical else None
    baseline = reader.related(profile, baseline_id, Profile)
    before = _layers(reader, baseline) if baseline and baseline.format == profile.format else []
    layers = _layers(reader, profile) if before else []
    earlier = reader.related(profile, profile.layers_profile_id, Profile)
    return Measurement(
        profile=profile,
        baseline=baseline,
        distribution=distribution(_samples(reader, profile), _samples(reader, baseline)),
        layers=_against(profile, layers, before)
        if layers
        else [LayerRow(**dict(layer)) for layer in (earlier or profile).slowest_layers or []],
        layers_timed_at=earlier.created_at if earlier else None,
        compared=bool(layers),
    )
