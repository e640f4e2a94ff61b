"""A cell's speed against its baseline's: side by side, or else against what the baseline recorded."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_edge_provider.engine.step import DeviceView
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.night import evidence, loss
from airflow_edge_provider.night.baseline import Baseline
from airflow_edge_provider.night.budget import Budget
from airflow_edge_provider.night.device_history import earlier_timings
from airflow_edge_provider.records import Artifact, Cell, Contrast, Loss, Profile, Shapes, words
from airflow_edge_provider.records.findings import Kind, adding, finding
from airflow_edge_provider.steps.measure.check import options_for
from airflow_edge_provider.steps.measure.profile import ProfileStep
from airflow_edge_provider.steps.measure.subjects import Subject
from airflow_edge_provider.steps.measure.timed import timed_subject
from airflow_edge_provider.timing import drift, findings

# Without a verdict, a cell passes only if its model cannot be this much slower.
_LARGE_SLOWDOWN = 1.25


def profile_step(model: Artifact, options: Mapping[str, Any], budget: Budget, **more: Any) -> ProfileStep:
    options = budget.profile_options(options)
    # Real data settles dynamic dimensions, and suits models that random values would break.
    data = None if options.get("shapes") else options.get("validation") or options.get("calibration")
    return ProfileStep.of(model=model.id, **options_for(ProfileStep, {"inputs": data, **options, **more}))


def baseline_subject(
    work: Workspace, device: DeviceView, baseline: Baseline, step: ProfileStep, aliases: Mapping[str, str]
) -> tuple[Subject, bool]:
    """On tonight's data. If it cannot take that: on random values of the sizes that it had, and ``True``."""
    artifact = work.get(str(baseline.usable), Artifact)
    try:
        return timed_subject(work, artifact, step, device, aliases), False
    except InputError:
        recorded = work.find(str(baseline.profile_id))
        shapes = recorded.settings.get("shapes", {}) if isinstance(recorded, Profile) else {}
        return timed_subject(
            work, artifact, step.model_copy(update={"inputs": None, "shapes": shapes}), device
        ), True


def less_work(baseline: Subject, model: Subject, *, own_sizes: bool) -> str | None:
    """Why a run of the model is a smaller task than one of the baseline, which would hide a slowdown."""
    fewer_samples = (model.samples or 1) < (baseline.samples or 1)
    if fewer_samples or (own_sizes and sum(_sizes(model.shapes)) < sum(_sizes(baseline.shapes))):
        return f"it runs on {words.shapes(model.shapes)}, and the baseline on {words.shapes(baseline.shapes)}"
    return None


def _sizes(shapes: Shapes) -> list[int]:
    return sorted(map(math.prod, shapes.values()))


def with_timing(cell: Cell, profile: Profile) -> Cell:
    """The cell with a profile's figures, and with the findings and the evidence of its comparison."""
    fields = {
        "profile_id": profile.id,
        "median_ms": profile.latency_ms.median,
        "median_ci95": profile.latency_ms.ci95,
        "samples_per_s": profile.samples_per_s,
        "real_time_factor": profile.real_time_factor,
        "generation": profile.generation,
        "shapes": profile.settings.get("shapes", {}),
        "threads": profile.settings.get("threads"),
        "peak_memory_mb": profile.peak_memory_mb,
        "precision": profile.precision,
    }
    if not (contrast := profile.comparison):
        return cell.model_copy(update=fields)
    shared = ("verdict", "ratio", "p_slower", "baseline_ms", "baseline_id", "baseline_profile_id")
    fields |= {name: getattr(contrast, name) for name in shared} | {"ratio_ci95": contrast.ci95}
    fields["p_slower_tail"] = contrast.tail.p_slower if contrast.tail else None
    fields["speed_evidence"] = evidence.SAME_FILE if contrast.identical else evidence.COMPARED
    found = list(findings.of_latency(contrast))
    if contrast.verdict == "inconclusive" and not _rules_out_large_slowdown(contrast):
        fields["speed_evidence"] = evidence.missing(found.pop(0).detail)
    return adding(cell.model_copy(update=fields), found)


