"""A step plans a job, a device runs it, and the step reads the result into a record.

Between ``plan`` and ``read`` the task may defer and wake on another worker. Whatever ``read`` needs
must therefore be in the step's own options, in the plan's notes, or in the store.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, JsonValue
from pydantic_core import from_json, to_json

from airflow_edge_provider.jobs import Item, JobResult
from airflow_edge_provider.options import Location
from airflow_edge_provider.records import Blob, DeviceInfo, Record, Value
from airflow_edge_provider.urls import redact
from airflow_edge_provider.validation import validated

if TYPE_CHECKING:
    from airflow_edge_provider.engine.workspace import Workspace


def _as_text(value: Any) -> Any:
    is_path = isinstance(value, os.PathLike) or hasattr(value, "storage_options")
    return str(value) if is_path else value


def _as_model(value: Any) -> Any:
    if value is None:
        raise ValueError("is empty; if it is a task's output, that task has not pushed a record")
    return value.to_dict() if isinstance(value, Record) else _as_text(value)


# A path, an object-store URL or package.module:function.
Source = Annotated[str, BeforeValidator(_as_text), Location()]
# A Source of samples.
Data = Annotated[Source, Location("data")]
# The path of a Python, or its name on PATH.
Interpreter = Annotated[Source, Location(is_name=lambda text, _: "/" not in text)]
# A Source, a record id, "latest", or an upstream task's record.
ModelRef = Annotated[str | dict[str, Any], BeforeValidator(_as_model), Location("model")]


class DeviceView(Protocol):
    """As much of a device as a step may see. It connects on first use."""

    name: str
    remote: bool

    def describe(self, *runtimes: str) -> DeviceInfo: ...


# Notes as Airflow's database keeps them. ``read`` parses them with the model that ``plan`` wrote.
SavedNotes = dict[str, JsonValue]


def _saved(notes: Value) -> SavedNotes:
    return redact(from_json(to_json(notes, inf_nan_mode="null")))


class JoinedNotes(Value):
    """The base of a joined plan's notes."""

    parts: dict[str, SavedNotes] = {}  # Plan.join fills it

    def part(self, result: JobResult, key: str) -> tuple[SavedNotes, JobResult]:
        """The notes and the result that one of the joined steps expects."""
        prefix = f"{key}/"
        outcomes = {
            name.removeprefix(prefix): outcome
            for name, outcome in result.outcomes.items()
            if name.startswith(prefix)
        }
        return self.parts[key], JobResult(result.device, outcomes, result.log)


class Plan(Value):
    """The items of one job, the files that they read, and small notes for ``Step.read``.

    Give the notes as a ``Value``. Only the version that wrote them reads them.
    """

    items: list[Item]
    files: list[Blob] = []
    notes: Annotated[SavedNotes, BeforeValidator(_saved)] = {}

    @classmethod
    def join(cls, parts: Mapping[str, Plan], notes: JoinedNotes) -> Plan:
        """Several steps' plans as one job. ``JoinedNotes.part`` takes it apart again."""
        items = [
            item.model_copy(update={"name": f"{key}/{item.name}"})
            for key, plan in parts.items()
            for item in plan.items
        ]
        files = {blob.ref: blob for plan in parts.values() for blob in plan.files}
        joined = notes.model_copy(update={"parts": {key: plan.notes for key, plan in parts.items()}})
        return cls(items=items, files=list(files.values()), notes=joined)


class Step(BaseModel):
    """The fields are the step's options. Its operator and its command are made from them (``options.py``).

    Importing a step must stay cheap: import numpy, onnx and the like inside the methods.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, arbitrary_types_allowed=True)

    uses_device: ClassVar[bool] = True  # whether its fronts take ``device``

    @property
    def works_in_plan(self) -> bool:
        """Whether ``plan`` does the work itself, on the worker, so that ``timeout_s`` must bound it."""
        return not self.uses_device

    @classmethod
    def of(cls, **options: Any) -> Self:
        return validated(cls, options)

    def plan(self, work: Workspace, device: DeviceView) -> Plan | Value:
        """Check the input and plan a job; or return the record, where no job is needed."""
        raise NotImplementedError

    def read(self, work: Workspace, device: DeviceView, notes: SavedNotes, result: JobResult) -> Plan | Value:
        """Turn a job's result into the record; or plan a further job."""
        raise NotImplementedError

    def enforce(self, record: Value) -> None:
        """Raise ``GateError`` if the user asked to fail on such a result. The record is stored by then."""
