"""What a model's profile shows against its baseline's."""

from __future__ import annotations

from collections.abc import Iterator

from airflow_edge_provider.accuracy.gate import (
    ROUNDING,
    AccuracyOptions,
)
from airflow_edge_provider.records import (
    Artifact,
    Contrast,
    Finding,
    Profile,
    words,
)
from airflow_edge_provider.records.findings import finding

GROWTH = 0.10  # of size or memory
_MEMORY_NOISE_MB = 5
_MEASURE_LONGER = "raise compare_budget_s, or processes if it is set"


def of_latency(contrast: Contrast) -> Iterator[Finding]:
    figure = words.change(contrast.ratio, contrast.ci95)
    if contrast.phases:
        phases = contrast.phases.items()
        parts = (f"{name} {phase.verdict}, {words.change(phase.ratio, phase.ci95)}" for name, phase in phases)
        figure = "; ".join([f"{figure} in all", *parts])
    layers = ", ".join(map(words.layer_change, contrast.layer_changes[:3]))
    if contrast.verdict == "inconclusive":
        yield finding("inconclusive", f"no verdict: {figure}; {_MEASURE_LONGER}")
    elif contrast.verdict != "same":
        detail = f"latency against the baseline is {figure}" + (f": {layers}" if layers else "")
        yield finding(contrast.verdict, detail)
    if contrast.tail and contrast.tail.verdict == "slower":
        yield finding("slower_tail", words.tail(contrast.tail))
    elif contrast.tail and contrast.tail.verdict:
        yield finding(
            "inconclusive", f"{words.tail(contrast.tail)}, which could be chance; {_MEASURE_LONGER}"
        )
    if (outputs := contrast.accuracy) and outputs.differs:
        detail = f"its outputs differ from the baseline's: {outputs.reasons[0]}"
        disagrees = (
            outputs.agreement is None or outputs.agreement < AccuracyOptions().min_agreement - ROUNDING
        )
        yield finding("answers_changed", detail, error=outputs.verified and disagrees)


def of_footprint(before: Artifact, after: Artifact, baseline: Profile, profile: Profile) -> Iterator[Finding]:
    if after.size_bytes > before.size_bytes * (1 + GROWTH):
        sizes = f"{words.megabytes(before.size_bytes)} to {words.megabytes(after.size_bytes)}"
        yield finding("larger", f"the file grew from {sizes}")
    was, now = baseline.peak_memory_mb, profile.peak_memory_mb
    if was and now and now - was > max(was * GROWTH, _MEMORY_NOISE_MB):
        yield finding("more_memory", f"peak memory grew from {was:.0f} MB to {now:.0f} MB")


def of_placement(before: Profile, after: Profile) -> Iterator[Finding]:
    """More layers away from the most specialised unit that the earlier profile used."""
    was, now = before.layers_by_compute_unit or {}, after.layers_by_compute_unit or {}
    units = sorted((unit for unit in was if was[unit] and unit != "CPU"), key=lambda unit: unit == "GPU")
    if not units or not now:
        return
    off_before, off_now = (sum(counts.values()) - counts.get(units[0], 0) for counts in (was, now))
    if off_now > off_before:
        moved = [name for name in after.cpu_fallback_layers if name not in before.cpu_fallback_layers]
        names = f": {', '.join(moved[:3])}" if moved else ""
        yield finding(
            "off_accelerator", f"layers off the {units[0]} rose from {off_before} to {off_now}{names}"
        )