def rules_out_large_slowdown(ci95: tuple[float, float] | None) -> bool:
    return ci95 is not None and ci95[1] < _LARGE_SLOWDOWN


def _rules_out_large_slowdown(contrast: Contrast) -> bool:
    return all(
        map(rules_out_large_slowdown, [contrast.ci95, *(phase.ci95 for phase in contrast.phases.values())])
    )


def side_by_side(work: Workspace, cell: Cell, baseline: Baseline, profile: Profile) -> Cell:
    """What else two models that were timed together show."""
    contrast = profile.comparison
    if not contrast or contrast.identical:
        return cell
    total = loss.add_latency(cell.loss or Loss(), contrast)
    before, model = (work.get(str(id_), Artifact) for id_ in (baseline.usable, cell.artifact_id))
    baseline_profile = work.get(contrast.baseline_profile_id, Profile)
    found = [
        *loss.of_latency(baseline.loss, total, contrast.threshold),
        *findings.of_footprint(before, model, baseline_profile, profile),
        *findings.of_placement(baseline_profile, profile),
    ]
    return adding(cell, found).model_copy(update={"loss": total})


def against_record(work: Workspace, cell: Cell, baseline: Baseline, profile: Profile, remedy: str) -> Cell:
    """For a baseline that cannot run. Separate nights differ, so only a large change shows."""
    pinned, model = (work.get(str(id_), Artifact) for id_ in (baseline.pinned, cell.artifact_id))
    timings = earlier_timings(work, cell, pinned.sha256)
    recorded = work.find(str(timings[0].profile_id if timings else baseline.profile_id))
    cannot_run = f"the baseline cannot run ({baseline.problem})"

    def missing(reason: str) -> Cell:
        return cell.model_copy(
            update={"speed_evidence": evidence.missing(f"{cannot_run}, {reason}; {remedy}")}
        )

    if not isinstance(recorded, Profile):
        return missing("and no night has timed it on this device")
    if changes := _other_settings(recorded, profile):
        return missing(f"and it was timed under other settings: {', '.join(changes)}")
    history_ms = [timing.median_ms for timing in timings] or [recorded.latency_ms.median]
    usual_ms, now_ms = statistics.median(history_ms), profile.latency_ms.median
    slower = drift.direction(history_ms, now_ms) > 0
    figures = (
        f"latency is {words.change(now_ms / usual_ms)} against the {words.ms(usual_ms)} that it recorded"
    )
    if not slower and now_ms > usual_ms * _LARGE_SLOWDOWN + drift.MIN_MOVE_MS:
        return missing(f"and its timings vary too much: {figures}")
    verdict: Kind = "slower" if slower else "inconclusive"
    margin = "" if slower else f", which shows only large changes; {remedy}"
    found = [finding(verdict, f"{cannot_run}; {figures}{margin}")]
    # Size, memory and placement also depend on the tool that built it.
    if (pinned.format, pinned.details.get("built_for")) == (model.format, model.details.get("built_for")):
        found += [
            *findings.of_footprint(pinned, model, recorded, profile),
            *findings.of_placement(recorded, profile),
        ]
    update = {"verdict": verdict, "ratio": now_ms / usual_ms, "speed_evidence": evidence.RECORDED}
    return adding(cell, found).model_copy(update=update)


def _other_settings(recorded: Profile, profile: Profile) -> Sequence[str]:
    """The names and the layout of the inputs belong to the model, as do its operators."""
    changes = drift.changed_settings(recorded, profile)
    own = {"custom_ops", "signature"}
    if _sizes(recorded.settings.get("shapes", {})) == _sizes(profile.settings.get("shapes", {})):
        own.add("shapes")
    return [text for key, text in changes.items() if key not in own]
