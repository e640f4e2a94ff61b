"""``bisect`` and ``get``."""

from __future__ import annotations

import inspect
from typing import Any

from airflow_edge_provider.accuracy.gate import describe_accuracy
from airflow_edge_provider.cli import flags
from airflow_edge_provider.cli.output import print_json, print_line, print_pairs, working
from airflow_edge_provider.cli.settings import JsonOption, ProjectOption, StoreOption
from airflow_edge_provider.cli.steps import command_for
from airflow_edge_provider.engine.workspace import Workspace
from airflow_edge_provider.night.get.folder import MANIFEST
from airflow_edge_provider.night.get.manifest import Manifest
from airflow_edge_provider.night.get.step import GetStep
from airflow_edge_provider.records import words
from airflow_edge_provider.scratch import scratch_folder
from airflow_edge_provider.settings import open_store
from airflow_edge_provider.steps.bisect.step import BisectStep
from airflow_edge_provider.steps.bisect.stored import StoredCell
from airflow_edge_provider.urls import without_secrets

_run_bisect = command_for(BisectStep)


def bisect(**values: Any) -> None:
    """Find the first model that is slower, or less accurate, than the first of a series.

    With --cell, the device and the settings default to those of the cell's last night.
    """
    if values["cell"] and not values["device"]:
        profile = StoredCell(open_store(values["store"], values["project"]), values["cell"]).profile
        values["device"] = profile.device.name if profile and profile.device else None
    _run_bisect(**values)


flags.set_parameters(bisect, list(inspect.signature(_run_bisect).parameters.values()))


@flags.with_options_of(GetStep)
def get(
    *, store: StoreOption = None, project: ProjectOption = None, as_json: JsonOption = False, **options: Any
) -> None:
    """Write a model with its weights, and a manifest of where it came from and how it ran."""
    step = flags.step_from(GetStep, options)
    with scratch_folder() as scratch, working():
        artifact, manifest = step.write(Workspace(open_store(store, project), scratch))
    if as_json:
        print_json(artifact.to_dict())
    else:
        _print_manifest(manifest)
    names = ", ".join(part.name for part in manifest.files)
    print_line(f"Wrote {names} and {MANIFEST} to {without_secrets(step.output_dir)}", stderr=True)


def _print_manifest(manifest: Manifest) -> None:
    print_pairs(
        {
            "id": manifest.artifact_id,
            "model": f"{manifest.model} ({manifest.precision})",
            "commit": manifest.commit,
            "verified": "yes" if manifest.verified else "no",
        }
    )
    for entry in manifest.devices:
        figures = [words.ms(entry.latency_ms.median)] if entry.latency_ms else []
        figures += [describe_accuracy(entry.accuracy)] if entry.accuracy else []
        print_line(f"On {entry.device and entry.device.name}: {'; '.join(filter(None, figures))}")
    for warning in manifest.warnings:
        print_line(f"Warning: {warning}", "yellow", stderr=True)
