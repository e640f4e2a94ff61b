"""The typed vocabulary: what steps return, XCom carries and the store keeps.

Stored records must open in every later release. A new field therefore needs a default or a step in
``migrate.py``, and no field is ever given another meaning.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records.artifacts import Artifact, Build, ModelFacts
from airflow_edge_provider.records.base import (
    AS_WRITTEN,
    ID_PATTERN,
    SCHEMA_VERSION,
    Accuracy,
    Blob,
    CellStatus,
    Code,
    DeviceInfo,
    FilePart,
    Finding,
    Meaning,
    Message,
    Record,
    RuntimeInfo,
    Severity,
    Shapes,
    TensorSpec,
    Value,
    Verdict,
    is_quantized,
    message,
    new_id,
)
from airflow_edge_provider.records.details import DataUsed, Details
from airflow_edge_provider.records.migrate import migrated_record
from airflow_edge_provider.records.nights import Cell, CellKey, Evidence, Loss, Night, Pin
from airflow_edge_provider.records.runs import (
    AgainstBaseline,
    Bisection,
    Comparison,
    Conditions,
    Contrast,
    DeviceState,
    Failure,
    Generation,
    Interface,
    Invocation,
    Latency,
    Layer,
    LayerChange,
    Measured,
    PhaseContrast,
    Profile,
    Reused,
    RunSettings,
    Sustained,
    Sweep,
    SweepPoint,
    TailContrast,
    Version,
    VersionComparison,
    Window,
)
from airflow_edge_provider.validation import validated

__all__ = [
    "AS_WRITTEN",
    "ID_PATTERN",
    "KINDS",
    "SCHEMA_VERSION",
    "Accuracy",
    "AgainstBaseline",
    "Artifact",
    "Bisection",
    "Blob",
    "Build",
    "Cell",
    "CellKey",
    "CellStatus",
    "Code",
    "Comparison",
    "Conditions",
    "Contrast",
    "DataUsed",
    "Details",
    "DeviceInfo",
    "DeviceState",
    "Evidence",
    "Failure",
    "FilePart",
    "Finding",
    "Generation",
    "Interface",
    "Invocation",
    "Latency",
    "Layer",
    "LayerChange",
    "Loss",
    "Meaning",
    "Measured",
    "Message",
    "ModelFacts",
    "Night",
    "PhaseContrast",
    "Pin",
    "Profile",
    "Record",
    "Reused",
    "RunSettings",
    "RuntimeInfo",
    "Severity",
    "Shapes",
    "Sustained",
    "Sweep",
    "SweepPoint",
    "TailContrast",
    "TensorSpec",
    "Value",
    "Verdict",
    "Version",
    "VersionComparison",
    "Window",
    "is_quantized",
    "message",
    "new_id",
    "parse_record",
]

KINDS: dict[str, type[Record]] = {
    "artifact": Artifact,
    "profile": Profile,
    "invocation": Invocation,
    "comparison": Comparison,
    "sweep": Sweep,
    "failure": Failure,
    "night": Night,
    "bisection": Bisection,
}


def parse_record(data: Mapping[str, Any]) -> Record:
    """The typed form of a record from XCom or the store."""
    version = data.get("schema_version")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise InputError(
            f"record {data.get('id')} has schema version {version}; this release reads {SCHEMA_VERSION}",
            "upgrade airflow-edge-provider",
        )
    remedy = "pass the whole output of an edgebench task, a record id or a path"
    kind = KINDS.get(str(data.get("kind")))
    if kind is None:
        raise InputError(f"a dict with the keys {', '.join(map(str, data))} is not a record", remedy)
    return validated(kind, migrated_record(data), f"record {data.get('id')} is damaged", remedy)
