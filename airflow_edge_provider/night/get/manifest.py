"""What the store knows of one model file: where it came from, and how it ran on each device."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import Any, TypeVar

from airflow_edge_provider import __version__
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.night.get.findings import CellFinding, findings_of
from airflow_edge_provider.night.get.interface import known_interface
from airflow_edge_provider.records import (
    Accuracy,
    Artifact,
    Code,
    DeviceInfo,
    FilePart,
    Interface,
    Invocation,
    Latency,
    Measured,
    Profile,
    TensorSpec,
    Value,
    is_quantized,
)
from airflow_edge_provider.steps.builds import is_unchecked_quantized
from airflow_edge_provider.store import Store
from airflow_edge_provider.store.history import points_of, reports

M = TypeVar("M", bound=Measured)
_PLACE_SETTINGS = ("runtime", "python", "target", "target_options", "threads", "cores")


class BuildEntry(Value):
    """One step on the way from the source to the file."""

    artifact_id: str
    sha256: str
    step: str  # "import" for a file that was taken as it is
    options: dict[str, Any]
    data: dict[str, Any]  # by option: the name and hash of the data
    tools: dict[str, str | None]  # their versions


class DeviceEntry(Value):
    """The last measurements on one device with one set of settings."""

    device: DeviceInfo | None
    cells: list[str]  # MODEL/DEVICE/VARIANT
    settings: dict[str, Any]
    measured_at: datetime
    latency_ms: Latency | None
    peak_memory_mb: float | None
    accuracy: Accuracy | None
    profile_id: str | None
    invocation_id: str | None


class Manifest(Value):
    schema_version: int = 1
    edgebench_version: str = __version__
    artifact_id: str
    project: str
    model: str
    format: str
    precision: str
    sha256: str  # as in the records: with several files, it covers them all
    files: list[FilePart]
    input_specs: list[TensorSpec]
    output_specs: list[TensorSpec]
    interface: Interface
    commit: str | None
    source: dict[str, Any]
    builds: list[BuildEntry]  # from the source to the file
    verified: bool  # it passed a check on real data, failed none of those here, and no finding blocks it
    accuracy: Accuracy | None  # when it was built
    devices: list[DeviceEntry]
    findings: list[CellFinding]
    warnings: list[str]


def _doubts(work: Workspace, artifact: Artifact, source: Artifact, devices: list[DeviceEntry]) -> list[str]:
    """Why the file is not verified."""
    checks = [("when it was built", artifact.accuracy)]
    checks += [(f"on {entry.device and entry.device.name}", entry.accuracy) for entry in devices]
    real = [(where, accuracy) for where, accuracy in checks if accuracy and accuracy.verified]
    doubts = [f"it failed its accuracy check {where}" for where, accuracy in real if not accuracy.passed]
    if not real or is_unchecked_quantized(artifact):
        never = f"its {'build' if real else 'accuracy'} was never checked on real data"
        doubts.append(f"unverified: {(artifact.accuracy and artifact.accuracy.doubt) or never}")
    elif is_quantized(source.precision) and not _has_outside_evidence(work, artifact, devices):
        doubts.append("unverified: it came already quantized, and was only compared with itself")
    return doubts


def manifest_of(work: Workspace, artifact: Artifact, warnings: list[str]) -> Manifest:
    chain = [artifact]
    while chain[0].parents:
        chain.insert(0, work.get(chain[0].parents[0], Artifact))
    store = work.store.for_project(artifact.project)
    devices, findings = _devices(store, artifact), findings_of(store, artifact)
    doubts = _doubts(work, artifact, chain[0], devices)
    if artifact.check:
        warnings = ["a check made it, so its change may never have been merged", *warnings]
    return Manifest(
        **artifact.model_dump(include=Manifest.model_fields.keys() - {"files", "warnings", "schema_version"}),
        artifact_id=artifact.id,
        files=artifact.files["model"].parts,
        interface=known_interface(chain, _checks(work, devices)),
        source={"sha256": chain[0].sha256, **chain[0].details.get("source", {})},
        builds=list(map(_build, chain)),
        verified=not doubts and not any(found.blocks for found in findings),
        devices=devices,
        findings=findings,
        warnings=[
            *doubts,
            *(str(found) for found in findings if found.severity != "info"),
            *warnings,
            *(warning.text for warning in artifact.coded_warnings if warning.code != Code.UNVERIFIED),
        ],
    )


def _checks(work: Workspace, devices: list[DeviceEntry]) -> list[Invocation]:
    found = (work.get(entry.invocation_id, Invocation) for entry in devices if entry.invocation_id)
    return sorted(found, key=lambda check: check.created_at)


def _has_outside_evidence(work: Workspace, artifact: Artifact, devices: list[DeviceEntry]) -> bool:
    """Whether it was scored against labels, or compared with a model that is not quantized."""
    accuracies = [artifact.accuracy, *(entry.accuracy for entry in devices)]
    if any(accuracy and accuracy.verified and accuracy.score is not None for accuracy in accuracies):
        return True
    references = [
        work.get(reference, Artifact)
        for entry in devices
        if entry.invocation_id and entry.accuracy and entry.accuracy.verified
        for reference in work.get(entry.invocation_id, Invocation).parents[1:]
    ]
    return not all(is_quantized(reference.precision) for reference in references)


def _build(artifact: Artifact) -> BuildEntry:
    runtimes = artifact.device.runtimes if artifact.device else {}
    tools = {name: runtime.version for name, runtime in runtimes.items() if runtime.version}
    return BuildEntry(
        artifact_id=artifact.id,
        sha256=artifact.sha256,
        step=artifact.build.get("step", "import"),
        options=artifact.build.get("options", {}),
        data=dict(artifact.details.get("data", {})),
        tools=tools | artifact.details.get("built_for", {}) | artifact.details.get("tools", {}),
    )


def _devices(store: Store, artifact: Artifact) -> list[DeviceEntry]:
    """By the file's hash, because each night makes a new record of an unchanged model."""
    names: dict[str | None, str] = {}
    for night in reports(store):
        for key, point in points_of(night):
            if artifact.sha256 in (point.sha256, point.baseline_sha256):
                ids = (point.profile_id, point.baseline_profile_id, point.invocation_id)
                names |= dict.fromkeys(filter(None, ids), "/".join(key))
    # Of the runs in one place, the last wins: a night's over an experiment's, and real data over random.
    timed = sorted(_runs(store, artifact, Profile), key=lambda run: run.id in names)
    checked = [run for run in _runs(store, artifact, Invocation) if run.accuracy]
    checked.sort(key=lambda run: bool(run.accuracy and run.accuracy.verified))
    profiles, invocations = {_place(run): run for run in timed}, {_place(run): run for run in checked}
    entries = []
    for place in profiles | invocations:
        profile, invocation = profiles.get(place), invocations.get(place)
        runs = [run for run in (profile, invocation) if run]
        entries.append(
            DeviceEntry(
                device=runs[0].device,
                cells=sorted({names[run.id] for run in runs if run.id in names}),
                settings=dict(runs[0].settings),
                measured_at=runs[0].created_at,
                latency_ms=profile and profile.latency_ms,
                peak_memory_mb=profile and profile.peak_memory_mb,
                accuracy=invocation and invocation.accuracy,
                profile_id=profile and profile.id,
                invocation_id=invocation and invocation.id,
            )
        )
    return entries


def _place(run: Measured) -> str:
    return repr([run.device and run.device.name, *(run.settings.get(key) or None for key in _PLACE_SETTINGS)])


def _runs(store: Store, artifact: Artifact, kind: type[M]) -> Iterator[M]:
    """The file's records of this kind, oldest first. Of a task's runs, only the last is opened."""
    last_runs: dict[tuple[str | None, ...], str | None] = {}
    rows = [
        row
        for row in store.rows(
            kind=kind.model_fields["kind"].default, checks=artifact.check, sha256=artifact.sha256
        )
        if last_runs.setdefault((row.get("device"), row.get("dag_id"), row.get("task_id")), row.get("run_id"))
        == row.get("run_id")
    ]
    return (record for record in store.open_rows(reversed(rows), None) if isinstance(record, kind))
