"""A step plans a job, a device runs it, and the step reads the result into a record.

Between ``plan`` and ``read`` the task may defer and wake on another worker. Whatever ``read`` needs
must therefore be in the step's own options, in the plan's notes, or in the store.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from airflow_edge_provider.errors import InputError, nearest
from airflow_edge_provider.jobs import Item, JobResult
from airflow_edge_provider.records import Blob, DeviceInfo, Record, Value
from airflow_edge_provider.urls import redact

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
Source = Annotated[str, BeforeValidator(_as_text)]
# A Source, a record id, "latest", or an upstream task's record.
ModelRef = Annotated[str | dict[str, Any], BeforeValidator(_as_model)]

M = TypeVar("M", bound=BaseModel)


def validated(kind: type[M], values: Mapping[str, Any]) -> M:
    """Build a model of options, turning pydantic's complaint into one of ours."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else ""
        if first["type"] == "extra_forbidden":
            raise InputError(f"unknown option {name!r}", nearest(name, kind.model_fields)) from error
        message = first["msg"].removeprefix("Value error, ")
        if not name:
            raise InputError(message, "correct the arguments") from error
        given = "" if first["type"] == "missing" else f" (got {str(redact(first['input']))[:80]!r})"
        about = kind.model_fields[name].description if name in kind.model_fields else None
        raise InputError(f"{name}: {message}{given}", f"correct {name}. {about or ''}".strip()) from error


class DeviceView(Protocol):
    """As much of a device as a step may see. It connects on first use."""

    name: str
    remote: bool

    def describe(self, *runtimes: str) -> DeviceInfo: ...


class Plan(Value):
    """The items of one job, the files that they read, and small JSON notes for ``Step.read``."""

    items: list[Item]
    files: list[Blob] = []
    notes: Annotated[dict[str, Any], AfterValidator(redact)] = {}  # Airflow's database keeps them

    @classmethod
    def join(cls, parts: Mapping[str, Plan], **notes: Any) -> Plan:
        """Several steps' plans as one job. ``part`` takes it apart again."""
        items = [
            item.model_copy(update={"name": f"{key}/{item.name}"})
            for key, plan in parts.items()
            for item in plan.items
        ]
        files = {blob.ref: blob for plan in parts.values() for blob in plan.files}
        inner = {key: plan.notes for key, plan in parts.items()}
        return cls(items=items, files=list(files.values()), notes={**notes, "parts": inner})


def part(notes: dict[str, Any], result: JobResult, key: str) -> tuple[dict[str, Any], JobResult]:
    """The notes and the result that one of the steps in a joined plan expects."""
    prefix = f"{key}/"
    outcomes = {
        name.removeprefix(prefix): outcome
        for name, outcome in result.outcomes.items()
        if name.startswith(prefix)
    }
    return notes["parts"][key], JobResult(result.device, outcomes, result.log)


class Step(BaseModel):
    """The fields are the step's options. Its operator and its command take the same names.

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

    def read(
        self, work: Workspace, device: DeviceView, notes: dict[str, Any], result: JobResult
    ) -> Plan | Value:
        """Turn a job's result into the record; or plan a further job."""
        raise NotImplementedError
