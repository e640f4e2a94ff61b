"""LiteRT as Qualcomm AI Hub runs it: our options as its flags, and its layers as ours."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.agent.protocol import MeasuredSubject, Subject
from airflow_edge_provider.errors import InputError, JobError, nearest
from airflow_edge_provider.jobs import Outcome
from airflow_edge_provider.records import Artifact, Layer, Shapes
from airflow_edge_provider.runtimes.base import Reading, RunOptions, Setup
from airflow_edge_provider.runtimes.litert.layers import CPU

if TYPE_CHECKING:
    from airflow_edge_provider.agent.batches import Feed

TARGETS = ("npu", "gpu", "cpu")
_UNKNOWN_UNIT = "UNSPECIFIED"


class HubSubject(Subject):
    ai_hub_options: str
    unit: str


def set_up(artifact: Artifact, options: RunOptions, shapes: Shapes, threads: int) -> Setup:
    target = (options.target or "npu").lower()
    if target not in TARGETS:
        raise InputError(f"AI Hub has no target {target!r}", nearest(target, TARGETS))
    if "number_of_threads" in options.target_options:
        raise InputError("target_options holds number_of_threads", "give it as threads")
    pairs = [
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in {"number_of_threads": threads, **options.target_options}.items()
    ]
    if bad := [pair for pair in pairs if not re.fullmatch(r"\w+=[\w.,:+-]+", pair)]:
        raise InputError(f"AI Hub cannot take the option {bad[0]!r}", "give one of its --tflite_options")
    dynamic = [
        size
        for spec in artifact.input_specs
        for fixed, size in zip(spec.shape or [], shapes.get(spec.name, []), strict=False)
        if not isinstance(fixed, int)
    ]
    if set(dynamic) - {1}:
        raise InputError("AI Hub cannot be told to resize an input", "compile the model with fixed shapes")
    return Setup(
        args={
            "ai_hub_options": f"--compute_unit {target} --tflite_options {';'.join(pairs)}",
            "unit": target.upper(),
        },
        settings={
            "target": target,
            "target_options": options.target_options,
            "threads": threads,
            "shapes": shapes,
        },
        max_batch=1 if dynamic else None,
    )


def read_measurement(setup: Setup, subject: MeasuredSubject, outcome: Outcome) -> Reading:
    """Of the jobs' tables of layers, the one that counts has the fewest on the target."""
    unit, details = setup.args["unit"], {"ai_hub": outcome.value["ai_hub"]}
    tables = [rows for rows in subject["layers"] or [] if rows]
    rows: list[dict[str, Any]] = min(
        tables, key=lambda table: sum(row["compute_unit"] == unit for row in table), default=[]
    )
    check_placement(rows, unit)
    layers = [_layer(row) for row in rows]
    return Reading(
        layers=layers or None,
        cpu_fallback_layers=[layer.name for layer in layers if layer.compute_unit == CPU != unit],
        details=details,
        warnings=placement_warnings(rows),
    )


def check_placement(rows: list[dict[str, Any]], unit: str) -> None:
    """A job succeeds even where its target refused every layer, since TFLite falls back to the CPU."""
    units = {row["compute_unit"] for row in rows}
    if units and not units & {unit, _UNKNOWN_UNIT}:
        raise InputError(
            f"the {unit} took no layer, so the model ran on the {' and '.join(sorted(units))}",
            f"choose that target, or a model that the {unit} supports (often INT8)",
        )


def placement_warnings(rows: list[dict[str, Any]]) -> list[str]:
    if not rows:
        return ["AI Hub listed no layers, so it is unknown where they ran"]
    if any(row["compute_unit"] == _UNKNOWN_UNIT for row in rows):
        return ["AI Hub does not say where some layers ran"]
    return []


def named(outputs: Feed, artifact: Artifact) -> Feed:
    """AI Hub may call them ``output_0``, ``output_1`` and so on, in the file's order."""
    names = [spec.name for spec in artifact.output_specs]
    if len(outputs) != len(names):
        raise JobError(f"AI Hub returned the outputs {', '.join(outputs)}, not {', '.join(names)}")
    return outputs if outputs.keys() == set(names) else dict(zip(names, outputs.values(), strict=True))


def _layer(row: dict[str, Any]) -> Layer:
    unit, time_us = row["compute_unit"], row.get("execution_time")
    return Layer(
        name=row["name"],
        op_type=row["type"] or None,
        compute_unit=None if unit == _UNKNOWN_UNIT else unit,
        ms=None if time_us is None else time_us / 1000,
    )
