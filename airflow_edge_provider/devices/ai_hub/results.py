"""From AI Hub's finished jobs to the outcome of the item that they served."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from airflow_edge_provider.agent.protocol import MeasuredSubject, Measurement, Process
from airflow_edge_provider.devices.ai_hub.client import HubClient
from airflow_edge_provider.devices.ai_hub.jobs import HubJob
from airflow_edge_provider.jobs import Outcome, Problem
from airflow_edge_provider.runtimes.litert.ai_hub import placement_warnings
from airflow_edge_provider.timing.latency import ALPHA

# How far two handsets of one model may differ. Jobs do not say which they ran on, so it is assumed.
HANDSET_SPREAD = 0.05
_NOT_PAIRED = (
    "on AI Hub the models do not share a handset, so the interval is widened by an assumed "
    f"{HANDSET_SPREAD:.0%}; a smaller change gets no verdict"
)


def outcome_of(client: HubClient, jobs: Sequence[HubJob], folder: Path) -> Outcome:
    folder.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        if job.state == "FAILED":
            reason = client.call("failure", job.id, folder) or "it gave no reason"
            return _failed(job, folder, f"failed: {reason}", "correct what it names, or run it again")
    for job in jobs:
        if job.state != "SUCCESS":
            cause = f"did not end within {job.limit_s} s; it is {job.state}, and cannot be stopped"
            return _failed(job, folder, cause, "run it again later, or raise lock_timeout_s")
    read = {"compile": _model, "inference": _outputs, "profile": _measurement}[jobs[-1].kind]
    value = read(client, jobs, folder)
    if value is None:
        return _failed(jobs[-1], folder, "succeeded, but its results are missing", "run it again")
    return Outcome(folder, value | {"ai_hub": {"job_urls": [job.url for job in jobs]}})


def _failed(job: HubJob, folder: Path, cause: str, remedy: str) -> Outcome:
    problem = Problem(kind="failed", cause=f"the {job.kind} job {cause}\nThe job: {job.url}", remedy=remedy)
    return Outcome(folder, problem=problem)


def _model(client: HubClient, jobs: Sequence[HubJob], folder: Path) -> dict[str, Any] | None:
    path = client.call("download_model", jobs[-1].id, folder)
    return path and {"model": Path(path).name}


def _outputs(client: HubClient, jobs: Sequence[HubJob], folder: Path) -> dict[str, Any] | None:
    from airflow_edge_provider.agent.batches import write_batches

    if not (outputs := client.call("download_outputs", jobs[-1].id)):
        return None
    batches = (dict(zip(outputs, arrays, strict=True)) for arrays in zip(*outputs.values(), strict=True))
    write_batches(folder / "outputs.npz", batches)
    rows = client.call("download_profile", jobs[-1].id).get("execution_detail", [])
    return {"layers": rows, "warnings": placement_warnings(rows)}


def _measurement(client: HubClient, jobs: Sequence[HubJob], folder: Path) -> dict[str, Any] | None:
    profiles: dict[int, list[dict[str, Any]]] = {}
    for job in jobs:
        profile = client.call("download_profile", job.id)
        # Its own estimate is the fastest run, which must not stand in for a median.
        if not any(profile.get("execution_summary", {}).get("all_inference_times", [])):
            return None
        profiles.setdefault(job.subject, []).append(profile)
    measurement = Measurement(
        subjects=[_subject(own) for own in profiles.values()],
        interleaved=False,
        alpha=ALPHA,
        between_devices=HANDSET_SPREAD,
        state={"before": {}, "after": {}},
        telemetry={},
        warnings=[_NOT_PAIRED] if len(profiles) > 1 else [],
    )
    return dict(measurement)


def _subject(profiles: list[dict[str, Any]]) -> MeasuredSubject:
    """``layers`` has a table for each job, since one handset may fall back where another does not."""
    return {
        "processes": [_process(profile["execution_summary"]) for profile in profiles],
        "layers": [profile["execution_detail"] for profile in profiles],
    }


def _process(summary: dict[str, Any]) -> Process:
    """AI Hub gives microseconds and bytes, and 0 for what it did not measure."""
    load_us, peak_bytes = summary["first_load_time"], summary["estimated_inference_peak_memory"]
    return {
        "blocks": [[us / 1000 for us in summary["all_inference_times"] if us]],
        "load_ms": load_us / 1000 if load_us else None,
        "first_ms": None,
        "peak_memory_mb": peak_bytes / 2**20 if peak_bytes else None,
    }
