"""Layer times and placement, from trtexec's profile and layer information."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from airflow_edge_provider.agent.drivers.tensorrt.output import NUMBER
from airflow_edge_provider.records import Layer


class LayerTime(NamedTuple):
    name: str
    average_ms: float
    median_ms: float | None  # from 8.4
    percent: float | None


class LayerProfile(NamedTuple):
    runs: int
    layers: list[LayerTime]
    total: LayerTime | None = None  # only the console table has one


class LayerInfo(NamedTuple):
    types: list[tuple[str, str | None]]  # name and type; no type unless the build was detailed
    bindings: list[str]


def parse_profile(text: str) -> LayerProfile:
    """An ``--exportProfile`` file. Names in it are not escaped, so it is not always JSON."""
    count = re.search(r'"count" : (\d+)', text)
    layers = []
    for name, rest in re.findall(r'\{ "name" : "(.*)", ("timeMs" : .*)\}', text):
        values = {key: float(value) for key, value in re.findall(rf'"(\w+)" : ({NUMBER})', rest)}
        if "averageMs" in values:
            layers.append(
                LayerTime(name, values["averageMs"], values.get("medianMs"), values.get("percentage"))
            )
    return LayerProfile(int(count[1]) if count else 0, layers)


def parse_profile_table(log: str) -> LayerProfile | None:
    """The table of ``--dumpProfile``. Older versions put the name first, and 8.2 has no median."""
    found = re.search(r"=== Profile \((\d+) iterations \) ===\n(.*)\n((?:.*\n)*)", log)
    if not found:
        return None
    median = r" +(?P<median>[\d.]+)" if "Median" in found[2] else ""
    figures = rf"[\d.]+ +(?P<average>[\d.]+){median} +(?P<percent>[\d.]+)"
    name = r"(?P<name>\S.*?)"
    row = f"{figures} +{name}" if found[2].rstrip().endswith("Layer") else f"{name} +{figures}"
    rows = [
        LayerTime(
            each["name"],
            float(each["average"]),
            float(each["median"]) if median else None,
            float(each["percent"]),
        )
        for each in re.finditer(rf"\[I\] +{row} *$", found[3], re.MULTILINE)
    ]
    return LayerProfile(int(found[1]), rows[:-1], rows[-1]) if rows else None


def parse_layer_info(text: str) -> LayerInfo:
    """An ``--exportLayerInfo`` file; empty where it cannot be read, which odd layer names can cause."""
    try:
        data = json.loads(text, strict=False)
        types = [
            (layer, None) if isinstance(layer, str) else (layer["Name"], layer.get("LayerType"))
            for layer in data.get("Layers", [])
        ]
        return LayerInfo(types, data.get("Bindings") or [end["Name"] for end in data.get("I/O Tensors", [])])
    except (ValueError, KeyError, TypeError, AttributeError):
        return LayerInfo([], [])


def parse_placement(log: str) -> dict[str, list[str]]:
    """The layers that a Jetson's 8.x build log lists for each unit."""
    return {unit.upper(): re.findall(rf"\[{unit}Layer\] (.+)", log) for unit in ("Gpu", "Dla")}


def placed_layers(info: LayerInfo, default_unit: str | None) -> list[Layer]:
    """``{ForeignNode[...]}`` also names GPU fusions, so only the type tells a DLA layer."""
    return [
        Layer(
            name=name,
            op_type=kind,
            compute_unit=default_unit if kind is None else "DLA" if kind == "DLA" else "GPU",
            ms=None,
        )
        for name, kind in info.types
    ]


def timed_layers(profile: LayerProfile, placed: Sequence[Layer], default_unit: str | None) -> list[Layer]:
    known = {layer.name: layer for layer in placed}
    return [
        Layer(
            name=row.name,
            op_type=known[row.name].op_type if row.name in known else None,
            compute_unit=known[row.name].compute_unit if row.name in known else default_unit,
            ms=row.average_ms if row.median_ms is None else row.median_ms,
        )
        for row in profile.layers
    ]


def count_units(layers: Sequence[Layer]) -> dict[str, int]:
    return dict(Counter(layer.compute_unit for layer in layers if layer.compute_unit))
