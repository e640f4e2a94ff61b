"""Layer times and placement, from trtexec's profile and layer information."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence

from airflow_edge_provider.agent.drivers.tensorrt.output import NUMBER
from airflow_edge_provider.records import Layer

LayerTimes = list[tuple[str, float]]  # name and median ms; before 8.4, the mean
LayerTypes = list[tuple[str, str | None]]  # name and type; no type unless the build was detailed


def parse_profile(text: str) -> LayerTimes:
    """An ``--exportProfile`` file. Names in it are not escaped, so it is not always JSON."""
    layers = []
    for name, rest in re.findall(r'\{ "name" : "(.*)", ("timeMs" : .*)\}', text):
        values = {key: float(value) for key, value in re.findall(rf'"(\w+)" : ({NUMBER})', rest)}
        if "averageMs" in values:
            layers.append((name, values.get("medianMs", values["averageMs"])))
    return layers


def parse_layer_info(text: str) -> LayerTypes:
    """An ``--exportLayerInfo`` file; empty where it cannot be read, which odd layer names can cause."""
    try:
        return [
            (layer, None) if isinstance(layer, str) else (layer["Name"], layer.get("LayerType"))
            for layer in json.loads(text, strict=False).get("Layers", [])
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        return []


def parse_placement(log: str) -> dict[str, list[str]]:
    """The layers that a Jetson's 8.x build log lists for each unit."""
    return {unit.upper(): re.findall(rf"\[{unit}Layer\] (.+)", log) for unit in ("Gpu", "Dla")}


def placed_layers(types: LayerTypes, default_unit: str | None) -> list[Layer]:
    """``{ForeignNode[...]}`` also names GPU fusions, so only the type tells a DLA layer."""
    return [
        Layer(
            name=name,
            op_type=kind,
            compute_unit=default_unit if kind is None else "DLA" if kind == "DLA" else "GPU",
            ms=None,
        )
        for name, kind in types
    ]


def timed_layers(times: LayerTimes, placed: Sequence[Layer], default_unit: str | None) -> list[Layer]:
    known = {layer.name: layer for layer in placed}
    unknown = Layer(name="", op_type=None, compute_unit=default_unit, ms=None)
    return [known.get(name, unknown).model_copy(update={"name": name, "ms": ms}) for name, ms in times]


def count_units(layers: Sequence[Layer]) -> dict[str, int]:
    return dict(Counter(layer.compute_unit for layer in layers if layer.compute_unit))
